"""Which rows share a batch. Rows come back through `put_back` when another in theirs fails."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ..engine._random import draw_below
from ..engine._stage_state import Buffer, GroupBuffer
from ._format import FormatState
from ._rows import BatchRow


class InOrder(Iterator[list[BatchRow]]):
    def __init__(self, rows: Iterator[BatchRow], batch_size: int, drop_last: bool) -> None:
        self._rows = rows
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._held: list[BatchRow] = []

    def room(self) -> int:
        """How many rows the next batch will take."""
        return self._batch_size

    def put_back(self, rows: list[BatchRow]) -> None:
        self._held = rows

    def __next__(self) -> list[BatchRow]:
        batch = [*self._held, *itertools.islice(self._rows, self._batch_size - len(self._held))]
        self._held = []
        if len(batch) < (self._batch_size if self._drop_last else 1):
            raise StopIteration
        return batch


def cut(lengths: Sequence[int], max_frames: int, max_rows: int | None) -> tuple[list[range], range]:
    """Cut sorted lengths into full batches, and the rest, which has room for another row."""
    full: list[range] = []
    start = longest = 0
    for index, length in enumerate(lengths):
        if (index - start + 1) * max(longest, length) > max_frames:
            full.append(range(start, index))
            start, longest = index, 0
        longest = max(longest, length, 1)
        count = index - start + 1
        if count == max_rows or (count + 1) * longest > max_frames:
            full.append(range(start, index + 1))
            start, longest = index + 1, 0
    return full, range(start, len(lengths))


@dataclass
class BucketState(FormatState):
    held: Buffer = field(default_factory=Buffer)
    """Rows that wait for the next round of sorting."""
    groups: GroupBuffer = field(default_factory=GroupBuffer)
    """The batches of this round that have not left yet."""
    room: int = 0
    """How many more rows may be taken in."""
    rounds: int = 0
    draws: int = 0


class ByDuration(Iterator[list[BatchRow]]):
    """Sorts `buffer_size` rows at a time, cuts them into batches, and yields those shuffled.

    Each batch that leaves makes room for rows of the next round, so reading stays steady.
    """

    def __init__(
        self,
        rows: Iterator[BatchRow],
        max_frames: Callable[[BatchRow], int],
        batch_size: int | None,
        buffer_size: int,
        drop_last: bool,
        key: int,
        state: BucketState,
    ) -> None:
        """`max_frames` takes a row, since only a clip can tell the rate."""
        self._rows = rows
        self._max_frames = max_frames
        self._batch_size = batch_size
        self._buffer_size = buffer_size
        self._drop_last = drop_last
        self._key = key
        self._state, self._pool, self._ready = state, state.held, state.groups

    def room(self) -> int:
        return self._state.room

    def put_back(self, rows: list[BatchRow]) -> None:
        for row in rows:
            self._pool.add(row.id, row)
        self._state.room -= len(rows)

    def __next__(self) -> list[BatchRow]:
        is_drained = self._fill()
        while not self._ready:
            if self._pool:
                self._plan(is_drained)
            if not self._ready:
                if is_drained:
                    raise StopIteration
                self._state.room = self._buffer_size  # The buffer is smaller than one batch.
                is_drained = self._fill()
        batch: list[BatchRow] = self._ready.take()[1]
        self._state.room += len(batch)
        return batch

    def _fill(self) -> bool:
        """Returns whether the rows have run out."""
        room = self._state.room
        for row in itertools.islice(self._rows, max(room, 0)):
            self._pool.add(row.id, row)
            room -= 1
        self._state.room = room
        return room > 0

    def _plan(self, is_drained: bool) -> None:
        # The rest waits for the next round. That one cuts from the other end, so it leaves then.
        is_reversed = self._state.rounds % 2 == 0
        self._state.rounds += 1
        rows = sorted(self._pool.values, key=lambda row: row.width, reverse=is_reversed)
        lengths = [row.width for row in rows]
        cuts, rest = cut(lengths, self._max_frames(rows[0]), self._batch_size)
        if is_drained and rest and not self._drop_last:
            cuts, rest = [*cuts, rest], rest[:0]
        batches = [rows[batch.start : batch.stop] for batch in self._shuffled(cuts)]
        self._ready.replace((tuple(row.id for row in batch), batch) for batch in batches)
        self._pool.replace((rows[index].id, rows[index]) for index in rest)

    def _shuffled(self, cuts: list[range]) -> list[range]:
        """All at once, since batches that leave from the end change little in a state."""
        for last in reversed(range(len(cuts))):
            index = draw_below(self._key, self._state.draws, last + 1)
            cuts[index], cuts[last] = cuts[last], cuts[index]
            self._state.draws += 1
        return cuts
