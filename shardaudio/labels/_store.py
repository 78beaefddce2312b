"""Where the table of some label files is kept: in memory if they are small, else on disk."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sqlite3
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._importing import importing
from ..errors import LabelError, ShardAudioError, StorageError
from ..index._store import default_folder
from ..storage._access import Access
from ..storage._address import Address
from ..storage._checked import BadCopyError
from ..storage._local import leftovers_of, replacing
from ..storage._open import is_remote, local_path
from ..storage._redact import redact, unsigned
from ._options import Reading
from ._table import Table, connect
from ._table_build import write_table

SUFFIX = ".salabels"
MOST_BYTES_IN_MEMORY = 2 << 20
_MOST_OPEN_FILES = 48
_REQUESTS_AT_ONCE = 16

_with_open_files: defaultdict[int, deque[weakref.ref[TableStore]]] = defaultdict(deque)
"""By process, the oldest first. A blend of many corpora would otherwise run out of descriptors."""


class TableStore:
    """Reads the files at once. Each process opens the table, from its bytes or its address."""

    def __init__(self, urls: Sequence[str], access: Access, reading: Reading) -> None:
        self._urls = [os.path.abspath(path) if (path := local_path(url)) else url for url in urls]
        self._access, self._reading = access, reading
        self._path, self._data = "", b""
        sources = versions_of(self._urls, self._access)
        if all(sources) and sum(size for size, _ in sources) <= MOST_BYTES_IN_MEMORY:
            with self._scratch_file() as scratch:
                write_table(scratch, urls, access, reading, sources)
                self._data = Path(scratch).read_bytes()
            table = self._open()
        else:
            # A file that can tell its version keeps its table when its URL is signed again.
            places = [unsigned(url) for url in self._urls] if are_known(sources) else self._urls
            settings = [reading.on, places, *([reading] if any(reading[1:]) else [])]
            name = hashlib.blake2b(json.dumps(settings).encode(), digest_size=16).hexdigest()
            self._path = os.path.abspath(os.path.join(default_folder(), name + SUFFIX))
            table = self._find(sources) or self._build(sources)
        self.facts = table.facts
        # A forked child leaves its parent's table alone, which a thread may have been reading.
        self._tables: dict[int, Table] = {}
        self._keep(table)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_tables": {}}

    @property
    def table(self) -> Table:
        """This and the table's methods may raise BadCopyError, which `repair` answers."""
        if (table := self._tables.get(os.getpid())) is None:
            table = self._open()
            if table.facts.content != self.facts.content:
                raise BadCopyError
            self._keep(table)
        return table

    def _keep(self, table: Table) -> None:
        """A table closes with its last reference, so none is taken from a thread in mid-read."""
        process = os.getpid()
        self._tables[process] = table
        if self._path:
            stores = _with_open_files[process]
            stores.append(weakref.ref(self))
            if len(stores) > _MOST_OPEN_FILES and (oldest := stores.popleft()()):
                oldest._tables.pop(process, None)

    def _open(self) -> Table:
        if self._path:
            try:
                return Table(connect(self._path, "mode=ro&immutable=1"))
            except sqlite3.Error as error:
                raise BadCopyError from error
        with self._scratch_file() as scratch:  # Python 3.10's sqlite3 cannot open bytes.
            Path(scratch).write_bytes(self._data)
            memory = sqlite3.connect(":memory:", check_same_thread=False)
            with contextlib.closing(connect(scratch, "immutable=1")) as file:
                file.backup(memory)
        return Table(memory)

    @contextlib.contextmanager
    def _scratch_file(self) -> Iterator[str]:
        with (
            self._writing("the temporary folder", "TMPDIR"),
            tempfile.TemporaryDirectory() as folder,
        ):
            yield os.path.join(folder, "table")

    def repair(self) -> None:
        damaged = self._tables.get(os.getpid())
        table = self._build(
            versions_of(self._urls, self._access), damaged.facts.seed if damaged else None
        )
        if table.facts.content != self.facts.content:
            raise LabelError(
                "the labels have changed since join() read them. Build the dataset again.",
                url=redact(self._urls[0]),
            )
        self._keep(table)

    def _find(self, sources: list[Any]) -> Table | None:
        with contextlib.suppress(BadCopyError):
            table = self._open()
            if are_known(sources) and table.facts.sources == sources:
                return table
        return None

    def _build(self, sources: list[Any], damaged_seed: int | None = None) -> Table:
        folder = os.path.dirname(self._path)
        with self._writing(folder, "SHARDAUDIO_INDEX_DIR (and in TMPDIR, for sorting)"):
            os.makedirs(folder, exist_ok=True)
            with alone(self._path):  # Ranks start together, and one does the work.
                table = self._find(sources)
                if table and table.facts.seed != damaged_seed:
                    return table
                with replacing(self._path) as out:
                    write_table(out.name, self._urls, self._access, self._reading, sources)
                return self._open()

    @contextlib.contextmanager
    def _writing(self, place: str, variable: str) -> Iterator[None]:
        try:
            yield
        except ShardAudioError:
            raise
        except (OSError, sqlite3.Error, BadCopyError) as error:
            raise StorageError(
                f"the table of these labels cannot be kept in {place} ({error}). Name a writable "
                f"folder with room for it in {variable}.",
                url=redact(self._urls[0]),
            ) from None


def versions_of(urls: Sequence[str], access: Access) -> list[Any]:
    """Each file's size and stamp, or None for a stream."""

    def version(url: str) -> list[Any] | None:
        if _is_stream(url):
            return None
        try:
            return list(Address.of(url, access.storage_options, access.timeout).version())
        except ShardAudioError as error:
            error.url = redact(url)
            raise

    if len(urls) == 1 or all(map(local_path, urls)):
        return list(map(version, urls))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(version, urls))


def _is_stream(url: str) -> bool:
    if (path := local_path(url)) is None:
        return not is_remote(url)
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def are_known(sources: list[Any]) -> bool:
    return all(source and source[1] for source in sources)


@contextlib.contextmanager
def alone(path: str) -> Iterator[None]:
    """The lock only saves work, so it is no loss where the system has none."""
    with importing:
        import filelock

    with open(path + ".lock", "ab") as file:
        with contextlib.suppress(OSError):
            filelock.lock_descriptor(file.fileno())
            for left in leftovers_of(path):
                os.remove(left)
        yield
