"""How remote shards are reached."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._arguments import check_seconds
from ._budget import Share

TIMEOUT_SECONDS = 20.0
READ_AHEAD_BYTES = 64_000_000

Options = Mapping[str, Any] | None
"""fsspec's options, which users pass as `storage_options`."""


class ReadPlan(enum.Enum):
    """How a remote file is expected to be read."""

    WHOLE = enum.auto()
    """One request from byte 0 is under way before the first read."""
    SEEK = enum.auto()
    """Pieces are fetched as they are read, until reading runs on and one request takes over."""
    PARTS = enum.auto()
    """Only ever pieces, as for a crop."""


@dataclass(frozen=True)
class Access:
    """Settings alone, so it may cross a fork or a pickle. None means the default.

    webdataset's cache variables are read here. Afterwards `cache_dir` is absolute, or None for no
    cache, and `cache_size` is None for no limit.
    """

    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    timeout: float | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int | None = None
    read_ahead_bytes: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.storage_options, Mapping | None):
            raise TypeError(
                f"storage_options must be a dict, not {type(self.storage_options).__name__}"
            )
        check_seconds("timeout", self.timeout)
        if _bytes("read_ahead_bytes", self.read_ahead_bytes or 0) < 0:
            raise ValueError(f"read_ahead_bytes must be at least 0, not {self.read_ahead_bytes}")
        size = -1 if self.cache_size is None else _bytes("cache_size", self.cache_size)
        if size < 0:
            size = _bytes("WDS_CACHE_SIZE", os.environ.get("WDS_CACHE_SIZE") or -1)
        folder = self.cache_dir or os.environ.get("WDS_CACHE")
        folder = os.path.abspath(os.path.expanduser(folder)) if folder and size else None
        object.__setattr__(self, "cache_dir", folder)
        object.__setattr__(self, "cache_size", None if size < 0 else size)

    def share(self, shards: int, weight: float | None = 1.0) -> Share:
        """Claim part of the memory for reading ahead, for a dataset with so many shards open."""
        total = READ_AHEAD_BYTES if self.read_ahead_bytes is None else int(self.read_ahead_bytes)
        return Share(total, shards, weight)


def _bytes(name: str, value: Any) -> int:
    try:
        return int(min(float(value), 2.0**62))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} must be a number of bytes, such as 1e9, not {value!r}") from None
