"""The main process's side of the workers: the source of a `WebLoader`'s own pipeline."""

from __future__ import annotations

import inspect
import json
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..pipeline._closures import portable
from ..pipeline._deal import Deal, OldLanes
from ..pipeline._ids import Id, ParcelId
from ..pipeline._lane import LaneFinder
from ..pipeline._random import make_key
from ..pipeline._resumable import Outline, Resumable, Source
from ..pipeline._scope import Scope, current_scope
from ..pipeline._snapshot import Deferred, Snapshot, merge
from ..storage import _retry
from ._feed import Feed, Note, Parcel, SharedScope, StartWorker, unchanged, workers_pipeline
from ._indexed import generator_for_workers
from ._sending import Send, starting_workers


class _WorkerTracebackError(Exception):
    pass


def _take_error(note: Note, error: Exception) -> Exception:
    """Left in the note, it would form a cycle with its traceback, and keep the workers alive."""
    note.error = None
    if note.trace:
        error.__cause__ = _WorkerTracebackError(f"in a DataLoader worker:\n{note.trace}")
    return error


class Workers(DataLoader[Any], Resumable):
    """Checks and shows the user's arguments as a DataLoader does. An inner one does the work."""

    def __init__(self, is_endless: bool, /, dataset: Any, *args: Any, **kw: Any) -> None:
        super().__init__(dataset, *args, **kw)
        signature = inspect.signature(DataLoader.__init__)
        self._arguments = signature.bind(self, dataset, *args, **kw).arguments
        del self._arguments["self"]
        self._arguments.update(
            batch_size=None,
            drop_last=False,
            collate_fn=Send() if self.num_workers else unchanged,
            worker_init_fn=StartWorker(portable(self.worker_init_fn)),
            persistent_workers=self.persistent_workers or (is_endless and self.num_workers > 0),
        )
        self._is_endless = is_endless
        self._pipeline = workers_pipeline(self)
        self._kept: DataLoader[Parcel] | None = None
        self._reader: weakref.ref[Source] | None = None

    @property
    def lanes(self) -> int:
        return max(self.num_workers, 1)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": None, "_reader": None}

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._start(current_scope() or Scope(0, passes=(0,)), None)

    def _start(self, scope: Scope, saved: Snapshot) -> Source:
        epoch, lap = scope.epoch or 0, scope.passes[-1]
        # Restarting workers that an earlier iterator still reads would hand it another epoch.
        is_in_use = self._reader is not None and self._reader() is not None
        loader = None if saved or is_in_use else self._kept
        if loader is None:
            self._kept = None
            changed: dict[str, Any] = {"dataset": Feed(self, self._pipeline, self._is_endless)}
            if self.generator is None:
                # Drawing workers' seeds from torch's own generator would, in a resumed run, put
                # the model's dropout out of step.
                place = epoch, lap, saved and saved["given"], LaneFinder().find().rank
                seed = make_key(torch.initial_seed(), *place)
                changed["generator"] = generator_for_workers(seed)
            loader = DataLoader(**self._arguments | changed)
            self._kept = loader if loader.persistent_workers else None
        feed: Any = loader.dataset
        feed.scope.set(scope)
        feed.saved = saved
        scope.tally.lanes = self.lanes
        saved = saved or {"given": 0, "turn": 0, "lanes": [None] * self.lanes}
        with starting_workers():
            deliveries = _Deliveries(iter(loader), scope, saved, self._is_endless)
        self._reader = weakref.ref(deliveries)
        return deliveries

    def _redeal(self, scope: Scope, olds: OldLanes, deal: Deal) -> list[Snapshot]:
        lanes = {
            rank._replace(worker=worker): old["lanes"][worker] if isinstance(old, dict) else old
            for rank, old in olds.items()
            for worker in range(rank.num_workers)
        }
        shared = SharedScope()
        shared.set(scope)
        inner = shared.get(self._is_endless)
        dealt = self._pipeline._redeal(inner, lanes, deal.to_workers(self.lanes))
        given = max((old["given"] for old in olds.values() if isinstance(old, dict)), default=0)
        return [{"given": given, "turn": 0, "lanes": dealt}]

    def _outline(self) -> Outline:
        result = self._pipeline._outline()
        result.can_recall = False
        return result


@dataclass(frozen=True, slots=True)
class _Log(Deferred):
    """A worker's snapshots, newest first, back to a whole one."""

    snapshot: bytes
    earlier: _Log | None

    def resolve(self) -> Snapshot:
        logs, result = [self], None
        while logs[-1].earlier is not None:
            logs.append(logs[-1].earlier)
        for log in reversed(logs):
            result = merge(result, json.loads(log.snapshot))
        return result


class _Deliveries(Source):
    """Keeps each worker's snapshot of its last batch delivered, so prefetching cannot skew it."""

    def __init__(
        self, parcels: Iterator[Parcel], scope: Scope, saved: Snapshot, is_endless: bool
    ) -> None:
        self._parcels = parcels
        self._tally = scope.tally
        self._lanes: list[Snapshot] = list(saved["lanes"])
        self._given: int = saved["given"]
        self._turn: int = saved["turn"]
        self._samples = 0
        self._is_endless = is_endless

    def __next__(self) -> Any:
        while True:
            batches, note = next(self._parcels)
            self._tally.add(note.sums, note.skips)
            _retry.servers_heard.update(note.servers)
            if note.error is not None:
                raise _take_error(note, note.error)
            if note.snapshot:
                earlier = self._lanes[note.worker] if note.is_patch else None
                self._lanes[note.worker] = _Log(note.snapshot, earlier)
            if batches:
                self._given += 1
                self._turn, self._samples = (note.worker + 1) % len(self._lanes), note.samples
                if self._is_endless:
                    self._tally.endless_input(is_shard=False)
                return batches[0]

    @property
    def current(self) -> Id:
        return ParcelId(self._given, self._samples)

    def snapshot(self, as_patch: bool) -> Snapshot:
        return {"given": self._given, "turn": self._turn, "lanes": list(self._lanes)}
