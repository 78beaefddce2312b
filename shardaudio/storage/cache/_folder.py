"""The cache's folder, which processes share with no other means than names and `flock`.

A shard is `<URL's digest>-<version's digest>-<size>.sacache`, with `.part` added while it is
filled. Its filler holds a lock on it, which the kernel drops if the filler dies: a `.part` without
a lock is rubbish. Names are made and evicted under a lock on the folder. No other file is touched.

A claim looks at every copy, which costs too much where there are many, as of loose files. Such a
folder keeps a *tally*: at least the bytes in use, and how many may be added before the next look.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import io
import os
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from .._local import Descriptor, PooledFile, replacing
from ._file import CopyReader, CopyWriter, DamagedCopyError, Identity, file_bytes

_NAME = re.compile(r"([0-9a-f]{32})-[0-9a-f]{32}-(\d+)\.sacache(\.part)?")
_PART = ".part"
_LOCK_SECONDS = 10
_TALLY, _MANY_COPIES = "shardaudio.tally", 128


def is_being_filled(file: io.FileIO | Descriptor) -> bool:
    """It takes a shared lock, which filelock lacks, so that two askers never see each other."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def _remove(path: str, file: io.FileIO | Descriptor | None = None) -> None:
    """If `file` is given, only while the name is still that file's."""
    with contextlib.suppress(FileNotFoundError):
        if file is None or os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            os.remove(path)


def _reader_of(file: io.FileIO, path: str, identity: Identity) -> CopyReader:
    def reopen() -> io.FileIO:
        for name in (path + _PART, path):  # In the order in which a copy has them.
            with contextlib.suppress(FileNotFoundError):
                return io.FileIO(name)
        raise DamagedCopyError

    return CopyReader(PooledFile(file, reopen), identity)


@dataclass
class Claim:
    """A copy to read: finished, being filled by another, or to be filled through `writer`."""

    path: str
    reader: CopyReader
    writer: CopyWriter | None = None

    def publish(self) -> None:
        os.replace(self.path + _PART, self.path)

    def discard(self) -> None:
        for path in (self.path, self.path + _PART):
            with contextlib.suppress(OSError, DamagedCopyError):
                _remove(path, self.reader.file.descriptor())

    def stop_filling(self) -> None:
        if self.writer is not None:
            with contextlib.suppress(OSError), self.writer.file as file:
                _remove(self.path + _PART, file)
                filelock.unlock_descriptor(file.fileno())  # A forked child may hold the file open.


@dataclass(frozen=True)
class CacheFolder:
    path: str
    limit: int | None

    async def claim(self, identity: Identity, may_fill: bool = True) -> Claim | None:
        """None if there is no copy, and none is to be filled or there is no room for it."""
        url, version, size = identity
        name = f"{url.hex()}-{version.hex()}-{size}.sacache"
        path = os.path.join(self.path, name)
        os.makedirs(self.path, exist_ok=True)
        async with self._locked():
            # A fill ends without the folder's lock, by renaming, so the order matters.
            found = self._follow(path, identity) or self._open_finished(path, identity)
            try:
                needed = file_bytes(size) if may_fill and not found else 0
                has_room = self._fits_tally(path, needed) or self._make_room(name, needed)
            except OSError:
                if not found:  # A folder that can only be read still serves.
                    raise
            if found or not (may_fill and has_room):
                return found
            writer = CopyWriter(io.FileIO(path + _PART, "x"), identity)
            filelock.lock_descriptor(writer.file.fileno())
            return Claim(path, _reader_of(io.FileIO(path + _PART), path, identity), writer)

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        folder, deadline = os.open(self.path, os.O_RDONLY), time.monotonic() + _LOCK_SECONDS
        try:
            while not filelock.lock_descriptor(folder, blocking=False):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process keeps it locked")
                await asyncio.sleep(0.002)
            yield
        finally:
            with contextlib.suppress(OSError):
                filelock.unlock_descriptor(folder)
            os.close(folder)

    def _follow(self, path: str, identity: Identity) -> Claim | None:
        with contextlib.suppress(FileNotFoundError):
            file = io.FileIO(path + _PART)
            if is_being_filled(file):
                return Claim(path, _reader_of(file, path, identity))
            file.close()
        return None

    def _open_finished(self, path: str, identity: Identity) -> Claim | None:
        with contextlib.suppress(FileNotFoundError):
            reader = _reader_of(io.FileIO(path), path, identity)
            if reader.is_sound():
                with contextlib.suppress(OSError):
                    os.utime(path)
                return Claim(path, reader)
            reader.file.close()
            _remove(path)
        return None

    def _fits_tally(self, path: str, needed: int) -> bool:
        try:
            used, copies = map(int, Path(self.path, _TALLY).read_bytes().split())
        except (FileNotFoundError, ValueError):
            return False
        if copies < 1 or (self.limit is not None and used + needed > self.limit):
            return False
        if needed:
            _is_alive(path + _PART)  # A dead one would be in the way.
            self._write_tally(used + needed, copies - 1)
        return True

    def _write_tally(self, used: int, copies: int) -> None:
        with replacing(os.path.join(self.path, _TALLY)) as file:
            file.write(b"%d %d" % (used, copies))

    def _make_room(self, name: str, needed: int) -> bool:
        """Remove what is dead or out of date, and then what was used longest ago.

        A fill counts with its final size from the start.
        """
        sizes: dict[str, int] = {}
        filling = set()
        # A name that changes during one listing may be missed by it, but not by two.
        for other in {*os.listdir(self.path), *os.listdir(self.path)}:
            if not (match := _NAME.fullmatch(other)):
                continue
            path = os.path.join(self.path, other.removesuffix(_PART))
            if match[3] and _is_alive(path + _PART):
                filling.add(path)
            elif match[3] and not os.path.exists(path):
                continue
            elif name.startswith(match[1]) and os.path.basename(path) != name:
                _remove(path)
                continue
            sizes[path] = file_bytes(int(match[2]))
        used, are_many = sum(sizes.values()) + needed, len(sizes) >= _MANY_COPIES
        if self.limit is not None and used > self.limit:
            finished = sizes.keys() - filling
            if needed and used - sum(sizes[path] for path in finished) > self.limit:
                return False
            most = self.limit * 15 // 16 if are_many else self.limit  # Room for the next ones.
            for path in sorted(finished, key=_last_use):
                if used > most:
                    _remove(path)
                    used -= sizes[path]
        if are_many:
            self._write_tally(used, len(sizes) // 4)
        else:
            _remove(os.path.join(self.path, _TALLY))
        return True


def _is_alive(part: str) -> bool:
    """A dead one is removed."""
    with contextlib.suppress(FileNotFoundError), io.FileIO(part) as file:
        if is_being_filled(file):
            return True
        _remove(part)
    return False


def _last_use(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except FileNotFoundError:
        return 0
