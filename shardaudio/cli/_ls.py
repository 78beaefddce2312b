"""List each sample's key, seconds and fields, separated by tabs. Nothing is decoded."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from typing import Any

from ..storage._redact import redact
from ._arguments import add_common, add_keys, add_urls, add_workers, cores, naming_of, shard_urls
from ._listing import Field, clips_among, list_shard, seconds_of
from ._report import Report
from ._workers import each_shard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_urls(parser)
    parser.add_argument("--long", "-l", action="store_true", help="add audio format and shard")
    add_keys(parser)
    add_workers(parser)
    add_common(parser)


def run(args: argparse.Namespace, report: Report) -> None:
    urls = shard_urls(args.urls, args.storage_options)
    job = functools.partial(list_shard, options=args.storage_options, naming=naming_of(args))
    report.start_list("samples")
    for url, listing in each_shard(job, urls, args.workers or cores(), report.progress, "Listing"):
        shard = redact(url)
        with report.progress.paused():
            for key, fields in listing.samples:
                _show(key, fields, shard, args.long, report)
        report.add(listing.problems)
    report.finish({})


def _show(key: str, fields: list[Field], shard: str, is_long: bool, report: Report) -> None:
    audio = next((field.audio for field in clips_among(fields) if field.audio), None)
    seconds = seconds_of(audio) if audio else None
    if report.as_json:
        details = {field.name: _details(field) for field in fields}
        report.item({"key": key, "shard": shard, "seconds": seconds, "fields": details})
        return
    cells = [key, "-" if seconds is None else f"{seconds:.3f}", " ".join(f.name for f in fields)]
    if is_long:
        cells += [f"{audio.sample_rate} Hz {audio.num_channels} ch" if audio else "-", shard]
    report.line(*cells)


def _details(field: Field) -> dict[str, Any]:
    return {"bytes": field.size, **(dataclasses.asdict(field.audio) if field.audio else {})}
