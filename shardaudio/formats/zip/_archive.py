"""Reads zip. `zipfile` reads the directory; it would not bound what a member unpacks to."""

from __future__ import annotations

import functools
import io
import itertools
import posixpath
import stat
import struct
import zipfile
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from typing import IO, NamedTuple

from ..._limits import NAME_LENGTH
from ...errors import ShardError, StorageError, TruncatedShardError
from .._archive import NO_MEMORY, Archive, Arrange, LinkError, MemberError
from .._extent import Extent, read_member
from .._linked import LinkedData
from ._names import decode_name, unicode_path

_END_RECORD = b"PK\x05\x06"
_END_RECORD_BYTES = 22
_LOCAL_HEADER_BYTES = 30
_ENCRYPTED_FLAG, _UTF8_FLAG = 1, 0x800
_MAX_LINK_DEPTH = 40


class _ZipEntry(NamedTuple):
    """What is needed of a ZipInfo, in a third of its memory."""

    name: str
    plain_name: str
    """Without regard to a Unicode Path field."""
    header_offset: int
    size: int
    stored_size: int
    method: int
    crc: int
    is_encrypted: bool
    is_link: bool


def _entry_of(info: zipfile.ZipInfo) -> _ZipEntry:
    stored_name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_FLAG else "cp437")
    plain_name = decode_name(stored_name)
    return _ZipEntry(
        unicode_path(info.extra, stored_name) or plain_name,
        plain_name,
        info.header_offset,
        info.file_size,
        info.compress_size,
        info.compress_type,
        info.CRC,
        bool(info.flag_bits & _ENCRYPTED_FLAG),
        stat.S_ISLNK(info.external_attr >> 16),
    )


def _stated_count(stream: IO[bytes]) -> int:
    size = stream.seek(0, io.SEEK_END)
    stream.seek(max(size - 65535 - _END_RECORD_BYTES, 0))
    tail = stream.read()
    at = tail.rfind(_END_RECORD)
    if at < 0 or at + _END_RECORD_BYTES > len(tail):
        raise TruncatedShardError(
            f"the shard is truncated: it ends at byte {size:,}, without the directory that closes "
            "a zip. Copy it again."
        )
    return int.from_bytes(tail[at + 10 : at + 12], "little")


class ZipArchive(Archive):
    guard_bytes = _LOCAL_HEADER_BYTES
    uses_index = False  # It has checksums and a directory of its own.
    regroups = True

    @staticmethod
    def recognizes(head: bytes) -> bool:
        return head.startswith((b"PK\x03\x04", _END_RECORD, b"PK\x07\x08"))

    def __init__(self, stream: IO[bytes]) -> None:
        stated = _stated_count(stream)
        try:
            infos = zipfile.ZipFile(stream).infolist()
        except StorageError:
            raise
        except (
            zipfile.BadZipFile,
            NotImplementedError,
            ValueError,
            OSError,
            OverflowError,
        ) as error:
            raise _bad_directory(str(error)) from None
        super().__init__(stream)
        infos.reverse()  # Each is let go as soon as it is converted.
        self._entries = [_entry_of(infos.pop()) for _ in range(len(infos))]
        self._names = [entry.name for entry in self._entries]
        self._by_name: dict[str, int] = {}
        self._linked = LinkedData()
        self._index = 0
        # zipfile does not notice when one damaged length swallows the entries after it.
        if stated not in (0xFFFF, len(self._entries) & 0xFFFF):
            raise _bad_directory(f"it lists {len(self._entries):,} of {stated:,} members")
        # A split zip that fits one part opens with four more bytes.
        if min((entry.header_offset for entry in self._entries), default=0) not in (0, 4):
            raise _bad_directory("it does not start at the first member; were two zips joined?")
        size = stream.seek(0, io.SEEK_END)
        self._bounds = sorted({size, *(min(entry.header_offset, size) for entry in self._entries)})
        longest = max(map(len, self._names), default=0)
        NAME_LENGTH.check(longest, "a member has a name of {} characters", ShardError)

    def names(self, arrange: Arrange) -> Iterator[str]:
        groups = arrange(self._names)
        if self._add_true_names(groups):
            groups = arrange(self._names)
        for index in itertools.chain.from_iterable(groups):
            self._index = index
            yield self._names[index]

    def _add_true_names(self, groups: list[list[int]]) -> bool:
        """The directory has no checksum, and a damaged name there takes a member from its sample.

        It is then passed over, or some member ends up alone. On those signs the members' own
        headers are read. One that has another name there is listed under that too, and reading it
        fails its true sample.
        """
        count = len(self._entries)
        uses = Counter(self._names)
        kept = set(itertools.chain.from_iterable(groups))
        extensions = {self._names[index].rpartition(".")[2] for index in kept}
        has_loner = len(extensions) > 1 and any(len(group) == 1 for group in groups)
        for index in (index for index in range(count) if has_loner or index not in kept):
            name, _ = self._local_header(self._entries[index]) or (self._names[index], 0)
            if name != self._names[index]:
                # A name that is taken is listed last, where it displaces no member.
                uses[self._names[index]] -= 1
                self._names[index], other = sorted((self._names[index], name), key=uses.__getitem__)
                self._names.append(other)
                self._entries.append(self._entries[index])
        return len(self._entries) > count

    def read(self) -> bytes:
        entry = self._current_file()
        if entry is self._entries[self._index]:
            data = self._read_entry(entry)
        else:
            data = self._linked.get(entry.header_offset, functools.partial(self._read_entry, entry))
        self.stored_bytes += _LOCAL_HEADER_BYTES + entry.stored_size
        return data

    def locate(self) -> Extent:
        return self._extent_of(self._current_file())

    def read_at(self, offset: int, count: int) -> bytes:
        self.stream.seek(offset)
        return self.stream.read(count)

    def _local_header(self, entry: _ZipEntry) -> tuple[str, int] | None:
        """The name in a member's own header, and where its data starts."""
        header = self.read_at(min(entry.header_offset, self._bounds[-1]), _LOCAL_HEADER_BYTES)
        if len(header) < _LOCAL_HEADER_BYTES or not header.startswith(b"PK\x03\x04"):
            return None
        lengths = struct.unpack_from("<HH", header, 26)
        stored_name, extra = self.stream.read(lengths[0]), self.stream.read(lengths[1])
        name = unicode_path(extra, stored_name)
        if not name:  # Some writers put that field in the directory alone.
            name = decode_name(stored_name)
            name = entry.name if name == entry.plain_name else name
        return name, entry.header_offset + _LOCAL_HEADER_BYTES + sum(lengths)

    def _extent_of(self, entry: _ZipEntry) -> Extent:
        member = self._names[self._index]
        if entry.is_encrypted:
            problem = "it is encrypted. Pack the shard again without a password."
            raise MemberError(problem, member=member)
        name, offset = self._local_header(entry) or (None, 0)
        if name != entry.name:
            problem = "its header does not agree with the directory"
        elif offset + entry.stored_size > self._bounds[bisect(self._bounds, entry.header_offset)]:
            problem = "it overlaps what follows it"
        else:
            return Extent(offset, entry.size, entry.stored_size, entry.method, entry.crc)
        raise MemberError(f"it is damaged: {problem}. Copy the shard again.", member=member)

    def _current_file(self) -> _ZipEntry:
        """The current member, or the file that it links to."""
        index: int | None = self._index
        for _ in range(_MAX_LINK_DEPTH):
            if index is None:
                break
            entry = self._entries[index]
            if not entry.is_link:
                return entry
            index = self._target_of(index)
        raise LinkError(
            "it is a link to no file in this shard. Pack the shard again without --symlinks.",
            member=self._names[self._index],
        )

    def _target_of(self, index: int) -> int | None:
        """A link holds its target in UTF-8, or in the code page of the plain names."""
        if not self._by_name:
            self._by_name = {entry.plain_name: i for i, entry in enumerate(self._entries)}
            self._by_name |= {name: i for i, name in enumerate(self._names)}
        link = self._entries[index]
        target = decode_name(self._read_entry(link))
        for name in (self._names[index], link.plain_name):
            path = posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
            if path in self._by_name:
                return self._by_name[path]
        return None

    def _read_entry(self, entry: _ZipEntry) -> bytes:
        try:
            return read_member(self, self._extent_of(entry))
        except MemoryError:
            raise MemberError(NO_MEMORY, member=self._names[self._index]) from None
        except ShardError as error:
            raise MemberError(*error.args, member=self._names[self._index]) from None


def _bad_directory(detail: str) -> ShardError:
    return ShardError(f"the zip's directory is damaged ({detail}). Copy the shard again.")
