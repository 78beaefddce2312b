"""What a stage is, and what it knows of the pipeline around it.

Values flow between stages bare, as in webdataset. A value's id travels beside it, in
`context.current_id`, so a user's function may return anything.

A state never holds values, only their ids. On resume those values are *recalled*: the stages before
make them again from the ids.

    Stage           maps each input to at most one output, and leaves the id alone
    StatefulStage   counts or holds values, and keeps all that in a `StageState`
    FlatMap         gives any number of outputs for each input (stages/_flat_map.py)
"""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar, cast

import webdataset

from ._ids import Id
from ._lane import LaneFinder, Level
from ._scope import Scope, SharedBy, enclosing_scope
from ._stage_state import StageState

State = TypeVar("State", bound=StageState)
Recall: TypeAlias = Callable[[Sequence[Id]], Iterator[Any]]
"""Takes sorted ids and yields their values in that order, each with its id as the current one."""
Prepare: TypeAlias = Callable[[Iterator[Any]], Iterator[Any]]


class Context(Scope):
    """All that a stage can know: everything about the running pass, and its own place in it.

    Most stages need only `current_id`, `key` and `handle`.

    Args:
        scope: The pass. Its attributes are shared, not copied: what one stage sets, all see.
        before: The pipeline's source, and the stages between it and this one.
        after: The stages that follow.
        state: The stage's own state.
        recall_inputs: Makes the stage's inputs again from their ids.
        may_read_ahead: Inputs can be recalled, and taking one that is never used changes no
            later pass.
    """

    __slots__ = ("after", "before", "may_read_ahead", "recall_inputs", "state")

    def __init__(
        self,
        scope: Scope,
        before: Sequence[Any] = (),
        after: Sequence[Any] = (),
        state: StageState | None = None,
        recall_inputs: Recall = iter,
        may_read_ahead: bool = False,
    ) -> None:
        self.__dict__ = scope.__dict__  # Only the slots are its own.
        self.before, self.after = before, after
        self.state = state or StageState()
        self.recall_inputs = recall_inputs
        self.may_read_ahead = may_read_ahead

    def key(self, *salt: object) -> int:
        """A random key for this stage that is new in each pass, and the same after a resume."""
        shared_by = self.shared_by()
        return self.pass_key(*salt, *self.fresh_salt(shared_by), shared_by=shared_by)

    def shared_by(self) -> SharedBy:
        """Lanes that each take a share of this stage's output must agree on that output."""
        if self.is_split_by("rank"):
            return "ranks"
        return "workers" if self.is_split_by("worker") else "lane"

    def is_split_by(self, level: Level) -> bool:
        """Whether several ranks, or workers, each take a share of this stage's output."""
        lane = self.lane
        count = lane.world_size if level == "rank" else lane.num_workers
        return count > 1 and level in self.later_splits()

    def later_splits(self) -> frozenset[Level]:
        """The levels by which this stage's output is split, here or in an enclosing pipeline."""
        return self.split_later | split_levels(self.after)

    def lane_salt(self) -> tuple[int, int]:
        """Salt that differs between lanes: (rank, worker), with 0 for whichever must agree."""
        lane, levels = self.lane, self.later_splits()
        rank = 0 if "rank" in levels or self.ranks_alike else lane.rank
        worker = 0 if "worker" in levels else lane.worker
        return rank, worker

    def recall(self, ids: Iterable[Id], prepare: Prepare) -> dict[Id, tuple[Id, Any]]:
        """Make these inputs again, and put them through `prepare`.

        Returns:
            The pair (id, value) under each id. A saved id is a plain tuple, and the pair's is not.
        """
        wanted = sorted(set(ids))
        if not wanted:
            return {}
        pairs = self.with_ids(prepare(self.recall_inputs(wanted)))
        found = {pair[0]: pair for pair in pairs}
        if len(found) < len(wanted):
            warnings.warn(
                f"{len(wanted) - len(found):,} of the {len(wanted):,} values that a buffer held "
                "were dropped when they were made again. A filter before it is random, or a "
                "handler skipped them.",
                stacklevel=2,
            )
        return found


class Stage(webdataset.PipelineStage, ABC):
    """A step of a pipeline. As it stands, one that maps each input to at most one output."""

    @abstractmethod
    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        """The outputs of one pass."""

    def describe(self) -> str:
        """Its name, and in brackets the settings that a saved state depends on."""
        return type(self).__name__.lower()

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        """Make the outputs with these ids again."""
        return self.apply(context.recall_inputs(ids), context)

    def new_state(self) -> StageState:
        """The state at the start of a pass."""
        return StageState()

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        """Outside our pipelines, a stage is a function of an iterable, as in webdataset."""
        scope = enclosing_scope().begin_pass(type(self), None)
        scope.lane = LaneFinder().find(scope.in_group)
        inputs = scope.without_ids(enumerate(source))
        return self.apply(inputs, Context(scope, state=self.new_state()))

    def __call__(self, source: Iterable[Any]) -> Iterator[Any]:
        return self.run(source)

    def __repr__(self) -> str:
        return f"<{self.describe()}>"


class StatefulStage(Stage, Generic[State]):
    """A stage that counts or holds values. A subclass gives `new_state`, `iterate` and `describe`.

    Saving and restoring the state is done for it. On another number of lanes, the values in its
    buffers come to the new lanes as their first inputs, and its counters start again.
    """

    drop_last = False
    """Whether it drops the inputs that are too few for a last output."""

    @abstractmethod
    def new_state(self) -> State: ...

    @abstractmethod
    def iterate(self, inputs: Iterator[Any], state: State, context: Context) -> Iterator[Any]:
        """Yield the outputs. At each `yield`, `state` and the current id must be up to date."""

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        """This is right for a stage whose outputs are some of its inputs, in any order."""
        return context.recall_inputs(ids)

    def as_held(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        """Recalled inputs in the form that the stage keeps in its buffers."""
        return inputs

    def state_of(self, context: Context) -> State:
        return cast(State, context.state)

    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        state = self.state_of(context)
        outputs = self.iterate(inputs, state, context)
        has_saved_ids = any(buffer.ids for buffer in state.buffers().values())
        return self._after_refilling(outputs, context) if has_saved_ids else outputs

    def _after_refilling(self, outputs: Iterator[Any], context: Context) -> Iterator[Any]:
        buffers = context.state.buffers().values()
        ids = [input_id for buffer in buffers for input_id in buffer.input_ids()]
        found = context.recall(ids, lambda inputs: self.as_held(inputs, context))
        for buffer in buffers:
            buffer.refill(found)
        yield from outputs


class Splitter:
    """Marks a stage that divides its inputs among ranks, or among workers."""

    level: Level


def split_levels(stages: Iterable[object]) -> frozenset[Level]:
    return frozenset(stage.level for stage in stages if isinstance(stage, Splitter))


def context_at(
    stages: Sequence[Any], index: int, scope: Scope, recall_inputs: Recall = iter
) -> Context:
    """The context of `stages[index]` at the start of a pass. `stages[0]` is the source."""
    state = stages[index].new_state() if index else StageState()
    return Context(scope, stages[:index], stages[index + 1 :], state, recall_inputs)
