"""Which shards are this process's, when several run one command."""

from __future__ import annotations

import argparse
from typing import NamedTuple

from .._problems import UsageError
from .._ranks import given_rank, launched_rank
from ..errors import RankError


def add_ranks(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, "(default: from torchrun's or Slurm's variables)"
    add("--rank", type=int, metavar="R", help=f"take every N-th shard from R on {default}")
    add("--world-size", type=int, metavar="N", help=f"the number of ranks {default}")


class CommandRank(NamedTuple):
    rank: int
    world_size: int

    def share(self, urls: list[str]) -> list[str]:
        return urls[self.rank :: self.world_size]

    def lines(self, urls: list[str]) -> list[str]:
        """What the report says of the share."""
        if self.world_size == 1:
            return []
        taken = f"{len(self.share(urls)):,} of {len(urls):,} shards"
        return [f"Rank {self.rank} of {self.world_size} took {taken}."]


def rank_of(args: argparse.Namespace) -> CommandRank:
    rank, size = args.rank, args.world_size
    if rank is None and size == 1:
        rank = 0
    try:
        return CommandRank(*(given_rank(rank, size) or launched_rank(with_slurm=True)))
    except RankError as error:
        raise UsageError(str(error)) from None
    except ValueError:
        raise UsageError(
            f"the rank is {rank} and the world size {size}. Give --rank R and --world-size N with "
            "0 <= R < N."
        ) from None
