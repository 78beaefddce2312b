"""Stages that give any number of outputs for each input, made from that input alone.

An output's id is (its input's id, its number among that input's outputs).
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..engine._ids import Id, from_json
from ..engine._stage import Context, StatefulStage
from ..engine._stage_state import StageState


@dataclass
class FlatMapState(StageState):
    begun: Sequence[tuple[Id, int]] = ()
    """An input's id, and how many of its outputs were given. Other lanes may have left more."""

    def needs_recall(self) -> bool:
        return True


class FlatMap(StatefulStage[FlatMapState]):
    """A subclass gives `outputs` and `describe`, and is then resumed between any two outputs."""

    @abstractmethod
    def outputs(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        """Yield all outputs of one input before taking the next."""

    def new_state(self) -> FlatMapState:
        return FlatMapState()

    def iterate(
        self, inputs: Iterator[Any], state: FlatMapState, context: Context
    ) -> Iterator[Any]:
        waiting = sorted(from_json(state.begun), reverse=True)
        already_given = 0

        def begun_inputs() -> Iterator[Any]:
            nonlocal already_given
            for value in context.recall_inputs([input_id for input_id, _ in reversed(waiting)]):
                input_id, already_given = waiting.pop()
                while input_id != context.current_id:  # It could not be made again.
                    input_id, already_given = waiting.pop()
                yield value
            waiting.clear()
            already_given = 0

        if waiting:
            inputs = itertools.chain(begun_inputs(), inputs)
        for input_id, number, value in self._numbered_outputs(inputs, context):
            if number >= already_given:
                state.begun = [(input_id, number + 1), *waiting]
                context.current_id = input_id, number
                yield value

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        wanted = set(ids)
        inputs = context.recall_inputs(sorted({input_id for input_id, _ in ids}))
        for input_id, number, value in self._numbered_outputs(inputs, context):
            if (input_id, number) in wanted:
                context.current_id = input_id, number
                yield value

    def _numbered_outputs(
        self, inputs: Iterator[Any], context: Context
    ) -> Iterator[tuple[Id, int, Any]]:
        input_id, number = context.current_id, 0

        def watched_inputs() -> Iterator[Any]:
            nonlocal input_id, number
            for value in inputs:
                input_id, number = context.current_id, 0
                yield value

        for value in self.outputs(watched_inputs(), context):
            yield input_id, number, value
            number += 1
