"""One well-behaved stream type over whatever a library or a user hands us."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

from ..errors import ShardAudioError, StorageError
from ._redact import redact_text

BUFFER_BYTES = 1 << 16


def read_failure(error: Exception) -> StorageError:
    cause = redact_text(f"{type(error).__name__}: {error}")
    return StorageError(f"reading failed ({cause}). Check the storage, or copy the file again.")


def can_seek(stream: Any) -> bool:
    """Streams often claim it wrongly, so it is tried, by a step that loses nothing if it fails."""
    try:
        if hasattr(stream, "seekable") and not stream.seekable():
            return False
        # GzipFile seeks forward by reading, even when the stream beneath it cannot go back.
        beneath = getattr(getattr(stream, "raw", stream), "fileobj", None)
        if beneath is not None and beneath is not stream and not can_seek(beneath):
            return False
        position = stream.tell()
        stream.seek(position - 1 if position else 1)
        stream.seek(position)
    except Exception:  # A member of a streamed tarfile raises AttributeError, for one.
        return False
    return True


class PositionedStream(io.RawIOBase):
    """A stream whose position is only a number, at which a subclass reads. A seek costs nothing."""

    _position = 0

    def _end(self) -> int:
        raise NotImplementedError

    def read_whole(self) -> None:
        """A hint for a remote file that was opened to seek: it will all be read after all."""

    def read_ahead(self, start: int, stop: int | None) -> None:
        """A hint that these bytes come next, and that no others are worth fetching ahead."""

    def finish(self) -> None:
        """A hint that the reader has all that it wanted, though that may be only a part."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._end()
        if offset < 0:
            raise OSError(f"negative seek position {offset}")
        self._position = offset
        return offset


def positioned(stream: Any) -> PositionedStream | None:
    """What lies beneath a buffered stream, if that takes hints."""
    raw = getattr(stream, "raw", None)
    return raw if isinstance(raw, PositionedStream) else None


class _Adapter(io.RawIOBase):
    def __init__(self, stream: Any, seekable: bool, owner: object) -> None:
        self._stream = stream
        self._seekable = seekable
        self._owner = owner

    def _call(self, method: Callable[..., Any], *args: int) -> Any:
        try:
            return method(*args)
        except ShardAudioError:
            raise
        except Exception as error:
            raise read_failure(error) from None  # The original may hold credentials.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def readinto(self, buffer: Any) -> int:
        # A second buffer that fills itself would lose what it had gathered when a read fails.
        is_buffered = type(self._stream) is io.BufferedReader
        data = self._call(self._stream.read1 if is_buffered else self._stream.read, len(buffer))
        if data is None:
            raise StorageError("the stream has no data ready. Pass a blocking stream.")
        if isinstance(data, str):
            raise TypeError("The stream gives text, not bytes. Open the file with mode 'rb'.")
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not self._seekable:
            raise io.UnsupportedOperation("seek")
        self._call(self._stream.seek, offset, whence)
        return self.tell()

    def tell(self) -> int:
        if not self._seekable:
            raise io.UnsupportedOperation("tell")
        position: int = self._call(self._stream.tell)
        return position

    def close(self) -> None:
        if not self.closed:
            super().close()
            if self._owner is not None:
                self._call(self._stream.close)


def adapt(
    stream: Any,
    *,
    seekable: bool,
    owner: object = None,
    buffer_bytes: int = BUFFER_BYTES,
) -> io.BufferedReader:
    """Reads come back whole, and failures as our errors.

    A stream that we opened has an `owner`, which is kept alive, and is closed with the result.
    """
    return io.BufferedReader(_Adapter(stream, seekable, owner), buffer_bytes)
