"""Gives libsndfile a file in memory, which it reaches by calling back into Python.

A signal's handler runs in the next Python code, so during a decode it nearly always runs in such a
callback. With soundfile's callbacks, what the handler raises is printed and dropped, and libsndfile
takes it for the end of the data: Ctrl-C would yield wrong samples, or an error about a sound file.

soundfile has no public way to replace them, or its lock. tests/audio/test_interrupts.py and
test_threads.py guard the private names that we use.
"""

from __future__ import annotations

import contextlib
import functools
import io
import threading
from collections.abc import Callable, Iterator
from typing import Any

import soundfile

from .._importing import at_fork

_ffi = soundfile._ffi
# Addresses come as integers, which cost less than pointers. An MP3 takes two reads for each frame.
_TRANSFER = _ffi.typeof("int64_t(*)(uintptr_t, int64_t, uintptr_t)")


@functools.lru_cache(maxsize=512)
def _memory_at(address: int, count: int) -> Any:
    """It owns nothing, and is used only while libsndfile offers just this range."""
    return _ffi.buffer(_ffi.cast("char *", address), count)


class MemoryFile(soundfile.SoundFile):
    # Does nothing. soundfile's own would free the file a second time after an interrupted close.
    __del__ = staticmethod(tuple)

    # libsndfile has one variable for why an open failed. soundfile 0.13 does not guard it, and a
    # fork copies the lock of 0.14 while another thread holds it. So this class has its own.
    _sf_error_lock = contextlib.nullcontext()
    _opening = threading.RLock()

    def __init__(self, stream: io.BytesIO, caught: list[BaseException], *settings: Any) -> None:
        self._caught = caught
        with self._opening:
            super().__init__(stream, *settings)

    def seekable(self) -> bool:
        """Otherwise soundfile seeks after every read, which changes the samples of an MP3."""
        return False

    def _init_virtual_io(self, stream: io.BytesIO) -> Any:
        caught, read_into = self._caught, stream.readinto

        def size(_: object) -> int:
            position, end = stream.tell(), stream.seek(0, io.SEEK_END)
            stream.seek(position)
            return end

        def seek(offset: int, whence: int, _: object) -> int:
            try:
                return stream.seek(offset, whence)
            except (ValueError, OverflowError):  # A damaged header led there. Let it find the end.
                return stream.seek(0, io.SEEK_END)

        def callback(kind: Any, function: Callable[..., int]) -> Any:
            return _ffi.callback(kind, function, onerror=lambda _, error, __: caught.append(error))

        self._callbacks = callbacks = {
            "get_filelen": callback("sf_vio_get_filelen", size),
            "seek": callback("sf_vio_seek", seek),
            "tell": callback("sf_vio_tell", lambda _: stream.tell()),
            "read": callback(_TRANSFER, lambda at, count, _: read_into(_memory_at(at, count))),
            "write": callback(_TRANSFER, lambda at, count, _: stream.write(_memory_at(at, count))),
        }
        pointers = {name: _ffi.cast("void *", each) for name, each in callbacks.items()}
        return _ffi.new("SF_VIRTUAL_IO *", pointers)


at_fork(after_in_child=lambda: setattr(MemoryFile, "_opening", threading.RLock()))


@contextlib.contextmanager
def open_in_memory(stream: io.BytesIO, *settings: Any) -> Iterator[MemoryFile]:
    """`settings` are SoundFile's. What a callback raised is raised at the end, above all else."""
    caught: list[BaseException] = []
    try:
        with MemoryFile(stream, caught, *settings) as file:
            yield file
    finally:
        if caught:
            raise caught[0] from None
