"""`WebLoader`: a DataLoader that counts epochs, evens out steps, and can be resumed."""

from __future__ import annotations

import copy
import dataclasses
import json
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any, Literal, overload

import torch.distributed as dist
from torch.utils.data import IterableDataset, IterDataPipe
from webdataset import split_by_node

from .._arguments import check_count
from .._ranks import Rank
from ..dataset._data_pipeline import DataPipeline
from ..dataset._fluent import FluidInterface
from ..engine._epoch import Clock
from ..engine._ids import as_text, to_json
from ..engine._lane import Lane, refuse_second_split
from ..engine._scope import END, Scope, current_scope
from ..engine._stats import INEXACT, Stats
from ..errors import RankError, StateError
from ..resume import _loader_state
from ..resume._envelope import check_fit, refuse_inexact, warn_of_replay
from ..resume._fingerprint import fingerprints
from ..resume._loader_state import LoaderState, Record
from ..resume._position import Position
from ..resume._reshard import NewLanes, reshard_pipeline
from ..runner._pass import PipelineIterator, Repeat
from ..runner._pipeline import empty_passes_among
from ..runner._states import PipelineState
from ..stages._split import has_splitter
from . import _even, _map_style
from ._lightning import LightningFit, is_prefetched_by_lightning
from ._nested import count_epochs_of, epoch_counters, has_untracked_loader, yields_audio_batches
from ._peers import Group, Peers, peers_of
from ._workers import WorkerLoader


@dataclasses.dataclass
class _Flag:
    is_set: bool = False


class WebLoader(DataPipeline, FluidInterface):
    """A DataLoader that counts epochs, gives all ranks equal steps, and can be resumed.

    Each `iter()` starts the next epoch. It has the fluent methods, which run after the workers.

    Args:
        dataset: An iterable or a map-style dataset.
        *args: As DataLoader takes them.
        steps: Cut an endless stream into epochs of so many batches, on every rank.
        even: Give all ranks equally many batches of one pass: "pad" it, or "drop" its end.
        group: The process group of the ranks that have this loader, if not all do.
        gather_state: A plain `state_dict()` holds every rank's state. All ranks must call it.
        **kw: As DataLoader takes them. After `audio_batches`, `batch_size` defaults to None.
    """

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        steps: int | None = None,
        even: Literal["pad", "drop"] | None = None,
        group: Group = None,
        gather_state: bool = False,
        **kw: Any,
    ) -> None:
        check_count("steps", steps)
        if even not in (None, "pad", "drop"):
            raise ValueError(f"even must be 'pad', 'drop' or None, not {even!r}")
        if steps and even:
            raise ValueError("Give steps or even, not both: steps alone makes ranks equal.")
        if group is not None and dist.get_rank(group) < 0:
            raise RankError("This rank is not in group=. Make the loader on its members alone.")
        if not args and yields_audio_batches(dataset):
            kw.setdefault("batch_size", None)
        if isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe):
            super().__init__(WorkerLoader(steps is not None, dataset, *args, **kw))
        else:
            super().__init__(_map_style.DataLoader(dataset, *args, **kw))
        count_epochs_of(dataset)
        self._steps, self._even = steps and int(steps), even
        self._group, self._gathers_state = group, gather_state
        self._position: Position | None = None
        """After the last batch delivered, or as loaded. It is only ever replaced whole."""
        self._paused: tuple[PipelineState | None, PipelineIterator] | None = None
        """Under `steps`, the running stream and where it stands."""
        self._loaded_ranks: list[Record] = []
        self._fingerprints: list[dict[str, Any]] | None = None
        self._has_warned = False
        self._lightning_choice_time = 0
        self._was_read = _Flag()
        """Shared with the longer loaders that methods such as `map` make of this one."""
        if self._steps:
            self.with_length(self._steps, silent=True)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` reads. A loaded position in it is kept.

        Args:
            epoch: A number from 0 on. All ranks must give the same.
        """
        super().set_epoch(epoch)

    def compose(self, *args: Any) -> WebLoader:
        """Return a copy with the stages `args`, which run after the workers, at its end."""
        position = self._position
        if position and position.is_next and position.stream is not None:
            raise StateError(
                "A loader's position is that of its stages. Add them all, then load it."
            )
        longer: WebLoader = super().compose(*args)
        longer._position = position if position and position.is_next else None
        return longer

    def _pickled_state(self) -> dict[str, Any]:
        position = self._position
        position = position and position._replace(stream=to_json(position.stream))
        return {**self.__dict__, "_position": position, "_paused": None, "_stats": Stats()}

    # Reading

    def __iter__(self) -> Iterator[Any]:
        self._warn_if_uneven()
        return self._deliver()

    def iterator(self) -> Iterator[Any]:
        """Iterate the next epoch, as `iter()` does."""
        return WebLoader.__iter__(self)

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

    def _deliver(self) -> Iterator[Any]:
        """An epoch begins with the first `next()`: frameworks call `iter()` just to check it."""
        is_split = any(has_splitter(each.pipeline, "rank") for each in self._pipelines())
        if self._even or (self._steps and is_split):
            refuse_second_split()
        if current_scope() is None and (fit := LightningFit.of(self)):
            self._follow_lightning(fit)
        yield from self._read_epoch()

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

    def _follow_lightning(self, fit: LightningFit) -> None:
        """Read Lightning's epoch, unless the program calls `set_epoch` itself."""
        has_loaded_state = self._position is not None and self._position.is_next
        is_left_to_us = self._epoch_choice().time == self._lightning_choice_time
        epoch = fit.epoch(has_loaded_state) if is_left_to_us else None
        # Under steps the stream goes on into the next epoch, so its number is not enough.
        if (self._steps or epoch is None) and (state := fit.take_unloaded_state()):
            self.load_state_dict(state)
        if epoch is not None:
            self.set_epoch(epoch)
            self._lightning_choice_time = self._epoch_choice().time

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

    def _warn_if_uneven(self) -> None:
        pipelines, world_size = self._pipelines(), self._lane().world_size
        if self._steps or self._even or self._has_warned or world_size == 1:
            return
        is_counted = any(each.nsamples > 0 for each in pipelines) or current_scope()
        is_split = any(stage is split_by_node for each in pipelines for stage in each.pipeline)
        if not is_counted and is_split:
            self._has_warned = True
            warnings.warn(
                f"The {world_size} ranks may take different numbers of steps, which makes DDP "
                "hang. Give WebLoader steps=N to train, or even='pad' to evaluate.",
                stacklevel=3,
            )

    # Saving and loading

    @overload
    def state_dict(self, gather: Literal[False] | None = None) -> LoaderState: ...
    @overload
    def state_dict(self, gather: Literal[True]) -> list[LoaderState]: ...
    def state_dict(self, gather: bool | None = None) -> LoaderState | list[LoaderState]:
        """The place after the last batch delivered, as JSON-safe data.

        Args:
            gather: True gives the list of every rank's state, and all ranks must call it together.
                False gives this rank's, and may be called from any thread or signal handler. By
                default, one state holds every rank's if the loader has `gather_state=True`.

        Returns:
            A dict that tells its "epoch" and "step", or with `gather=True` a list of such.
        """
        if gather:
            records = self._records(self._position_to_save(), gathers=True)
            return [_loader_state.state_of([record]) for record in records]
        return self._state_at(self._position_to_save(), gather is None and self._gathers_state)

    def _state_at(self, position: Position, gathers: bool) -> LoaderState:
        return _loader_state.state_of(self._records(position, gathers))

    def _records(self, position: Position, gathers: bool) -> list[Record]:
        lane = self._lane()
        record = _loader_state.record_of(
            position,
            lane,
            is_endless=bool(self._steps),
            stages=[stage.text for stage in self._signature().stages],
            shards=self._shards(),
        )
        if gathers and (peers := peers_of(self._group, lane.world_size, "gathering states")):
            return list(map(json.loads, peers.gather(as_text(record).encode())))
        return [record]

    def _position_to_save(self) -> Position:
        """Another thread may be starting the first epoch, so the position is read last."""
        was_read = self._was_read.is_set
        first = self._position or self._first_position()
        position, choice = self._position, self._epoch_choice()
        if position is None and was_read and not choice.time:
            raise StateError(
                "Batches were read from a loader that shares this one's workers, by way of a "
                "method such as map(), and has a position of its own. Call state_dict on the "
                "loader that you iterate."
            )
        if position is None:
            return first
        if position.is_next or choice.time > position.reached_at:
            return position.upcoming(choice, self._steps)
        return position

    def load_state_dict(self, state: LoaderState | list[LoaderState]) -> None:
        """Make the next `iter()` go on from a state, or from the list of every rank's state.

        On the same numbers of ranks and workers, the batches are those of a run that never stopped.
        On others, which needs every rank's state, each sample that remained arrives once.

        Args:
            state: What `state_dict` returned.

        Raises:
            StateError: It is damaged, or was made for other shards, stages or ranks.
        """
        lane, signature = self._lane(), self._signature()
        records, all_ranks = _loader_state.select_records(state, lane)
        is_elastic = _loader_state.lane_of(records[0]) != lane
        if records[0]["is_endless"] != bool(self._steps):
            raise StateError(
                f"The state was made {'without' if self._steps else 'with'} steps=. Give this "
                "loader the same, or start without the state."
            )
        check_fit(records[0], signature, self._shards(), may_adjust=is_elastic)
        position = _loader_state.position_of(records[0])._replace(
            step=max(each["step"] for each in records),
            is_over=all(each["is_over"] for each in records),
            is_exact=all(map(self._is_exact, records)),
        )
        if not position.is_exact:
            raise refuse_inexact()
        if is_elastic:
            new = NewLanes(lane, [lane.rank], lane.world_size)
            share = None if position.is_over else self._reshard(records, new)
            position = position._replace(stream=share)
        if position.stream is not None and not position.is_over:
            warn_of_replay(signature)
        # Of an earlier set_epoch, only one that names the state's own epoch still holds.
        choice, upcoming = self._epoch_choice(), self._upcoming()
        still_holds = upcoming.is_chosen and choice.epoch == position.epoch
        self._position = position._replace(chosen_at=0 if still_holds else choice.time)
        self._paused = None
        self._loaded_ranks = [] if self._steps or self._even else all_ranks

    def _is_exact(self, record: Record) -> bool:
        """A state of version 1 does not say."""
        if record["is_exact"] is not None:
            return bool(record["is_exact"])
        inner = (each for each in self._pipelines()[1:] if isinstance(each, WebLoader))
        return not (record["epoch"] and any(each._steps for each in inner))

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

    def _shards(self) -> list[dict[str, Any]]:
        if self._fingerprints is None:
            self._fingerprints = fingerprints(self._signature().corpora)
        return self._fingerprints
