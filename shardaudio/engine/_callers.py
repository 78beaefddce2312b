"""Finds a framework among the callers, for what it does to a dataset without telling it."""

from __future__ import annotations

import inspect
from typing import Any

import torch.distributed as dist

from ..errors import RankError
from ._lane import has_process_group


def calling_object(*class_names: str, package: str) -> Any:
    """The nearest object of one of these classes of `package` whose method is running, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        if package in str(frame.f_globals.get("__name__")).partition(".")[0]:
            candidate = frame.f_locals.get("self")
            if type(candidate).__name__ in class_names:
                return candidate
        frame = frame.f_back
    return None


def refuse_second_split() -> None:
    """Accelerate takes a rank's share for all the data, and would split it again."""
    if not has_process_group() or dist.get_world_size() == 1:
        return
    splitter = calling_object("DataLoaderDispatcher", "IterableDatasetShard", package="accelerate")
    if splitter is not None:
        raise RankError(
            "This data is split among the ranks, and Accelerate would split it again, which loses "
            "most of it. For Hugging Face's Trainer, write class T(shardaudio.TrainerMixin, "
            "Trainer). In a loop of your own, leave this loader out of prepare(), or give it a "
            "WebDataset(..., nodesplitter=None, seed=0) without a WebLoader."
        )
