"""Cuts a stream of items into shards. Workers convert and index; one thread publishes, in order."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..._problems import Problem, UsageError, warning
from ..._processes import ProcessPool, in_order, result_of
from ..._progress import ProgressBar, count_bytes
from ...corpus._items import Item
from ...errors import SampleError
from ...index._store import portable_index
from ...storage._address import Address
from ...storage._put import Draft
from ...storage._redact import redact
from .._names import KeysSeen
from .._publish import ShardExistsError
from .._shard_set import ShardSet
from .._tar_stream import TarStream, closed_size
from ._convert import Packed, Recipe, pack_items
from ._journal import Journal
from ._output import Output

_CHUNK_ITEMS, _CHUNK_BYTES = 32, 1 << 20
_MOST_UNPUBLISHED = 2


@dataclass(frozen=True)
class Limits:
    """The most samples and bytes in a shard. Its `repr` is part of the journal's digest."""

    count: float
    size: float


@dataclass
class _PackedShard:
    draft: Draft
    tar: TarStream
    keys: KeysSeen = field(default_factory=KeysSeen)
    samples: int = 0


class PackRun:
    """Writes the shards of one run, and describes each in `shards`.

    Args:
        take_problems: Gets the problems as they come, and raises if the run must end.
        frees_spools: Whether items come in the order of their spools, so that each spool can be
            removed once the next has begun.
    """

    def __init__(
        self,
        output: Output,
        journal: Journal,
        recipe: Recipe,
        limits: Limits,
        progress: ProgressBar,
        take_problems: Callable[[list[Problem]], None],
        frees_spools: bool,
    ) -> None:
        self._output, self._journal, self._recipe, self._limits = output, journal, recipe, limits
        self._progress, self._take_problems = progress, take_problems
        self._shard_set = ShardSet(output.url, output.options, output.overwrite)
        self._digest = hashlib.blake2b(repr((recipe, limits)).encode(), digest_size=16)
        self._spool: str | None = None
        # These two count from the end of the last shard.
        self._taken = 0
        self._problems: list[Problem] = []
        self._frees_spools = frees_spools
        self.shards: list[dict[str, Any]] = []

    def write(self, items: Iterator[Item], pool: ProcessPool) -> None:
        try:
            self._write_shards(items, pool)
            self._shard_set.commit()
        except ShardExistsError as error:
            raise UsageError(f"{error.url}: {Problem.of(error).message}") from None
        finally:
            if not self._output.overwrite:  # Otherwise the same command carries on with them.
                self._shard_set.abort()

    def _write_shards(self, items: Iterator[Item], pool: ProcessPool) -> None:
        items = self._resume(items)
        convert = functools.partial(pack_items, recipe=self._recipe, options=self._output.options)
        results = in_order(pool, convert, _chunks(items), 2 * pool.count, _size_of)
        packed = (pair for chunk, done in results for pair in zip(chunk, done, strict=True))
        with ThreadPoolExecutor(1) as publisher:
            unpublished: deque[Future[None]] = deque()
            for number, shard, entry in self._fill_shards(packed):
                index = pool.submit(_index_of, shard.draft.path, self._output, self._recipe)
                before = unpublished[-1] if unpublished else None
                unpublished.append(
                    publisher.submit(self._publish, number, shard, entry, index, before)
                )
                while unpublished and (
                    len(unpublished) > _MOST_UNPUBLISHED or unpublished[0].done()
                ):
                    result_of(unpublished.popleft())
            for future in unpublished:
                result_of(future)
        if not self.shards:
            raise SampleError("there is no sample to pack. Check the input.")

    def _resume(self, items: Iterator[Item]) -> Iterator[Item]:
        """Skip the items of each shard whose input and bytes are as the journal recorded them."""
        taken: list[Item] = []
        for number, entry in enumerate(self._journal.entries):
            taken, digest = list(itertools.islice(items, entry["items"])), self._digest.copy()
            for item in taken:
                digest.update(_identity(item))
            of_input, *of_shard = entry["proof"]
            if of_input != digest.hexdigest() or not self._shard_set.take_over(number, of_shard):
                break
            self._take_problems([Problem(*problem) for problem in entry["problems"]])
            self.shards.append(self._describe(number, entry, self._shard_set.is_held(number)))
            for item in taken:
                self._mark_done(item)
            taken, self._taken = [], 0
        self._journal.keep(len(self.shards))
        return itertools.chain(taken, items)

    def _mark_done(self, item: Item) -> None:
        self._digest.update(_identity(item))
        self._taken += 1
        self._progress.advance()
        if item.shard and self._frees_spools and item.parts[0].url != self._spool:
            if self._spool is not None:
                os.remove(self._spool)
            self._spool = item.parts[0].url

    def _fill_shards(
        self, results: Iterable[tuple[Item, Packed]]
    ) -> Iterator[tuple[int, _PackedShard, dict[str, Any]]]:
        """Yield each complete shard, with its number and its entry for the journal."""
        number, shard = len(self.shards), None
        try:
            for item, packed in results:
                if shard and packed.blocks and not self._fits(shard, item, packed):
                    full, shard = shard, None
                    yield number, full, self._close(full, is_last=False)
                    number += 1
                problems = list(packed.problems)
                if packed.blocks:
                    shard = shard or self._open(number)
                    shard.keys.add(item.key, packed.fields)
                    shard.tar.append(packed.blocks)
                    shard.samples += 1
                    if not item.shard:  # A shard's bytes were counted as it was read.
                        count_bytes(len(packed.blocks))
                    if closed_size(shard.tar.size) > self._limits.size:
                        message = "it exceeds --max-size alone, and has a shard to itself."
                        problems.append(
                            warning("large", message, redact(shard.draft.url), item.key)
                        )
                self._take_problems(problems)
                self._problems += problems
                self._mark_done(item)
        except BaseException:
            if shard:
                shard.draft.discard()
            raise
        if shard:
            yield number, shard, self._close(shard, is_last=True)

    def _fits(self, shard: _PackedShard, item: Item, packed: Packed) -> bool:
        """A repeated key that would not read back from this shard does from the next."""
        return (
            shard.samples < self._limits.count
            and closed_size(shard.tar.size + len(packed.blocks)) <= self._limits.size
            and shard.keys.allows(item.key, packed.fields)
        )

    def _open(self, number: int) -> _PackedShard:
        if number and not self._output.is_numbered:
            raise SampleError("a key repeats, so one shard will not do. Put %03d in its name.")
        draft = Draft(self._output.url(number), self._output.options)
        return _PackedShard(draft, TarStream(draft.write, self._output.compression))

    def _close(self, shard: _PackedShard, is_last: bool) -> dict[str, Any]:
        shard.tar.finish()
        entry = {
            "items": self._taken,
            "samples": shard.samples,
            "bytes": os.path.getsize(shard.draft.path),
            "problems": self._problems,
            # The last shard has room, so it depends on whether more input has come.
            "proof": None if is_last else [self._digest.hexdigest()],
        }
        self._taken, self._problems = 0, []
        return entry

    def _publish(
        self,
        number: int,
        shard: _PackedShard,
        entry: dict[str, Any],
        index: Future[bytes | None],
        before: Future[None] | None,
    ) -> None:
        try:
            if before is not None:
                before.result()  # After a refusal, nothing more may appear.
            is_written = self._shard_set.add(number, shard.draft, index.result())
        finally:
            shard.draft.discard()
        if entry["proof"] and (self._output.overwrite or not self._shard_set.is_held(number)):
            self._journal.add(
                entry | {"proof": entry["proof"] + self._shard_set.fingerprint(number)}
            )
        self.shards.append(self._describe(number, entry, is_written))

    def _describe(self, number: int, entry: dict[str, Any], is_written: bool) -> dict[str, Any]:
        url = redact(self._output.url(number))
        return {
            "url": url,
            "samples": entry["samples"],
            "bytes": entry["bytes"],
            "written": is_written,
        }


def _identity(item: Item) -> bytes:
    parts = [(p.field, p.size, p.stamp, None if item.shard else redact(p.url)) for p in item.parts]
    return ascii((item.key, parts, item.row, item.span)).encode()


def _index_of(path: str, output: Output, recipe: Recipe) -> bytes | None:
    return None if output.compression else portable_index(Address.of(path), recipe.keys)


def _size_of(chunk: list[Item]) -> int:
    return sum(item.size for item in chunk if item.span is None)


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += item.size
        if len(chunk) == _CHUNK_ITEMS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
