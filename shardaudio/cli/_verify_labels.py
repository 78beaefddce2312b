"""Holds label files against the clips of shards, by the rules of `join`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._problems import Problem, UsageError
from ..errors import SampleError
from ..labels._manifest import Manifest
from ..labels._matcher import Matcher, names_of_sample
from ..labels._options import Reading
from ..labels._pairing import Pairing
from ..storage._access import Access
from ..storage._redact import redact
from ._label_arguments import add_reading, reading_of


class Sample(NamedTuple):
    key: str
    audio_fields: list[str]


def add_labels(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--labels",
        action="append",
        metavar="FILE",
        help="list the clips that have no row in it, and the rows that have no clip",
    )
    add("--match", choices=("path", "name"), help="name: a row fits whatever its folders")
    add("--many", action="store_true", help="a clip may have several rows")
    add_reading(parser)


def label_check(args: argparse.Namespace, urls: list[str]) -> LabelCheck | None:
    reading = reading_of(args)
    if args.labels:
        access = Access(args.storage_options)
        manifest = Manifest(args.labels, reading, access, args.match or "path")
        return LabelCheck(manifest, urls, args.many)
    if args.match or args.many or reading != Reading():
        raise UsageError("these options say how to read a label file. Name one with --labels.")
    return None


class LabelCheck:
    def __init__(self, manifest: Manifest, urls: list[str], many: bool) -> None:
        shards = [redact(url) for url in urls]
        pairing = Pairing(manifest.files, shards) if manifest.facts.names_repeat else None
        self._manifest = manifest
        self._matcher = Matcher(manifest, pairing, many, most_slots=sys.maxsize)
        self._has_clip = np.zeros(manifest.facts.starts[-1], bool)

    def clips_without_row(self, shard: str, samples: Iterable[Sample]) -> Iterator[Problem]:
        """Also those whose row is in doubt."""
        for key, fields in samples:
            try:
                name, matches = self._matcher.candidates(names_of_sample(key, fields), shard)
                for match in matches:
                    self._has_clip[match.row.number] = True
                if matches:
                    self._matcher.settle(name, matches)
                elif fields:
                    error = SampleError(f"{self._matcher.no_row(name, shard, fields)}.")
                    yield Problem.of(error, shard, key)._replace(kind="no-row")
            except SampleError as error:
                yield Problem.of(error, shard, key)._replace(kind="ambiguous-row")

    def rows_without_clip(self) -> Iterator[Problem]:
        for number in np.flatnonzero(~self._has_clip):
            row = self._manifest.row(int(number))
            message = (
                f"no clip has line {row.line:,} ({self._manifest.name_of(row)}). Add the clip, or "
                "remove the row."
            )
            yield Problem("no-clip", message, self._manifest.files[row.file])
