"""Padded batches of audio, decoded straight into the batch."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch.utils.data
from webdataset import reraise_exception

from .._arguments import check_count, check_seconds
from ..audio._clip import AudioMetaData, Clip
from ..audio._render import Rendering
from ..decoding._clips import find_field, open_field, open_other_clips
from ..decoding._errors import require_dict, undecodable, unsuitable
from ..engine._ids import BatchId, Id
from ..engine._random import draw_for
from ..engine._scope import Handler
from ..engine._stage import Context, StatefulStage
from ..errors import AudioError, SampleError, ShardAudioError
from ..stages._batched import SEED, recall_batches
from ._buckets import BucketState, ByDuration, InOrder
from ._format import BatchFormat, FormatState, WorkerFormats, mismatch
from ._padding import Padding, PadMode, lengths_name
from ._prefetch import Prefetcher
from ._rows import BatchRow, Collator, Errors, Track


class AudioBatches(StatefulStage[FormatState]):
    """Decode clips straight into padded batches. It takes encoded or decoded samples.

    A batch is a dict of `audio` (float32: [B, T] if `mono`, else [B, C, T]), `lengths`,
    `sample_rate`, and a list for `__key__`, `__url__` and each other member, decoded. Its
    `__seed__` is for random draws on the batch that are to be the same after a resume.

    Args:
        batch_size: Rows in a batch. Alone, it keeps the order. With `max_seconds` it is a cap.
        max_seconds: Caps rows times the longest row, and groups clips of like duration.
        sample_rate: Resample every clip to this rate.
        mono: Average the channels.
        crop_seconds: Take a random window of this length from a longer clip.
        field: Which member is the clip, such as "flac;wav". By default, the only audio. Of a list
            of stems, the first is `audio`, and each other is a padded tensor under its own name.
        pad_seconds: Make every batch this wide. A longer clip is an error, unless it is cropped.
        pad_mode: Pad a clip with "zeros", or "repeat" it.
        pad_values: Members to make padded tensors of, each with its value for padding, as in
            `{"labels": -100}`. Their lengths are then under "labels_lengths" and so on.
        buffer_size: How many clips are sorted at a time for `max_seconds`.
        drop_last: Drop a pass's last batch if it is not full.
        threads: Decode a batch's rows in so many threads.
        handler: Gets the error for a clip that does not decode or fit. The batch is filled up.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        *,
        max_seconds: float | None = None,
        sample_rate: int | None = None,
        mono: bool = False,
        crop_seconds: float | None = None,
        field: str | Sequence[str] | None = None,
        pad_seconds: float | None = None,
        pad_mode: PadMode = "zeros",
        pad_values: Mapping[str, float] | None = None,
        buffer_size: int = 1000,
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
        self._padding = Padding(pad_seconds, pad_mode, pad_values or {})
        if pad_seconds and max_seconds and pad_seconds > max_seconds:
            raise ValueError(f"One row of {pad_seconds} s is more than max_seconds={max_seconds}.")
        self._field, *self._stems = _fields_in(field)
        padded = (*self._stems, *self._padding.values)
        self._outputs = frozenset(["audio", "lengths", "sample_rate", *map(lengths_name, padded)])
        self._buffer_size = buffer_size
        self.drop_last = drop_last
        self._threads = threads or 1
        self._handler = handler
        self._worker_formats = None if sample_rate and mono else WorkerFormats()

    def describe(self) -> str:
        rendering = self._rendering
        settings = {
            "batch_size": self._batch_size,
            "max_seconds": self._max_seconds and float(self._max_seconds),
            "buffer_size": self._max_seconds and self._buffer_size,
            "sample_rate": rendering.sample_rate,
            "mono": rendering.mono,
            "crop_seconds": rendering.crop_seconds and float(rendering.crop_seconds),
            "field": [self._field, *self._stems] if self._stems else self._field,
            "pad_seconds": self._padding.seconds and float(self._padding.seconds),
            "drop_last": self.drop_last,
        }
        return f"audio_batches({', '.join(f'{k}={v}' for k, v in settings.items() if v)})"

    def new_state(self) -> FormatState:
        return FormatState() if self._max_seconds is None else BucketState(room=self._buffer_size)

    def iterate(self, inputs: Iterator[Any], state: FormatState, context: Context) -> Iterator[Any]:
        opened = Prefetcher(inputs, lambda samples: self._open(samples, context), context)
        batches = self._group(self._admit(opened, context, counts=True), state, context)
        leaves_worker = not context.after and torch.utils.data.get_worker_info() is not None
        with self._collator(leaves_worker) as collator:
            for rows in batches:
                in_work = ((row.id, row) for row in rows)
                prefetch = functools.partial(opened.fill, batches.room(), in_work)
                result = _collate(collator, rows, context, prefetch)
                if isinstance(result, dict):
                    rows.clear()  # The next rows can then take their memory.
                    yield result
                    continue
                sound = []
                for row, error in zip(rows, result, strict=True):
                    if error is None:
                        sound.append(row)
                    elif not context.handle(self._handler, error):
                        state.stop()
                        for buffer in state.buffers().values():
                            buffer.replace()
                        if sound and not self.drop_last:
                            yield _collate(collator, sound, context)
                        return
                batches.put_back(sound)

    def as_held(self, inputs: Iterator[Any], context: Context) -> Iterator[BatchRow]:
        """These samples were counted when they first came."""
        return self._admit(self._open(inputs, context), context, counts=False)

    def recall(self, context: Context, ids: Sequence[Id]) -> Iterator[Any]:
        def recall_rows(members: Sequence[Id]) -> Iterator[BatchRow]:
            return self.as_held(context.recall_inputs(members), context)

        with self._collator(leaves_worker=False) as collator:
            for rows in recall_batches(context, ids, recall_rows):
                batch_id = context.current_id
                result = _collate(collator, rows, context)
                if not isinstance(result, dict):
                    raise next(filter(None, result))  # They decoded when the state was saved.
                context.current_id = batch_id
                yield result

    def _collator(self, leaves_worker: bool) -> contextlib.closing[Collator]:
        return contextlib.closing(
            Collator(self._rendering, self._padding, self._stems, self._threads, leaves_worker)
        )

    def _group(
        self, rows: Iterator[BatchRow], state: FormatState, context: Context
    ) -> InOrder | ByDuration:
        if not isinstance(state, BucketState):
            return InOrder(rows, self._batch_size or 1, self.drop_last)
        key = context.pass_key("buckets", shared_by=context.shared_by())
        limits = self._max_frames, self._batch_size, self._buffer_size
        return ByDuration(rows, *limits, self.drop_last, key, state)

    def _max_frames(self, row: BatchRow) -> int:
        """Of a batch that this row is in."""
        rate, seconds = self._rate(row), self._max_seconds or 0
        if pad_seconds := self._padding.seconds:  # Its frames may have been rounded up.
            return int(seconds / pad_seconds + 1e-6) * self._padding.frames(rate)
        return max(int(seconds * rate + 1e-6), 1)

    def _rate(self, row: BatchRow) -> int:
        return self._rendering.rate(row.tracks[0].clip.meta)

    def _open(
        self, inputs: Iterator[Any], context: Context
    ) -> Iterator[BatchRow | ShardAudioError]:
        key = context.key("crop")
        for sample in inputs:
            yield self._open_sample(sample, context.current_id, key)

    def _open_sample(self, sample: Any, id: Id, key: int) -> BatchRow | ShardAudioError:
        require_dict(sample, "audio_batches")
        draw = draw_for(key, id) if self._rendering.crop_seconds else 0.0
        try:
            row = self._make_row(sample, id, draw)
            if not self._outputs.isdisjoint(sample):
                self._check_names(row)
            if self._max_seconds is not None:
                self._check_length(row)
                for track in (*row.tracks, *row.others.values()):
                    track.clip.shrink()
        except ShardAudioError as error:
            return error
        return row

    def _make_row(self, sample: dict[str, Any], id: Id, draw: float) -> BatchRow:
        field = find_field(sample, self._field)
        if self._field is None:  # A sample with several clips was then refused.
            track = self._track(sample, field, open_field(sample, field), draw, ())
            return BatchRow(id, sample, (track,), {}, self._fit(sample, track))
        fields = [field, *(find_field(sample, name) for name in self._stems)]
        clips = {field: open_field(sample, field) for field in fields}
        clips |= open_other_clips(sample, fields, encoded_only=not self._changes_clips)
        metas = [clip.meta for clip in clips.values()] if len(clips) > 1 else ()
        tracks = {name: self._track(sample, name, clips[name], draw, metas) for name in clips}
        padded = [tracks[field] for field in fields]
        others = {field: track for field, track in tracks.items() if field not in fields}
        # A window is whole frames of one stem, so at another rate it may be a little longer.
        rates = {track.clip.meta.sample_rate for track in padded}
        slack_seconds = 2 / min(rates) if len(rates) > 1 else 0
        width = max(self._fit(sample, track, slack_seconds) for track in padded)
        return BatchRow(id, sample, padded, others, width)

    def _track(
        self,
        sample: dict[str, Any],
        field: str,
        clip: Clip,
        draw: float,
        stems: Sequence[AudioMetaData],
    ) -> Track:
        try:
            return Track(field, clip, self._rendering.crop(clip.meta, draw, stems))
        except AudioError as error:
            raise undecodable(sample, field, error) from error

    def _fit(self, sample: dict[str, Any], track: Track, slack_seconds: float = 0) -> int:
        """The width that the track needs."""
        window, meta, padding = track.window, track.clip.meta, self._padding
        if not padding.seconds:
            return window.length
        width = padding.frames(self._rendering.rate(meta))
        # Resampling rounds up, which must not make a window of just that duration too long.
        most = padding.frames(meta.sample_rate) + slack_seconds * meta.sample_rate
        if window.length > width and window.count > most:
            raise unsuitable(
                sample,
                track.field,
                f"it lasts {window.count / meta.sample_rate:g} s, more than pad_seconds="
                f"{padding.seconds}. Raise that, crop with crop_seconds= or windows(), or filter "
                "with select_duration().",
            )
        window.length = min(window.length, width)
        return width

    def _admit(
        self, results: Iterable[BatchRow | ShardAudioError], context: Context, counts: bool
    ) -> Iterator[BatchRow]:
        """The rows that fit the format. Errors go to the handler."""
        state, suitable = self.state_of(context), None
        for row in results:
            if not isinstance(row, BatchRow):
                if context.handle(self._handler, row):
                    continue
                state.stop()
                return
            stored = []
            for _, clip, _ in row.tracks:
                stored.append((clip.meta.sample_rate, clip.meta.num_channels))
            if stored != suitable and (error := self._check_format(row, state)):
                if not context.handle(self._handler, error):
                    state.stop()
                    return
                if counts:
                    state.count_skip(error)
                continue
            suitable = stored
            if counts and state.kept is not None:
                state.kept += 1
            yield row

    def _check_length(self, row: BatchRow) -> None:
        if row.width > self._max_frames(row):
            raise unsuitable(
                row.sample,
                row.tracks[0].field,
                f"it lasts {row.width / self._rate(row):.2f} s, more than a whole batch of "
                f"max_seconds={self._max_seconds}. Raise that, pass crop_seconds=, or filter with "
                "select_duration().",
            )

    def _check_names(self, row: BatchRow) -> None:
        if names := self._outputs.intersection(row.sample) - {row.tracks[0].field}:
            raise unsuitable(
                row.sample,
                row.tracks[0].field,
                f"its sample has a member named {min(names)!r}, like an output of audio_batches. "
                "Give that member another name with rename().",
            )

    def _check_format(self, row: BatchRow, state: FormatState) -> SampleError | None:
        """The first row that is admitted sets the rate and the channels."""
        rendering, metas = self._rendering, (track.clip.meta for track in row.tracks)
        own = [BatchFormat(rendering.rate(meta), rendering.channels(meta)) for meta in metas]
        for track, format in enumerate(own):
            if format.rate != own[0].rate:
                return mismatch(row, format, own[0], "the other stems", track)
        if state.format is None:
            state.format, state.kept = (own[0].rate, *(format.channels for format in own)), 0
        rate, *channels = state.format
        for track, format in enumerate(own):
            if format != (first := BatchFormat(rate, channels[track])):
                return mismatch(row, format, first, "earlier clips", track)
        if self._worker_formats is not None:
            self._worker_formats.agree(row, own[0])
        return None


def _fields_in(field: str | Sequence[str] | None) -> Sequence[Any]:
    if field is None or isinstance(field, str):
        return [field]
    names = list(field) if isinstance(field, Sequence) else []
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ValueError(f"field must be a member's name, or a list of different ones: {field!r}")
    return names


def _collate(
    collator: Collator,
    rows: list[BatchRow],
    context: Context,
    meanwhile: Callable[[], None] = lambda: None,
) -> dict[str, Any] | Errors:
    """It also gives the batch its id and its seed, and counts it."""
    began, sums = time.perf_counter(), context.stats.sums
    read_before = sums["reading"]
    result = collator.collate(rows, meanwhile)
    sums["decoding"] += time.perf_counter() - began - (sums["reading"] - read_before)
    if isinstance(result, dict):
        context.current_id = BatchId([row.id for row in rows])
        # Its first row is in no other batch, and hashing all rows' ids shows with short clips.
        salt = "batch", context.lane_salt(), context.earlier_passes, rows[0].id
        result[SEED] = context.pass_key(*salt, shared_by=context.shared_by()) >> 32
        frames, rate = sum(result["lengths"].tolist()), result["sample_rate"]
        sums["batched_seconds"] += frames / rate
        sums["padded_seconds"] += (result["audio"].shape[-1] * len(rows) - frames) / rate
    return result
