"""The stages of `Shards.stream`, which reads samples by position.

To the splitters and to resume, the whole corpus is one shard, of which each lane gets a span. A
`Permute` stands before and after each splitter:

    Permute   split by rank   Permute   split by worker   Permute   ReadPositions

The order that decides the ranks' shares then follows only what all ranks agree on, and yet each
lane's own order is new in every pass. A share's id says all that was done to make it, so any lane
can go on with what another has left.
"""

from __future__ import annotations

import functools
import itertools
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._importing import importing
from ..decoding._stems import Draw
from ..engine._ids import Id
from ..engine._random import draw_for, draw_many, make_key, permuted
from ..engine._scope import Handler
from ..engine._stage import Context
from ..errors import ShardAudioError
from ..index._catalog import Catalog
from ..reading._span import SPAN, Span
from ..stages._read import ReaderState, ReadShards, unread_spans
from ..stages._shuffle import Shuffle, ShuffleState

Fetch: TypeAlias = Callable[[int, Draw], Callable[[], dict[str, Any]]]
"""Reads the sample at a position, in any thread. It returns the function that decodes it."""

_BLOCK = 1024  # So many positions are worked out at once.
_MOST_REQUESTS = 16
_DRAWS_LIKE_A_SHARD = 32  # for telling that an endless stream gives nothing


class Permute(Shuffle):
    """Gives the samples of this lane's share a new order.

    The id (within, first, step, key) stands for every `step`-th sample of the share `within` from
    `first` on, in the order that `key` gives. An int stands for the whole corpus.
    """

    def describe(self) -> str:
        return "permute"

    def iterate(
        self, inputs: Iterator[Any], state: ShuffleState, context: Context
    ) -> Iterator[Any]:
        key = context.key("permute", len(context.before))
        for shard in itertools.islice(inputs, 1):  # The list's first shard stands for all.
            first, step, *_ = shard.get(SPAN, Span())
            yield from self.recall(context, [(context.current_id, first, step, key)])

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        return context.without_ids((share, {}) for share in ids)


def _size(share: Id, total: int) -> int:
    if isinstance(share, int):
        return total
    within, first, step, _ = share
    return len(range(first, _size(within, total), step))


def _positions(share: Id, places: NDArray[np.int64], total: int) -> NDArray[np.int64]:
    """In the corpus, of the samples at these places of the share."""
    if isinstance(share, int):
        return places
    within, first, step, key = share
    return _positions(within, first + step * permuted(places, _size(share, total), key), total)


class ReadPositions(ReadShards):
    """A sample's id is its position, with the number of its draw if there are weights."""

    def __init__(
        self, catalog: Catalog, fetch: Fetch, weights: ArrayLike | None, handler: Handler
    ) -> None:
        first = catalog.shards[0]
        super().__init__(handler, storage_options=first.options, timeout=first.timeout)
        self._catalog, self._fetch = catalog, fetch
        self._is_remote = any(shard.path is None for shard in catalog.shards)
        self._weight_sums = None if weights is None else _weight_sums(weights, len(catalog))

    def describe(self) -> str:
        if self._weight_sums is None:
            return f"stream({len(self._catalog)} samples)"
        # Another machine's arithmetic may differ in the last digits of the weights.
        digest = zlib.crc32(self._weight_sums.astype("<f4").data)
        return f"stream({len(self._catalog)} samples, weights {digest:08x})"

    def iterate(self, inputs: Iterator[Any], state: ReaderState, context: Context) -> Iterator[Any]:
        fresh = ((context.current_id, shard.get(SPAN, Span())) for shard in inputs)
        for share, span in itertools.chain(unread_spans(state.open), fresh):
            results = self._read(self._ids(share, span), context)
            for number, result in enumerate(results, 1):
                state.open = [[share, (span.first + number * span.step, span.step, None), None]]
                if self._weight_sums is not None and not number % _DRAWS_LIKE_A_SHARD:
                    context.stats.endless_input(is_shard=True)
                if not isinstance(result, ShardAudioError):
                    yield result
                elif not context.handle(self._handler, result):
                    return
        state.open = ()

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        for result in self._read(ids, context):
            if isinstance(result, ShardAudioError):
                context.handle(self._handler, result)
            else:
                yield result

    def _ids(self, share: Id, span: Span) -> Iterator[Id]:
        total, sums = len(self._catalog), self._weight_sums
        places = range(span.first, _size(share, total) if sums is None else sys.maxsize, span.step)
        while block := places[:_BLOCK]:
            numbers, places = np.array(block, np.int64), places[_BLOCK:]
            if sums is None:
                yield from zip(_positions(share, numbers, total).tolist(), itertools.repeat(0))
            else:
                draws = draw_many(make_key(share), numbers) >> np.uint64(11)
                positions = sums.searchsorted(draws / (1 << 53), "right")
                yield from zip(positions.tolist(), draws.tolist(), strict=True)

    def _read(self, ids: Iterable[Id], context: Context) -> Iterator[Any]:
        """Each sample or its error, with its id as the current one."""
        key, sums = context.key("crop"), context.stats.sums

        def fetch(id: Id) -> Callable[[], dict[str, Any]]:
            return self._fetch(id[0], functools.partial(draw_for, key, id))

        in_turn = ((id, functools.partial(fetch, id)) for id in ids)
        for id, wait in self._ahead(in_turn, context) if self._is_remote else in_turn:
            began = time.perf_counter()
            try:
                decode = wait()
                fetched = time.perf_counter()
                result: Any = decode()
            except ShardAudioError as error:
                result = error
            else:
                sums["reading"] += fetched - began
                sums["decoding"] += time.perf_counter() - fetched
                sums["bytes"] += sum(len(v) for v in result.values() if type(v) is bytes)
            context.current_id = id
            yield result

    def _ahead(
        self, jobs: Iterator[tuple[Id, Callable[[], Any]]], context: Context
    ) -> Iterator[tuple[Id, Callable[[], Any]]]:
        """Runs the next jobs in the background, as far as the worker's memory for that goes."""
        with importing:
            from ..storage.remote._loop import BackgroundCall

        budget = self.access.share(1, context.memory_share)
        running: deque[tuple[Id, int, BackgroundCall[Any]]] = deque()

        def is_full(size: int) -> bool:
            held = sum(each for _, each, _ in running)
            return len(running) >= _MOST_REQUESTS or held + size > budget.memory

        try:
            for id, job in jobs:
                size = sum(member.extent.size for member in self._catalog.entry(id[0]).members)
                while running and is_full(size):
                    yield running[0][0], running[0][2].future.result
                    running.popleft()
                running.append((id, size, BackgroundCall(job)))
            while running:
                yield running[0][0], running[0][2].future.result
                running.popleft()
        finally:
            budget.release()
            for _, _, call in running:
                call.cancel()


def _weight_sums(weights: ArrayLike, count: int) -> NDArray[np.float64]:
    """Running sums that end at 1."""
    try:
        values = np.asarray(weights, np.float64)
    except (TypeError, ValueError):
        raise ValueError(
            "Weights must be a list or an array of numbers, in the order of keys(), not this "
            f"{type(weights).__name__}."
        ) from None
    if values.shape != (count,):
        raise ValueError(
            f"Give one weight for each of the {count:,} samples, in order of position, not weights "
            f"of the shape {list(values.shape)}."
        )
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise ValueError("Weights must be finite and at least 0, and not all 0.")
    sums: NDArray[np.float64] = np.cumsum(values / values.max())
    sums /= sums[-1]
    return sums
