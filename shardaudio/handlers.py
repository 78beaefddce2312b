"""`webdataset.handlers`, with our own versions of the names listed here."""

from .compat._forward import forward_to
from .compat._handlers import warn_and_continue, warn_and_stop

__all__ = ["warn_and_continue", "warn_and_stop"]
__getattr__ = forward_to(__name__)
