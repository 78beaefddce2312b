"""Padded batches of audio, decoded straight into the batch."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.utils.data
from webdataset import reraise_exception

from .._arguments import check_count, check_seconds
from ..audio._clip import Clip
from ..audio._render import Rendering
from ..errors import AudioError, SampleError, ShardAudioError
from ._ahead import Ahead
from ._batch_format import Format, WorkerFormats, count_skip, mismatch
from ._batched import recall_batches
from ._buckets import ByDuration, InOrder
from ._clips import find_field, open_field, open_other_clips
from ._faults import require_dict, undecodable, unsuitable
from ._ids import BatchId, Id
from ._random import draw_for
from ._rows import OUTPUTS, Collator, Errors, Row
from ._stage import Context, Handler, Run, Stage

DEFAULT_BUFFER_SIZE = 1000


class AudioBatches(Stage):
    """Yields `{"audio", "lengths", "sample_rate", "__key__"}`, and other members as lists.

    `batch_size` alone keeps the order. `max_seconds` caps rows times the longest row, and groups
    clips of like duration among `buffer_size` at a time; `batch_size` then caps the rows.
    """

    remembers = is_adjustable = True

    def __init__(
        self,
        batch_size: int | None = None,
        *,
        max_seconds: float | None = None,
        sample_rate: int | None = None,
        mono: bool = False,
        crop_seconds: float | None = None,
        field: str | None = None,
        buffer_size: int = DEFAULT_BUFFER_SIZE,
        drop_last: bool = False,
        threads: int | None = None,
        handler: Handler = reraise_exception,
    ) -> None:
        if batch_size is None and max_seconds is None:
            raise ValueError("audio_batches needs batch_size, max_seconds or both.")
        check_count("batch_size", batch_size)
        check_count("buffer_size", buffer_size)
        check_count("threads", threads or None)
        check_seconds("max_seconds", max_seconds)
        self._rendering = Rendering(sample_rate, mono, crop_seconds)
        self._changes_clips = self._rendering != Rendering()
        self._batch_size = batch_size
        self._max_seconds = max_seconds
        self._field = field
        self._buffer_size = buffer_size
        self._drop_last = self.drops_rest = drop_last
        self._threads = threads or 1
        self._handler = handler
        self._worker_formats = None if sample_rate and mono else WorkerFormats()
        self.holds = max_seconds is not None

    def describe(self) -> str:
        rendering = self._rendering
        settings = {
            "batch_size": self._batch_size,
            "max_seconds": self._max_seconds and float(self._max_seconds),
            "buffer_size": self._max_seconds and self._buffer_size,
            "sample_rate": rendering.sample_rate,
            "mono": rendering.mono,
            "crop_seconds": rendering.crop_seconds and float(rendering.crop_seconds),
            "field": self._field,
            "drop_last": self._drop_last,
        }
        return f"audio_batches({', '.join(f'{k}={v}' for k, v in settings.items() if v)})"

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        run, memory = context.run, context.restore(lambda inputs: self._rows(inputs, context))
        ahead = Ahead(source, lambda samples: self._open(samples, context), context)
        batches = self._group(self._admit(ahead, context, counts=True), context)
        leaves_worker = not context.after and torch.utils.data.get_worker_info() is not None
        with self._collator(leaves_worker) as collator:
            for rows in batches:
                in_hand = ((row.id, row) for row in rows)
                fill = functools.partial(ahead.fill, batches.room(), in_hand)
                result = _collate(collator, rows, run, fill)
                if isinstance(result, dict):
                    rows.clear()  # The next rows can then take their memory.
                    yield result
                    continue
                sound = []
                for row, error in zip(rows, result, strict=True):
                    if error is None:
                        sound.append(row)
                    elif not run.handle(self._handler, error):
                        memory.stop()
                        memory.held.replace()
                        memory.groups.replace()
                        if sound and not self._drop_last:
                            yield _collate(collator, sound, run)
                        return
                batches.put_back(sound)

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        def recall_rows(members: Sequence[Id]) -> Iterator[Row]:
            return self._rows(context.recall_inputs(members), context)

        with self._collator(leaves_worker=False) as collator:
            for rows in recall_batches(context.run, ids, recall_rows):
                id, result = context.run.current, _collate(collator, rows, context.run)
                if not isinstance(result, dict):
                    raise next(filter(None, result))  # They decoded when the state was saved.
                context.run.current = id
                yield result

    def _collator(self, leaves_worker: bool) -> contextlib.closing[Collator]:
        return contextlib.closing(Collator(self._rendering, self._threads, leaves_worker))

    def _group(self, rows: Iterator[Row], context: Context) -> InOrder | ByDuration:
        if self._max_seconds is None:
            return InOrder(rows, self._batch_size or 1, self._drop_last)
        return ByDuration(
            rows,
            lambda: self._max_frames(context.memory.notes["format"][0]),
            self._batch_size,
            self._buffer_size,
            self._drop_last,
            context.seeded_key("buckets"),
            context.memory,
        )

    def _max_frames(self, rate: int) -> int:
        return max(int((self._max_seconds or 0) * rate + 1e-6), 1)

    def _rows(self, source: Iterator[Any], context: Context) -> Iterator[Row]:
        """Of recalled samples, which were counted when they first came."""
        return self._admit(self._open(source, context), context, counts=False)

    def _open(self, source: Iterator[Any], context: Context) -> Iterator[Row | ShardAudioError]:
        run, key = context.run, context.key("crop")
        for sample in source:
            yield self._open_sample(sample, run.current, key)

    def _open_sample(self, sample: Any, id: Id, key: int) -> Row | ShardAudioError:
        require_dict(sample, "audio_batches")
        draw = draw_for(key, id) if self._rendering.crop_seconds else 0.0
        try:
            row = self._make_row(sample, id, draw)
            if not OUTPUTS.isdisjoint(sample):
                _check_names(row)
            if self._max_seconds is not None:
                self._check_length(row)
                row.clip.shrink()
                for clip, _ in row.others.values():
                    clip.shrink()
        except ShardAudioError as error:
            return error
        return row

    def _make_row(self, sample: dict[str, Any], id: Id, draw: float) -> Row:
        field = find_field(sample, self._field)
        clip = open_field(sample, field)
        others: dict[str, Clip] = {}
        if self._field is not None:  # Otherwise a sample with several clips was refused.
            others = open_other_clips(sample, field, encoded_only=not self._changes_clips)
        stems = [clip.meta, *(other.meta for other in others.values())] if others else ()
        name, parts = field, {}
        try:
            window = self._rendering.crop(clip.meta, draw, stems)
            for name, other in others.items():
                parts[name] = other, self._rendering.crop(other.meta, draw, stems)
        except AudioError as error:
            raise undecodable(sample, name, error) from error
        return Row(id, sample, field, clip, window, parts)

    def _admit(
        self, results: Iterable[Row | ShardAudioError], context: Context, counts: bool
    ) -> Iterator[Row]:
        notes, suitable = context.memory.notes, set()
        for row in results:
            if not isinstance(row, Row):
                if context.run.handle(self._handler, row):
                    continue
                context.memory.stop()
                return
            stored = row.clip.meta.sample_rate, row.clip.meta.num_channels
            if stored not in suitable and (error := self._check_format(row, notes)):
                if not context.run.handle(self._handler, error):
                    context.memory.stop()
                    return
                if counts:
                    count_skip(notes, error)
                continue
            suitable.add(stored)
            if counts and "kept" in notes:
                notes["kept"] += 1
            yield row

    def _check_length(self, row: Row) -> None:
        rate = self._rendering.rate(row.clip.meta)
        if row.window.length > self._max_frames(rate):
            raise unsuitable(
                row.sample,
                row.field,
                f"it lasts {row.window.length / rate:.2f} s, more than a whole batch of "
                f"max_seconds={self._max_seconds}. Raise that, pass crop_seconds=, or filter with "
                "select_duration().",
            )

    def _check_format(self, row: Row, notes: dict[str, Any]) -> SampleError | None:
        """The first row that is admitted sets the rate and the channels."""
        own = Format(self._rendering.rate(row.clip.meta), self._rendering.channels(row.clip.meta))
        if "format" not in notes:
            notes.update(format=tuple(own), kept=0, skipped=0)
        if own != (first := Format(*notes["format"])):
            return mismatch(row, own, first, "earlier clips")
        if self._worker_formats is not None:
            self._worker_formats.agree(row, own)
        return None


def _collate(
    collator: Collator, rows: list[Row], run: Run, meanwhile: Callable[[], None] = lambda: None
) -> dict[str, Any] | Errors:
    """It also gives the batch its id, and counts it."""
    began, sums = time.perf_counter(), run.scope.tally.sums
    read_before = sums["reading"]
    result = collator.collate(rows, meanwhile)
    sums["decoding"] += time.perf_counter() - began - (sums["reading"] - read_before)
    if isinstance(result, dict):
        run.current = BatchId([row.id for row in rows])
        lengths, rate = [row.window.length for row in rows], result["sample_rate"]
        sums["batched_seconds"] += sum(lengths) / rate
        sums["padded_seconds"] += (max(lengths) * len(rows) - sum(lengths)) / rate
    return result


def _check_names(row: Row) -> None:
    if names := OUTPUTS.intersection(row.sample) - {row.field}:
        raise unsuitable(
            row.sample,
            row.field,
            f"its sample has a member named {min(names)!r}, like an output of audio_batches. Give "
            "that member another name with rename().",
        )
