"""A map whose randomness belongs to the sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from webdataset import filters, reraise_exception

from ..engine._random import make_key
from ..engine._scope import Handler
from ..engine._stage import Context, Stage


class RandomMap(Stage):
    """Like `map`, but calls `f(value, generator)` with a NumPy generator seeded for that value.

    The draws follow the seed and the epoch, and are the same after a resume.

    Args:
        f: Returns the new value, or None to drop it.
        handler: Gets what `f` raises.
    """

    def __init__(
        self, f: Callable[[Any, np.random.Generator], Any], handler: Handler = reraise_exception
    ) -> None:
        self._f = f
        self._handler = handler

    def describe(self) -> str:
        return "random_map"

    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        earlier = sum(isinstance(stage, RandomMap) for stage in context.before)
        key = context.key("random_map", earlier)
        outputs: Iterator[Any] = filters.map(
            lambda value: self._f(value, np.random.default_rng(make_key(key, context.current_id))),
            lambda error: context.handle(self._handler, error),
        )(inputs)
        return outputs
