"""Opens remote files, as streams or for reads at any offset.

Like remote/ and cache/, it is imported only once a URL is remote.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

from .._importing import importing
from ._access import Access, ReadPlan, RetryCount, Share
from ._local import HAS_LOCKS, local_path, open_path
from ._ranges import Version
from ._redact import redact, warn_once
from ._stream import BUFFER_BYTES
from .remote._loop import Job
from .remote._object import RemoteObject
from .remote._stream import ObjectStream, stream_within
from .remote._transport import Transport


def start_remote(
    url: str, access: Access, plan: ReadPlan, share: Share, retry_count: RetryCount | None = None
) -> ObjectStream:
    """Begin the transfer in the background, and return at once."""
    step_bytes = max(share.memory // 8, BUFFER_BYTES)
    remote = RemoteObject(url, access, retry_count=retry_count, step_bytes=step_bytes)
    if access.cache_dir is not None:
        if HAS_LOCKS:
            with importing:
                from .cache._stream import CachedStream

            return CachedStream(remote, plan, share)
        warn_once(("locks", ""), "The cache needs Unix's file locks, so shards are not cached.")
    return stream_within(share, remote, plan)


def open_remote(
    url: str,
    options: Mapping[str, Any] | None,
    timeout: float | None = None,
    plan: ReadPlan = ReadPlan.WHOLE,
) -> io.BufferedReader:
    """Without the cache, which is for shards that are read again and again."""
    if (path := local_path(url)) is not None:
        return open_path(path)
    access = Access(options, timeout, cache_size=0)
    share = access.share(2, weight=None)
    return start_remote(url, access, plan, share).buffered(share)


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
