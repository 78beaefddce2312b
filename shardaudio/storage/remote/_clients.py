"""fsspec's filesystems, made once in each process. fsspec is imported on first use."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import os
import re
import sys
import urllib.request
from typing import Any
from urllib.parse import quote

from ..._wording import spell
from ...errors import StorageError
from .._access import TIMEOUT_SECONDS, Access
from .._fsspec_instances import forget_all
from ._loop import Job, event_loop

HTTP, S3, HUB = ("http", "https"), ("s3", "s3a"), "hf"
_AWS_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
_CONNECT_SECONDS = 5

_own: dict[tuple[object, str], Any] = {}
_aws_state: list[object] = []
"""What the AWS settings were when the S3 clients were made."""

_UNQUOTED = re.compile(r'[^!-~]|["<>]|%(?![0-9A-Fa-f]{2})')
"""What cannot be sent as it is."""


def protocol_of(url: str) -> str:
    """All that precedes `://`, so that a chain such as `simplecache::s3` is no protocol."""
    protocol = url.partition("://")[0].lower()
    return protocol if protocol in HTTP or "::" not in url else ""


def is_http(url: str) -> bool:
    """Also at the end of a chain."""
    return url.rpartition("::http")[2].startswith(("://", "s://", "http://", "https://"))


def last_protocol(url: str) -> str:
    """That of the server, at the end of any chain."""
    return "http" if is_http(url) else url.rpartition("::")[2].partition("://")[0].lower()


def settings_token(access: Access) -> str:
    from fsspec.utils import tokenize

    return str(tokenize(access.storage_options or {}, access.timeout))


def renew_s3_clients() -> None:
    """botocore reads keys once for each client. Transfers under way keep the client they have."""
    for key in list(_own):
        if key[0] is event_loop() and key[1].startswith(S3):
            _own.pop(key, None)
    forget_all(lambda filesystem: "s3" in filesystem.protocol)


def _follow_aws_settings() -> None:
    state: list[object] = [{key: os.environ[key] for key in os.environ if key.startswith("AWS_")}]
    for variable, default in _AWS_FILES.items():
        with contextlib.suppress(OSError):
            status = os.stat(os.path.expanduser(os.environ.get(variable, default)))
            state.append((status.st_ino, status.st_size, status.st_mtime_ns))
    if state != _aws_state:
        if _aws_state:
            renew_s3_clients()
        _aws_state[:] = state


def options_for(protocol: str, access: Access) -> dict[str, Any]:
    """Options may also be given by protocol, as for a chain."""
    import fsspec

    given, protocols = access.storage_options or {}, fsspec.available_protocols()
    options = {name: value for name, value in given.items() if name not in protocols}
    return options | dict(given.get(protocol, {}))


def own_filesystem(url: str, access: Access) -> Any:
    """For S3 or HTTP: one that runs on our loop, and leaves retrying to us."""
    protocol = protocol_of(url)
    if protocol in S3 and "@" in url.split("/")[2]:
        raise StorageError(
            "keys cannot stand in an s3:// URL. "
            + spell(
                "Pass storage_options={'key': ..., 'secret': ...}.",
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
            )
        )
    is_versioned = protocol in S3 and "?versionId=" in url
    key = (event_loop(), f"{protocol} {is_versioned} {settings_token(access)}")
    if protocol in S3:
        _follow_aws_settings()
    return _own.get(key) or _own.setdefault(key, _make_own(protocol, access, is_versioned))


def _make_own(protocol: str, access: Access, is_versioned: bool) -> Any:
    import fsspec

    kind = fsspec.get_filesystem_class(protocol)
    options = fsspec.config.apply_config(kind, options_for(protocol, access))
    options = _with_our_settings(protocol, options, access.timeout)
    options |= {"loop": event_loop(), "skip_instance_cache": True, "asynchronous": False}
    if protocol in HTTP:
        return kind(**options)
    # A stream that waits for its reader keeps its connection, so a small pool would deadlock.
    options["config_kwargs"] |= {"retries": {"total_max_attempts": 1}, "max_pool_connections": 4096}
    filesystem = kind(**options | ({"version_aware": True} if is_versioned else {}))
    filesystem.retries = 1
    # `glob` would take a folder that it failed to list for an empty one, and passes on no
    # `on_error`. Guarded by test_a_listing_that_fails_in_part_hides_no_shard.
    filesystem._walk = functools.partial(filesystem._walk, on_error=raise_unless_missing)
    return filesystem


def drop_idle_connections() -> None:
    """The clients stay, and so do the transfers under way."""
    if _own and not sys.is_finalizing():
        job = Job(_drop_idle())
        if job.may_be_awaited:
            job.result()


async def _drop_idle() -> None:
    for (loop, _), filesystem in list(_own.items()):
        if loop is not event_loop():
            continue
        # Neither library has a public way but a new client. Failing this, a connection expires in
        # 15 s. Guarded by test_a_finished_pass_leaves_no_connection.
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            for session in await _sessions_of(filesystem):
                for pooled in session.connector._conns.values():
                    for connection, _ in pooled:
                        connection.close()
    await asyncio.sleep(0)  # Sockets close in the loop's next round.


async def _sessions_of(filesystem: Any) -> list[Any]:
    if hasattr(filesystem, "_s3"):
        return list(filesystem._s3._endpoint.http_session._sessions.values())
    return [await filesystem.set_session()]


def raise_unless_missing(error: Exception) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _with_our_settings(
    protocol: str, options: dict[str, Any], timeout: float | None
) -> dict[str, Any]:
    """`timeout=` comes first, then the client's own option, then our default."""
    silence = timeout or TIMEOUT_SECONDS
    connect = min(silence, _CONNECT_SECONDS)
    ours: dict[str, Any]
    if protocol in S3:
        name, ours = "config_kwargs", {"read_timeout": silence, "connect_timeout": connect}
    elif protocol in HTTP:
        import aiohttp

        # aiohttp's default, a limit on the whole transfer, ends healthy streams of large shards.
        limits = aiohttp.ClientTimeout(sock_connect=connect, sock_read=silence)
        name, ours = "client_kwargs", {"timeout": limits}
        options = {"get_client": _http_session, "encoded": True} | options
    else:
        return options
    theirs = dict(options.get(name) or {})
    return options | {name: theirs | ours if timeout else ours | theirs}


def fsspec_filesystem(url: str, access: Access, **extra: Any) -> tuple[Any, str]:
    """Any URL's filesystem as fsspec makes it, with its own retries, and the path in it."""
    import fsspec

    options = dict(access.storage_options or {}) | extra
    protocol = protocol_of(url)
    if protocol in HTTP:
        options = _with_our_settings(protocol, options, access.timeout)
        return fsspec.filesystem("http", **options), url
    inner = url.rpartition("::")[2].partition("://")[0]
    if inner in S3:
        _follow_aws_settings()
    if "::" in url and inner in HTTP + S3:
        options[inner] = _with_our_settings(inner, dict(options.get(inner, {})), access.timeout)
    filesystem, path = fsspec.core.url_to_fs(url, **options)
    return filesystem, path


async def _http_session(**options: Any) -> Any:
    """aiohttp's session, set up to send URLs and choose proxies as curl does for webdataset.

    aiohttp would quote a URL anew, also that of a redirect, which breaks its signature. Its
    `trust_env` would take credentials from ~/.netrc too, and then refuse an Authorization header.
    """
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
