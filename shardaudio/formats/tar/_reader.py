"""The one reader of tar headers: it knows every form, and reports all damage.

`tarfile` is not used: in stream mode it ends without an error at a cut between members, at a cut
inside a header, at a bad checksum and at the first of two joined archives, and it is slow.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import posixpath
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from ..._limits import HEADER_BYTES, MEMBER_BYTES, NAME_LENGTH, check_unpacked
from ...errors import ShardAudioError, ShardError, TruncatedShardError
from .._archive import NO_MEMORY, Archive, Arrange, LinkError, MemberError
from .._compression import STEP_BYTES, Decompressed
from .._extent import Extent
from .._groups import Group
from .._keys import Naming
from .._linked import LinkedData
from ._header import (
    BLOCK,
    NO_PLAIN_FILES,
    checksum_holds,
    parse_name,
    parse_number,
    parse_pax,
    parse_text,
    possible_names,
    read_tar_header,
)

_ZEROS = bytes(BLOCK)
_FILE = ord("0")
_PAX, _WITHOUT_DATA = b"xX", b"123456"
_HARD_LINK, _SYMBOLIC_LINK, _LONG_NAME, _SPARSE, _CONTINUED = b"12LSM"
_EXTENSIONS, _LISTED = b"xXLK", b"012SM"
_RECORD_BLOCKS = 20
_MOST_PADDING_BLOCKS = 16384
_MOST_ZERO_BLOCKS = 1 << 17
_MAX_LINK_DEPTH = 40


@dataclasses.dataclass(slots=True)
class _TarEntry:
    name: str
    kind: int
    offset: int
    size: int
    link: str
    header: bytes


class TarReader(Archive):
    """The members of a tar. `TarArchive` adds the ways to get its samples."""

    guard_bytes = BLOCK
    stream: Any

    def __init__(self, stream: Any, head: bytes = b"") -> None:
        """`head` is the first block, if the caller has taken it from the stream."""
        super().__init__(stream)
        self.can_seek = stream.seekable()
        self.is_compressed = isinstance(stream, Decompressed)
        self.header_offset = 0
        """Where the current member's headers start."""
        self._has_ended = False
        """After a failure: the last member had been passed."""
        self._next_names: Sequence[str] = ()
        """After a failure in a header: what the name of its member may have been."""
        self._head = head
        self._offset = self._known_size = 0
        self._archive_start: int | None = 0  # of the latest of joined archives; None after a jump
        self._ends_in_zeros = False
        self._entry: _TarEntry | None = None
        self._link_targets: dict[str, list[_TarEntry]] | None = None
        self._linked = LinkedData()

    def names(self, arrange: Arrange | None = None) -> Iterator[str]:
        read, plain = self.stream.read, _TarEntry("", _FILE, 0, 0, "", b"")
        try:
            block, self._head = self._head or read(BLOCK), b""
            while True:
                name, kind, size = read_tar_header(block, 0, True) or ("", 0, 0)
                if kind == _FILE and name and name[-1] != "/":
                    entry, self.header_offset = plain, self._offset  # One entry serves for all.
                    entry.offset = self._offset = self._offset + BLOCK
                    entry.name, entry.size, entry.header = name, size, block
                elif found := self._next_entry(block):
                    entry, name, size = found, found.name, found.size
                else:
                    return
                end = entry.offset + size + -size % BLOCK
                if entry is plain or (entry.kind in _LISTED and name[-1:] != "/"):
                    self._entry, self._ends_in_zeros = entry, False
                    yield name
                if 0 < (rest := end - self._offset) < BLOCK:
                    self._offset += len(read(rest))
                if self._offset < end:
                    self._skip_to(end)
                block = read(BLOCK)
        except ShardAudioError as error:
            self._name_member(error)
            raise

    def jump(self, offset: int) -> None:
        """The next call of `names` starts at this `header_offset`."""
        if offset or not self._head:
            self._offset = self.stream.seek(offset)
            self._head, self._entry = b"", None
            self._archive_start = None if offset else 0
            self._has_ended, self._next_names = False, ()

    @contextlib.contextmanager
    def buffering(self, buffer_bytes: int) -> Iterator[io.BufferedReader]:
        """Read a local file through a buffer of another size. Start with `jump`."""
        position = self.stream.raw.tell()  # where the usual buffer expects the file to be
        outer, inner = self.stream, io.BufferedReader(self.stream.raw, buffer_bytes)
        self.stream, self._head = inner, b""
        try:
            yield inner
        finally:
            self.stream = outer
            with contextlib.suppress(ValueError):  # The file was closed first.
                inner.detach().seek(position)

    def read(self) -> bytes:
        try:
            entry = self._entry
            if entry is None or entry.kind != _FILE:
                entry = self._current_file()
            size = entry.size
            if size > MEMBER_BYTES.value:  # Reading on past it could take long.
                kind = MemberError if self.can_seek else ShardError
                MEMBER_BYTES.check(size, "it has {} bytes", kind)
            if entry is self._entry:
                data = self._read_exactly(size)
                self._ends_in_zeros = size > 0 and not data[-1]
            else:
                data = self._linked.get(entry.offset, functools.partial(self._read_aside, entry))
            if self.is_compressed:
                self.stored_bytes = self.stream.stored_bytes
            else:
                self.stored_bytes += BLOCK + size
            return data
        except MemoryError:
            raise ShardError(NO_MEMORY, member=self._entry.name if self._entry else None) from None
        except ShardAudioError as error:
            self._name_member(error)
            raise

    def member_identity(self) -> tuple[int, bytes]:
        entry = self._current_file()
        return entry.offset, entry.header

    def mark_offset(self) -> int:
        return self.header_offset // BLOCK + 1

    def is_whole_despite(self, error: ShardAudioError, group: Group, naming: Naming) -> bool:
        """It is if the tar had ended, or the header that failed is that of another sample."""
        if self._has_ended:
            return True
        if group.key is None:
            return False
        names = [name for name in map(naming.parse, self._next_names) if name and name.key]
        if isinstance(error, TruncatedShardError):
            # A cut header may lack the folder, so compare without it.
            base = posixpath.basename(group.key)
            return any(posixpath.basename(name.key or "") != base for name in names)
        # In a damaged header the key itself may be the damage. A repeated field is a second sign.
        fields = {name.field for name in group.names}
        if any(name.key == group.key and name.field not in fields for name in names):
            return False
        return any(name.key != group.key and name.field in fields for name in names)

    def _read_aside(self, entry: _TarEntry) -> bytes:
        self.stream.seek(entry.offset)
        data: bytes = self.stream.read(entry.size)
        self.stream.seek(self._offset)
        return data

    def locate(self) -> Extent:
        if not self.can_seek:
            raise ShardError(
                "it is a compressed tar, in which a member is reached only by unpacking all that "
                "comes before it, so it allows no random access. Decompress it to a plain tar "
                "(FLAC and MP3 gain nothing from it), or read it in order with WebDataset."
            )
        entry = self._current_file()
        return Extent(entry.offset, entry.size, entry.size)

    def _current_file(self) -> _TarEntry:
        """The current member, or the file that it links to."""
        entry = self._entry
        if entry is None:
            raise RuntimeError("there is no member before the first")
        if entry.kind == _FILE:
            return entry
        if entry.kind == _SPARSE:
            raise MemberError("it is a sparse file. Pack the shard again without --sparse.")
        if entry.kind == _CONTINUED:
            raise MemberError("it starts in another volume. Pack it again without --multi-volume.")
        if not self.can_seek:
            raise LinkError(
                f"it is a link to {entry.link!r}, which a one-way or compressed stream cannot go "
                "back to. Pack the shard again with tar --dereference --hard-dereference."
            )
        return self._follow(entry)

    def _name_member(self, error: ShardAudioError) -> None:
        """Between members, that is the one just passed."""
        if error.member is None and self._entry is not None:
            error.member = self._entry.name

    def _next_entry(self, block: bytes) -> _TarEntry | None:
        """The member whose headers start with this block, or after the zeros that do."""
        extended: dict[bytes, bytes] = {}
        block = self._find_header(block, expects_member=False)
        start = self.header_offset = self._offset - BLOCK
        try:
            while block and block[156] in _EXTENSIONS:
                size = parse_number(block[124:136])
                self._check_header_bytes(self._offset + size - start)
                self._read_extension(block[156], size, extended)
                block = self._find_header(self.stream.read(BLOCK), expects_member=True)
            entry = self._parse_entry(block, extended) if block else None
        except ShardAudioError:
            raise
        except ValueError:
            raise ShardError(
                f"it is damaged: the tar header before byte {self._offset:,} is malformed. "
                "Copy it again."
            ) from None
        self._next_names = ()
        return entry

    def _check_header_bytes(self, count: int) -> None:
        HEADER_BYTES.check(count, "the next member's headers take {} bytes or more", ShardError)

    def _read_extension(self, kind: int, size: int, extended: dict[bytes, bytes]) -> None:
        data = self._read_exactly(size + -size % BLOCK)[:size]
        if kind in _PAX:
            extended.update(parse_pax(data))
        else:
            extended[b"path" if kind == _LONG_NAME else b"linkpath"] = data
        if b"path" in extended:
            self._next_names = [_parse_long_name(extended[b"path"])]

    def _parse_entry(self, block: bytes, extended: dict[bytes, bytes]) -> _TarEntry:
        name, kind, size, link = parse_name(block), block[156], parse_number(block[124:136]), ""
        if kind not in NO_PLAIN_FILES:
            kind = _FILE
        if kind == _SPARSE and block[482]:
            start = self._offset
            while self._read_exactly(BLOCK)[504]:  # The rest of the map of holes.
                self._check_header_bytes(self._offset - start)
        if extended:
            long_name = extended.get(b"GNU.sparse.name") or extended.get(b"path", b"")
            name = _parse_long_name(long_name) or name
            size = int(extended.get(b"size", size))
            if size < 0:
                raise ValueError("negative size")
            if b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended:
                kind = _SPARSE
        if kind in _WITHOUT_DATA:
            size, link = 0, _parse_long_name(extended.get(b"linkpath", block[157:257]))
        return _TarEntry(name, kind, self._offset, size, link, block)

    def _find_header(self, block: bytes, expects_member: bool) -> bytes:
        """The header from this block on, or nothing at a proper end. Joined archives are one."""
        zero_blocks = 0
        self._offset += len(block)
        while block and _ZEROS.startswith(block):
            zero_blocks += len(block) // BLOCK
            self._has_ended = not expects_member
            block = self.stream.read(BLOCK) if zero_blocks < _MOST_ZERO_BLOCKS else b""
            self._offset += len(block)
        start = self._offset - len(block)
        if not block:
            if zero_blocks < 2 or expects_member:
                raise self._truncated("with no end-of-archive marker")
            if (not self._ends_in_zeros and zero_blocks <= _MOST_PADDING_BLOCKS) or (
                zero_blocks < _MOST_ZERO_BLOCKS and self._is_padding(zero_blocks, start)
            ):
                return b""
            self._has_ended = False
            raise self._truncated(
                f"with {zero_blocks * BLOCK:,} zero bytes or more, beyond any padding, as a "
                "download that stopped leaves them"
            )

        self._has_ended = False
        if len(block) == BLOCK and checksum_holds(block):
            if not zero_blocks:
                return block
            if not expects_member and self._is_join(zero_blocks, start):
                self._archive_start = start
                return block
        if zero_blocks == 0:
            self._next_names = self._next_names or possible_names(block)
        if zero_blocks == 0 and len(block) < BLOCK:
            raise self._truncated("inside the next header")
        if zero_blocks:
            problem = (
                f"it is damaged or truncated: zeros stand where a header with a checksum should, "
                f"and at byte {start:,} come data that start no further archive"
            )
        else:
            problem = f"it is damaged: the tar header at byte {start:,} has a wrong checksum"
        after = f", after {self._entry.name!r}" if self._entry else ""
        member = self._next_names[0] if self._next_names else None
        raise ShardError(f"{problem}{after}. Copy it again.", member=member)

    def _fills_record(self, zero_blocks: int, end: int) -> bool:
        """Writers pad the end marker to a record: of 20 blocks by default, else a power of two."""
        if self._archive_start is None:
            self._archive_start = self._find_archive_start(end - zero_blocks * BLOCK)
        blocks = (end - self._archive_start) // BLOCK
        return zero_blocks <= 1 + max(
            blocks & -blocks, _RECORD_BLOCKS * (blocks % _RECORD_BLOCKS == 0)
        )

    def _find_archive_start(self, stop: int) -> int:
        """Only zeros of an unusual length need this pass."""
        start = 0
        for archive, entry in self._all_entries():
            if entry.offset > stop:
                break
            start = archive._archive_start or 0
        return start

    def _is_padding(self, zero_blocks: int, end: int) -> bool:
        return zero_blocks <= _RECORD_BLOCKS + 1 or self._fills_record(zero_blocks, end)

    def _is_join(self, zero_blocks: int, end: int) -> bool:
        """Whether zeros before a header close an archive, rather than stand for lost members."""
        return zero_blocks == 2 or (zero_blocks > 2 and self._fills_record(zero_blocks, end))

    def _read_exactly(self, count: int) -> bytes:
        if count > STEP_BYTES:
            buffer = io.BytesIO()
            buffer.writelines(self._steps(count))
            return buffer.getvalue()
        data: bytes = self.stream.read(count)
        self._offset += len(data)
        if len(data) < count:
            self.stream.read(1)  # A cut in a compressed stream has an error of its own.
            raise self._truncated("inside a member")
        return data

    def _steps(self, count: int) -> Iterator[bytes]:
        stored_before = self.stream.stored_bytes if self.is_compressed else 0
        for done in range(0, count, STEP_BYTES):
            part = self._read_exactly(min(count - done, STEP_BYTES))
            if self.is_compressed:
                stored = self.stream.stored_bytes - stored_before
                check_unpacked(done + len(part), stored, ShardError)
            yield part

    def _skip_to(self, offset: int) -> None:
        if self.can_seek and offset - self._offset > BLOCK:
            if offset > self._known_size:
                self._known_size = self.stream.seek(0, io.SEEK_END)
            self._offset = self.stream.seek(min(offset, self._known_size))
        for _ in self._steps(offset - self._offset):
            pass

    def _truncated(self, where: str) -> TruncatedShardError:
        return TruncatedShardError(
            f"the shard is truncated: it ends at byte {self._offset:,}, {where}. Copy it again."
        )

    def _follow(self, link: _TarEntry) -> _TarEntry:
        if self._link_targets is None:
            self._link_targets = self._list_whole_entries()
        entry = link
        for _ in range(_MAX_LINK_DEPTH):
            folder = posixpath.dirname(entry.name) if entry.kind == _SYMBOLIC_LINK else ""
            named = self._link_targets.get(posixpath.normpath(posixpath.join(folder, entry.link)))
            if not named:
                break
            # A name may recur, in joined archives for one. A link means the latest before it.
            entry = named[max(bisect_left(named, entry.offset, key=lambda old: old.offset) - 1, 0)]
            if entry.kind == _FILE:
                return entry
            if entry.kind not in (_HARD_LINK, _SYMBOLIC_LINK):
                break
        raise LinkError(
            f"it is a link to {link.link!r}, which is no file in this shard. "
            "Pack the shard again with tar --dereference."
        )

    def _list_whole_entries(self) -> dict[str, list[_TarEntry]]:
        size = self.stream.seek(0, io.SEEK_END)
        entries: dict[str, list[_TarEntry]] = {}
        for _, entry in self._all_entries():
            if entry.offset + entry.size <= size:
                entry.header = entry.header if self.is_damaged else b""
                entries.setdefault(posixpath.normpath(entry.name), []).append(entry)
        return entries

    def _all_entries(self) -> Iterator[tuple[TarReader, _TarEntry]]:
        """Another pass over the headers, which leaves this one where it is."""
        self.stream.seek(0)
        archive = type(self)(self.stream)
        try:
            with contextlib.suppress(ShardError):  # The main pass reports it, when it gets there.
                for _ in archive.names():
                    if archive._entry is not None:
                        yield archive, dataclasses.replace(archive._entry)
        finally:
            self.stream.seek(self._offset)


def _parse_long_name(field: bytes) -> str:
    name = parse_text(field)
    NAME_LENGTH.check(len(name), "the next member has a name of {} characters", ShardError)
    return name
