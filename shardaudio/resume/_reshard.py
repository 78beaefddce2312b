"""Dealing: who gets which shards of a fresh pass, and which of what other lanes have left."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from ..engine._ids import Id
from ..engine._lane import Lane
from ..engine._saved_ids import Packed, Snapshot, unpack
from ..errors import StateError

T = TypeVar("T")

SPAN = "__span__"
"""In a shard's dict: the part that this lane reads."""

FINISHED = "finished"
OldLanes: TypeAlias = Mapping[Lane, Snapshot]
"""Each old lane's snapshot, or None if it had not begun, or FINISHED."""


class Span(NamedTuple):
    """Every `step`-th sample of a shard, from the place `first` on."""

    first: int = 0
    step: int = 1
    after: tuple[int, int, int] | None = None
    """The place, offset and check of an earlier sample, to jump to."""

    def share(self, number: int, shares: int) -> Span:
        return Span(self.first + number * self.step, self.step * shares, self.after)


def hand_of(
    items: Sequence[T], hand: int, hands: int, share: Callable[[T, int, int], T] | None
) -> Sequence[T]:
    """Deal in turn. With fewer items than hands, `share` divides each among several."""
    if share is None or not 0 < len(items) < hands:
        return items[hand::hands]
    number, index = divmod(hand, len(items))
    return [share(items[index], number, len(range(index, hands, len(items))))]


@dataclass(frozen=True)
class Deal:
    """What remains is pooled and dealt into `count` hands. We want those in `hands`."""

    lane: Lane
    """This rank, in the new layout."""
    hands: Sequence[int]
    count: int

    def to_workers(self, workers: int) -> Deal:
        hands = [worker * self.count + hand for hand in self.hands for worker in range(workers)]
        return Deal(self.lane._replace(num_workers=workers), hands, self.count * workers)

    def runs_of(self, lists: Sequence[Packed]) -> Iterator[list[Id]]:
        """Each hand's run of all these ids. A run lies in few lists, and so in few shards."""
        ends = list(itertools.accumulate(packed["count"] for packed in lists))
        total = ends[-1] if ends else 0
        for hand in self.hands:
            start, stop = total * hand // self.count, total * (hand + 1) // self.count
            yield [
                id
                for packed, end in zip(lists, ends, strict=True)
                if start < end and (begin := end - packed["count"]) < stop
                for id in unpack(packed)[max(start - begin, 0) : stop - begin]
            ]


def cannot_redeal(reason: str) -> StateError:
    return StateError(
        f"These states cannot be resumed on another number of ranks or workers: {reason}. Or "
        "resume with the numbers that they were saved with."
    )
