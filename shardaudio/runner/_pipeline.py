"""A source and its stages, with the seed, the ranks and the epochs that they run under."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import webdataset

from ..engine._closures import PicklesClosures
from ..engine._epoch import ChosenEpoch, EpochChoice, NextEpoch
from ..engine._lane import LaneFinder
from ..engine._random import plain_seed
from ..engine._scope import Scope, enclosing_scope
from ..engine._stats import Stats
from ..stages._shard_lists import ResampledShards
from ..stages._shuffle import Shuffle
from ..stages._split import has_splitter, own_splitter
from ._compile import compile_stages, signature_of
from ._pass import PipelineIterator, Repeat
from ._shard_plan import is_shard_list
from ._source import PipelineSignature, Resumable, StageSignature, within
from ._states import PipelineState

_MOST_EMPTY_PASSES = 10_000


def empty_passes_among(lanes: int) -> int:
    """How many to allow. Where shares change with each pass, one says little about the next."""
    return 1 if lanes == 1 else min(16 * lanes, 256)


class Pipeline(webdataset.DataPipeline, PicklesClosures, Resumable):
    """The inside of `DataPipeline`. A mix and a loader's workers run their datasets in one too."""

    _may_be_empty = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._given_seed: object = None
        self._lanes = LaneFinder()
        self._chosen_epoch = ChosenEpoch()
        self._next_epoch = NextEpoch()
        self._stats = Stats()

    def iterator1(self) -> Iterator[Any]:
        """Iterate one pass, whatever `repeat` and `with_epoch` say."""
        stages = compile_stages(self.pipeline, self.invoke)
        return PipelineIterator(self, stages, Repeat(), enclosing_scope())

    def _start(self, scope: Scope, saved: PipelineState | None) -> PipelineIterator:
        self._stats = scope.stats
        return PipelineIterator(self, self._stages(), self._repeat(scope), scope, saved)

    def _stages(self) -> list[Any]:
        if type(self).iterator1 is not Pipeline.iterator1:  # A user's subclass makes its own pass.
            return [self.iterator1]
        return compile_stages(self.pipeline, self.invoke)

    def _pipelines(self) -> list[Pipeline]:
        """This one, and those that it reads from."""
        return [each for each in within(self) if isinstance(each, Pipeline)]

    def _seed(self) -> int | None:
        return None if self._given_seed is None else plain_seed(self._given_seed)

    def _signature(self) -> PipelineSignature:
        result, repeat = signature_of(self._stages()), self._repeat(Scope(None))
        if seed := self._seed():
            result.stages.append(StageSignature(f"seed={seed}"))
        if repeat.passes != 1:
            passes = "" if repeat.passes == sys.maxsize else repeat.passes
            result.stages.append(StageSignature(f"repeat({passes})"))
        if repeat.max_values:
            text = f"with_epoch({repeat.max_values})"
            result.stages.append(StageSignature(text, is_adjustable=True))
        return result

    # Epochs

    def _epoch_choice(self) -> EpochChoice:
        """The latest `set_epoch`, on this pipeline or on one that it reads from."""
        return max(each._chosen_epoch.get() for each in self._pipelines())

    def _in_epoch(self, scope: Scope) -> tuple[Scope, Callable[[], None]]:
        """Follow `set_epoch` and earlier passes, unless a loader of ours has done that.

        Returns:
            The scope to run in, and a function that counts this pass, so that the next differs.
        """
        choice = self._epoch_choice()
        if choice.time > scope.set_epoch_time:
            epoch = choice.epoch
            scope = replace(scope, epoch=epoch, split_epoch=epoch, set_epoch_time=choice.time)
        elif scope.epoch is not None or not any(map(_has_seed, self._pipelines())):
            return scope, lambda: None
        lane = self._lanes.find(scope.in_group)
        unread = max(each._next_epoch.get(lane, choice) for each in self._pipelines())
        extra_passes = unread - choice.epoch if scope.version > 1 else 0
        scope = replace(scope, extra_passes=scope.remember(f"further {choice.epoch}", extra_passes))
        return scope, functools.partial(self._count_pass, scope, choice)

    def _count_pass(self, scope: Scope, choice: EpochChoice) -> None:
        lane = self._lanes.find(scope.in_group)
        for each in self._pipelines():
            each._next_epoch.set(lane, choice, (scope.epoch or 0) + scope.extra_passes + 1)

    # Passes

    def _enter_pass(self, scope: Scope) -> None:
        """Add to the scope of a pass what follows from this pipeline's seeds and splitters."""
        scope.lane = self._lanes.find(scope.in_group)
        scope.may_split |= any(stage is webdataset.split_by_node for stage in self.pipeline)
        if (seed := self._seed()) is not None:
            scope.seed = seed
        if scope.version == 1:
            scope.split_later = frozenset()
            if scope.epoch is None and (choice := self._chosen_epoch.get()).time:
                scope.epoch = choice.epoch
            return
        if self._is_seeded():
            # The stages around seeded datasets are not left to chance either.
            scope.seed = scope.seed or 0
        scope.ranks_alike = self._ranks_read_alike()

    def _is_seeded(self) -> bool:
        """Whether each dataset of shards in it was given a seed."""
        seeds = [each._seed() for each in self._pipelines() if is_shard_list(each.pipeline[0])]
        return bool(seeds) and None not in seeds

    def _ranks_read_alike(self) -> bool:
        return self._is_seeded() and not any(map(_differs_by_rank, self._pipelines()))

    def _repeat(self, scope: Scope) -> Repeat:
        max_values = self.nsamples if self.repetitions != 1 and self.nsamples > 0 else None
        return Repeat(self.repetitions, max_values, self._max_empty_passes(scope))

    def _max_empty_passes(self, scope: Scope) -> int:
        lane = self._lanes.find(scope.in_group)
        lanes = lane.world_size * lane.num_workers
        shuffled = itertools.dropwhile(lambda stage: not isinstance(stage, Shuffle), self.pipeline)
        # Any other source than a list of shards may give a lane another share each pass as well.
        has_other_source = scope.version > 1 and not is_shard_list(self.pipeline[0])
        shares_change = has_other_source or any(map(own_splitter, shuffled))
        if lanes == 1 or not shares_change:
            return 1
        if self.repetitions <= _MOST_EMPTY_PASSES:
            return _MOST_EMPTY_PASSES
        return empty_passes_among(lanes)


def _has_seed(pipeline: Pipeline) -> bool:
    seeds = [getattr(stage, "seed", None) for stage in pipeline.pipeline]
    return any(seed is not None for seed in (pipeline._given_seed, *seeds))


def _differs_by_rank(pipeline: Pipeline) -> bool:
    stages = pipeline.pipeline
    return isinstance(stages[0], ResampledShards) or has_splitter(stages, "rank")
