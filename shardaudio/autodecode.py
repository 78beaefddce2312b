"""`webdataset.autodecode`, with our own versions of the names listed here."""

from .compat._forward import forward_to
from .decoding._audio import torch_audio
from .decoding._by_extension import basichandlers, torch_loads
from .decoding._decoder import Decoder
from .decoding._errors import DecodingError

default_post_handlers = [basichandlers]
default_decoder = Decoder([])

__all__ = [
    "Decoder",
    "DecodingError",
    "basichandlers",
    "default_decoder",
    "default_post_handlers",
    "torch_audio",
    "torch_loads",
]
__getattr__ = forward_to(__name__)
