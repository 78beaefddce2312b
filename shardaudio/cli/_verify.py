"""Decode everything, check every checksum and FLAC's MD5, and list each bad member, duplicate key
and odd sample with its fix. With --labels, also hold a label file against the clips."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .._problems import Problem, warning
from .._processes import InlineExecutor, in_order
from ..audio._backend import backend
from ..audio._clip import AudioMetaData
from ..audio._probe import has_audio_extension, has_video_extension
from ..errors import ShardAudioError
from ..formats._keys import MemberName, Naming
from ..index._beside import Beside, examine_beside
from ..index._members import Member, address_of, group, naming_errors, read_against
from ..index._reading import read_shard
from ..storage._access import Options
from ..storage._open import open_url
from ..storage._redact import redact
from ._arguments import add_common, add_keys, add_urls, add_workers, cores, naming_of, shard_urls
from ._census import Census, Shape, duplicates, odd_samples
from ._check import Sound, check_member
from ._listing import seconds_of
from ._ranks import add_ranks, rank_of
from ._report import Report, counted
from ._verify_labels import Sample, add_labels, label_check
from ._workers import each_shard

_REINDEX = "Copy it again, or run `shardaudio index --overwrite` if you trust the shard."
_BAD_INDEXES = {
    "damaged": f"its index is damaged, so its checksums are lost. {_REINDEX}",
    "foreign": (
        "its index was made for other contents, so no checksum applies. Copy it again, or run "
        "`shardaudio index` if you trust the shard."
    ),
}
_Outcome = Sound | Problem | None


class _Verdict(NamedTuple):
    census: Census
    seconds: float
    has_checksums: bool
    problems: list[Problem]
    samples: list[Sample]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_urls(parser)
    parser.add_argument("--strict", action="store_true", help="count warnings as errors")
    add_labels(parser)
    add_keys(parser)
    add_ranks(parser)
    add_workers(parser)
    add_common(parser)


def run(args: argparse.Namespace, report: Report) -> None:
    def add(problems: Iterator[Problem] | list[Problem]) -> None:
        report.add(p._replace(severity="error") if args.strict else p for p in problems)

    rank, urls = rank_of(args), shard_urls(args.urls, args.storage_options)
    own, workers = rank.share(urls), args.workers or cores()
    threads = -(-workers // max(len(own), 1))  # for the cores that get no shard of their own
    job = functools.partial(
        _verify, options=args.storage_options, naming=naming_of(args), threads=threads
    )
    labels = label_check(args, urls)
    backend()  # Any warning comes here, rather than from each worker.
    report.problems_are_output = True
    verdicts = []
    for _, verdict in each_shard(job, own, workers, report.progress, "Verifying"):
        add(verdict.problems)
        if labels:
            add(labels.clips_without_row(verdict.census.shard, verdict.samples))
        verdicts.append(verdict._replace(samples=[]))  # They take far more memory than a census.
    if labels and own == urls:
        add(labels.rows_without_clip())
    add(duplicates([verdict.census for verdict in verdicts]))
    add(odd_samples([verdict.census for verdict in verdicts]))

    shards = [
        {"url": v.census.shard, "samples": len(v.census.hashes), "checksums": v.has_checksums}
        for v in verdicts
    ]
    samples = sum(len(verdict.census.hashes) for verdict in verdicts)
    hours = sum(verdict.seconds for verdict in verdicts) / 3600
    errors = sum(problem.severity == "error" for problem in report.problems)
    lines = rank.lines(urls)
    if labels and own != urls:
        lines.append("Rows with no clip are listed only where one rank reads all the shards.")
    if bare := sum(len(v.census.hashes) > 0 and not v.has_checksums for v in verdicts):
        lines.append(
            f"No index with checksums for {counted(bare, 'shard')}. In a plain tar, changed bytes "
            "in WAV or text show only after `shardaudio index`."
        )
    lines.append(
        f"{counted(samples, 'sample')} ({hours:,.3f} hours) in {counted(len(own), 'shard')}: "
        f"{counted(errors, 'error')}, {counted(len(report.problems) - errors, 'warning')}."
    )
    report.finish({"samples": samples, "hours": hours, **rank._asdict(), "shards": shards}, lines)


def _verify(url: str, options: Options, naming: Naming, threads: int) -> _Verdict:
    shard, beside = redact(url), None
    names: list[MemberName] = []
    outcomes: list[_Outcome] = []
    problems: list[Problem] = []
    faults: list[ShardAudioError] = []

    def members() -> Iterator[Member]:
        """A fault ends them quietly, so that those still being decoded are not lost."""
        try:
            yield from read_against(beside, url, options, naming)
        except ShardAudioError as error:
            faults.append(error)

    try:
        with naming_errors(url):
            address = address_of(url, options)
            found = examine_beside(address) if address else "missing"
    except ShardAudioError as error:
        return _Verdict(Census(shard, [], []), 0, False, [Problem.of(error)], [])
    if isinstance(found, Beside):
        beside = found
    elif found in _BAD_INDEXES:
        problems.append(Problem("index", _BAD_INDEXES[found], shard))
    with ThreadPoolExecutor(threads) if threads > 1 else InlineExecutor() as pool:
        check = functools.partial(_outcome, shard=shard)
        for member, outcome in in_order(pool, check, members(), 4 * threads, lambda m: len(m.data)):
            names.append(member.name)
            outcomes.append(outcome)
            problems += _problems_of(outcome, shard, member.name.path)
    problems += map(Problem.of, faults)
    is_whole, groups = not faults, group(url, names, naming, problems)
    if is_whole:
        problems += _layout_problems(shard, names, beside)
        problems += _unsorted(url, options, naming, names, groups)
    # After a fault, the last sample may lack members for that reason alone.
    samples = [[(names[i], outcomes[i]) for i in g] for g in groups]
    shapes = [
        _shape(members) if is_whole or len(names) - 1 not in g else None
        for g, members in zip(groups, samples, strict=True)
    ]
    census = Census(shard, [names[g[0]].key or "" for g in groups], shapes)
    seconds = sum(seconds_of(clip) for members in samples for clip in _clips(members))
    has_checksums = beside is not None and beside.index.checksums >= len(names)
    return _Verdict(census, seconds, has_checksums, problems, list(map(_sample, samples)))


def _outcome(member: Member, shard: str) -> _Outcome:
    try:
        return member.problem or check_member(member.name.field, member.data)
    except Exception as error:
        return Problem.of(error, shard, member.name.path)


def _problems_of(outcome: _Outcome, shard: str, path: str) -> Iterator[Problem]:
    if isinstance(outcome, Problem):
        yield outcome
    elif outcome and not outcome.meta.num_frames:
        yield warning("empty", "the clip has no frames. Remove it from the corpus.", shard, path)
    elif outcome and outcome.is_silent:
        yield warning("silent", "every value in the clip is zero. Check its source.", shard, path)


def _layout_problems(
    shard: str, names: list[MemberName], beside: Beside | None
) -> Iterator[Problem]:
    if not names:
        yield warning("empty", "the shard holds no samples. Leave it out.", shard)
    if beside and beside.index.checksums and len(names) < beside.index.members:
        lost = f"it holds {len(names):,} of the {beside.index.members:,} members in its index."
        yield Problem("index", f"{lost} {_REINDEX}", shard)


def _unsorted(
    url: str, options: Options, naming: Naming, names: list[MemberName], groups: list[list[int]]
) -> Iterator[Problem]:
    """It is an error where the library's own reader then fails."""
    if apart := [g for g in groups if g[-1] - g[0] >= len(g)]:
        message = (
            f"the members of {counted(len(apart), 'sample')}, this one first, are not neighbours, "
            "so the shard cannot be read as a stream. Sort it with `shardaudio pack`."
        )
        severity = "warning" if _can_be_regrouped(url, options, naming) else "error"
        yield Problem("unsorted", message, redact(url), names[apart[0][-1]].path, severity)


def _can_be_regrouped(url: str, options: Options, naming: Naming) -> bool:
    address = address_of(url, options)
    if address is None or (address.path and not os.path.isfile(address.path)):
        return False
    try:
        with open_url(url, options) as stream:
            list(read_shard(stream, naming, {}, address=address, is_wanted=lambda place: False))
    except ShardAudioError:
        return False
    return True


def _clips(members: list[tuple[MemberName, _Outcome]]) -> list[AudioMetaData]:
    """The sound of a video counts only where the sample has no other."""
    sounds = [(name.field, sound.meta) for name, sound in members if isinstance(sound, Sound)]
    others = [meta for field, meta in sounds if not has_video_extension(field)]
    return others or [meta for _, meta in sounds]


def _sample(members: list[tuple[MemberName, _Outcome]]) -> Sample:
    fields = [
        name.field
        for name, outcome in members
        if isinstance(outcome, Sound) or has_audio_extension(name.field.removesuffix(".gz"))
    ]
    others = [field for field in fields if not has_video_extension(field)]
    return Sample(members[0][0].key or "", others or fields)


def _shape(members: list[tuple[MemberName, _Outcome]]) -> Shape | None:
    if any(isinstance(outcome, Problem) for _, outcome in members):
        return None
    clips = _clips(members)
    return Shape(
        frozenset(name.field for name, outcome in members if outcome is None),
        tuple(sorted({clip.sample_rate for clip in clips})),
        tuple(sorted({clip.num_channels for clip in clips})),
        len(clips),
    )
