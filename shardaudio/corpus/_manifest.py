"""The samples that manifests list: each row's audio file, with the row as JSON.

A row's key and cut depend on the other rows of its file. So the rows are first written to a
temporary file, while SQLite counts each file's rows, and then read back.
"""

from __future__ import annotations

import functools
import itertools
import json
import marshal
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._problems import Problem
from .._wording import spell
from ..errors import LabelError
from ..formats._keys import KeyRule, readable_key
from ..labels._columns import AnyCase, columns_of, is_audio_file, name_in
from ..labels._match import cut_columns_of
from ..labels._options import Reading
from ..labels._read import FileRow, read_rows
from ..storage._access import Access
from ..storage._open import is_remote, local_path
from ..storage._redact import redact, without_secrets
from ._items import Finding, Item, Part, RowCut, RowPlace, cut_from_list, cut_to_list
from ._keys import renamed
from ._scratch import as_blob, scratch_database

_MANIFEST = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|txt|scp|list)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE
)
_KALDI_LIST = re.compile(r"\.scp(\.\w+)?$", re.IGNORECASE)
_URL = re.compile(r"(?!pipe:|file:)\w+://")
_STORES = ("s3://", "s3a://", "gs://", "gcs://")  # Their URLs name a bucket, not a server.
_BATCH_ROWS = 64
_TRIES_KEPT = 4
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode

_SCHEMA = "CREATE TABLE uses (url BLOB, cut TEXT, has_offset INTEGER)"
_USES = """
    SELECT min(rowid) OVER file, count(*) OVER file, min(cut) OVER file = max(cut) OVER file,
           max(has_offset) OVER file, count(*) OVER earlier - 1
    FROM uses
    WINDOW earlier AS (PARTITION BY url ORDER BY rowid),
           file AS (earlier ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
    ORDER BY rowid
"""


def is_manifest(url: str) -> bool:
    return bool(_MANIFEST.search(url if local_path(url) else url.partition("?")[0]))


def roots_of(manifests: Sequence[str], root: str | None) -> list[str]:
    """Where each one's relative paths start: at `root`, or else beside it."""
    return [absolute(root) if root else absolute(url).rpartition("/")[0] for url in manifests]


class _Row(NamedTuple):
    """Plain values, which `marshal` can write."""

    manifest: str
    line: int
    fault: str
    """Why it cannot be followed. It then has nothing more."""
    url: str = ""
    json: bytes = b""
    is_any_case: bool = False
    key: str = ""
    """From the column that the user has named, or its id in a wav.scp. Else the path gives one."""
    has_offset: bool = False
    cut: list[Any] | None = None


class ManifestScan:
    """Lists manifests once.

    Args:
        key_column: The column that holds the keys.
        measures: Look at each local file now, for its size and time. Otherwise a missing file
            shows only when it is read, and listing asks little of a slow disk.
    """

    def __init__(
        self,
        access: Access,
        reading: Reading,
        keys: KeyRule | None,
        key_column: str | None,
        measures: bool = False,
    ) -> None:
        self._access, self._reading, self._keys, self._measures = access, reading, keys, measures
        self._key_column = key_column
        self._cwd = absolute(".")
        self._real_folder = functools.lru_cache(1024)(_real_folder)
        self._tried: dict[tuple[bool, bool], dict[str, str]] = defaultdict(dict)
        self._common: str | None = None
        """The folder that holds all files so far."""

    @property
    def tried(self) -> dict[str, str]:
        """A few of the paths on which the items depend, each with what `file_at` gave."""
        return {path: found for some in self._tried.values() for path, found in some.items()}

    def items(self, urls: Sequence[str], roots: Sequence[str]) -> Iterator[Finding]:
        """An item or an error for each row."""
        rows = itertools.chain.from_iterable(map(self._rows, urls, roots))
        with scratch_database(_SCHEMA) as database, tempfile.TemporaryFile() as spool:
            sizes = []
            while batch := list(itertools.islice(rows, _BATCH_ROWS)):
                sizes.append(spool.write(marshal.dumps(list(map(tuple, batch)))))
                database.executemany(
                    "INSERT INTO uses VALUES (?, ?, ?)",
                    [(as_blob(r.url), repr(r.cut), r.has_offset) for r in batch if not r.fault],
                )
            spool.seek(0)
            uses, start = database.execute(_USES), self._start_of_keys(roots[0])
            for size in sizes:
                for row in map(_Row._make, marshal.loads(spool.read(size))):
                    if row.fault:
                        yield Problem("manifest", f"line {row.line}: {row.fault}", row.manifest)
                    else:
                        yield from self._item(row, start, *next(uses))

    def _start_of_keys(self, root: str) -> str:
        """Keys are paths from the root, or else from the folder that holds all the files."""
        start = f"{redact(root).rstrip('/')}/"
        return start if self._common is None or self._common.startswith(start) else self._common

    def _item(
        self,
        row: _Row,
        start: str,
        first_row: int,
        count: int,
        is_only_cut: int,
        has_offsets: int,
        earlier: int,
    ) -> Iterator[Finding]:
        """The numbers are of all rows that name the same file."""
        shown = redact(row.url)
        stem, _, extension = shown.rpartition(".")
        name = row.key or stem.removeprefix(start).replace("://", "/").lstrip("/")
        key = readable_key(name, self._keys)
        if key != name and not earlier:
            yield renamed(shown, key)
        if count > 1 and not row.key:
            key = f"{key}-{earlier:04}"
        cut = cut_from_list(row.cut)
        if has_offsets and (cut is None or cut.start is None):
            values = json.loads(row.json)
            columns = columns_of(values, self._reading.on)
            cut = cut_columns_of(values, columns, self._reading.segments).beginning(values)
        part = Part(extension.lower(), row.url)
        if self._measures and not is_remote(row.url):
            status = os.stat(row.url)
            part = part._replace(size=status.st_size, stamp=status.st_mtime_ns)
        place = RowPlace(row.manifest, row.line, row.is_any_case, first_row)
        yield Item(key, (part,), row.json, cut and RowCut(cut, bool(is_only_cut)), None, place)

    def _rows(self, url: str, root: str) -> Iterator[_Row]:
        manifest, access = redact(url), self._access
        is_kaldi = bool(_KALDI_LIST.search(manifest))
        for row in read_rows(url, access.storage_options, self._reading, access.timeout):
            try:
                yield self._row(row, manifest, root, is_kaldi)
            except LabelError as error:
                yield _Row(manifest, row.line, Problem.of(error).message)

    def _row(self, row: FileRow, manifest: str, root: str, is_kaldi: bool) -> _Row:
        values = shown = row.values
        text = _to_json(values)
        if "://" in text or "pipe:" in text:
            shown = type(values)(_without_secrets(values))
            text = _to_json(shown)
        columns = columns_of(shown, self._reading.on)
        names = [name_in(values[column]) for column in columns.names if column in values]
        url = self._file_of(names, root)
        if url is None and is_kaldi and name_in(values.get("source")).endswith("|"):
            raise LabelError(
                "it is a command, and none is ever run. Write the path of the audio file in its "
                "place."
            )
        if url is None:
            fix = spell("on=, or give the folder", "--on, or pack the folder")
            raise LabelError(
                f"it names no audio file in {list(columns.names or shown)}. Choose the column of "
                f"paths with {fix} and read this file with the dataset's .join()."
            )
        cut = cut_columns_of(values, columns, self._reading.segments).cut(values)
        if cut and cut.fault:
            raise LabelError(cut.fault)
        key = name_in(shown.get(self._key_column or "id")) if self._key_column or is_kaldi else ""
        if self._key_column and not key:
            raise LabelError(
                f"it has no key in a column {self._key_column!r}. Fill it, or pass one of its "
                f"columns as key_column=: {list(shown)}."
            )
        self._widen_common(url)
        return _Row(
            manifest,
            row.line,
            "",
            url,
            text.encode("utf-8", "backslashreplace"),
            isinstance(values, AnyCase),
            key,
            cut is not None and cut.is_sure,
            cut_to_list(cut),
        )

    def _file_of(self, names: list[str], root: str) -> str | None:
        """The URL or absolute path for a row with these names, or None if none is a file's.

        A name is a path or a plain URL. It never becomes a `pipe:` command, or part of one.
        """
        for name in names:
            if is_audio_file(redact(name)):
                break
        else:
            return None
        path = name.removeprefix("file://")
        if _URL.match(name):
            url = name
        elif "://" in root and is_remote(root) and not os.path.isabs(path):
            url = f"{root.rstrip('/')}/{path.removeprefix('./')}"
        else:
            return self._local_file(path, root)
        if self._access.storage_options:
            _check_server(url, root)
        return url

    def _local_file(self, name: str, root: str) -> str:
        """Below the root. Failing that, below the working directory, or with Windows' slashes."""
        path = os.path.join(root, name)
        others = [] if root == self._cwd or path == name else [name]
        if "\\" in name:
            others.append(os.path.join(root, name.replace("\\", "/")))
        if (other := next(filter(self._is_file, others), None)) and not self._is_file(path):
            path = other
        is_no_path = "\0" in name or name.startswith("pipe:") or "://" in name
        if "\0" in name or ((self._measures or is_no_path) and not os.path.isfile(path)):
            raise LabelError(f"there is no file {redact(name)!r}. {root_advice()}")
        folder, slash, base = path.replace(os.sep, "/").rpartition("/")
        return f"{self._real_folder(folder + slash)}/{base}"

    def _is_file(self, path: str) -> bool:
        found = file_at(path)
        if len(kept := self._tried[os.path.isabs(path), not found]) < _TRIES_KEPT:
            kept[path] = found
        return bool(found)

    def _widen_common(self, url: str) -> None:
        """A file that is missing has no say in the other files' keys."""
        shown = redact(url)
        is_inside = self._common is not None and shown.startswith(self._common)
        if not is_inside and (is_remote(url) or self._is_file(url)):
            paths = [shown] if self._common is None else [shown, self._common]
            common = os.path.commonprefix(paths)  # noqa: RUF071 (they may be URLs)
            self._common = common[: common.rfind("/") + 1]


def file_at(path: str) -> str:
    """The absolute path, or "" if there is no such file."""
    return os.path.abspath(path) if os.path.isfile(path) else ""


def root_advice() -> str:
    return f"Correct it, or name the folder that paths start from with {spell('root=', '--root')}."


def absolute(url: str) -> str:
    """A path from the top, or a URL without its query."""
    path = local_path(url)
    return url.partition("?")[0] if path is None else os.path.abspath(path).replace(os.sep, "/")


def _real_folder(folder: str) -> str:
    """Absolute, with no slash at its end. Links stay in it, unless a `..` leads out of one."""
    path = os.path.abspath(folder)
    if ".." in folder and (real := os.path.realpath(folder)) != os.path.realpath(path):
        path = real
    return path.replace(os.sep, "/").rstrip("/")


def _check_server(url: str, root: str) -> None:
    """The options may hold credentials, so a row must not choose the server that gets them."""
    if url.startswith(_STORES) and "::" not in url:
        return
    if "::" in url.removeprefix(root) or url.split("/")[:3] != root.split("/")[:3]:
        raise LabelError(
            f"{redact(url)} is on another server than the manifest, which is not sent "
            f"{spell('storage_options', '--storage-options')}. If it should be, name that server "
            f"with {spell('root=', '--root')}."
        )


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {without_secrets(name): _without_secrets(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_secrets(inner) for inner in value]
    if not isinstance(value, str):
        return value
    # The query of an audio file's URL is what opens it, whatever its parameters are called.
    return redact(value) if is_audio_file(redact(value)) else without_secrets(value)
