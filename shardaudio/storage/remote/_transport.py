"""One request, with no retry: to S3, an HTTP server, the hub, or any other of fsspec's filesystems.

For the first three, fsspec supplies the configured client and we send the request. Its own reading
calls hide the status and the version, retry without a bound, or start again from byte 0.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Mapping
from typing import Any, Protocol

from ...errors import StorageError
from .._access import Access
from ._clients import HTTP, HUB, S3, options_for, own_filesystem, protocol_of, settings_token
from ._failures import HttpStatusError
from ._fsspec import FsspecTransport
from ._loop import event_loop, in_thread
from ._reply import Body, Head, Response, parse_head, range_header

_READ, _WRITTEN = (200, 203, 206), range(200, 300)

_MOST_LINKS = 10_000

_hubs: dict[tuple[object, str], tuple[Any, threading.Lock]] = {}
_links: dict[tuple[str, str | None], str] = {}
"""For a URL and a version, the signed link to which the hub redirected. It is good for a while."""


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
    return FsspecTransport(url, access, step_bytes)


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


class Http:
    def __init__(
        self,
        filesystem: Any,
        url: str,
        step_bytes: int = 0,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._filesystem = filesystem
        self._url = url
        self._step_bytes = step_bytes
        self._headers = headers or {}
        self.redirected_to: str | None = None
        """Where the last request ended, if at another server. Credentials do not follow there."""

    async def _request(self, method: str, headers: dict[str, str], **extra: Any) -> Any:
        options = self._filesystem.kwargs | extra | {"auto_decompress": False}
        given = options.pop("headers", None) or {}
        headers = {**given, **self._headers, "Accept-Encoding": "identity", **headers}
        session = await self._filesystem.set_session()
        url = self._filesystem.encode_url(self._url)
        response = await session.request(method, url, headers=headers, **options)
        # After a 303, as to a login page, aiohttp goes on with a GET.
        answer = response if response.method == method else response.history[-1]
        if answer.status not in (_READ if method in ("GET", "HEAD") else _WRITTEN):
            response.close()
            raise HttpStatusError(answer.status, answer.headers)
        has_left = response.history and response.url.origin() != response.history[0].url.origin()
        self.redirected_to = str(response.url) if has_left else None
        return response

    async def head(self) -> Head:
        async with await self._request("HEAD", {}) as response:
            return parse_head(response.status, response.headers)

    async def get(self, start: int, stop: int | None) -> tuple[Head, Body]:
        try:
            response = await self._request("GET", {"Range": range_header(start, stop)})
            head = parse_head(response.status, response.headers)
        except HttpStatusError as refusal:
            # Most servers without ranges ignore the header. A few refuse it.
            if refusal.status not in (400, 501) and (refusal.status, start) != (416, 0):
                raise
            response = await self._request("GET", {})
            head = parse_head(response.status, response.headers)._replace(has_ranges=False)
        return head, Response(response, self._step_bytes)

    async def put(self, data: Any) -> None:
        """Bytes or a file. As from curl, it has no Content-Type, which a signature may cover."""
        (await self._request("PUT", {}, data=data, skip_auto_headers=["Content-Type"])).release()

    async def delete(self) -> None:
        (await self._request("DELETE", {})).release()


class Hub:
    """Requests for hf://, which go to a file's download URL on the Hugging Face hub.

    The hub limits calls of its API, and `HfFileSystem` lists a folder to learn a file's version.
    Here it only checks, once in each process, that the repository exists.
    """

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
