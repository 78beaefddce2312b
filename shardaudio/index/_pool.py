"""Finds or builds many shards' indexes at once."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from .._processes import ProcessPool, WorkerDiedError, usable_cores
from .._progress import ProgressBar
from ..storage._address import Address
from ._store import IndexStore, StoredIndex

_WORTH_PROCESSES_BYTES = 16 << 20
_MOST_WORKERS = 16


def ensure_indexes(
    shards: Sequence[Address], store: IndexStore, workers: int | None, progress: bool | None
) -> list[StoredIndex]:
    """Each shard's index. `progress=None` shows a bar on a terminal."""
    is_remote = all(shard.path is None for shard in shards)
    workers = workers or (_MOST_WORKERS if is_remote else min(usable_cores(), _MOST_WORKERS))
    threads = ThreadPoolExecutor(workers, "shardaudio")
    try:
        indexes = {n: found for n, found in enumerate(threads.map(store.find, shards)) if found}
        missing = [number for number in range(len(shards)) if number not in indexes]
        if not missing:
            return list(indexes.values())
        random.Random().shuffle(missing)  # so that ranks which start together share the work
        with (
            _processes_for([shards[number] for number in missing], workers) as processes,
            contextlib.closing(ProgressBar(progress, leave=True)) as bar,
        ):
            jobs = {threads.submit(_build, shards[n], store, processes): n for n in missing}
            bar.start("Indexing", len(jobs), "shard")
            for job in as_completed(jobs):
                bar.advance()
                indexes[jobs[job]] = job.result()
        return [indexes[number] for number in range(len(shards))]
    finally:
        threads.shutdown(cancel_futures=True)


def _processes_for(shards: list[Address], workers: int) -> ProcessPool:
    """Parsing headers holds the interpreter's lock, so large local shards need processes."""
    paths = [shard.path for shard in shards if shard.path]
    if sum(os.path.getsize(p) for p in paths if os.path.isfile(p)) > _WORTH_PROCESSES_BYTES:
        with contextlib.suppress(OSError):  # No process can be started.
            return ProcessPool(min(workers, len(paths)))
    return ProcessPool(1)


def _build(shard: Address, store: IndexStore, processes: ProcessPool) -> StoredIndex:
    if found := store.find(shard):  # Another rank may have built it by now.
        return found
    if shard.path:
        with contextlib.suppress(WorkerDiedError):  # This thread then builds it, or says why not.
            local = dataclasses.replace(shard, options=None)  # They may not be picklable.
            return processes.submit(store.build, local).result()
    return store.build(shard)
