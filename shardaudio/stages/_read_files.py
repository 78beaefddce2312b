"""From blocks of loose files to samples. A block is read as a shard is, by spans and marks.

A shuffled block has a new order in each pass. The key of that order is the offset in its samples'
ids, so a lane that takes over part of the block goes on in the same order.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections import OrderedDict, deque
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

from .._problems import Problem
from ..audio._clip import Clip
from ..audio._probe import has_audio_extension, open_clip
from ..audio._source import MemorySource, Source
from ..corpus._blocks import Listed
from ..corpus._items import Item, RowCut
from ..corpus._listing import FileListing
from ..corpus._manifest import root_advice
from ..decoding._cutting import RowWithCut, cut_in, excerpt_of
from ..decoding._lazy import LazyAudio, LazySample
from ..engine._ids import Id, SampleId
from ..engine._random import draw_below
from ..engine._scope import Handler
from ..engine._stage import Context
from ..errors import (
    LabelError,
    SampleError,
    ShardAudioError,
    ShardError,
    ShardNotFoundError,
    StorageError,
)
from ..formats._keys import Naming
from ..formats._samples import Sample
from ..labels._columns import AnyCase, columns_of
from ..reading._file_opener import LooseFileOpener
from ..reading._shard_reader import Reading, ShardReader, locate, origin_of
from ..reading._span import Span
from ..storage._open import is_remote
from ..storage._redact import name_in_errors
from ._read_corpus import ReadCorpus

_ERRORS: dict[str, type[ShardAudioError]] = {"manifest": LabelError, "storage": StorageError}
_MOST_RECORDINGS = 16
_KEYS = 1 << 31


def block_names(listing: FileListing) -> list[str]:
    """What stands for the shards' URLs."""
    return [f"{listing.facts.content[:8]}-block-{n}" for n in range(len(listing.facts.ends))]


class ReadFiles(ReadCorpus):
    """The reader of `Files`."""

    def __init__(
        self, listing: FileListing, handler: Handler, interleave: int, empty_check: bool
    ) -> None:
        super().__init__(handler, interleave=interleave, empty_check=empty_check)
        self._listing, self.access = listing, listing.files.access

    def describe(self) -> str:
        facts = self._listing.facts
        corpus = f"a folder or manifest of {facts.samples:,} samples, digest {facts.content[:16]}"
        return f"Files({corpus}, interleave={self._width})"

    def _reader(self, context: Context) -> contextlib.closing[ShardReader]:
        opener = LooseFileOpener(self.access, context.memory_share)
        key = draw_below(context.key("block", context.lane_salt()), 0, _KEYS)
        sums = context.stats.sums
        return contextlib.closing(_BlockReader(self._listing, opener, self._width, key, sums))

    def _found_nothing(self, context: Context, shards_read: int | None) -> None:
        try:
            super()._found_nothing(context, shards_read)
        except ShardError:
            raise ShardError(
                "no samples were found: all its files were skipped or unreadable. Run it without "
                "handler= to see the first error, or pass empty_check=False if that is expected.",
                url=name_in_errors(self._listing.files.urls[0]),
            ) from None


class _OpenRecording(NamedTuple):
    source: Source
    clip: Clip

    @property
    def memory(self) -> int:
        return self.source.size if isinstance(self.source, MemorySource) else 0


_Held = dict[str, _OpenRecording | Exception]
"""The recording that a block has come to, by its URL, or why that cannot be read."""


class _BlockReader(ShardReader):
    """Reads the blocks of one lane during one pass. `key` decides their order, if it is free to."""

    def __init__(
        self,
        listing: FileListing,
        opener: LooseFileOpener,
        width: int,
        key: int,
        sums: MutableMapping[str, float],
    ) -> None:
        super().__init__(opener, Naming(), origin_of, (), sums)
        self._listing, self._files, self._key = listing, opener, key
        self._files_ahead = max(opener.at_once // (width + 1), 1)
        self._recent: OrderedDict[str, _OpenRecording] = OrderedDict()

    def read(self, shard: Id, url: str, span: Span) -> Reading:
        # Lanes that share a block from its start must agree on its order.
        key = span.after[1] if span.after else self._key if span.step == 1 else 0
        entries = self._entries(url, key)
        places = range(span.first, len(entries), span.step)
        return self._start([(SampleId(shard, place, key, 0), entries[place]) for place in places])

    def pick(self, shard: Id, url: str, ids: Sequence[Id]) -> Reading:
        by_key = {key: self._entries(url, key) for key in {id[2] for id in ids}}
        return self._start([(SampleId(shard, *id[1:]), by_key[id[2]][id[1]]) for id in ids])

    def _entries(self, name: str, key: int) -> list[Listed]:
        entries = self._listing.block(int(name.rpartition("-")[2]))
        if not self._listing.is_shuffled or len(entries) == 1:
            return entries
        order = sorted(
            (draw_below(key, entry.group, _KEYS), entry.group, draw_below(~key, n, _KEYS), n)
            for n, entry in enumerate(entries)
        )
        return [entries[n] for *_, n in order]

    def _start(self, wanted: list[tuple[SampleId, Listed]]) -> Reading:
        """Fetching starts now, and reading at the first `next`."""
        needs = (
            (url, number)
            for number, (_, entry) in enumerate(wanted)
            if isinstance(entry.finding, Item)
            for _, url, *_ in entry.finding.parts
            if is_remote(url)
        )
        # The segments of a recording follow each other, and only the first fetches it.
        fetches = deque(next(run) for _, run in itertools.groupby(needs, lambda need: need[0]))
        self._expect(fetches)
        return self._samples(wanted, fetches)

    def _expect(self, fetches: deque[tuple[str, int]]) -> None:
        for url, _ in itertools.islice(fetches, self._files_ahead):
            if url not in self._recent:
                self._files.expect(url)

    def _samples(
        self, wanted: list[tuple[SampleId, Listed]], fetches: deque[tuple[str, int]]
    ) -> Reading:
        held: _Held = {}
        for number, (id, (finding, row, _)) in enumerate(wanted):
            if isinstance(finding, Problem):
                yield id, _ERRORS.get(finding.kind, SampleError)(finding.message, url=finding.shard)
                continue
            result = self._sample(finding, row, held)
            while fetches and fetches[0][1] <= number:
                self._files.forget(fetches.popleft()[0])
            self._expect(fetches)
            yield id, result

    def _sample(self, item: Item, row: dict[str, Any] | None, held: _Held) -> Sample | Exception:
        sample: Sample = {"__key__": item.key, **origin_of(_main_url(item))}
        if row is not None:
            sample["meta"] = self._meta(item, row)
        is_lazy = False
        for number, (field, url, *_) in enumerate(item.parts):
            try:
                if field in sample:
                    raise SampleError(f"its sample already has the field {field!r}. Rename it.")
                if item.span and not number:
                    sample |= _segment(self._recording(url, field, held), field, item.span)
                    is_lazy = isinstance(sample[field], LazyAudio)
                else:
                    sample[field] = self._files.read(url)
            except (ShardAudioError, OSError) as error:
                return _naming_row(locate(error, url), item)
        return LazySample(sample) if is_lazy else sample

    def _meta(self, item: Item, row: dict[str, Any]) -> dict[str, Any]:
        """As `join` would give it, so that a later `join` cuts nothing twice."""
        columns_of(row).convert_times(row)
        cut = item.span and item.span.cut
        if self._listing.files.reading.segments or (cut and cut.is_sure and not cut_in(row)):
            meta = RowWithCut(row)
            meta.cut = cut
            return meta
        return AnyCase(row) if item.place and item.place.is_any_case else row

    def _recording(self, url: str, field: str, held: _Held) -> _OpenRecording:
        """Its segments share one clip. The latest few are kept, for rows that come back to them."""
        if url not in held:
            held.clear()
            try:
                held[url] = self._open_recording(url, field)
            except (ShardAudioError, OSError) as error:
                held[url] = error
        if isinstance(recording := held[url], Exception):
            raise copy.copy(recording)
        return recording

    def _open_recording(self, url: str, field: str) -> _OpenRecording:
        recent = self._recent
        if (recording := recent.pop(url, None)) is None:
            source = self._files.source(url, field)
            recording = _OpenRecording(source, open_clip(source, field))
        recent[url] = recording
        while len(recent) > 1 and (
            len(recent) > _MOST_RECORDINGS
            or sum(each.memory for each in recent.values()) > self._files.memory // 2
        ):
            recent.popitem(last=False)
        return recording


def _main_url(item: Item) -> str:
    clips = (part for part in item.parts if has_audio_extension(part.field))
    return next(clips, item.parts[0]).url


def _segment(recording: _OpenRecording, field: str, span: RowCut) -> dict[str, Any]:
    source, clip = recording
    excerpt, offset = excerpt_of(clip, span.cut, span.is_only_cut)
    return {field: source.read(0, source.size) if excerpt is clip else LazyAudio(excerpt), **offset}


def _naming_row(error: Exception, item: Item) -> Exception:
    if item.place:
        error.args = (*error.args, f"Its row is line {item.place.line} of {item.place.manifest}.")
        if isinstance(error, ShardNotFoundError):
            error.args = (*error.args, root_advice())
    return error
