"""A process has one budget of memory for reading ahead, however many datasets it reads.

Each dataset that is being read claims a *weight*: 1 if it stands alone, and its part of 1 in a mix.
Where the weights add up to more, as under another library's mixer, all are scaled down.
"""

from __future__ import annotations

import math
import os
import weakref
from typing import ClassVar

from ._stream import BUFFER_BYTES

MOST_STREAMS = 32
"""So many shards may keep a connection open. Each costs a descriptor, and buffers of its own."""
_LEAST_BUFFER_BYTES = 1 << 13


class _Weights:
    claimed: ClassVar[dict[object, float]] = {}
    total = 0.0

    @classmethod
    def claim(cls, key: object, weight: float) -> None:
        cls.claimed[key] = weight
        cls.total = math.fsum(list(cls.claimed.values()))

    @classmethod
    def release(cls, key: object) -> None:
        cls.claimed.pop(key, None)
        cls.total = math.fsum(list(cls.claimed.values()))

    @classmethod
    def forget(cls) -> None:
        cls.claimed, cls.total = {}, 0.0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Weights.forget)


class Share:
    """What each of a dataset's open shards may use. It changes as datasets come and go.

    A file that is read apart from any dataset has no `weight`, and takes from nobody.
    """

    def __init__(self, budget_bytes: int, shards: int, weight: float | None) -> None:
        self._budget_bytes, self._shards, self._weight = budget_bytes, shards, weight
        key = object()
        _Weights.claim(key, weight or 0.0)
        self.release = weakref.finalize(self, _Weights.release, key)

    @property
    def is_in_mix(self) -> bool:
        """Whether other datasets of its mix are still being read."""
        return self._weight is not None and self._weight < 1 and _Weights.total > 0

    @property
    def _fraction(self) -> float:
        part = 1 if self._weight is None else self._weight / max(_Weights.total, 1)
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
