"""`webdataset.filters`, with our own stages and our own versions of the names listed here."""

from .compat._forward import forward_to
from .dataset._fluent import STAGES
from .decoding._decoder import xdecode
from .stages._batched import unbatched
from .stages._shuffle import DetShuffle, Shuffle

detshuffle = DetShuffle
shuffle = Shuffle
globals().update(STAGES)

__all__ = ["detshuffle", "shuffle", "unbatched", "xdecode"]
__all__ += STAGES
__getattr__ = forward_to(__name__)
