"""Runs a pipeline in one lane. A `Pass` chains its stages, and the iterator makes pass on pass."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import GeneratorType
from typing import Any, NamedTuple, Protocol

from ..engine._ids import Id, InnerId, to_json
from ..engine._scope import CURRENT, END, Scope
from ..engine._stage import Context, Recall, StatefulStage, split_levels
from ..engine._stage_state import StageState
from ..errors import StateError
from ..stages._foreign import Invoke
from ._compile import is_replayed
from ._shard_plan import ShardPlan, plan_length
from ._source import StatefulIterator, is_resumable
from ._states import NOT_EMPTY, PassState, PipelineState

FRESH_PIPELINE = PipelineState(given=0, number=0, empty=0, passes=[])

close_at_exit: weakref.WeakSet[Any] = weakref.WeakSet()
"""Python may clear our modules before it drops a script's iterators, as it does once torch has
imported dill. Their generators would then fail as they close, and print tracebacks."""


@atexit.register
def _close_iterators() -> None:
    for iterator in list(close_at_exit):
        with contextlib.suppress(ValueError):  # A user's thread is running it.
            iterator.close()


class Pass:
    """`values` iterates the outputs of the last stage, and `recall` makes some of them again."""

    def __init__(
        self, stages: Sequence[Any], scope: Scope, invoke: Invoke, saved: PassState | None
    ) -> None:
        saved = saved or {}
        self.scope = scope
        self._replay = _Replay(saved.get("given", 0)) if is_replayed(stages) else None
        if saved and ("given" in saved) != bool(self._replay):
            raise StateError(
                "A stage was wrapped in shardaudio.stateless, or unwrapped, since the state was "
                "saved. Build the pipeline as it was, or start without the state."
            )
        self._source, values, self.recall = _open_source(stages, scope, invoke, saved.get("source"))
        self._states: dict[str, StageState] = {}
        self._chain = [values]
        length = plan_length(stages)
        may_read_ahead = not self._replay and (length > 0 or _bears_reading_ahead(stages[0], scope))
        for index in range(max(length, 1), len(stages)):
            stage, before, after = stages[index], stages[:index], stages[index + 1 :]
            context = Context(scope, before, after, stage.new_state(), self.recall, may_read_ahead)
            if isinstance(stage, StatefulStage):
                context.state.load(saved.get("stages", {}).get(str(index)) or {})
                self._states[str(index)] = context.state
                values = _inputs_of(context, values)
            values = stage.apply(values, context)
            self._chain.append(values)
            self.recall = functools.partial(stage.recall, context)
        self.values = self._replay.rest_of(values) if self._replay else values

    def close(self) -> None:
        """An error's traceback may hold the stages for long. They let go of their shards now."""
        for values in reversed(self._chain):
            if isinstance(values, GeneratorType):
                with contextlib.suppress(ValueError):  # A user's thread is running it.
                    values.close()

    def draw_keys(self) -> None:
        if isinstance(self._source, ShardPlan):
            self._source.draw_keys()

    def get_state(self, as_patch: bool) -> PassState:
        if self._replay:
            return {"given": self._replay.given}
        stages = {index: state.save(as_patch) for index, state in self._states.items()}
        source = None if self._source is None else self._source.get_state(as_patch)
        return {"source": source, "stages": stages}


class _Replay:
    """Resumes stages whose state is unknown, by passing over the outputs that were given."""

    def __init__(self, given: int) -> None:
        self.given = given

    def rest_of(self, values: Iterator[Any]) -> Iterator[Any]:
        for value in itertools.islice(values, self.given, None):
            self.given += 1
            yield value


def _open_source(
    stages: Sequence[Any], scope: Scope, invoke: Invoke, saved: Any
) -> tuple[ShardPlan | StatefulIterator[Any] | None, Iterator[Any], Recall]:
    """What has the source's state, the source's values, and the way to recall them."""
    if plan_length(stages):
        plan = ShardPlan(stages, scope, invoke, saved)
        return plan, plan.shards(), plan.recall
    inner = replace(scope, split_later=scope.split_later | split_levels(stages))
    if not is_resumable(stages[0]):
        values = inner.iterate(lambda: invoke(stages[0]))
        return None, scope.without_ids(enumerate(values)), iter
    source = stages[0]._start(inner, saved)
    values = scope.without_ids((source.current_id, value) for value in source)
    return source, values, lambda ids: scope.without_ids(source.recall(ids))


def _bears_reading_ahead(source: Any, scope: Scope) -> bool:
    """Where no epoch is set, an inner pipeline may count each pass that it begins."""
    signature = source._signature()
    return bool(signature.can_recall and not (signature.epoch_counters and scope.epoch is None))


def _inputs_of(context: Context, values: Iterator[Any]) -> Iterator[Any]:
    """What other lanes left to a stage, and then the outputs of the stage before it."""
    state = context.state
    if state.is_drained:
        return iter(())
    backlog = _recall_backlog(context) if state.backlog else ()
    return itertools.chain(backlog, values, _mark_drained(state))


def _recall_backlog(context: Context) -> Iterator[Any]:
    backlog = context.state.backlog
    for value in context.recall_inputs(backlog.ids[::-1]):
        while backlog.take()[0] != context.current_id:
            pass  # One that could not be made again.
        yield value
    backlog.replace()


def _mark_drained(state: StageState) -> Iterator[Any]:
    state.is_drained = True
    yield from ()


class Repeat(NamedTuple):
    """How long an iterator goes on."""

    passes: int = 1
    max_values: int | None = None
    max_empty_passes: int = 1
    """So many empty passes in a row show that this lane will never get anything."""
    shifts_ranks: bool = False
    """In each pass a rank takes the next rank's share, so that none always has the smallest."""
    unsplit_if_empty: bool = False
    """After an empty pass, the lane reads the other lanes' shares too."""


class Runnable(Protocol):
    """What the iterator needs of its pipeline."""

    pipeline: list[Any]

    def invoke(self, stage: Any, *args: Any) -> Iterable[Any]: ...

    def _enter_pass(self, scope: Scope) -> None: ...


class PipelineIterator(StatefulIterator[PipelineState]):
    def __init__(
        self,
        pipeline: Runnable,
        stages: Sequence[Any],
        repeat: Repeat,
        scope: Scope,
        saved: PipelineState | None = None,
    ) -> None:
        self._pipeline, self._stages, self._repeat, self._scope = pipeline, stages, repeat, scope
        self._corpus = _corpus_of(pipeline.pipeline[0])
        self._pass: Pass | None = None
        self._go_to(saved)
        close_at_exit.add(self)

    def _go_to(self, saved: PipelineState | None) -> None:
        self.close()
        self.is_closed = False
        if saved:
            self._scope.skip_passes(self._pipeline, self._corpus, saved["number"])
        saved = saved or FRESH_PIPELINE
        self._given = saved["given"]
        self.pass_number = saved["number"]
        self._empty_passes = saved["empty"]
        self._saved_passes: list[PassState | None] = list(saved["passes"])
        self._first_fresh_pass = saved.get("then", 0)
        self._is_unsplit = saved.get("is_unsplit", False)

    def __next__(self) -> Any:
        token = CURRENT.set(self._scope)
        try:
            while self._given != self._repeat.max_values:
                current = self._pass or self._begin_pass()
                if current is None:
                    break
                value = next(current.values, END)
                if value is not END:
                    self._given += 1
                    self._empty_passes = NOT_EMPTY
                    return value
                self._end_pass(current)
        except BaseException:
            self.close()
            raise
        finally:
            CURRENT.reset(token)
        self.close()
        raise StopIteration

    def _begin_pass(self) -> Pass | None:
        """None if there is no further pass."""
        if self.is_closed or self.pass_number >= self._repeat.passes or self.has_given_up:
            return None
        saved = None
        if self._saved_passes:
            saved = self._saved_passes.pop(0)
            self._empty_passes = NOT_EMPTY  # A share of what other lanes left may well be empty.
        elif self.pass_number < self._first_fresh_pass:
            self.pass_number = self._first_fresh_pass
            self._scope.skip_passes(self._pipeline, self._corpus, self.pass_number)
        scope = self._scope.begin_pass(self._pipeline, self._corpus)
        scope.is_unsplit |= self._is_unsplit
        self._pass = self._open_pass(scope, saved)
        return self._pass

    def _open_pass(self, scope: Scope, saved: PassState | None) -> Pass:
        if self._repeat.shifts_ranks:
            scope.rank_shift = scope.passes[-1]
        scope.is_endless |= self._repeat.passes == sys.maxsize
        self._pipeline._enter_pass(scope)
        return Pass(self._stages, scope, self._pipeline.invoke, saved)

    def _end_pass(self, current: Pass) -> None:
        current.close()
        self._pass = None
        self._scope.end_pass(self._corpus)
        self.pass_number += 1
        self._empty_passes += 1
        self._is_unsplit = self._repeat.unsplit_if_empty and self._empty_passes > 0

    def close(self) -> None:
        """Let go of shards and workers. The state stays as it is."""
        self.is_closed = True
        if self._pass is not None:
            self._saved_passes.insert(0, to_json(self._pass.get_state(as_patch=False)))
            self._pass.close()
            self._pass = None
            self._scope.end_pass(self._corpus)

    @property
    def has_given_up(self) -> bool:
        """Whether it has ended because pass after pass gave nothing."""
        return self._empty_passes >= self._repeat.max_empty_passes

    @property
    def current_id(self) -> Id:
        return InnerId(self.pass_number, self._pass and self._pass.scope.current_id)

    def get_state(self, as_patch: bool) -> PipelineState:
        current = [] if self._pass is None else [self._pass.get_state(as_patch)]
        state: PipelineState = {
            "given": self._given,
            "number": self.pass_number,
            "empty": self._empty_passes,
            "passes": [*current, *self._saved_passes],
        }
        if self._first_fresh_pass > self.pass_number:
            state["then"] = self._first_fresh_pass
        if self._is_unsplit:
            state["is_unsplit"] = True
        return state

    def recall(self, ids: Sequence[Id]) -> Iterator[tuple[Id, Any]]:
        for number, group in itertools.groupby(ids, lambda each: each[0]):
            again = self._open_pass(self._scope.inner(number), None)
            values = again.recall([inner_id for _, inner_id in group])
            for inner_id, value in again.scope.with_ids(values):
                yield InnerId(number, inner_id), value


def _corpus_of(source: Any) -> int:
    """Tells a second pass over the same shards, even by a pipeline built anew, from a first."""
    urls = getattr(source, "urls", None)
    return hash(tuple(map(str, urls))) if isinstance(urls, list) else id(source)
