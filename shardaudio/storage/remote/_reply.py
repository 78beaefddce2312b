"""What a server's reply says about an object, and its body."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from ...errors import StorageError

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-\d+/(\d+|\*)")
_LEAST_RECEIVE_BYTES, _MOST_RECEIVE_BYTES = 1 << 18, 1 << 20


class Head(NamedTuple):
    size: int | None
    """Of the whole object."""
    stamp: str
    """An ETag, else a modification time, else empty."""
    has_ranges: bool
    start: int = 0
    """Where in the object the body starts."""
    marks_end: bool = True
    """Whether a body that ends without an error has reached the object's end or the range's."""
    modified: str = ""
    """HTTP's Last-Modified."""
    is_weak: bool = False
    """The ETag is weak: other bytes may come under the same one (RFC 9110, 8.8.1)."""

    def stamp_like(self, other: str) -> str:
        """The stamp that compares with `other`. Not all replies of one server carry both kinds."""
        stamps = filter(None, [self.stamp, self.modified])
        return next((stamp for stamp in stamps if is_date(stamp) == is_date(other)), "")


class Body(Protocol):
    async def read(self) -> bytes:
        """The next bytes, or none at the end."""

    def close(self) -> None: ...


def is_date(stamp: str) -> bool:
    return stamp.endswith(" GMT")


def replaced() -> StorageError:
    return StorageError(
        "the object was replaced while it was being read, and two versions are never mixed. Read "
        "it again, and give changed shards new names."
    )


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def parse_head(status: int, headers: Mapping[str, str]) -> Head:
    etag, modified = headers.get("etag", ""), headers.get("last-modified", "")
    # A proxy may weaken the ETag of some replies and not of others.
    stamp, is_weak = etag.removeprefix("W/") or modified, etag.startswith("W/")
    if status == 206 or _CONTENT_RANGE.match(headers.get("content-range", "")):
        match = _CONTENT_RANGE.match(headers.get("content-range", ""))
        if not match:
            raise StorageError("the server sent a part without a Content-Range. Check the server.")
        size = None if match[2] == "*" else int(match[2])
        return Head(size, stamp, True, int(match[1]), False, modified, is_weak)
    length = headers.get("content-length", "")
    size = int(length) if length.isdigit() else None
    is_framed = size is not None or "chunked" in headers.get("transfer-encoding", "")
    has_ranges = "bytes" in headers.get("accept-ranges", "")
    return Head(size, stamp, has_ranges, 0, is_framed, modified, is_weak)


class Response:
    """The body of an aiohttp response."""

    def __init__(self, response: Any, step_bytes: int) -> None:
        self._response = response
        # asyncio takes 256 KiB from a socket in one round of its loop, and the rounds are the cost.
        with contextlib.suppress(AttributeError):
            count = min(max(step_bytes // 4, _LEAST_RECEIVE_BYTES), _MOST_RECEIVE_BYTES)
            response.connection.transport.max_size = count

    async def read(self) -> bytes:
        content = self._response.content
        data: bytes = b""
        try:
            data = await content.readany()
        except Exception:
            # Once a connection has failed, aiohttp withholds what had arrived. A link that
            # always fails early would then never make progress. `read_nowait` raises too.
            # Guarded by test_bytes_that_arrived_before_a_failure_are_kept.
            with contextlib.suppress(Exception):
                data = content._read_nowait(-1)
            if not data:
                raise
        return data

    def close(self) -> None:
        self._response.close()
