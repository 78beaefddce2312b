"""A shuffle buffer."""

from __future__ import annotations

import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any

from ._random import draw_below, make_key, plain_seed
from ._read import ReadShards
from ._resumable import CountsEpochs
from ._slice import Slice
from ._stage import Context, Handler, Selector


class Shuffle(Selector):
    """Yields from a buffer of `bufsize`, starting once it holds `initial` values.

    The order follows the pipeline's seed, the epoch and the lane. With a `seed` of its own it is
    alike in all lanes, so any splitter may follow it. `handler` is accepted and has nothing to do.
    """

    remembers = holds = is_adjustable = True

    def __init__(
        self,
        bufsize: int = 1000,
        initial: int = 100,
        rng: random.Random | None = None,
        seed: object = None,
        handler: Handler | None = None,
    ) -> None:
        if rng is not None and seed is not None:
            raise ValueError("Give shuffle either rng or seed, not both.")
        self.bufsize = bufsize
        self.initial = initial
        self.rng = rng
        self.seed = seed if rng is None else rng.getrandbits(48)

    def describe(self) -> str:
        seed = "" if self.seed is None or self.rng else f", seed={plain_seed(self.seed)}"
        sizes = "all" if self.initial >= sys.maxsize else f"{self.bufsize}, initial={self.initial}"
        return f"shuffle({sizes}{seed})"

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        return self._shuffle(source, context, self._key(context))

    def _shuffle(self, source: Iterator[Any], context: Context, key: int) -> Iterator[Any]:
        """Takes two values for each that it gives until it is full, so the first comes early."""
        run, memory = context.run, context.restore()
        held, notes, size = memory.held, memory.notes, max(self.bufsize, 1)
        ids, initial, draws = held.ids, max(self.initial, 1), notes.get("draws", 0)
        while True:
            target = min(initial + draws, size)
            for value in source:
                held.add(run.current, value)
                if len(ids) >= target:
                    break
            if not ids:
                return
            run.current, value = held.take(draw_below(key, draws, len(ids)))
            draws = notes["draws"] = draws + 1
            yield value

    def _key(self, context: Context) -> int:
        scope = context.run.scope
        if self.rng is not None and scope.epoch is None and not _follows_deal(context):
            return _renewed(
                scope.choose(f"rng {len(context.before)}", self.rng.getrandbits(48)), context
            )
        if self.seed is None:
            earlier = sum(isinstance(stage, Shuffle) for stage in context.before)
            return context.key("shuffle", earlier, context.own_lane())
        seed = plain_seed(self.seed)
        if type(self) is Shuffle and any(type(stage) is Slice for stage in context.after):
            return make_key(seed)  # It picks a subset, which must not change.
        if _may_meet_foreign_splitter(context):
            return make_key(seed, scope.deal_key("shuffle"))
        return context.seeded_key("shuffle", seed=seed)


def _follows_deal(context: Context) -> bool:
    return context.is_dealt_to("rank") and context.run.scope.version > 1


def _renewed(key: int, context: Context) -> int:
    return key if context.is_dealt_to("worker") else context.run.scope.renewed(key)


def _may_meet_foreign_splitter(context: Context) -> bool:
    """Whether a user's stage may divide these shards among lanes that count passes apart."""
    scope, lane = context.run.scope, context.run.lane
    stages = [*context.before[1:], *context.after]
    levels = {stage.splits for stage in stages} | scope.split_later
    has_ranks = lane.world_size > 1 and "rank" not in levels
    has_workers = lane.num_workers > 1 and "worker" not in levels and scope.epoch is None
    later = itertools.dropwhile(lambda stage: not stage.is_opaque, context.after)
    is_before_reader = any(isinstance(stage, ReadShards) for stage in later)
    return scope.version > 1 and (has_ranks or has_workers) and is_before_reader


class DetShuffle(Shuffle, CountsEpochs):
    """A seeded shuffle that counts epochs itself where no loader or `set_epoch` does."""

    def __init__(
        self, bufsize: int = 1000, initial: int = 100, seed: object = 0, epoch: int = -1
    ) -> None:
        super().__init__(bufsize, initial, seed=seed)
        self.epoch = epoch

    @property
    def _times_started(self) -> int:
        return self.epoch + 1

    def _count_from(self, times_started: int) -> None:
        self.epoch = times_started - 1

    def _key(self, context: Context) -> int:
        scope = context.run.scope
        self.epoch += 1
        if scope.epoch is not None or _follows_deal(context):
            return super()._key(context)
        self.epoch = scope.choose(f"detshuffle {len(context.before)}", self.epoch)
        key = make_key(plain_seed(self.seed), self.epoch)
        return key if _may_meet_foreign_splitter(context) else _renewed(key, context)
