"""First stages: they yield `{"url": ...}` for each shard."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator

import webdataset

from ..storage._urls import Urls, expand_urls
from ._epoch import Choice, NextEpoch
from ._lane import LaneFinder
from ._random import draw_below, make_key, plain_seed
from ._resumable import CountsEpochs
from ._scope import Scope, enclosing_scope

_NO_SHARDS = "The list of shards is empty. Check the pattern or the listing that made it."


class SimpleShardList(webdataset.SimpleShardList):
    """Each shard once. A `seed` gives one fixed order, which programs use to split a corpus."""

    def __init__(self, urls: Urls, seed: float | str | None = None) -> None:
        self.urls = expand_urls(urls)
        if not self.urls:
            raise ValueError(_NO_SHARDS)
        self.seed = time.time() if seed is True else seed


class ResampledShards(webdataset.ResampledShards, CountsEpochs):
    """Shards drawn with replacement, differently in each lane, so that no splitter is needed."""

    def __init__(
        self,
        urls: Urls,
        nshards: int = sys.maxsize,
        seed: int = 0,
        worker_seed: Callable[[], int] | None = None,
        deterministic: bool = False,
        max_urls: int = 1_000_000,
        empty_check: bool = True,
    ) -> None:
        if isinstance(urls, Iterator):  # It may be endless.
            urls = itertools.islice(urls, max_urls)
        self.urls = expand_urls(urls)
        if empty_check and not self.urls:
            raise ValueError(_NO_SHARDS)
        self.nshards = nshards
        self.seed = seed
        self.worker_seed = worker_seed
        self.deterministic = deterministic
        self.epoch = -1
        self._lanes = LaneFinder()
        self._starts = NextEpoch()

    def __iter__(self) -> Iterator[dict[str, str]]:
        return (shard for _, shard in self._draw(enclosing_scope()))

    @property
    def _times_started(self) -> int:
        return self._starts.get(self._lanes.find(), Choice())

    def _count_from(self, times_started: int) -> None:
        self._starts.set(self._lanes.find(), Choice(), times_started)

    def _draw(self, scope: Scope) -> Iterator[tuple[int, dict[str, str]]]:
        """Each shard comes with an id, which tells it from other draws of the same shard."""
        self.epoch += 1
        lane = self._lanes.find(scope.in_group)
        who = (lane.rank, lane.worker) if self.worker_seed is None else int(self.worker_seed())
        if scope.epoch is not None:
            key = scope.own_key("resample", plain_seed(self.seed), who)
        elif scope.seed is not None or self.deterministic:
            # With nobody to tell the epoch, each would otherwise draw the same few shards.
            starts = scope.choose("starts", self._times_started)
            self._count_from(starts + 1)
            key = make_key(scope.seed or 0, plain_seed(self.seed), starts, who)
        else:
            key = scope.random_key("resample", plain_seed(self.seed))
        urls = self.urls
        ids = (draw_below(key, n, len(urls) << 28) for n in range(self.nshards if urls else 0))
        return ((id, {"url": urls[id % len(urls)]}) for id in ids)


def shardspec(spec: str) -> SimpleShardList:
    return SimpleShardList(spec)
