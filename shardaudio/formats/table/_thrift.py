"""Thrift's compact encoding, in which Parquet writes its footer and its page headers."""

from __future__ import annotations

from typing import Any

_TRUE, _FALSE, _BINARY, _STRUCT = 1, 2, 8, 12
_INTEGERS, _LISTS = (4, 5, 6), (9, 10)
_SIZES = {_TRUE: 1, _FALSE: 1, 3: 1, 7: 8, 13: 16}
_MOST_FIELDS, _MOST_DEPTH = 64, 16

Wanted = dict[int, "Wanted"]
"""The numbers of the fields to keep that are structs or lists, and what to keep of each."""


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """A number, and where it ends."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise ValueError("a number is too long")


def _read_integer(data: bytes, at: int) -> tuple[int, int]:
    zigzag, at = read_varint(data, at)
    return (zigzag >> 1) ^ -(zigzag & 1), at


def read_struct(
    data: bytes, wanted: Wanted, at: int = 0, depth: int = 0
) -> tuple[dict[int, Any], int]:
    """The integers, booleans and wanted fields by their numbers, and where the struct ends.

    Raises IndexError if `data` ends before that.
    """
    fields: dict[int, Any] = {}
    number = 0
    for _ in range(_MOST_FIELDS):
        byte = data[at]
        at += 1
        if not (kind := byte & 15):
            return fields, at
        if byte > 15:
            number += byte >> 4
        else:
            number, at = _read_integer(data, at)
        if kind in _INTEGERS:
            if (zigzag := data[at]) < 0x80:  # Most are, and a call would double the time.
                at += 1
            else:
                zigzag, at = read_varint(data, at)
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
        elif kind == _BINARY and data[at] < 0x80:
            at += 1 + data[at]
        elif kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        else:
            value, at = _read_value(data, wanted.get(number), at, kind, depth + 1)
            if number in wanted:
                fields[number] = value
    raise ValueError("a header has too many fields")


def _read_value(
    data: bytes, wanted: Wanted | None, at: int, kind: int, depth: int
) -> tuple[Any, int]:
    if kind in _INTEGERS:
        return _read_integer(data, at)
    if kind == _BINARY:
        return None, sum(read_varint(data, at))
    if kind in _SIZES:
        return data[at], at + _SIZES[kind]
    if depth > _MOST_DEPTH or kind not in (_STRUCT, *_LISTS):
        raise ValueError("a header is not one of Parquet's")
    if kind == _STRUCT:
        return read_struct(data, wanted or {}, at, depth)
    count, kind = divmod(data[at], 16)
    count, at = read_varint(data, at + 1) if count == 15 else (count, at + 1)
    items = []
    for _ in range(count):
        item, at = _read_value(data, wanted, at, kind, depth + 1)
        if wanted is not None:
            items.append(item)
    return items, at
