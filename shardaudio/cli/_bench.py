"""Read and decode with 1, 2, 4 and more workers for a moment each. Say whether storage or decoding
sets the pace, and how many workers to use."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from .._problems import UsageError
from .._processes import ProcessPool, result_of
from ..audio._backend import backend
from ..audio._probe import clip_names, open_clip
from ..audio._render import Rendering
from ..audio._source import MemorySource
from ..errors import SampleError, ShardAudioError
from ..formats._keys import Naming
from ..formats._samples import Sample
from ..index._members import address_of, naming_errors
from ..index._reading import read_shard
from ..storage._access import Options
from ..storage._open import open_url
from ..storage._redact import redact
from ._arguments import add_common, add_keys, add_urls, cores, naming_of, positive, shard_urls
from ._listing import seconds_of
from ._report import Report, counted

_GOOD_ENOUGH = 0.85
"""The fewest workers that reach this share of the best rate are advised."""


class _WorkerTotals(NamedTuple):
    """What one worker got through, and the seconds that it spent."""

    samples: int
    size: int
    audio: float
    reading: float
    decoding: float


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_urls(parser)
    parser.add_argument(
        "--seconds", type=_seconds, default=2.0, metavar="S", help="for each trial (default: 2)"
    )
    parser.add_argument("--sample-rate", type=positive, metavar="HZ", help="resample, as you will")
    parser.add_argument("--mono", action="store_true", help="mix down, as you will")
    parser.add_argument(
        "--workers", type=positive, metavar="N", help="the most to try (default: all cores)"
    )
    add_keys(parser)
    add_common(parser)


def _samples(urls: list[str], options: Options, naming: Naming) -> Generator[Sample, None, None]:
    """Those with audio, without end."""
    has_audio = False
    for number, url in enumerate(itertools.cycle(urls)):
        if number == len(urls) and not has_audio:
            raise SampleError("the shards hold no audio. `shardaudio ls` shows their fields.")
        with naming_errors(url), open_url(url, options) as stream:
            origin, address = {"__url__": redact(url)}, address_of(url, options)
            for _, sample in read_shard(stream, naming, origin, address=address):
                if isinstance(sample, Exception):
                    raise sample
                if clip_names(sample):
                    has_audio = True
                    yield sample


def _decode(sample: Sample, rendering: Rendering) -> float:
    seconds = 0.0
    for field in clip_names(sample):
        try:
            clip = open_clip(MemorySource(sample[field]), field)
            rendering.render(clip, rendering.crop(clip.meta, 0))
        except ShardAudioError as error:
            error.url, error.member = sample["__url__"], f"{sample['__key__']}.{field}"
            raise
        seconds += seconds_of(clip.meta)
    return seconds


def _load(urls: list[str], args: argparse.Namespace) -> _WorkerTotals:
    rendering = Rendering(args.sample_rate, args.mono)
    count, size, audio, reading, decoding = 0, 0, 0.0, 0.0, 0.0
    with contextlib.closing(_samples(urls, args.storage_options, naming_of(args))) as samples:
        # The clock starts after imports and the first connection.
        _decode(next(samples), rendering)
        while reading + decoding < args.seconds:
            start = time.perf_counter()
            sample = next(samples)
            middle = time.perf_counter()
            audio += _decode(sample, rendering)
            reading, decoding = reading + middle - start, decoding + time.perf_counter() - middle
            count += 1
            size += sum(len(value) for value in sample.values() if isinstance(value, bytes))
    return _WorkerTotals(count, size, audio, reading, decoding)


def _trial(workers: list[_WorkerTotals]) -> dict[str, Any]:
    def rate(name: str) -> float:
        return float(
            sum(getattr(totals, name) / (totals.reading + totals.decoding) for totals in workers)
        )

    return {
        "workers": len(workers),
        "samples_per_second": rate("samples"),
        "bytes_per_second": rate("size"),
        "audio_seconds_per_second": rate("audio"),
        "storage_share": rate("reading") / len(workers),
    }


def run(args: argparse.Namespace, report: Report) -> None:
    urls, most = shard_urls(args.urls, args.storage_options), args.workers or cores()
    if "-" in urls:
        raise UsageError("standard input can be read only once. Name the shards.")
    counts = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
    # Workers start far apart, so that none finds in a cache what an earlier one has read.
    starts = (number * len(urls) // sum(counts) for number in range(sum(counts)))
    trials: list[dict[str, Any]] = []
    decoder = backend()  # Any warning comes here, rather than from each worker.
    with ProcessPool(most, may_fork=True) as pool:
        report.progress.start("Measuring", len(counts), "trial")
        for count in counts:
            lists = [urls[start:] + urls[:start] for start in itertools.islice(starts, count)]
            futures = [pool.submit(_load, own, args) for own in lists]
            trials.append(_trial([result_of(future) for future in futures]))
            report.progress.advance()
    best = max(trial["bytes_per_second"] for trial in trials)
    chosen = next(trial for trial in trials if trial["bytes_per_second"] >= _GOOD_ENOUGH * best)
    # Storage that more workers have saturated is the limit, however it looks with fewer.
    bottleneck = "storage" if trials[-1]["storage_share"] > 0.5 else "decoding"
    result = {"bottleneck": bottleneck, "workers": chosen["workers"], "backend": decoder}
    report.finish(result | {"trials": trials}, _lines(trials, chosen, bottleneck))


def _lines(trials: list[dict[str, Any]], chosen: dict[str, Any], bottleneck: str) -> Iterator[str]:
    yield "workers  samples/s     MB/s  audio s/s  storage  decoding"
    for trial in trials:
        workers, samples, size, audio, share = trial.values()
        yield (
            f"{workers:7} {samples:10,.0f} {size / 1e6:8,.1f} {audio:10,.0f} {share:8.0%} "
            f"{1 - share:9.0%}"
        )
    yield {
        "storage": "Storage is the limit. Nearer storage, cache_dir= or plain tars of FLAC help.",
        "decoding": "Decoding is the limit. More cores, or FLAC at the rate you train at, help.",
    }[bottleneck]
    yield (
        f"Use {counted(chosen['workers'], 'worker')} on this machine, over all its ranks, for "
        f"{chosen['audio_seconds_per_second']:,.0f} seconds of audio a second. "
        "Fewer will do if training takes less."
    )
