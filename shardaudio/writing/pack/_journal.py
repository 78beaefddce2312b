"""The record of finished shards, from which an interrupted run of `pack` carries on.

A shard that exists is compared with what would be written. The journal only spares that work. It
records, for each finished shard, a digest of all the input up to its end.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from typing import Any

from ..._problems import UsageError
from ...errors import StorageError
from ...storage._put import lock, writing
from ._output import Output

_JOURNAL_VERSION = 1


class Journal:
    def __init__(self, file: io.FileIO, scratch: str) -> None:
        self._file = file
        self.scratch = scratch
        """An empty folder, which goes at the end of the run."""
        self.entries: list[dict[str, Any]] = []
        self._ends = [0]
        for line in file.readall().splitlines(keepends=True):
            try:
                entry = json.loads(line)
                if not line.endswith(b"\n") or entry["version"] != _JOURNAL_VERSION:
                    break
            except (ValueError, KeyError, TypeError):
                break
            self.entries.append(entry)
            self._ends.append(self._ends[-1] + len(line))

    def keep(self, count: int) -> None:
        """Drop all entries after the first `count`."""
        self._file.truncate(self._ends[count])

    def add(self, entry: dict[str, Any]) -> None:
        self._file.write(json.dumps({"version": _JOURNAL_VERSION, **entry}).encode() + b"\n")


@contextlib.contextmanager
def open_journal(output: Output) -> Iterator[Journal]:
    """It is also the lock against a second run, and stays only after a run that did not finish."""
    folder = output.work_folder()
    scratch = os.path.join(folder, "scratch")
    with writing(folder if not output.is_local else output.url(0)):
        os.makedirs(folder, 0o777 if output.is_local else 0o700, exist_ok=True)
        if not output.is_local and hasattr(os, "getuid") and os.lstat(folder).st_uid != os.getuid():
            raise StorageError("it is another user's. Set TMPDIR to a folder of yours.", url=folder)
        file = io.FileIO(os.path.join(folder, "journal.jsonl"), "a+")
    with file:
        if lock(file) is False:
            raise UsageError("another pack is writing these shards. Wait for it, or end it.")
        shutil.rmtree(scratch, ignore_errors=True)
        os.mkdir(scratch)
        file.seek(0)
        is_done = False
        try:
            yield Journal(file, scratch)
            is_done = True
        finally:
            is_needed = not is_done and os.fstat(file.fileno()).st_size
            shutil.rmtree(scratch if is_needed else folder, ignore_errors=True)
