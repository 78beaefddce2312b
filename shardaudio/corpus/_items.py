"""An item says which files make one sample. It holds none of their bytes."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from .._problems import Problem
from ..labels._cuts import Certainty, Cut


class Part(NamedTuple):
    """The file that holds one field of a sample."""

    field: str
    url: str
    size: int = 0
    stamp: int | str = ""
    """A time or a checksum. With the size, it shows that the file has changed."""
    offset: int | None = None
    """Where the field starts in a file that holds several. None if it is the whole file."""
    name: str = ""
    """Its path within the folder, if a folder was listed."""


class RowCut(NamedTuple):
    """The part of its audio file that a manifest's row states."""

    cut: Cut
    is_only_cut: bool
    """No row states another cut of this file, so the file may be the finished segment."""


class RowPlace(NamedTuple):
    """Where an item's row stands."""

    manifest: str
    line: int
    is_any_case: bool
    """Its header had capitals or spaces, so its columns answer to any spelling."""
    first_row: int
    """The number of the first row that names the same file."""


class Item(NamedTuple):
    key: str
    parts: tuple[Part, ...]
    """With a row, the first is the file that the row names."""
    row: bytes | None = None
    """Its row of a manifest, as JSON."""
    span: RowCut | None = None
    shard: str | None = None
    """The shard that the sample was copied out of, if any."""
    place: RowPlace | None = None

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


Finding: TypeAlias = Item | Problem
"""A listing gives samples, and in between what it has left out or renamed."""


def cut_to_list(cut: Cut | None) -> list[Any] | None:
    """As plain values, for a file."""
    return cut and [*cut[:4], cut.kind.name, *cut[5:]]


def cut_from_list(values: list[Any] | None) -> Cut | None:
    if values is None:
        return None
    start, end, duration, in_samples, kind, channels, fault = values
    channels = None if channels is None else tuple(channels)
    return Cut(start, end, duration, in_samples, Certainty[kind], channels, fault)
