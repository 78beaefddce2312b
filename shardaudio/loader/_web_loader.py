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
from ..errors import RankError, StateError
from ..pipeline._corpus import fingerprints
from ..pipeline._cursor import Course, Cursor, redeal_passes
from ..pipeline._data_pipeline import DataPipeline, patience
from ..pipeline._deal import Deal
from ..pipeline._epoch import Clock
from ..pipeline._fluent import FluidInterface
from ..pipeline._lane import Lane, Rank
from ..pipeline._scope import END, Scope, current_scope
from ..pipeline._snapshot import Snapshot, as_text, to_json
from ..pipeline._state import INEXACT, check_fit, refuse_inexact, warn_of_replay
from ..pipeline._tally import Tally
from . import _even, _indexed, _saved
from ._first_epoch import count_epochs_of, epoch_counters
from ._lightning import is_prefetched_by_lightning
from ._nested import has_untracked_loader, yields_audio_batches
from ._peers import Group, Peers, peers_of
from ._position import Position
from ._saved import Record, State
from ._workers import Workers


@dataclasses.dataclass
class _Flag:
    is_set: bool = False


class WebLoader(DataPipeline, FluidInterface):
    """Takes DataLoader's arguments, and has the fluent methods, which run after the workers.

    Each `iter()` starts the next epoch. After `audio_batches`, `batch_size` defaults to None.

    Args:
        steps: Cut an endless stream into epochs of so many batches, on every rank.
        even: Give all ranks equally many batches of one pass: "pad" it, or "drop" its end.
        group: The process group of the ranks that have this loader, if not all do.
        gather_state: A plain `state_dict()` holds every rank's state. All ranks must call it.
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
            super().__init__(Workers(steps is not None, dataset, *args, **kw))
        else:
            super().__init__(_indexed.DataLoader(dataset, *args, **kw))
        count_epochs_of(dataset)
        self._steps, self._even = steps and int(steps), even
        self._group, self._gathers_state = group, gather_state
        self._position: Position | None = None
        """After the last batch delivered, or as loaded. It is only ever replaced whole."""
        self._paused: tuple[Snapshot, Cursor] | None = None
        """Under `steps`, the running stream and where it stands."""
        self._loaded_ranks: list[Record] = []
        self._fingerprints: list[dict[str, Any]] | None = None
        self._has_warned = False
        self._was_read = _Flag()
        """Shared with the longer loaders that methods such as `map` make of this one."""
        if self._steps:
            self.with_length(self._steps, silent=True)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` reads. A loaded position in it is kept."""
        super().set_epoch(epoch)

    def compose(self, *args: Any) -> WebLoader:
        position = self._position
        if position and position.is_next and position.snapshot is not None:
            raise StateError(
                "A loader's position is that of its stages. Add them all, then load it."
            )
        longer: WebLoader = super().compose(*args)
        longer._position = position if position and position.is_next else None
        return longer

    def _pickled_state(self) -> dict[str, Any]:
        position = self._position
        position = position and position._replace(snapshot=to_json(position.snapshot))
        return {**self.__dict__, "_position": position, "_paused": None, "_tally": Tally()}

    # Reading

    def __iter__(self) -> Iterator[Any]:
        self._warn_if_uneven()
        return self._deliver()

    def iterator(self) -> Iterator[Any]:
        return WebLoader.__iter__(self)

    def _upcoming(self) -> Position:
        """What the next `iter()` reads."""
        choice = self._choice()
        if self._position is not None:
            return self._position.upcoming(choice, self._steps)
        unread = max(counter.get(self._lane(), choice) for counter in epoch_counters(self))
        return Position(choice.epoch, unread, choice.epoch).upcoming(choice, self._steps)

    def _deliver(self) -> Iterator[Any]:
        """An epoch begins with the first `next()`: frameworks call `iter()` just to check it."""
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
            yield from self._deliver()

    def _begin(self, outer: Scope | None, peers: Peers | None) -> Position:
        position = self._upcoming()._replace(is_next=False, reached_at=Clock.latest)
        is_new_stream = position.snapshot is None
        if outer and outer.epoch is not None and is_new_stream:
            # A loader that another one reads must give the same again when that one replays it.
            scope = outer.begin_pass(self, None)
            position = position._replace(order_version=outer.version)
            if outer.version > 1 or not self._steps:
                stream_epoch, deal = scope.lane_key("loader") >> 1, scope.deal_key("loader") >> 1
                position = position._replace(stream_epoch=stream_epoch, deal=deal)
        else:
            self._count_epoch(position)
            if outer and (position.stream_epoch or not is_new_stream):
                outer.tally.sums[INEXACT] = 1
        if peers:
            latest = _even.agree_on_epoch(peers, position.stream_epoch)
            if is_new_stream:
                position = position._replace(stream_epoch=latest, deal=latest)
        self._tally.restart()
        return position._replace(is_exact=position.is_exact and not has_untracked_loader(self))

    def _count_epoch(self, position: Position) -> None:
        lane, choice = self._lane(), self._choice()
        for counter in epoch_counters(self):
            counter.set_for_rank(lane, choice, position.stream_epoch + 1)

    def _rest_of_epoch(
        self, position: Position, outer: Scope | None, peers: Peers | None
    ) -> Iterator[Any]:
        sums, cursor = self._tally.sums, self._cursor_at(position, outer)
        batches = self._evened(cursor, position, peers)
        is_prefetched = outer is None and is_prefetched_by_lightning()
        while position.step != self._steps:
            began = time.perf_counter()
            batch = next(batches, END)
            sums["waiting"] += time.perf_counter() - began
            if batch is END:
                self._check_end(position.step)
                self._reach(position._replace(is_over=True))
                return
            samples = self._tally.output(cursor.current, batch)
            is_padding = self._even == "pad" and _even.PADDING in batch
            sums["padding_batches"] += is_padding
            sums["samples"] += 0 if is_padding else samples
            earlier, position = (
                position,
                position._replace(
                    step=position.step + 1,
                    snapshot=cursor.snapshot(False),
                    is_exact=position.is_exact and INEXACT not in sums,
                    reached_at=Clock.latest,
                ),
            )
            self._reach(earlier if is_prefetched else position)
            if self._steps:  # Otherwise workers end with the loop.
                self._paused = position.snapshot, cursor
            yield batch

    def _reach(self, position: Position) -> None:
        """A state that was loaded in the meantime holds for the next `iter()`."""
        if not (self._position and self._position.is_next):
            self._position = position

    def _cursor_at(self, position: Position, outer: Scope | None) -> Cursor:
        if self._paused and self._paused[0] is position.snapshot and not self._paused[1].is_closed:
            return self._paused[1]
        self._paused = None
        scope = dataclasses.replace(self._scope(position), tally=self._tally)
        if outer:
            scope.may_split |= outer.may_split
            scope.in_group = scope.in_group or outer.in_group
            scope.is_unsplit = outer.is_unsplit
        return self._open(scope, to_json(position.snapshot))

    def _open(self, scope: Scope, snapshot: Snapshot) -> Cursor:
        """The cursor gets a copy of the loader. With a cycle, workers would outlive it."""
        stages = copy.copy(self)
        return Cursor(stages, scope, stages._course(scope), snapshot)

    def _scope(self, position: Position) -> Scope:
        return Scope(
            position.stream_epoch,
            chosen_at=sys.maxsize if self._steps else self._choice().time,
            version=position.order_version,
            deal=position.deal,
            in_group=self._rank_in_group(),
            may_split=bool(self._steps or self._even),
        )

    def _course(self, scope: Scope) -> Course:
        course = super()._course(scope)
        if not self._steps:
            return course
        return Course(course.stages, sys.maxsize, None, patience(self._lane().world_size), True)

    def _evened(self, cursor: Cursor, position: Position, peers: Peers | None) -> Iterator[Any]:
        batches = map(_even.require_dict, cursor) if self._even == "pad" else cursor
        if peers is None:
            return batches
        if self._even == "drop":
            return _even.until_one_ends(batches, peers, position.step, self._tally)

        def first_again() -> Any:
            return next(self._open(self._scope(position), None), END)

        return _even.until_all_end(batches, peers, position.step, first_again)

    def _check_end(self, step: int) -> None:
        may_be_empty = any(each._may_be_empty for each in self._pipelines())
        if self._steps or (not step and self._tally.sums["continued"] and not may_be_empty):
            raise self._tally.all_dropped()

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
    def state_dict(self, gather: Literal[False] | None = None) -> State: ...
    @overload
    def state_dict(self, gather: Literal[True]) -> list[State]: ...
    def state_dict(self, gather: bool | None = None) -> State | list[State]:
        """The place after the last batch delivered, as JSON-safe data.

        Args:
            gather: True gives the list of every rank's state, and all ranks must call it together.
                False gives this rank's, and may be called from any thread or signal handler. By
                default, one state holds every rank's if the loader has `gather_state=True`.
        """
        if gather:
            records = self._records(self._position_to_save(), gathers=True)
            return [_saved.state_of([record]) for record in records]
        return self._state_at(self._position_to_save(), gather is None and self._gathers_state)

    def _state_at(self, position: Position, gathers: bool) -> State:
        return _saved.state_of(self._records(position, gathers))

    def _records(self, position: Position, gathers: bool) -> list[Record]:
        lane = self._lane()
        record = _saved.record_of(
            position,
            lane,
            is_endless=bool(self._steps),
            stages=[text for text, _ in self._outline().stages],
            shards=self._shards(),
        )
        if gathers and (peers := peers_of(self._group, lane.world_size, "gathering states")):
            return list(map(json.loads, peers.gather(as_text(record).encode())))
        return [record]

    def _position_to_save(self) -> Position:
        was_read = self._was_read.is_set  # Before the position, which a reading thread sets first.
        position, choice = self._position, self._choice()
        if position is None and was_read and not choice.time:
            raise StateError(
                "Batches were read from a loader that shares this one's workers, by way of a "
                "method such as map(), and has a position of its own. Call state_dict on the "
                "loader that you iterate."
            )
        if position is None:
            return self._upcoming()
        if position.is_next or choice.time > position.reached_at:
            return position.upcoming(choice, self._steps)
        return position

    def load_state_dict(self, state: State | list[State]) -> None:
        """Make the next `iter()` go on from a state, or from the list of every rank's state.

        On the same numbers of ranks and workers, the batches are those of a run that never stopped.
        On others, which needs every rank's state, each sample that remained arrives once.
        """
        lane, outline = self._lane(), self._outline()
        records, all_ranks = _saved.select_records(state, lane)
        is_elastic = _saved.lane_of(records[0]) != lane
        if records[0]["is_endless"] != bool(self._steps):
            raise StateError(
                f"The state was made {'without' if self._steps else 'with'} steps=. Give this "
                "loader the same, or start without the state."
            )
        check_fit(records[0], outline, self._shards(), may_adjust=is_elastic)
        position = _saved.position_of(records[0])._replace(
            step=max(each["step"] for each in records),
            is_over=all(each["is_over"] for each in records),
            is_exact=all(map(self._is_exact, records)),
        )
        if not position.is_exact:
            raise refuse_inexact()
        if is_elastic:
            deal = Deal(lane, [lane.rank], lane.world_size)
            dealt = None if position.is_over else self._deal(records, deal)
            position = position._replace(snapshot=dealt)
        if position.snapshot is not None and not position.is_over:
            warn_of_replay(outline)
        # Of an earlier set_epoch, only one that names the state's own epoch still holds.
        choice, upcoming = self._choice(), self._upcoming()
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

    def _deal(self, records: list[Record], deal: Deal) -> Snapshot:
        scope = self._scope(_saved.position_of(records[0]))
        return redeal_passes(self, scope, self._course(scope), _saved.snapshots(records), deal)[0]

    def _has_more(self, records: list[Record]) -> bool:
        """Whether any of these ranks has a batch left. One that has run out then waits for them."""
        if len(records) < 2 and self._lane().world_size == 1:
            return False
        if all(each["is_over"] for each in records):
            return False
        lane = self._lane()
        # Pooled, what each lane would drop at its end could make up a batch.
        may_pool = lane not in map(_saved.lane_of, records) or not self._outline().drops_rest
        if may_pool and not _saved.what_differs(records):
            try:
                everything = self._deal(records, Deal(lane, [0], 1))
                scope = self._scope(_saved.position_of(records[0]))
                return next(self._open(scope, everything), END) is not END
            except StateError:
                pass
        return any(each["is_over"] for each in records)

    def _shards(self) -> list[dict[str, Any]]:
        if self._fingerprints is None:
            self._fingerprints = fingerprints(self._outline().corpora)
        return self._fingerprints
