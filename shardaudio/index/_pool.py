"""Finds or builds many shards' indexes at once."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from subprocess import DEVNULL, PIPE

from tqdm import tqdm

from .._cores import usable_cores
from ..errors import ShardAudioError
from ..storage._address import Address
from ._store import IndexStore, StoredIndex

_WORTH_PROCESSES_BYTES = 16 << 20
_MOST_WORKERS = 16
_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"

_Reply = tuple[StoredIndex | ShardAudioError, list[str]]
"""With the warnings."""


def _serve() -> None:
    """The child's loop. Both ends of its pipes are this module."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends us.
    with contextlib.suppress(EOFError):
        while True:
            store, shard = pickle.load(sys.stdin.buffer)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                result: StoredIndex | ShardAudioError
                try:
                    result = store.build(shard)
                except ShardAudioError as error:
                    result = error
            pickle.dump((result, [str(warning.message) for warning in caught]), sys.stdout.buffer)
            sys.stdout.buffer.flush()


class _Builders:
    """A child process for each thread, because parsing headers holds the interpreter's lock.

    multiprocessing would import the user's script again, and cannot start from a loader's worker.
    """

    def __init__(self) -> None:
        self.children: dict[int, subprocess.Popen[bytes]] = {}
        self._is_stopped = False

    def build(self, store: IndexStore, shard: Address) -> StoredIndex:
        try:
            result, messages = self._ask((store, dataclasses.replace(shard, options=None)))
        except (OSError, EOFError, pickle.UnpicklingError):
            if self._is_stopped:
                raise
            return store.build(shard)  # Slower, but it works or says why not.
        for message in messages:
            warnings.warn(message, stacklevel=1)
        if isinstance(result, ShardAudioError):
            raise result
        return result

    def stop(self) -> None:
        self._is_stopped = True
        for child in list(self.children.values()):
            child.kill()

    def _ask(self, job: object) -> _Reply:
        child = self.children.get(threading.get_ident())
        if child is None:
            command = [sys.executable, "-c", _SERVE, *map(os.path.abspath, sys.path)]
            child = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            self.children[threading.get_ident()] = child
        if child.stdin is None or child.stdout is None or child.poll() is not None:
            raise EOFError
        try:
            pickle.dump(job, child.stdin)
            child.stdin.flush()
            reply: _Reply = pickle.load(child.stdout)
        except BaseException:
            child.kill()  # Its next reply could be this job's.
            child.wait()
            raise
        return reply


def ensure_indexes(
    shards: Sequence[Address], store: IndexStore, workers: int | None, progress: bool | None
) -> list[StoredIndex]:
    """Each shard's index. `progress=None` shows a bar on a terminal."""

    def build(shard: Address) -> StoredIndex:
        if found := store.find(shard):  # Another rank may have built it by now.
            return found
        return builders.build(store, shard) if uses_processes and shard.path else store.build(shard)

    is_remote = all(shard.path is None for shard in shards)
    workers = workers or (_MOST_WORKERS if is_remote else min(usable_cores(), _MOST_WORKERS))
    builders, pool = _Builders(), ThreadPoolExecutor(workers, "shardaudio")
    try:
        indexes = {n: found for n, found in enumerate(pool.map(store.find, shards)) if found}
        missing = [number for number in range(len(shards)) if number not in indexes]
        if not missing:
            return list(indexes.values())
        random.Random().shuffle(missing)  # so that ranks which start together share the work
        paths = [path for number in missing if (path := shards[number].path)]
        local_bytes = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
        uses_processes = min(workers, len(paths)) > 1 and local_bytes > _WORTH_PROCESSES_BYTES
        jobs = {pool.submit(build, shards[number]): number for number in missing}
        hidden = None if progress is None else not progress
        with _Bar(desc="Indexing", total=len(jobs), unit="shard", disable=hidden) as bar:
            for job in as_completed(jobs):
                bar.update()
                indexes[jobs[job]] = job.result()
        return [indexes[number] for number in range(len(shards))]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        builders.stop()
        pool.shutdown()
        for child in builders.children.values():
            child.communicate()


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's own thread would outlive the bar, and be there at a fork.
