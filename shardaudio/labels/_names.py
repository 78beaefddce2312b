"""The names of clips: how one is taken apart, and how well a row's name fits a sample's key."""

from __future__ import annotations

import functools
import re
import unicodedata
from typing import NamedTuple

from ..audio._probe import has_audio_extension

_OTHER_EXTENSIONS = frozenset(
    ("json", "lab", "npy", "npz", "pcm", "pt", "pth", "raw", "textgrid", "txt")
)
_SUB = re.compile(r"(.+)(-sub\d+)", re.DOTALL)
_new_tuple = tuple.__new__  # Twice as fast as calling a NamedTuple.


class ClipName(NamedTuple):
    parts: tuple[str, ...]
    """The base name without its extension, then the folders from the inside out."""
    extension: str

    def folded(self) -> bytes:
        """Each part with a slash after it, and without case or the spaces around it."""
        text = "/".join(map(str.strip, self.parts)) + "/"
        return text.casefold().encode("utf-8", "surrogatepass")

    def without_sub(self) -> tuple[ClipName, str]:
        """NeMo names further rows of the recording `x` by the suffixes `-sub1`, `-sub2`, ..."""
        if "-sub" in self.parts[0] and (match := _SUB.fullmatch(self.parts[0])):
            return ClipName((match[1], *self.parts[1:]), self.extension), match[2]
        return self, ""


def parse_name(text: str) -> ClipName:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text)
    if "://" in text:
        text = text.partition("?")[0]
    folder, _, base = text.replace("\\", "/").rpartition("/")
    stem, _, extension = base.removesuffix(".gz").rpartition(".")
    extension = extension.lower()
    if not stem or not (has_audio_extension(extension) or extension in _OTHER_EXTENSIONS):
        stem, extension = base, ""
    return _new_tuple(ClipName, ((stem, *_folders(folder)), extension))


@functools.lru_cache(256)
def _folders(path: str) -> tuple[str, ...]:
    return tuple(folder for folder in path.split("/")[::-1] if folder not in ("", ".", ".."))


class Fit(NamedTuple):
    """The greater, the better."""

    agrees: bool
    """One path is the end of the other."""
    depth: int
    """How many parts they share, from the base name on."""
    is_whole: bool
    has_same_case: bool


def fit(row: ClipName, key: ClipName) -> Fit | None:
    if row.parts == key.parts:
        return Fit(True, len(key.parts), True, True)
    depth = 0
    for ours, theirs in zip(row.parts, key.parts, strict=False):
        if ours != theirs and ours.strip().casefold() != theirs.strip().casefold():
            break
        depth += 1
    if not depth:
        return None
    return Fit(
        depth == min(len(row.parts), len(key.parts)),
        depth,
        depth == len(row.parts) == len(key.parts),
        row.parts[:depth] == key.parts[:depth],
    )
