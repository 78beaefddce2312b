"""What a loader needs to know of the datasets and loaders that it reads."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from torch.utils.data import DataLoader

from ..batching._audio_batches import AudioBatches
from ..engine._epoch import NextEpoch
from ..runner._mix import Mix
from ..runner._pipeline import Pipeline
from ..runner._source import within
from ..stages._rsample import RandomSample
from ..stages._shard_lists import ResampledShards
from ..stages._shuffle import Shuffle
from ._workers import WorkerLoader

_of_other_datasets: dict[int, NextEpoch] = {}


def yields_audio_batches(dataset: Any) -> bool:
    stages = getattr(dataset, "pipeline", None) or getattr(dataset, "datasets", None)
    return isinstance(stages, list | tuple) and any(
        isinstance(stage, AudioBatches) or yields_audio_batches(stage) for stage in stages
    )


def has_untracked_loader(loader: Pipeline) -> bool:
    """Whether another library's workers read a dataset in an order that no replay can repeat."""
    others = (each for each in within(loader) if isinstance(each, DataLoader) and each.num_workers)
    return any(
        isinstance(dataset, Pipeline)
        and not dataset._epoch_choice().time
        and any(isinstance(stage, _RANDOM) for stage in dataset.pipeline)
        for other in others
        if not isinstance(other, WorkerLoader)
        for dataset in within(other)
    )


_RANDOM = Mix, RandomSample, ResampledShards, Shuffle


def epoch_counters(loader: Pipeline) -> list[NextEpoch]:
    """Its own, and one for each dataset, so that it goes on from what other loaders have read."""
    counters = []
    for dataset in within(loader):
        if isinstance(dataset, Pipeline):
            counters.append(dataset._next_epoch)
        elif id(dataset) in _of_other_datasets:
            counters.append(_of_other_datasets[id(dataset)])
    return counters


def count_epochs_of(dataset: Any) -> None:
    """A dataset that is not ours gets a counter for as long as it lives. A list cannot."""
    if isinstance(dataset, Pipeline | DataLoader | Mix) or id(dataset) in _of_other_datasets:
        return
    with contextlib.suppress(TypeError):
        weakref.finalize(dataset, _of_other_datasets.pop, id(dataset))
        _of_other_datasets[id(dataset)] = NextEpoch()
