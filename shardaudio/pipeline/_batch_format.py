"""Keeps all batches at one sample rate and one number of channels."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch.utils.data

from ..errors import SampleError
from ._epoch import SharedNumbers
from ._faults import unsuitable
from ._random import make_key
from ._rows import Row


class Format(NamedTuple):
    rate: int
    channels: int


def mismatch(row: Row, own: Format, theirs: Format, others: str) -> SampleError:
    """`others` names the clips that have the format `theirs`."""
    if own.rate != theirs.rate:
        problem = (
            f"its sample rate is {own.rate} Hz, but {others} have {theirs.rate} Hz. Pass "
            "sample_rate= to resample them all."
        )
    else:
        problem = (
            f"it has {own.channels} channels, but {others} have {theirs.channels}. Pass mono=True "
            "to mix them all down."
        )
    return unsuitable(row.sample, row.field, problem)


def count_skip(notes: dict[str, Any], error: SampleError) -> None:
    """The first clip sets the format. If that clip is the odd one, most others would be lost."""
    if "kept" not in notes:  # A state that lacks the counts cannot tell which is the odd one.
        return
    notes["skipped"] += 1
    if notes["skipped"] > notes["kept"]:
        raise SampleError(
            f"{error.args[0]} A handler cannot skip this: {notes['skipped']:,} clips were left out "
            f"for their format, and only {notes['kept']:,} kept. To keep one format alone, filter "
            "with select().",
            url=error.url,
            member=error.member,
        )


class WorkerFormats(SharedNumbers):
    """The format of each worker's batches, where the other workers of any loader can see it."""

    _SLOTS = 64

    def __init__(self) -> None:
        super().__init__(3 * self._SLOTS)  # The loader's run, the rate and the channels.

    def agree(self, row: Row, own: Format) -> None:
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
            if their_run == run and Format(*theirs) != own:
                raise mismatch(row, own, Format(*theirs), "the clips of another worker")
