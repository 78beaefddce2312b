"""The samples that a manifest lists: each row's audio file, with the row as JSON."""

from __future__ import annotations

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._problems import Problem
from ..errors import LabelError
from ..formats._keys import KeyRule
from ..labels._columns import columns_of, is_audio_file, name_in
from ..labels._cuts import Cut
from ..labels._match import cut_columns_of
from ..labels._options import Reading
from ..labels._read import read_rows
from ..storage._access import Options
from ..storage._open import is_remote, local_path
from ..storage._redact import redact, without_secrets
from ._items import Item, Part, RowCut
from ._keys import readable_key, renamed

_MANIFEST = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|txt|scp|list)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE
)
_KALDI_LIST = re.compile(r"\.scp(\.\w+)?$", re.IGNORECASE)
_STORES = ("s3://", "s3a://", "gs://", "gcs://")  # Their URLs name a bucket, not a server.


def is_manifest(url: str) -> bool:
    return bool(_MANIFEST.search(url if local_path(url) else url.partition("?")[0]))


class _ListedFile(NamedTuple):
    file: Part
    row: bytes
    cut: Cut | None
    beginning: Cut
    """Its cut, if it has no offset and other rows of its file have one."""
    utterance: str
    """Its id in a wav.scp, by which Kaldi's other files know it."""


def manifest_items(
    urls: list[str],
    options: Options,
    root: str | None,
    reading: Reading,
    keys: KeyRule | None,
    problems: list[Problem],
) -> list[Item]:
    """An item for each row. A row that cannot be followed adds an error to `problems` instead.

    Relative paths start at `root`, or else beside their manifest.
    """
    roots = [_absolute(root) if root else _absolute(url).rpartition("/")[0] for url in urls]
    entries = [
        entry
        for url, folder in zip(urls, roots, strict=True)
        for entry in _entries(url, options, folder, reading, problems)
    ]
    stems = _stems([entry.file.url for entry in entries], roots[0])
    uses, seen = Counter(entry.file.url for entry in entries), Counter[str]()
    items = []
    for entry, stem, span in zip(entries, stems, _spans(entries), strict=True):
        url, name = entry.file.url, entry.utterance or stem
        key = readable_key(name, keys)
        if key != name and url not in seen:
            problems.append(renamed(redact(url), key))
        if uses[url] > 1 and not entry.utterance:
            key = f"{key}-{seen[url]:04}"
        items.append(Item(key, (entry.file,), entry.row, span))
        seen[url] += 1
    return items


def _stems(urls: list[str], root: str) -> list[str]:
    """Paths from the root, or else from the folder that holds all the files."""
    stems = [redact(url).rpartition(".")[0] for url in urls]
    start = f"{redact(root).rstrip('/')}/"
    if not all(stem.startswith(start) for stem in stems):
        common = os.path.commonprefix(stems)  # noqa: RUF071 (they may be URLs)
        start = common[: common.rfind("/") + 1]
    return [stem[len(start) :].replace("://", "/").lstrip("/") for stem in stems]


def _spans(entries: list[_ListedFile]) -> list[RowCut | None]:
    cuts_of_file: dict[str, set[Cut | None]] = defaultdict(set)
    for entry in entries:
        cuts_of_file[entry.file.url].add(entry.cut)
    has_offsets = {entry.file.url for entry in entries if entry.cut and entry.cut.is_sure}
    spans = []
    for entry in entries:
        url, cut = entry.file.url, entry.cut
        if url in has_offsets and (cut is None or cut.start is None):
            cut = entry.beginning
        spans.append(cut and RowCut(cut, len(cuts_of_file[url]) == 1))
    return spans


def _absolute(url: str) -> str:
    path = local_path(url)
    return url.partition("?")[0] if path is None else os.path.abspath(path).replace(os.sep, "/")


def _entries(
    url: str, options: Options, root: str, reading: Reading, problems: list[Problem]
) -> Iterator[_ListedFile]:
    is_kaldi = bool(_KALDI_LIST.search(redact(url)))
    for row in read_rows(url, options, reading):
        try:
            entry = _entry(row.values, root, reading, is_kaldi)
            if options:
                _check_server(entry.file.url, root)
            yield entry
        except LabelError as error:
            message = f"line {row.line}: {Problem.of(error).message}"
            problems.append(Problem("manifest", message, redact(url)))


def _check_server(url: str, root: str) -> None:
    """The options may hold credentials, so a row must not choose the server that gets them."""
    if not is_remote(url) or (url.startswith(_STORES) and "::" not in url):
        return
    if "::" in url.removeprefix(root) or url.split("/")[:3] != root.split("/")[:3]:
        raise LabelError(
            f"{redact(url)} is on another server than the manifest, which is not sent "
            "--storage-options. If it should be, name that server with --root."
        )


def _entry(values: Mapping[str, Any], root: str, reading: Reading, is_kaldi: bool) -> _ListedFile:
    shown = _without_secrets(values)
    columns = columns_of(shown, reading.on)
    named = [column for column in columns.names if column in values]
    column = next((c for c in named if is_audio_file(redact(name_in(values[c])))), None)
    if column is None and is_kaldi and name_in(values.get("source")).endswith("|"):
        raise LabelError(
            "it is a command, and pack runs none. Write the path of the audio file in its place."
        )
    if column is None:
        raise LabelError(
            f"it names no audio file in {list(columns.names or shown)}. Choose the column of "
            "paths with --on, or pack the folder and read this file with the dataset's .join()."
        )
    name = name_in(values[column])
    cut_columns = cut_columns_of(values, columns, reading.segments)
    if (cut := cut_columns.cut(values)) and cut.fault:
        raise LabelError(cut.fault)
    row = json.dumps(shown, ensure_ascii=False).encode("utf-8", "backslashreplace")
    utterance = name_in(values.get("id")) if is_kaldi else ""
    return _ListedFile(_locate(name, root), row, cut, cut_columns.beginning(values), utterance)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {without_secrets(name): _without_secrets(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_secrets(inner) for inner in value]
    if not isinstance(value, str):
        return value
    # The query of an audio file's URL is what opens it, whatever its parameters are called.
    return redact(value) if is_audio_file(redact(value)) else without_secrets(value)


def _locate(name: str, root: str) -> Part:
    """A name is a path or a plain URL. It never becomes a `pipe:` command, or part of one."""
    field = redact(name).rpartition(".")[2].lower()
    if re.match(r"(?!pipe:|file:)\w+://", name):
        return Part(field, name, 0, "")
    name = name.removeprefix("file://")
    if is_remote(root) and "://" in root and not os.path.isabs(name):
        return Part(field, f"{root.rstrip('/')}/{name.removeprefix('./')}", 0, "")
    for path in (os.path.join(root, name), name, os.path.join(root, name.replace("\\", "/"))):
        if os.path.isfile(path):
            status = os.stat(path)
            absolute = os.path.abspath(path).replace(os.sep, "/")
            return Part(field, absolute, status.st_size, status.st_mtime_ns)
    raise LabelError(
        f"there is no file {redact(name)!r}. Correct it, or name the folder that paths start from "
        "with --root."
    )
