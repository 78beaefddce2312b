"""aiohttp's session, set up to send URLs and choose proxies as curl does for webdataset.

aiohttp would quote a URL anew, also that of a redirect, which breaks its signature. Its `trust_env`
would take credentials from ~/.netrc too, and then refuse an Authorization header.
"""

from __future__ import annotations

import contextlib
import ipaddress
import re
import urllib.request
from typing import Any
from urllib.parse import quote

_UNQUOTED = re.compile(r'[^!-~]|["<>]|%(?![0-9A-Fa-f]{2})')
"""What cannot be sent as it is."""


async def http_session(**options: Any) -> Any:
    import aiohttp
    import yarl

    uses_variables = "trust_env" not in options

    def make_request(method: str, url: yarl.URL, **details: Any) -> aiohttp.ClientRequest:
        """aiohttp calls it for each redirect too."""
        path = _UNQUOTED.sub(lambda char: quote(char[0], errors="surrogateescape"), url.raw_path_qs)
        url = yarl.URL(f"{yarl.URL(str(url.origin()))}{path}", encoded=True)
        if uses_variables and details.get("proxy") is None:
            proxy = _proxy_for(url.scheme, url.host or "", url.port)
            details["proxy"] = yarl.URL(proxy) if proxy else None
        return aiohttp.ClientRequest(method, url, **details)

    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)
    ours: dict[str, Any] = {"requote_redirect_url": False, "request_class": make_request}
    return aiohttp.ClientSession(**ours | options)


def _proxy_for(scheme: str, host: str, port: int | None) -> str | None:
    variables = urllib.request.getproxies_environment()
    proxy = variables.get(scheme) or variables.get("all")
    if not proxy or proxy.startswith("socks"):  # aiohttp cannot use those.
        return None
    if urllib.request.proxy_bypass_environment(f"{host}:{port}", variables):  # type: ignore[attr-defined]
        return None
    for network in variables.get("no", "").split(","):  # urllib does not know 10.0.0.0/8.
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"
