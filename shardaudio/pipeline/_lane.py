"""A lane is one worker of one rank."""

from __future__ import annotations

from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import torch.distributed as dist
from webdataset.utils import pytorch_worker_info

Rank = tuple[int, int]
"""A rank and the world size."""


class Lane(NamedTuple):
    rank: int
    world_size: int
    worker: int
    num_workers: int


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class LaneFinder:
    """Knows the rank even in a spawned worker, where torch.distributed is not initialised."""

    def __init__(self, rank: int | None = None, world_size: int | None = None) -> None:
        self.given: Rank | None = None
        self._inherited: Rank | None = None
        if rank is not None or world_size is not None:
            if rank is None or world_size is None or not 0 <= rank < world_size:
                raise ValueError(
                    "Give both rank and world_size, with 0 <= rank < world_size, or neither; "
                    f"not rank={rank} and world_size={world_size}."
                )
            self.given = int(rank), int(world_size)

    def find(self, in_group: Rank | None = None) -> Lane:
        """`in_group` is the rank in a loader's `group=`."""
        rank, world_size, worker, num_workers = pytorch_worker_info()
        # Kubeflow sets RANK and WORLD_SIZE to a count of pods, so they come last.
        rank, world_size = self.given or in_group or self._in_world() or (rank, world_size)
        return Lane(rank, world_size, worker, num_workers)

    def _in_world(self) -> Rank | None:
        return (dist.get_rank(), dist.get_world_size()) if has_process_group() else self._inherited

    def __getstate__(self) -> dict[str, Any]:
        is_for_child = get_spawning_popen() is not None
        return {"given": self.given, "_inherited": self._in_world() if is_for_child else None}
