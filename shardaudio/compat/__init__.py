"""`webdataset.compat`, with our own versions of the names listed here."""

from ..dataset._fluent import FluidInterface, FluidWrapper
from ..dataset._web_dataset import WebDataset
from ..loader._web_loader import WebLoader
from ._forward import forward_to

__all__ = ["FluidInterface", "FluidWrapper", "WebDataset", "WebLoader"]
__getattr__ = forward_to(__name__)
