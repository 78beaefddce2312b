"""Packs a folder, manifests or other shards: it finds the samples, orders them and writes them."""

from __future__ import annotations

import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ..._problems import Problem, UsageError, warning
from ..._processes import ProcessPool, in_order
from ..._progress import ProgressBar
from ...audio._backend import backend
from ...audio._encode import FORMATS, nearest_rate
from ...audio._probe import has_audio_extension
from ...corpus._items import Item
from ...corpus._loose_files import LooseFiles
from ...corpus._manifest import is_manifest, is_table, role_of_table
from ...corpus._metadata import NO_ROW
from ...errors import SampleError, ShardNotFoundError
from ...formats._keys import KeyRule
from ...labels._options import Reading
from ...storage._access import Access
from ...storage._open import is_remote, local_path
from ...storage._redact import redact
from ._convert import Recipe
from ._journal import open_journal
from ._output import Output
from ._run import Limits, PackRun
from ._spool import spool_shard

_DEFAULT_SHARD_BYTES = 10**9
_SPOOLS_AHEAD = 4

_InputKind = Literal["folder", "manifest", "shards"]


@dataclass(frozen=True, kw_only=True)
class Packer:
    """The settings of `shardaudio pack`. Those without a note are as its options of that name."""

    output: Output
    max_count: int | None
    max_size: int | None
    format: str | None
    sample_rate: int | None
    mono: bool
    shuffle_seed: int | None
    """None keeps the order of the input."""
    keys: KeyRule | None
    key_column: str | None
    keeps_all: bool
    """Whether a folder's files that have no audio are packed too."""
    uses_metadata: bool
    """Whether a folder's `metadata.csv` and the like give its rows."""
    root: str | None
    reading: Reading
    """How to read a manifest."""
    skip_bad: bool
    workers: int
    progress: ProgressBar
    on_problems: Callable[[list[Problem]], None]
    """Gets the errors and warnings as they come."""

    def pack(self, urls: list[str]) -> list[dict[str, Any]]:
        """Write the shards. Returns each one's `url`, `samples`, `bytes` and `written`."""
        recipe, limits, kind = self._recipe(), self._limits(), self._kind_of(urls)
        if recipe.converts:
            backend()  # Any warning comes here, rather than from each worker.
        count = 1 if "-" in urls else self.workers  # Workers have no standard input.
        # The workers start first, so that they do not inherit the journal's lock.
        with ProcessPool(count, may_fork=True) as pool:
            listed = None if kind == "shards" else self._list(kind, urls)
            with open_journal(self.output) as journal:
                items = listed or self._spool(urls, journal.scratch, pool)
                if self.shuffle_seed is not None:
                    self.progress.start("Reading", None, "sample")
                    items = _shuffled(items, self.shuffle_seed)
                total = len(items) if isinstance(items, list) else None
                self.progress.start("Packing", total, "sample")
                is_in_order = self.shuffle_seed is None
                run = PackRun(
                    self.output, journal, recipe, limits, self.progress, self._report, is_in_order
                )
                run.write(iter(items), pool)
        return run.shards

    def _report(self, problems: list[Problem]) -> None:
        """An error ends the run, unless `skip_bad` makes it a warning."""
        if self.skip_bad:
            problems = [problem._replace(severity="warning") for problem in problems]
        self.on_problems(problems)
        if any(problem.severity == "error" for problem in problems):
            raise SampleError("packing stopped. Mend the input, or pass --skip-bad.")

    def _recipe(self) -> Recipe:
        format, rate = self.format, self.sample_rate
        if format and rate and nearest_rate(format, rate) != rate:
            rates = FORMATS[format].rates
            raise UsageError(f"{format} has no rate of {rate} Hz. Use one of {rates}.")
        return Recipe(self.keys or "first-dot", format, rate, self.mono)

    def _limits(self) -> Limits:
        if self.output.is_numbered:
            return Limits(self.max_count or math.inf, self.max_size or _DEFAULT_SHARD_BYTES)
        if self.max_count or self.max_size:
            raise UsageError(
                "a limit needs a place for the shard's number, as in 'train-%06d.tar'."
            )
        return Limits(math.inf, math.inf)

    def _kind_of(self, urls: list[str]) -> _InputKind:
        """The one kind of all the inputs, which are checked on the way."""
        has_options = self.root or self.reading != Reading()
        kinds = {kind for url in urls if (kind := self._kind_of_one(url))}
        kind, *others = kinds or {"manifest" if has_options else "shards"}
        if others or (kind == "folder" and len(urls) > 1):
            raise UsageError("give one folder (the parent of several), or manifests, or shards.")
        for url in urls:
            path, shown = local_path(url), redact(url)
            if self.output.names(os.path.realpath(path) if path else url):
                raise UsageError(f"{shown} is both input and output. Pack to another name.")
            if kind == "shards" and has_audio_extension(shown) and not url.startswith("pipe:"):
                raise UsageError(
                    f"{shown} is an audio file. Give the folder that holds it, or a manifest "
                    "that lists it."
                )
            if path and not os.path.exists(path) and not (self.skip_bad and len(urls) > 1):
                raise ShardNotFoundError(
                    "no such file or folder. Check its spelling and the working directory.", url=url
                )
        if (kind == "shards" and has_options) or (kind == "folder" and self.root):
            raise UsageError(
                "--root, --on, --delimiter, --columns and --segments are for a manifest, such as a "
                ".jsonl or .csv file."
            )
        return kind

    def _kind_of_one(self, url: str) -> _InputKind | None:
        if os.path.isdir(local_path(url) or "") or (is_remote(url) and url.endswith("/")):
            return "folder"
        if is_table(url):
            return role_of_table(url, Access(self.output.options, cache_size=0))
        return "manifest" if is_manifest(url) else "shards"

    def _list(self, kind: _InputKind, urls: list[str]) -> list[Item]:
        """The samples of a folder or of manifests."""
        source = LooseFiles(
            urls=urls,
            is_folder=kind == "folder",
            access=Access(self.output.options, cache_size=0),
            keys=self.keys,
            root=self.root,
            reading=self.reading,
            key_column=self.key_column,
            uses_metadata=self.uses_metadata,
            keeps_all=self.keeps_all,
            is_excluded=self.output.names,
            measures=True,
        )
        self.progress.start("Listing", None, "sample")
        items, problems = [], []
        for found in source.findings():
            if isinstance(found, Problem) and found.kind == NO_ROW:
                message = f"{found.message}. Add one, or pass --no-metadata to pack no rows."
                problems.append(found._replace(severity="error", message=message))
            elif isinstance(found, Problem):
                problems.append(found)
            else:
                items.append(found)
                self.progress.advance()
        self._report(problems)
        if not items:
            message = "there is no audio to pack. Check the input."
            if kind == "folder":
                message += " To repack the shards in it, name them: 'FOLDER/*.tar'."
            raise SampleError(message, url=redact(urls[0]))
        return items

    def _spool(self, urls: list[str], folder: str, pool: ProcessPool) -> Iterator[Item]:
        """The samples of shards, which the workers unpack into `folder` a few at a time."""
        keys = self.keys or "first-dot"
        spool = functools.partial(
            spool_shard, options=self.output.options, keys=keys, key_column=self.key_column
        )
        jobs = [(url, os.path.join(folder, str(number))) for number, url in enumerate(urls)]
        seen: set[int] = set()
        for _, (items, problems) in in_order(pool, spool, jobs, min(pool.count, _SPOOLS_AHEAD)):
            for item in items:
                if hash(item.key) in seen:
                    message = (
                        "the key is a duplicate. Both samples are kept; rename one if they differ."
                    )
                    if is_table(item.shard or ""):
                        message += " --key-column takes the keys from another column."
                    problems.append(warning("duplicate-key", message, item.shard, item.key))
                seen.add(hash(item.key))
            self._report(problems)
            yield from items


def _shuffled(items: Iterable[Item], seed: int) -> list[Item]:
    """By a hash, which no version of Python or NumPy will change."""

    def sort_key(entry: tuple[int, Item]) -> bytes:
        return hashlib.blake2b(f"{seed} {entry[0]}".encode(), digest_size=16).digest()

    return [item for _, item in sorted(enumerate(items), key=sort_key)]
