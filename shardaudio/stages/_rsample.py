"""Keeps a random share of the values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..engine._ids import Id
from ..engine._random import draw_for
from ..engine._stage import Context, Stage


class RandomSample(Stage):
    """Keep a random part of the values, which is another in each pass.

    Args:
        p: The probability that a value is kept.
    """

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p must lie between 0 and 1, not {p!r}")
        self.p = p

    def describe(self) -> str:
        return f"rsample({self.p})"

    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        earlier = sum(isinstance(stage, RandomSample) for stage in context.before)
        key = context.key("rsample", earlier, context.lane_salt())
        return (value for value in inputs if draw_for(key, context.current_id) < self.p)

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        """Another lane may have kept them, by its own draws."""
        return context.recall_inputs(ids)
