"""From a label file's URL to its rows. The content decides the format; the name is a hint."""

from __future__ import annotations

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .._limits import check_unpacked
from .._wording import spell
from ..errors import LabelError, ShardAudioError, ShardError
from ..formats._compression import Decompressed, compression_of
from ..formats._detect import HEAD_BYTES, format_of, open_archive
from ..storage._open import open_url
from ..storage._redact import redact
from ..storage._stream import adapt, read_failure
from ._columns import plain
from ._delimited import read_lines
from ._json import Rows, read_json
from ._options import Reading
from ._text import at_line, decode_pieces, split_lines

_LABEL_MEMBER = re.compile(r"[^.].*\.trans\.txt|transcripts\.txt|metadata\.(csv|tsv|jsonl)")


class FileRow(NamedTuple):
    line: int
    values: dict[str, Any]
    member: str | None
    """The label file's name, if it lies inside an archive."""


def read_rows(
    url: str,
    storage_options: Mapping[str, Any] | None = None,
    reading: Reading = Reading(),  # noqa: B008
    timeout: float | None = None,
) -> Iterator[FileRow]:
    """A label file's rows, or those of the label files in an archive."""
    try:
        with open_url(url, storage_options, timeout) as file:
            head, read = _decompress(file)
            if format_of(head):
                yield from _read_archive(_rewound(file, head, read), reading)
                return
            for line, values in _parse(head, read, redact(url), reading):
                yield FileRow(line, values, None)
    except ShardError as error:
        raise LabelError(*error.args, url=redact(url), member=error.member) from None
    except OSError as error:
        failure = error if isinstance(error, ShardAudioError) else read_failure(error)
        failure.url = redact(url)
        raise failure from None
    except ShardAudioError as error:
        error.url = redact(url)
        raise


def _decompress(file: io.BufferedReader) -> tuple[bytes, Callable[[int], bytes]]:
    head = file.read(HEAD_BYTES)
    if (name := compression_of(head)) and not re.match(rb"BZh(?![1-9](1AY|\x17))", head):
        stream = Decompressed(name, head, file, is_shard=False)
        head = stream.read(HEAD_BYTES)
        return head, stream.read if format_of(head) else _bounded(stream)
    return head, file.read


def _bounded(stream: Decompressed) -> Callable[[int], bytes]:
    size = 0

    def read(count: int) -> bytes:
        nonlocal size
        size += len(data := stream.read(count))
        check_unpacked(size, stream.stored_bytes, LabelError)
        return data

    return read


class _Resumed:
    def __init__(self, head: bytes, read: Callable[[int], bytes]) -> None:
        self._head, self._read = io.BytesIO(head), read

    def read(self, count: int) -> bytes:
        return self._head.read(count) or self._read(count)


def _rewound(
    file: io.BufferedReader, head: bytes, read: Callable[[int], bytes]
) -> io.BufferedReader:
    if not file.seekable():
        return adapt(_Resumed(head, read), seekable=False)
    file.seek(0)
    return file


def _read_archive(file: io.BufferedReader, reading: Reading) -> Iterator[FileRow]:
    is_found = is_workbook = False
    with open_archive(file) as archive:
        if (rows := archive.rows()) is not None:
            for line, values in _as_named(enumerate(rows, 1), "Parquet or Arrow", reading):
                yield FileRow(line, values, None)
            return
        for member in archive.names(lambda names: [[n] for n in range(len(names))]):
            is_workbook |= member in ("xl/workbook.xml", "content.xml")
            if _LABEL_MEMBER.fullmatch(member.rpartition("/")[2].lower()):
                is_found, data = True, io.BytesIO(archive.read())
                with _naming(member):
                    for line, values in _parse(data.read(HEAD_BYTES), data.read, member, reading):
                        yield FileRow(line, values, member)
    if is_workbook:
        raise LabelError("it is a spreadsheet's workbook. Save it as CSV in UTF-8.")
    if not is_found:
        raise LabelError(
            "it is an archive with no *.trans.txt, transcripts.txt or metadata.csv, .tsv or "
            ".jsonl in it. Unpack the label file, and name that."
        )


@contextlib.contextmanager
def _naming(member: str) -> Iterator[None]:
    try:
        yield
    except LabelError as error:
        error.member = member
        raise


def _parse(head: bytes, read: Callable[[int], bytes], path: str, reading: Reading) -> Rows:
    name = re.sub(r"\.(gz|bz2|xz|zst)$", "", re.split(r"[/\\]", path)[-1].lower())
    pieces = decode_pieces(head, read)
    ahead = list(itertools.islice(pieces, 2))
    pieces = itertools.chain(ahead, pieces)
    holds_lines = name.endswith((".jsonl", ".ndjson"))
    is_table = bool(reading.delimiter or reading.columns)
    starts_as_json = re.match(r'\s*(\{\s*["}]|\[\s*[{\]])', "".join(ahead))
    if not (holds_lines or name.endswith(".json") or (starts_as_json and not is_table)):
        rows = read_lines(split_lines(pieces), name, reading)
        return _renamed(rows, reading.renames) if reading.renames else rows
    return _as_named(read_json(pieces, holds_lines, reading.on), "JSON", reading)


def _as_named(rows: Rows, format: str, reading: Reading) -> Rows:
    """For the rows of a format that always names its columns."""
    if reading.delimiter or reading.columns:
        raise LabelError(
            f"it is {format}, and {spell('delimiter=', '--delimiter')} and a list of "
            f"{spell('columns=', '--columns')} are for tables of text. To rename a column, pass "
            + spell("columns={'old': 'new'}.", "--columns old=new.")
        )
    return _renamed(rows, reading.renames) if reading.renames else rows


def _renamed(rows: Rows, renames: tuple[tuple[str, str], ...]) -> Rows:
    new_names = {plain(old): new for old, new in renames}
    for line, values in rows:
        renamed = type(values)((new_names.get(plain(old), old), values[old]) for old in values)
        if len(renamed) < len(values):
            option = spell("columns=", "--columns")
            raise at_line(
                line, f"would have two columns of one name. Pass other names as {option}."
            )
        yield line, renamed
