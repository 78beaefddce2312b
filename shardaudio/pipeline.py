"""`webdataset.pipeline`, with our own versions of the names listed here."""

from .compat._forward import forward_to
from .dataset._data_pipeline import DataPipeline

__all__ = ["DataPipeline"]
__getattr__ = forward_to(__name__)
