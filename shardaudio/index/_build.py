"""Builds one shard's index."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import zlib
from collections.abc import Iterator

from ..audio._probe import has_audio_extension, open_clip
from ..audio._source import MemorySource, Source, StreamSource
from ..errors import AudioError, ShardError
from ..formats._archive import Archive, MemberError
from ..formats._detect import open_archive
from ..formats._extent import CRC_MISMATCH, UNLOCATED, Extent, open_member
from ..formats._groups import samples_among
from ..formats._keys import MemberName, Naming
from ..formats._samples import duplicate_error
from ..storage._ranges import Ranges, Window, buffered
from ._format import IndexedMember, IndexedSample, Origin, ShardIndex, encode_index
from ._outdated import needs_measuring

_FINGERPRINT_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 12
_STEP_BYTES = 1 << 20


def fingerprint(ranges: Ranges, size: int) -> str:
    """Of a file's two ends. It tells a copy of a shard from another shard of the same size."""
    count = min(size, _FINGERPRINT_BYTES)
    ends = ranges.read_at(0, count) + ranges.read_at(size - count, count)
    return hashlib.blake2b(ends, digest_size=16).hexdigest()


def guard_of(ranges: Ranges, extent: Extent, guard_bytes: int) -> int:
    return zlib.crc32(ranges.read_at(extent.offset - guard_bytes, guard_bytes))


class InBlocks:
    """Serves the many small reads of a build from a few large requests."""

    def __init__(self, ranges: Ranges, size: int) -> None:
        def block(start: int) -> bytes:
            return ranges.read_at(start, min(_STEP_BYTES, size - start))

        self._block = functools.lru_cache(maxsize=8)(block)
        self._size = size

    def read_at(self, offset: int, count: int) -> bytes:
        stop = min(offset + count, self._size)
        return b"".join(
            self._block(start)[max(offset - start, 0) : max(stop - start, 0)]
            for start in range(offset - offset % _STEP_BYTES, stop, _STEP_BYTES)
        )


def build_index(
    ranges: Ranges,
    origin: Origin,
    naming: Naming,
    checksums: bool,
    old: ShardIndex | None,
    url: str = "",
) -> tuple[bytes, bool]:
    """The index, and whether checksums that `old` held were dropped as those of another shard.

    With `checksums`, every member gets one, and one that differs from that in `old` is an error.
    """
    names: list[MemberName] = []
    members: list[IndexedMember] = []
    with open_archive(buffered(Window(ranges, 0, origin.size), _BUFFER_BYTES), url) as archive:
        known: dict[int, IndexedMember] = {}
        if old and old.checksums and archive.uses_index and old.guard_bytes == archive.guard_bytes:
            known = {m.extent.offset: m for entry in old.entries() for m in entry.members}
        outdated: set[int] = set()
        if old and not old.is_measured_right:
            outdated = {offset for offset, member in known.items() if needs_measuring(member)}
        for name in archive.members(naming):
            try:
                member = _current_member(archive, ranges, name, checksums)
            except MemberError as error:
                raise ShardError(*error.args, member=name.path) from None
            extent = member.extent
            if extent.crc is None and (checksums or extent.offset in outdated):
                member = member._replace(extent=extent._replace(crc=_crc_of(ranges, extent)))
            names.append(name)
            members.append(member)

    if old and old.origin.keys != origin.keys:  # Other columns of a table give other members.
        guards = {member.extent.offset: member.guard for member in members}
        known = {
            at: it for at, it in known.items() if it.extent.is_located or guards.get(at) == it.guard
        }
    is_same_shard = _has_same_headers(known, members)
    for number, member in enumerate(members):
        before = known.get(member.extent.offset)
        if is_same_shard and before is not None and before.extent.crc is not None:
            if checksums and member.extent.crc != before.extent.crc:
                raise ShardError(CRC_MISMATCH, member=names[number].path)
            members[number] = _inherit(member, before, member.extent.offset in outdated)

    groups = samples_among(names, naming)
    data = encode_index(origin, archive.guard_bytes, _entries(names, members, groups))
    return data, not is_same_shard


def _current_member(
    archive: Archive, ranges: Ranges, name: MemberName, checksums: bool
) -> IndexedMember:
    is_audio, audio = has_audio_extension(name.path), None
    extent = archive.locate()
    if extent is None:
        data = archive.read()
        number, label = archive.member_identity()
        method, crc = UNLOCATED + archive.mark_offset(), zlib.crc32(data) if checksums else None
        extent = Extent(number, len(data), len(data), method, crc)
        guard = zlib.crc32(label)
    else:
        data = None
        guard = guard_of(ranges, extent, archive.guard_bytes)
    if is_audio:
        # A bad clip gets no metadata. Its error comes when it is read, and costs no other sample.
        with contextlib.suppress(AudioError, ShardError):
            audio = open_clip(_source_of(ranges, extent, data), name.path).meta
    return IndexedMember(name.field, extent, guard, audio)


def _source_of(ranges: Ranges, extent: Extent, data: bytes | None) -> Source:
    if data is not None:
        return MemorySource(data)
    return StreamSource(open_member(ranges, extent), extent.size)


def _has_same_headers(known: dict[int, IndexedMember], members: list[IndexedMember]) -> bool:
    """Whether this is the shard whose members were `known`, by their offsets.

    Damage leaves the headers as they were, or else breaks their own checksums. So this is the
    same shard, perhaps appended to, if it has the indexed headers as far as it goes.
    """
    guards = {member.extent.offset: member.guard for member in members}
    last = max([min(known, default=0), *guards])
    return all(guards.get(offset) == known[offset].guard for offset in known if offset <= last)


def _inherit(member: IndexedMember, before: IndexedMember, is_outdated: bool) -> IndexedMember:
    """The member with its old checksum. It may have been damaged since, so the old metadata
    counts too. If that is outdated, the new one counts, provided that the checksum holds."""
    audio = before.audio
    if is_outdated:
        audio = member.audio if member.extent.crc == before.extent.crc else None
    return member._replace(extent=member.extent._replace(crc=before.extent.crc), audio=audio)


def _crc_of(ranges: Ranges, extent: Extent) -> int:
    crc, stop = 0, extent.offset + extent.size
    for offset in range(extent.offset, stop, _STEP_BYTES):
        crc = zlib.crc32(ranges.read_at(offset, min(_STEP_BYTES, stop - offset)), crc)
    return crc


def _entries(
    names: list[MemberName], members: list[IndexedMember], groups: list[list[int]]
) -> Iterator[IndexedSample]:
    for group in groups:
        name = names[group[0]]
        is_repeat = name.place is None and group[0] > 0 and names[group[0] - 1].key == name.key
        if is_repeat or any(names[i].field in ("__key__", "__url__") for i in group):
            raise duplicate_error(name.path, name.field)
        yield IndexedSample(name.key or "", [members[index] for index in group])
