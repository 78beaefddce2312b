"""Tells audio, which must not be lost, from the clutter that is passed over without a word."""

from __future__ import annotations

import re

from ..audio._probe import has_audio_extension
from ..formats._keys import Naming

HEAD_BYTES = 16

_NAMING = Naming(skip_meta=None)  # It knows side files and their folders.
_TOOL_FOLDER = re.compile(
    r"\.(git|hg|svn|dvc|cache|tox|venv|ipynb_checkpoints|snapshots?|zfs|Trash(-\d+)?|shardaudio-.*)"
)
# Formats and containers of audio that are not among the readers' extensions.
_OTHER_EXTENSION = re.compile(r"\.(alaw|pcm|ra|ulaw|vox)$", re.IGNORECASE)
# Stricter than the readers' guess, because text such as "FORMAT" must not stop a run.
_AUDIO_HEAD = re.compile(
    rb"""(RIF[FX]|RF64|BW64)....WAVE | fLaC[\0\x80] | OggS\0 | ID3[\x02-\x04] | NIST_1A\n
    | FORM....AIF[FC] | \.snd\0 | caff\0\x01 | riff\x2e\x91 | \#!AMR | wvpk | \x1aE\xdf\xa3
    | \x30\x26\xb2\x75 | ....ftyp(M4[AB]|mp4|iso|3g|dash|qt) | \xff[\xfb\xf3\xe3][\x10-\xef]""",
    re.DOTALL | re.VERBOSE,
)


def is_audio(path: str, head: bytes) -> bool:
    """By its name or its first bytes, whether or not readers decode it."""
    name = path.removesuffix(".gz")
    if name.lower().endswith((".txt", ".json")):
        return False
    is_named = "." in name and (has_audio_extension(name) or _OTHER_EXTENSION.search(name))
    return bool(is_named or _AUDIO_HEAD.match(head))


def is_clutter_folder(name: str) -> bool:
    """Whether a system or a tool keeps its own files there."""
    return bool(_TOOL_FOLDER.fullmatch(name)) or _NAMING.parse(f"{name}/a.wav") is None


def is_clutter(path: str, head: bytes) -> bool:
    """`head` matters only for a name like those of macOS's `._` files."""
    *folders, name = path.split("/")
    if any(map(is_clutter_folder, folders)):
        return True
    if name.startswith("._"):
        return not _AUDIO_HEAD.match(head)
    return "." in name.strip(".") and _NAMING.parse(name.lstrip(".")) is None
