"""Inputs that a stage takes early, while its other threads are still at work on its last output."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from ..engine._ids import Id
from ..engine._stage import Context

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Gives the same values in the same order, whenever `fill` is called.

    `prepare` must have no effects, since what it makes may never be used.
    """

    def __init__(
        self,
        inputs: Iterator[object],
        prepare: Callable[[Iterator[object]], Iterator[T]],
        context: Context,
    ) -> None:
        self._values = prepare(inputs)
        self._context = context
        self._queue = queue = context.state.ahead
        found = context.recall(queue.ids, prepare)
        queue.refill(found)

    def fill(self, count: int, in_work: Iterable[tuple[Id, T]]) -> None:
        """An earlier stage's error is raised at once, since a later state would lack its input.

        The inputs `in_work` then give no output, so they return to the state.
        """
        context, queue = self._context, self._queue
        if not context.may_read_ahead or context.state.is_drained:
            return
        try:
            for value in itertools.islice(self._values, max(count - len(queue), 0)):
                queue.add(context.current_id, value)
        except BaseException:
            queue.replace([*in_work, *zip(queue.ids, queue.values, strict=True)])
            raise

    def __iter__(self) -> Iterator[T]:
        queue, context = self._queue, self._context
        while True:
            while queue.ids:
                context.current_id, value = queue.take_first()
                yield value
            for value in self._values:
                yield value
                if queue.ids:
                    break
            else:
                return
