"""A slice of a stream, in place of webdataset's `slice`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..engine._stage import Context, StatefulStage
from ..engine._stage_state import StageState


@dataclass
class SliceState(StageState):
    given: int = 0


def take_slice(inputs: Iterator[Any], state: SliceState, bounds: slice) -> Iterator[Any]:
    """After a resume, `inputs` start just behind the last value that was given."""
    start, stop, step = bounds.start or 0, bounds.stop, bounds.step or 1
    if state.given:
        consumed = start + (state.given - 1) * step + 1
        start = step - 1
        stop = None if stop is None else stop - consumed
    for value in itertools.islice(inputs, start, stop, step):
        state.given += 1
        yield value


class Slice(StatefulStage[SliceState]):
    def __init__(self, *bounds: int | None) -> None:
        self._bounds = slice(*bounds)

    def describe(self) -> str:
        return str(self._bounds)

    def new_state(self) -> SliceState:
        return SliceState()

    def iterate(self, inputs: Iterator[Any], state: SliceState, context: Context) -> Iterator[Any]:
        return take_slice(inputs, state, self._bounds)
