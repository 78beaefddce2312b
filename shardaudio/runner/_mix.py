"""The source of a weighted blend of datasets."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from torch.utils.data import IterableDataset

from ..engine._closures import PicklesClosures
from ..engine._ids import Id, InnerId, changed_items
from ..engine._lane import LaneFinder
from ..engine._random import draw_below
from ..engine._scope import END, Scope, enclosing_scope
from ..engine._stage import Context
from ..errors import SampleError
from ._pass import PipelineIterator, Repeat
from ._pipeline import Pipeline
from ._source import PipelineSignature, Resumable, StageSignature, StatefulIterator
from ._states import MixState, PipelineState

WhenOneEnds = Literal["restart", "drop", "stop"]
_DRAW_RANGE = 1 << 53
_EMPTY_PASSES = 16  # A random filter may empty a few passes over a small dataset.


class _Endless(Pipeline):
    """A dataset without end. A lane whose share of it is empty reads all of it instead."""

    def _repeat(self, scope: Scope) -> Repeat:
        repeat = super()._repeat(scope)._replace(passes=sys.maxsize)
        if scope.version == 1:
            return repeat
        return repeat._replace(max_empty_passes=_EMPTY_PASSES, unsplit_if_empty=True)


class Mix(PicklesClosures, IterableDataset[Any], Resumable):
    def __init__(
        self, datasets: list[Any], weights: list[float], seed: int, when_one_ends: WhenOneEnds
    ) -> None:
        if len(datasets) != len(weights):
            raise ValueError(f"Give one weight a dataset, not {len(weights)} for {len(datasets)}.")
        if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
            raise ValueError(f"Weights must be at least 0, and not all 0, unlike {weights}.")
        if when_one_ends not in ("restart", "drop", "stop"):
            raise ValueError(f"when_one_ends is 'restart', 'drop' or 'stop', not {when_one_ends!r}")
        self.datasets = datasets
        self.weights = weights
        self.seed = seed
        self.when_one_ends = when_one_ends
        finders = [each._lanes for each in datasets if isinstance(each, Pipeline)]
        self.lanes = next((finder for finder in finders if finder.given), LaneFinder())
        kind = _Endless if when_one_ends == "restart" else Pipeline
        self.parts = [
            kind(each if isinstance(each, IterableDataset) else functools.partial(iter, each))
            for each in datasets
        ]

    def __iter__(self) -> Iterator[Any]:
        return self._start(enclosing_scope(), None)

    def _start(self, scope: Scope, saved: MixState | None) -> _MixIterator:
        saved = saved or self.first_state([None] * len(self.parts))
        parts, total = [], sum(self.weights)
        for number, part in enumerate(self.parts):
            inner = scope.inner(number)
            inner.memory_share *= self.weights[number] / total
            parts.append(part._start(inner, saved["parts"][number]))
        return _MixIterator(self, parts, self._key(scope), saved, scope)

    def _key(self, scope: Scope) -> int:
        context = Context(replace(scope, lane=self.lanes.find(scope.in_group)))
        shared_by = context.shared_by()
        seed = 0 if shared_by == "ranks" and scope.version > 1 else self.seed
        salt = "mix", seed, context.lane_salt(), scope.earlier_passes
        return scope.pass_key(*salt, shared_by=shared_by)

    def first_state(self, parts: Sequence[PipelineState | None]) -> MixState:
        """The state before the first draw, with the datasets standing where `parts` says."""
        live = [number for number, weight in enumerate(self.weights) if weight]
        return {"draws": 0, "live": live, "parts": list(parts)}

    def _signature(self) -> PipelineSignature:
        stages = [
            StageSignature(f"mix of {len(self.datasets)}, {self.when_one_ends}"),
            StageSignature(f"mix({self.weights}, seed={self.seed})", is_adjustable=True),
        ]
        result = PipelineSignature(stages, drops_last=self.when_one_ends != "drop")
        for part in self.parts:
            result.include(part._signature())
        return result


class _MixIterator(StatefulIterator[MixState]):
    """Neither a value nor a patch costs more for there being many datasets."""

    def __init__(
        self, mix: Mix, parts: list[PipelineIterator], key: int, saved: MixState, scope: Scope
    ) -> None:
        self._mix, self._parts, self._key, self._scope = mix, parts, key, scope
        self._draws = saved["draws"]
        self._last_drawn = 0
        self._draw_from(saved["live"])

    def _draw_from(self, live: list[int]) -> None:
        self._live = live
        self._weight_sums = list(itertools.accumulate(self._mix.weights[n] for n in live))
        self._in_first_pass = {number for number in live if not self._parts[number].pass_number}
        self._changed: set[int] | None = None  # None until a state has been taken of all parts

    def __next__(self) -> Any:
        while self._live:
            fraction = draw_below(self._key, self._draws, _DRAW_RANGE) / _DRAW_RANGE
            self._draws += 1
            index = bisect.bisect_left(self._weight_sums, fraction * self._weight_sums[-1])
            self._last_drawn = number = self._live[index]
            part = self._parts[number]
            value = next(part, END)
            if self._changed is not None:
                self._changed.add(number)
            if part.pass_number:
                self._in_first_pass.discard(number)
            if value is END:
                self._end_part(number)
            elif self._in_first_pass:
                return value
            else:
                # The value is from a second pass of the last dataset to end. To drop it at every
                # pass of an endless stream would tilt the weights, where lanes have few samples.
                self._draw_from([])
                if self._scope.is_endless and self._scope.version > 1:
                    return value
        raise StopIteration

    def _end_part(self, number: int) -> None:
        when_one_ends = self._mix.when_one_ends
        if when_one_ends == "restart" and self._scope.version > 1:
            self._refuse_empty(number)
        self._draw_from([] if when_one_ends == "stop" else [n for n in self._live if n != number])

    def _refuse_empty(self, number: int) -> None:
        may_be_empty = any(each._may_be_empty for each in self._mix.parts[number]._pipelines())
        if self._parts[number].has_given_up and not may_be_empty:
            raise SampleError(
                f"Dataset {number} of the mix gives no samples, so the weights cannot hold. Its "
                "filters or handlers drop everything, or it can be read only once. Mend it, give "
                "it the weight 0, or pass when_one_ends='drop'."
            )

    @property
    def current_id(self) -> Id:
        return InnerId(self._last_drawn, self._parts[self._last_drawn].current_id)

    def get_state(self, as_patch: bool) -> MixState:
        changed, self._changed = self._changed, set()
        if as_patch and changed is not None:
            patches = [(number, self._parts[number].get_state(as_patch=True)) for number in changed]
            live, parts = changed_items([]), changed_items(patches)
        else:
            live, parts = self._live, [part.get_state(as_patch=False) for part in self._parts]
        return {"draws": self._draws, "live": live, "parts": parts}

    def recall(self, ids: Sequence[Id]) -> Iterator[tuple[Id, Any]]:
        for number, group in itertools.groupby(ids, lambda each: each[0]):
            for inner_id, value in self._parts[number].recall([each for _, each in group]):
                yield InnerId(number, inner_id), value
