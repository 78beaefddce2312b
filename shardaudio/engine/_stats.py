"""What a loader or a dataset has done, for `stats`, and whether it is getting anywhere."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import SampleError
from ._ids import Id, SampleId, count_samples

# Far more than filling buffers from a partly bad corpus takes.
_HOPELESS_SKIPS, _HOPELESS_INPUTS = 10_000, 32
_HOPELESS_SHARDS = 20_000

INEXACT = "inexact"
"""Among the sums: a loader within has read on from where no resume can put it."""


class Counts(NamedTuple):
    sums: dict[str, float]
    skips: dict[str, int]


class Stats:
    def __init__(self) -> None:
        self.sums: defaultdict[str, float] = defaultdict(int)
        self.skips: Counter[str] = Counter()
        self.lanes = 1
        self.restart()

    def restart(self) -> None:
        self.sums.clear()
        self.skips.clear()
        self._start = self._latest = time.perf_counter()
        self._idle_skips = self._idle_inputs = 0

    def skip(self, error: Exception, goes_on: bool) -> None:
        self.skips[type(error).__name__] += 1
        self.sums["continued"] += goes_on
        self._idle_skips += 1

    def output(self, id: Id, value: Any) -> int:
        """Note a value that leaves the outermost pipeline. Returns the samples in it."""
        self._idle_skips = self._idle_inputs = 0
        self._latest = time.perf_counter()
        keys = dict.get(value, "__key__") if isinstance(value, dict) else None
        if isinstance(keys, list):
            return len(keys)
        return 1 if type(id) is SampleId else count_samples(id)

    def endless_input(self, is_shard: bool) -> None:
        """Note an input from a source that may never end, and raise if all of it is dropped."""
        self._idle_inputs += 1
        if self._idle_skips >= _HOPELESS_SKIPS and self._idle_inputs >= _HOPELESS_INPUTS:
            raise self.all_dropped()
        if is_shard and self._idle_inputs >= _HOPELESS_SHARDS:
            raise self.all_dropped()

    def all_dropped(self) -> SampleError:
        causes = ", ".join(f"{count:,} {name}" for name, count in self.skips.most_common())
        if not causes:
            return SampleError(
                "No samples come out of this pipeline: its shards are empty, or its filters or "
                "drop_last drop everything. Check them."
            )
        return SampleError(
            f"No samples come out of this pipeline: all were dropped, and its handlers skipped "
            f"{causes}. Run it without handler= to see the first error."
        )

    def take(self) -> Counts:
        """What was counted since the last call."""
        counts = Counts(dict(self.sums), dict(self.skips))
        self.sums.clear()
        self.skips.clear()
        return counts

    def add(self, sums: Mapping[str, float], skips: Mapping[str, int]) -> None:
        for name, amount in sums.items():
            self.sums[name] += amount
        if skips:
            self.skips.update(skips)

    def summary(self) -> dict[str, Any]:
        sums, seconds = self.sums.copy(), self._latest - self._start

        def share(name: str, whole: float) -> float:
            return min(sums[name] / whole, 1.0) if whole else 0.0

        return {
            "samples": sums["samples"],
            "audio_hours": (sums["batched_seconds"] or sums["decoded_seconds"]) / 3600,
            "bytes": sums["bytes"],
            "skipped": self.skips.total(),
            "skips": dict(self.skips),
            "retries": sums["retries"],
            "padding": share("padded_seconds", sums["padded_seconds"] + sums["batched_seconds"]),
            "reading": share("reading", seconds * self.lanes),
            "decoding": share("decoding", seconds * self.lanes),
            "waiting": share("waiting", seconds),
            "padding_batches": sums["padding_batches"],
            "stopped_early": bool(sums["stopped_early"]),
        }
