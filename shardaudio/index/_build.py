"""Builds one shard's index."""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections.abc import Iterator

from ..audio._clip import AudioMetaData
from ..audio._probe import has_audio_extension, open_clip
from ..audio._source import StreamSource
from ..errors import AudioError, ShardError
from ..formats._archive import MemberError
from ..formats._detect import open_archive
from ..formats._extent import CRC_MISMATCH, Extent, open_member
from ..formats._groups import bring_together
from ..formats._keys import MemberName, Naming
from ..formats._samples import duplicate_error
from ..formats.tar._header import BLOCK
from ..storage._ranges import Ranges, Window, buffered
from ._format import IndexedMember, IndexedSample, Origin, ShardIndex, encode_index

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
    ranges: Ranges, origin: Origin, naming: Naming, checksums: bool, old: ShardIndex | None
) -> tuple[bytes, bool]:
    """The index, and whether checksums that `old` held were dropped as those of another shard."""
    names: list[MemberName] = []
    members: list[IndexedMember] = []
    with open_archive(buffered(Window(ranges, 0, origin.size), _BUFFER_BYTES)) as archive:
        for path in archive.names(lambda paths: bring_together(paths, naming)):
            if name := naming.parse(path):
                try:
                    extent = archive.locate()
                except MemberError as error:
                    raise ShardError(*error.args, member=path) from None
                guard = guard_of(ranges, extent, archive.guard_bytes)
                names.append(name)
                audio = _describe(ranges, extent, path) if has_audio_extension(path) else None
                if checksums and extent.crc is None:
                    extent = extent._replace(crc=_crc_of(ranges, extent))
                members.append(IndexedMember(name.field, extent, guard, audio))
    has_dropped = False
    if old is not None and old.checksums and old.guard_bytes == archive.guard_bytes == BLOCK:
        has_dropped = not _inherit(old, names, members)
    groups = bring_together([name.path for name in names], naming)
    data = encode_index(origin, archive.guard_bytes, _entries(names, members, groups))
    return data, has_dropped


def _inherit(old: ShardIndex, names: list[MemberName], members: list[IndexedMember]) -> bool:
    """Give a tar's members their old checksums, unless it is another shard.

    Damage leaves the headers as they were, or else breaks their own checksums. So this is the
    same shard, perhaps appended to, if it has the indexed headers as far as it goes.
    """
    before = {member.extent.offset: member for entry in old.entries() for member in entry.members}
    now = {member.extent.offset: member.guard for member in members}
    last = max([min(before, default=0), *now])
    if any(now.get(offset) != before[offset].guard for offset in before if offset <= last):
        return False
    for number, member in enumerate(members):
        known = before.get(member.extent.offset)
        if known is not None and known.extent.crc is not None:
            if member.extent.crc not in (None, known.extent.crc):
                raise ShardError(CRC_MISMATCH, member=names[number].path)
            extent = member.extent._replace(crc=known.extent.crc)
            members[number] = member._replace(extent=extent, audio=known.audio)
    return True


def _crc_of(ranges: Ranges, extent: Extent) -> int:
    crc, stop = 0, extent.offset + extent.size
    for offset in range(extent.offset, stop, _STEP_BYTES):
        crc = zlib.crc32(ranges.read_at(offset, min(_STEP_BYTES, stop - offset)), crc)
    return crc


def _describe(ranges: Ranges, extent: Extent, path: str) -> AudioMetaData | None:
    """A bad clip gets no metadata. Its error comes when it is read, and costs no other sample."""
    try:
        return open_clip(StreamSource(open_member(ranges, extent), extent.size), path).meta
    except (AudioError, ShardError):
        return None


def _entries(
    names: list[MemberName], members: list[IndexedMember], groups: list[list[int]]
) -> Iterator[IndexedSample]:
    for group in groups:
        name = names[group[0]]
        is_repeat = group[0] > 0 and names[group[0] - 1].key == name.key
        if is_repeat or any(names[i].field in ("__key__", "__url__") for i in group):
            raise duplicate_error(name.path, name.field)
        yield IndexedSample(name.key or "", [members[index] for index in group])
