"""`webdataset.writer`, with our own versions of the names listed here."""

from ._writer import ShardWriter, TarWriter, make_encoder
from .compat._forward import forward_to

__all__ = ["ShardWriter", "TarWriter", "make_encoder"]
__getattr__ = forward_to(__name__)
