"""Lets a module of ours stand in for webdataset's module of the same name."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any


def forward_to(name: str) -> Callable[[str], Any]:
    """A `__getattr__` for our module `name`, which finds in webdataset's what we do not replace.

    It also adds those names to the module's `__all__`.
    """
    theirs = importlib.import_module(name.replace("shardaudio", "webdataset", 1))
    exported = vars(sys.modules[name]).setdefault("__all__", [])
    exported += [n for n in vars(theirs) if not n.startswith("_") and n not in exported]

    def find(attribute: str) -> Any:
        if attribute.startswith("__") or not hasattr(theirs, attribute):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return getattr(theirs, attribute)

    return find
