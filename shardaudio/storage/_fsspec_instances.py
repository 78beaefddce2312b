"""The filesystems that fsspec keeps for reuse, and when it must not.

fsspec can only clear a class's whole cache, and cannot list it, so we read its private `_cache`.
tests/storage/test_private_names.py guards that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._importing import at_fork
from ..errors import StorageError

_held_over_fork: dict[int, Any] = {}


def fields_of(filesystem: Any) -> dict[str, Any]:
    """A caching filesystem forwards even `__dict__`."""
    fields: dict[str, Any] = object.__getattribute__(filesystem, "__dict__")
    return fields


def layers_of(filesystem: Any) -> Iterator[Any]:
    """A filesystem, and those beneath it in a chain."""
    while hasattr(filesystem, "async_impl"):
        yield filesystem
        fields = fields_of(filesystem)
        filesystem = fields.get("fs") or getattr(fields.get("of"), "fs", None)


def _kept(module: str, base: str) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each instance of a subclass of `base`, after its cache and its key there."""
    kinds = [getattr(sys.modules.get(module), base, None)]
    while kinds and (kind := kinds.pop()):
        kinds += kind.__subclasses__()
        yield from ((kind._cache, *item) for item in list(kind._cache.items()))


def forget_all(is_spent: Callable[[Any], bool]) -> None:
    """fsspec will make these anew, and the chains that rest on them. Their users may go on."""
    for cache, key, filesystem in _kept("fsspec", "AbstractFileSystem"):
        if any(map(is_spent, layers_of(filesystem))):
            cache.pop(key, None)


def forget_after(error: Exception, filesystem: Any) -> bool:
    """A failure other than a server's answer may have left a dead connection. True if so."""
    if isinstance(error, FileNotFoundError | PermissionError | StorageError):
        return False
    lowest = list(layers_of(filesystem))[-1]
    forget_all(lambda layer: layer is lowest)
    return True


def _hold_kept() -> None:
    """fsspec empties its cache of filesystems in a forked child.

    The child would then finalise its parent's clients, and stall the parent's next read.
    """
    _held_over_fork.update({id(each): each for *_, each in _kept("fsspec.asyn", "AsyncFileSystem")})


at_fork(before=_hold_kept)
