"""Rows from JSON, read a piece at a time: objects in sequence, in a list, or under their ids."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from .._limits import JSON_DEPTH
from ..errors import SampleError
from ..formats._text import parse_json
from ..storage._redact import without_queries
from ._columns import NAMING, columns_of, name_in, plain
from ._text import MAX_ROW_CHARACTERS, at_line, too_long

_GAP = re.compile(r"[\s,\ufeff]*")
_WRAPPERS = ("data", "rows", "items", "records", "samples", "clips", "utterances", "annotations")
_SMALL_FILE_CHARACTERS = 1 << 20
_MOST_NOTES = 100
_decode = json.JSONDecoder().raw_decode

Rows = Iterator[tuple[int, dict[str, Any]]]


class _Scanner:
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text, self._at = "", 0
        self.line = 1

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is not parsed again and again."""
        parts = [self._text[self._at :]]
        wanted = len(parts[0])
        for piece in self._pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is no space or comma, or "" at the end."""
        while True:
            self._advance(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error before the last line is not for want of text.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > MAX_ROW_CHARACTERS:
                        raise too_long(self.line) from None
                    start = self._at
                    if self._read_more():
                        continue
                    error.pos -= start
                raise self.invalid(error.msg, error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self.invalid(str(error)) from None
            size = end - self._at
            if size > JSON_DEPTH.value:
                self._check_depth(self._text[self._at : end])
            is_maybe_cut = not isinstance(value, dict) and end + 2 >= len(self._text)
            if not (is_maybe_cut and self._read_more()):
                self._advance(self._at + size)
                return value

    def _check_depth(self, text: str) -> None:
        if text.count("[") + text.count("{") > JSON_DEPTH.value:
            try:
                parse_json(text)
            except SampleError as error:
                raise at_line(self.line, f"cannot be read: {error}") from None

    def invalid(self, cause: str, at: int | None = None) -> Exception:
        at = self._at if at is None else at
        # The text itself is not shown: it may be the middle of a URL with a password.
        line, place = self.line + self._text.count("\n", self._at, at), at - self._at + 1
        where = f"in line {line:,}" if line > self.line else f"at its character {place:,}"
        if not self._text[at:].strip():
            where = "at its end: the file may be truncated"
        return at_line(
            self.line, f"starts text that is not valid JSON ({cause}, {where}). Mend it."
        )

    def starts_with_row(self, on: str | None) -> bool:
        """Whether the object ahead is a row, and not one that holds all the rows."""
        while len(self._text) - self._at < _SMALL_FILE_CHARACTERS and self._read_more():
            pass
        try:
            first, end = _decode(self._text, self._at)
        except (RecursionError, ValueError):
            return bool(re.compile(r"\{.+\n\s*\{").match(self._text, self._at))
        if self._text[end:].strip():
            return True
        if any(isinstance(first.get(name), list) for name in _WRAPPERS):
            return False
        return any(name_in(first[column]) for column in columns_of(first, on).names)


def read_json(pieces: Iterator[str], holds_lines: bool, on: str | None) -> Rows:
    """`holds_lines`: the file's name says that it is JSON Lines."""
    scanner = _Scanner(pieces)
    if scanner.peek() == "{" and not (holds_lines or scanner.starts_with_row(on)):
        yield from _members(scanner)
    while character := scanner.peek():
        if character == "[" and scanner.take("["):
            yield from _elements(scanner)
        else:
            yield _row(scanner)


def _row(scanner: _Scanner) -> tuple[int, dict[str, Any]]:
    line, value = scanner.line, scanner.value()
    if not isinstance(value, dict):
        raise at_line(
            line,
            f"holds {without_queries(json.dumps(value))[:30]} where a JSON object should stand. "
            'Write rows such as {"path": "a.wav", "text": "..."}.',
        )
    return line, value


def _elements(scanner: _Scanner) -> Rows:
    while not scanner.take("]"):
        yield _row(scanner)


def _members(scanner: _Scanner) -> Rows:
    """`{id: row}`, `{id: [rows]}`, `{id: text}`, or `{"data": [rows]}` with notes beside it."""
    scanner.take("{")
    held: list[tuple[int, dict[str, Any]]] = []  # These are notes if a wrapped list follows.
    is_wrapper = False
    while not scanner.take("}"):
        line, name = scanner.line, scanner.value()
        if not (isinstance(name, str) and scanner.take(":")):
            raise scanner.invalid("a name and a colon should stand here")
        if scanner.peek() == "[" and name in _WRAPPERS:
            is_wrapper = scanner.take("[")
            yield from _elements(scanner)
            continue
        value = scanner.value()
        if plain(name) in NAMING and _is_column(value):
            raise at_line(
                line,
                f"holds the whole column {name!r}. Save a list of rows instead, as pandas does "
                "with orient='records'.",
            )
        if not is_wrapper:
            held += [(line, row) for row in _named(name, value)]
            if len(held) > _MOST_NOTES:
                yield from held
                held = []
    if not is_wrapper:
        yield from held


def _is_column(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(index.isdecimal() for index in value)
    return isinstance(value, list) and len(value) > 1 and not isinstance(value[0], dict)


def _named(name: str, value: Any) -> Iterator[dict[str, Any]]:
    is_rows = isinstance(value, list) and value and all(isinstance(row, dict) for row in value)
    for row in value if is_rows else [value]:
        if not isinstance(row, dict):
            yield {"id": name, "text": row}
        elif is_rows:
            yield {"recording_id": name, **row}
        else:
            yield {"id" if row.get("id", name) == name else "key": name, **row}
