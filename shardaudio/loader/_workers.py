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

from ..engine._closures import portable
from ..engine._ids import Deferred, DeliveredId, Id, apply_patches
from ..engine._lane import LaneFinder
from ..engine._random import make_key
from ..engine._scope import Scope, current_scope
from ..runner._source import PipelineSignature, Resumable, StatefulIterator
from ..runner._states import WorkersState
from ..storage._access import servers_heard
from ._in_worker import (
    BatchInfo,
    Message,
    Send,
    SharedScope,
    StartWorker,
    WorkerDataset,
    generator_for_workers,
    receive,
    starting_workers,
    unchanged,
    workers_pipeline,
)


class _WorkerTracebackError(Exception):
    pass


def _take_error(info: BatchInfo, error: Exception) -> Exception:
    """Left in the message, it would form a cycle with its traceback, and keep the workers alive."""
    info.error = None
    if info.trace:
        error.__cause__ = _WorkerTracebackError(f"in a DataLoader worker:\n{info.trace}")
    return error


class WorkerLoader(DataLoader[Any], Resumable):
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
        self.lanes = max(self.num_workers, 1)
        self.pipeline = workers_pipeline(self)
        self._kept: DataLoader[Message] | None = None
        self._reader: weakref.ref[_WorkersIterator] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": None, "_reader": None}

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._start(current_scope() or Scope(0, passes=(0,)), None)

    def _start(self, scope: Scope, saved: WorkersState | None) -> _WorkersIterator:
        epoch, pass_number = scope.epoch or 0, scope.passes[-1]
        # Restarting workers that an earlier iterator still reads would hand it another epoch.
        is_in_use = self._reader is not None and self._reader() is not None
        loader = None if saved or is_in_use else self._kept
        if loader is None:
            self._kept = None
            changed: dict[str, Any] = {
                "dataset": WorkerDataset(self, self.pipeline, self._is_endless)
            }
            if self.generator is None:
                # Drawing workers' seeds from torch's own generator would, in a resumed run, put
                # the model's dropout out of step.
                place = epoch, pass_number, saved and saved["given"], LaneFinder().find().rank
                seed = make_key(torch.initial_seed(), *place)
                changed["generator"] = generator_for_workers(seed)
            loader = DataLoader(**self._arguments | changed)
            self._kept = loader if loader.persistent_workers else None
        in_worker: Any = loader.dataset
        in_worker.scope.set(scope)
        in_worker.saved = saved
        scope.stats.lanes = self.lanes
        saved = saved or {"given": 0, "turn": 0, "lanes": [None] * self.lanes}
        with starting_workers():
            iterator = _WorkersIterator(iter(loader), scope, saved, self._is_endless)
        self._reader = weakref.ref(iterator)
        return iterator

    def scope_in_worker(self, scope: Scope) -> Scope:
        shared = SharedScope()
        shared.set(scope)
        return shared.get(self._is_endless)

    def _signature(self) -> PipelineSignature:
        result = self.pipeline._signature()
        result.can_recall = False
        return result


@dataclass(frozen=True, slots=True)
class _StateLog(Deferred):
    """A worker's states, newest first, back to a whole one."""

    state: bytes
    earlier: _StateLog | None

    def resolve(self) -> Any:
        logs, result = [self], None
        while logs[-1].earlier is not None:
            logs.append(logs[-1].earlier)
        for log in reversed(logs):
            result = apply_patches(result, json.loads(log.state))
        return result


class _WorkersIterator(StatefulIterator[WorkersState]):
    """Keeps each worker's state of its last batch delivered, so prefetching cannot skew it."""

    def __init__(
        self, messages: Iterator[Message], scope: Scope, saved: WorkersState, is_endless: bool
    ) -> None:
        self._messages = messages
        self._stats = scope.stats
        self._lanes: list[Any] = list(saved["lanes"])
        self._given = saved["given"]
        self._turn = saved["turn"]
        self._samples = 0
        self._is_endless = is_endless

    def __next__(self) -> Any:
        while True:
            batches, info = receive(next(self._messages))
            self._stats.add(info.sums, info.skips)
            servers_heard.update(info.servers)
            if info.error is not None:
                raise _take_error(info, info.error)
            if info.state:
                earlier = self._lanes[info.worker] if info.is_patch else None
                self._lanes[info.worker] = _StateLog(info.state, earlier)
            if batches:
                self._given += 1
                self._turn, self._samples = (info.worker + 1) % len(self._lanes), info.samples
                if self._is_endless:
                    self._stats.endless_input(is_shard=False)
                return batches[0]

    @property
    def current_id(self) -> Id:
        return DeliveredId(self._given, self._samples)

    def get_state(self, as_patch: bool) -> WorkersState:
        return {"given": self._given, "turn": self._turn, "lanes": list(self._lanes)}
