"""Whatever `load` and `info` accept, as a source of bytes for the decode core."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from .audio._source import MemorySource, Source, StreamSource
from .errors import ShardAudioError, StorageError
from .storage._access import ReadPlan
from .storage._open import local_path, open_path, open_url
from .storage._ranges import Window, window_on
from .storage._redact import name_in_errors
from .storage._stream import adapt, can_seek, read_failure

_READ_BYTES = 1 << 20
_AT_ONCE_BYTES = 8 << 20

# What one-way streams held, by their id. An entry goes when its stream does.
_kept: dict[int, bytes | ShardAudioError] = {}
# Streams that allow no weak reference. They are held, so that their id is not used again.
_held: list[Any] = []


def name_of(source: object) -> str | None:
    if isinstance(source, str | os.PathLike):
        return name_in_errors(os.fsdecode(source))
    with contextlib.suppress(Exception):
        name = getattr(source, "name", None)
        if isinstance(name, str | os.PathLike):
            return name_in_errors(os.fsdecode(name))
    return None


def read_at_once(source: Any) -> Source | None:
    """Bytes, or a small local file in one read: the quick way for a caller that wants it all."""
    if isinstance(source, bytes):
        return MemorySource(source)
    if not isinstance(source, str | os.PathLike):
        return None
    path = local_path(source) if isinstance(source, str) else os.fsdecode(source)
    try:
        if path and 0 < (size := os.stat(path).st_size) <= _AT_ONCE_BYTES:  # A pipe's size is 0.
            with io.FileIO(path) as file:
                data = file.read(size + 1)
            return MemorySource(data) if len(data) == size else None
    except OSError:
        pass  # `open_source` meets the same failure, and words it.
    return None


@contextlib.contextmanager
def open_source(source: Any, options: Mapping[str, Any] | None = None) -> Iterator[Source]:
    if isinstance(source, str | os.PathLike):
        with _open_file(source, options) as file:
            try:
                yield _whole(file) if file.seekable() else MemorySource(file.read())
            except OSError as error:
                raise error if isinstance(error, ShardAudioError) else read_failure(error) from None
    elif not hasattr(source, "read"):
        yield MemorySource(_as_bytes(source))
    elif isinstance(source, io.TextIOBase):
        raise TypeError("The stream gives text, not bytes. Open the file with mode 'rb'.")
    elif window := window_on(source):
        yield _whole(window)
    elif id(source) in _kept or not can_seek(source):
        yield MemorySource(_read_once(source))
    else:
        position = source.tell()
        try:
            yield _whole(adapt(source, seekable=True, buffer_bytes=1))
        finally:
            source.seek(position)


def _open_file(
    source: str | os.PathLike[str], options: Mapping[str, Any] | None
) -> io.BufferedReader:
    """A clip's name often comes from a manifest or a sample, so it is never a command."""
    if not isinstance(source, str):
        return open_path(os.fsdecode(source))
    if (path := local_path(source)) is not None:
        return open_path(path)
    if source.startswith("pipe:"):
        raise StorageError(
            "it is a command, and load and info run none. Give a path or a URL. If you trust the "
            "command, run it with subprocess and pass its output."
        )
    return open_url(source, options, plan=ReadPlan.PARTS)


def _whole(stream: io.BufferedReader | Window) -> Source:
    return StreamSource(stream, stream.seek(0, io.SEEK_END))


def _as_bytes(source: Any) -> bytes | memoryview:
    if isinstance(source, bytes):
        return source
    try:
        view = memoryview(source)
    except TypeError:
        raise TypeError(
            f"Expected a path, a URL, bytes or a binary stream, not {type(source).__name__}."
        ) from None
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


def _read_once(stream: Any) -> bytes:
    key = id(stream)
    if key not in _kept:
        reader = adapt(stream, seekable=False)
        try:
            _kept[key] = b"".join(iter(lambda: reader.read(_READ_BYTES), b""))
        except ShardAudioError as error:
            # What is left in the stream is no longer the file, so the failure stands.
            _kept[key] = type(error)(*error.args)
        _forget_with(stream)
    result = _kept[key]
    if isinstance(result, ShardAudioError):
        raise type(result)(*result.args)
    return result


def _forget_with(stream: Any) -> None:
    try:
        weakref.finalize(stream, _kept.pop, id(stream), None)
    except TypeError:
        for index in reversed(range(len(_held))):
            if sys.getrefcount(_held[index]) <= 2:  # the list's reference and the argument
                del _kept[id(_held.pop(index))]
        _held.append(stream)
