"""Streaming decompression of gzip, bzip2, xz and Zstandard.

The standard library's file classes pass over a damaged second stream as if it were padding, and
zstandard's reader ends quietly at a cut. This drives their decompressor objects directly.
"""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from collections.abc import Callable
from typing import Protocol

from .._limits import check_unpacked
from ..errors import ShardError, TruncatedShardError

_INPUT_BYTES = 1 << 15
STEP_BYTES = 32 << 20
"""A size is only a claim, so memory grows in steps, with what arrives."""
_MAGICS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class _Zlib:
    def __init__(self, wbits: int = 16 + zlib.MAX_WBITS) -> None:
        self._zlib = zlib.decompressobj(wbits)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        result = self._zlib.decompress(data or self._zlib.unconsumed_tail, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = len(result) < max_length
        return result


class _Zstd:
    """zstandard cannot limit its output, so it gets input in steps that give at most 32 MB."""

    _STEP_BYTES = 1024

    def __init__(self) -> None:
        try:
            import zstandard
        except ImportError:
            raise ShardError(
                "it is compressed with Zstandard. Install the decoder: pip install zstandard"
            ) from None
        self._zstd = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
        self._input, self._output = io.BytesIO(), io.BytesIO()
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        if data:
            self._input = io.BytesIO(data)
        while not (result := self._output.read(max_length)):
            if self._zstd.eof:
                self.eof, self.unused_data = True, self._zstd.unused_data + self._input.read()
                break
            if not (step := self._input.read(self._STEP_BYTES)):
                break
            self._output = io.BytesIO(self._zstd.decompress(step))
        self.needs_input = not result
        return result


def _bzip2() -> _Decompressor:
    import bz2

    return bz2.BZ2Decompressor()


def _xz() -> _Decompressor:
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ)


_DECOMPRESSORS: dict[str, Callable[[], _Decompressor]] = {
    "gzip": _Zlib,
    "bzip2": _bzip2,
    "xz": _xz,
    "zstd": _Zstd,
}


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGICS.items() if magic.match(head)), None)


class Decompressed:
    """Decompresses no further than it is asked to, so that damage costs nothing before it."""

    def __init__(
        self, name: str, head: bytes, stream: io.BufferedReader, is_shard: bool = True
    ) -> None:
        self._name = name
        self._is_shard = is_shard
        self._stream = stream
        self._pending = head
        self._decompressor = _DECOMPRESSORS[name]()
        self._is_cut = False
        self.stored_bytes = len(head)
        """How much has been taken from the stream."""

    def seekable(self) -> bool:
        return False

    def read(self, count: int) -> bytes:
        """What precedes a cut comes back short, and the next read raises."""
        if self._is_cut:
            raise self._cut()
        parts: list[bytes] = []
        while count and self._has_stream():
            data, self._pending = self._pending, b""
            if not data and self._decompressor.needs_input:
                data = self._take()
                if not data:
                    self._is_cut = True
                    return b"".join(parts) or self.read(count)
            parts.append(self._decompress(data, count))
            count -= len(parts[-1])
        return b"".join(parts)

    def _take(self) -> bytes:
        data = self._stream.read1(_INPUT_BYTES)
        self.stored_bytes += len(data)
        return data

    def _has_stream(self) -> bool:
        if not self._decompressor.eof:
            return True
        rest = self._decompressor.unused_data
        while not (rest := rest.lstrip(b"\0")):  # Zeros may pad a stream.
            if not (rest := self._take()):
                return False
        self._decompressor, self._pending = _DECOMPRESSORS[self._name](), rest
        return True

    def _decompress(self, data: bytes, count: int) -> bytes:
        try:
            return self._decompressor.decompress(data, count)
        except MemoryError:
            raise
        except Exception as error:  # Each library has a class of its own.
            late = "It shows late, so the samples already read from this shard are suspect. "
            raise ShardError(
                f"its {self._name} data is damaged: it does not decompress, or fails its CRC "
                f"checksum ({error}). {late if self._is_shard else ''}Copy it again."
            ) from None

    def _cut(self) -> TruncatedShardError:
        return TruncatedShardError(
            f"it is truncated: its {self._name} stream stops before its end. Copy it again."
        )


def gunzip(data: bytes) -> bytes:
    """A `.gz` member's content, within the limits."""
    stream = Decompressed("gzip", b"", io.BufferedReader(io.BytesIO(data)), is_shard=False)
    content = io.BytesIO()
    while part := stream.read(STEP_BYTES):
        check_unpacked(content.tell() + len(part), len(data), ShardError)
        content.write(part)
    return content.getvalue()


def _zip_lzma(header: bytes) -> _Decompressor:
    import lzma

    rest, lc = divmod(header[4], 9)
    options = {"lc": lc, "lp": rest % 5, "pb": rest // 5}
    options |= {"id": lzma.FILTER_LZMA1, "dict_size": int.from_bytes(header[5:], "little")}
    return lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[options])


def unzip(data: bytes, method: int, size: int) -> bytes:
    """At most `size` bytes of a zip member. `zipfile` would not stop bzip2 or LZMA there."""
    if method not in (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        raise ShardError(
            f"it is compressed by method {method}, which Python lacks (9 is Deflate64, which "
            "Windows uses for large files). Pack the shard again, stored or deflated."
        )
    check_unpacked(size, len(data), ShardError)
    try:
        if method == zipfile.ZIP_LZMA:
            return _zip_lzma(data[:9]).decompress(data[9:], size)
        decompressor = _bzip2() if method == zipfile.ZIP_BZIP2 else _Zlib(-zlib.MAX_WBITS)
        return decompressor.decompress(data, size) if size else b""  # To zlib, 0 is no limit.
    except MemoryError:
        raise
    except Exception as error:  # Each library has a class of its own.
        raise ShardError(
            f"it is damaged: it does not unpack, so its CRC cannot match ({error}). "
            "Copy the shard again."
        ) from None
