"""`webdataset.handlers`, with our own versions of two. The originals sleep at each error."""

import warnings

from .compat._forward import forward_to

__all__ = ["warn_and_continue", "warn_and_stop"]
__getattr__ = forward_to(__name__)


def warn_and_continue(exn: Exception) -> bool:
    """A handler that warns of the error `exn`. It returns True, to skip what failed and go on."""
    warnings.warn(repr(exn), stacklevel=2)
    return True


def warn_and_stop(exn: Exception) -> bool:
    """A handler that warns of the error `exn`. It returns False, to end the pass."""
    warnings.warn(repr(exn), stacklevel=2)
    return False
