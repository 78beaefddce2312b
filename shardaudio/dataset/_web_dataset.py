"""The fluent dataset."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from webdataset import reraise_exception, split_by_node, split_by_worker

from ..engine._lane import LaneFinder
from ..engine._scope import Handler
from ..formats._keys import KeyRule
from ..stages._read_corpus import ReadCorpus
from ..stages._shard_lists import ResampledShards, SimpleShardList
from ..stages._shuffle import DetShuffle, Shuffle
from ..stages._split import own_splitter, split_if_steps_are_equal
from ..storage._urls import Urls, expand_urls
from ._data_pipeline import DataPipeline
from ._fluent import FluidInterface

_INTERLEAVE = 4


class WebDataset(DataPipeline, FluidInterface):
    """An iterable dataset of the samples in tar, zip, Parquet and Arrow shards.

    It takes webdataset's arguments. A sample is a dict of `__key__`, `__url__`, and each member's
    bytes under its extension. A row of Parquet or Arrow has its other columns as `meta`.

    Args:
        urls: A path, URL, brace pattern or wildcard, or a list of them.
        handler: Gets the error for a shard that cannot be read, or is damaged.
        mode: "resampled" means `resampled=True`.
        resampled: Draw shards with replacement, without end.
        repeat: Accepted as in webdataset, where it does nothing either. Use the method `repeat`.
        shardshuffle: If true, the whole list of shards is shuffled each epoch.
        cache_size: The most bytes to keep in `cache_dir`.
        cache_dir: A folder in which to keep remote shards.
        url_to_name: Accepted as in webdataset. The cache names its own files.
        detshuffle: Shuffle the shards anew in each epoch, even where nobody tells the epoch.
        nodesplitter: Divides the shards among ranks. By default they are divided under a
            `WebLoader` with `steps=` or `even=`, and several ranks are an error elsewhere.
            `split_by_node` always divides them, and None gives every rank all.
        workersplitter: Divides a rank's shards among its workers. None gives every worker all.
        select_files: Says by a member's name whether to keep it.
        rename_files: Gives a member another name, before grouping.
        empty_check: Raise if the whole corpus gives no sample.
        verbose: Accepted as in webdataset. Nothing is printed.
        seed: With the epoch, it decides the order and the crops.
        storage_options: For fsspec, such as credentials and an endpoint.
        keys: A key is the path up to the "first-dot" of the base name, or the "last-dot".
        rank: This process's rank, in place of torch.distributed's.
        world_size: The number of ranks that goes with `rank`.
        interleave: So many shards are open at once, and each sample comes from a random one. By
            default 4 with `shardshuffle`, and otherwise 1.
        timeout: Seconds to wait for a silent server before asking again.
        read_ahead_bytes: A worker's memory for fetching remote shards ahead.
        key_column: In Parquet and Arrow, the column that holds the keys.
        columns: In Parquet and Arrow, the columns to read, if not all.
    """

    def __init__(
        self,
        urls: Urls,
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
        storage_options: Mapping[str, Any] | None = None,
        keys: KeyRule = "first-dot",
        rank: int | None = None,
        world_size: int | None = None,
        interleave: int | None = None,
        timeout: float | None = None,
        read_ahead_bytes: int | None = None,
        key_column: str | None = None,
        columns: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        self._given_seed = os.environ.get("WDS_SEED") if seed is None else seed
        self._lanes = LaneFinder(rank, world_size)
        self._may_be_empty = not empty_check
        shards = expand_urls(urls, storage_options)

        if nodesplitter is split_if_steps_are_equal and rank is not None:
            nodesplitter = split_by_node
        splitters = [splitter for splitter in (nodesplitter, workersplitter) if splitter]
        others = [splitter for splitter in splitters if own_splitter(splitter) is None]
        resampled = resampled or mode == "resampled"
        if interleave is None:
            interleave = _INTERLEAVE if shardshuffle and not resampled else 1
        if resampled:
            source = ResampledShards(shards, empty_check=empty_check)
            source._lanes = self._lanes
            self.pipeline += [source, *others]
        elif not shardshuffle:
            self.pipeline += [SimpleShardList(shards), *splitters]
        else:
            # Shuffling first moves shards between lanes, but all lanes must then agree on the
            # order. A user's own splitter may divide among lanes that we know nothing of.
            shuffle = Shuffle(sys.maxsize, sys.maxsize)
            stages = [*splitters, shuffle] if others else [shuffle, *splitters]
            self.pipeline += [SimpleShardList(shards), *stages]
            if detshuffle:
                self.append(DetShuffle(sys.maxsize, sys.maxsize, self.seed))
        self.append(
            ReadCorpus(
                handler,
                select_files,
                rename_files,
                keys=keys,
                interleave=interleave,
                storage_options=storage_options,
                timeout=timeout,
                cache_dir=cache_dir,
                cache_size=cache_size,
                read_ahead_bytes=read_ahead_bytes,
                key_column=key_column,
                columns=columns,
                empty_check=empty_check,
            )
        )

    @property
    def seed(self) -> object:
        """`seed=`, else `WDS_SEED`, else 0."""
        return 0 if self._given_seed is None else self._given_seed

    @seed.setter
    def seed(self, seed: object) -> None:
        self._given_seed = seed

    def __enter__(self) -> WebDataset:
        return self

    def __exit__(self, *args: object) -> None:
        self.close()
