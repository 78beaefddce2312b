"""Adds the rows of a label file to samples, and makes a sample of each segment."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from webdataset import reraise_exception

from ..decoding._clips import clip_fields
from ..decoding._cutting import Recording, RowWithCut, cut_in
from ..decoding._errors import DecodingError, require_sample, unsuitable
from ..decoding._lazy import as_sample, raw_members
from ..engine._scope import Handler
from ..engine._stage import Context
from ..errors import LabelError, SampleError
from ..labels._columns import columns_of, name_in
from ..labels._cuts import NO_SEGMENTS, Cut
from ..labels._manifest import Manifest
from ..labels._match import Match, cut_columns_of
from ..labels._matcher import Matcher, names_of_sample
from ..labels._merge import merge, merge_if_equal
from ..labels._names import ClipName, parse_name
from ..labels._options import ColumnsArgument, Reading, SegmentsArgument
from ..labels._pairing import Pairing
from ..storage._access import Access
from ..storage._redact import redact
from ..storage._urls import Urls
from ._editing import recording_key
from ._flat_map import FlatMap

_Part = tuple[Cut | None, list[Match]]
"""For one sample to yield: the cut that remains to be made, and its rows."""


class Join(FlatMap):
    """Add each sample's row of a label file as `sample["meta"]`. docs/corpora.md has the rules.

    A row that states a span or a channel gives a sample of just that part of the clip.

    Args:
        manifest: The label files: a path, URL or pattern, or a list of them.
        on: The column that names the clips, where that is not evident.
        handler: Gets the error for a sample that no one row fits.
        match: "name" lets a row fit a clip whatever their folders.
        many: Give all of a clip's rows, as a list.
        segments: Names the columns that state a span or a channel. False cuts nothing.
        delimiter: What separates a table's cells, where that is not evident.
        columns: The names of a table's columns, or new names for some of them.
        storage_options: For fsspec. As a method of a dataset, it defaults to that of the shards.
        timeout: Seconds to wait for a server, with the same default.
    """

    def __init__(
        self,
        manifest: Urls,
        on: str | None = None,
        handler: Handler = reraise_exception,
        *,
        match: Literal["path", "name"] = "path",
        many: bool = False,
        segments: SegmentsArgument = None,
        delimiter: str | None = None,
        columns: ColumnsArgument = None,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._reading = Reading.of(on, delimiter, columns, segments)
        self._manifest = Manifest(manifest, self._reading, Access(storage_options, timeout), match)
        self._handler, self._many = handler, many
        self._pairing: tuple[object, Pairing] | None = None

    def describe(self) -> str:
        """A state numbers each recording's segments, so it holds only for the same rows.

        `match` and `segments=False` are left out: a program adds them to go on as it did before.
        """
        settings = [f"labels {self._manifest.facts.content[:16]}"]
        if self._many:
            settings.append("many")
        if self._reading.segments != NO_SEGMENTS:
            settings += [f"{role}={column}" for role, column in self._reading.segments if column]
        return f"join({', '.join(settings)})"

    def outputs(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        matcher = Matcher(self._manifest, self._pair(context), self._many)
        for sample in inputs:
            require_sample(sample, "join")
            if row := self._plain_row(sample, matcher):
                yield {**sample, "meta": row}
                continue
            for result in self._join(raw_members(sample), matcher):
                if not isinstance(result, Exception):
                    yield result
                elif not context.handle(self._handler, result):
                    return

    def _pair(self, context: Context) -> Pairing | None:
        """Where no name stands in two label files, it does not matter which is a shard's own."""
        if not self._manifest.facts.names_repeat:
            return None
        urls = getattr(context.before[0], "urls", None) if context.before else None
        if self._pairing is None or self._pairing[0] is not urls:
            shards = [redact(os.fsdecode(url)) for url in urls] if isinstance(urls, list) else []
            self._pairing = urls, Pairing(self._manifest.files, shards)
        return self._pairing[1]

    def _plain_row(self, sample: dict[str, Any], matcher: Matcher) -> dict[str, Any] | None:
        """The usual case, at a third of the cost: an uncut clip, and one row that cuts nothing."""
        if self._many or type(sample) is not dict or "__key__" not in sample:
            return None
        earlier = sample.get("meta", {})
        if type(earlier) is not dict or (earlier and cut_in(earlier)):
            return None
        row = matcher.plain_row(names_of_sample(str(sample["__key__"]), clip_fields(sample))[0])
        if row and earlier:
            row = merge_if_equal(earlier, row)
        return RowWithCut(row) if row and self._reading.segments else row

    def _join(
        self, sample: Mapping[str, Any], matcher: Matcher
    ) -> Iterator[dict[str, Any] | Exception]:
        recording = Recording(sample)
        try:
            earlier = _earlier_rows(sample)
            matches, made = self._find(sample, recording.fields, earlier, recording, matcher)
        except SampleError as error:
            yield unsuitable(sample, None, str(error))
            return
        parts = self._parts(matches, made)
        is_only_cut = len(parts) == 1 or len({cut for cut, _ in parts}) == 1
        is_list = self._many or isinstance(sample.get("meta"), list)
        for (cut, rows), suffix in zip(parts, _suffixes(parts, made), strict=True):
            joined, first = dict(sample), rows[0]
            if suffix:
                joined["__key__"] = f"{sample['__key__']}{suffix}"
            try:
                metas = [self._meta(old, row, made, cut) for old in earlier or [{}] for row in rows]
                joined["meta"] = metas if is_list else metas[0]
                if cut:
                    joined |= recording.cut_members(cut, first, is_only_cut)
            except LabelError as error:
                place = self._manifest.describe(first.row, first.column)
                yield unsuitable(joined, None, f"{place}: {error}")
            except DecodingError as error:
                yield error
            else:
                yield as_sample(joined)

    def _find(
        self,
        sample: Mapping[str, Any],
        fields: list[str],
        earlier: list[dict[str, Any]],
        recording: Recording,
        matcher: Matcher,
    ) -> tuple[list[Match], Cut | None]:
        """The sample's rows, and the cut that `pack` or an earlier join has made."""
        if "__key__" not in sample:
            raise SampleError("the sample has no __key__ to look up. Keep it in the stages before.")
        key, whole_key = str(sample["__key__"]), recording_key(sample)
        names_of_whole = names_of_sample(whole_key, fields) if whole_key != key else []
        names = [*names_of_sample(key, fields), *names_of_whole]
        shard = str(sample.get("__url__", ""))
        made = cut_in(earlier[0]) if earlier else None
        ids = _segment_ids(earlier[0], names[-1]) if made else []
        others: list[Match] = []

        def of_this_segment(name: ClipName, matches: list[Match]) -> list[Match]:
            # Each of the two files may count its own rows.
            if name in ids and name.parts[0].isdecimal():
                matches = [match for match in matches if not match.columns.sources]
            others.extend(matches[:1])
            return [match for match in matches if made and recording.is_cut_as(made, match.cut)]

        if made:
            names = [*ids, *names, names[-1].without_sub()[0]]
        name, matches = matcher.candidates(names, shard, of_this_segment if made else None)
        if not made and "json" in sample and any(match.has_span for match in matches):
            made = recording.packed_cut(self._reading)
            matches = of_this_segment(name, matches) if made else matches
        if not made and name in names_of_whole and any(match.has_span for match in matches):
            raise SampleError(
                f"it is a part of {whole_key!r}, of which rows such as "
                f"{self._manifest.describe(matches[0].row)} state spans. Put join() before "
                "windows() and crops(), or pass segments=False if the times are only labels."
            )
        if matches:
            return matcher.settle(name, matches), made
        if others:
            raise SampleError(
                "it is already a segment, by pack or an earlier join(), and rows such as "
                f"{self._manifest.describe(others[0].row)} state other segments. Pass "
                "segments=False to the join() whose times are only labels."
            )
        # An archive that is its own manifest also holds the transcripts, a README and such.
        if fields or not self._manifest.facts.holds_archive:
            raise SampleError(
                f"{matcher.no_row(name, shard, fields)}, or skip such samples with "
                "handler=shardaudio.warn_and_continue."
            )
        return [], made

    def _parts(self, matches: list[Match], made: Cut | None) -> list[_Part]:
        cuts = [match.cut for match in matches]
        if self._many:  # A list of onsets is a list of events.
            cuts = [cut and cut.without_doubt() for cut in cuts]
        if len(cuts) > 1 and any(cut and cut.is_sure for cut in cuts):
            cuts = [
                cut if m.has_span else self._beginning(m)
                for cut, m in zip(cuts, matches, strict=True)
            ]
        if made:
            cuts = [cut and cut.after(made) for cut in cuts]
        if not self._many:
            return [(cut, [match]) for cut, match in zip(cuts, matches, strict=True)]
        groups: dict[Cut | None, list[Match]] = {}
        for cut, match in zip(cuts, matches, strict=True):
            groups.setdefault(cut, []).append(match)
        return list(groups.items())

    def _beginning(self, match: Match) -> Cut:
        columns = cut_columns_of(match.row.values, match.columns, self._reading.segments)
        return columns.beginning(match.row.values)

    def _meta(
        self, earlier: dict[str, Any], match: Match, made: Cut | None, cut: Cut | None
    ) -> dict[str, Any]:
        match.columns.convert_times(match.row.values)
        meta = merge(earlier, match) if earlier else match.row.values
        if self._reading.segments or isinstance(earlier, RowWithCut):
            meta = RowWithCut(meta)
            meta.cut = made.and_then(cut) if made and cut else made or cut
        return meta


def _suffixes(parts: list[_Part], made: Cut | None) -> list[str]:
    """What sets the parts' keys apart: NeMo's names for them, or else their numbers."""
    subs = ["" if made else rows[0].sub for _, rows in parts]
    return subs if len(set(subs)) == len(subs) else [f"-sub{n}" for n in range(len(subs))]


def _earlier_rows(sample: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "meta" not in sample:
        return []
    rows = sample["meta"] if isinstance(sample["meta"], list) else [sample["meta"]]
    if not all(isinstance(row, dict) for row in rows):
        raise SampleError("it has a member named 'meta'. Use rename() before join().")
    return rows


def _segment_ids(row: Mapping[str, Any], key: ClipName) -> list[ClipName]:
    """After an earlier join, a segment goes by its own id, unless that may name another clip."""
    columns = columns_of(row)
    ids = [parse_name(name) for column in columns.ids if (name := name_in(row[column]))]
    if columns.files and key.without_sub()[0].parts[0].isdecimal():
        return [name for name in ids if not name.parts[0].isdecimal()]
    return ids
