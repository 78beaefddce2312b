"""The part of a shard that one lane reads."""

from __future__ import annotations

from typing import NamedTuple

from ..formats._samples import Division

SPAN = "__span__"
"""The key under which a shard's dict holds its span. Without one, the whole shard is read."""


class Span(NamedTuple):
    """Every `step`-th sample of a shard, from the place `first` on."""

    first: int = 0
    step: int = 1
    after: tuple[int, int, int] | None = None
    """The place, offset and key's hash of the last sample that was read, to jump to."""
    divisions: tuple[Division, ...] = ()
    """How it came about. A format that gives each lane a stretch goes by these, and by `after`."""

    def divide(self, number: int, parts: int) -> Span:
        """Part `number`, if the samples of this span go to so many `parts` in turn."""
        division = (self.after[0] + 1 if self.after else 0, number, parts)
        divisions = (*self.divisions, division) if parts > 1 else self.divisions
        return Span(self.first + number * self.step, self.step * parts, self.after, divisions)
