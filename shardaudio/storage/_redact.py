"""URLs, messages and warnings as they may be shown, without credentials."""

from __future__ import annotations

import os
import re
import shlex
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_HIDDEN = "***"
# A password may hold a slash. What looks like a port is none.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:\[]*:(?!\d*[/:]|:)[^\s@]*)@")
_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*")
_SPACED_QUERY = re.compile(r"(://[^?\t\n]{0,2000})\?[^\s\"]*")  # A file's name may hold spaces.
# Outside HTTP, a `?` with no `=` after it is a wildcard or part of a name.
_WHOLE_QUERY = re.compile(r"(https?://[^?]*(?=\?)|://[^?]*(?=\?.*=)).*", re.IGNORECASE | re.DOTALL)
_ASSIGNMENT = re.compile(r"(?s)\w+=.*")
# In a command, any other word may be a secret.
_HARMLESS_WORD = re.compile(
    r"-\w?|\|\|?|&&|(if=)?([\w+.-]+://[^\s=@]*|[^\s=@:]*)"
    r"\.(tar|tgz|tbz2?|txz|zip|gz|bz2|xz|zst|flac|wav)",
    re.IGNORECASE,
)
_SECRET_OPTION = re.compile(
    r"key|secret|token|pass|auth|credential|cookie|header|params|connection_string|sig",
    re.IGNORECASE,
)
_SECRET_FLAG = re.compile(rf"-[uUpHb]|--.*(user|{_SECRET_OPTION.pattern}).*")

# The parameters of S3's, CloudFront's, Google's and Azure's signatures, and their like.
_SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog|oss)-.*|.*(sig|token|auth|credential|expir|accessid|accesskey|key-pair).*"
    r"|policy|s[eptvr]|s[pk]r|sk[a-z]+",
    re.IGNORECASE,
)
# Those that are secrets themselves, without the look-alikes such as `author` and `keyword`.
_SECRET_PARAMETER = re.compile(
    r"[?&;~](x-(amz|goog|oss)-[\w-]*|[\w-]*(signature|token|key|keyid|secret|credentials?)"
    r"|sig|sign|auth|authorization|pass|passwd|password|pwd|policy|hmac|jwt|expires)=",
    re.IGNORECASE,
)

_given: set[tuple[str, str]] = set()


def _is_command(url: str) -> bool:
    return url.startswith("pipe:") and not os.path.exists(url)


def redact(url: str) -> str:
    """Drop a URL's user, password and query, and all of a command but its program and files."""
    if _is_command(url):
        return "pipe:" + _redact_command(url[5:])
    return _redact_url(url)


def _redact_url(url: str) -> str:
    return _WHOLE_QUERY.sub(r"\1", _USER_INFO.sub("", url)) if "://" in url else url


def without_secrets(text: str) -> str:
    """For a user's data: URLs lose their user, their password, and a query that signs them.

    Any other query, as in `watch?v=abc`, is part of the data.
    """

    def without_signature(url: re.Match[str]) -> str:
        return url[1] if _SECRET_PARAMETER.search(url[0], len(url[1])) else url[0]

    if "://" not in text:
        return text
    return _SPACED_QUERY.sub(without_signature, _USER_INFO.sub("", text))


def without_queries(text: str) -> str:
    """For an error that quotes a user's data. It needs no query, and any may be a signature."""
    return _SPACED_QUERY.sub(r"\1", _USER_INFO.sub("", text))


def unsigned(url: str) -> str:
    """A URL that stays the same when it is signed again. It may hold secrets: never show it."""
    fields = url.partition("?")[2].split("&") if "?" not in redact(url) else []
    kept = [each for each in fields if not _SIGNING_PARAMETER.fullmatch(each.partition("=")[0])]
    return "?".join([redact(url), *filter(None, kept)])


def name_in_errors(url: str, number: int | None = None) -> str:
    """As `redact`, but of a command only its program, with the shard's number."""
    if not _is_command(url):
        return redact(url)
    return f"pipe:{_program(_words(url[5:]))}" + ("" if number is None else f" (shard {number})")


def redact_text(text: str, options: Mapping[str, Any] | None = None, url: str = "") -> str:
    """Clean another library's message of URL credentials and of the secrets in `options`."""
    secrets = [*_secrets(options or {}, False), *_secrets_in(url)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def public_options(options: Mapping[str, Any] | None) -> str:
    """The plain settings that are no secrets, as text that is the same in every process."""
    return "".join(
        f"\0{name}={public_options(value) if isinstance(value, Mapping) else value}"
        for name, value in sorted((options or {}).items())
        if isinstance(value, str | int | os.PathLike | Mapping) and not _SECRET_OPTION.search(name)
    )


def _secrets(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, is_secret)
    elif is_secret and isinstance(value, str) and len(value) > 3:
        yield value


def _secrets_in(url: str) -> Iterator[str]:
    """A message may quote these apart from their URL."""
    user = _USER_INFO.search(url)
    parts = re.split(r"[:/@]", user[0]) if user else []
    parts += [field.partition("=")[2] or field for field in url.partition("?")[2].split("&")]
    yield from (form for part in parts if len(part) > 5 for form in (part, unquote(part)))


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:  # The quotes do not pair up, so only the first word can be trusted.
        return [*command.split()[:1], _HIDDEN]


def _program(words: list[str]) -> str:
    for word in words:
        if not _ASSIGNMENT.fullmatch(word):
            return word if re.fullmatch(r"[\w./+-]+", word) else _HIDDEN
        if re.search(r"[`(]", word):  # The next words belong to a substitution.
            break
    return _HIDDEN


def _redact_command(command: str) -> str:
    words, shown = _words(command), list[str]()
    program = _program(words)
    for before, word in zip(["", *words], words, strict=False):
        word = _redact_url(word)
        is_value = _SECRET_FLAG.fullmatch(before) and "://" not in word
        if word == program or (_HARMLESS_WORD.fullmatch(word) and not is_value):
            shown.append(word)
        elif shown[-1:] != [_HIDDEN]:
            shown.append(_HIDDEN)
    return " ".join(shown)


def warn_once(topic: tuple[str, str], message: str) -> None:
    """Once in a process."""
    if topic not in _given:
        _given.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_uncached(url: str, folder: str) -> None:
    warn_once(
        ("version", folder),
        f"{name_in_errors(url)} is not cached: it states no size and version, so a stale copy "
        "could not be told from a current one. Use a URL whose server sends an ETag or "
        "Last-Modified, such as an s3:// URL.",
    )
