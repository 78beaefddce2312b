"""The iterator of a pipeline: one pass after another."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ._deal import FINISHED, Deal, OldLanes
from ._ids import Id, InnerId
from ._pass import Pass, redeal_pass
from ._resumable import Source
from ._scope import CURRENT, END, Scope
from ._snapshot import Snapshot, to_json
from ._stage import Run

if TYPE_CHECKING:
    from ._data_pipeline import DataPipeline

_FRESH: Snapshot = {"given": 0, "number": 0, "empty": 0, "passes": []}
_PASSES_MADE_UP = 2


class Course(NamedTuple):
    """What a cursor runs, and for how long."""

    stages: Sequence[Any]
    passes: int
    limit: int | None
    """Of values."""
    patience: int
    """So many empty passes in a row show that this lane will never get anything."""
    rotates: bool = False
    """Each pass moves the deal on by one rank, so that no rank always has the short hand."""
    borrows: bool = False
    """After an empty pass, the lane reads the other lanes' shares too."""


class Cursor(Source):
    def __init__(
        self, pipeline: DataPipeline, scope: Scope, course: Course, saved: Snapshot = None
    ) -> None:
        self._pipeline, self._scope, self._course = pipeline, scope, course
        self._corpus = _corpus_of(pipeline.pipeline[0])
        self._pass: Pass | None = None
        self._go_to(saved)

    def _go_to(self, saved: Snapshot) -> None:
        self.close()
        self.is_closed = False
        if saved:
            self._scope.skip_passes(self._pipeline, self._corpus, saved["number"])
        saved = saved or _FRESH
        self._given: int = saved["given"]
        self.number: int = saved["number"]
        """Of the current pass."""
        self._empty: int = saved["empty"]
        self._waiting: list[Snapshot] = list(saved["passes"])
        self._then: int = saved.get("then", 0)
        """After the waiting passes, those before this one are left out."""
        self._is_unsplit: bool = saved.get("is_unsplit", False)

    def __next__(self) -> Any:
        token = CURRENT.set(self._scope)
        try:
            while self._given != self._course.limit and (current := self._pass or self._begin()):
                value = next(current.values, END)
                if value is not END:
                    self._given += 1
                    self._empty = -1  # This pass will not count.
                    return value
                self._end(current)
        except BaseException:
            self.close()
            raise
        finally:
            CURRENT.reset(token)
        self.close()
        raise StopIteration

    def _begin(self) -> Pass | None:
        course, pipeline = self._course, self._pipeline
        if self.is_closed or self.number >= course.passes or self._empty >= course.patience:
            return None
        if self._waiting:
            self._empty = -1  # A share of what other lanes left may well be empty.
        elif self.number < self._then:
            self.number = self._then
            self._scope.skip_passes(pipeline, self._corpus, self.number)
        scope = self._scope.begin_pass(pipeline, self._corpus, pipeline._seed())
        scope.is_unsplit |= self._is_unsplit
        self._pass = self._open(scope, self._waiting.pop(0) if self._waiting else None)
        return self._pass

    def _open(self, scope: Scope, saved: Snapshot) -> Pass:
        pipeline = self._pipeline
        if self._course.rotates:
            scope.turn = scope.passes[-1]
        run = Run(pipeline._adapt(scope), pipeline._lanes.find(scope.in_group))
        return Pass(self._course.stages, run, pipeline.invoke, saved)

    def _end(self, current: Pass) -> None:
        current.close()
        self._pass = None
        self._scope.end_pass(self._corpus)
        self.number += 1
        self._empty += 1
        self._is_unsplit = self._course.borrows and self._empty > 0

    def close(self) -> None:
        """Let go of shards and workers. The snapshot stays as it is."""
        self.is_closed = True
        if self._pass is not None:
            self._waiting.insert(0, to_json(self._pass.snapshot(False)))
            self._pass.close()
            self._pass = None
            self._scope.end_pass(self._corpus)

    @property
    def has_given_up(self) -> bool:
        return self._empty >= self._course.patience

    @property
    def current(self) -> Id:
        return InnerId(self.number, self._pass and self._pass.run.current)

    def snapshot(self, as_patch: bool) -> Snapshot:
        current = [] if self._pass is None else [self._pass.snapshot(as_patch)]
        counts = {"given": self._given, "number": self.number, "empty": self._empty}
        if self._then > self.number:
            counts["then"] = self._then
        if self._is_unsplit:
            counts["is_unsplit"] = True
        return {**counts, "passes": current + self._waiting}

    def recall(self, ids: Sequence[Id]) -> Iterator[tuple[Id, Any]]:
        for number, group in itertools.groupby(ids, lambda id: id[0]):
            again = self._open(self._scope.inner(number, self._pipeline._seed()), None)
            for id, value in again.run.pair(again.recall([inner for _, inner in group])):
                yield InnerId(number, id), value


def _corpus_of(source: Any) -> int:
    """Tells a second pass over the same shards, even by a pipeline built anew, from a first."""
    urls = getattr(source, "urls", None)
    return hash(tuple(map(str, urls))) if isinstance(urls, list) else id(source)


def redeal_passes(
    pipeline: DataPipeline, scope: Scope, course: Course, olds: OldLanes, deal: Deal
) -> list[Snapshot]:
    """Old lanes may stand in different passes. Each pass that any has begun is dealt by itself.

    Where passes never end and lanes keep their shares, one with a small share may be hundreds of
    passes ahead. Only the slowest lane's are then made up: the rest would be its shards alone.
    """
    last = course.passes if course.passes < sys.maxsize else 0
    cursors = {lane: old or _FRESH for lane, old in olds.items() if old != FINISHED}
    first = min((old["number"] for old in cursors.values()), default=course.passes)
    stop = max((_first_unbegun(old) for old in cursors.values()), default=last)
    if len(cursors) < len(olds):
        stop = max(stop, last)
    numbers = range(first, stop)
    by_pass = []
    for number in numbers if last or course.rotates else numbers[:_PASSES_MADE_UP]:
        inner = pipeline._adapt(scope.inner(number, pipeline._seed()))
        inner.turn = number if course.rotates else inner.turn
        in_pass = {lane: _in_pass(cursors.get(lane), number) for lane in olds}
        by_pass.append(redeal_pass(course.stages, inner, in_pass, deal))
    counts = [old["given"] for old in cursors.values()]
    shared = {"given": sum(counts) // max(len(counts), 1), "number": first, "empty": 0}
    return [
        {**shared, "then": stop, "passes": [each[n] for each in by_pass]}
        for n in range(len(deal.hands))
    ]


def _first_unbegun(cursor: Snapshot) -> int:
    number: int = max(cursor["number"] + len(cursor["passes"]), cursor.get("then", 0))
    return number


def _in_pass(cursor: Snapshot, number: int) -> Snapshot:
    if cursor is None or number < cursor["number"]:
        return FINISHED
    if number >= _first_unbegun(cursor):
        return None
    begun = cursor["passes"][number - cursor["number"] :]
    # What a lane had left of a borrowed pass is other lanes' work, and is dealt as theirs.
    return begun[0] if begun and not cursor.get("is_unsplit") else FINISHED
