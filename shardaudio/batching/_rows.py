"""A row is a sample on its way into an audio batch, still encoded. This module decodes rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..audio._clip import Clip, Samples
from ..audio._render import FrameWindow, Rendering
from ..decoding._clips import GZIP_MAGIC
from ..decoding._decoder import Decoder
from ..decoding._errors import DecodingError, undecodable
from ..decoding._lazy import raw_members
from ..engine._ids import Id
from ._memory import BatchMemory, SharedBatchMemory

OUTPUTS = frozenset(["audio", "lengths", "sample_rate"])
_NOT_MEMBERS = ("__url__", "__local_path__")
_TURNS = 2  # of each thread at a batch. Every turn leaves some vector lanes idle at its end.
Errors = list[DecodingError | None]


@dataclass(slots=True)
class BatchRow:
    id: Id
    sample: dict[str, Any]
    field: str
    clip: Clip
    window: FrameWindow
    others: dict[str, tuple[Clip, FrameWindow]]
    """The sample's other audio members, by field."""


class Collator:
    def __init__(self, rendering: Rendering, threads: int, in_shared_memory: bool) -> None:
        """`in_shared_memory` saves a worker from copying each batch there."""
        self._rendering = rendering
        self._memory = SharedBatchMemory() if in_shared_memory else BatchMemory()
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
        meta, lengths = rows[0].clip.meta, [row.window.length for row in rows]
        audio, out = self._memory.take((len(rows), self._rendering.channels(meta), max(lengths)))
        errors: Errors = [None] * len(rows)
        # Each thread takes the longest rows left. Padding comes last, in small steps, so that the
        # threads end together.
        order = sorted(range(len(rows)), key=lengths.__getitem__, reverse=True)
        step = max(len(rows) // (_TURNS * (self._helpers + 1)), 1) if self._helpers else len(rows)
        turns = iter([order[start : start + step] for start in range(0, len(rows), step)])
        unpadded = iter([i for i in reversed(order) if lengths[i] < lengths[order[0]]])

        def work() -> None:
            for indices in turns:
                self._render(rows, indices, out, errors)
            for index in unpadded:
                out[index, :, lengths[index] :].fill(0)

        jobs = [self._pool.submit(work) for _ in range(self._helpers)]
        if jobs:
            meanwhile()
        columns, label_errors = self._columns(rows)
        batch = {
            "audio": audio[:, 0] if self._rendering.mono else audio,
            "lengths": torch.from_numpy(np.array(lengths, np.int64)),
            "sample_rate": self._rendering.rate(meta),
            **columns,
        }
        work()
        for job in jobs:
            job.result()
        if label_errors or any(errors):
            return [error or label_errors.get(index) for index, error in enumerate(errors)]
        return batch

    def _render(
        self, rows: Sequence[BatchRow], indices: list[int], out: Samples, errors: Errors
    ) -> None:
        parts = []
        for index in indices:
            row = rows[index]
            parts.append((row.clip, row.window, out[index, :, : row.window.length]))
        for number, error in self._rendering.render_all(parts).items():
            row = rows[indices[number]]
            errors[indices[number]] = undecodable(row.sample, row.field, error)

    def _columns(
        self, rows: Sequence[BatchRow]
    ) -> tuple[dict[str, list[Any]], dict[int, DecodingError]]:
        """The other members, decoded, and the errors by row."""
        columns: dict[str, list[Any]] = {"__key__": [None] * len(rows)}
        errors = {}
        for index, row in enumerate(rows):
            for field, value in raw_members(row.sample).items():
                if field == row.field or field in _NOT_MEMBERS:
                    continue
                if field not in columns:
                    columns[field] = [None] * len(rows)
                try:
                    columns[field][index] = (
                        value if type(value) is str else self._decode_member(row, field, value)
                    )
                except Exception as error:
                    errors[index] = undecodable(row.sample, field, error)
                    break
        return columns, errors

    def _decode_member(self, row: BatchRow, field: str, value: Any) -> Any:
        if field in row.others:
            clip, window = row.others[field]
            samples = self._rendering.render(clip, window)
            return torch.from_numpy(samples), self._rendering.rate(clip.meta)
        if not isinstance(value, bytes) or field.startswith("__"):
            return value
        if field.endswith(".gz") and not value.startswith(GZIP_MAGIC):
            return value  # An earlier decode() has unpacked it, and found no decoder for the rest.
        return self._decoder.decode1(field, value)
