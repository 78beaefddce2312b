"""`Files`: a folder or a manifest as a dataset."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from webdataset import reraise_exception, split_by_worker

from ..corpus._listing import FileListing
from ..corpus._loose_files import LooseFiles, is_folder
from ..corpus._manifest import absolute
from ..engine._scope import Handler
from ..errors import ShardError
from ..formats._keys import KeyRule, Naming
from ..labels._options import ColumnsArgument, Reading, SegmentsArgument
from ..stages._read_files import ReadFiles, block_names
from ..stages._split import split_if_steps_are_equal
from ..storage._access import Access
from ..storage._open import local_path
from ..storage._redact import name_in_errors
from ..storage._urls import Urls, expand_urls
from ._web_dataset import WebDataset


class Files(WebDataset):
    """An iterable dataset of loose audio files. It has `WebDataset`'s arguments and methods.

    A sample is a dict of `__key__`, `__url__`, each file's bytes under its extension, and its row
    of the manifest as `meta`. The files are listed at once. docs/files.md has the rules.

    Args:
        source: A folder, local or remote, or a manifest, or a pattern or list of manifests.
        handler: Gets the error for a file that is missing or unreadable, or for a bad row.
        mode: "resampled" means `resampled=True`.
        resampled: Draw samples with replacement, without end.
        repeat: Accepted as in webdataset, where it does nothing either. Use the method `repeat`.
        shardshuffle: If true, the samples are shuffled over the whole corpus, anew in each epoch.
        cache_size: The most bytes to keep in `cache_dir`.
        cache_dir: A folder in which to keep remote files.
        url_to_name: Accepted as in webdataset. The cache names its own files.
        detshuffle: Shuffle anew in each epoch, even where nobody tells the epoch.
        nodesplitter: Divides the samples among ranks, as in `WebDataset`.
        workersplitter: Divides a rank's samples among its workers. None gives every worker all.
        select_files: Says by a file's key and field, as in "a/1.flac", whether to keep it.
        rename_files: Gives such a name another.
        empty_check: Raise if the whole corpus gives no sample.
        verbose: Accepted as in webdataset. Nothing is printed.
        seed: With the epoch, it decides the order and the crops.
        root: Where a manifest's relative paths start. By default, beside it.
        metadata: Whether a folder's `metadata.csv`, `.jsonl` or `.parquet` files give its rows.
        on: The column that names the files, where that is not evident.
        key_column: The column that holds the keys, in place of the files' paths.
        segments: Names the columns that state a span or a channel. False cuts nothing.
        delimiter: What separates a table's cells, where that is not evident.
        columns: The names of a table's columns, or new names for some of them.
        storage_options: For fsspec, such as credentials and an endpoint.
        keys: By default, `a.1.wav` has the key `a_1`. "last-dot" makes it `a.1`, and "first-dot"
            makes a folder's `a.1.wav` and `a.2.wav` one sample.
        rank: This process's rank, in place of torch.distributed's.
        world_size: The number of ranks that goes with `rank`.
        interleave: So many blocks of samples take turns. By default 4 with `shardshuffle`.
        timeout: Seconds to wait for a silent server before asking again.
        read_ahead_bytes: A worker's memory for fetching remote files ahead.
    """

    def __init__(
        self,
        source: Urls,
        handler: Handler = reraise_exception,
        mode: str | None = None,
        resampled: bool = False,
        repeat: bool = False,
        shardshuffle: int | None = None,
        cache_size: int = -1,
        cache_dir: str | os.PathLike[str] | None = None,
        url_to_name: Callable[[str], str] | None = None,
        detshuffle: bool = False,
        nodesplitter: Callable[..., Any] | None = split_if_steps_are_equal,
        workersplitter: Callable[..., Any] | None = split_by_worker,
        select_files: Callable[[str], bool] | None = None,
        rename_files: Callable[[str], str] | None = None,
        empty_check: bool = True,
        verbose: bool = False,
        seed: int | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        metadata: bool = True,
        on: str | None = None,
        key_column: str | None = None,
        segments: SegmentsArgument = None,
        delimiter: str | None = None,
        columns: ColumnsArgument = None,
        storage_options: Mapping[str, Any] | None = None,
        keys: KeyRule | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        interleave: int | None = None,
        timeout: float | None = None,
        read_ahead_bytes: int | None = None,
    ) -> None:
        naming = Naming(keys or "first-dot", select_files, rename_files)
        access = Access(storage_options, timeout, cache_dir, cache_size, read_ahead_bytes)
        urls = [absolute(u) if local_path(u) else u for u in expand_urls(source, storage_options)]
        files = LooseFiles(
            urls=urls,
            is_folder=is_folder(urls, access),
            access=access,
            keys=keys,
            root=None if root is None else absolute(os.fsdecode(root)),
            reading=Reading.of(on, delimiter, columns, segments),
            key_column=key_column,
            uses_metadata=metadata,
            naming=naming if select_files or rename_files else None,
        )
        if files.is_folder and root is not None:
            raise ValueError("root= is for a manifest. A folder's paths start at the folder.")
        listing = FileListing(
            files, is_shuffled=bool(shardshuffle or resampled or mode == "resampled")
        )
        _check(listing, empty_check)
        super().__init__(
            block_names(listing),
            mode=mode,
            resampled=resampled,
            shardshuffle=shardshuffle,
            detshuffle=detshuffle,
            nodesplitter=nodesplitter,
            workersplitter=workersplitter,
            empty_check=empty_check,
            seed=seed,
            rank=rank,
            world_size=world_size,
            interleave=interleave,
        )
        width = self.pipeline.pop()._width
        self.append(ReadFiles(listing, handler, width, empty_check))


def _check(listing: FileListing, empty_check: bool) -> None:
    facts, source = listing.facts, name_in_errors(listing.files.urls[0])
    count, first = facts.unlisted
    if count:
        warnings.warn(
            f"{source}: {count:,} audio files have no row in their metadata file, and are left "
            f"out, such as {first}. Pass metadata=False to read all the files, without rows.",
            stacklevel=3,
        )
    if empty_check and not (facts.samples or facts.errors):
        raise ShardError(
            "no audio files were found. Check its spelling, and read shards with WebDataset. Pass "
            "empty_check=False if that is expected.",
            url=source,
        )
