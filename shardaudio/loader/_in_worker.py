"""How a worker starts, what runs in it, and the messages that it sends."""

from __future__ import annotations

import contextlib
import copy
import errno
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..engine._closures import PicklesClosures
from ..engine._epoch import SharedNumbers
from ..engine._ids import for_sending
from ..engine._scope import Scope
from ..errors import ShardAudioError, StorageError
from ..runner._pipeline import Pipeline
from ..runner._states import WorkersState
from ..stages._batched import Batched
from ..storage._access import servers_heard

_WHOLE_EVERY = 256  # A whole state lets the main process drop the patches before it.

_MORE_ROOM = (
    "Free or enlarge /dev/shm (docker run --shm-size, or an emptyDir of medium Memory in "
    "Kubernetes), or use fewer workers."
)


@dataclass(slots=True)
class BatchInfo:
    """What comes with a batch. It is no container, so pinning memory passes over it."""

    worker: int
    sums: dict[str, float]
    skips: dict[str, int]
    samples: int = 0
    state: bytes = b""
    """JSON, so that the main process need not open it until the loader is saved."""
    is_patch: bool = False
    error: ShardAudioError | None = None
    trace: str = ""
    servers: frozenset[str] = field(default_factory=lambda: frozenset(servers_heard))
    """Those that have answered, so that the next epoch's workers wait out their outages."""


class Message(NamedTuple):
    batches: list[Any]
    """One, or none in a worker's last message and in one that only gives up a turn."""
    info: BatchInfo


class SharedScope(SharedNumbers):
    """What workers need of the loader's scope. Persistent ones see it change."""

    _FIELDS = ("epoch", "set_epoch_time", "version", "split_epoch", "may_split", "is_unsplit")

    def __init__(self) -> None:
        super().__init__(3 + len(self._FIELDS))

    def set(self, scope: Scope) -> None:
        fields = [getattr(scope, name) or 0 for name in self._FIELDS]
        self.numbers[:] = scope.passes[-1], *(scope.in_group or (0, 0)), *fields

    def get(self, is_endless: bool) -> Scope:
        pass_number, group_rank, group_size, *fields = self.numbers
        return Scope(
            **dict(zip(self._FIELDS, fields, strict=True)),
            passes=(pass_number,),
            is_endless=is_endless,
            rank_shift=pass_number if is_endless else 0,
            in_group=(group_rank, group_size) if group_size else None,
        )


def workers_pipeline(loader: DataLoader[Any]) -> Pipeline:
    """It also does DataLoader's batching, so that each batch is one message."""
    size = loader.batch_size
    return Pipeline(loader.dataset, Batched(size, None, not loader.drop_last) if size else None)


class WorkerDataset(PicklesClosures, IterableDataset[Message]):
    def __init__(self, loader: DataLoader[Any], pipeline: Pipeline, is_endless: bool) -> None:
        self.dataset = loader.dataset
        self.scope = SharedScope()
        self.saved: WorkersState | None = None
        """Where the first iteration starts."""
        self._pipeline = pipeline
        self._collate = loader.collate_fn
        self._has_workers = loader.num_workers > 0
        self._is_endless = is_endless
        self._servers = frozenset(servers_heard)

    def __iter__(self) -> Iterator[Message]:
        servers_heard.update(self._servers)
        saved, self.saved = self.saved, None
        return self._messages(self.scope.get(self._is_endless), saved)

    def _messages(self, scope: Scope, saved: WorkersState | None) -> Iterator[Message]:
        started_as, stats = get_worker_info(), scope.stats
        worker = started_as.id if started_as and self._has_workers else 0
        if saved and worker < saved["turn"]:  # A DataLoader always starts with worker 0.
            yield Message([], BatchInfo(worker, {}, {}))
        batches = self._pipeline._start(scope, saved["lanes"][worker] if saved else None)
        try:
            for number, batch in enumerate(batches):
                samples = stats.output(batches.current_id, batch)
                is_patch = number % _WHOLE_EVERY > 0
                state = for_sending(batches.get_state(is_patch))
                info = BatchInfo(worker, *stats.take(), samples, state, is_patch)
                yield Message([self._finish(batch)], info)
        except Exception as error:  # A built-in name: Python may clear ours before it closes this.
            if not isinstance(error, ShardAudioError):
                raise
            # DataLoader would rebuild it from its message, without `url` and `member`.
            trace = traceback.format_exc() if self._has_workers else ""
            yield Message([], BatchInfo(worker, *stats.take(), error=error, trace=trace))
        else:
            state = for_sending(batches.get_state(as_patch=False))
            yield Message([], BatchInfo(worker, *stats.take(), 0, state))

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


def unchanged(message: Any) -> Any:
    return message


class StartWorker(NamedTuple):
    worker_init_fn: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        # Programs reach their own dataset through get_worker_info(), which is frozen.
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)


class Send(PicklesClosures):
    """A `collate_fn` for workers, which makes a batch that cannot leave its worker an error.

    A worker's queue pickles in a thread that prints what goes wrong and drops the batch. The main
    process would wait for that batch for ever.
    """

    def __init__(self, collate: Callable[[Any], Any] | None = None) -> None:
        self._collate = collate

    def __call__(self, values: Any) -> Any:
        batch = values if self._collate is None else self._collate(values)
        return batch if get_worker_info() is None else _Sent(batch)


@dataclass(frozen=True, slots=True)
class _Unsent:
    error: StorageError


def receive(batch: Any) -> Any:
    """The main process's side of `Send`."""
    if type(batch) is _Unsent:
        raise copy.copy(batch.error)  # The error itself would form a cycle with its traceback.
    return batch


class _Sent:
    """Arrives as the batch, or as an `_Unsent`."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            data = ForkingPickler.dumps(self._batch)
        except Exception as cause:
            data = ForkingPickler.dumps(_Unsent(_failure(cause)))
        return ForkingPickler.loads, (bytes(data),)


def _failure(cause: Exception) -> StorageError:
    advice = "Let batches hold only what can be pickled, and check the limit on open files."
    if isinstance(cause, RuntimeError) and "file" in str(cause):
        advice = f"Tensors travel in shared memory, which may be full. {_MORE_ROOM}"
    return StorageError(f"A worker cannot send a batch ({cause}). {advice}")


@contextlib.contextmanager
def starting_workers() -> Iterator[None]:
    """Their queues' locks lie in shared memory too."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise StorageError(f"Workers cannot start: shared memory is full. {_MORE_ROOM}") from error


def generator_for_workers(seed: int) -> torch.Generator:
    """DataLoader draws its workers' seed on the default device, and needs a generator there."""
    return torch.Generator(torch.get_default_device()).manual_seed(seed)
