"""Makes a batch that cannot leave its worker an error.

A worker's queue pickles in a thread that prints what goes wrong and drops the batch. The main
process would wait for that batch for ever.
"""

from __future__ import annotations

import contextlib
import copy
import errno
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import get_worker_info

from ..engine._closures import PicklesClosures
from ..errors import StorageError

_MORE_ROOM = (
    "Free or enlarge /dev/shm (docker run --shm-size, or an emptyDir of medium Memory in "
    "Kubernetes), or use fewer workers."
)


class Send(PicklesClosures):
    """A `collate_fn` for workers."""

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
