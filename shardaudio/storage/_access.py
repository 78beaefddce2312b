"""How remote shards are reached: the settings, and what all datasets of a process share.

A process has one budget of memory for reading ahead, however many datasets it reads.
Each dataset that is being read claims a *weight*: 1 if it stands alone, and its part of 1 in a mix.
Where the weights add up to more, as under another library's mixer, all are scaled down.
"""

from __future__ import annotations

import enum
import math
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._arguments import check_seconds
from .._importing import at_fork
from ._stream import BUFFER_BYTES

TIMEOUT_SECONDS = 20.0
READ_AHEAD_BYTES = 64_000_000

Options = Mapping[str, Any] | None
"""fsspec's options, which users pass as `storage_options`."""

MOST_STREAMS = 32
"""So many shards may keep a connection open. Each costs a descriptor, and buffers of its own."""
_LEAST_BUFFER_BYTES = 1 << 13

_weights: dict[object, float] = {}
at_fork(after_in_child=_weights.clear)

servers_heard: set[str] = set()
"""Servers that have answered. Silence from one is an outage, and from any other a wrong address."""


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


class Share:
    """What each of a dataset's open shards may use. It changes as datasets come and go.

    A file that is read apart from any dataset has no `weight`, and takes from nobody.
    """

    def __init__(self, budget_bytes: int, shards: int, weight: float | None) -> None:
        self._budget_bytes, self._shards, self._weight = budget_bytes, shards, weight
        key = object()
        _weights[key] = weight or 0.0
        self.release = weakref.finalize(self, _weights.pop, key, None)

    @property
    def is_in_mix(self) -> bool:
        """Whether other datasets of its mix are still being read."""
        return self._weight is not None and self._weight < 1 and any(_weights.values())

    @property
    def _fraction(self) -> float:
        part = 1 if self._weight is None else self._weight / max(math.fsum(_weights.values()), 1)
        return part / self._shards

    @property
    def memory(self) -> int:
        return int(self._budget_bytes * self._fraction)

    @property
    def may_stream(self) -> bool:
        """Whether a shard may keep its connection while it waits for its turn."""
        return self._fraction * MOST_STREAMS >= 1

    def buffer_bytes(self, wanted: int = BUFFER_BYTES) -> int:
        """The size of a buffer, of which a shard has a few."""
        if self.may_stream:
            return wanted
        return min(max(self.memory // 8, _LEAST_BUFFER_BYTES), wanted)


@dataclass
class RetryCount:
    retries: int = 0
