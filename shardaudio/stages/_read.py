"""From shards to samples."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from webdataset import reraise_exception

from .._arguments import check_count
from ..engine._ids import Id, from_json
from ..engine._random import draw_below
from ..engine._scope import END, Handler
from ..engine._stage import Context, StatefulStage
from ..engine._stage_state import StageState
from ..formats._keys import ColumnChoice, KeyRule, Naming
from ..formats._samples import Sample
from ..reading._opener import ShardOpener
from ..reading._shard_reader import Reading, ShardReader
from ..reading._span import SPAN, Span
from ..storage._access import Access
from ..storage._redact import redact

_LAST_ID = 2


@dataclass
class ReaderState(StageState):
    open: Sequence[list[Any]] = ()
    """For each open shard: its id, its span, and the id of the last sample given, or None."""
    draws: int | None = None
    """None until the lane has had a sample."""


class _OpenShard(NamedTuple):
    url: str
    span: Span
    entry: list[Any]
    """In `ReaderState.open`."""
    reading: Reading


class ReadShards(StatefulStage[ReaderState]):
    """Open each shard, and group its members into sample dicts.

    Args:
        handler: Gets the error for a shard that cannot be read, or is damaged.
        select_files: Says by a member's name whether to keep it.
        rename_files: Gives a member another name, before grouping.
        keys: A key is the path up to the "first-dot" of the base name, or the "last-dot".
        interleave: So many shards are open at once, and each sample comes from a random one.
        storage_options: For fsspec, such as credentials and an endpoint.
        timeout: Seconds to wait for a silent server before asking again.
        cache_dir: A folder in which to keep remote shards.
        cache_size: The most bytes to keep there.
        read_ahead_bytes: A worker's memory for fetching remote shards ahead.
        key_column: In Parquet and Arrow, the column that holds the keys.
        columns: In Parquet and Arrow, the columns to read, if not all.
    """

    def __init__(
        self,
        handler: Handler = reraise_exception,
        select_files: Callable[[str], bool] | None = None,
        rename_files: Callable[[str], str] | None = None,
        *,
        keys: KeyRule = "first-dot",
        interleave: int = 1,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | None = None,
        read_ahead_bytes: int | None = None,
        key_column: str | None = None,
        columns: Iterable[str] | None = None,
    ) -> None:
        check_count("interleave", interleave)
        self._handler = handler
        choice = ColumnChoice.of(key_column, columns)
        self._naming = Naming(keys, select_files, rename_files, choice=choice)
        self._width = interleave
        self.access = Access(storage_options, timeout, cache_dir, cache_size, read_ahead_bytes)

    def describe(self) -> str:
        choice = self._naming.choice.describe()
        return f"read(keys={self._naming.keys!r}, interleave={self._width}{choice})"

    def new_state(self) -> ReaderState:
        return ReaderState()

    def iterate(self, inputs: Iterator[Any], state: ReaderState, context: Context) -> Iterator[Any]:
        sums = context.stats.sums
        key, width = context.key("interleave", context.lane_salt()), self._width
        draws, empty_shards = state.draws or 0, 0
        with self._reader(context) as reader:
            shards, retried = _reopen(reader, state, context), reader.opener.retried
            self._open_more(shards, inputs, reader, context)
            while shards:
                index = draw_below(key, draws, min(len(shards), width)) if width > 1 else 0
                shard, began = shards[index], time.perf_counter()
                sample_id, result = next(shard.reading, (None, None))
                sums["reading"] += time.perf_counter() - began
                if isinstance(result, dict):
                    context.current_id = shard.entry[_LAST_ID] = sample_id
                    state.draws = draws = draws + 1
                    size = 0
                    for value in dict.values(result):  # A lazy member stays lazy.
                        if type(value) is bytes:
                            size += len(value)
                    sums["bytes"] += size
                    if retried.retries:
                        reader.count_retries()
                    yield result
                elif result is None:
                    del shards[index]
                    draws += 1
                    self._open_more(shards, inputs, reader, context)
                    if state.draws is None:
                        empty_shards += 1
                        self._found_nothing(context, empty_shards)
                # Every lane that shares a shard meets its damage. One of them counts it.
                elif sample_id is None and shard.span.first % shard.span.step:
                    if not self._handler(result):
                        return
                elif not context.handle(self._handler, result):
                    return
        if state.draws is None:
            self._found_nothing(context, None)

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        by_shard = {shard: list(group) for shard, group in itertools.groupby(ids, lambda it: it[0])}
        with self._reader(context) as reader:
            for shard_id, shard in list(context.with_ids(context.recall_inputs(list(by_shard)))):
                picked = reader.pick(shard_id, _url_of(shard), by_shard[shard_id])
                for result in context.without_ids(picked):
                    if isinstance(result, dict):
                        yield result
                    else:
                        context.handle(self._handler, result)

    def _reader(self, context: Context) -> contextlib.closing[ShardReader]:
        urls = getattr(context.before[0], "urls", None) if context.before else None
        urls = urls if isinstance(urls, list) else []
        opener = ShardOpener(self.access, self._width, context.memory_share)
        reader = ShardReader(opener, self._naming, self._origin, urls, context.stats.sums)
        return contextlib.closing(reader)

    def _open_more(
        self, shards: list[_OpenShard], inputs: Iterator[Any], reader: ShardReader, context: Context
    ) -> None:
        """Shards beyond those that take turns may be opened, so that they are fetched ahead."""
        while len(shards) < self._width or reader.opener.looks_ahead(
            shards[-1].url, len(shards) - self._width
        ):
            if (shard := next(inputs, END)) is END:
                break
            span = shard.get(SPAN, Span()) if isinstance(shard, Mapping) else Span()
            shards.append(_open(reader, context.current_id, shard, span))
        self.state_of(context).open = [shard.entry for shard in shards]

    def _found_nothing(self, context: Context, shards_read: int | None) -> None:
        """Called while a lane has had no sample: after each shard, and with None at the end."""

    def _origin(self, url: str) -> dict[str, str]:
        return {"__url__": redact(url)}


def unread_spans(entries: Sequence[list[Any]]) -> list[tuple[Id, Span]]:
    """What a reader has still to read of its open shards. `entries` is `ReaderState.open`."""
    spans = []
    for shard_id, saved_span, last_id in from_json(entries):
        span = Span(*saved_span)
        if last_id is not None:
            _, place, offset, check = last_id
            span = span._replace(first=place + span.step, after=(place, offset, check))
        spans.append((shard_id, span))
    return spans


def _reopen(reader: ShardReader, state: ReaderState, context: Context) -> list[_OpenShard]:
    spans = unread_spans(state.open)
    ids = sorted({shard_id for shard_id, _ in spans})
    shards = dict(context.with_ids(context.recall_inputs(ids))) if ids else {}
    return [_open(reader, shard_id, shards[shard_id], span) for shard_id, span in spans]


def _open(reader: ShardReader, shard_id: Id, shard: Any, span: Span) -> _OpenShard:
    url = _url_of(shard)
    return _OpenShard(url, span, [shard_id, tuple(span), None], reader.read(shard_id, url, span))


def _url_of(shard: Any) -> str:
    if isinstance(shard, str | os.PathLike):
        return os.fsdecode(shard)
    if not isinstance(shard, Mapping) or "url" not in shard:
        raise TypeError(
            f"Expected a shard as {{'url': ...}}, not {type(shard).__name__}. "
            "Start the pipeline with SimpleShardList."
        )
    return os.fsdecode(shard["url"])


def tarfile_samples(src: Iterable[Any], *args: Any, **kwargs: Any) -> Iterator[Sample]:
    """`tarfile_to_samples` as a plain function.

    Args:
        src: The shards, each as `{"url": ...}`.
        *args: As `tarfile_to_samples` takes them.
        **kwargs: The same.

    Returns:
        An iterator over the shards' samples.
    """
    return ReadShards(*args, **kwargs).run(src)
