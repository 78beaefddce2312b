"""A row is a sample on its way into an audio batch, still encoded. This module decodes rows."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..audio._clip import Clip, Samples
from ..audio._render import FrameWindow, Rendering
from ..decoding._clips import GZIP_MAGIC
from ..decoding._decoder import Decoder
from ..decoding._errors import undecodable, unsuitable
from ..decoding._lazy import raw_members
from ..decoding._offsets import OFFSET, SPEED, offset_at
from ..engine._ids import Id
from ..errors import ShardAudioError
from ..stages._batched import SEED
from ._memory import BatchMemory, SharedBatchMemory
from ._padding import Padding, as_lengths, as_sequence, lengths_name, pad_sequences, repeat

_PER_CLIP = {OFFSET: 0.0, SPEED: 1.0}  # What a sample has that says nothing of these.
_NOT_MEMBERS = ("__local_path__", SEED)
_TURNS = 2  # of each thread at a batch. Every turn leaves some vector lanes idle at its end.
Errors = list[ShardAudioError | None]


class Track(NamedTuple):
    """An audio member of a sample, and the part of it that the batch gets."""

    field: str
    clip: Clip
    window: FrameWindow


@dataclass(slots=True)
class BatchRow:
    id: Id
    sample: dict[str, Any]
    tracks: Sequence[Track]
    """Those that go into padded tensors. The first is the batch's `audio`."""
    others: dict[str, Track]
    """The sample's other audio members, by field."""
    width: int
    """The frames that it needs in a batch."""


class Collator:
    def __init__(
        self,
        rendering: Rendering,
        padding: Padding,
        stems: Sequence[str],
        threads: int,
        in_shared_memory: bool,
    ) -> None:
        """`stems` names the tensors beside `audio`.

        `in_shared_memory` saves a worker from copying each batch there.
        """
        self._rendering, self._padding, self._stems = rendering, padding, stems
        kind = SharedBatchMemory if in_shared_memory else BatchMemory
        self._memories = [kind() for _ in range(1 + len(stems))]
        self._helpers = threads - 1
        self._pool = ThreadPoolExecutor(max(self._helpers, 1), "shardaudio")  # It starts on demand.
        self._decoder = Decoder([])

    def close(self) -> None:
        self._pool.shutdown()

    def collate(
        self, rows: Sequence[BatchRow], meanwhile: Callable[[], None]
    ) -> dict[str, Any] | Errors:
        """The batch, or, if any row fails, what each row's error is.

        If there are other threads, this one calls `meanwhile` before it joins them.
        """
        rendering, width = self._rendering, max(row.width for row in rows)
        tensors, outs = [], []
        for memory, track in zip(self._memories, rows[0].tracks, strict=True):
            tensor, out = memory.take((len(rows), rendering.channels(track.clip.meta), width))
            tensors.append(tensor[:, 0] if rendering.mono else tensor)
            outs.append(out)
        lengths = [[row.tracks[n].window.length for row in rows] for n in range(len(outs))]
        errors: Errors = [None] * len(rows)
        # Each thread takes the longest rows left. Padding comes last, in small steps, so that the
        # threads end together.
        order = sorted(range(len(rows)), key=lengths[0].__getitem__, reverse=True)
        step = max(len(rows) // (_TURNS * (self._helpers + 1)), 1) if self._helpers else len(rows)
        turns = iter([order[start : start + step] for start in range(0, len(rows), step)])

        tails = (
            out[index, :, length:]
            for out, of_track in zip(outs, lengths, strict=True)
            for index, length in enumerate(of_track)
            if length < width
        )
        unpadded = iter(list(tails))

        def work() -> None:
            for indices in turns:
                self._render(rows, indices, outs, errors)
            for tail in unpadded:
                tail.fill(0)

        jobs = [self._pool.submit(work) for _ in range(self._helpers)]
        if jobs:
            meanwhile()
        columns, label_errors = self._columns(rows)
        batch = {
            "audio": tensors[0],
            "lengths": as_lengths(lengths[0]),
            "sample_rate": rendering.rate(rows[0].tracks[0].clip.meta),
            **columns,
        }
        for name, tensor, of_stem in zip(self._stems, tensors[1:], lengths[1:], strict=True):
            batch |= {name: tensor, lengths_name(name): as_lengths(of_stem)}
        work()
        for job in jobs:
            job.result()
        if label_errors or any(errors):
            return [error or label_errors.get(index) for index, error in enumerate(errors)]
        if self._padding.mode == "repeat":
            for out, (index, row) in itertools.product(outs, enumerate(rows)):
                # With the longest one's period, stems stay in step.
                repeat(out[index], max(track.window.length for track in row.tracks))
        return batch

    def _render(
        self, rows: Sequence[BatchRow], indices: list[int], outs: list[Samples], errors: Errors
    ) -> None:
        parts = []
        for index in indices:
            for (_, clip, window), out in zip(rows[index].tracks, outs, strict=True):
                parts.append((clip, window, out[index, :, : window.length]))
        for number, error in self._rendering.render_all(parts).items():
            index, track = indices[number // len(outs)], number % len(outs)
            errors[index] = undecodable(rows[index].sample, rows[index].tracks[track].field, error)

    def _columns(
        self, rows: Sequence[BatchRow]
    ) -> tuple[dict[str, Any], dict[int, ShardAudioError]]:
        """The other members, decoded, and the errors by row."""
        columns: dict[str, Any] = {"__key__": [None] * len(rows)}
        errors: dict[int, ShardAudioError] = {}
        for index, row in enumerate(rows):
            skipped = [*_NOT_MEMBERS]
            for track in row.tracks:
                skipped.append(track.field)
            for field, value in raw_members(row.sample).items():
                if field in skipped:
                    continue
                if field not in columns:
                    columns[field] = [_PER_CLIP.get(field)] * len(rows)
                try:
                    columns[field][index] = (
                        value if type(value) is str else self._decode_member(row, field, value)
                    )
                except Exception as error:
                    errors[index] = undecodable(row.sample, field, error)
                    break
        if self._rendering.crop_seconds:
            firsts = ((row.sample, row.tracks[0]) for row in rows)
            columns[OFFSET] = [offset_at(s, t.window.start, t.clip.meta) for s, t in firsts]
        for name, pad_value in self._padding.values.items():
            sequences = _sequences(rows, name, columns.get(name, [None] * len(rows)), errors)
            if not errors:
                columns[name] = pad_sequences(sequences, pad_value)
                columns[lengths_name(name)] = as_lengths([len(each) for each in sequences])
        return columns, errors

    def _decode_member(self, row: BatchRow, field: str, value: Any) -> Any:
        if field in row.others:
            _, clip, window = row.others[field]
            samples = self._rendering.render(clip, window)
            return torch.from_numpy(samples), self._rendering.rate(clip.meta)
        if not isinstance(value, bytes) or field.startswith("__"):
            return value
        if field.endswith(".gz") and not value.startswith(GZIP_MAGIC):
            return value  # An earlier decode() has unpacked it, and found no decoder for the rest.
        return self._decoder.decode1(field, value)


def _sequences(
    rows: Sequence[BatchRow], name: str, values: list[Any], errors: dict[int, ShardAudioError]
) -> list[torch.Tensor]:
    """The values of a member that is to be padded, as tensors. Those that fail add to `errors`."""
    sequences, shape = [], None
    for index, (row, value) in enumerate(zip(rows, values, strict=True)):
        sequence = as_sequence(value)
        if sequence is None:
            found = "the sample lacks it" if value is None else f"it is {reprlib.repr(value)}"
            problem = f"{found}. Make it a list, an array or a tensor of numbers with map()"
        elif len(sequence) and shape not in (None, sequence.shape[1:]):
            problem = (
                f"its shape is {list(sequence.shape)}, unlike earlier ones'. Only the first "
                "dimension may differ, so put time there"
            )
        else:
            sequences.append(sequence)
            shape = sequence.shape[1:] if len(sequence) else shape
            continue
        error = unsuitable(row.sample, name, f"pad_values names this member, but {problem}.")
        errors.setdefault(index, error)
    return sequences
