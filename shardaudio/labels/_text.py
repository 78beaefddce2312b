"""A label file's bytes as text, in pieces, with every kind of line end made a line feed."""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator

from ..errors import LabelError
from ..storage._redact import without_queries

MAX_ROW_CHARACTERS = 16 << 20
_PIECE_BYTES = 1 << 18
_IMPOSTORS = {
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)": "an HTML page. Download it again",
    rb"(?s)\s*<(\?xml|Error>)": "XML, such as an S3 error reply. Download it again",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch it with `git lfs pull`",
    rb"PAR1[\0-\x1f]": "Parquet. Name it by itself, and not inside an archive",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV in UTF-8",
}


def at_line(line: int, problem: str) -> LabelError:
    return LabelError(f"line {line:,} {without_queries(problem)}")


def too_long(line: int) -> LabelError:
    return at_line(
        line,
        f"starts a row of more than {MAX_ROW_CHARACTERS:,} characters. Give each clip a row of "
        "its own, and keep large values in the shards.",
    )


def decode_pieces(head: bytes, read: Callable[[int], bytes]) -> Iterator[str]:
    for pattern, description in _IMPOSTORS.items():
        if re.match(pattern, head):
            raise LabelError(f"it is no label file but {description}.")
    encoding = json.detect_encoding(head)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    data, line = head, 1
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            raise at_line(
                line + error.object.count(b"\n", 0, error.start),
                "is not in the UTF-8 or UTF-16 encoding: it has the bytes "
                f"{error.object[error.start : error.end]!r}. Save the file as UTF-8.",
            ) from None
        line += text.count("\n")
        if text:
            yield text
        if not data:
            return
        data = read(_PIECE_BYTES)


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Lines without their ends. Files joined with `cat` have a BOM at the start of some."""
    rest, count = "", 0
    for piece in pieces:
        *lines, rest = (rest + piece).replace("\n\ufeff", "\n").split("\n")
        count += len(lines)
        if len(rest) > MAX_ROW_CHARACTERS:
            raise too_long(count + 1)
        yield from lines
    if rest:
        yield rest
