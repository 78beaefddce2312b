"""Uploads, moves and removes remote files. An upload appears whole or not at all."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from .._access import Access
from ._clients import HTTP, own_filesystem, protocol_of
from ._filesystem import open_filesystem, with_filesystem
from ._loop import Job
from ._retry import retrying
from ._transport import Http

# An upload to these becomes visible only once it is complete.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss", "hf", "http", "https"}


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


def upload(source: str, url: str, options: Mapping[str, Any] | None) -> None:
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


def remove_remote(url: str, options: Mapping[str, Any] | None) -> None:
    with open_filesystem(url, options, doing="removing") as (filesystem, path):
        filesystem.invalidate_cache(path)
        if not filesystem.exists(path):
            return
        if protocol_of(url) in HTTP:
            _over_http(url, options, Http.delete, "removing")
        else:
            filesystem.rm_file(path)


def move_remote(source: str, target: str, options: Mapping[str, Any] | None) -> None:
    with open_filesystem(source, options, doing="moving") as (_, old):
        pass
    with open_filesystem(target, options, doing="writing") as (filesystem, new):
        filesystem.invalidate_cache()
        _make_folder_of(filesystem, new)
        _rename_remote(filesystem, old, new)
