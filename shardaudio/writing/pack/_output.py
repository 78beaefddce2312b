"""The names of the shards that a run of `pack` writes."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile

from ..._problems import UsageError
from ...storage._access import Options
from ...storage._open import local_path
from ...storage._redact import redact
from ...storage._urls import INDEX_SUFFIX
from .._names import SHARD_NUMBER
from .._tar_stream import compression_of_name

_NAME = re.compile(r"((?:[^%]|%%)*)(?:%(0\d+)?d((?:[^%]|%%)*))?")


class Output:
    """The shards that a pattern names. A name without a number is that of a single shard."""

    def __init__(self, pattern: str, options: Options, overwrite: bool) -> None:
        self.options, self.overwrite = options, overwrite
        path = local_path(pattern)
        if path is None:
            folder, _, name = pattern.rpartition("/")
        else:
            folder, name = os.path.split(path)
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
        return self._join(f"{number:0{self._width}}" if self.is_numbered else "")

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
        """The local folder for the journal and for scratch files."""
        pattern = self._name if self.is_local else f"{self.folder}/{self._name}"
        digest = hashlib.blake2b(os.fsencode(pattern), digest_size=8)
        name = f".shardaudio-pack-{digest.hexdigest()}"
        return os.path.join(self._real_folder if self.is_local else tempfile.gettempdir(), name)
