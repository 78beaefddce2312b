"""Keeps a random share of the values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..engine._random import draw_for
from ..engine._stage import Context, Selector


class RandomSample(Selector):
    """Keeps each value with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p must lie between 0 and 1, not {p!r}")
        self.p = p

    def describe(self) -> str:
        return f"rsample({self.p})"

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        earlier = sum(isinstance(stage, RandomSample) for stage in context.before)
        key, run = context.key("rsample", earlier, context.own_lane()), context.run
        return (value for value in source if draw_for(key, run.current) < self.p)
