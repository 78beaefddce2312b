"""Sum up samples, hours, formats, rates, channels, shard balance and durations, from headers."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._problems import Problem
from ..formats._keys import Naming
from ..storage._access import Options
from ..storage._redact import redact
from ._arguments import add_common, add_keys, add_urls, add_workers, cores, naming_of, shard_urls
from ._listing import clips_among, list_shard, seconds_of
from ._report import Report, size_text
from ._workers import each_shard

_TALLIES = ("fields", "formats", "sample_rates", "channels")
_BINS, _BAR_WIDTH, _VALUES_SHOWN = 12, 40, 12


class _Summary(NamedTuple):
    samples: int
    size: int
    durations: NDArray[np.float64]
    tallies: dict[str, Counter[str]]
    problems: list[Problem]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_urls(parser)
    add_keys(parser)
    add_workers(parser)
    add_common(parser)


def _summarise(url: str, options: Options, naming: Naming) -> _Summary:
    samples, problems = list_shard(url, options, naming)
    fields = [field for _, fields in samples for field in fields]
    clips = [(f.name, f.audio) for _, own in samples for f in clips_among(own) if f.audio]
    tallies = {
        "fields": Counter(field.name for field in fields),
        "formats": Counter(name.rpartition(".")[2] for name, _ in clips),
        "sample_rates": Counter(str(audio.sample_rate) for _, audio in clips),
        "channels": Counter(str(audio.num_channels) for _, audio in clips),
    }
    durations = np.array([seconds_of(audio) for _, audio in clips], np.float64)
    return _Summary(len(samples), sum(f.size for f in fields), durations, tallies, problems)


def run(args: argparse.Namespace, report: Report) -> None:
    urls = shard_urls(args.urls, args.storage_options)
    job = functools.partial(_summarise, options=args.storage_options, naming=naming_of(args))
    tallies: dict[str, Counter[str]] = {name: Counter() for name in _TALLIES}
    shards: list[dict[str, Any]] = []
    parts = []
    for url, found in each_shard(job, urls, args.workers or cores(), report.progress, "Reading"):
        report.add(found.problems)
        hours = float(found.durations.sum()) / 3600
        shards.append(
            {"url": redact(url), "samples": found.samples, "hours": hours, "bytes": found.size}
        )
        parts.append(found.durations)
        for name, tally in found.tallies.items():
            tallies[name].update(tally)
    durations = np.concatenate(parts)
    totals = ("samples", "hours", "bytes")
    result = {
        **{name: sum(shard[name] for shard in shards) for name in totals},
        "clips": len(durations),
        **{name: dict(tally.most_common()) for name, tally in tallies.items()},
        "durations": _spread(durations),
        "histogram": _histogram(durations),
        "balance": {name: _spread([shard[name] for shard in shards]) for name in totals},
        "shards": shards,
    }
    report.finish(result, _lines(result) if result["samples"] or not report.has_errors else ())


def _spread(values: Any) -> dict[str, float] | None:
    if not len(values):
        return None
    measures: dict[str, Any] = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}
    return {name: measure(values).item() for name, measure in measures.items()}


def _histogram(durations: NDArray[np.float64]) -> list[dict[str, float]]:
    """Bins of one round width. A long tail shares a last, wider bin."""
    if not len(durations):
        return []
    least = max(float(np.quantile(durations, 0.99, method="lower")), 0.001) / _BINS
    power = 10.0 ** math.floor(math.log10(least))
    width = next(step * power for step in (1, 2, 5, 10) if step * power >= least)
    last = math.floor(round(durations.max() / width, 6)) + 1
    edges = [round(n * width, 6) for n in (*range(min(last, _BINS + 1)), last)]
    counts = np.histogram(durations, edges)[0].tolist()
    bins = zip(itertools.pairwise(edges), counts, strict=True)
    return [{"from": start, "to": stop, "clips": count} for (start, stop), count in bins]


def _lines(result: dict[str, Any]) -> Iterator[str]:
    def spread(values: dict[str, float], show: Any) -> str:
        return ", ".join(f"{name} {show(values[name])}" for name in ("min", "median", "max"))

    rows = {
        "shards": f"{len(result['shards']):,}",
        "samples": f"{result['samples']:,}",
        "hours": f"{result['hours']:,.3f} in {result['clips']:,} clips",
        "size": size_text(result["bytes"]),
    }
    for name in _TALLIES:
        values = [f"{value} ({count:,})" for value, count in result[name].items()]
        if len(values) > _VALUES_SHOWN:
            values = [*values[:_VALUES_SHOWN], "..."]
        rows[name.replace("_", " ")] = ", ".join(values) or "-"
    rows["samples a shard"] = spread(result["balance"]["samples"], "{:,.0f}".format)
    rows["hours a shard"] = spread(result["balance"]["hours"], "{:,.3f}".format)
    rows["size of a shard"] = spread(result["balance"]["bytes"], size_text)
    if result["durations"]:
        rows["seconds a clip"] = spread(result["durations"], "{:,.2f}".format)
    yield from (f"{name:17}{text}" for name, text in rows.items())
    most = max((bin["clips"] for bin in result["histogram"]), default=0)
    for bin in result["histogram"]:
        bar = "#" * math.ceil(bin["clips"] / most * _BAR_WIDTH)
        yield f"{bin['from']:>7g} - {bin['to']:<5g} s {bin['clips']:>9,} {bar}".rstrip()
