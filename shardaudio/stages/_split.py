"""Divides shards, or whatever else flows, among ranks and workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import webdataset

from ..engine._ids import Id
from ..engine._lane import Level, refuse_second_split
from ..engine._random import shuffled
from ..engine._stage import Context, Splitter, StatefulStage
from ..errors import RankError
from ..reading._span import SPAN, Span
from ._read import ReadShards
from ._shard_lists import SimpleShardList, as_shard
from ._shuffle import Shuffle
from ._slice import SliceState, take_slice

T = TypeVar("T")
Pair = tuple[Id, Any]


def share_of(
    items: Sequence[T], index: int, count: int, divide: Callable[[T, int, int], T] | None
) -> Sequence[T]:
    """Share `index` of `count`, if the items go to the shares in turn.

    With fewer items than shares, several shares have the same item. `divide(item, number, parts)`
    then gives each its part of it.
    """
    if divide is None or not 0 < len(items) < count:
        return items[index::count]
    number, item_index = divmod(index, len(items))
    parts = len(range(item_index, count, len(items)))
    return [divide(items[item_index], number, parts)]


class Split(StatefulStage[SliceState], Splitter):
    """Keeps this rank's share of its inputs, or this worker's.

    Lanes that divide a shuffled list must agree on its order, which therefore may not change from
    pass to pass. Each of them shuffles its own share again.
    """

    def __init__(self, level: Level, is_asked_for: bool = True) -> None:
        self.level = level
        self._is_asked_for = is_asked_for

    def describe(self) -> str:
        return f"split by {self.level}"

    def new_state(self) -> SliceState:
        return SliceState()

    def iterate(self, inputs: Iterator[Any], state: SliceState, context: Context) -> Iterator[Any]:
        index, count = self._place(context)
        if count > 1 and not (self._is_asked_for or context.may_split):
            raise _unasked(count)
        if count > 1 and self.level == "rank":
            refuse_second_split()
        if count > 1 and (_may_divide_shards(context) or _is_whole_list(context)):
            return context.without_ids(self.own_share(list(context.with_ids(inputs)), context))
        return take_slice(inputs, state, slice(index, None, count))

    def own_share(self, pairs: Sequence[Pair], context: Context) -> Sequence[Pair]:
        """The outputs for these inputs, at a cost that follows the share and not the list."""
        index, count = self._place(context)
        has_own_seed = getattr(context.before[0], "seed", None) is not None
        is_shuffled = has_own_seed or any(isinstance(stage, Shuffle) for stage in context.before)
        is_by_rank = self.level == "rank" and context.version > 1 and count > 1
        if is_by_rank and has_own_seed:  # Ranks may have given the list different seeds.
            by_url = sorted(pairs, key=lambda pair: str(as_shard(pair[1]).get("url")))
            pairs = shuffled(by_url, context.pass_key("list", shared_by="ranks"))
        own = share_of(pairs, index, count, _divide_shard if _may_divide_shards(context) else None)
        if is_shuffled and (is_by_rank or context.extra_passes):
            seeds = [str(getattr(stage, "seed", None)) for stage in context.before]
            return shuffled(own, context.key("share", *seeds, context.lane_salt()))
        return own

    def _place(self, context: Context) -> tuple[int, int]:
        """The index of this lane's share, and the number of shares."""
        lane = context.lane
        if context.is_unsplit or self.level in context.split_later:
            return 0, 1
        if self.level == "rank":
            return (lane.rank + context.rank_shift) % lane.world_size, lane.world_size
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


def _divide_shard(pair: Pair, number: int, parts: int) -> Pair:
    shard_id, shard = pair[0], as_shard(pair[1])
    return shard_id, {**shard, SPAN: shard.get(SPAN, Span()).divide(number, parts)}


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


def has_splitter(stages: Iterable[object], level: Level) -> bool:
    return any(split.level == level for split in map(own_splitter, stages) if split)
