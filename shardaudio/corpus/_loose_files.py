"""The one reader of folders and manifests. `Files` and `pack` both list their samples with it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .._problems import Problem
from ..audio._probe import has_audio_extension
from ..errors import ShardNotFoundError
from ..formats._keys import KeyRule, Naming
from ..labels._options import Reading
from ..storage._access import Access
from ..storage._open import is_remote, local_path
from ..storage._redact import name_in_errors, redact
from ._folder import Grouping, walk
from ._items import Finding
from ._keys import as_named, with_unique_keys
from ._manifest import ManifestScan, is_manifest, is_table, role_of_table, roots_of
from ._metadata import refuse_options_for_rows, with_metadata

_SHARD = re.compile(r"\.(tar(\.\w+)?|tgz|zip)$", re.IGNORECASE)


def is_folder(urls: list[str], access: Access) -> bool:
    """Whether these are one folder, and not manifests. Anything else is an error."""
    if not urls:
        raise ValueError("The list of manifests is empty. Check the listing that made it.")
    for url in urls:
        path, shown = local_path(url), name_in_errors(url)
        if path and not os.path.exists(path):
            raise ShardNotFoundError(
                "no such file or folder. Check its spelling and the working directory.", url=shown
            )
        is_local_folder, name = os.path.isdir(path or ""), redact(url).partition("::")[0]
        if not is_local_folder and (has_audio_extension(name) or _SHARD.search(name)):
            raise ValueError(
                f"{shown} is neither a folder nor a manifest. Give the folder that holds the audio "
                "files, and choose among them with select_files=. Read shards with WebDataset."
            )
        if is_table(url) and role_of_table(url, access) == "shards":
            raise ValueError(
                f"{shown} holds its audio, so it is a shard and no manifest. Read it with "
                "WebDataset."
            )
        if is_local_folder or (is_remote(url) and not (is_manifest(url) or is_table(url))):
            if len(urls) > 1:
                raise ValueError(
                    f"{shown} is a folder, so it must be the only source. Give the parent of "
                    "several folders, or blend them with shardaudio.mix."
                )
            return True
    return False


@dataclass(frozen=True, kw_only=True)
class LooseFiles:
    """What to list, and how. It holds settings alone."""

    urls: list[str]
    """One folder, or manifests."""
    is_folder: bool
    access: Access
    keys: KeyRule | None
    root: str | None
    reading: Reading
    key_column: str | None = None
    uses_metadata: bool
    """Whether a folder's `metadata.csv` and the like give its rows."""
    naming: Naming | None = None
    """With the user's `select_files` and `rename_files`, if there are any."""
    keeps_all: bool = False
    """Whether a folder's files that have no audio are samples too."""
    is_excluded: Callable[[str], bool] | None = None
    """Takes a real path. It keeps shards that are being written out of their own input."""
    measures: bool = False
    """Whether a manifest's local files are looked at, for their size and time."""

    def findings(self, tried: dict[str, str] | None = None) -> Iterator[Finding]:
        """Each sample in order, under a key of its own, and each problem.

        In the end, `tried` gets some paths on whose existence a manifest's items depend.
        """
        found = self._of_folder() if self.is_folder else self._of_manifests(tried)
        named = as_named(found, self.naming) if self.naming else found
        return with_unique_keys(named, self.key_column)

    def _of_folder(self) -> Iterator[Finding]:
        (folder,), grouping = self.urls, Grouping(self.keys, self.keeps_all)
        folders = walk(folder, self.access.storage_options, self.is_excluded)
        if self.uses_metadata:
            yield from with_metadata(
                folder, folders, grouping, self.access, self.reading, self.key_column
            )
            return
        refuse_options_for_rows(folder, self.reading, self.key_column)
        for files in folders:
            yield from [files] if isinstance(files, Problem) else grouping.items(files)

    def _of_manifests(self, tried: dict[str, str] | None) -> Iterator[Finding]:
        scan = ManifestScan(self.access, self.reading, self.keys, self.key_column, self.measures)
        yield from scan.items(self.urls, roots_of(self.urls, self.root))
        if tried is not None:
            tried |= scan.tried
