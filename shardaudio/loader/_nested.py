"""What a loader needs to know of the datasets and loaders that it reads."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from ..batching._audio_batches import AudioBatches
from ..engine._nesting import within
from ..runner._mix import Mix
from ..runner._pipeline import Pipeline
from ..stages._rsample import RandomSample
from ..stages._shard_lists import ResampledShards
from ..stages._shuffle import Shuffle
from ._workers import WorkerLoader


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
