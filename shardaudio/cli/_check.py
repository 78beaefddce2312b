"""Decodes one member, and raises if anything in it is wrong."""

from __future__ import annotations

import contextlib
import hashlib
import io
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._limits import check_unpacked
from ..audio._clip import AudioMetaData, Clip, NoSoundError, damaged
from ..audio._encode import pcm_bytes
from ..audio._flac import FlacClip
from ..audio._probe import has_audio_extension, has_video_extension, looks_like_audio, open_clip
from ..audio._render import Rendering
from ..audio._source import MemorySource
from ..audio._tags import skip_id3v2
from ..errors import AudioError, SampleError, ShardAudioError
from ..formats._compression import gunzip
from ..formats._text import decode_text, parse_json

_BLOCK_SAMPLES = 1 << 21
_FLOAT_BITS = 24
_SEEKS_EXACTLY = ("PCM_U", "PCM_S", "PCM_F", "ULAW", "ALAW")


class Sound(NamedTuple):
    meta: AudioMetaData
    is_silent: bool


def _check_zip(data: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_unpacked(sum(entry.file_size for entry in archive.infolist()), len(data), SampleError)
        if name := archive.testzip():
            raise ValueError(f"the CRC of {name!r} does not match")


def _check_npy(data: bytes) -> None:
    if b"'|O'" not in data[:256]:  # Objects would need unpickling.
        np.lib.format.read_array(io.BytesIO(data))


_CHECKS: dict[str, Callable[[bytes], object]] = {
    **dict.fromkeys(("txt", "text", "transcript"), decode_text),
    **dict.fromkeys(("json", "jsn"), lambda data: parse_json(decode_text(data))),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), lambda data: int(decode_text(data))),
    "npy": _check_npy,
    "npz": _check_zip,
    "pth": lambda data: _check_zip(data) if data.startswith(b"PK") else None,
}


def check_member(field: str, data: bytes) -> Sound | None:
    if field.endswith(".gz"):
        return check_member(field[:-3], gunzip(data))
    extension, source = field.rpartition(".")[2], MemorySource(data)
    if extension in _CHECKS:
        try:
            _CHECKS[extension](data)
        except ShardAudioError:
            raise
        except Exception as error:  # Each parser has classes of its own.
            raise SampleError(
                f"it does not decode as {extension} ({error}). Replace it from its source."
            ) from None
        return None
    try:
        clip = open_clip(source, field) if has_audio_extension(field) else None
    except NoSoundError:
        if has_video_extension(field):
            return None
        raise
    if clip is None and looks_like_audio(data):
        with contextlib.suppress(AudioError):  # The likeness may be chance.
            clip = open_clip(source)
    return None if clip is None else _check_clip(clip, data)


def _check_clip(clip: Clip, data: bytes) -> Sound:
    stated, bits = _stated_md5(data), clip.meta.bits_per_sample
    if bits > _FLOAT_BITS and not isinstance(clip, FlacClip):
        stated = None  # Only floats come from Ogg FLAC, and they are rounded.
    md5, is_silent = hashlib.md5(usedforsecurity=False), True
    for block in _blocks(clip):
        is_silent = is_silent and not block.any()
        if stated:
            integers = block * (1 << bits - 1) if block.dtype == np.float32 else block
            md5.update(pcm_bytes(integers.T, bits))
    if stated and md5.digest() != stated:
        raise damaged("FLAC", "is damaged: the MD5 in its header is not that of its samples")
    return Sound(clip.meta, is_silent)


def _stated_md5(data: bytes) -> bytes | None:
    is_ogg = data.startswith(b"OggS") and b"\x7fFLAC" in data[:64]
    if is_ogg and data.count(b"\x7fFLAC") > 1:  # a chain, whose first MD5 is of one link
        return None
    start = data.find(b"fLaC") if is_ogg else skip_id3v2(MemorySource(data), 0)
    md5 = data[start + 26 : start + 42]
    return md5 if data.startswith(b"fLaC", start) and any(md5) else None


def _blocks(clip: Clip) -> Iterator[NDArray[Any]]:
    """A long recording is not held whole, where its format allows that."""
    meta, is_flac = clip.meta, isinstance(clip, FlacClip)
    if not is_flac and meta.encoding not in _SEEKS_EXACTLY:
        yield Rendering().render(clip, Rendering().crop(meta, 0))
        return
    dtype = np.int32 if is_flac and meta.bits_per_sample > _FLOAT_BITS else np.float32
    step = _BLOCK_SAMPLES // meta.num_channels
    for start in range(0, meta.num_frames, step):
        block: NDArray[Any] = np.empty(
            (meta.num_channels, min(step, meta.num_frames - start)), dtype
        )
        clip.read_into(start, block)
        yield block
