"""The samples in a folder: files that share a stem, keyed by their relative path."""

from __future__ import annotations

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .._importing import importing
from .._problems import Problem, warning
from ..audio._probe import has_audio_extension
from ..errors import ShardNotFoundError
from ..formats._keys import KeyRule, readable_key
from ..storage._access import Options
from ..storage._open import local_path
from ..storage._redact import redact
from ._file_kinds import HEAD_BYTES, is_audio, is_clutter, is_clutter_folder
from ._items import Finding, Item, Part
from ._keys import renamed

_LABELS_OF_MANY = re.compile(r"(\.(csv|tsv|jsonl|trans\.txt)|transcripts\.txt)(\.gz)?$")

Walk = Iterator[list[Part] | Problem]
"""The files of each folder, in order of name, before those of its subfolders. None has a field."""


def walk(folder: str, options: Options, is_excluded: Callable[[str], bool] | None) -> Walk:
    """`is_excluded` takes a real path, or a URL."""
    is_excluded = is_excluded or (lambda path: False)
    if (path := local_path(folder)) is None:
        return _walk_remote(folder, options, is_excluded)
    return _walk_local(os.path.abspath(path), "", (), is_excluded)


def _walk_local(
    folder: str, prefix: str, above: tuple[str, ...], is_excluded: Callable[[str], bool]
) -> Walk:
    """`prefix` starts each name, and `above` holds the real paths of the enclosing folders."""
    real = os.path.realpath(folder)
    if real in above:
        yield _skipped(folder, "it is a link to a folder that holds it. Remove the link.")
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        yield _unreadable(folder, error)
        return
    files, subfolders = [], []
    for name in names:
        path = os.path.join(folder, name)
        is_wanted = not _is_hidden(prefix + name) or has_audio_extension(name)
        try:
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                if not is_clutter_folder(name):
                    subfolders.append(name)
            elif not stat.S_ISREG(status.st_mode):
                if is_wanted:
                    yield _skipped(path, "it is no regular file. Copy its content to one.")
            elif not (is_excluded(os.path.join(real, name)) or _is_clutter(path)):
                files.append(Part("", path, status.st_size, status.st_mtime_ns, name=prefix + name))
        except OSError as error:
            if is_wanted:
                yield _unreadable(path, error)
    yield files
    for name in subfolders:
        path = os.path.join(folder, name)
        yield from _walk_local(path, f"{prefix}{name}/", (*above, real), is_excluded)


def _walk_remote(folder: str, options: Options, is_excluded: Callable[[str], bool]) -> Walk:
    with importing:
        from ..storage.remote._filesystem import find_remote

    if not (found := find_remote(folder, options)):
        raise ShardNotFoundError("no such folder. Check its spelling.", url=redact(folder))
    by_folder: dict[tuple[str, ...], list[Part]] = defaultdict(list)
    for name, (url, size, stamp) in sorted(found.items()):
        if not (is_excluded(url) or is_clutter(name, b"")):
            by_folder[tuple(name.split("/")[:-1])].append(Part("", url, size, stamp, name=name))
    for names in sorted(by_folder):
        yield by_folder.pop(names)


@dataclass(frozen=True)
class Grouping:
    """Makes samples of the files of one folder."""

    keys: KeyRule | None
    """None: a clip's stem is its whole name but the extension, and other files join a clip."""
    keeps_all: bool = False
    """Whether files that share their stem with no audio are samples too."""

    def items(self, files: list[Part]) -> Iterator[Finding]:
        clips = {file.name.rpartition(".")[0] for file in files if has_audio_extension(file.name)}
        stems: dict[str, list[Part]] = defaultdict(list)
        for file in files:
            if "." in file.name.rpartition("/")[2].strip("."):
                stem = self._stem(file.name, clips)
                stems[stem].append(file._replace(field=file.name[len(stem) + 1 :].lower()))
            else:
                yield from _left_out(
                    file, "its name has no extension to be its field. Give it one."
                )
        for stem, parts in sorted(stems.items()):
            keeps_all = self.keeps_all and not _is_hidden(stem)
            if keeps_all or any(has_audio_extension(part.field) for part in parts):
                if (key := readable_key(stem, self.keys)) != stem:
                    yield renamed(redact(parts[0].url), key)
                yield Item(key, tuple(parts))
                continue
            for part in parts:
                fix = "--all packs it too."
                if _LABELS_OF_MANY.search(part.name):
                    fix = (
                        "If it has labels for many clips, read it with the dataset's .join(), or "
                        "pack it as a manifest."
                    )
                yield from _left_out(part, f"no audio file shares its stem. {fix}")

    def _stem(self, path: str, clips: set[str]) -> str:
        """`a.words.json` joins `a.flac`, unless there is an `a.words.flac`."""
        folder, slash, name = path.rpartition("/")
        prefix = folder + slash
        if self.keys == "first-dot":
            return prefix + name[: name.index(".", len(name) - len(name.lstrip(".")))]
        own = stem = name.rpartition(".")[0]
        while self.keys is None and stem and prefix + stem not in clips:
            stem = stem.rpartition(".")[0]
        return prefix + (stem or own)


def _left_out(file: Part, reason: str) -> Iterator[Problem]:
    """No audio is left out with a mere warning. Other hidden files go without a word."""
    try:
        head = _head_of(file.url) if local_path(file.url) else b""
    except OSError:
        head = b""
    if is_audio(file.name.rpartition("/")[2], head):
        message = (
            "it seems to hold audio, but its name does not end as readers expect. Convert it "
            "to FLAC, or rename it after its format."
        )
        yield Problem("left-out", message, redact(file.url))
    elif not _is_hidden(file.name):
        yield _skipped(redact(file.url), reason)


def _skipped(path: str, reason: str) -> Problem:
    return warning("left-out", f"left out: {reason}", path)


def _unreadable(path: str, error: OSError) -> Problem:
    cause = "it is a link that leads nowhere" if os.path.islink(path) else error.strerror
    return Problem("storage", f"it cannot be read ({cause}). Mend it or remove it.", path)


def _is_hidden(relative_path: str) -> bool:
    return "/." in f"/{relative_path}"


def _is_clutter(path: str) -> bool:
    name = os.path.basename(path)
    return is_clutter(name, _head_of(path) if name.startswith("._") else b"")


def _head_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(HEAD_BYTES)
