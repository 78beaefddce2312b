"""Deals shards, or whatever else flows, to ranks and workers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import webdataset

from ..errors import RankError
from ._deal import SPAN, Deal, Span, cannot_redeal, hand_of
from ._ids import Id
from ._random import shuffled
from ._read import ReadShards
from ._shard_lists import SimpleShardList
from ._shuffle import Shuffle
from ._slice import take_slice
from ._snapshot import Snapshot
from ._stage import Context, Selector

Pair = tuple[Id, Any]


class Split(Selector):
    """Lanes that divide a shuffled list must agree on its order, which so may never change.

    Each of them therefore shuffles its own share again.
    """

    remembers = True
    splits: str

    def __init__(self, level: str, is_asked_for: bool = True) -> None:
        self.splits = level
        self._is_asked_for = is_asked_for

    def describe(self) -> str:
        return f"split by {self.splits}"

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        run = context.run
        hand, hands = self._hand(context)
        if hands > 1 and not (self._is_asked_for or run.scope.may_split):
            raise _unasked(hands)
        if hands > 1 and (_may_divide_shards(context) or _is_whole_list(context)):
            return run.feed(self.deal(list(run.pair(source)), context))
        return take_slice(source, context.memory, slice(hand, None, hands))

    def deal(self, pairs: Sequence[Pair], context: Context) -> Sequence[Pair]:
        """What `apply` gives, at a cost that follows the hand and not the list."""
        scope, (hand, hands) = context.run.scope, self._hand(context)
        has_own_seed = getattr(context.before[0], "seed", None) is not None
        is_shuffled = has_own_seed or any(isinstance(stage, Shuffle) for stage in context.before)
        is_by_rank = self.splits == "rank" and scope.version > 1 and hands > 1
        if is_by_rank and has_own_seed:  # Ranks may have given the list different seeds.
            by_url = sorted(pairs, key=lambda pair: str(_as_shard(pair[1]).get("url")))
            pairs = shuffled(by_url, scope.deal_key("list"))
        own = hand_of(pairs, hand, hands, _share if _may_divide_shards(context) else None)
        if is_shuffled and (is_by_rank or scope.further):
            seeds = [str(getattr(stage, "seed", None)) for stage in context.before]
            return shuffled(own, context.key("share", *seeds, context.own_lane()))
        return own

    def redeal(self, memories: Sequence[Snapshot], deal: Deal) -> list[Snapshot]:
        raise cannot_redeal("a splitter divides samples. Put it before tarfile_to_samples")

    def _hand(self, context: Context) -> tuple[int, int]:
        scope, lane = context.run.scope, context.run.lane
        if scope.is_unsplit or self.splits in scope.split_later:
            return 0, 1
        if self.splits == "rank":
            return (lane.rank + scope.turn) % lane.world_size, lane.world_size
        return lane.worker, lane.num_workers


def _unasked(world_size: int) -> RankError:
    return RankError(
        f"There are {world_size} ranks, and this dataset was not told how they share it. Write:\n"
        "- to train: shardaudio.WebLoader(dataset, steps=N)\n"
        "- to evaluate on all ranks: shardaudio.WebLoader(dataset, even='pad')\n"
        "- for Hugging Face's Trainer: such loaders, and shardaudio.TrainerMixin\n"
        "- to read everything on this rank, as when rank 0 evaluates alone or Accelerate's "
        "prepare() splits the batches: WebDataset(..., nodesplitter=None, seed=0)\n"
        "- for ranks that never wait for each other, as in inference: WebDataset(..., "
        "nodesplitter=shardaudio.split_by_node), or rank= and world_size="
    )


def _may_divide_shards(context: Context) -> bool:
    """Only our reader knows to read part of a shard. Any other would read it whole in each lane."""
    others = (stage for stage in context.after if not isinstance(stage, Split | Shuffle))
    is_listed = isinstance(context.before[0], SimpleShardList)
    is_shard = not any(isinstance(stage, ReadShards) for stage in context.before)
    return is_listed and is_shard and isinstance(next(others, None), ReadShards)


def _is_whole_list(context: Context) -> bool:
    source, *stages = context.before
    is_listed = isinstance(source, list | webdataset.SimpleShardList)
    return is_listed and all(isinstance(stage, Split | Shuffle) for stage in stages)


def _as_shard(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"url": value}


def _share(pair: Pair, number: int, shares: int) -> Pair:
    shard = _as_shard(pair[1])
    return pair[0], {**shard, SPAN: shard.get(SPAN, Span()).share(number, shares)}


def split_if_steps_are_equal(source: Iterable[Any]) -> Iterator[Any]:
    """The default `nodesplitter`. Our own pipelines run it as a `Split`, and never call it."""
    shards: Iterator[Any] = webdataset.single_node_only(source)
    return shards


_SPLITTERS = [
    (webdataset.split_by_node, Split("rank")),
    (split_if_steps_are_equal, Split("rank", is_asked_for=False)),
    (webdataset.split_by_worker, Split("worker")),
]


def own_splitter(stage: object) -> Split | None:
    """Our stage for a splitter function."""
    return next((split for function, split in _SPLITTERS if stage is function), None)


def has_splitter(stages: Iterable[object], level: str) -> bool:
    return any(split.splits == level for split in map(own_splitter, stages) if split)
