"""What a client's exception means: whether to try again, and what to tell the user.

Exceptions are told apart by their classes' names, because their libraries are optional.
"""

from __future__ import annotations

import contextlib
import email.utils
import enum
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..._wording import spell
from ...errors import ShardNotFoundError, StorageError
from .._redact import redact, redact_text
from ._clients import HTTP, HUB, S3, last_protocol


class FailureKind(enum.Enum):
    PERMANENT = enum.auto()
    TRANSIENT = enum.auto()
    UNCERTAIN = enum.auto()
    """An outage if the server has answered before, and else most likely a wrong address."""
    STALE_KEYS = enum.auto()
    """Permanent, unless a new S3 client finds newer keys."""


class Failure(NamedTuple):
    error: StorageError
    kind: FailureKind
    cause: str
    wait_seconds: float = 0
    """As the server asked."""


class Refusal(NamedTuple):
    status: int
    code: str
    """The server's name for the cause, such as "ExpiredToken", or empty."""
    headers: Mapping[str, str]


class HttpStatusError(Exception):
    """A reply with an HTTP status that is no success."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers


_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException"}
_STALE_CODES = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "TokenRefreshRequired",
}
_ADVICE_BY_CODE = {
    "InvalidObjectState": "It is archived, as in Glacier. Restore it first.",
    "RequestTimeTooSkewed": "This machine's clock is wrong. Set it.",
}
_PROXY = "the proxy that http_proxy or https_proxy names, or no_proxy"
_PACKAGES = {
    **dict.fromkeys(S3, ("s3fs", "s3")),
    **dict.fromkeys(HTTP, ("aiohttp", "http")),
    HUB: ("aiohttp huggingface_hub", "hf"),
}
_HUB_RESET = re.compile(r"\br=0\s*;\s*t=(\d+)")
_NO_CONNECTION = {
    "ClientConnectorError",
    "ConnectError",
    "ConnectionTimeoutError",
    "ConnectTimeout",
    "ConnectTimeoutError",
    "ConnectionRefusedError",
    "ProxyConnectionError",
    "ClientResponseError",  # without a status of its own: the reply is not HTTP
    "SSLError",
    "gaierror",
}
_BROKEN_CONNECTION = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "HttpProcessingError",
    "IncompleteRead",
    "ResponseParserError",
    "TimeoutError",
    "TransportError",  # httpx's
}
# paramiko's errors and ftplib's for a session that was cut are no OSError.
_UNCERTAIN = {
    "CredentialRetrievalError",
    "EOFError",
    "OSError",
    "SFTPError",
    "SSHException",
    "error_temp",
}
_PERMANENT = {
    "AuthenticationException",
    "BadHostKeyException",
    "InvalidURL",
    "IsADirectoryError",
    "NotADirectoryError",
    "PermissionError",
    "TooManyRedirects",
    "UnsupportedOperation",
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that fsspec and botocore wrapped in it."""
    for _ in range(8):
        if not isinstance(error, BaseException):
            return
        yield error
        error = error.__cause__ or getattr(error, "kwargs", {}).get("error")


def refusal_in(error: BaseException) -> Refusal | None:
    """The server's reply, if that is what the error is about."""
    for each in _chain(error):
        response = getattr(each, "response", None)
        if isinstance(response, dict) and "HTTPStatusCode" in response.get("ResponseMetadata", ()):
            details = response["ResponseMetadata"]
            code = response.get("Error", {}).get("Code") or ""
            name = code if code.isalpha() else ""
            return Refusal(details["HTTPStatusCode"], name, details.get("HTTPHeaders", {}))
        if type(each.__cause__).__module__ == "aiohttp.http_exceptions":
            return None  # aiohttp gives a reply that it cannot parse the status 400.
        if type(each) is OSError and str(each).startswith("Forbidden: "):
            return Refusal(403, "", {})  # gcsfs keeps no more than that of the reply.
        for reply in (each, response):
            statuses = (getattr(reply, name, None) for name in ("status", "status_code", "code"))
            status = next((status for status in statuses if isinstance(status, int)), 0)
            if 300 <= status < 600:
                headers = getattr(reply, "headers", None) or {}
                code = headers.get("x-error-code", "")  # the hub's
                return Refusal(status, code if code.isalpha() else "", headers)
    return None


def diagnose(
    error: Exception, url: str, options: Mapping[str, Any] | None, doing: str = "reading"
) -> Failure:
    """The result holds no credentials, and no reference to `error`, which may."""
    if isinstance(error, StorageError):
        failure = Failure(error, FailureKind.PERMANENT, str(error))
    elif refusal := refusal_in(error):
        is_tunnel = any(type(each).__name__ == "ClientHttpProxyError" for each in _chain(error))
        failure = _refused(refusal, url, doing, is_proxy=is_tunnel or refusal.status == 407)
    else:
        failure = _failed(error, url, options, doing)
    failure.error.url = failure.error.url or redact(url)
    return failure


def _refused(refusal: Refusal, url: str, doing: str, is_proxy: bool) -> Failure:
    status, code, headers = refusal
    cause, protocol = f"{status} {code}".strip(), last_protocol(url)
    kind = FailureKind.PERMANENT
    is_transient = (
        status in (408, 429) or (status >= 500 and status != 501) or code in _TRANSIENT_CODES
    )
    if is_proxy and not is_transient:
        error = StorageError(f"{doing} failed: the proxy answered {cause}. Check {_PROXY}.")
    # The hub hides whether a repository exists from those who are not logged in.
    elif status == 404 or (protocol == HUB and status == 401 and code != "GatedRepo"):
        fix = "Check the bucket, the key and the endpoint." if protocol in S3 else "Check the URL."
        if protocol == HUB:
            fix += " A private repository needs HF_TOKEN, or `hf auth login`."
        error = ShardNotFoundError(f"it was not found ({cause}). {fix}")
    elif protocol in S3 and code in _STALE_CODES:
        kind = FailureKind.STALE_KEYS
        error = StorageError(
            f"access was denied ({cause}). The credentials are wrong or have expired, and no newer "
            "ones were found. Check them and the endpoint. Keys that change during a run must come "
            "from the AWS credentials file, a role or a credential_process, and not from "
            f"{_options_name()} or variables."
        )
    elif status in (401, 403):
        fix = _ADVICE_BY_CODE.get(code) or _advice_on_denial(protocol, code)
        error = StorageError(f"access was denied ({cause}). {fix}")
    else:
        error = StorageError(
            f"{doing} failed: the server answered {cause}. Check the URL, the endpoint and the "
            "server."
        )
        if is_transient:
            kind = FailureKind.TRANSIENT
        elif protocol in S3 and status == 400 and not code:  # A reply to HEAD names no cause.
            kind = FailureKind.STALE_KEYS
    error.status = status
    reset = _HUB_RESET.search(headers.get("ratelimit", "")) if status == 429 else None
    wait = _seconds(headers.get("retry-after") or (reset[1] if reset else ""))
    return Failure(error, kind, f"status {cause}", wait)


def _options_name() -> str:
    return spell("storage_options", "--storage-options")


def _advice_on_denial(protocol: str, code: str) -> str:
    options = _options_name()
    if code == "SignatureDoesNotMatch":
        return f"Check the credentials in {options} or the AWS settings."
    if protocol in HTTP:
        return f"Check the credentials in the URL or in {options}. A signed URL may have expired."
    if protocol in S3:
        return (
            f"Check the credentials in {options} or the AWS settings, and the endpoint. Check "
            "the key too: S3 answers so for a missing one, unless you may list the bucket."
        )
    if protocol == HUB:
        return (
            "Set HF_TOKEN, or run `hf auth login`, with a token that has the right. For a gated "
            "repository, accept its terms on its page."
        )
    return f"Check the credentials in {options}, and the path."


def _seconds(retry_after: str) -> float:
    with contextlib.suppress(ValueError, TypeError):
        if retry_after.replace(".", "", 1).isdigit():
            return float(retry_after)
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


def _failed(error: Exception, url: str, options: Mapping[str, Any] | None, doing: str) -> Failure:
    chain = list(_chain(error))
    # Over HTTP, fsspec calls every failure FileNotFoundError, and keeps the real one as its cause.
    shown = chain[1] if isinstance(error, FileNotFoundError) and chain[1:] else error
    names = {base.__name__ for each in chain for base in type(each).__mro__}
    cause = redact_text(f"{type(shown).__name__}: {shown}".removesuffix(": "), options, url)
    kind, fix = FailureKind.PERMANENT, f"Check the URL, the server and {_options_name()}."
    protocol = url.rpartition("::")[2].partition("://")[0]
    if isinstance(error, ImportError) and protocol in _PACKAGES:
        package, extra = _PACKAGES[protocol]
        fix = f"{protocol}:// needs {package}: pip install {package}, or 'shardaudio[{extra}]'."
    elif "NoCredentialsError" in names:
        anonymous = spell(
            "storage_options={'anon': True}", """--storage-options '{"anon": true}'"""
        )
        fix = (
            f"Give key and secret in {_options_name()}, or set AWS_ACCESS_KEY_ID and "
            f"AWS_SECRET_ACCESS_KEY. For a public bucket, pass {anonymous}."
        )
    elif names & _PERMANENT:
        pass
    elif names & _NO_CONNECTION:
        kind = FailureKind.UNCERTAIN
        address = (
            "endpoint_url or AWS_ENDPOINT_URL" if protocol in S3 else "the URL's host and port"
        )
        if names & {"ClientProxyConnectionError", "ProxyConnectionError"}:
            address = _PROXY
        fix = f"The server cannot be reached. Check {address}, and that it is running."
    elif names & _BROKEN_CONNECTION:
        kind, fix = FailureKind.TRANSIENT, "Check the server and the network."
        if "TimeoutError" in names:
            cause = f"timed out; {cause}"
    elif isinstance(error, FileNotFoundError):
        return Failure(ShardNotFoundError("it was not found. Check the URL."), kind, cause)
    elif names & _UNCERTAIN:
        kind = FailureKind.UNCERTAIN
    return Failure(StorageError(f"{doing} failed ({cause}). {fix}"), kind, cause)
