"""From shards to samples."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from webdataset import reraise_exception

from .._arguments import check_count
from ..archive._keys import KeyRule, Naming
from ..archive._samples import Sample
from ..storage._access import Access
from ..storage._redact import redact
from ._deal import SPAN, Deal, Span
from ._ids import Id, from_json
from ._open import ShardOpener
from ._random import draw_below
from ._scope import END
from ._shard_reader import Reading, ShardReader
from ._snapshot import Snapshot
from ._stage import Context, Handler, Stage


class _Shard(NamedTuple):
    url: str
    note: list[Any]
    """What the state holds: the shard's id, its span, and the id of the last sample given."""
    reading: Reading


class ReadShards(Stage):
    """Opens each tar or zip shard, and groups its members into sample dicts.

    With `interleave`, so many shards are open at once, and each sample comes from a random one.
    """

    remembers = True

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
    ) -> None:
        check_count("interleave", interleave)
        self._handler = handler
        self._naming = Naming(keys, select_files, rename_files)
        self._width = interleave
        self._access = Access(storage_options, timeout, cache_dir, cache_size, read_ahead_bytes)

    def describe(self) -> str:
        return f"read(keys={self._naming.keys!r}, interleave={self._width})"

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        run, notes, sums = context.run, context.memory.notes, context.run.scope.tally.sums
        key, width = context.key("interleave", context.own_lane()), self._width
        draws, fruitless = notes.get("draws", 0), 0
        with self._reader(context) as reader:
            shards, retried = _reopen(reader, context), reader.opener.retried
            self._fill(shards, source, reader, context)
            while shards:
                index = draw_below(key, draws, min(len(shards), width)) if width > 1 else 0
                shard, began = shards[index], time.perf_counter()
                id, result = next(shard.reading, (None, None))
                sums["reading"] += time.perf_counter() - began
                if isinstance(result, dict):
                    run.current = shard.note[2] = id
                    notes["draws"] = draws = draws + 1
                    size = 0
                    for value in result.values():
                        if type(value) is bytes:
                            size += len(value)
                    sums["bytes"] += size
                    if retried.retries:
                        reader.count_retries()
                    yield result
                elif result is None:
                    del shards[index]
                    draws += 1
                    self._fill(shards, source, reader, context)
                    if "draws" not in notes:
                        fruitless += 1
                        self._found_nothing(context, fruitless)
                # Every lane that shares a shard meets its damage. One of them counts it.
                elif id is None and shard.note[1][0] % shard.note[1][1]:
                    if not self._handler(result):
                        return
                elif not run.handle(self._handler, result):
                    return
        if "draws" not in notes:
            self._found_nothing(context, None)

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        run = context.run
        by_shard = {shard: list(group) for shard, group in itertools.groupby(ids, lambda id: id[0])}
        with self._reader(context) as reader:
            for id, shard in list(run.pair(context.recall_inputs(list(by_shard)))):
                for run.current, result in reader.pick(id, _url_of(shard), by_shard[id]):
                    if isinstance(result, dict):
                        yield result
                    else:
                        run.handle(self._handler, result)

    def redeal(self, memories: Sequence[Snapshot], deal: Deal) -> list[Snapshot]:
        """The open shards go back to the head, by way of `open_work`."""
        return [{"notes": {"draws": 0}} for _ in deal.hands]

    def _reader(self, context: Context) -> contextlib.closing[ShardReader]:
        urls = getattr(context.before[0], "urls", None) if context.before else None
        urls = urls if isinstance(urls, list) else []
        scope = context.run.scope
        opener = ShardOpener(self._access, self._width, scope.share)
        reader = ShardReader(opener, self._naming, self._origin, urls, scope.tally.sums)
        return contextlib.closing(reader)

    def _fill(
        self, shards: list[_Shard], source: Iterator[Any], reader: ShardReader, context: Context
    ) -> None:
        """A shard beyond the first few takes no turns yet. It is only fetched ahead."""
        while len(shards) < self._width + bool(
            shards and reader.opener.looks_ahead(shards[-1].url)
        ):
            if (shard := next(source, END)) is END:
                break
            span = shard.get(SPAN, Span()) if isinstance(shard, Mapping) else Span()
            shards.append(_begin(reader, context.run.current, shard, span))
        context.memory.notes["open"] = [shard.note for shard in shards]

    def _found_nothing(self, context: Context, shards_read: int | None) -> None:
        """Called while a lane has had no sample: after each shard, and with None at the end."""

    def _origin(self, url: str) -> dict[str, str]:
        return {"__url__": redact(url)}


def open_work(notes: Mapping[str, Any]) -> list[tuple[Id, Span]]:
    """What a reader has still to read of its open shards."""
    work = []
    for shard, (first, step, after), last in from_json(notes.get("open", ())):
        rest = Span(first, step, after) if last is None else Span(last[1] + step, step, last[1:])
        work.append((shard, rest))
    return work


def _reopen(reader: ShardReader, context: Context) -> list[_Shard]:
    work = open_work(context.memory.notes)
    ids = sorted({id for id, _ in work})
    shards = dict(context.run.pair(context.recall_inputs(ids))) if ids else {}
    return [_begin(reader, id, shards[id], span) for id, span in work]


def _begin(reader: ShardReader, id: Id, shard: Any, span: Span) -> _Shard:
    url = _url_of(shard)
    return _Shard(url, [id, tuple(span), None], reader.read(id, url, span))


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
    """`tarfile_to_samples` as a plain function of its shards."""
    return ReadShards(*args, **kwargs).run(src)
