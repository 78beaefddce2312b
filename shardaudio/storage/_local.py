"""Files on this machine."""

from __future__ import annotations

import contextlib
import glob
import io
import os
import re
import sys
from collections.abc import Iterator
from urllib.parse import unquote

from ..errors import ShardNotFoundError, StorageError
from ._stream import BUFFER_BYTES

HAS_LOCKS = sys.platform != "win32"
"""The locks of Windows would keep readers out of a file, so they do not count."""
_NOT_A_PATH = re.compile(r"-$|pipe:|[A-Za-z][\w+.-]+(://|::)")
_FILE_SCHEME = re.compile(r"file:(//(localhost(?=/))?)?")


def local_path(url: str) -> str | None:
    """A path that exists is a path, so that no file's name is ever run as a command."""
    scheme = _FILE_SCHEME.match(url)
    if not (scheme or _NOT_A_PATH.match(url) or url.startswith("~")) or os.path.lexists(url):
        return url
    if scheme:
        path = url[scheme.end() :]
        return path if os.path.exists(path) else unquote(path)
    return os.path.expanduser(url) if url.startswith("~") else None


def open_path(path: str) -> io.BufferedReader:
    return io.BufferedReader(open_file(path), BUFFER_BYTES)


def open_file(path: str) -> io.FileIO:
    try:
        return io.FileIO(path)
    except FileNotFoundError:
        raise ShardNotFoundError(
            "no such file. Check its spelling and the working directory."
        ) from None
    except IsADirectoryError:
        raise StorageError(
            f"it is a folder. Name the files in it, as in {os.path.join(path, '*.tar')!r}."
        ) from None
    except OSError as error:
        raise StorageError(f"it cannot be opened ({error.strerror}). Check the path.") from None


def changed_while_read() -> StorageError:
    return StorageError(
        "the file was changed or replaced while it was being read, and two versions are never "
        "mixed. Read it again, and give changed shards new names."
    )


def require_unchanged(before: os.stat_result, now: os.stat_result) -> None:
    if now.st_mtime_ns != before.st_mtime_ns or now.st_size != before.st_size:
        raise changed_while_read()


@contextlib.contextmanager
def replacing(path: str) -> Iterator[io.BufferedRandom]:
    """A new file that takes the place of `path` when it is whole. It writes through no link."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = f"{_hidden(path)}.{os.urandom(8).hex()}.tmp"
    try:
        with open(temporary, "x+b") as file:
            yield file
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)


def leftovers_of(path: str) -> list[str]:
    """What `replacing` is writing, or was when its process was killed."""
    return glob.glob(f"{glob.escape(_hidden(path))}.*.tmp")


def _hidden(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:48]}")  # A name may have 255 bytes at most.
