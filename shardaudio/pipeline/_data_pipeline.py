"""A list of stages, as a dataset."""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, SupportsIndex, TypeVar

import webdataset

from ._closures import PicklesClosures
from ._cursor import Course, Cursor, redeal_passes
from ._deal import Deal, OldLanes, cannot_redeal
from ._epoch import Choice, ChosenEpoch, NextEpoch
from ._foreign import name_of
from ._head import is_listed
from ._lane import LaneFinder
from ._nesting import within
from ._outermost import OutermostCursor
from ._pass import outline
from ._plan import plan
from ._random import plain_seed
from ._resumable import Outline, Resumable
from ._scope import Scope, current_scope, enclosing_scope
from ._shard_lists import ResampledShards
from ._shuffle import Shuffle
from ._snapshot import Snapshot
from ._split import has_splitter, own_splitter
from ._tally import Tally

Pipeline = TypeVar("Pipeline", bound="DataPipeline")
_MOST_EMPTY_PASSES = 10_000


def patience(lanes: int) -> int:
    """Where shards are dealt anew each pass, one empty hand says little about the next."""
    return 1 if lanes == 1 else min(16 * lanes, 256)


class DataPipeline(webdataset.DataPipeline, PicklesClosures, Resumable):
    """A source followed by stages, as in webdataset. It splits only where a splitter stands."""

    _may_be_empty = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._given_seed: object = None
        self._lanes = LaneFinder()
        self._chosen_epoch = ChosenEpoch()
        self._next_epoch = NextEpoch()
        self._tally = Tally()

    def set_epoch(self, epoch: int) -> None:
        """Fix the order and the crops of the next pass, in any loader's workers too."""
        self._chosen_epoch.set(epoch)

    def compose(self: Pipeline, *args: Any) -> Pipeline:
        """A copy with more stages. It follows this one's `set_epoch`, but not the reverse."""
        longer: Pipeline = super().compose(*args)
        longer._chosen_epoch = ChosenEpoch(self._chosen_epoch)
        longer._next_epoch = self._next_epoch.derived(" ".join(map(name_of, args)))
        return longer

    @property
    def stats(self) -> dict[str, Any]:
        """What has been read, skipped and decoded since `iter()`, and where the time went."""
        return self._tally.summary()

    def __iter__(self) -> Iterator[Any]:
        if type(self).iterator is not DataPipeline.iterator:
            values: Iterator[Any] = super().__iter__()
            return values
        return self._cursor(has_limit=True)

    def iterator(self) -> Iterator[Any]:
        return self._cursor(has_limit=False)

    def iterator1(self) -> Iterator[Any]:
        return Cursor(self, enclosing_scope(), Course(plan(self.pipeline, self.invoke), 1, None, 1))

    def _cursor(self, has_limit: bool) -> Cursor:
        enclosing = current_scope()
        scope = self._in_epoch(enclosing or Scope(None, self._seed()))
        self._tally, course = scope.tally, self._course(scope)
        course = course if has_limit else course._replace(limit=None)
        return (Cursor if enclosing else OutermostCursor)(self, scope, course)

    def _in_epoch(self, scope: Scope) -> Scope:
        """Follow `set_epoch` and count this pass, unless a loader of ours has done that."""
        choice = self._choice()
        if choice.time > scope.chosen_at:
            scope = replace(scope, epoch=choice.epoch, deal=choice.epoch, chosen_at=choice.time)
        elif scope.epoch is not None or not any(map(_has_seed, self._pipelines())):
            return scope
        lane = self._lanes.find(scope.in_group)
        epoch = max(each._next_epoch.get(lane, choice) for each in self._pipelines())
        further = epoch - choice.epoch if scope.version > 1 else 0
        scope = replace(scope, further=scope.choose(f"further {choice.epoch}", further))
        self._count_pass(scope)
        return scope

    def _count_pass(self, scope: Scope) -> None:
        lane, choice = self._lanes.find(scope.in_group), self._choice()
        for each in self._pipelines():
            each._next_epoch.set(lane, choice, (scope.epoch or 0) + scope.further + 1)

    def _pipelines(self) -> list[DataPipeline]:
        """This one, and those that it reads from."""
        return [each for each in within(self) if isinstance(each, DataPipeline)]

    def _choice(self) -> Choice:
        return max(each._chosen_epoch.get() for each in self._pipelines())

    def _seed(self) -> int | None:
        return None if self._given_seed is None else plain_seed(self._given_seed)

    def _adapt(self, scope: Scope) -> Scope:
        """Add to the scope of a pass what follows from this pipeline's splitters and seeds."""
        scope.may_split |= any(stage is webdataset.split_by_node for stage in self.pipeline)
        if scope.version == 1:
            scope.split_later, choice = frozenset(), self._chosen_epoch.get()
            scope.epoch = choice.epoch if scope.epoch is None and choice.time else scope.epoch
            return scope
        pipelines = self._pipelines()
        seeds = [each._seed() for each in pipelines if is_listed(each.pipeline[0])]
        is_seeded = bool(seeds) and None not in seeds
        if is_seeded and scope.seed is None:
            scope.seed = 0  # The stages around seeded datasets are not left to chance either.
        scope.ranks_alike = is_seeded and not any(map(_differs_by_rank, pipelines))
        return scope

    def _course(self, scope: Scope) -> Course:
        is_plain = type(self).iterator1 is DataPipeline.iterator1
        stages = plan(self.pipeline, self.invoke) if is_plain else [self.iterator1]
        limit = self.nsamples if self.repetitions != 1 and self.nsamples > 0 else None
        return Course(stages, self.repetitions, limit, self._patience(scope))

    def _patience(self, scope: Scope) -> int:
        _, world_size, _, num_workers = self._lanes.find(scope.in_group)
        shuffled = itertools.dropwhile(lambda stage: not isinstance(stage, Shuffle), self.pipeline)
        # Any other source than a list of shards may deal anew as well.
        may_deal = scope.version > 1 and not is_listed(self.pipeline[0])
        if world_size * num_workers == 1 or not (may_deal or any(map(own_splitter, shuffled))):
            return 1
        if self.repetitions <= _MOST_EMPTY_PASSES:
            return _MOST_EMPTY_PASSES
        return patience(world_size * num_workers)

    def _is_resumable(self) -> bool:
        kind = type(self)
        return kind.__iter__ is DataPipeline.__iter__ and kind.iterator is DataPipeline.iterator

    def _start(self, scope: Scope, saved: Snapshot) -> Cursor:
        self._tally = scope.tally
        return Cursor(self, scope, self._course(scope), saved)

    def _redeal(self, scope: Scope, olds: OldLanes, deal: Deal) -> list[Snapshot]:
        lane = self._lanes.find(scope.in_group)
        if any(map(own_splitter, self.pipeline)) and lane[:2] != deal.lane[:2]:
            raise cannot_redeal("the datasets differ in rank= or world_size=. Give them the same")
        return redeal_passes(self, scope, self._course(scope), olds, deal)

    def _outline(self) -> Outline:
        course = self._course(Scope(None))
        result = outline(course.stages)
        if seed := self._seed():
            result.stages.append((f"seed={seed}", False))
        if course.passes != 1:
            passes = "" if course.passes == sys.maxsize else course.passes
            result.stages.append((f"repeat({passes})", False))
        if course.limit:
            result.stages.append((f"with_epoch({course.limit})", True))
        return result

    def with_length(self: Pipeline, n: int, silent: bool = False) -> Pipeline:
        """Set what `len()` says. It does not change what an epoch holds."""
        if not silent:
            warnings.warn(
                "with_length() sets only what len() says, not how many samples an epoch has. "
                "Pass silent=True to hide this.",
                stacklevel=2,
            )
        self.size = n
        if not isinstance(self, _Sized):
            base: type = type(self)
            self.__class__ = _sized(base)
        return self


def _has_seed(pipeline: DataPipeline) -> bool:
    seeds = [getattr(stage, "seed", None) for stage in pipeline.pipeline]
    return any(seed is not None for seed in (pipeline._given_seed, *seeds))


def _differs_by_rank(pipeline: DataPipeline) -> bool:
    stages = pipeline.pipeline
    return isinstance(stages[0], ResampledShards) or has_splitter(stages, "rank")


class _Sized(PicklesClosures):
    """Only a pipeline with a length may have `__len__`: training frameworks look for it."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _new_sized, (type(self).__bases__[0],), self.__getstate__()


@functools.cache
def _sized(base: type) -> type[Any]:
    return type(base.__name__, (base, _Sized), {})


def _new_sized(base: type) -> object:
    return object.__new__(_sized(base))
