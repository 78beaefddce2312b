"""One request to any of fsspec's filesystems but S3, HTTP and the hub, with no retry."""

from __future__ import annotations

import asyncio
import contextlib
import io
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ...errors import StorageError
from .._access import Access
from .._fsspec_instances import fields_of, forget_after, layers_of
from ._clients import fsspec_filesystem, protocol_of, settings_token
from ._loop import event_loop, in_thread
from ._reply import Body, Head, replaced

_idle: dict[object, list[Any]] = {}

T = TypeVar("T")

_STAMPS = (
    *("ETag", "etag", "generation", "blob_id", "CRC"),
    *("LastModified", "mtime", "last_modified", "modify", "modificationTime", "created"),
)
_FIRST_STEP_BYTES = 1 << 18


class FilesystemLease:
    """A URL's filesystem and path. The filesystem goes back to the pool when this is dropped.

    fsspec keeps a blocking filesystem, such as SFTP's, for each thread. Our threads are
    short-lived, so each shard would log in anew, and never log out. With `is_fresh`, the filesystem
    is a new one and not one from the pool.
    """

    def __init__(self, url: str, access: Access, is_fresh: bool) -> None:
        import fsspec

        self._return: weakref.finalize[[Any], FilesystemLease] | None = None
        kind = fsspec.get_filesystem_class(protocol_of(url)) if protocol_of(url) else None
        if kind is None or kind.async_impl or not kind.cachable:
            self.filesystem, self.path = fsspec_filesystem(url, access)
            return
        self.path = fsspec.core.strip_protocol(url)
        # The rest of the URL names the server and the login.
        before_path, _, after_path = url.rpartition(self.path or url)
        key = event_loop(), kind, before_path, after_path, settings_token(access)
        idle = _idle.setdefault(key, [])
        try:
            self.filesystem = ([] if is_fresh else idle).pop()
        except IndexError:  # Another thread may take the last one at any time.
            self.filesystem, _ = fsspec_filesystem(url, access, skip_instance_cache=True)
        self._return = weakref.finalize(self, idle.append, self.filesystem)

    def end(self, is_sound: bool) -> None:
        """Unless it is sound, nobody else gets the filesystem."""
        if self._return is None:
            return
        if is_sound:
            self._return()
        self._return.detach()


class FsspecTransport:
    """Blocking calls, each on a thread. Reads carry no version, so a check follows each."""

    def __init__(self, url: str, access: Access, step_bytes: int) -> None:
        self._url = url
        self._access = access
        self._step_bytes = step_bytes
        self._lease: FilesystemLease | None = None
        self._has_failed = False

    async def _call(self, function: Callable[[Any, str], T]) -> T:
        def call() -> T:
            # After a failure, idle filesystems may hold dead connections too.
            self._lease = lease = self._lease or FilesystemLease(
                self._url, self._access, self._has_failed
            )
            with _lock_of(lease.filesystem):
                return function(lease.filesystem, lease.path)

        try:
            return await asyncio.wait_for(in_thread(call), self._access.timeout)
        except Exception as error:
            lease, self._lease = self._lease, None
            if lease is not None:  # The error's traceback would hold it for long.
                self._has_failed = forget_after(error, lease.filesystem)
                lease.end(is_sound=not self._has_failed)
            raise

    async def head(self) -> Head:
        return await self._call(_describe)

    async def get(self, start: int, stop: int | None) -> tuple[Head, Body]:
        def open_file(filesystem: Any, path: str) -> tuple[Head, Body]:
            head = _describe(filesystem, path)
            # A small block keeps fsspec from reading ahead too. Its caches need their own size.
            options = {} if "::" in self._url else {"block_size": 1 << 16}
            file = filesystem.open(path, "rb", **options)
            if not file.seekable():
                head = head._replace(has_ranges=False)
            body = _FsspecBody(self, filesystem, file, head, start if head.has_ranges else 0, stop)
            return head._replace(start=body.position), body

        return await self._call(open_file)


class _FsspecBody:
    def __init__(
        self,
        transport: FsspecTransport,
        filesystem: Any,
        file: Any,
        head: Head,
        start: int,
        stop: int | None,
    ) -> None:
        self._transport = transport
        self._filesystem = filesystem  # Some filesystems close their files when they go.
        self._file = file
        self._head = head
        self.position = self._start = start
        self._stop = stop if head.has_ranges else None

    async def read(self) -> bytes:
        return await self._transport._call(self._read)

    def _read(self, filesystem: Any, path: str) -> bytes:
        grown = max(self.position - self._start, _FIRST_STEP_BYTES)
        count = grown if self._stop is None else self._stop - self.position
        if self._head.has_ranges:
            self._file.seek(self.position)
        data: bytes = self._file.read(min(count, self._transport._step_bytes))
        # A caching filesystem gives its local copy, which no change at the server can reach.
        is_copy = "cache::" in self._transport._url and isinstance(self._file, io.BufferedReader)
        if not is_copy and _describe(filesystem, path)[:2] != self._head[:2]:
            raise replaced()
        self.position += len(data)
        return data

    def close(self) -> None:
        def close_file() -> None:
            with contextlib.suppress(Exception), _lock_of(self._filesystem):
                self._file.close()

        in_thread(close_file)


def _lock_of(filesystem: Any) -> contextlib.AbstractContextManager[Any]:
    """FTP and the like have one connection, which two threads cannot share."""
    blocking = [layer for layer in layers_of(filesystem) if not layer.async_impl]
    if not blocking:
        return contextlib.nullcontext()
    fields = fields_of(blocking[-1])
    lock: threading.Lock = fields.setdefault("_shardaudio_lock", threading.Lock())
    return lock


def _describe(filesystem: Any, path: str) -> Head:
    filesystem.invalidate_cache(path)
    filesystem.invalidate_cache(path.rstrip("/").rpartition("/")[0] or filesystem.root_marker)
    details = filesystem.info(path)
    if details.get("type") == "directory":
        raise StorageError(
            "it is a folder. Name the files in it, as in folder/*.tar, or *.parquet or *.arrow."
        )
    stamp = next((str(details[name]) for name in _STAMPS if details.get(name)), "")
    size = details.get("size")
    return Head(None if size is None else int(size), stamp, True)
