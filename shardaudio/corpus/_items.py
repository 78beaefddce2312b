"""An item says which files make one sample. It holds none of their bytes."""

from __future__ import annotations

from typing import NamedTuple

from ..labels._cuts import Cut


class Part(NamedTuple):
    """The file that holds one field of a sample."""

    field: str
    url: str
    size: int
    stamp: int | str
    """A time or a checksum. With the size, it shows that the file has changed."""
    offset: int | None = None
    """Where the field starts in a file that holds several. None if it is the whole file."""


class RowCut(NamedTuple):
    """The part of its audio file that a manifest's row states."""

    cut: Cut
    is_only_cut: bool
    """No row states another cut of this file, so the file may be the finished segment."""


class Item(NamedTuple):
    key: str
    parts: tuple[Part, ...]
    row: bytes | None = None
    """Its row of a manifest, as JSON."""
    span: RowCut | None = None
    shard: str | None = None
    """The shard that the sample was copied out of, if any."""

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)
