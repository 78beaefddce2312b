"""The error handlers that we replace: webdataset's sleep half a second for each error."""

from __future__ import annotations

import warnings


def warn_and_continue(exn: Exception) -> bool:
    """A handler that warns of the error `exn`. It returns True, to skip what failed and go on."""
    warnings.warn(repr(exn), stacklevel=2)
    return True


def warn_and_stop(exn: Exception) -> bool:
    """A handler that warns of the error `exn`. It returns False, to end the pass."""
    warnings.warn(repr(exn), stacklevel=2)
    return False
