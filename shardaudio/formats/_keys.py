"""From a member's name to its sample's key and its field."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

KeyRule = Literal["first-dot", "last-dot"]

METADATA_NAMES = r"__[^/]*__($|/)"
_METADATA = re.compile(METADATA_NAMES)
# What macOS, Windows and file servers leave behind, apart from files that start with a dot.
_SIDE_FILES = ("thumbs.db", "ehthumbs.db", "ehthumbs_vista.db", "desktop.ini")
_SIDE_STREAMS = (":zone.identifier", "\uf03azone.identifier")
_SIDE_ENDINGS = frozenset(name[-2:] for name in _SIDE_FILES + _SIDE_STREAMS)
_SIDE_FOLDER = re.compile(
    r"(?i)(^|/)(__MACOSX|\.AppleDouble|\.Trashes|\.Spotlight-V100|\.fseventsd|\.TemporaryItems"
    r"|\$RECYCLE\.BIN|System Volume Information|@eaDir)(/|\Z)"
)
_is_in_side_folder = functools.lru_cache(maxsize=256)(_SIDE_FOLDER.search)
_new_tuple = tuple.__new__  # Twice as fast as calling a NamedTuple.


@functools.lru_cache(maxsize=256)
def _field_of(ending: str) -> tuple[str, bool]:
    """With whether a side file may end so."""
    return ending.lower(), ending.lower()[-2:] in _SIDE_ENDINGS


def _is_side_file(name: str) -> bool:
    return name.lower() in _SIDE_FILES or name.lower().endswith(_SIDE_STREAMS)


def readable_key(stem: str, keys: KeyRule | None) -> str:
    """Readers pass over a name that starts with a dot, and by default end a key at its first."""
    folder, slash, base = stem.rpartition("/")
    if keys == "last-dot":
        return folder + slash + base.lstrip(".").rjust(len(base), "_")
    return folder + slash + base.replace(".", "_")


class MemberName(NamedTuple):
    path: str
    key: str | None
    """None for a file that belongs to no sample."""
    field: str

    @property
    def place(self) -> int | None:
        """Its sample's number, where the format knows that, and the names need not tell."""
        return None


class PlacedName(MemberName):
    place: int = 0

    @classmethod
    def of(cls, name: MemberName, place: int) -> PlacedName:
        placed = _new_tuple(cls, name)
        placed.place = place
        return placed


class ColumnChoice(NamedTuple):
    """The options for shards that are tables."""

    key_column: str | None = None
    columns: tuple[str, ...] | None = None

    @classmethod
    def of(cls, key_column: str | None, columns: Iterable[str] | None) -> ColumnChoice:
        if not isinstance(key_column, str | None):
            raise TypeError(f"key_column must be the name of a column, not {key_column!r}")
        names = None if columns is None else [columns] if isinstance(columns, str) else [*columns]
        if names is not None and not all(isinstance(name, str) for name in names):
            raise TypeError(f"columns must be a list of names, not {columns!r}")
        return cls(key_column, None if names is None else tuple(sorted(set(names))))

    def describe(self) -> str:
        """For states and indexes, which hold only for one choice. Empty for the default."""
        given = {name: value for name, value in self._asdict().items() if value is not None}
        return "".join(f", {name}={value!r}" for name, value in given.items())


@dataclass(frozen=True)
class Naming:
    keys: KeyRule = "first-dot"
    select_files: Callable[[str], bool] | None = None
    rename_files: Callable[[str], str] | None = None
    keep_keyless: bool = False
    skip_meta: re.Pattern[str] | None = _METADATA
    choice: ColumnChoice = ColumnChoice()  # noqa: RUF009

    def __post_init__(self) -> None:
        if self.keys not in ("first-dot", "last-dot"):
            raise ValueError(f"keys must be 'first-dot' or 'last-dot', not {self.keys!r}")

    def parse(self, path: str) -> MemberName | None:
        """None for a member that is passed over."""
        skip = self.skip_meta
        if skip and ("__" in path or skip is not _METADATA) and skip.match(path):
            return None
        if self.rename_files is not None or self.select_files is not None:
            if path.endswith("/"):
                return None
            path = self.rename_files(path) if self.rename_files is not None else path
            if self.select_files is not None and not self.select_files(path):
                return None
        if parts := self.split(path):
            return _new_tuple(MemberName, (path, parts[0], parts[1]))
        return MemberName(path, None, "") if self.keep_keyless and not path.endswith("/") else None

    def split(self, path: str) -> tuple[str, str] | None:
        """The key and the field. None for a file that belongs to no sample."""
        folder, slash, base = path.rpartition("/")
        if self.keys == "first-dot":
            stem, dot, ending = base.partition(".")
        else:
            stem, dot, ending = ("", "", "") if base.startswith(".") else base.rpartition(".")
        field, may_be_side_file = _field_of(ending)
        if not (stem and dot) or (may_be_side_file and _is_side_file(base)):
            return None
        if not slash:
            return stem, field
        return None if _is_in_side_folder(folder) else (f"{folder}/{stem}", field)

    @property
    def is_plain(self) -> bool:
        """Then `split` says all that `parse` does, of any path without two underscores in a row."""
        has_hooks = self.select_files is not None or self.rename_files is not None
        return not (has_hooks or self.keep_keyless) and self.skip_meta is _METADATA

    def key_hashes(self, paths: list[str]) -> list[int]:
        """For the keys that `parse` gives, and perhaps some that it passes over. It is faster."""
        if self.rename_files is not None:
            names = filter(None, map(self.parse, paths))
            return [hash(name.key) for name in names if name.key is not None]
        split = str.rpartition if self.keys == "last-dot" else str.partition
        return [
            hash((folder, slash, stem))
            for path in paths
            for folder, slash, base in [path.rpartition("/")]
            for stem, dot, _ in [split(base, ".")]
            if stem and dot
        ]
