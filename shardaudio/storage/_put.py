"""Writes a file that appears whole or not at all: a local draft, then a rename or an upload."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any

from ..errors import ShardAudioError, ShardNotFoundError, StorageError
from ._access import Access
from ._local import HAS_LOCKS, local_path
from ._redact import redact, redact_text
from ._remote import list_remote, reaching, with_filesystem
from .remote._clients import HTTP, own_filesystem, protocol_of
from .remote._http import Http
from .remote._loop import Job
from .remote._retry import retrying

# An upload to these becomes visible only once it is complete.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss", "hf", "http", "https"}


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
    """False if another holds the file; None where there are no locks. It ends with the process."""
    if not HAS_LOCKS:
        return None
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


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
                    _upload(self.path, self.url, self._options)
                else:
                    self._rename(os.replace if may_replace else _rename_new, self._target)
        finally:
            self.discard()

    def publish_as(self, url: str) -> None:
        """Under another name in the same storage."""
        try:
            with writing(self.url):
                if (path := local_path(url)) is None:
                    _upload(self.path, url, self._options)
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


def _is_object_store(filesystem: Any) -> bool:
    names = filesystem.protocol
    return not _OBJECT_STORES.isdisjoint([names] if isinstance(names, str) else names)


def _make_folder_of(filesystem: Any, path: str) -> None:
    if not _is_object_store(filesystem):
        with contextlib.suppress(Exception):  # Some have no folders. A real failure recurs later.
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)


def _rename_remote(filesystem: Any, old: str, new: str) -> None:
    from fsspec import AbstractFileSystem

    if type(filesystem).mv is AbstractFileSystem.mv:  # It copies too, but takes `[` for a pattern.
        filesystem.cp_file(old, new)
        filesystem.rm_file(old)
    else:
        filesystem.mv(old, new)


def _over_http(
    url: str,
    options: Mapping[str, Any] | None,
    request: Callable[[Http], Coroutine[Any, Any, None]],
    doing: str,
) -> None:
    """fsspec would send a POST of unstated length, or leave out the user's headers."""
    access = Access(options, cache_size=0)

    def attempt() -> None:
        Job(request(Http(own_filesystem(url, access), url))).result()

    retrying(url, access, attempt, doing)


def write_remote(url: str, options: Mapping[str, Any] | None, data: bytes) -> None:
    if protocol_of(url) in HTTP:
        _over_http(url, options, lambda http: http.put(data), "writing")
    else:
        with_filesystem(url, options, lambda system, path: system.pipe_file(path, data), "writing")


def _upload(source: str, url: str, options: Mapping[str, Any] | None) -> None:
    async def put(http: Http) -> None:
        with open(source, "rb") as file:
            await http.put(file)

    if protocol_of(url) in HTTP:
        _over_http(url, options, put, "writing")
    else:
        with_filesystem(url, options, functools.partial(_put_file, source), "writing")


def _put_file(source: str, filesystem: Any, path: str) -> None:
    if _is_object_store(filesystem):
        filesystem.put_file(source, path)
        return
    folder, slash, name = path.rpartition("/")
    temporary = f"{folder}{slash}.{name}.{os.urandom(8).hex()}.partial"
    _make_folder_of(filesystem, path)
    try:
        filesystem.put_file(source, temporary)
        _rename_remote(filesystem, temporary, path)
    except BaseException:
        with contextlib.suppress(Exception):
            filesystem.rm_file(temporary)
        raise


def remove(url: str, options: Mapping[str, Any] | None = None) -> None:
    """A file that is not there is no error."""
    if (path := local_path(url)) is not None:
        with writing(url), contextlib.suppress(FileNotFoundError):
            os.remove(path)
        return
    with reaching(url, options, doing="removing") as (filesystem, path):
        filesystem.invalidate_cache(path)
        if not filesystem.exists(path):
            return
        if protocol_of(url) in HTTP:
            _over_http(url, options, Http.delete, "removing")
        else:
            filesystem.rm_file(path)


def move(source: str, target: str, options: Mapping[str, Any] | None = None) -> None:
    """Within one storage. It replaces the target."""
    if (path := local_path(source)) is not None:
        with writing(target):
            _move_file(path, local_path(target) or target)
        return
    with reaching(source, options, doing="moving") as (_, old):
        pass
    with reaching(target, options, doing="writing") as (filesystem, new):
        filesystem.invalidate_cache()
        _make_folder_of(filesystem, new)
        _rename_remote(filesystem, old, new)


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
