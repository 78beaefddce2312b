"""First stages: they yield `{"url": ...}` for each shard."""

from __future__ import annotations

import itertools
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import webdataset

from ..engine._epoch import CountsEpochs, EpochChoice, NextEpoch
from ..engine._lane import LaneFinder
from ..engine._random import draw_below, make_key, plain_seed
from ..engine._scope import Scope, enclosing_scope
from ..storage._redact import redact
from ..storage._urls import Urls, expand_urls

_NO_SHARDS = "The list of shards is empty. Check the pattern or the listing that made it."
_FILE_IN_COMMAND = re.compile(r"[^\s/'\"=]+\.(?:tar|tgz|tbz2?|txz|zip)[.\w]*")


def as_shard(value: Any) -> Mapping[str, Any]:
    """A plain list of shards holds bare URLs."""
    return value if isinstance(value, Mapping) else {"url": value}


def stable_name(url: str) -> bytes:
    """A shard's base name, without a signature or a command around it."""
    if url.startswith("pipe:"):
        name = "".join(_FILE_IN_COMMAND.findall(redact(url))[-1:])
    else:
        path = url.partition("?")[0] if "://" in url else url
        name = path.replace("\\", "/").rpartition("/")[2]
    return name.encode("utf-8", "surrogatepass")


class SimpleShardList(webdataset.SimpleShardList):
    """A source that gives each shard once.

    Args:
        urls: A pattern, a path or URL, or a list of them.
        seed: Shuffles the list into one fixed order, which programs use to split a corpus.
    """

    def __init__(self, urls: Urls, seed: float | str | None = None) -> None:
        self.urls = expand_urls(urls)
        if not self.urls:
            raise ValueError(_NO_SHARDS)
        self.seed = time.time() if seed is True else seed


class ResampledShards(webdataset.ResampledShards, CountsEpochs):
    """A source that draws shards with replacement, differently in each lane. It needs no splitter.

    Args:
        urls: A pattern, a path or URL, or a list of them.
        nshards: How many draws make a pass. By default it has no end.
        seed: Varies the draws.
        worker_seed: Returns a number that tells this lane from the others.
        deterministic: Draw alike in each run, also where nobody gives a seed or an epoch.
        max_urls: The most that are taken if `urls` is an iterator.
        empty_check: Refuse an empty list.
    """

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
        return self._starts.get(self._lanes.find(), EpochChoice())

    def _count_from(self, times_started: int) -> None:
        self._starts.set(self._lanes.find(), EpochChoice(), times_started)

    def _draw(self, scope: Scope) -> Iterator[tuple[int, dict[str, str]]]:
        """Each shard comes with an id, which tells it from other draws of the same shard."""
        self.epoch += 1
        lane = self._lanes.find(scope.in_group)
        who = (lane.rank, lane.worker) if self.worker_seed is None else int(self.worker_seed())
        seed = plain_seed(self.seed)
        if scope.epoch is not None:
            key = scope.pass_key("resample", seed, who, *scope.fresh_salt("lane"), shared_by="lane")
        elif scope.seed is not None or self.deterministic:
            # With nobody to tell the epoch, each would otherwise draw the same few shards.
            starts = scope.remember("starts", self._times_started)
            self._count_from(starts + 1)
            key = make_key(scope.seed or 0, seed, starts, who)
        else:
            key = scope.pass_key("resample", seed, *scope.fresh_salt("lane"), shared_by="lane")
        urls = self.urls
        ids = (draw_below(key, n, len(urls) << 28) for n in range(self.nshards if urls else 0))
        return ((id, {"url": urls[id % len(urls)]}) for id in ids)


def shardspec(spec: str) -> SimpleShardList:
    """The `SimpleShardList` of the pattern `spec`."""
    return SimpleShardList(spec)
