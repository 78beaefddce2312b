"""One request to an HTTP server, with no retry."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._failures import HttpStatusError
from ._reply import Body, Head, Response, parse_head, range_header

_READ, _WRITTEN = (200, 203, 206), range(200, 300)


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
