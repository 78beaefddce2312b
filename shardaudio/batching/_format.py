"""Keeps all batches at one sample rate and one number of channels."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import NamedTuple

import torch.utils.data

from ..decoding._errors import unsuitable
from ..engine._epoch import SharedNumbers
from ..engine._random import make_key
from ..engine._stage_state import StageState
from ..errors import SampleError
from ._rows import BatchRow


class BatchFormat(NamedTuple):
    rate: int
    channels: int


def mismatch(
    row: BatchRow, own: BatchFormat, theirs: BatchFormat, others: str, track: int = 0
) -> SampleError:
    """`others` names the clips that have the format `theirs`."""
    if own.rate != theirs.rate:
        problem = (
            f"its sample rate is {own.rate} Hz, but {others} have {theirs.rate} Hz. Pass "
            "sample_rate= to resample them all."
        )
    else:
        problem = (
            f"it has {own.channels} channels, but {others} have {theirs.channels}. Pass mono=True "
            "to mix them all down, or put channels() before it."
        )
    return unsuitable(row.sample, row.tracks[track].field, problem)


@dataclass
class FormatState(StageState):
    """The first clip of a pass sets the format."""

    format: tuple[int, ...] | None = None
    """The rate, and the channels of each padded tensor."""
    kept: int | None = None
    """Clips of that format. A state of version 1 did not count them."""
    skipped: int = 0

    def count_skip(self, error: SampleError) -> None:
        """If the first clip is the odd one, most others would be lost."""
        if self.kept is None:
            return
        self.skipped += 1
        if self.skipped > self.kept:
            raise SampleError(
                f"{error.args[0]} A handler cannot skip this: {self.skipped:,} clips were left out "
                f"for their format, and only {self.kept:,} kept. To keep one format alone, filter "
                "with select().",
                url=error.url,
                member=error.member,
            )


class WorkerFormats(SharedNumbers):
    """The format of each worker's batches, where the other workers of any loader can see it."""

    _SLOTS = 64

    def __init__(self) -> None:
        super().__init__(3 * self._SLOTS)  # The loader's run, the rate and the channels.

    def agree(self, row: BatchRow, own: BatchFormat) -> None:
        """Each writes before it reads, so at least one of two that differ sees the other."""
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            return
        # A DataLoader draws one base seed for all its workers whenever it starts them.
        run = make_key(os.getppid(), worker.seed - worker.id) >> 1
        slot = 3 * (worker.id % self._SLOTS)
        self.numbers[slot + 1 : slot + 3] = own
        self.numbers[slot] = run
        for slot in range(0, 3 * self._SLOTS, 3):
            their_run, *theirs = self.numbers[slot : slot + 3]
            if their_run == run and BatchFormat(*theirs) != own:
                raise mismatch(row, own, BatchFormat(*theirs), "the clips of another worker")
