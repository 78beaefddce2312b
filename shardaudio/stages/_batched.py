"""Batches of a fixed count, and their undoing."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from webdataset import filters

from ..engine._ids import BatchId, Id
from ..engine._stage import Context, Recall, StatefulStage
from ..engine._stage_state import StageState

SEED = "__seed__"
"""The key of an audio batch's own seed."""
_OF_WHOLE_BATCH = ("sample_rate", SEED)
_RECALLED_AT_ONCE = 256


def recall_batches(
    context: Context, ids: Sequence[Id], recall_members: Recall
) -> Iterator[list[Any]]:
    """Each batch's members, many batches at a time, since they lie in the same shards."""
    for start in range(0, len(ids), _RECALLED_AT_ONCE):
        batches = ids[start : start + _RECALLED_AT_ONCE]
        wanted = sorted({member for batch in batches for member in batch})
        found = {pair[0]: pair for pair in context.with_ids(recall_members(wanted))}
        for batch in batches:
            if values := [found[member][1] for member in batch if member in found]:
                context.current_id = BatchId(found[it][0] if it in found else it for it in batch)
                yield values


class Batched(StatefulStage[StageState]):
    """Collate a fixed number of values at a time. For audio, `audio_batches` is faster, and pads.

    Args:
        batchsize: Values in a batch.
        collation_fn: Makes the batch of a list of values. None leaves the list.
        partial: Whether to keep a last batch that is not full.
    """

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
        self.drop_last = not partial

    def describe(self) -> str:
        return f"batched({self.batchsize}, partial={bool(self.partial)})"

    def new_state(self) -> StageState:
        """It holds nothing between batches, and need only know whether its input has ended."""
        return StageState()

    def iterate(self, inputs: Iterator[Any], state: StageState, context: Context) -> Iterator[Any]:
        while pairs := list(context.with_ids(itertools.islice(inputs, self.batchsize))):
            if len(pairs) < self.batchsize and not self.partial:
                return
            ids, values = zip(*pairs, strict=True)
            context.current_id = BatchId(ids)
            yield self._collate(list(values))

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        return map(self._collate, recall_batches(context, ids, context.recall_inputs))

    def _collate(self, values: list[Any]) -> Any:
        return values if self.collation_fn is None else self.collation_fn(values)


def _unbatched(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the rows of `batches`, one by one. An audio batch's rate and seed go to each."""
    for batch in batches:
        names = _OF_WHOLE_BATCH if isinstance(batch, dict) else ()
        if shared := [name for name in names if isinstance(batch.get(name), int)]:
            count = next((len(value) for name, value in batch.items() if name not in shared), 0)
            batch = {**batch, **{name: [batch[name]] * count for name in shared}}
        yield from filters.unbatched()([batch])


unbatched = filters.pipelinefilter(_unbatched)
