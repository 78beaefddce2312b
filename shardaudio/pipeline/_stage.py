"""What our own stages are, and what they know of the pipeline around them.

Values flow between stages bare, as in webdataset. A value's id travels beside it, in
`Run.current`, so a user's function may return anything. A stage that maps one input to at most one
output leaves the id alone, and has no state. One that holds values reads the id after each pull,
sets it before each yield, and keeps its state in its `Memory`.

On resume, held values are *recalled*: made again from their ids, by the stages before.
"""

from __future__ import annotations

import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import webdataset

from ._deal import Deal
from ._ids import Id
from ._lane import Lane, LaneFinder
from ._memory import Memory
from ._scope import Scope, enclosing_scope
from ._snapshot import Snapshot, pack

Handler: TypeAlias = Callable[[Exception], bool | None]
"""Raises, or returns True to skip what failed, or False to stop."""
Recall: TypeAlias = Callable[[Sequence[Id]], Iterator[Any]]
"""Takes sorted ids and yields their values in that order, setting `Run.current` as a stage does."""
_Prepare: TypeAlias = Callable[[Iterator[Any]], Iterator[Any]]


@dataclass
class Run:
    """One pass of one pipeline in one lane."""

    scope: Scope
    lane: Lane
    current: Id = 0

    def handle(self, handler: Handler, error: Exception) -> bool:
        return self.scope.handle(handler, error)

    def feed(self, pairs: Iterable[tuple[Id, Any]]) -> Iterator[Any]:
        for self.current, value in pairs:
            yield value

    def pair(self, values: Iterable[Any]) -> Iterator[tuple[Id, Any]]:
        return ((self.current, value) for value in values)


@dataclass(frozen=True)
class Context:
    """A stage's place in a run."""

    run: Run
    before: Sequence[Any] = ()
    after: Sequence[Any] = ()
    memory: Memory = field(default_factory=Memory)
    recall_inputs: Recall = iter
    may_read_ahead: bool = False
    """Inputs can be recalled, and taking one that is never used changes no later pass."""

    def recall(self, ids: Iterable[Id], prepare: _Prepare) -> dict[Id, tuple[Id, Any]]:
        """These inputs, made again and put through `prepare`. Each comes beside its own id."""
        if not (wanted := sorted(set(ids))):
            return {}
        found = {pair[0]: pair for pair in self.run.pair(prepare(self.recall_inputs(wanted)))}
        if len(found) < len(wanted):
            warnings.warn(
                f"{len(wanted) - len(found):,} of the {len(wanted):,} values that a buffer held "
                "were dropped when they were made again. A filter before it is random, or a "
                "handler skipped them.",
                stacklevel=2,
            )
        return found

    def restore(self, prepare: _Prepare = iter) -> Memory:
        """The memory, with its held and grouped values recalled."""
        held, groups = self.memory.held, self.memory.groups
        found = self.recall(itertools.chain(held.ids, *groups.ids), prepare)
        held.replace(found[id] for id in held.ids if id in found)
        lists = ([found[id] for id in ids if id in found] for ids in groups.ids)
        groups.replace((tuple(dict(pairs)), list(dict(pairs).values())) for pairs in lists if pairs)
        return self.memory

    def splits_later(self) -> frozenset[str]:
        """The levels by which this stage's output is split, here or in an enclosing pipeline."""
        levels = (stage.splits for stage in self.after if isinstance(stage, Stage))
        return self.run.scope.split_later.union(filter(None, levels))

    def is_dealt_to(self, level: str) -> bool:
        """Whether several ranks, or workers, each take a share of this stage's output."""
        lane = self.run.lane
        count = lane.world_size if level == "rank" else lane.num_workers
        return count > 1 and level in self.splits_later()

    def own_lane(self) -> tuple[int, int]:
        """(rank, worker), with 0 for whichever must agree on this stage's output."""
        lane, levels = self.run.lane, self.splits_later()
        return (
            0 if "rank" in levels or self.run.scope.ranks_alike else lane.rank,
            0 if "worker" in levels else lane.worker,
        )

    def key(self, *salt: object) -> int:
        """A key that differs each epoch, even where nobody says which epoch it is."""
        scope = self.run.scope
        if self.is_dealt_to("rank"):
            return scope.deal_key(*salt, 0)
        if self.is_dealt_to("worker"):
            return scope.key(*salt, 0) if scope.is_repeatable else scope.workers_key(*salt)
        return scope.own_key(*salt) if scope.is_repeatable else scope.random_key(*salt)

    def seeded_key(self, *salt: object, seed: int | None = None) -> int:
        """A key that is never left to chance."""
        scope = self.run.scope
        if self.is_dealt_to("rank"):
            return scope.deal_key(*salt, seed=seed)
        return (scope.key if self.is_dealt_to("worker") else scope.lane_key)(*salt, seed=seed)


class Stage(webdataset.PipelineStage, ABC):
    splits: str | None = None
    """Either "rank" or "worker", if the stage divides its input among those."""
    remembers = False
    """It uses its memory."""
    holds = False
    """On resume it recalls some of its inputs."""
    is_adjustable = False
    """Its settings, such as a batch size, may change when the number of lanes does."""
    drops_rest = False
    """It drops the inputs that are too few for a last output."""
    expands = False
    """It makes any number of outputs of each input, from that input alone."""
    is_opaque = False
    """Nothing is known of its state."""

    @abstractmethod
    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]: ...

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        """Make these outputs again."""
        return self.apply(context.recall_inputs(ids), context)

    def redeal(self, memories: Sequence[Snapshot], deal: Deal) -> list[Snapshot]:
        """A memory for each new hand, from those of all old lanes."""
        names = "held", "ahead", "backlog"
        lists = [memory[name] for memory in memories for name in names if name in memory]
        runs = deal.runs_of(lists)
        grouped = deal.runs_of([memory["groups"] for memory in memories if "groups" in memory])
        return [
            {"backlog": pack(sorted({*run, *(id for ids in groups for id in ids)}, reverse=True))}
            for run, groups in zip(runs, grouped, strict=True)
        ]

    def describe(self) -> str:
        """Its name, and in brackets the settings that a saved state depends on."""
        return type(self).__name__.lower()

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        """Outside our pipelines, a stage is a function of an iterable, as in webdataset."""
        scope = enclosing_scope().begin_pass(type(self), None)
        run = Run(scope, LaneFinder().find(scope.in_group))
        return self.apply(run.feed(enumerate(source)), Context(run))

    def __call__(self, source: Iterable[Any]) -> Iterator[Any]:
        return self.run(source)

    def __repr__(self) -> str:
        return f"<{self.describe()}>"


class Selector(Stage):
    """A stage that passes on some of its inputs, unchanged, in some order."""

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        return context.recall_inputs(ids)
