"""A shuffle buffer."""

from __future__ import annotations

import itertools
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..engine._epoch import CountsEpochs
from ..engine._random import draw_below, make_key, plain_seed
from ..engine._scope import Handler
from ..engine._stage import Context, StatefulStage, split_levels
from ..engine._stage_state import Buffer, StageState
from ._foreign import Opaque
from ._read import ReadShards
from ._slice import Slice


@dataclass
class ShuffleState(StageState):
    held: Buffer = field(default_factory=Buffer)
    draws: int = 0


class Shuffle(StatefulStage[ShuffleState]):
    """Shuffle through a buffer. The order follows the pipeline's seed, the epoch and the lane.

    Args:
        bufsize: How many values the buffer holds.
        initial: How many it holds before the first leaves. It then grows by one with each.
        rng: A generator to draw the seed from.
        seed: Makes the order alike in all lanes, so that any splitter may follow.
        handler: Accepted as in webdataset. A shuffle has no errors to give it.
    """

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

    def new_state(self) -> ShuffleState:
        return ShuffleState()

    def iterate(
        self, inputs: Iterator[Any], state: ShuffleState, context: Context
    ) -> Iterator[Any]:
        # The key is drawn now, not at the first value, so that a state taken early has it.
        return self._shuffle(inputs, state, context, self._key(context))

    def _shuffle(
        self, inputs: Iterator[Any], state: ShuffleState, context: Context, key: int
    ) -> Iterator[Any]:
        held, ids = state.held, state.held.ids
        size, initial = max(self.bufsize, 1), max(self.initial, 1)
        while True:
            target = min(initial + state.draws, size)
            for value in inputs:
                held.add(context.current_id, value)
                if len(ids) >= target:
                    break
            if not ids:
                return
            context.current_id, value = held.take(draw_below(key, state.draws, len(ids)))
            state.draws += 1
            yield value

    def _key(self, context: Context) -> int:
        if self.rng is not None and context.epoch is None and not _ranks_must_agree(context):
            drawn = context.remember(f"rng {len(context.before)}", self.rng.getrandbits(48))
            return _for_this_pass(drawn, context)
        if self.seed is None:
            earlier = sum(isinstance(stage, Shuffle) for stage in context.before)
            return context.key("shuffle", earlier, context.lane_salt())
        seed = plain_seed(self.seed)
        if type(self) is Shuffle and any(type(stage) is Slice for stage in context.after):
            return make_key(seed)  # It picks a subset, which must not change.
        if _may_meet_foreign_splitter(context):
            return make_key(seed, context.pass_key("shuffle", shared_by="ranks"))
        return context.pass_key("shuffle", shared_by=context.shared_by(), seed=seed)


def _ranks_must_agree(context: Context) -> bool:
    return context.is_split_by("rank") and context.version > 1


def _for_this_pass(key: int, context: Context) -> int:
    """Workers that must agree may have counted their passes differently."""
    return key if context.is_split_by("worker") else context.for_this_pass(key)


def _may_meet_foreign_splitter(context: Context) -> bool:
    """Whether a user's stage may divide these shards among lanes that count passes apart."""
    lane = context.lane
    levels = split_levels(context.before) | context.later_splits()
    has_ranks = lane.world_size > 1 and "rank" not in levels
    has_workers = lane.num_workers > 1 and "worker" not in levels and context.epoch is None
    later = itertools.dropwhile(lambda stage: not isinstance(stage, Opaque), context.after)
    is_before_reader = any(isinstance(stage, ReadShards) for stage in later)
    return context.version > 1 and (has_ranks or has_workers) and is_before_reader


class DetShuffle(Shuffle, CountsEpochs):
    """A seeded shuffle that counts epochs itself where no loader or `set_epoch` does.

    Args:
        bufsize: How many values the buffer holds.
        initial: How many it holds before the first leaves.
        seed: With the epoch, it decides the order, which is alike in all lanes.
        epoch: The one before the first.
    """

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
        self.epoch += 1
        if context.epoch is not None or _ranks_must_agree(context):
            return super()._key(context)
        self.epoch = context.remember(f"detshuffle {len(context.before)}", self.epoch)
        key = make_key(plain_seed(self.seed), self.epoch)
        return key if _may_meet_foreign_splitter(context) else _for_this_pass(key, context)
