"""Requests for hf://, which go to a file's download URL on the Hugging Face hub.

The hub limits calls of its API, and `HfFileSystem` lists a folder to learn a file's version. Here
it only checks, once in each process, that the repository exists. Replies state the version.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from typing import Any

from .._access import Access
from ._clients import options_for, own_filesystem, settings_token
from ._http import Http
from ._loop import event_loop, in_thread
from ._reply import Body, Head

_MOST_LINKS = 10_000

_hubs: dict[tuple[object, str], tuple[Any, threading.Lock]] = {}
_links: dict[tuple[str, str | None], str] = {}
"""For a URL and a version, the signed link to which the hub redirected. It is good for a while."""


class Hub:
    def __init__(self, url: str, access: Access, step_bytes: int, stamp: str | None) -> None:
        import fsspec

        self._url, self._step_bytes, self._stamp = url, step_bytes, stamp
        self._timeout = access.timeout
        self._client = own_filesystem("https://", Access(None, access.timeout, cache_size=0))
        self._key = key = event_loop(), settings_token(access)
        if key not in _hubs:
            hub = fsspec.filesystem("hf", **options_for("hf", access), skip_instance_cache=True)
            hub.isdir = lambda path: False  # `url` would list the folder to find out.
            _hubs.setdefault(key, (hub, threading.Lock()))
        # It is documented, but not marked as exported.
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        self._build_headers = build_hf_headers

    def _locate(self) -> Http:
        hub, lock = _hubs[self._key]
        with lock:
            try:
                url = hub.url(self._url)
            except FileNotFoundError:
                hub.invalidate_cache()  # or a repository would stay missing after a login
                raise
        return Http(self._client, url, self._step_bytes, self._build_headers(token=hub.token))

    async def _download(self) -> Http:
        return await asyncio.wait_for(in_thread(self._locate), self._timeout)

    async def head(self) -> Head:
        download = await self._download()
        head = await download.head()
        self._keep_link(download, head)
        return head

    async def get(self, start: int, stop: int | None) -> tuple[Head, Body]:
        if link := _links.get((self._url, self._stamp)):
            with contextlib.suppress(Exception):  # It may have expired.
                return await Http(self._client, link, self._step_bytes).get(start, stop)
            _links.pop((self._url, self._stamp), None)
        download = await self._download()
        head, body = await download.get(start, stop)
        self._keep_link(download, head)
        return head, body

    def _keep_link(self, download: Http, head: Head) -> None:
        self._stamp = self._stamp or head.stamp
        if download.redirected_to and head.stamp:
            if len(_links) >= _MOST_LINKS:
                _links.clear()
            _links[self._url, head.stamp] = download.redirected_to
