"""Thrift's compact encoding, in which Parquet writes its page headers."""

from __future__ import annotations

from typing import Any

_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _STRUCT = 1, 2, 3, 7, 8, 12
_INTEGERS = (4, 5, 6)
_MOST_FIELDS, _MOST_DEPTH = 64, 4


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


def read_struct(data: bytes, at: int = 0, depth: int = 0) -> tuple[dict[int, Any], int]:
    """The integers, booleans and structs by their field numbers, and where the struct ends.

    Raises IndexError if `data` ends before that.
    """
    fields: dict[int, Any] = {}
    number = 0
    for _ in range(_MOST_FIELDS):
        step, kind = divmod(data[at], 16)
        at += 1
        if not kind:
            return fields, at
        number, at = (number + step, at) if step else _read_integer(data, at)
        if kind in _INTEGERS:
            fields[number], at = _read_integer(data, at)
        elif kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind == _STRUCT and depth < _MOST_DEPTH:
            fields[number], at = read_struct(data, at, depth + 1)
        elif kind == _BINARY:
            at = sum(read_varint(data, at))
        elif kind in (_BYTE, _DOUBLE):
            at += 1 if kind == _BYTE else 8
        else:
            break
    raise ValueError("a page header is not one of Parquet's")
