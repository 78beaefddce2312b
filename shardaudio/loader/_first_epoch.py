"""Lets a new loader go on from the epochs that other loaders have read of its dataset."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from torch.utils.data import DataLoader

from ..pipeline._data_pipeline import DataPipeline
from ..pipeline._epoch import NextEpoch
from ..pipeline._mix import Mix
from ..pipeline._nesting import within

_of_other_datasets: dict[int, NextEpoch] = {}


def epoch_counters(loader: DataPipeline) -> list[NextEpoch]:
    """The loader's own, and one for each dataset that it reads."""
    counters = []
    for dataset in within(loader):
        if isinstance(dataset, DataPipeline):
            counters.append(dataset._next_epoch)
        elif id(dataset) in _of_other_datasets:
            counters.append(_of_other_datasets[id(dataset)])
    return counters


def count_epochs_of(dataset: Any) -> None:
    """A dataset that is not ours gets a counter for as long as it lives. A list cannot."""
    if isinstance(dataset, DataPipeline | DataLoader | Mix) or id(dataset) in _of_other_datasets:
        return
    with contextlib.suppress(TypeError):
        weakref.finalize(dataset, _of_other_datasets.pop, id(dataset))
        _of_other_datasets[id(dataset)] = NextEpoch()
