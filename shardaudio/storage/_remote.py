"""What the other layers do with a URL that fsspec serves."""

from __future__ import annotations

import contextlib
import io
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ._access import Access
from ._budget import Share
from ._local import HAS_LOCKS, local_path, open_path
from ._redact import redact
from ._stream import BUFFER_BYTES
from ._warn import warn_once
from .remote._clients import S3, own_filesystem, protocol_of, raise_unless_missing, stock_filesystem
from .remote._failures import diagnose
from .remote._instances import forget_after
from .remote._loop import Job
from .remote._object import RemoteObject, Version
from .remote._piecewise_stream import stream_within
from .remote._retry import RetryCount, retrying
from .remote._stream import ObjectStream, Plan
from .remote._transport import Transport

T = TypeVar("T")


def start_remote(
    url: str, access: Access, plan: Plan, share: Share, tally: RetryCount | None = None
) -> ObjectStream:
    """Returns at once."""
    remote = RemoteObject(url, access, tally=tally, step_bytes=max(share.memory // 8, BUFFER_BYTES))
    if access.cache_dir is not None and not HAS_LOCKS:
        warn_once(("locks", ""), "The cache needs Unix's file locks, so shards are not cached.")
    if access.cache_dir is None or not HAS_LOCKS:
        return stream_within(share, remote, plan)
    from .cache._stream import CachedStream  # It needs fcntl, which Windows lacks.

    return CachedStream(remote, plan, share)


def finish_opening(stream: ObjectStream, share: Share) -> io.BufferedReader:
    try:
        stream.wait_until_open()
    except BaseException:
        stream.close()
        raise
    return io.BufferedReader(stream, share.buffer_bytes())


def open_remote(
    url: str,
    options: Mapping[str, Any] | None,
    timeout: float | None = None,
    plan: Plan = Plan.WHOLE,
) -> io.BufferedReader:
    """Without the cache, which is for shards that are read again and again."""
    if (path := local_path(url)) is not None:
        return open_path(path)
    access = Access(options, timeout, cache_size=0)
    share = access.share(2, weight=None)
    return finish_opening(start_remote(url, access, plan, share), share)


class RemoteRanges:
    """Each read is one request, of `version` or else of the first version met.

    It holds no client, so it is as good after a fork as before.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any] | None,
        timeout: float | None = None,
        version: Version | None = None,
    ) -> None:
        self._remote = RemoteObject(url, Access(options, timeout, cache_size=0), version)

    def read_at(self, offset: int, count: int) -> bytes:
        remote = self._remote

        async def gather(transport: Transport) -> list[bytes]:
            return [chunk async for chunk in remote.chunks(transport, offset, offset + count)]

        chunks = Job(gather(remote.transport())).result()
        if offset and remote.has_ranges is False:
            warn_once(
                ("ranges", "/".join(remote.url.split("/")[:3])),
                f"The server of {redact(remote.url)} ignores ranges, so every read starts again "
                "from the first byte. Download the shard, or read it with WebDataset.",
            )
        return b"".join(chunks)

    def version(self) -> Version:
        remote = self._remote

        async def measure(transport: Transport) -> None:
            await remote.describe(transport)
            if remote.size is None:
                async for _ in remote.chunks(transport, 0, None):
                    pass

        Job(measure(remote.transport())).result()
        return Version(remote.size or 0, remote.stamp or "")


@contextlib.contextmanager
def _using(url: str, access: Access) -> Iterator[tuple[Any, str]]:
    filesystem, path = stock_filesystem(url, access)
    try:
        yield filesystem, path
    except Exception as error:
        forget_after(error, filesystem)
        raise


@contextlib.contextmanager
def reaching(
    url: str, options: Mapping[str, Any] | None, doing: str = "reading"
) -> Iterator[tuple[Any, str]]:
    """The URL's filesystem, with its own retries, and path. Failures within become our errors."""
    try:
        with _using(url, Access(options, cache_size=0)) as place:
            yield place
    except Exception as error:
        raise diagnose(error, url, options, doing).error from None


def open_remote_as(
    url: str, options: Mapping[str, Any] | None, mode: str, open_options: Mapping[str, Any]
) -> Any:
    """fsspec's own file object."""
    with reaching(url, options) as (filesystem, path):
        stream = filesystem.open(path, mode, **open_options)
    weakref.finalize(stream, id, filesystem)  # Some filesystems close their files when they go.
    return stream


def with_filesystem(
    url: str, options: Mapping[str, Any] | None, work: Callable[[Any, str], T], doing: str
) -> T:
    """As `reaching`, for work that may be done twice. It is tried again if it fails."""
    access = Access(options, cache_size=0)

    def attempt() -> T:
        with _using(url, access) as place:
            return work(*place)

    return retrying(url, access, attempt, doing)


def _listing(url: str, options: Mapping[str, Any] | None, ask: Callable[[Any, str], T]) -> T:
    access = Access(options, cache_size=0)

    def ask_afresh(filesystem: Any, path: str) -> T:
        filesystem.invalidate_cache()  # A cached listing hides new shards.
        return ask(filesystem, path)

    def ask_s3() -> T:
        filesystem = own_filesystem(url, access)
        return ask_afresh(filesystem, filesystem._strip_protocol(url))

    if protocol_of(url) in S3:
        return retrying(url, access, ask_s3)
    return with_filesystem(url, options, ask_afresh, "reading")


def _walk_options(filesystem: Any) -> dict[str, Any]:
    """fsspec's own walk would take a folder that it failed to list for an empty one."""
    from fsspec import AbstractFileSystem

    def on_error(error: Exception) -> None:
        if not isinstance(error, PermissionError | NotADirectoryError):
            raise_unless_missing(error)

    kind = type(filesystem)
    walks = (kind.find, kind.walk) == (AbstractFileSystem.find, AbstractFileSystem.walk)
    return {"on_error": on_error} if walks and not filesystem.async_impl else {}


def _url_of(path: str, url: str, stripped: str, filesystem: Any) -> str:
    """Put a path where `stripped` stands in `url`, which keeps hosts and chained filesystems."""
    if "://" in path:
        return path
    if match := re.match(rf"(.*?://.*?|.*?::/*){re.escape(stripped.strip('/'))}/*(?=::|\?|$)", url):
        joint = "" if match[1].endswith("/") else "/"
        return match[1] + joint + path.lstrip("/") + url[match.end() :]
    return str(filesystem.unstrip_protocol(path))


def list_remote(url: str, options: Mapping[str, Any] | None) -> list[tuple[str, str]] | None:
    """Each entry's path and URL, or None if `url` is a file."""

    def ask(filesystem: Any, folder: str) -> list[tuple[str, str]] | None:
        if filesystem.isfile(folder):
            return None
        paths = filesystem.ls(folder, detail=False)
        if "://" not in url:
            return [(path, path) for path in paths]
        return [(path, _url_of(path, url, folder, filesystem)) for path in paths]

    return _listing(url, options, ask)


def glob_remote(url: str, options: Mapping[str, Any] | None) -> list[str]:
    def ask(filesystem: Any, pattern: str) -> list[str]:
        if filesystem.isfile(pattern):
            return [url]
        found = filesystem.glob(pattern, detail=True, **_walk_options(filesystem))
        paths = [path for path, details in found.items() if details["type"] != "directory"]
        return [_url_of(path, url, pattern, filesystem) for path in paths]

    return _listing(url, options, ask)
