"""One pass of a pipeline in one lane: the chain of its stages, and their states."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import GeneratorType
from typing import Any

from ..engine._scope import Scope
from ..engine._stage import Context, Recall, StatefulStage, split_levels
from ..engine._stage_state import StageState
from ..errors import StateError
from ..stages._foreign import Invoke
from ._shard_plan import ShardPlan, plan_length
from ._signature import is_replayed
from ._source import StatefulIterator, is_resumable
from ._states import PassState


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
