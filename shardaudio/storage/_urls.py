"""From what a user wrote to a list of URLs."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from braceexpand import braceexpand

from .._importing import importing
from .._limits import URLS
from ..errors import ShardError, ShardNotFoundError
from ._local import local_path
from ._redact import name_in_errors

Urls: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

INDEX_SUFFIX = ".saidx"
"""Of an index beside its shard. Wildcards pass over those."""

_BRACE_TOKEN = re.compile(
    r"\{(?P<first>-?\d+|[A-Za-z])\.\.(?P<last>-?\d+|[A-Za-z])(\.\.-?(?P<step>\d+))?\}|[{,}]"
)
_SEPARATOR = re.compile(r"::(?![0-9A-Fa-f:]*\])")  # not inside an IPv6 address
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NEMO_BRACES = re.compile(r"_OP_((?:(?!_OP_|_CL_).)*?(?:\.\.|,).*?)_CL_")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_HTTP_LINK = re.compile(r"(^|::)https?://.*", re.IGNORECASE | re.DOTALL)
# fsspec filesystems that read through the one after the next `::`.
_WRAPPER = re.compile(
    r"(simplecache|filecache|blockcache|cached|dir)(://.*)?|(zip|tar|libarchive)://.*"
)


class _Expanded(list[str]):
    """Expanding these again could misread the names that a wildcard matched."""


def expand_urls(urls: Urls, storage_options: Mapping[str, Any] | None = None) -> list[str]:
    """Expand `a::b`, `${VARIABLE}`, braces (also as NeMo's `_OP_` and `_CL_`) and wildcards.

    Args:
        urls: A pattern, a path or a list of them. A path that exists is taken literally.
        storage_options: For fsspec, which lists the matches of a remote wildcard.

    Returns:
        The URLs in the order given, with each wildcard's matches sorted.
    """
    if isinstance(urls, _Expanded):
        return _Expanded(urls)
    if isinstance(urls, str | os.PathLike):
        urls = [urls]
    elif isinstance(urls, Mapping | bytes) or not isinstance(urls, Iterable):
        raise TypeError(
            f"urls must be a string, a path or a list of them, not {type(urls).__name__}"
        )
    return _Expanded(url for item in urls for url in _expand(os.fsdecode(item), storage_options))


def _expand(text: str, options: Mapping[str, Any] | None) -> Iterator[str]:
    if not re.search(r"[{*?\[]|::|_OP_", text) or os.path.exists(text):
        yield text
        return
    for part in _split_list(text):
        for url in _expand_braces(_restore_braces(_substitute_variables(part))):
            yield from _expand_wildcards(url, options)


def _split_list(text: str) -> list[str]:
    parts: list[str] = []
    is_chained = False
    for part in _SEPARATOR.split(text):
        if is_chained:
            parts[-1] += "::" + part
        else:
            parts.append(part)
        # Cut inside quotes, the rest of a command would be shown in an error as a path.
        is_quoted = parts[-1].startswith("pipe:") and any(parts[-1].count(q) % 2 for q in "'\"")
        is_chained = is_quoted or bool(_WRAPPER.fullmatch(part))
    return parts


def _substitute_variables(text: str) -> str:
    def look_up(match: re.Match[str]) -> str:
        name = "WDS_" + match[1]
        if name not in os.environ:
            raise ValueError(f"{match[0]} in a URL needs the environment variable {name}. Set it.")
        return os.environ[name]

    for _ in range(10):  # A value may name further variables.
        text = _VARIABLE.sub(look_up, text)
    return text


def _restore_braces(text: str) -> str:
    return text if os.path.exists(text) else _NEMO_BRACES.sub(r"{\1}", text)


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    claim = "the pattern names {} shards or more"
    try:
        # braceexpand builds each range in full before it yields, so count first.
        URLS.check(_count_expansions(pattern), claim, ShardError)
        urls = list(itertools.islice(braceexpand(pattern, os.sep != "\\"), URLS.value + 1))
        URLS.check(len(urls), claim, ShardError)
    except ShardError as error:
        error.url = name_in_errors(pattern)
        raise
    except (ValueError, RecursionError):
        raise ValueError(
            f"The braces in {name_in_errors(pattern)} do not pair up. "
            "Write a range as {000..007}."
        ) from None
    return urls


def _count_expansions(pattern: str) -> int:
    """Each open brace has the counts of its alternatives so far. Escapes are not regarded."""
    braces = [[1]]
    for token in _BRACE_TOKEN.finditer(pattern):
        if token["first"]:
            first, last = (ord(x) if x.isalpha() else int(x) for x in token.group("first", "last"))
            braces[-1][-1] *= abs(last - first) // (int(token["step"] or 1) or 1) + 1
        elif token[0] == "{":
            braces.append([1])
        elif len(braces) > 1 and token[0] == ",":
            braces[-1].append(1)
        elif len(braces) > 1:
            count = sum(braces.pop())
            braces[-1][-1] *= count
    return braces[0][0]


def _expand_wildcards(url: str, options: Mapping[str, Any] | None) -> list[str]:
    if not _WILDCARD.search(url):
        return [url]
    path = local_path(url)
    if path is not None:
        if os.path.exists(path):
            return [url]
        files = (match for match in glob.glob(path, recursive=True) if not os.path.isdir(match))
        # Even if the file goes away, its name must not pass for a command or a URL.
        matches = [os.path.join(".", file) if ":" in file else file for file in files]
    elif url.startswith("pipe:") or not _WILDCARD.search(_HTTP_LINK.sub("", url)):
        return [url]
    else:
        with importing:
            from .remote._filesystem import glob_remote

        matches = glob_remote(url, options)
    matches = [match for match in matches if not re.search(rf"\{INDEX_SUFFIX}(::|$)", match)]
    if not matches:
        raise ShardNotFoundError(
            "the pattern matches no file. Check its spelling and the working directory.",
            url=name_in_errors(url),
        )
    return sorted(matches)
