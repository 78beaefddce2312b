"""Finds this process's rank in a job, from arguments or from a launcher's variables."""

from __future__ import annotations

import os

from .errors import RankError

Rank = tuple[int, int]
"""A rank and the world size."""


def given_rank(rank: int | None, world_size: int | None) -> Rank | None:
    """Check a rank that the user has passed. None if neither argument is set."""
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(
            "Give both rank and world_size, with 0 <= rank < world_size, or neither; "
            f"not rank={rank} and world_size={world_size}."
        )
    return int(rank), int(world_size)


def launched_rank(*, with_slurm: bool = False) -> Rank:
    """The rank that torchrun's variables state, or else 0 of 1.

    Args:
        with_slurm: Also believe Slurm's variables. The library must not: the tasks of an `srun`
            may be separate trainings, which each need all the data.
    """
    names = [("RANK", "WORLD_SIZE")]
    if with_slurm and not _is_batch_script():
        names += [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("SLURM_PROCID", "SLURM_NTASKS")]
    for rank_name, size_name in names:
        rank, size = os.environ.get(rank_name, "").strip(), os.environ.get(size_name, "").strip()
        if not (rank and size):
            continue
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise RankError(
                f"the variable {rank_name} is {rank!r} and {size_name} is {size!r}. Set them so "
                f"that 0 <= {rank_name} < {size_name}, or unset them."
            )
        return int(rank), int(size)
    return 0, 1


def _is_batch_script() -> bool:
    """sbatch gives its script a task's variables too, though that runs once, outside any step."""
    is_in_step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")
    return os.environ.get("ENVIRONMENT") == "BATCH" and not is_in_step
