"""Which rows fit a sample's name."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ._columns import Columns, columns_of, name_in, plain
from ._cuts import Cut, CutColumns, Roles, cut_columns
from ._names import ClipName, Fit, fit, parse_name
from ._options import Reading
from ._table import StoredRow, Table

_NEMO_SHARD = re.compile(r"audio_(\d+)\.tar")

RowName = tuple[str, ClipName, str]
"""A column, a name in it that the row may answer to, and any `-sub` suffix that this has shed."""


class Match(NamedTuple):
    row: StoredRow
    columns: Columns
    cut: Cut | None
    column: str
    name: ClipName
    sub: str
    """The suffix, such as "-sub1", that the row's name has beyond the sample's."""
    fit: Fit

    @property
    def has_span(self) -> bool:
        return self.cut is not None and self.cut.start is not None

    @property
    def is_by_id(self) -> bool:
        return self.column in self.columns.ids

    @property
    def names_source(self) -> bool:
        """It fits by an id, and names another file or recording as the one that it came from."""
        if not self.is_by_id:
            return False
        sources = (name_in(self.row.values[column]) for column in self.columns.sources)
        return any(parse_name(text).parts[0] != self.name.parts[0] for text in sources if text)


def cut_columns_of(values: Mapping[str, Any], columns: Columns, segments: Roles) -> CutColumns:
    found = cut_columns(tuple(values), segments, columns.names_recording)
    for column in columns.files:
        file = values[column]
        has_span = isinstance(file, dict) and {"start", "stop"} <= file.keys()
        if has_span and not (found.start or found.fault or "start" in dict(segments)):
            return found.within(column)
    return found


def names_of(values: Mapping[str, Any], columns: Columns) -> list[RowName]:
    names = []
    for column in columns.names:
        if text := name_in(values[column]):
            name = parse_name(text)
            names.append((column, name, ""))
            if "-sub" in text:
                recording, sub = name.without_sub()
                if sub:
                    names.append((column, recording, sub))
    return names


def is_plain(
    values: Mapping[str, Any], columns: Columns, names: list[RowName], reading: Reading
) -> bool:
    """Whether no rule of matching or cutting has anything to decide for this row."""
    for column, name, sub in names:
        if sub or column_beside_counter(values, columns, column, name):
            return False
    for column in columns.times:
        if isinstance(values[column], str):
            return False
    return cut_columns_of(values, columns, reading.segments).cut(values) is None


def find_matches(
    table: Table, key: ClipName, shard: str, file: int | None, reading: Reading, any_folder: bool
) -> list[Match]:
    """The rows that fit equally well, and better than all others. `shard` is its base name."""
    rows = map(table.row, _candidates(table, key, file, any_folder))
    matches = [match for row in rows if (match := _match(row, key, reading, any_folder))]
    matches = _of_shard(matches, shard)
    if len(matches) < 2:
        return matches
    best = max(matches, key=lambda match: match.fit)
    # Where an id says one row and a file's name another, a closer fit settles nothing.
    is_contested = best.names_source
    matches = [
        m for m in matches if m.fit == best.fit or (is_contested and m.column != best.column)
    ]
    if all(match.column == matches[0].column and not match.has_span for match in matches):
        matches = _prefer(matches, lambda match: match.name.extension == key.extension)
    return matches


def _candidates(table: Table, key: ClipName, file: int | None, any_folder: bool) -> list[int]:
    """In the files' order, the numbers of all rows that may fit best, and perhaps of others.

    A base name such as 00001 may stand in a million rows. Each folder then narrows them down.
    """
    whole, end, prefix = key.folded(), 0, b""
    numbers: list[int] = []
    while end < len(whole):
        end = whole.index(b"/", end) + 1
        wider, prefix = prefix, whole[:end]
        entries = table.starting_with(prefix, file, None if prefix == whole else 2)
        if not entries and wider and any_folder:
            numbers += [n for _, rows in table.starting_with(wider, file) for n in rows]
        for name, rows in entries:
            if any_folder or whole.startswith(name) or name.startswith(whole):
                numbers += rows
        if len(entries) < 2:
            break
    return numbers if len(numbers) < 2 else sorted(set(numbers))


def _match(row: StoredRow, key: ClipName, reading: Reading, any_folder: bool) -> Match | None:
    values = row.values
    columns = columns_of(values, reading.on)
    cut = cut_columns_of(values, columns, reading.segments).cut(values)
    fits = [
        Match(row, columns, cut, column, name, sub, quality)
        for column, name, sub in names_of(values, columns)
        # Outside NeMo's manifests, a clip may really be called x-sub1.
        if (not sub or (cut and cut.is_sure) or "shard_id" in values)
        and (quality := fit(name, key))
    ]
    if not any_folder:
        # An id without folders must not let in a row whose file lies in another folder.
        of_files = [match.fit.agrees for match in fits if match.column in columns.files]
        if of_files and not any(of_files):
            fits = [match for match in fits if len(match.name.parts) > 1]
        fits = [match for match in fits if match.fit.agrees]
    if len(fits) < 2:
        return fits[0] if fits else None
    # A recording's first segment may have its name as an id, but all go by its file.
    by_file = [match for match in fits if match.has_span and not match.is_by_id]
    return max(by_file or fits, key=lambda match: match.fit)


def _prefer(matches: list[Match], is_better: Callable[[Match], bool]) -> list[Match]:
    return list(filter(is_better, matches)) or matches


def _of_shard(matches: list[Match], shard: str) -> list[Match]:
    """NeMo copies a recording into each shard that has segments of it, and notes the shard."""
    if not any("shard_id" in match.row.values for match in matches):
        return matches
    numbers = re.findall(r"\d+", shard.partition(".tar")[0])
    number = numbers[-1].lstrip("0") if numbers else None

    def is_here(match: Match) -> bool:
        shard_id = match.row.values.get("shard_id")
        return shard_id is None or name_in(shard_id).lstrip("0") == number

    if _NEMO_SHARD.fullmatch(shard):
        matches = [match for match in matches if is_here(match) or not match.has_span]
    return _prefer(matches, is_here)


def name_one_clip(matches: list[Match]) -> bool:
    """Whether several rows spell one name in one place, and are not rivals."""
    return len({(match.column, match.name.parts, match.row.file) for match in matches}) == 1


def are_parts(matches: list[Match]) -> bool:
    """Whether several rows of one clip each stand for a part of it."""
    if len({match.sub for match in matches}) == len(matches):
        return True
    cuts = [match.cut for match in matches]
    return cuts.count(None) <= 1 and (len(set(cuts)) > 1 or bool(cuts[0] and cuts[0].is_sure))


def column_beside_counter(
    values: Mapping[str, Any], columns: Columns, matched: str, by: ClipName
) -> str | None:
    """An id that only counts rows can equal the name of another row's clip.

    If the row fits by such a number, this is a column of it that names a clip by another number.
    """
    number = by.parts[0]
    if not number.isdecimal() or matched not in columns.ids or columns.is_chosen:
        return None
    # A bare "id" also yields to a more telling one, such as "clip_id".
    naming = set(columns.names) - set(() if plain(matched) == "id" else columns.ids)
    stems = {}
    for column, value in values.items():
        if column != matched and (text := name_in(value)):
            name = parse_name(text)
            if name.extension or column in naming:
                stems[name.parts[0]] = column
    others = (column for stem, column in stems.items() if stem.isdecimal())
    return None if number in stems else next(others, None)
