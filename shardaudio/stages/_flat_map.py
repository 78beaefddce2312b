"""Makes a stage resumable that gives any number of outputs for each input."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..engine._ids import Id, from_json
from ..engine._saved_ids import Snapshot
from ..engine._stage import Context, Stage
from ..resume._reshard import Deal


class Stateless:
    """Declares that what a stage yields depends only on the last input that it pulled.

    It may yield any number of values for that input, but keeps nothing for the next and reads no
    input ahead. Resume then need not replay the epoch.
    """

    def __init__(self, stage: Callable[[Iterator[Any]], Iterable[Any]]) -> None:
        if not (callable(stage) or hasattr(stage, "run")):
            raise TypeError(f"stateless takes a stage, not {type(stage).__name__}.")
        self.stage = stage

    def __call__(self, source: Iterator[Any]) -> Iterable[Any]:
        outputs: Iterable[Any] = getattr(self.stage, "run", self.stage)(source)
        return outputs


class Expand(Stage):
    """Its state is how many outputs it has given of the inputs that it has begun."""

    remembers = holds = True

    def __init__(self, inner: Stage) -> None:
        self._inner = inner

    def describe(self) -> str:
        return self._inner.describe()

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        run, notes = context.run, context.memory.notes
        waiting, given = sorted(from_json(notes.get("begun", ())), reverse=True), 0

        def begun() -> Iterator[Any]:
            nonlocal given
            for value in context.recall_inputs([id for id, _ in reversed(waiting)]):
                while (entry := waiting.pop())[0] != run.current:
                    pass  # One that could not be made again.
                given = entry[1]
                yield value
            waiting.clear()
            given = 0

        inputs = itertools.chain(begun(), source) if waiting else source
        for parent, number, value in self._number(inputs, context):
            if number >= given:
                notes["begun"] = [(parent, number + 1), *waiting]
                run.current = parent, number
                yield value

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        wanted, parents = set(ids), sorted({parent for parent, _ in ids})
        for parent, number, value in self._number(context.recall_inputs(parents), context):
            if (parent, number) in wanted:
                context.run.current = parent, number
                yield value

    def redeal(self, memories: Sequence[Snapshot], deal: Deal) -> list[Snapshot]:
        begun = [entry for memory in memories for entry in memory.get("notes", {}).get("begun", ())]
        return [{"notes": {"begun": begun[hand :: deal.count]}} for hand in deal.hands]

    def _number(self, source: Iterator[Any], context: Context) -> Iterator[tuple[Id, int, Any]]:
        run = context.run
        parent, number = run.current, 0

        def inputs() -> Iterator[Any]:
            nonlocal parent, number
            for value in source:
                parent, number = run.current, 0
                yield value

        for value in self._inner.apply(inputs(), context):
            yield parent, number, value
            number += 1


stateless = Stateless
