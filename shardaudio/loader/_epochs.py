"""Reads a loader's epochs one after another, and notes its position with each batch."""

from __future__ import annotations

import copy
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from .._ranks import Rank
from ..dataset._data_pipeline import DataPipeline
from ..engine._epoch import Clock
from ..engine._ids import to_json
from ..engine._lane import Lane
from ..engine._scope import END, Scope, current_scope
from ..engine._stats import INEXACT, Stats
from ..errors import StateError
from ..resume import _loader_state
from ..resume._loader_state import Record
from ..resume._position import Position
from ..resume._reshard import NewLanes, reshard_pipeline
from ..runner._pass import PipelineIterator, Repeat
from ..runner._pipeline import empty_passes_among
from ..runner._states import PipelineState
from . import _even
from ._lightning import is_prefetched_by_lightning
from ._nested import epoch_counters, has_untracked_loader
from ._peers import Group, Peers, peers_of


@dataclasses.dataclass
class _Flag:
    is_set: bool = False


class EpochReader(DataPipeline):
    """The inside of `WebLoader`, which has checked the arguments. `source` is a DataLoader."""

    def __init__(self, source: Any, steps: int | None, even: str | None, group: Group) -> None:
        super().__init__(source)
        self._steps, self._even, self._group = steps, even, group
        self._position: Position | None = None
        """After the last batch delivered, or as loaded. It is only ever replaced whole."""
        self._paused: tuple[PipelineState | None, PipelineIterator] | None = None
        """Under `steps`, the running stream and where it stands."""
        self._loaded_ranks: list[Record] = []
        self._fingerprints: list[dict[str, Any]] | None = None
        self._was_read = _Flag()
        """Shared with the longer loaders that methods such as `map` make of this one."""

    def _pickled_state(self) -> dict[str, Any]:
        position = self._position
        position = position and position._replace(stream=to_json(position.stream))
        return {**self.__dict__, "_position": position, "_paused": None, "_stats": Stats()}

    def _upcoming(self) -> Position:
        """What the next `iter()` reads."""
        if self._position is None:
            return self._first_position()
        return self._position.upcoming(self._epoch_choice(), self._steps)

    def _first_position(self) -> Position:
        """Its order goes on from the epochs that other loaders have read of the same datasets."""
        choice = self._epoch_choice()
        unread = max(counter.get(self._lane(), choice) for counter in epoch_counters(self))
        return Position(choice.epoch, unread, choice.epoch).upcoming(choice, self._steps)

    def _read_epoch(self) -> Iterator[Any]:
        outer = current_scope()
        peers = peers_of(self._group, self._lane().world_size, "even=") if self._even else None
        loaded_ranks, self._loaded_ranks = self._loaded_ranks, []
        self._position = start = self._begin(outer, peers)
        self._was_read.is_set = True
        is_empty = True
        if not start.is_over and start.step < (self._steps or sys.maxsize):
            for batch in self._rest_of_epoch(start, outer, peers):
                is_empty = False
                yield batch
        # A state saved after an epoch's last batch may not know that it was the last.
        was_at_end = is_empty and (start.is_over or start.step > 0)
        if was_at_end and not start.is_chosen and not self._has_more(loaded_ranks):
            yield from self._read_epoch()

    def _begin(self, outer: Scope | None, peers: Peers | None) -> Position:
        self._position = self._upcoming()  # Before the epoch is counted, for a thread that saves.
        position = self._position._replace(is_next=False, reached_at=Clock.latest)
        is_new_stream = position.stream is None
        if outer and outer.epoch is not None and is_new_stream:
            # A loader that another one reads must give the same again when that one replays it.
            scope = outer.begin_pass(self, corpus=None)
            position = position._replace(order_version=outer.version)
            if outer.version > 1 or not self._steps:
                position = position._replace(
                    stream_epoch=scope.pass_key("loader", shared_by="lane") >> 1,
                    split_epoch=scope.pass_key("loader", shared_by="ranks") >> 1,
                )
        else:
            self._count_epoch(position)
            if outer and (position.stream_epoch or not is_new_stream):
                outer.stats.sums[INEXACT] = 1
        if peers:
            latest = _even.agree_on_epoch(peers, position.stream_epoch)
            if is_new_stream:
                position = position._replace(stream_epoch=latest, split_epoch=latest)
        self._stats.restart()
        return position._replace(is_exact=position.is_exact and not has_untracked_loader(self))

    def _count_epoch(self, position: Position) -> None:
        lane, choice = self._lane(), self._epoch_choice()
        for counter in epoch_counters(self):
            counter.set_for_rank(lane, choice, position.stream_epoch + 1)

    def _rest_of_epoch(
        self, position: Position, outer: Scope | None, peers: Peers | None
    ) -> Iterator[Any]:
        sums, iterator = self._stats.sums, self._iterator_at(position, outer)
        batches = self._evened(iterator, position, peers)
        is_prefetched = outer is None and is_prefetched_by_lightning()
        while position.step != self._steps:
            began = time.perf_counter()
            batch = next(batches, END)
            sums["waiting"] += time.perf_counter() - began
            if batch is END:
                self._check_end(position.step)
                self._reach(position._replace(is_over=True))
                return
            samples = self._stats.output(iterator.current_id, batch)
            is_padding = self._even == "pad" and _even.PADDING in batch
            sums["padding_batches"] += is_padding
            sums["samples"] += 0 if is_padding else samples
            earlier = position
            position = position._replace(
                step=position.step + 1,
                stream=iterator.get_state(as_patch=False),
                is_exact=position.is_exact and INEXACT not in sums,
                reached_at=Clock.latest,
            )
            self._reach(earlier if is_prefetched else position)
            if self._steps:  # Otherwise workers end with the loop.
                self._paused = position.stream, iterator
            yield batch

    def _reach(self, position: Position) -> None:
        """A state that was loaded in the meantime holds for the next `iter()`."""
        if not (self._position and self._position.is_next):
            self._position = position

    def _iterator_at(self, position: Position, outer: Scope | None) -> PipelineIterator:
        if self._paused and self._paused[0] is position.stream and not self._paused[1].is_closed:
            return self._paused[1]
        self._paused = None
        scope = dataclasses.replace(self._scope(position), stats=self._stats)
        if outer:
            scope.may_split |= outer.may_split
            scope.in_group = scope.in_group or outer.in_group
            scope.is_unsplit = outer.is_unsplit
        return self._open(scope, to_json(position.stream))

    def _open(self, scope: Scope, saved: PipelineState | None) -> PipelineIterator:
        """The iterator gets a copy of the loader. With a cycle, workers would outlive it."""
        loader = copy.copy(self)
        return PipelineIterator(loader, loader._stages(), loader._repeat(scope), scope, saved)

    def _scope(self, position: Position) -> Scope:
        return Scope(
            position.stream_epoch,
            set_epoch_time=sys.maxsize if self._steps else self._epoch_choice().time,
            version=position.order_version,
            split_epoch=position.split_epoch,
            in_group=self._rank_in_group(),
            may_split=bool(self._steps or self._even),
        )

    def _repeat(self, scope: Scope) -> Repeat:
        if not self._steps:
            return super()._repeat(scope)
        max_empty_passes = empty_passes_among(self._lane().world_size)
        return Repeat(sys.maxsize, max_empty_passes=max_empty_passes, shifts_ranks=True)

    def _evened(
        self, iterator: PipelineIterator, position: Position, peers: Peers | None
    ) -> Iterator[Any]:
        batches = map(_even.require_dict, iterator) if self._even == "pad" else iterator
        if peers is None:
            return batches
        if self._even == "drop":
            return _even.until_one_ends(batches, peers, position.step, self._stats)

        def first_again() -> Any:
            return next(self._open(self._scope(position), None), END)

        return _even.until_all_end(batches, peers, position.step, first_again)

    def _check_end(self, step: int) -> None:
        may_be_empty = any(each._may_be_empty for each in self._pipelines())
        if self._steps or (not step and self._stats.sums["continued"] and not may_be_empty):
            raise self._stats.all_dropped()

    # Ranks

    def _rank_in_group(self) -> Rank | None:
        group = self._group
        return None if group is None else (dist.get_rank(group), dist.get_world_size(group))

    def _lane(self) -> Lane:
        finders = (each._lanes for each in self._pipelines() if each._lanes.given)
        finder = max(finders, key=lambda finder: finder.find().world_size, default=self._lanes)
        rank, world_size, _, _ = finder.find(self._rank_in_group())
        return Lane(rank, world_size, 0, max(self.pipeline[0].num_workers, 1))

    # After a state was loaded

    def _reshard(self, records: list[Record], new: NewLanes) -> PipelineState:
        scope = self._scope(_loader_state.position_of(records[0]))
        return reshard_pipeline(self, scope, _loader_state.old_lanes(records), new)[0]

    def _has_more(self, records: list[Record]) -> bool:
        """Whether any of these ranks has a batch left. One that has run out then waits for them."""
        if len(records) < 2 and self._lane().world_size == 1:
            return False
        if all(each["is_over"] for each in records):
            return False
        lane = self._lane()
        # Pooled, what each lane would drop at its end could make up a batch.
        may_pool = (
            lane not in map(_loader_state.lane_of, records) or not self._signature().drops_last
        )
        if may_pool and not _loader_state.what_differs(records):
            try:
                everything = self._reshard(records, NewLanes(lane, [0], 1))
                scope = self._scope(_loader_state.position_of(records[0]))
                return next(self._open(scope, everything), END) is not END
            except StateError:
                pass
        return any(each["is_over"] for each in records)
