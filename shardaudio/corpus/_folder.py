"""The samples in a folder: files that share a stem, keyed by their relative path."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .._problems import Problem, warning
from ..audio._probe import has_audio_extension
from ..formats._keys import KeyRule
from ._file_kinds import HEAD_BYTES, is_audio, is_clutter, is_clutter_folder
from ._items import Item, Part
from ._keys import readable_key, renamed

_LABELS_OF_MANY = re.compile(r"(\.(csv|tsv|jsonl|trans\.txt)|transcripts\.txt)(\.gz)?$")


@dataclass
class FolderScan:
    """Lists a local folder. What is left out or renamed on the way is added to `problems`."""

    keys: KeyRule | None
    """None: a clip's stem is its whole name but the extension, and other files join a clip."""
    keeps_all: bool
    """Whether files that share their stem with no audio are samples too."""
    is_excluded: Callable[[str], bool]
    """Takes a real path. It keeps shards that are being written out of their own input."""
    problems: list[Problem]

    def items(self, folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[Item]:
        """In order of name, with a folder's files before its subfolders.

        `prefix` starts each key, and `above` holds the real paths of the enclosing folders.
        """
        real = os.path.realpath(folder)
        if real in above:
            self._skip(folder, "it is a link to a folder that holds it. Remove the link.")
            return
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            self._fail(folder, error)
            return
        files, subfolders = {}, []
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
                        self._skip(path, "it is no regular file. Copy its content to one.")
                elif not (self.is_excluded(os.path.join(real, name)) or _is_clutter(path)):
                    files[name] = status
            except OSError as error:
                if is_wanted:
                    self._fail(path, error)
        yield from self._group(folder, prefix, files)
        for name in subfolders:
            yield from self.items(os.path.join(folder, name), f"{prefix}{name}/", (*above, real))

    def _group(self, folder: str, prefix: str, files: dict[str, os.stat_result]) -> Iterator[Item]:
        clips = {name.rpartition(".")[0] for name in files if has_audio_extension(name)}
        stems: dict[str, list[Part]] = {}
        for name, status in files.items():
            path = os.path.join(folder, name)
            if "." in name.strip("."):
                stem = self._stem(name, clips)
                field = name[len(stem) + 1 :].lower()
                part = Part(field, path, status.st_size, status.st_mtime_ns)
                stems.setdefault(stem, []).append(part)
            else:
                reason = "its name has no extension to be its field. Give it one."
                self._leave_out(path, prefix, reason)
        for stem, parts in sorted(stems.items()):
            key = readable_key(stem, self.keys)
            keeps_all = self.keeps_all and not _is_hidden(prefix + stem)
            if not keeps_all and not any(has_audio_extension(p.field) for p in parts):
                for part in parts:
                    fix = "--all packs it too."
                    if _LABELS_OF_MANY.search(part.url):
                        fix = "If it has labels for many clips, read it with the dataset's .join()."
                    self._leave_out(part.url, prefix, f"no audio file shares its stem. {fix}")
                continue
            if key != stem:
                self.problems.append(renamed(parts[0].url, prefix + key))
            yield Item(prefix + key, tuple(parts))

    def _stem(self, name: str, clips: set[str]) -> str:
        """`a.words.json` joins `a.flac`, unless there is an `a.words.flac`."""
        if self.keys == "first-dot":
            return name[: name.index(".", len(name) - len(name.lstrip(".")))]
        own = stem = name.rpartition(".")[0]
        while self.keys is None and stem and stem not in clips:
            stem = stem.rpartition(".")[0]
        return stem or own

    def _leave_out(self, path: str, prefix: str, reason: str) -> None:
        """No audio is left out with a mere warning. Other hidden files go without a word."""
        try:
            is_lost = is_audio(path, _head_of(path))
        except OSError:
            is_lost = is_audio(path, b"")
        if is_lost:
            message = (
                "it seems to hold audio, but its name does not end as readers expect. Convert it "
                "to FLAC, or rename it after its format."
            )
            self.problems.append(Problem("left-out", message, path))
        elif not _is_hidden(prefix + os.path.basename(path)):
            self._skip(path, reason)

    def _skip(self, path: str, reason: str) -> None:
        self.problems.append(warning("left-out", f"left out: {reason}", path))

    def _fail(self, path: str, error: OSError) -> None:
        cause = "it is a link that leads nowhere" if os.path.islink(path) else error.strerror
        message = f"it cannot be read ({cause}). Mend it or remove it."
        self.problems.append(Problem("storage", message, path))


def _is_hidden(relative_path: str) -> bool:
    return "/." in f"/{relative_path}"


def _is_clutter(path: str) -> bool:
    name = os.path.basename(path)
    return is_clutter(name, _head_of(path) if name.startswith("._") else b"")


def _head_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(HEAD_BYTES)
