"""Gives each sample of one pass its rows, or says why it cannot."""

from __future__ import annotations

import functools
import json
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._wording import spell
from ..errors import SampleError
from ._manifest import Manifest
from ._match import Match, are_parts, column_beside_counter, name_one_clip
from ._names import ClipName, parse_name
from ._pairing import Pairing, base_name

Narrow = Callable[[ClipName, list[Match]], list[Match]]
_PACKED_ROW = re.compile(r"(.+)-\d{4}")

MOST_SLOTS = 1 << 20
_RECENT_KEYS = 2000


def names_of_sample(key: str, fields: Sequence[str]) -> list[ClipName]:
    """What a row may call a sample with these audio members, the most exact first."""
    if len(fields) != 1:
        return [parse_name(key)]
    member = parse_name(f"{key}.{fields[0]}")
    is_plain = member.extension == fields[0] and "." not in key
    if is_plain or (plain := parse_name(key)).parts == member.parts:
        return [member]
    return [member, plain]


def _on() -> str:
    return spell("on=", "--on")


class Matcher:
    def __init__(
        self, manifest: Manifest, pairing: Pairing | None, many: bool, most_slots: int = MOST_SLOTS
    ) -> None:
        """Where no name stands in two label files, there is no need for a `pairing`."""
        self._manifest, self._pairing, self._many = manifest, pairing, many
        self._row_count = manifest.facts.starts[-1]
        self._claims = Claims(min(2 * self._row_count, most_slots))
        # Each segment of a recording asks a second label file for all of the recording's rows.
        self._find_again = functools.lru_cache(8)(manifest.find)

    def plain_row(self, name: ClipName) -> dict[str, Any] | None:
        """A short cut for the usual row. It reports nothing, and leaves that to `candidates`."""
        if self._pairing or not self._manifest.facts.has_plain_rows:
            return None
        found = self._manifest.plain_row(name)
        return None if found is None or self._claims.rival(found[0], name) else found[1]

    def candidates(
        self, names: Sequence[ClipName], shard: str, narrow: Narrow | None = None
    ) -> tuple[ClipName, list[Match]]:
        """The first of a sample's names that has any rows, with those that `narrow` leaves."""
        file, base = self._file_of(shard), base_name(shard)
        for name in names:
            if narrow is None:
                matches = self._manifest.find(name, base, file)
            else:
                matches = narrow(name, self._find_again(name, base, file))
            if matches:
                break
        return name, matches

    def _file_of(self, shard: str) -> int | None:
        if self._pairing is None:
            return None
        if self._pairing.has_failed:
            raise SampleError(
                f"names repeat among {self._files(None)}, and it is not evident which of those is "
                "this shard's. Name or number each label file like its shard, or give each shard "
                + spell("a dataset and a join() of its own.", "a run of its own.")
            )
        return self._pairing.file_of(shard)

    def settle(self, key: ClipName, matches: list[Match]) -> list[Match]:
        """The rows that the key gets. Rival rows, and rival keys, raise a SampleError."""
        if len(matches) > 1:
            matches = self._distinct(matches)
            self._check_rivals(matches)
        describe, first = self._manifest.describe, matches[0]
        if column := column_beside_counter(
            first.row.values, first.columns, first.column, first.name
        ):
            raise SampleError(
                f"its match is ambiguous: {describe(first.row, first.column)} fits, but names "
                f"another clip as its {column}. Choose the column with {_on()}."
            )
        for match in matches:
            # A finished segment and its recording may both go by the segment's row.
            is_finished = match.cut is not None and match.has_span and match.names_source
            if rival := self._claims.rival(match.row.number + is_finished * self._row_count, key):
                raise SampleError(
                    f"its match is ambiguous: {describe(match.row, match.column)} fits, but also "
                    f"fits {rival}, which has already got it. Give each clip a row that spells its "
                    f"folders and letter case, or choose another column with {_on()}."
                )
        return matches

    def _distinct(self, matches: list[Match]) -> list[Match]:
        """Equal rows count once, but those of a list may be votes."""
        first: dict[str, Match] = {}
        distinct = []
        for match in matches:
            equal = first.setdefault(json.dumps(match.row.values, sort_keys=True), match)
            if equal is match or (self._many and equal.row.file == match.row.file):
                distinct.append(match)
        return distinct

    def _check_rivals(self, matches: list[Match]) -> None:
        if name_one_clip(matches) and (self._many or are_parts(matches)):
            return
        if len({match.column for match in matches}) > 1:
            fix = f"Choose the column with {_on()}"
        elif len({match.row.file for match in matches}) > 1:
            fix = "Give one label file for each shard, named or numbered like it"
        elif len({match.name.parts for match in matches}) > 1:
            fix = f"Pack the clips with their folders, or choose another column with {_on()}"
        else:
            fix = (
                f"Keep one, pass {spell('many=True to get them as a list', '--many')}, or, if they "
                f"are segments, name their columns with {spell('segments=', '--segments')}"
            )
        first, last = (self._manifest.describe(m.row, m.column) for m in (matches[0], matches[-1]))
        raise SampleError(
            f"its match is ambiguous: {len(matches):,} different rows fit, among them {first} and "
            f"{last}. {fix}."
        )

    def no_row(self, name: ClipName, shard: str, fields: Sequence[str]) -> str:
        """The cause and a fix, without a full stop."""
        file = self._file_of(shard)
        start = f"no row in {self._files(file)} matches this key."
        if row := self._manifest.namesake(name, file):
            return (
                f"{start} Line {row.line:,} ({self._manifest.name_of(row)}) names other folders. "
                "If it means this clip, pass " + spell("match='name'", "--match name")
            )
        if numbered := _PACKED_ROW.fullmatch(name.parts[0]):
            recording = name._replace(parts=(numbered[1], *name.parts[1:]))
            if self._manifest.find(recording, base_name(shard), file):
                return (
                    f"{start} It seems to be one of the rows that pack has made of "
                    f"{numbered[1]!r}. Take its row from sample['json'], with no join()"
                )
        fix = f"Choose another column with {_on()}"
        if any("." in field.removesuffix(".gz") for field in fields):
            option = spell("keys='last-dot'", "--keys last-dot")
            fix += f", pass {option} if names have dots"
        return f"{start} Rows have names such as {self._manifest.facts.example}. {fix}"

    def _files(self, file: int | None) -> str:
        files = self._manifest.files if file is None else [self._manifest.files[file]]
        return files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1:,} more"


class Claims:
    """Notices a row that two keys claim. It keeps a hash of each row's key, in four bytes.

    Past `slots` rows, several rows share a slot, and it remembers the latest.
    """

    def __init__(self, slots: int) -> None:
        self._slots = np.zeros(slots, np.uint32).data
        self._recent: dict[int, ClipName] = {}

    def rival(self, row: int, key: ClipName) -> str | None:
        """Give the row to `key`. If another key has it, describe that one for a message instead."""
        turn, slot = divmod(row, len(self._slots))
        # The high byte tells the rows of one slot apart, and is never 0. The rest is the key's.
        tag = turn % 255 + 1
        claim = tag << 24 | zlib.crc32("/".join(key.parts).encode("utf-8", "surrogatepass")) >> 8
        earlier = self._slots[slot]
        if earlier != claim and earlier >> 24 == tag:
            other = self._recent.get(row)
            return f"the key {'/'.join(other.parts[::-1])!r}" if other else "another key"
        self._slots[slot] = claim
        if len(self._recent) >= _RECENT_KEYS:
            self._recent.clear()
        self._recent[row] = key
        return None
