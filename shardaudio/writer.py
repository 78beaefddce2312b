"""`webdataset.writer`, with our own versions of the names listed here."""

from .compat._forward import forward_to
from .compat._shard_writer import ShardWriter
from .compat._tar_writer import TarWriter, make_encoder

__all__ = ["ShardWriter", "TarWriter", "make_encoder"]
__getattr__ = forward_to(__name__)
