"""Memory for batches. Fresh pages cost as much as decoding into them, so it is used again, but
only once nothing, in any process, refers to the batch that was in it."""

from __future__ import annotations

import math
import mmap
import os
import sys
import weakref
from collections import deque
from typing import Any

import filelock
import numpy as np
import torch

from ..audio._clip import Samples

Shape = tuple[int, int, int]
_Storage: Any = torch.UntypedStorage  # for what torch.multiprocessing itself calls
_SPARE_BLOCKS = 2
_MOST_FILES = 8
_MOST_LENT = 16  # Each holds a file descriptor, and a wrapper around us may keep many batches.


class BatchMemory:
    def __init__(self) -> None:
        self._spare: deque[Samples] = deque(maxlen=_SPARE_BLOCKS)

    def take(self, shape: Shape) -> tuple[torch.Tensor, Samples]:
        """A tensor, and the array through which to fill it. Both hold whatever was there."""
        size = math.prod(shape)
        block = self._spare.pop() if self._spare else None
        # A batch that is kept holds its whole block, so that must not be far too large.
        if block is None or not size <= len(block) <= 4 * size:
            # NumPy asks for huge pages, which torch.empty does not.
            block = np.empty(size + size // 4, np.float32)
        array = block[:size].reshape(shape)
        token = array.view()  # The tensor's storage alone refers to this one.
        weakref.finalize(token, self._spare.append, block).atexit = False
        return torch.from_numpy(token), array


class SharedBatchMemory(BatchMemory):
    """For batches that leave a worker, which torch would otherwise copy into shared memory."""

    def __init__(self) -> None:
        super().__init__()
        self._memory_files: deque[_MemoryFile] = deque(maxlen=_MOST_FILES)
        self._lent: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._has_memory_files = sys.platform == "linux" and hasattr(os, "memfd_create")

    def take(self, shape: Shape) -> tuple[torch.Tensor, Samples]:
        size = math.prod(shape)
        if size and self._has_memory_files and len(self._lent) < _MOST_LENT:
            try:
                storage, array = self._free_file().lend(size)
            except OSError:  # A sandbox may lack memfd, /proc or locks.
                self._has_memory_files = False
            else:
                self._lent.add(storage)
                tensor = torch.empty(0, dtype=torch.float32, device="cpu").set_(storage)
                return tensor.view(shape), array.reshape(shape)
        return super().take(shape)

    def _free_file(self) -> _MemoryFile:
        file = next((each for each in self._memory_files if each.is_free()), None)
        if file is None:
            file = _MemoryFile()
            self._memory_files.append(file)
        return file


class _MemoryFile:
    """A file in memory that stays mapped here. Each loan opens it anew, and locks it.

    Linux drops that lock when the loan's last descriptor and mapping are gone, wherever they went.
    """

    def __init__(self) -> None:
        self._file = open(os.memfd_create("shardaudio"), "r+b", 0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._samples: Samples = np.empty(0, np.float32)

    def is_free(self) -> bool:
        if not filelock.lock_descriptor(self._file.fileno(), blocking=False):
            return False
        filelock.unlock_descriptor(self._file.fileno())
        return True

    def lend(self, size: int) -> tuple[torch.UntypedStorage, Samples]:
        if not size <= len(self._samples) <= 16 * size:
            self._file.truncate(8 * size)  # Pages that are never written cost nothing.
            self._samples = np.frombuffer(mmap.mmap(self._file.fileno(), 0), np.float32)
        with open(f"/proc/self/fd/{self._file.fileno()}", "r+b", 0) as loan:
            filelock.lock_descriptor(loan.fileno())
            storage = _Storage._new_shared_fd_cpu(loan.fileno(), 4 * size)
        if self.is_free():
            raise OSError("a loan does not hold its lock")
        return storage, self._samples[:size]
