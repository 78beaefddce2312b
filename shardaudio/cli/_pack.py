"""Make shards, and their indexes, from a folder, a manifest or other shards. Without an audio
option the bytes are kept. After an interruption, the same command carries on."""

from __future__ import annotations

import argparse
import re

from ..audio._encode import FORMATS
from ..storage._redact import redact
from ..writing.pack._output import Output
from ..writing.pack._pack import Packer
from ._arguments import KEY_RULES, add_common, add_workers, cores, positive, shard_urls
from ._label_arguments import add_reading, reading_of
from ._report import Report, counted, size_text


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        if size := round(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return int(size)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB, 1GB or 2GiB")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a folder, manifests, or shards to repack")
    add("output", metavar="OUTPUT", help="a path or URL such as 'out/train-%%06d.tar'")
    add("--max-count", type=positive, metavar="N", help="the most samples in a shard")
    add("--max-size", type=_size, metavar="SIZE", help="the most bytes in a shard (default: 1GB)")
    add("--format", choices=FORMATS, help="transcode the audio")
    add("--sample-rate", type=positive, metavar="HZ", help="resample the audio")
    add("--mono", action="store_true", help="mix the audio down")
    add("--shuffle", action="store_true", help="shuffle the samples over all shards")
    add("--seed", type=int, metavar="N", help="shuffle with this seed (default: 0)")
    add("--keys", choices=KEY_RULES, help="the dot that ends a key (default: a.1.wav is a_1)")
    add("--key-column", metavar="NAME", help="of a manifest, Parquet or Arrow: the keys' column")
    add("--all", action="store_true", help="also pack a folder's files that have no audio")
    add("--no-metadata", action="store_true", help="take no rows from a folder's metadata.csv")
    add("--root", metavar="FOLDER", help="where a manifest's paths start (default: beside it)")
    add_reading(parser)
    add("--skip-bad", action="store_true", help="leave out what cannot be read, and go on")
    add("--overwrite", action="store_true", help="replace all shards that OUTPUT names")
    add_workers(parser)
    add_common(parser)


def run(args: argparse.Namespace, report: Report) -> None:
    output = Output(args.output, args.storage_options, args.overwrite)
    packer = Packer(
        output=output,
        max_count=args.max_count,
        max_size=args.max_size,
        format=args.format,
        sample_rate=args.sample_rate,
        mono=args.mono,
        shuffle_seed=0 if args.shuffle and args.seed is None else args.seed,
        keys=args.keys,
        key_column=args.key_column,
        keeps_all=args.all,
        uses_metadata=not (args.no_metadata or args.all),
        root=args.root,
        reading=reading_of(args),
        skip_bad=args.skip_bad,
        workers=args.workers or cores(),
        progress=report.progress,
        on_problems=report.add,
    )
    shards = packer.pack(shard_urls(args.inputs, args.storage_options))

    samples = sum(shard["samples"] for shard in shards)
    size = sum(shard["bytes"] for shard in shards)
    written = sum(shard["written"] for shard in shards)
    url = redact(output.braces(len(shards)))
    amount = f"{counted(samples, 'sample')} in {counted(len(shards), 'shard')}"
    lines = [f"{amount} ({size_text(size)}): {url}"]
    if written < len(shards):
        lines.append(f"Already there, and left alone: {counted(len(shards) - written, 'shard')}.")
    if args.keys == "last-dot":
        lines.append('Read them with --keys last-dot, or keys="last-dot" in Python.')
    if output.compression:
        lines.append("A compressed tar has no index, and allows no random access.")
    report.finish({"samples": samples, "bytes": size, "url": url, "shards": shards}, lines)
