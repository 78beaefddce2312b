"""Where packed shards go, and how a run that was interrupted carries on.

A shard that exists is compared with what would be written. The journal only spares that work. It
records, for each finished shard, a digest of all the input up to its end.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from ..._problems import UsageError
from ...cli._arguments import SHARD_NUMBER, Options
from ...errors import StorageError
from ...storage._open import local_path
from ...storage._put import lock, writing
from ...storage._redact import redact
from ...storage._urls import INDEX_SUFFIX
from .._tar_stream import compression_of_name

_JOURNAL_VERSION = 1
_NAME = re.compile(r"((?:[^%]|%%)*)(?:%(0\d+)?d((?:[^%]|%%)*))?")


class Output:
    """The shards that a pattern names. A name without a number is that of a single shard."""

    def __init__(self, pattern: str, options: Options, overwrite: bool) -> None:
        self.options, self.overwrite = options, overwrite
        path = local_path(pattern)
        folder, name = pattern.rpartition("/")[::2] if path is None else os.path.split(path)
        match = _NAME.fullmatch(name)
        is_tar = re.search(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", name)
        if not (match and is_tar) or re.search(r"[{}]", name) or pattern.startswith("pipe:"):
            raise UsageError(
                f"the output {redact(pattern)!r} must be a path or URL that ends in .tar, with one "
                "place for the shard's number, as in 'out/train-%06d.tar'."
            )
        if match[3] is None and SHARD_NUMBER.search(folder) and not os.path.isdir(folder):
            raise UsageError("the shard's number belongs in its file name, not in a folder's.")
        self.is_local, self.is_numbered = path is not None, match[3] is not None
        self.folder, self._name = folder, name
        self.compression = compression_of_name(name)
        self._before, self._after = (part.replace("%%", "%") for part in (match[1], match[3] or ""))
        self._width = int(match[2] or 1)
        self._real_folder = os.path.realpath(folder) if self.is_local else folder

    def url(self, number: int) -> str:
        return self._join(f"{number:0{self._width}}" * self.is_numbered)

    def braces(self, count: int) -> str:
        """A URL for reading the first `count` shards."""
        if count == 1:
            return self.url(0)
        return self._join(f"{{{0:0{self._width}}..{count - 1:0{self._width}}}}")

    def _join(self, number: str) -> str:
        name = self._before + number + self._after
        return os.path.join(self.folder, name) if self.is_local else f"{self.folder}/{name}"

    def _number_of(self, name: str) -> int | None:
        digits = name.removeprefix(self._before).removesuffix(self._after)
        number = int(digits) if digits.isdecimal() else 0
        return number if os.path.basename(self.url(number)) == name else None

    def names(self, real_path: str) -> bool:
        """Whether that is one of these shards, or its index."""
        folder, name = os.path.split(real_path)
        is_here = folder == self._real_folder
        return is_here and self._number_of(name.removesuffix(INDEX_SUFFIX)) is not None

    def work_folder(self) -> str:
        pattern = self._name if self.is_local else f"{self.folder}/{self._name}"
        digest = hashlib.blake2b(os.fsencode(pattern), digest_size=8)
        name = f".shardaudio-pack-{digest.hexdigest()}"
        return os.path.join(self._real_folder if self.is_local else tempfile.gettempdir(), name)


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
