"""A slice of a stream, in place of webdataset's `slice`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..engine._saved_ids import Snapshot
from ..engine._stage import Context, Selector
from ..engine._stage_state import Memory
from ..resume._reshard import Deal, cannot_redeal


def take_slice(source: Iterator[Any], memory: Memory, bounds: slice) -> Iterator[Any]:
    start, stop, step = bounds.start or 0, bounds.stop, bounds.step or 1
    given = memory.notes.get("given", 0)
    if given:
        pulled = start + (given - 1) * step + 1
        start, stop = step - 1, None if stop is None else stop - pulled
    for memory.notes["given"], value in enumerate(
        itertools.islice(source, start, stop, step), given + 1
    ):
        yield value


class Slice(Selector):
    remembers = True

    def __init__(self, *bounds: int | None) -> None:
        self._bounds = slice(*bounds)

    def describe(self) -> str:
        return str(self._bounds)

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        return take_slice(source, context.memory, self._bounds)

    def redeal(self, memories: Sequence[Snapshot], deal: Deal) -> list[Snapshot]:
        raise cannot_redeal("slice counts within each lane. Slice the list of shards instead")
