"""The arguments that say how to read a label file. Each is named after one of `join`."""

from __future__ import annotations

import argparse

from .._problems import UsageError
from ..labels._options import Reading


def _names(text: str) -> list[str] | dict[str, str]:
    """`a,b` is a list, and `a=x,b=y` a dict."""
    names = [name.strip() for name in text.split(",")]
    if not all("=" in name for name in names):
        return names
    return {key: value for key, _, value in (name.partition("=") for name in names)}


def add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--on", metavar="COLUMN", help="the column that names the clips (default: the evident one)")
    add("--delimiter", metavar="CHARACTER", help=r"what separates a table's cells; \t for a tab")
    add("--columns", type=_names, metavar="A,B", help="the columns of a table without a header")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--segments", type=_names, metavar="START,END", help="the columns that state a segment")
    either(
        "--no-segments",
        dest="segments",
        action="store_const",
        const=False,
        help="a row's times and channel are only labels",
    )


def reading_of(args: argparse.Namespace) -> Reading:
    delimiter = "\t" if args.delimiter == r"\t" else args.delimiter
    try:
        return Reading.of(args.on, delimiter, args.columns, args.segments)
    except ValueError as error:
        raise UsageError(f"--{error}.") from None
