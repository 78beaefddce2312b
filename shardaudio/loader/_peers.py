"""How the ranks that have a loader talk: over gloo, apart from the model's collectives.

`new_group` needs every rank of the world. These connections are made through the store of the
loader's group, and need only its members.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from ..engine._lane import has_process_group
from ..errors import RankError

Group: TypeAlias = Any

_GUESS_SECONDS, _WARN_SECONDS = 10, 30
_ADVICE = (
    "Every rank of the loader's group must have the loader, and use it at the same points. Where "
    "only some ranks have it, as under pipeline parallelism, give it their process group as group=."
)

_connected: dict[tuple[Group, str], Peers] = {}
atexit.register(_connected.clear)  # Gloo's threads must end before the interpreter does.


def peers_of(group: Group, world_size: int, purpose: str) -> Peers | None:
    """None for a rank that is alone. `world_size` is the number of shares that the data has."""
    if group is None and world_size == 1:
        return None
    if not has_process_group():
        raise RankError(
            f"{purpose} on {world_size} ranks needs torch.distributed. Call init_process_group "
            "first."
        )
    size = dist.get_world_size(group)
    if size % world_size:
        raise RankError(
            f"The dataset has world_size={world_size}, but {purpose} would wait for {size} ranks. "
            f"{_ADVICE}"
        )
    if size == 1:
        return None
    # Several ranks may read each share, as under tensor parallelism. Or the others read nothing.
    is_guess = group is None and size != world_size
    key = group or dist.group.WORLD, purpose
    if key not in _connected:
        _connected[key] = Peers(*key, is_guess)
    return _connected[key]


class Peers:
    def __init__(self, group: Group, purpose: str, is_guess: bool) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._purpose = purpose
        self._lock, self._is_talking = threading.RLock(), False
        # torch 2.4 lacks `group.get_group_store()`. tests/loader/test_ranks.py guards this name.
        of_group = dist.distributed_c10d._get_process_group_store(group)
        store: Any = dist.distributed_c10d.PrefixStore(f"shardaudio {purpose}", of_group)
        self._meet(store, _GUESS_SECONDS if is_guess else store.timeout.total_seconds())
        self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, store.timeout)

    def _meet(self, store: Any, seconds: float) -> None:
        """Wait for the others, and name those that do not come."""
        store.set(f"here {self.rank}", "")
        began, has_warned = time.monotonic(), False
        while not store.check([f"here {rank}" for rank in range(self.size)]):
            waited = time.monotonic() - began
            if waited > seconds or (waited > _WARN_SECONDS and not has_warned):
                missing = [rank for rank in range(self.size) if not store.check([f"here {rank}"])]
                problem = f"{self._purpose} has waited {waited:.0f} s for the ranks {missing}."
                if waited > seconds:
                    raise RankError(f"{problem} {_ADVICE}")
                warnings.warn(f"{problem} {_ADVICE}", stacklevel=2)
                has_warned = True
            time.sleep(min(0.002 + waited / 10, 1))

    def largest(self, *numbers: int) -> list[int]:
        """The largest that any rank has of each number."""
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        with self._talking():
            self._gloo.allreduce(tensor, dist.ReduceOp.MAX).wait()
        return tensor.tolist()

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's data."""
        with self._talking():
            sizes = self._all_gather(torch.tensor([len(data)], device="cpu"))
            padded = _as_tensor(data.ljust(max(map(int, sizes))))
            parts = zip(self._all_gather(padded), sizes, strict=True)
            return [part[: int(size)].numpy().tobytes() for part, size in parts]

    def broadcast(self, make: Callable[[], bytes], sender: int) -> bytes:
        """What `make` returns on the sender."""
        data = make() if self.rank == sender else b""
        (size,) = self.largest(len(data))
        tensor = _as_tensor(data.ljust(size))
        with self._talking():
            self._gloo.broadcast(tensor, sender).wait()
        return tensor.numpy().tobytes()

    def _all_gather(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        tensors = [torch.empty_like(tensor) for _ in range(self.size)]
        self._gloo.allgather([tensors], [tensor]).wait()
        return tensors

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        with self._lock:
            if self._is_talking:
                raise RankError(
                    f"A signal handler cannot use {self._purpose} while its thread does. Save "
                    "this rank's own state there, with state_dict(gather=False)."
                )
            self._is_talking = True
            try:
                yield
            except RankError:
                raise
            except RuntimeError as error:
                raise RankError(
                    f"{self._purpose} lost another rank, or waited too long for it. {_ADVICE}"
                ) from error
            finally:
                self._is_talking = False


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
