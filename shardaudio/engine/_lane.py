"""Finds this process's lane, which is one worker of one rank, and who else would split its data."""

from __future__ import annotations

import inspect
import os
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from .._ranks import Rank, given_rank, launched_rank
from ..errors import RankError

Level = Literal["rank", "worker"]
"""What a splitter divides among."""


class Lane(NamedTuple):
    rank: int
    world_size: int
    worker: int
    num_workers: int


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _worker() -> tuple[int, int]:
    """This worker's number, and how many there are. As in webdataset, two variables come first."""
    if "WORKER" in os.environ and "NUM_WORKERS" in os.environ:
        return int(os.environ["WORKER"]), int(os.environ["NUM_WORKERS"])
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


class LaneFinder:
    """Knows the rank even in a spawned worker, where torch.distributed is not initialised."""

    def __init__(self, rank: int | None = None, world_size: int | None = None) -> None:
        self.given = given_rank(rank, world_size)
        self._inherited: Rank | None = None

    def find(self, in_group: Rank | None = None) -> Lane:
        """`in_group` is the rank in a loader's `group=`."""
        # Kubeflow sets RANK and WORLD_SIZE to a count of pods, so they come last.
        rank = self.given or in_group or self._in_world() or launched_rank()
        return Lane(*rank, *_worker())

    def _in_world(self) -> Rank | None:
        return (dist.get_rank(), dist.get_world_size()) if has_process_group() else self._inherited

    def __getstate__(self) -> dict[str, Any]:
        is_for_child = get_spawning_popen() is not None
        return {"given": self.given, "_inherited": self._in_world() if is_for_child else None}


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
