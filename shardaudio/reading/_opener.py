"""Opens a shard, with regard for the hooks and switches of webdataset's `gopen`."""

from __future__ import annotations

import contextlib
import io
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from webdataset.gopen import gopen_schemes, rewrite_url

from .._importing import importing
from ..index._lookup import IndexLookup
from ..storage._access import Access, ReadPlan, RetryCount, Share
from ..storage._address import Address
from ..storage._local import open_local
from ..storage._open import is_remote, local_path, open_url
from ..storage._redact import warn_uncached
from ..storage._stream import adapt, can_seek, read_failure

if TYPE_CHECKING:
    from ..storage.remote._stream import ObjectStream

# Schemes of webdataset's that fsspec does not have.
_ONLY_GOPEN = ("ais", "ftps", "htgs", "scp")


def hook_for(url: str) -> Callable[..., Any] | None:
    scheme = url.partition(":")[0]
    hook: Callable[..., Any] | None = gopen_schemes.get(scheme)
    is_stock = getattr(hook, "__module__", None) == "webdataset.gopen"
    return None if is_stock and scheme not in _ONLY_GOPEN else hook


def _remote_url(url: str) -> str | None:
    """What to fetch, if it is we who fetch it."""
    url = rewrite_url(url)
    return url if is_remote(url) and hook_for(url) is None else None


def open_shard(
    url: str,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    share: Share | None = None,
) -> io.BufferedReader:
    if (path := local_path(url)) is not None and rewrite_url(url) == url:
        return open_local(path, share)
    url = rewrite_url(url)
    if (hook := hook_for(url)) is None:
        return open_url(url, options, timeout)
    try:
        stream = hook(url, "rb", io.DEFAULT_BUFFER_SIZE)
    except Exception as error:
        raise read_failure(error) from None
    return adapt(stream, seekable=can_seek(stream) and stream.tell() == 0, owner=hook)


class ShardOpener:
    """Opens one lane's shards during one pass, up to `at_once` of them at a time.

    Those and one more, which is expected, share the memory for reading ahead equally. `weight`
    is their dataset's part of it.
    """

    def __init__(self, access: Access, at_once: int = 1, weight: float = 1.0) -> None:
        self._access = access
        self._slots = at_once + 1
        self._share = access.share(self._slots, weight)
        self.retried = RetryCount()
        self._streams: weakref.WeakSet[ObjectStream] = weakref.WeakSet()
        self._lookups: weakref.WeakSet[IndexLookup] = weakref.WeakSet()
        self._drop_idle_connections: Callable[[], None] | None = None
        """Set by the first transfer. `close` may run as Python exits, too late for an import."""
        self._expected: list[tuple[str, ObjectStream]] = []

    def looks_ahead(self, url: str, waiting: int) -> bool:
        """Whether it pays to be told the shard after `url`, when so many wait for their turn."""
        return not waiting and self._share.memory > 0 and _remote_url(url) is not None

    def expect(self, url: str) -> None:
        """This shard will be opened soon. It never raises: a failure shows when it is opened."""
        has_slot = sum(not stream.closed for stream in self._streams) < self._slots
        with contextlib.suppress(Exception):
            if has_slot and (remote := _remote_url(url)):
                self._expected.append((url, self._start(remote, ReadPlan.WHOLE)))

    def open(self, url: str, *, will_seek: bool = False) -> io.BufferedReader:
        """With `will_seek`, nothing is streamed from byte 0 until reading shows that it pays."""
        urls = [expected for expected, _ in self._expected]
        if url in urls:
            return self._expected.pop(urls.index(url))[1].buffered(self._share)
        if remote := _remote_url(url):
            plan = ReadPlan.SEEK if will_seek else ReadPlan.WHOLE
            return self._start(remote, plan).buffered(self._share)
        if self._access.cache_dir is not None and local_path(rewrite_url(url)) is None:
            warn_uncached(url, str(self._access.cache_dir))
        return open_shard(url, self._access.storage_options, self._access.timeout, self._share)

    def look_for_index(self, url: str) -> IndexLookup | None:
        """None for a command, or a URL that a hook opens."""
        place = rewrite_url(url)
        if local_path(place) is None and _remote_url(url) is None:
            return None
        lookup = IndexLookup(Address.of(place, self._access.storage_options, self._access.timeout))
        self._lookups.add(lookup)
        return lookup

    def close(self) -> None:
        """End every transfer, also of what was expected and never opened."""
        for stream in list(self._streams):
            stream.close()
        for lookup in list(self._lookups):
            lookup.close()
        self._expected.clear()
        self._share.release()
        if self._drop_idle_connections is not None and not self._share.is_in_mix:
            self._drop_idle_connections()

    def _start(self, url: str, plan: ReadPlan) -> ObjectStream:
        with importing:
            from ..storage._remote import start_remote
            from ..storage.remote._clients import drop_idle_connections

        stream = start_remote(url, self._access, plan, self._share, self.retried)
        self._streams.add(stream)
        self._drop_idle_connections = drop_idle_connections
        return stream
