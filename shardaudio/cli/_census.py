"""Finds the samples that stand out in a corpus: repeated keys, and rare shapes."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._problems import Problem, warning


class Shape(NamedTuple):
    """What samples of one corpus mostly share. The extension of audio is no part of it."""

    labels: frozenset[str]
    rates: tuple[int, ...]
    channels: tuple[int, ...]
    clips: int


class Census:
    """One shard's keys and shapes, in a few bytes a sample."""

    def __init__(self, shard: str, keys: Sequence[str], shapes: Sequence[Shape | None]) -> None:
        """A sample with a bad member has no shape."""
        encoded = [key.encode("utf-8", "surrogatepass") for key in keys]
        digests = (hashlib.blake2b(key, digest_size=8).digest() for key in encoded)
        numbers: dict[Shape | None, int] = {}
        self.shard = shard
        self.hashes = np.frombuffer(b"".join(digests), np.uint64)
        self.shape_numbers = np.array(
            [numbers.setdefault(s, len(numbers)) for s in shapes], np.int32
        )
        self.shapes = list(numbers)
        self._keys = b"".join(encoded)
        self._ends = np.array([0, *itertools.accumulate(map(len, encoded))])

    def key(self, place: int) -> str:
        text = self._keys[self._ends[place] : self._ends[place + 1]]
        return text.decode("utf-8", "surrogatepass")


def duplicates(shards: Sequence[Census]) -> Iterator[Problem]:
    hashes = np.sort(np.concatenate([np.empty(0, np.uint64), *(s.hashes for s in shards)]))
    repeated = hashes[1:][hashes[1:] == hashes[:-1]]
    first: dict[str, Census] = {}
    for shard in shards if len(repeated) else ():
        nearest = repeated[repeated.searchsorted(shard.hashes).clip(max=len(repeated) - 1)]
        for key in map(shard.key, np.flatnonzero(nearest == shard.hashes).tolist()):
            if key in first:
                where = "this shard" if first[key] is shard else first[key].shard
                message = (
                    f"the key {key!r} is a duplicate: an earlier sample in {where} has it. Remove "
                    "or rename one of them, and pack the shard again."
                )
                yield Problem("duplicate-key", message, shard.shard, key)
            first.setdefault(key, shard)


def odd_samples(shards: Sequence[Census]) -> Iterator[Problem]:
    """Those that lack, or differ in, what more than half of all have."""
    counts: Counter[Shape] = Counter()
    for shard in shards:
        tally = zip(shard.shapes, np.bincount(shard.shape_numbers).tolist(), strict=True)
        counts.update({shape: count for shape, count in tally if shape})
    votes: Counter[tuple[str, Any]] = Counter()
    for shape, count in counts.items():
        traits = [*shape._asdict().items(), *(("label", label) for label in shape.labels)]
        votes.update(dict.fromkeys([*traits, ("audio", shape.clips > 0)], count))
    usual = [trait for trait, count in votes.items() if 2 * count > counts.total()]
    labels = frozenset(value for name, value in usual if name == "label")
    oddities = {shape: list(_oddities(shape, dict(usual), labels)) for shape in counts}
    for shard in shards:
        found = [oddities[shape] if shape else [] for shape in shard.shapes]
        is_odd = np.array(list(map(bool, found)), bool)[shard.shape_numbers]
        for place in np.flatnonzero(is_odd).tolist():
            for problem in found[shard.shape_numbers[place]]:
                yield problem._replace(shard=shard.shard, member=shard.key(place))


def _oddities(shape: Shape, usual: dict[str, Any], labels: frozenset[str]) -> Iterator[Problem]:
    def odd(kind: str, message: str) -> Problem:
        return warning(kind, f"the sample {message}", None)

    if not shape.clips and usual.get("audio"):
        # Labels like everyone's have lost their clip. Anything else is a file such as a README.
        fields = ", ".join(sorted(shape.labels))
        problem = odd("no-audio", f"has no audio, only {fields}. Add its clip, or remove it.")
        yield problem._replace(severity="error") if shape.labels <= labels else problem
        return
    if lacking := ", ".join(sorted(labels - shape.labels)):
        yield odd("missing-field", f"lacks {lacking}, which most have. Add that, or remove it.")
    if not shape.clips:
        return
    if usual.get("clips") and shape.clips != usual["clips"]:
        fix = "If the keys hold dots, read them with --keys last-dot."
        yield odd("clips", f"has {shape.clips} clips, and most have {usual['clips']}. {fix}")
    for kind, trait, unit, fix in (
        ("sample-rate", "rates", "Hz", "Read with sample_rate=, or pack with --sample-rate."),
        ("channels", "channels", "channel(s)", "Read with mono=True, or pack with --mono."),
    ):
        if usual.get(trait) and getattr(shape, trait) != usual[trait]:
            own, most = ("/".join(map(str, v)) for v in (getattr(shape, trait), usual[trait]))
            yield odd(kind, f"has {own} {unit}, and most have {most}. {fix}")
