"""Where the blocks of a corpus of loose files are kept: in memory if they are few, else on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from ..errors import LabelError, ShardAudioError, StorageError
from ..index._store import default_folder
from ..labels._store import alone, are_known, versions_of
from ..storage._checked import HEADER_BYTES, BadCopyError
from ..storage._local import replacing
from ..storage._redact import redact, unsigned
from ._blocks import BlockFile, Listed, write_blocks
from ._loose_files import LooseFiles
from ._manifest import file_at, roots_of

SUFFIX = ".safiles"
MOST_BYTES_IN_MEMORY = 2 << 20
"""Of manifests that are read anew each time, and of other listings that are not written to disk."""


class FileListing:
    """Lists the files at once. Other processes get its bytes, or its address."""

    def __init__(self, files: LooseFiles, is_shuffled: bool) -> None:
        self.files, self.is_shuffled = files, is_shuffled
        self._source: str | bytes
        self._file: BlockFile | None = self._find_or_make()
        self.facts, self._digest = self._file.facts, self._file.digest

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_file": None}

    def block(self, number: int) -> list[Listed]:
        """A listing that was damaged, deleted or replaced is made again."""
        with contextlib.suppress(BadCopyError):
            if self._file is None and (file := BlockFile(self._source)).digest == self._digest:
                self._file = file
            if self._file is not None:
                return self._file.block(number)
        file = self._find_or_make(checks_all=True)
        if file.facts.content != self.facts.content:
            raise LabelError(
                "it has changed since Files() listed it. Build the dataset again.",
                url=redact(self.files.urls[0]),
            )
        self._file = file
        return file.block(number)

    def _find_or_make(self, checks_all: bool = False) -> BlockFile:
        """Only that of large manifests is used again: nothing tells that a folder is as it was.

        With `checks_all`, one that is found is first searched for damage.
        """
        files = self.files
        sources = [] if files.is_folder or files.naming else versions_of(files.urls, files.access)
        if not are_known(sources) or sum(size for size, _ in sources) <= MOST_BYTES_IN_MEMORY:
            return self._make(None, None)
        path = _path_for(self._settings())
        if found := self._find(path, sources, checks_all):
            return found
        with self._writing():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with alone(path):  # Ranks start together, and one does the work.
                return self._find(path, sources, checks_all) or self._make(path, sources)

    def _settings(self) -> bytes:
        files = self.files
        places = list(map(unsigned, files.urls))
        roots, has_options = roots_of(files.urls, files.root), bool(files.access.storage_options)
        reading = files.keys, files.key_column, tuple(files.reading)
        return ascii((places, roots, has_options, reading, self.is_shuffled)).encode()

    def _find(self, path: str, sources: list[Any], checks_all: bool) -> BlockFile | None:
        with contextlib.suppress(BadCopyError):
            file = BlockFile(path)
            tried = file.facts.tried
            if file.facts.sources == sources and all(
                file_at(name) == tried[name] for name in tried
            ):
                if checks_all:
                    file.verify()
                self._source = path
                return file
        return None

    def _make(self, path: str | None, sources: list[Any] | None) -> BlockFile:
        """Without a `path`, a large listing is named after its bytes."""
        tried: dict[str, str] = {}
        with self._writing(), tempfile.TemporaryFile() as scratch:
            write_blocks(scratch, self.files.findings(tried), self.is_shuffled, sources, tried)
            size = scratch.seek(0, os.SEEK_END)
            scratch.seek(0)
            if path is None and size <= MOST_BYTES_IN_MEMORY:
                self._source = scratch.read()
                return BlockFile(self._source)
            self._source = path or _path_for(scratch.read(HEADER_BYTES))
            scratch.seek(0)
            with replacing(self._source) as out:
                os.chmod(out.name, 0o600)  # A row's URL may be signed.
                shutil.copyfileobj(scratch, out)
            return BlockFile(self._source)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except ShardAudioError:
            raise
        except (OSError, BadCopyError) as error:
            raise StorageError(
                f"the list of its files cannot be written ({error}). Name writable folders with "
                "room for it in SHARDAUDIO_INDEX_DIR and TMPDIR.",
                url=redact(self.files.urls[0]),
            ) from None


def _path_for(identity: bytes) -> str:
    name = hashlib.blake2b(identity, digest_size=16).hexdigest()
    return os.path.abspath(os.path.join(default_folder(), name + SUFFIX))
