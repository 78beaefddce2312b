"""A weighted blend of datasets."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from torch.utils.data import IterableDataset

from ..errors import SampleError
from ._closures import PicklesClosures
from ._cursor import Course, Cursor
from ._data_pipeline import DataPipeline
from ._deal import FINISHED, Deal, OldLanes
from ._fluent import FluidWrapper
from ._ids import Id, InnerId
from ._lane import LaneFinder
from ._random import draw_below, plain_seed
from ._resumable import Outline, Resumable, Source
from ._scope import END, Scope, enclosing_scope
from ._snapshot import Snapshot, changed_items
from ._stage import Context, Run

WhenOneEnds = Literal["restart", "drop", "stop"]
_DRAW_RANGE = 1 << 53
_EMPTY_PASSES = 16  # A random filter may empty a few passes over a small dataset.


def mix(
    datasets: Iterable[Any],
    weights: Iterable[float],
    seed: int = 0,
    *,
    when_one_ends: WhenOneEnds = "restart",
) -> FluidWrapper:
    """Take each value from a dataset drawn by weight. The result has the fluent methods.

    With "restart", a dataset that ends begins a new pass, until all have ended once: the weights
    hold throughout, and nothing is left out. "drop" goes on without it, and "stop" ends there.
    """
    source = Mix(list(datasets), list(map(float, weights)), plain_seed(seed), when_one_ends)
    blend = FluidWrapper(source)
    blend._lanes = source.lanes
    return blend


class _Restarting(DataPipeline):
    """A dataset without end. A lane whose share of it is empty reads all of it instead."""

    def _course(self, scope: Scope) -> Course:
        course = super()._course(scope)._replace(passes=sys.maxsize)
        return (
            course._replace(patience=_EMPTY_PASSES, borrows=True) if scope.version > 1 else course
        )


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
        finders = [each._lanes for each in datasets if isinstance(each, DataPipeline)]
        self.lanes = next((finder for finder in finders if finder.given), LaneFinder())
        kind = _Restarting if when_one_ends == "restart" else DataPipeline
        self._parts = [
            kind(each if isinstance(each, IterableDataset) else functools.partial(iter, each))
            for each in datasets
        ]

    def __iter__(self) -> Iterator[Any]:
        return self._start(enclosing_scope(), None)

    def _start(self, scope: Scope, saved: Snapshot) -> Source:
        saved = saved or self._fresh([None] * len(self.datasets))
        parts, total = [], sum(self.weights)
        for number, part in enumerate(self._parts):
            inner = scope.inner(number)
            inner.share *= self.weights[number] / total
            parts.append(part._start(inner, saved["parts"][number]))
        context = Context(Run(scope, self.lanes.find(scope.in_group)))
        seed = 0 if context.is_dealt_to("rank") and scope.version > 1 else self.seed
        key = context.seeded_key("mix", seed, context.own_lane(), scope.rerun)
        return _Blend(self, parts, key, saved, scope)

    def _fresh(self, parts: Sequence[Snapshot]) -> Snapshot:
        live = [number for number, weight in enumerate(self.weights) if weight]
        return {"draws": 0, "live": live, "parts": list(parts)}

    def _redeal(self, scope: Scope, olds: OldLanes, deal: Deal) -> list[Snapshot]:
        def part_of(old: Snapshot, number: int) -> Snapshot:
            if not isinstance(old, dict):
                return old
            return old["parts"][number] if number in old["live"] else FINISHED

        by_part = [
            part._redeal(scope.inner(n), {lane: part_of(it, n) for lane, it in olds.items()}, deal)
            for n, part in enumerate(self._parts)
        ]
        return [self._fresh(parts) for parts in zip(*by_part, strict=True)]

    def _outline(self) -> Outline:
        result = Outline([(f"mix of {len(self.datasets)}, {self.when_one_ends}", False)])
        result.stages.append((f"mix({self.weights}, seed={self.seed})", True))
        result.drops_rest = self.when_one_ends != "drop"
        for part in self._parts:
            result.include(part._outline())
        return result


class _Blend(Source):
    """Neither a value nor a patch costs more for there being many datasets."""

    def __init__(
        self, mix: Mix, parts: list[Cursor], key: int, saved: Snapshot, scope: Scope
    ) -> None:
        self._mix, self._parts, self._key, self._scope = mix, parts, key, scope
        self._draws: int = saved["draws"]
        self._last = 0
        self._keep(saved["live"])

    def _keep(self, live: list[int]) -> None:
        self._live = live
        self._ends = list(itertools.accumulate(self._mix.weights[number] for number in live))
        self._in_first_pass = {number for number in live if not self._parts[number].number}
        self._changed: set[int] | None = None  # None until a snapshot has all parts

    def __next__(self) -> Any:
        while self._live:
            point = draw_below(self._key, self._draws, _DRAW_RANGE) / _DRAW_RANGE * self._ends[-1]
            self._draws += 1
            self._last = number = self._live[bisect.bisect_left(self._ends, point)]
            part = self._parts[number]
            value = next(part, END)
            if self._changed is not None:
                self._changed.add(number)
            if part.number:
                self._in_first_pass.discard(number)
            if value is END:
                self._end(number)
            elif self._in_first_pass:
                return value
            else:
                self._keep([])
        raise StopIteration

    def _end(self, number: int) -> None:
        mix = self._mix
        if mix.when_one_ends == "restart" and self._scope.version > 1:
            self._refuse_empty(number)
        self._keep([] if mix.when_one_ends == "stop" else [n for n in self._live if n != number])

    def _refuse_empty(self, number: int) -> None:
        part = self._mix._parts[number]
        may_be_empty = any(each._may_be_empty for each in part._pipelines())
        if self._parts[number].has_given_up and not may_be_empty:
            raise SampleError(
                f"Dataset {number} of the mix gives no samples, so the weights cannot hold. Its "
                "filters or handlers drop everything, or it can be read only once. Mend it, give "
                "it the weight 0, or pass when_one_ends='drop'."
            )

    @property
    def current(self) -> Id:
        return InnerId(self._last, self._parts[self._last].current)

    def snapshot(self, as_patch: bool) -> Snapshot:
        changed, self._changed = self._changed, set()
        if as_patch and changed is not None:
            parts = changed_items([(n, self._parts[n].snapshot(True)) for n in changed])
            return {"draws": self._draws, "live": changed_items([]), "parts": parts}
        whole = [part.snapshot(False) for part in self._parts]
        return {"draws": self._draws, "live": self._live, "parts": whole}

    def recall(self, ids: Sequence[Id]) -> Iterator[tuple[Id, Any]]:
        for number, group in itertools.groupby(ids, lambda id: id[0]):
            for id, value in self._parts[number].recall([inner for _, inner in group]):
                yield InnerId(number, id), value
