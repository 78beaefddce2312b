"""The samples of many indexed shards, by position and by key."""

from __future__ import annotations

import bisect
import contextlib
import hashlib
import io
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import ShardError, StorageError, TruncatedShardError
from ..formats._archive import Archive
from ..formats._detect import open_archive
from ..formats._extent import UNLOCATED, Prefetched
from ..formats._text import to_json
from ..storage._address import Address, Version, local_version
from ..storage._checked import BadCopyError
from ..storage._ranges import Ranges, Window, buffered
from ..storage._redact import redact
from . import _key_table
from ._build import fingerprint, guard_of
from ._format import IndexedMember, ShardIndex
from ._pool import ensure_indexes
from ._store import IndexStore, StoredIndex, store

T = TypeVar("T")

_MOST_MAPPED = 128  # Each map holds a file descriptor.
_MOST_KEPT = 256


class CatalogEntry(NamedTuple):
    """A sample, and where it is."""

    shard: int
    """The number of its shard."""
    place: int
    """Its number within that shard."""
    key: str
    members: list[IndexedMember]


class EncodedValue(bytes):
    """A member that a sample holds as a value, such as `meta`, in the form that the index knows."""

    value: Any


def _encoded(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    encoded = EncodedValue(to_json(value))
    encoded.value = value
    return encoded


class _Picked(dict[int, bytes]):
    """`Ranges` for the members of one sample that their format has read, by their offsets."""

    def read_at(self, offset: int, count: int) -> bytes:
        return self[offset]


class Catalog:
    """Holds addresses, and read-only maps that are not pickled. A bad copy is rebuilt when met."""

    def __init__(
        self,
        shards: Sequence[Address],
        store: IndexStore,
        workers: int | None,
        progress: bool | None,
    ) -> None:
        self.shards = shards
        self._store = store
        self._stored = ensure_indexes(shards, store, workers, progress)
        self._starts = [0, *itertools.accumulate(stored.samples for stored in self._stored)]
        digests = b"".join(stored.digest for stored in self._stored)
        self._digest = hashlib.blake2b(digests, digest_size=16).digest()
        self._key_table_path = os.path.join(store.folder, self._digest.hex() + _key_table.SUFFIX)
        self._mapped: dict[int, ShardIndex] = {}
        self._key_table: _key_table.KeyTable | None = None
        self._kept: dict[tuple[int, int, Version], Archive] = {}
        """By process, shard and version, the latest last. They have no stream while they wait."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": {}, "_key_table": None, "_kept": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    def entry(self, position: int) -> CatalogEntry:
        number = bisect.bisect_right(self._starts, position) - 1
        place = position - self._starts[number]
        key, members = self._ask(number, lambda index: index.entry(place))
        return CatalogEntry(number, place, key, members)

    def durations(self) -> NDArray[np.float64]:
        return np.concatenate([self._ask(n, ShardIndex.durations) for n in range(len(self.shards))])

    def positions(self, key: str) -> list[int]:
        try:
            candidates = self._candidates(key)
        except BadCopyError:
            self._write_key_table()
            candidates = self._candidates(key)
        return [position for position in candidates if self.entry(position).key == key]

    def open(self, entry: CatalogEntry, needs: Iterable[tuple[IndexedMember, int]]) -> Ranges:
        """The shard, for reading so many bytes from the start of each member, and their guards."""
        number = entry.shard
        shard = self.shards[number]
        ranges = shard.open(self._stored[number].version)
        version = self._stored[number].version
        if shard.path is not None:
            version = local_version(os.stat(shard.path))
            self._require_same(number, ranges, version)
        if not entry.members[0].extent.is_located:
            return self._pick(entry, ranges, version)
        if shard.path is not None:
            return ranges
        guard_bytes = self._ask(number, lambda index: index.guard_bytes)
        spans = [(m.extent.offset - guard_bytes, m.extent.offset + count) for m, count in needs]
        return Prefetched(ranges, spans)

    def _pick(self, entry: CatalogEntry, ranges: Ranges, version: Version) -> Ranges:
        """Have the shard's format read the sample. The caller checks the members' checksums."""
        stream, url = buffered(Window(ranges, 0, version.size)), self.shards[entry.shard].url
        mark = entry.place, entry.members[0].extent.method - UNLOCATED
        name = os.getpid(), entry.shard, version
        with contextlib.ExitStack() as stack:
            archive = self._kept.pop(name, None)  # No other thread finds it meanwhile.
            if archive is None or not archive.move_to(stream):
                archive = stack.enter_context(open_archive(stream, redact(url)))
            _, sample = next(archive.pick_indexed(self._store.naming, mark))
        if archive.move_to(io.BytesIO()):
            self._keep(name, archive)
        if isinstance(sample, ShardError):
            raise sample
        return _Picked({m.extent.offset: _encoded(sample.get(m.field, b"")) for m in entry.members})

    def _keep(self, name: tuple[int, int, Version], archive: Archive) -> None:
        """Only the latest keeps its buffers."""
        if kept := list(self._kept.items()):
            kept[-1][1].drop_buffers()
        if len(kept) >= _MOST_KEPT:
            self._kept.pop(kept[0][0], None)
        self._kept[name] = archive

    def _require_same(self, number: int, ranges: Ranges, now: Version) -> None:
        """Without checksums, another shard with equal headers would pass for the indexed one."""
        stored = self._stored[number]
        if now == stored.version or self._ask(number, lambda index: index.checksums):
            return
        indexed = self._ask(number, lambda index: index.origin.fingerprint)
        if fingerprint(ranges, now.size) != indexed:
            is_shorter = now.size < stored.version.size
            raise (TruncatedShardError if is_shorter else ShardError)(
                "it was changed, truncated or replaced after it was indexed, and two versions are "
                "never mixed. Restore it, or create the Shards anew."
            )
        self._stored[number] = stored._replace(version=now)  # It was only touched or copied.

    def check_member(self, number: int, ranges: Ranges, member: IndexedMember) -> None:
        """Raise an error if the member's header is not the one that was indexed."""
        if not member.extent.is_located:
            return
        guard_bytes = self._ask(number, lambda index: index.guard_bytes)
        if guard_of(ranges, member.extent, guard_bytes) != member.guard:
            raise ShardError(
                "its header is not the one that was indexed: the shard is damaged, truncated or "
                f"replaced. Copy it again, or delete {self._stored[number].path} and create the "
                "Shards anew."
            )

    def _candidates(self, key: str) -> list[int]:
        if self._key_table is None:
            self._key_table = _key_table.KeyTable(self._key_table_path, len(self), self._digest)
        return list(self._key_table.candidates(key))

    def _write_key_table(self) -> None:
        if len(self) > _key_table.MAX_SAMPLES:
            raise ValueError(f"Lookup by key works for up to {_key_table.MAX_SAMPLES:,} samples.")
        self._key_table = None
        hashes = (self._ask(number, ShardIndex.key_hashes) for number in range(len(self.shards)))
        data = _key_table.encode_key_table(hashes, len(self), self._digest)
        try:
            store(Address.of(self._key_table_path), data)
        except StorageError:  # The indexes may lie beside the shards, and no folder be writable.
            self._key_table = _key_table.KeyTable(data, len(self), self._digest)

    def _ask(self, number: int, question: Callable[[ShardIndex], T]) -> T:
        """Put a question to a shard's index, which is found or built anew if it proves bad."""
        try:
            return question(self._index(number))
        except BadCopyError:
            self._mapped.pop(number, None)
        shard = self.shards[number]
        with contextlib.suppress(BadCopyError):  # Another worker may have rebuilt it.
            if found := self._store.find(shard):
                return question(self._adopt(number, found))
        try:
            return question(self._adopt(number, self._store.build(shard)))
        except BadCopyError:
            raise StorageError(
                f"its new index, {self._stored[number].path}, is damaged at once. Check that disk.",
                url=redact(shard.url),
            ) from None

    def _index(self, number: int) -> ShardIndex:
        index = self._mapped.get(number)
        if index is None:
            index = ShardIndex(self._stored[number].path)
            if index.file.digest != self._stored[number].digest:
                raise BadCopyError
            if len(self._mapped) >= _MOST_MAPPED:
                self._mapped.clear()
            self._mapped[number] = index
        return index

    def _adopt(self, number: int, new: StoredIndex) -> ShardIndex:
        old = self._stored[number]
        # Other workers still count positions by the old shard.
        if (new.samples, new.origin.fingerprint) != (old.samples, old.origin.fingerprint):
            raise ShardError(
                "it was replaced while in use. Create the Shards anew.",
                url=redact(self.shards[number].url),
            )
        self._stored[number] = new._replace(version=old.version)
        self._mapped.pop(number, None)
        return self._index(number)
