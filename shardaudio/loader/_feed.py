"""What runs in a worker, and the parcels that it sends."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..errors import ShardAudioError
from ..pipeline._batched import Batched
from ..pipeline._closures import PicklesClosures
from ..pipeline._data_pipeline import DataPipeline
from ..pipeline._epoch import SharedNumbers
from ..pipeline._scope import Scope
from ..pipeline._snapshot import Snapshot, for_sending
from ..storage import _retry

_WHOLE_EVERY = 256  # A whole snapshot lets the main process drop the patches before it.


@dataclass(slots=True)
class Note:
    """What comes with a batch. It is no container, so pinning memory passes over it."""

    worker: int
    sums: dict[str, float]
    skips: dict[str, int]
    samples: int = 0
    snapshot: bytes = b""
    """JSON, so that the main process need not open it until a state is asked for."""
    is_patch: bool = False
    error: ShardAudioError | None = None
    trace: str = ""
    servers: frozenset[str] = field(default_factory=lambda: frozenset(_retry.servers_heard))
    """Those that have answered, so that the next epoch's workers wait out their outages."""


class Parcel(NamedTuple):
    batches: list[Any]
    """One, or none in a worker's last parcel and in one that only gives up a turn."""
    note: Note


class SharedScope(SharedNumbers):
    """What workers need of the loader's scope. Persistent ones see it change."""

    def __init__(self) -> None:
        super().__init__(9)

    def set(self, scope: Scope) -> None:
        numbers = scope.epoch or 0, scope.passes[-1], scope.chosen_at, scope.version, scope.deal
        self.numbers[:] = *numbers, scope.may_split, scope.is_unsplit, *(scope.in_group or (0, 0))

    def get(self, rotates: bool) -> Scope:
        epoch, lap, chosen_at, version, deal, may_split, is_unsplit, rank, size = self.numbers
        return Scope(
            epoch,
            chosen_at=chosen_at,
            passes=(lap,),
            version=version,
            deal=deal,
            turn=lap * rotates,
            in_group=(rank, size) if size else None,
            may_split=bool(may_split),
            is_unsplit=bool(is_unsplit),
        )


def workers_pipeline(loader: DataLoader[Any]) -> DataPipeline:
    """It also does DataLoader's batching, so that each batch is one parcel."""
    size = loader.batch_size
    return DataPipeline(loader.dataset, Batched(size, None, not loader.drop_last) if size else None)


class Feed(PicklesClosures, IterableDataset[Parcel]):
    def __init__(self, loader: DataLoader[Any], pipeline: DataPipeline, rotates: bool) -> None:
        self.dataset = loader.dataset
        self.scope = SharedScope()
        self.saved: Snapshot = None
        """Where the first iteration starts."""
        self._pipeline = pipeline
        self._collate = loader.collate_fn
        self._has_workers = loader.num_workers > 0
        self._rotates = rotates
        self._servers = frozenset(_retry.servers_heard)

    def __iter__(self) -> Iterator[Parcel]:
        _retry.servers_heard.update(self._servers)
        saved, self.saved = self.saved, None
        return self._parcels(self.scope.get(self._rotates), saved)

    def _parcels(self, scope: Scope, saved: Snapshot) -> Iterator[Parcel]:
        info, tally = get_worker_info(), scope.tally
        worker = info.id if info and self._has_workers else 0
        if saved and worker < saved["turn"]:  # A DataLoader always starts with worker 0.
            yield Parcel([], Note(worker, {}, {}))
        cursor = self._pipeline._start(scope, saved and saved["lanes"][worker])
        try:
            for number, batch in enumerate(cursor):
                samples, is_patch = tally.output(cursor.current, batch), number % _WHOLE_EVERY > 0
                snapshot = for_sending(cursor.snapshot(is_patch))
                note = Note(worker, *tally.take(), samples, snapshot, is_patch)
                yield Parcel([self._finish(batch)], note)
        except ShardAudioError as error:
            # DataLoader would rebuild it from its message, without `url` and `member`.
            trace = traceback.format_exc() if self._has_workers else ""
            yield Parcel([], Note(worker, *tally.take(), error=error, trace=trace))
        else:
            snapshot = for_sending(cursor.snapshot(False))
            yield Parcel([], Note(worker, *tally.take(), 0, snapshot))

    def _finish(self, batch: Any) -> Any:
        batch = self._collate(batch)
        if self._has_workers and type(batch) is dict and type(batch.get("lengths")) is Tensor:
            return {**batch, "lengths": _by_value(batch["lengths"])}
        return batch


class _ByValue(NamedTuple):
    """Arrives as a tensor, without the shared file and the connection that each tensor costs."""

    array: NDArray[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _to_tensor, (self.array,)


def _to_tensor(array: NDArray[Any]) -> Tensor:
    return torch.tensor(array, device="cpu")


def _by_value(lengths: Tensor) -> Tensor | _ByValue:
    is_plain = lengths.is_cpu and lengths.dtype is torch.int64 and not lengths.is_sparse
    return _ByValue(lengths.numpy()) if is_plain else lengths


def unchanged(parcel: Any) -> Any:
    return parcel


class StartWorker(NamedTuple):
    worker_init_fn: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        # Programs reach their own dataset through get_worker_info(), which is frozen.
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
