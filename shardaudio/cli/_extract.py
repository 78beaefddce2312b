"""Copy members into a folder, and never outside it. Links in a shard become copies."""

from __future__ import annotations

import argparse
import fnmatch
import os
from pathlib import Path

from .._problems import Problem, UsageError
from .._progress import count_bytes
from ..errors import ShardAudioError
from ..formats._keys import MemberName, Naming
from ..index._members import read_members
from ..storage._local import local_path, replacing
from ..storage._put import writing
from ..storage._redact import redact
from ._arguments import add_common, add_keys, add_urls, naming_of, shard_urls
from ._report import Report, counted, size_text


class _RefusedError(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_urls(parser)
    parser.add_argument("folder", metavar="FOLDER", help="where the files go; it is created")
    parser.add_argument(
        "--match",
        action="append",
        metavar="PATTERN",
        help="only members whose key or name is this, with * and ? as wildcards; may be repeated",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that differ")
    add_keys(parser)
    add_common(parser)


class _Target:
    def __init__(self, folder: str, overwrite: bool) -> None:
        self._root, self._overwrite = Path(os.path.realpath(folder)), overwrite
        self.files: set[str] = set()
        self.size = 0

    def put(self, name: str, data: bytes) -> None:
        *folders, base = name.lstrip("/").split("/")
        # Resolved, because a link that lay in the folder before may lead out of it.
        parent = Path(os.path.realpath(self._root.joinpath(*folders)))
        path = parent / base
        if (
            ".." in (*folders, base)
            or path.parent != parent
            or not parent.is_relative_to(self._root)
        ):
            raise _RefusedError("its name, or a link on its way, leads outside the folder.")
        is_same = not path.is_symlink() and path.is_file() and _holds(path, data)
        if not is_same and str(path) in self.files:
            raise _RefusedError("an earlier member has its name. Give each shard its own folder.")
        if not is_same and os.path.lexists(path) and not self._overwrite:
            raise _RefusedError("another file of its name exists. Pass --overwrite to replace it.")
        if not is_same:
            with replacing(str(path)) as file:
                file.write(data)
        self.files.add(str(path))
        self.size += len(data)


def _holds(path: Path, data: bytes) -> bool:
    return path.stat().st_size == len(data) and path.read_bytes() == data


def _matching(name: MemberName, patterns: list[str]) -> set[str]:
    texts = [text for own in (name.path, name.key) if own for text in (own, own.removeprefix("./"))]
    return {p for p in patterns if p in texts or any(fnmatch.fnmatchcase(t, p) for t in texts)}


def run(args: argparse.Namespace, report: Report) -> None:
    folder = local_path(args.folder)
    if not folder or os.path.isfile(folder):
        raise UsageError(
            f"{redact(args.folder)!r} is no local folder. MemberName one after the shards."
        )
    options, patterns = args.storage_options, args.match or []
    urls, target = shard_urls(args.urls, options), _Target(folder, args.overwrite)
    with writing(folder):
        os.makedirs(folder, exist_ok=True)
    unmatched = set(patterns)

    def is_wanted(path: str) -> bool:
        name = Naming(args.keys, keep_keyless=True, skip_meta=None).parse(path)
        matched = _matching(name, patterns) if name else set()
        unmatched.difference_update(matched)
        return bool(matched)

    naming = Naming(
        args.keys,
        is_wanted if patterns else None,
        keep_keyless=True,
        skip_meta=None,
        choice=naming_of(args).choice,
    )
    report.progress.start("Extracting", len(urls), "shard")
    for url in urls:
        try:
            _extract(url, args, naming, target, report)
        except ShardAudioError as error:
            report.add([Problem.of(error)])
        report.progress.advance()
    report.add(
        Problem("extract", f"no member matches {pattern!r}. `shardaudio ls` shows the keys.")
        for pattern in sorted(unmatched)
    )
    report.finish(
        {"files": len(target.files), "bytes": target.size},
        [f"{counted(len(target.files), 'file')} ({size_text(target.size)}) in {folder}"],
    )


def _extract(
    url: str, args: argparse.Namespace, naming: Naming, target: _Target, report: Report
) -> None:
    for name, data, problem in read_members(url, args.storage_options, naming):
        if problem:
            report.add([problem])
            continue
        try:
            target.put(name.path, data)
        except (_RefusedError, OSError, ValueError) as error:
            cause = f"{error.strerror}. Check the folder." if isinstance(error, OSError) else error
            report.add([Problem("extract", f"not written: {cause}", redact(url), name.path)])
        count_bytes(len(data))
