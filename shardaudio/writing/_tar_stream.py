"""Writes samples as a tar stream. Its bytes follow from the samples and the options alone."""

from __future__ import annotations

import contextlib
import tarfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ..errors import StorageError
from ..formats.tar._header import BLOCK

DEFAULT_MTIME = 946684800
"""2000-01-01. Some programs warn of 1970, and zip cannot hold it."""

COMPRESSIONS = ("gz", "bz2", "xz", "zst")
_RECORD = 20 * BLOCK


@dataclass(frozen=True)
class Headers:
    """What every member's header says, apart from its name and size."""

    user: str = "bigdata"
    group: str = "bigdata"
    mode: int = 0o444
    mtime: float = DEFAULT_MTIME
    format: Literal[0, 1, 2] = tarfile.PAX_FORMAT

    def encode(self, name: str, size: int) -> bytes:
        entry = tarfile.TarInfo(name)
        entry.size, entry.mode, entry.mtime = size, self.mode, self.mtime
        entry.uname, entry.gname = self.user, self.group
        with contextlib.suppress(ValueError):  # Plain ustar holds no long name.
            return entry.tobuf(self.format, "utf-8")
        return entry.tobuf(tarfile.PAX_FORMAT, "utf-8")


def encode_sample(key: str, members: Mapping[str, bytes], headers: Headers) -> bytes:
    parts = []
    for field, data in sorted(members.items()):
        parts += [headers.encode(f"{key}.{field}", len(data)), data, bytes(-len(data) % BLOCK)]
    return b"".join(parts)


def closed_size(size: int) -> int:
    """Of a plain tar whose samples take `size` bytes, once it has its end marker and padding."""
    return size + 2 * BLOCK + -(size + 2 * BLOCK) % _RECORD


def compression_of_name(name: str) -> str | None:
    return next((suffix for suffix in COMPRESSIONS if name.endswith(suffix)), None)


class _Compressor(Protocol):
    def compress(self, data: bytes, /) -> bytes: ...
    def flush(self) -> bytes: ...


def compressor(compression: str) -> _Compressor:
    if compression == "gz":  # zlib's own gzip header holds no time and no file name.
        return zlib.compressobj(wbits=16 + zlib.MAX_WBITS)
    if compression == "bz2":
        import bz2

        return bz2.BZ2Compressor()
    if compression == "xz":
        import lzma

        return lzma.LZMACompressor()
    try:
        import zstandard
    except ImportError:
        raise StorageError("Zstandard needs its library: pip install zstandard") from None
    return zstandard.ZstdCompressor(write_checksum=True).compressobj()


class TarStream:
    """Without `finish` it has no end marker, so readers see that it was cut."""

    def __init__(self, write: Callable[[bytes], Any], compression: str | None = None) -> None:
        self._write = write
        self._compressor = compressor(compression) if compression else None
        self.size = 0

    def append(self, blocks: bytes) -> None:
        self._write(self._compressor.compress(blocks) if self._compressor else blocks)
        self.size += len(blocks)

    def finish(self) -> None:
        self.append(bytes(closed_size(self.size) - self.size))
        if self._compressor:
            self._write(self._compressor.flush())
