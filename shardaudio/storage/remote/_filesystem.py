"""Work that an fsspec filesystem does itself, such as listing, with our errors and retries."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from .._access import Access
from .._fsspec_instances import forget_after
from ._clients import (
    S3,
    fsspec_filesystem,
    is_http,
    own_filesystem,
    protocol_of,
    raise_unless_missing,
)
from ._failures import diagnose
from ._retry import retrying

T = TypeVar("T")


@contextlib.contextmanager
def _using(url: str, access: Access) -> Iterator[tuple[Any, str]]:
    filesystem, path = fsspec_filesystem(url, access)
    try:
        yield filesystem, path
    except Exception as error:
        forget_after(error, filesystem)
        raise


@contextlib.contextmanager
def open_filesystem(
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
    with open_filesystem(url, options) as (filesystem, path):
        stream = filesystem.open(path, mode, **open_options)
    weakref.finalize(stream, id, filesystem)  # Some filesystems close their files when they go.
    return stream


def with_filesystem(
    url: str, options: Mapping[str, Any] | None, work: Callable[[Any, str], T], doing: str
) -> T:
    """As `open_filesystem`, for work that may be done twice. It is tried again if it fails."""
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
        from fsspec.core import strip_protocol

        return ask_afresh(own_filesystem(url, access), strip_protocol(url))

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


def find_remote(url: str, options: Mapping[str, Any] | None) -> dict[str, tuple[str, int, str]]:
    """The URL, size and version of each file below a folder, by its path from there."""

    def ask(filesystem: Any, folder: str) -> dict[str, tuple[str, int, str]]:
        found = filesystem.find(folder, detail=True, **_walk_options(filesystem))
        filesystem.invalidate_cache()  # It would keep the whole listing in memory.
        start, files = f"{folder.strip('/')}/".lstrip("/"), {}
        for path, details in found.items():
            if path.lstrip("/").startswith(start) and not path.endswith("/"):
                name = path.lstrip("/")[len(start) :]
                files[unquote(name) if is_http(url) else name] = (
                    _url_of(path, url, folder, filesystem),
                    details.get("size") or 0,
                    str(details.get("ETag") or details.get("mtime") or ""),
                )
        return files

    return _listing(url, options, ask)
