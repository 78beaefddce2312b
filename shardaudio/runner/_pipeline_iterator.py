"""The iterator of a pipeline, which runs one pass after another."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ..engine._ids import Id, InnerId
from ..engine._saved_ids import to_json
from ..engine._scope import CURRENT, END, Scope
from ._pass import Pass
from ._source import StatefulIterator
from ._states import NOT_EMPTY, PassState, PipelineState

FRESH_PIPELINE = PipelineState(given=0, number=0, empty=0, passes=[])


class Repeat(NamedTuple):
    """How long an iterator goes on."""

    passes: int = 1
    max_values: int | None = None
    max_empty_passes: int = 1
    """So many empty passes in a row show that this lane will never get anything."""
    shifts_ranks: bool = False
    """In each pass a rank takes the next rank's share, so that none always has the smallest."""
    unsplit_if_empty: bool = False
    """After an empty pass, the lane reads the other lanes' shares too."""


class Runnable(Protocol):
    """What the iterator needs of its pipeline."""

    pipeline: list[Any]

    def invoke(self, stage: Any, *args: Any) -> Iterable[Any]: ...

    def _enter_pass(self, scope: Scope) -> None: ...


class PipelineIterator(StatefulIterator[PipelineState]):
    def __init__(
        self,
        pipeline: Runnable,
        stages: Sequence[Any],
        repeat: Repeat,
        scope: Scope,
        saved: PipelineState | None = None,
    ) -> None:
        self._pipeline, self._stages, self._repeat, self._scope = pipeline, stages, repeat, scope
        self._corpus = _corpus_of(pipeline.pipeline[0])
        self._pass: Pass | None = None
        self._go_to(saved)

    def _go_to(self, saved: PipelineState | None) -> None:
        self.close()
        self.is_closed = False
        if saved:
            self._scope.skip_passes(self._pipeline, self._corpus, saved["number"])
        saved = saved or FRESH_PIPELINE
        self._given = saved["given"]
        self.pass_number = saved["number"]
        self._empty_passes = saved["empty"]
        self._saved_passes: list[PassState | None] = list(saved["passes"])
        self._first_fresh_pass = saved.get("then", 0)
        self._is_unsplit = saved.get("is_unsplit", False)

    def __next__(self) -> Any:
        token = CURRENT.set(self._scope)
        try:
            while self._given != self._repeat.max_values:
                current = self._pass or self._begin_pass()
                if current is None:
                    break
                value = next(current.values, END)
                if value is not END:
                    self._given += 1
                    self._empty_passes = NOT_EMPTY
                    return value
                self._end_pass(current)
        except BaseException:
            self.close()
            raise
        finally:
            CURRENT.reset(token)
        self.close()
        raise StopIteration

    def _begin_pass(self) -> Pass | None:
        """None if there is no further pass."""
        if self.is_closed or self.pass_number >= self._repeat.passes or self.has_given_up:
            return None
        saved = None
        if self._saved_passes:
            saved = self._saved_passes.pop(0)
            self._empty_passes = NOT_EMPTY  # A share of what other lanes left may well be empty.
        elif self.pass_number < self._first_fresh_pass:
            self.pass_number = self._first_fresh_pass
            self._scope.skip_passes(self._pipeline, self._corpus, self.pass_number)
        scope = self._scope.begin_pass(self._pipeline, self._corpus)
        scope.is_unsplit |= self._is_unsplit
        self._pass = self._open_pass(scope, saved)
        return self._pass

    def _open_pass(self, scope: Scope, saved: PassState | None) -> Pass:
        if self._repeat.shifts_ranks:
            scope.rank_shift = scope.passes[-1]
        scope.is_endless |= self._repeat.passes == sys.maxsize
        self._pipeline._enter_pass(scope)
        return Pass(self._stages, scope, self._pipeline.invoke, saved)

    def _end_pass(self, current: Pass) -> None:
        current.close()
        self._pass = None
        self._scope.end_pass(self._corpus)
        self.pass_number += 1
        self._empty_passes += 1
        self._is_unsplit = self._repeat.unsplit_if_empty and self._empty_passes > 0

    def close(self) -> None:
        """Let go of shards and workers. The state stays as it is."""
        self.is_closed = True
        if self._pass is not None:
            self._saved_passes.insert(0, to_json(self._pass.get_state(as_patch=False)))
            self._pass.close()
            self._pass = None
            self._scope.end_pass(self._corpus)

    @property
    def has_given_up(self) -> bool:
        """Whether it has ended because pass after pass gave nothing."""
        return self._empty_passes >= self._repeat.max_empty_passes

    @property
    def current_id(self) -> Id:
        return InnerId(self.pass_number, self._pass and self._pass.scope.current_id)

    def get_state(self, as_patch: bool) -> PipelineState:
        current = [] if self._pass is None else [self._pass.get_state(as_patch)]
        state: PipelineState = {
            "given": self._given,
            "number": self.pass_number,
            "empty": self._empty_passes,
            "passes": [*current, *self._saved_passes],
        }
        if self._first_fresh_pass > self.pass_number:
            state["then"] = self._first_fresh_pass
        if self._is_unsplit:
            state["is_unsplit"] = True
        return state

    def recall(self, ids: Sequence[Id]) -> Iterator[tuple[Id, Any]]:
        for number, group in itertools.groupby(ids, lambda each: each[0]):
            again = self._open_pass(self._scope.inner(number), None)
            values = again.recall([inner_id for _, inner_id in group])
            for inner_id, value in again.scope.with_ids(values):
                yield InnerId(number, inner_id), value


def _corpus_of(source: Any) -> int:
    """Tells a second pass over the same shards, even by a pipeline built anew, from a first."""
    urls = getattr(source, "urls", None)
    return hash(tuple(map(str, urls))) if isinstance(urls, list) else id(source)
