"""Make shards, and their indexes, from a folder, a manifest or other shards. Without an audio
option the bytes are kept. After an interruption, the same command carries on."""

from __future__ import annotations

import argparse
import functools
import hashlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator

from .._problems import Problem, UsageError, warning
from .._processes import ProcessPool, in_order
from ..audio._backend import backend
from ..audio._encode import FORMATS, nearest_rate
from ..audio._probe import has_audio_extension
from ..errors import SampleError, ShardNotFoundError
from ..labels._options import Reading
from ..storage._open import local_path
from ..storage._redact import redact
from ..writing.pack._folder import FolderScan
from ..writing.pack._items import Item, Recipe
from ..writing.pack._manifest import is_manifest, manifest_items
from ..writing.pack._output import Output, open_journal
from ..writing.pack._run import Limits, PackRun
from ..writing.pack._spool import spool_shard
from ._arguments import KEY_RULES, add_common, add_workers, cores, positive, shard_urls
from ._label_arguments import add_reading, reading_of
from ._report import Report, counted, size_text

_DEFAULT_SIZE = 10**9
_SPOOLS_AHEAD = 4
_Take = Callable[[list[Problem]], None]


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
    add("--all", action="store_true", help="also pack a folder's files that have no audio")
    add("--root", metavar="FOLDER", help="where a manifest's paths start (default: beside it)")
    add_reading(parser)
    add("--skip-bad", action="store_true", help="leave out what cannot be read, and go on")
    add("--overwrite", action="store_true", help="replace all shards that OUTPUT names")
    add_workers(parser)
    add_common(parser)


def run(args: argparse.Namespace, report: Report) -> None:
    def take(problems: list[Problem]) -> None:
        report.add(p._replace(severity="warning") if args.skip_bad else p for p in problems)
        if not args.skip_bad and any(problem.severity == "error" for problem in problems):
            raise SampleError("packing stopped. Mend the input, or pass --skip-bad.")

    output = Output(args.output, args.storage_options, args.overwrite)
    recipe, limits = _recipe(args), _limits(args, output)
    urls = shard_urls(args.inputs, args.storage_options)
    kind = _kind_of(urls, args, output)
    if recipe.converts:
        backend()  # Any warning comes here, rather than from each worker.
    with ProcessPool(1 if "-" in urls else args.workers or cores(), may_fork=True) as workers:
        listed = None if kind == "shards" else _list(kind, urls, args, output, report, take)
        with open_journal(output) as journal:
            packing = PackRun(output, journal, recipe, limits, report, take)
            items = listed or _spool(urls, args, journal.scratch, workers, take)
            if args.shuffle or args.seed is not None:
                report.progress.start("Reading", None, "sample")
                items, packing.frees_spools = _shuffled(items, args.seed or 0), False
            report.progress.start(
                "Packing", len(items) if isinstance(items, list) else None, "sample"
            )
            packing.write(iter(items), workers)

    shards = packing.shards
    samples, size, written = (
        sum(s[name] for s in shards) for name in ("samples", "bytes", "written")
    )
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


def _recipe(args: argparse.Namespace) -> Recipe:
    format, rate = args.format, args.sample_rate
    if format and rate and nearest_rate(format, rate) != rate:
        raise UsageError(f"{format} has no rate of {rate} Hz. Use one of {FORMATS[format].rates}.")
    return Recipe(args.keys or "first-dot", format, rate, args.mono)


def _limits(args: argparse.Namespace, output: Output) -> Limits:
    if output.is_numbered:
        return Limits(args.max_count or math.inf, args.max_size or _DEFAULT_SIZE)
    if args.max_count or args.max_size:
        raise UsageError("a limit needs a place for the shard's number, as in 'train-%06d.tar'.")
    return Limits(math.inf, math.inf)


def _kind_of(urls: list[str], args: argparse.Namespace, output: Output) -> str:
    paths = [local_path(url) for url in urls]
    kinds = {
        "folder" if path and os.path.isdir(path) else "manifest" if is_manifest(url) else "shards"
        for url, path in zip(urls, paths, strict=True)
    }
    if len(kinds) > 1 or ("folder" in kinds and len(urls) > 1):
        raise UsageError("give one folder (the parent of several), or manifests, or shards.")
    for url, path in zip(urls, paths, strict=True):
        if output.names(os.path.realpath(path) if path else url):
            raise UsageError(f"{redact(url)} is both input and output. Pack to another name.")
        if has_audio_extension(redact(url)) and kinds == {"shards"} and not url.startswith("pipe:"):
            raise UsageError(
                f"{redact(url)} is an audio file. Give the local folder that holds it, or a "
                "manifest that lists it."
            )
        if path and not os.path.exists(path) and not (args.skip_bad and len(urls) > 1):
            raise ShardNotFoundError(
                "no such file or folder. Check its spelling and the working directory.", url=url
            )
    if (args.root or reading_of(args) != Reading()) and "manifest" not in kinds:
        raise UsageError(
            "--root, --on, --delimiter, --columns and --segments are for a manifest, such as a "
            ".jsonl or .csv file."
        )
    return kinds.pop()


def _list(
    kind: str,
    urls: list[str],
    args: argparse.Namespace,
    output: Output,
    report: Report,
    take: _Take,
) -> list[Item]:
    problems: list[Problem] = []
    report.progress.start("Listing", None, "sample")
    found: Iterable[Item]
    if kind == "folder":
        scan = FolderScan(args.keys, args.all, output.names, problems)
        found = scan.items(os.path.abspath(local_path(urls[0]) or ""))
    else:
        reading = reading_of(args)
        found = manifest_items(urls, args.storage_options, args.root, reading, args.keys, problems)
    items: dict[str, Item] = {}
    for item in found:
        if (first := items.setdefault(item.key, item)) is not item:
            message = (
                f"its key, {item.key!r}, is also that of {redact(first.parts[0].url)}. Rename one, "
                "or keep dots with --keys last-dot."
            )
            problems.append(Problem("duplicate-key", message, redact(item.parts[0].url)))
        report.progress.advance()
    take(problems)
    if not items:
        hint = " To repack the shards in it, name them: 'FOLDER/*.tar'." * (kind == "folder")
        raise SampleError(f"there is no audio to pack. Check the input.{hint}", url=redact(urls[0]))
    return list(items.values())


def _spool(
    urls: list[str],
    args: argparse.Namespace,
    folder: str,
    workers: ProcessPool,
    take: _Take,
) -> Iterator[Item]:
    spool = functools.partial(
        spool_shard, options=args.storage_options, keys=args.keys or "first-dot"
    )
    jobs = [(url, os.path.join(folder, str(number))) for number, url in enumerate(urls)]
    seen: set[int] = set()
    for _, (items, problems) in in_order(workers, spool, jobs, min(workers.count, _SPOOLS_AHEAD)):
        for item in items:
            if hash(item.key) in seen:
                message = (
                    "the key is a duplicate. Both samples are kept; rename one if they differ."
                )
                problems.append(warning("duplicate-key", message, item.shard, item.key))
            seen.add(hash(item.key))
        take(problems)
        yield from items


def _shuffled(items: Iterable[Item], seed: int) -> list[Item]:
    """By a hash, which no version of Python or NumPy will change."""

    def lot(entry: tuple[int, Item]) -> bytes:
        return hashlib.blake2b(f"{seed} {entry[0]}".encode(), digest_size=16).digest()

    return [item for _, item in sorted(enumerate(items), key=lot)]
