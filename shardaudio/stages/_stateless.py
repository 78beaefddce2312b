"""`stateless`: a user's promise about a generator, which lets it be resumed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any


class Stateless:
    """Declare that what a stage yields depends only on the last input that it took.

    It may yield any number of values for that input, but keeps nothing for the next and reads no
    input ahead. Resume then need not replay the epoch.

    Args:
        stage: A function from an iterator to an iterator, as `compose` takes it.
    """

    def __init__(self, stage: Callable[[Iterator[Any]], Iterable[Any]]) -> None:
        if not (callable(stage) or hasattr(stage, "run")):
            raise TypeError(f"stateless takes a stage, not {type(stage).__name__}.")
        self.stage = stage

    def __call__(self, source: Iterator[Any]) -> Iterable[Any]:
        outputs: Iterable[Any] = getattr(self.stage, "run", self.stage)(source)
        return outputs


stateless = Stateless
