"""Batches of a fixed count, and their undoing."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from webdataset import filters

from ..engine._ids import BatchId, Id
from ..engine._stage import Context, Run, Stage

_RECALLED_AT_ONCE = 256


def recall_batches(
    run: Run, ids: Sequence[Id], recall_members: Callable[[Sequence[Id]], Iterator[Any]]
) -> Iterator[list[Any]]:
    """Each batch's members, many batches at a time, since they lie in the same shards."""
    for start in range(0, len(ids), _RECALLED_AT_ONCE):
        batches = ids[start : start + _RECALLED_AT_ONCE]
        wanted = sorted({id for batch in batches for id in batch})
        found = {pair[0]: pair for pair in run.pair(recall_members(wanted))}
        for batch in batches:
            if members := [found[id][1] for id in batch if id in found]:
                run.current = BatchId(found[id][0] if id in found else id for id in batch)
                yield members


class Batched(Stage):
    """Collates `batchsize` values at a time. Unlike webdataset's, it holds none between batches."""

    remembers = True  # only that its input has ended
    is_adjustable = True

    def __init__(
        self,
        batchsize: int = 20,
        collation_fn: Callable[[list[Any]], Any] | None = filters.default_collation_fn,
        partial: bool = True,
    ) -> None:
        if not batchsize >= 1:
            raise ValueError(f"batchsize must be at least 1, not {batchsize!r}")
        self.batchsize = int(min(batchsize, sys.maxsize))
        self.collation_fn = collation_fn
        self.partial = partial
        self.drops_rest = not partial

    def describe(self) -> str:
        return f"batched({self.batchsize}, partial={bool(self.partial)})"

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        run = context.run
        while held := list(run.pair(itertools.islice(source, self.batchsize))):
            if len(held) < self.batchsize and not self.partial:
                return
            ids, values = zip(*held, strict=True)
            run.current = BatchId(ids)
            yield self._collate(list(values))

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        return map(self._collate, recall_batches(context.run, ids, context.recall_inputs))

    def _collate(self, values: list[Any]) -> Any:
        return values if self.collation_fn is None else self.collation_fn(values)


def _unbatched(batches: Iterable[Any]) -> Iterator[Any]:
    """As webdataset's, and an audio batch's one `sample_rate` goes to each of its rows."""
    for batch in batches:
        if isinstance(batch, dict) and isinstance(batch.get("sample_rate"), int):
            count = next((len(v) for name, v in batch.items() if name != "sample_rate"), 0)
            batch = {**batch, "sample_rate": [batch["sample_rate"]] * count}
        yield from filters.unbatched()([batch])


unbatched = filters.pipelinefilter(_unbatched)
