"""One shard's index, as the payload of a checked file. docs/stored-formats.md has the layout."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..audio._clip import AudioMetaData
from ..audio._probe import clip_names
from ..formats._extent import Extent
from ..formats._keys import Naming
from ..storage._checked import BadCopyError, CheckedFile, pack

_KIND, _VERSION = "index", 1
_LISTING = 3
"""Raise it when a shard's members or their metadata would be listed otherwise than before, and say
in `_outdated.py` which older indexes that makes wrong."""
_IS_COMPRESSED, _HAS_CRC, _IS_AUDIO = 1, 2, 4


class Origin(NamedTuple):
    """The shard that an index was built from, and how its names were split."""

    size: int
    stamp: str
    location: str
    """Both are empty in an index that was made to travel with its shard."""
    fingerprint: str
    keys: str
    """As `rule_of` gives it."""
    beside: str
    """In a cache folder: the version of the index that lay beside the shard then, if any."""


def rule_of(naming: Naming) -> str:
    """The key rule, and a digest of any options for tables."""
    choice = naming.choice.describe().encode("utf-8", "surrogatepass")
    return naming.keys + (
        f"-{hashlib.blake2b(choice, digest_size=8).hexdigest()}" if choice else ""
    )


class IndexedMember(NamedTuple):
    field: str
    extent: Extent
    guard: int
    """The CRC-32 of its header, or else of its name. It shows a shard that has changed."""
    audio: AudioMetaData | None


class IndexedSample(NamedTuple):
    key: str
    members: list[IndexedMember]


def _encode_key(key: str) -> bytes:
    return key.encode("utf-8", "surrogatepass")


def hash_key(key: str) -> int:
    return zlib.crc32(_encode_key(key))


def _write_varints(numbers: Iterable[int], out: bytearray) -> None:
    for number in numbers:
        while number >= 0x80:
            out.append(number & 0x7F | 0x80)
            number >>= 7
        out.append(number)


def _read_varints(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0
        elif shift >= 63:
            raise BadCopyError


def _numbers_of(member: IndexedMember, names: dict[str, int]) -> Iterator[int]:
    extent, audio = member.extent, member.audio
    flags = _IS_COMPRESSED * bool(extent.method) | _HAS_CRC * (extent.crc is not None)
    yield flags | _IS_AUDIO * (audio is not None)
    yield from (
        names.setdefault(member.field, len(names)),
        extent.offset,
        extent.size,
        member.guard,
    )
    if extent.method:
        yield from (extent.method, extent.stored_size)
    if extent.crc is not None:
        yield extent.crc
    if audio is not None:
        yield from (audio.sample_rate, audio.num_frames, audio.num_channels, audio.bits_per_sample)
        yield names.setdefault(audio.encoding, len(names))


def _members_from(numbers: Iterator[int], names: list[str]) -> list[IndexedMember]:
    take = numbers.__next__
    members = []
    for flags in numbers:
        field, offset, size, guard = names[take()], take(), take(), take()
        method, stored_size = (take(), take()) if flags & _IS_COMPRESSED else (0, size)
        crc = take() if flags & _HAS_CRC else None
        audio = None
        if flags & _IS_AUDIO:
            audio = AudioMetaData(take(), take(), take(), take(), names[take()])
        extent = Extent(offset, size, stored_size, method, crc)
        members.append(IndexedMember(field, extent, guard, audio))
    return members


def _pack(header: dict[str, Any], *body: bytes | bytearray) -> bytes:
    text = json.dumps(header).encode()
    return pack(struct.pack("<I", len(text)), text, *body)


def encode_index(origin: Origin, guard_bytes: int, entries: Iterable[IndexedSample]) -> bytes:
    names: dict[str, int] = {}
    records, ends, durations, hashes = bytearray(), [0], [], []
    member_count = checksum_count = 0
    for key, members in entries:
        _write_varints([len(_encode_key(key))], records)
        records += _encode_key(key)
        for member in members:
            _write_varints(_numbers_of(member, names), records)
            member_count += 1
            checksum_count += member.extent.crc is not None
        clips = clip_names(member.field for member in members if member.audio)
        audio = next((member.audio for member in members if member.field in clips), None)
        ends.append(len(records))
        durations.append(audio.num_frames / audio.sample_rate if audio else math.nan)
        hashes.append(hash_key(key))
    header = {
        "kind": _KIND,
        "version": _VERSION,
        "listing": _LISTING,
        "origin": origin._asdict(),
        "samples": len(hashes),
        "members": member_count,
        "checksums": checksum_count,
        "guard_bytes": guard_bytes,
        "names": list(names),
    }
    columns = np.array(ends, "<u8"), np.array(durations, "<f8"), np.array(hashes, "<u4")
    return _pack(header, *(column.tobytes() for column in columns), records)


class ShardIndex:
    """Any method raises BadCopyError if the bytes that it needs are damaged or make no sense."""

    def __init__(self, source: str | bytes) -> None:
        self.file = CheckedFile(source)
        length = int.from_bytes(self.file.read(0, 4), "little")
        try:
            self._header = header = json.loads(self.file.read(4, length))
            self.origin = Origin(**header["origin"])
            self.samples: int = header["samples"]
            self.members: int = header["members"]
            self.checksums: int = header["checksums"]
            """How many of the members have a CRC-32."""
            self.guard_bytes: int = header["guard_bytes"]
            self.is_listed_right: bool = header.get("listing") in (2, _LISTING)
            self.is_measured_right: bool = header.get("listing") == _LISTING
            """If either is False, `_outdated.py` tells whether that matters for this shard."""
            self._names: list[str] = header["names"]
            numbers = self.origin.size, self.samples, self.members, self.checksums, self.guard_bytes
            is_sound = (
                type(self._names) is list
                and (header["kind"], header["version"]) == (_KIND, _VERSION)
                and all(type(number) is int and number >= 0 for number in numbers)
                and all(type(text) is str for text in itertools.chain(self.origin[1:], self._names))
            )
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise BadCopyError from error
        if not is_sound:
            raise BadCopyError
        self._ends = 4 + length
        self._durations = self._ends + 8 * (self.samples + 1)
        self._hashes = self._durations + 8 * self.samples
        self._records = self._hashes + 4 * self.samples
        if self._records > self.file.size:
            raise BadCopyError

    def entry(self, place: int) -> IndexedSample:
        start, end = struct.unpack("<QQ", self.file.read(self._ends + 8 * place, 16))
        return self._parse(self.file.read(self._records + start, end - start))

    def entries(self) -> Iterator[IndexedSample]:
        ends = np.frombuffer(self.file.read(self._ends, 8 * (self.samples + 1)), "<u8")
        records = self.file.read(self._records, self.file.size - self._records)
        if (ends[:-1] > ends[1:]).any():
            raise BadCopyError
        return (self._parse(records[start:end]) for start, end in itertools.pairwise(ends))

    def durations(self) -> NDArray[Any]:
        return np.frombuffer(self.file.read(self._durations, 8 * self.samples), "<f8")

    def key_hashes(self) -> NDArray[Any]:
        return np.frombuffer(self.file.read(self._hashes, 4 * self.samples), "<u4")

    def encode_for(self, origin: Origin) -> bytes:
        """The same index, for a copy of its shard."""
        body = self.file.read(self._ends, self.file.size - self._ends)
        return _pack(self._header | {"origin": origin._asdict()}, body)

    def _parse(self, record: bytes) -> IndexedSample:
        try:
            length = next(_read_varints(record))
            at = max(-(-length.bit_length() // 7), 1)
            key = record[at : at + length].decode("utf-8", "surrogatepass")
            members = _members_from(_read_varints(record[at + length :]), self._names)
        except (StopIteration, IndexError, ValueError) as error:
            raise BadCopyError from error
        if not members or not all(self._is_inside(member.extent) for member in members):
            raise BadCopyError
        return IndexedSample(key, members)

    def _is_inside(self, extent: Extent) -> bool:
        last_offset = self.origin.size - extent.stored_size
        return self.guard_bytes <= extent.offset <= last_offset or not extent.is_located
