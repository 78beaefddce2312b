"""One request, with no retry: to S3, an HTTP server, the hub, or any other of fsspec's filesystems.

For the first three, fsspec supplies the configured client and we send the request. Its own reading
calls hide the status and the version, retry without a bound, or start again from byte 0.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ...errors import StorageError
from .._access import Access
from .._fsspec_instances import fields_of, forget_after, layers_of
from ._clients import HTTP, HUB, S3, own_filesystem, protocol_of
from ._http import Http
from ._hub import Hub
from ._loop import in_thread
from ._pool import FilesystemLease
from ._reply import Body, Head, Response, parse_head, range_header, replaced

T = TypeVar("T")

_STAMPS = (
    *("ETag", "etag", "generation", "blob_id", "CRC"),
    *("LastModified", "mtime", "last_modified", "modify", "modificationTime", "created"),
)
_FIRST_STEP_BYTES = 1 << 18


class Transport(Protocol):
    async def head(self) -> Head: ...

    async def get(self, start: int, stop: int | None) -> tuple[Head, Body]: ...


def transport_for(url: str, access: Access, step_bytes: int, stamp: str | None) -> Transport:
    """`stamp` is of the version that is wanted, if that is settled."""
    if protocol_of(url) in S3:
        return _S3(url, access, step_bytes)
    if protocol_of(url) == HUB:
        return Hub(url, access, step_bytes, stamp)
    if protocol_of(url) in HTTP:
        return Http(own_filesystem(url, access), url, step_bytes)
    return _FsspecTransport(url, access, step_bytes)


class _S3:
    def __init__(self, url: str, access: Access, step_bytes: int) -> None:
        self._url, self._access = url, access
        self._filesystem = own_filesystem(url, access)
        self._is_first_call = True
        self._step_bytes = step_bytes
        bucket, key, version = self._filesystem.split_path("s3://" + url.partition("://")[2])
        if not key:
            raise StorageError("it is a bucket. Name the files in it, as in s3://bucket/*.tar.")
        self._names = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    async def _call(self, method: str, **arguments: str) -> tuple[Head, Any]:
        if not self._is_first_call:  # The credentials may have changed since.
            self._filesystem = own_filesystem(self._url, self._access)
        self._is_first_call = False
        await self._filesystem.set_session()
        client = await self._filesystem.get_s3(self._names["Bucket"])
        allowed = client.meta.service_model.operation_model("GetObject").input_shape.members
        extra = self._filesystem.s3_additional_kwargs | self._filesystem.req_kw
        extra = {name: value for name, value in extra.items() if name in allowed}
        reply = await getattr(client, method)(**extra | self._names | arguments)
        details = reply["ResponseMetadata"]
        return parse_head(details["HTTPStatusCode"], details["HTTPHeaders"]), reply.get("Body")

    async def head(self) -> Head:
        return (await self._call("head_object"))[0]._replace(has_ranges=True)

    async def get(self, start: int, stop: int | None) -> tuple[Head, Body]:
        head, body = await self._call("get_object", Range=range_header(start, stop))
        response = getattr(body, "raw_stream", body)  # aiobotocore 3 wraps it
        return head, Response(response, self._step_bytes)


class _FsspecTransport:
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
        transport: _FsspecTransport,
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
        raise StorageError("it is a folder. Name the files in it, as in folder/*.tar.")
    stamp = next((str(details[name]) for name in _STAMPS if details.get(name)), "")
    size = details.get("size")
    return Head(None if size is None else int(size), stamp, True)
