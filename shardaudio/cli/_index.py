"""Write an index with checksums beside each shard. Shards that have one are passed over, and one
whose index is damaged is an error."""

from __future__ import annotations

import argparse
import functools
import os
import warnings
from typing import Any

from .._problems import Problem, warning
from ..errors import ShardAudioError
from ..index._members import naming_errors
from ..index._store import IndexStore, default_folder
from ..storage._access import Options
from ..storage._address import Address
from ..storage._redact import redact
from ._arguments import add_common, add_keys, add_urls, add_workers, cores, naming_of, shard_urls
from ._ranks import add_ranks, rank_of
from ._report import Report, counted
from ._workers import each_shard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_urls(parser)
    parser.add_argument(
        "--index-dir", metavar="FOLDER", help="write here instead, for Shards(index_dir=FOLDER)"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="index again, and trust the shards as they are now"
    )
    add_keys(parser)
    add_ranks(parser)
    add_workers(parser)
    add_common(parser)


def _index(
    url: str, options: Options, store: IndexStore, afresh: bool
) -> tuple[dict[str, Any] | None, list[Problem]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            with naming_errors(url):
                shard = Address.of(url, options)
                stored = (None if afresh else store.find(shard)) or store.build(shard, afresh)
        except ShardAudioError as error:
            return None, [Problem.of(error)]
    notes = [str(note.message).removeprefix(f"{redact(url)}: ") for note in caught]
    entry = {"url": redact(url), "samples": stored.samples, "built": stored.is_new}
    return entry, [warning("index", note, redact(url)) for note in notes]


def run(args: argparse.Namespace, report: Report) -> None:
    rank, urls = rank_of(args), shard_urls(args.urls, args.storage_options)
    folder = os.path.abspath(args.index_dir or default_folder())
    store = IndexStore(
        folder,
        args.keys,
        writes_beside=not args.index_dir,
        checksums=True,
        choice=naming_of(args).choice,
    )
    job = functools.partial(
        _index, options=args.storage_options, store=store, afresh=args.overwrite
    )
    shards: list[dict[str, Any]] = []
    results = each_shard(
        job, rank.share(urls), args.workers or cores(), report.progress, "Indexing"
    )
    for _, (entry, problems) in results:
        report.add(problems)
        shards += [entry] if entry else []
    samples, built = (sum(shard[name] for shard in shards) for name in ("samples", "built"))
    summary = (
        f"{counted(len(shards), 'shard')} with {counted(samples, 'sample')} indexed: "
        f"{built:,} now, {len(shards) - built:,} before."
    )
    report.finish(
        {"samples": samples, **rank._asdict(), "shards": shards}, [*rank.lines(urls), summary]
    )
