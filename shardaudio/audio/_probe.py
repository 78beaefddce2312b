"""Tells a file's format by its content."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..errors import AudioError
from ._av import AvClip
from ._clip import Clip, check_format, damaged, truncated
from ._containers import ADTS, HEAD_BYTES, find_container, is_sound_alone
from ._flac import FlacClip
from ._flac_format import Format, parse_frame_header
from ._importing import importing
from ._source import Source, Tail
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


def has_audio_extension(name: str) -> bool:
    """Those of videos count, for their sound."""
    return name.rpartition(".")[2].lower() in _EXTENSIONS


def has_video_extension(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _VIDEO_EXTENSIONS


def clip_names(names: Iterable[str]) -> list[str]:
    """A sample's clips, told by name alone. A video counts only where there is no other audio."""
    found = [name for name in names if has_audio_extension(name)]
    return [name for name in found if not has_video_extension(name)] or found


def is_video(name: str, data: bytes) -> bool:
    """Beside other audio, such a member is no clip of its sample."""
    return has_video_extension(name) and not is_sound_alone(data)


def looks_like_audio(data: bytes) -> bool:
    """A guess from the first bytes, for members whose extension says nothing."""
    if data.startswith(b"RIFF"):
        return data[8:12] == b"WAVE"
    return data.startswith(_MAGICS) or bool(_OTHER_STARTS.match(data))


def open_clip(source: Source, hint: str | None = None) -> Clip:
    """`hint`, a format's name or a file's, matters only where the content does not decide."""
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
    if start and (
        (head := source.read(start, HEAD_BYTES)).startswith(_MAGICS) or find_container(head)
    ):
        return _open(Tail(source, start), hint)
    return _open_whole(source.read(0, source.size), start, (hint or "").lower())


def _open_whole(data: bytes, start: int, hint: str) -> Clip:
    """The formats whose framing is checked from end to end. Importing libsndfile takes a while."""
    with importing:
        from . import _mp3, _ogg, _sndfile, _sphere

    if data.startswith(b"OggS"):
        return _ogg.open_ogg(data)
    if data.startswith(b"NIST_1A"):
        return _sphere.open_sphere(data)
    if container := find_container(data):
        try:
            return container.open(data)
        except AudioError:  # FLAC's frames share a sync code with those of AAC.
            if container is ADTS and parse_frame_header(data, 0, Format(0, 0, 0, 1)):
                raise damaged("FLAC", "has no header: it starts at a frame") from None
            raise
    if clip := _mp3.open_mp3(data, start, may_skip=start > 0):
        return clip
    try:
        return _sndfile.SndfileClip(data)
    except _sndfile.RefusedError:
        if container := find_container(data, shared=True):
            return container.open(data)
        if clip := _mp3.open_mp3(data, start, may_skip=hint.endswith("mp3") or data[0] == 0):
            return clip
    if len(data) < 32:
        raise truncated("audio", f"its {len(data)} bytes hold no whole header")
    return AvClip(data)
