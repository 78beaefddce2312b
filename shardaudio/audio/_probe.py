"""Tells a file's format by its content."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .._importing import importing
from ..errors import AudioError
from ._clip import Clip, check_format, truncated
from ._flac import FlacClip
from ._source import MemorySource, Source, Tail
from ._tags import skip_id3v2
from ._wav import WAV_MAGICS, open_wav

_VIDEO_EXTENSIONS = frozenset(
    """3g2 3gp 3gpp asf avi f4v flv m2ts m4v mkv mov mp4 mpeg mpg mxf ogv rmvb vob webm wmv
    """.split()  # noqa: SIM905
)
_EXTENSIONS = _VIDEO_EXTENSIONS | frozenset(
    """3ga aac ac3 aif aifc aiff alac amr ape au awb bwf caf dff dsf dts eac3 flac gsm m4a m4b m4r
    mka mp1 mp2 mp3 mpc mpga nist oga ogg opus rf64 shn snd sox sph spx tak tta voc w64 wav wave
    weba wma wv""".split()  # noqa: SIM905
)
_MAGICS = (*WAV_MAGICS, b"fLaC", b"OggS", b"NIST_1A", b"FORM", b".snd", b"caff", b"riff")
_OTHER_STARTS = re.compile(
    rb"ID3|\xff[\xfb\xfa\xf3\xf2\xe3]|\#!AMR|wvpk|\x1aE\xdf\xa3|....ftyp(M4[AB]|mp4|iso|3g|dash)",
    re.DOTALL,
)
_STARTS = {
    "flac": rb"fLaC",
    "wav": rb"(?:RIF[FX]|RF64|BW64)....WAVE",
    "opus": rb"OggS.{24}OpusHead",
    "ogg": rb"OggS\x00",
    "mp3": rb"\xff[\xfb\xfa\xf3\xf2\xe3\xe2]",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "m4a": rb"....ftyp(?:M4[AB]|mp4|iso|3g|dash)",
    "mka": rb"\x1aE\xdf\xa3",
    "aiff": rb"FORM....AIF",
    "sph": rb"NIST_1A",
    "au": rb"\.snd",
    "caf": rb"caff",
    "w64": rb"riff\x2e\x91",
    "amr": rb"\#!AMR",
    "wv": rb"wvpk",
}
_FORMAT = re.compile(b"|".join(b"(?P<%b>%b)" % (n.encode(), s) for n, s in _STARTS.items()), re.S)


def has_audio_extension(name: str) -> bool:
    """A video's extension counts too, since its sound can be decoded."""
    return name.rpartition(".")[2].lower() in _EXTENSIONS


def has_video_extension(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _VIDEO_EXTENSIONS


def clip_names(names: Iterable[str]) -> list[str]:
    """A sample's clips, told by name alone. A video counts only where there is no other audio."""
    found = [name for name in names if has_audio_extension(name)]
    return [name for name in found if not has_video_extension(name)] or found


def is_video(name: str, data: bytes) -> bool:
    """Whether a member holds pictures. Beside other audio, it is no clip of its sample."""
    if not has_video_extension(name):
        return False
    with importing:
        from ._containers import is_sound_alone

    return not is_sound_alone(data)


def looks_like_audio(data: bytes) -> bool:
    """A guess from the first bytes, for members whose extension says nothing."""
    if data.startswith(b"RIFF"):
        return data[8:12] == b"WAVE"
    return data.startswith(_MAGICS) or bool(_OTHER_STARTS.match(data))


def extension_of(data: bytes, name: str) -> str | None:
    """The usual extension of audio that has no name to trust: by its content, or else by `name`."""
    is_tagged = data.startswith(b"ID3")
    found = _FORMAT.match(data, skip_id3v2(MemorySource(data), 0) if is_tagged else 0)
    if found and not (found.lastgroup in ("m4a", "mka") and has_video_extension(name)):
        return found.lastgroup
    if has_audio_extension(name):
        return name.rpartition(".")[2].lower()
    return "mp3" if is_tagged else None


def open_clip(source: Source, hint: str | None = None) -> Clip:
    """Read a file's headers, and tell its format by its content.

    `hint` is a format's name or a file's. It matters only where the content does not decide.
    """
    clip = _open(source, hint)
    check_format(clip.meta.sample_rate, clip.meta.num_channels)
    return clip


def _open(source: Source, hint: str | None) -> Clip:
    head = source.read(0, 12)
    if head.startswith(b"fLaC"):
        return FlacClip(source)
    if head.startswith(WAV_MAGICS) and b"WAVE".startswith(head[8:]):
        return open_wav(source)
    if not head:
        raise AudioError("the audio file is empty. Replace it from its source.")
    start = skip_id3v2(source, 0)
    if start >= source.size:
        raise truncated("audio", "it ends within or right after its ID3 tag")
    if source.read(start, 4) == b"fLaC":
        return FlacClip(source, start)
    with importing:
        from ._containers import HEAD_BYTES, find_container
        from ._other_formats import open_other_format

    if start:
        head = source.read(start, HEAD_BYTES)
        if head.startswith(_MAGICS) or find_container(head):
            return _open(Tail(source, start), hint)
    return open_other_format(source.read(0, source.size), start, (hint or "").lower())
