"""Writes a file that appears whole or not at all: a local draft, then a rename or an upload."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import filelock

from ..errors import ShardAudioError, ShardNotFoundError, StorageError
from ._local import HAS_LOCKS, local_path
from ._redact import redact, redact_text
from .remote._filesystem import list_remote
from .remote._write import move_remote, remove_remote, upload


@contextlib.contextmanager
def writing(url: str) -> Iterator[None]:
    """A failure of the operating system within becomes our error."""
    try:
        yield
    except ShardAudioError:
        raise
    except OSError as error:
        cause = error.strerror or redact_text(f"{type(error).__name__}: {error}")
        raise StorageError(
            f"writing failed ({cause}). Check the path, its permissions and the free space.",
            url=redact(url),
        ) from None


def lock(file: io.FileIO) -> bool | None:
    """Try to lock a file until it is closed, or its process ends.

    Returns:
        True if that worked, False if another holds the lock, and None where there are no locks.
    """
    if not HAS_LOCKS:
        return None
    try:
        return filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return None


def _claim(stem: str, permissions: int) -> io.FileIO:
    """An empty file of our own. One that a killed process left is replaced, so none pile up."""

    def create(path: str, flags: int) -> int:
        return os.open(path, flags, permissions)

    for number in itertools.count():
        path = f"{stem}.{number}.partial"
        with contextlib.suppress(OSError), io.FileIO(path, "r+") as left:
            if lock(left) and _still_names(path, left):
                os.remove(path)
        with contextlib.suppress(FileExistsError):
            file = io.FileIO(path, "x", opener=create)
            if lock(file) is not False and _still_names(path, file):
                break
            file.close()
    return file


def _still_names(path: str, file: io.FileIO) -> bool:
    return os.path.lexists(path) and os.path.samestat(os.lstat(path), os.fstat(file.fileno()))


class Draft:
    """Bytes that reach `url` at `publish`. Until then they lie in the local file `path`.

    `send` takes that path, and delivers the file to a URL that fsspec does not serve.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any] | None = None,
        send: Callable[[str], None] | None = None,
    ) -> None:
        self.url, self._options, self._send = url, options, send
        target = None if send else local_path(url)
        self._target = target and os.path.realpath(target)
        with writing(url):
            if self._target is None:
                name = hashlib.blake2b(os.fsencode(url), digest_size=8).hexdigest()
                self._file = _claim(
                    os.path.join(tempfile.gettempdir(), f"shardaudio-{name}"), 0o600
                )
            else:
                folder, name = os.path.split(self._target)
                os.makedirs(folder, exist_ok=True)
                self._file = _claim(os.path.join(folder, f".{name}"), 0o666)
        self.path = str(self._file.name)
        self._finalizer = weakref.finalize(self, _drop, self._file, os.getpid())

    def write(self, data: bytes | memoryview) -> None:
        """Unbuffered, so that a forked child has nothing of ours to flush."""
        view = memoryview(data)
        with writing(self.url):
            while view:
                view = view[self._file.write(view) :]

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def publish(self, may_replace: bool = True) -> None:
        """Without `may_replace`, it fails if another writer's local file has come first."""
        try:
            with writing(self.url):
                if self._send is not None:
                    self._send(self.path)
                elif self._target is None:
                    upload(self.path, self.url, self._options)
                else:
                    self._rename(os.replace if may_replace else _rename_new, self._target)
        finally:
            self.discard()

    def publish_as(self, url: str) -> None:
        """Under another name in the same storage."""
        try:
            with writing(self.url):
                if (path := local_path(url)) is None:
                    upload(self.path, url, self._options)
                else:
                    self._rename(_move_file, path)
        finally:
            self.discard()

    def _rename(self, rename: Callable[[str, str], None], target: str) -> None:
        os.fsync(self._file.fileno())
        if not HAS_LOCKS:  # Windows renames no open file.
            self._file.close()
        rename(self.path, target)
        self._finalizer.detach()
        self._file.close()

    def discard(self) -> None:
        self._finalizer()


def _drop(file: io.FileIO, owner: int) -> None:
    if not HAS_LOCKS:
        file.close()
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(file.name)
    file.close()


def _rename_new(source: str, target: str) -> None:
    """A link, unlike a rename, fails if the name is taken."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # The file system has no links.
        os.replace(source, target)
    else:
        os.remove(source)


def _move_file(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
    shutil.move(source, target)


def remove(url: str, options: Mapping[str, Any] | None = None) -> None:
    """A file that is not there is no error."""
    if (path := local_path(url)) is not None:
        with writing(url), contextlib.suppress(FileNotFoundError):
            os.remove(path)
    else:
        remove_remote(url, options)


def move(source: str, target: str, options: Mapping[str, Any] | None = None) -> None:
    """Within one storage. It replaces the target."""
    if (path := local_path(source)) is not None:
        with writing(target):
            _move_file(path, local_path(target) or target)
    else:
        move_remote(source, target, options)


def names_in(folder: str, options: Mapping[str, Any] | None = None) -> list[str]:
    """A folder that is not there is empty."""
    if (path := local_path(folder)) is not None:
        with writing(folder):
            return os.listdir(path) if os.path.isdir(path) else []
    try:
        entries = list_remote(folder, options) or []
    except ShardNotFoundError:
        return []
    return [path.rstrip("/").rpartition("/")[2] for path, _ in entries]
