"""Samples in, the bytes of an audio file out. The same samples always give the same bytes."""

from __future__ import annotations

import hashlib
import io
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._importing import importing
from ..errors import AudioError
from ._clip import Clip, DecodedClip, check_format
from ._ogg_pages import VORBIS_POSITIONS, read_pages
from ._render import Rendering


class _OutputFormat(NamedTuple):
    channels: int
    depths: tuple[int, ...] = ()
    """Of a lossless format. 32 means floats, or integers if those were given."""
    rates: tuple[int, ...] = ()
    """Empty if there is no fixed set."""
    sndfile: tuple[str, str] = ("", "")


_MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
FORMATS = {
    "flac": _OutputFormat(8, (16, 24)),
    "wav": _OutputFormat(1024, (16, 24, 32)),
    "mp3": _OutputFormat(2, rates=_MP3_RATES, sndfile=("MP3", "MPEG_LAYER_III")),
    "opus": _OutputFormat(255, rates=(8000, 12000, 16000, 24000, 48000), sndfile=("OGG", "OPUS")),
    "ogg": _OutputFormat(255, sndfile=("OGG", "VORBIS")),
}
_FULL_SCALE = {"uint8": 1 << 7, "int8": 1 << 7, "int16": 1 << 15, "int32": 1 << 31}
# Resampling or coding heavily clipped speech overshoots to a peak of 2.46, with 1.2% of its energy
# beyond full scale. A tone that is 1.5 times too loud has 6% there.
_HIGHEST_OVERSHOOT, _MOST_ENERGY_CLIPPED = 2.5, 0.05
_BLOCK_FRAMES = 1 << 14  # libvorbis puts each write on the stack.


class Encoded(NamedTuple):
    data: bytes
    rate: int
    """Not the one asked for, if the codec lacks that."""
    clipped: int
    """How many values lay beyond full scale, in a format that cannot hold them."""


def nearest_rate(format: str, rate: int) -> int:
    """The lowest rate that the format has and that loses nothing, or else its highest."""
    rates = FORMATS[format].rates or (rate,)
    return next((known for known in rates if known >= rate), rates[-1])


def encode_audio(samples: NDArray[Any], rate: int, format: str, bits: int | None = None) -> Encoded:
    """`samples` is [channels, frames] or [frames]: floats in [-1, 1], or integers at full scale.

    Without `bits`, FLAC and WAV get the least depth that holds the samples exactly, or their most.
    """
    values = _as_floats(samples, format)
    is_integer, depths = samples.dtype.kind != "f", FORMATS[format].depths
    if not depths:
        return _encode_lossy(values.astype(np.float32, copy=False), rate, format)
    if bits is None:
        bits = next((depth for depth in depths[:2] if _is_exact(values, depth)), depths[-1])
        if is_integer and not _is_exact(values, bits):
            raise AudioError(
                "its integers use all 32 bits, and FLAC is written with at most 24. Write it as "
                "wav, or pass audio_bits=24 to round."
            )
    bits = min(bits, depths[-1])
    if bits == 32 and not is_integer:
        return Encoded(_wav(values.T.astype("<f4"), rate, 32), rate, 0)
    _check_level(values)
    scale = 1 << bits - 1
    integers = np.rint(values.T * scale).clip(-scale, scale - 1).astype("<i4", order="C")
    data = _wav(integers, rate, bits) if format == "wav" else _flac(integers, rate, bits)
    return Encoded(data, rate, int(np.count_nonzero(np.abs(values) > 1)))


class StandInWav(bytes):
    """The exact samples of an edited clip, whose member may be named for another format."""

    __slots__ = ()


def encode_clip(clip: Clip) -> bytes:
    """A file of exactly the clip's samples: FLAC if it came from FLAC and fits, and else WAV."""
    meta, as_stored = clip.meta, Rendering()
    window = as_stored.crop(meta, 0)
    samples = clip.read_integers(0, meta.num_frames)
    if samples is None:
        samples = as_stored.render(clip, window)
    # FLAC's common subset, which alone libsndfile writes, lacks some depths and rates.
    is_common_rate = meta.sample_rate < 1 << 16 or meta.sample_rate in range(0, 655_351, 10)
    is_flac = meta.encoding == "FLAC" and is_common_rate and _is_exact(samples, 24)
    data = encode_audio(samples, meta.sample_rate, "flac" if is_flac else "wav").data
    return data if is_flac else StandInWav(data)


def pcm_bytes(integers: NDArray[Any], bits: int) -> bytes:
    """[frames, channels] as interleaved little-endian integers of as many bytes as `bits` need."""
    width = -(-bits // 8)
    if width != 3:
        return integers.astype(f"<i{width}").tobytes()
    return np.ascontiguousarray(integers, "<i4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes()


def _as_floats(samples: NDArray[Any], format: str) -> NDArray[Any]:
    values = samples[None] if samples.ndim == 1 else samples
    if values.ndim != 2 or not len(values) or len(values) > max(values.shape[1], 8):
        raise AudioError(
            f"audio must be shaped [channels, frames] or [frames], not {list(samples.shape)}. "
            "Transpose what soundfile gives, and write the clips of a batch one by one."
        )
    if len(values) > FORMATS[format].channels:
        raise AudioError(
            f"it has {len(values)} channels, and {format} holds at most "
            f"{FORMATS[format].channels}. Write it as wav, or mix it down."
        )
    if values.dtype.name in _FULL_SCALE:
        scaled: NDArray[Any] = values / _FULL_SCALE[values.dtype.name]
        return scaled - 1 if values.dtype == np.uint8 else scaled
    if values.dtype.kind != "f":
        raise AudioError(
            f"samples of the type {values.dtype} have no known full scale. Give floats in "
            "[-1, 1], or int16, int32 or uint8."
        )
    if not np.isfinite(values).all():
        raise AudioError("it holds NaN or infinity. Check the step that made it.")
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def _check_level(values: NDArray[Any]) -> None:
    """Refuses audio that is too loud, rather than overshot by a resampler or a codec."""
    levels = np.abs(values)
    if (peak := levels.max(initial=0)) <= 1:
        return
    excess = levels[levels > 1] - 1
    if peak > _HIGHEST_OVERSHOOT or np.sum(excess**2) > _MOST_ENERGY_CLIPPED * np.sum(levels**2):
        raise AudioError(
            f"its peak is {peak:g}, and full scale is 1, so {excess.size:,} of its "
            f"{levels.size:,} values would be clipped. Scale it into [-1, 1], or keep it as a WAV "
            "of floats. If they are 16-bit values, give them the type int16."
        )


def _is_exact(values: NDArray[Any], bits: int) -> bool:
    if values.min(initial=0) < -1 or values.max(initial=0) >= 1:
        return False
    scaled = values * (1 << bits - 1)
    return np.array_equal(scaled, np.rint(scaled))


def float_wav(frames: NDArray[np.float32], rate: int) -> bytes:
    """These [frames, channels] exactly, whatever their level."""
    check_format(rate, frames.shape[1])
    return _wav(frames, rate, 32)


def _wav(frames: NDArray[Any], rate: int, bits: int) -> bytes:
    """libsndfile would put the time of day into a file of floats."""
    is_float, align = frames.dtype.kind == "f", frames.shape[1] * bits // 8
    if max(len(frames), rate) * align > 0xFFFFFF00:
        raise AudioError("it exceeds the 4 GB that WAV holds. Write it as flac, or in parts.")
    data = frames.tobytes() if is_float else pcm_bytes(frames, bits)
    form = struct.pack(
        "<HHIIHH", 3 if is_float else 1, frames.shape[1], rate, rate * align, align, bits
    )
    chunks = [(b"fmt ", form), (b"data", data)]
    if is_float:
        chunks[:1] = [(b"fmt ", form + bytes(2)), (b"fact", struct.pack("<I", len(frames)))]
    parts = [b"WAVE"]
    for name, body in chunks:
        parts += [name, struct.pack("<I", len(body)), body, bytes(len(body) % 2)]
    return b"".join([b"RIFF", struct.pack("<I", sum(map(len, parts))), *parts])


def _flac(integers: NDArray[Any], rate: int, bits: int) -> bytes:
    if not len(integers) and rate < 1 << 20:  # libsndfile would write no header.
        fields = rate << 44 | integers.shape[1] - 1 << 41 | bits - 1 << 36
        md5 = hashlib.md5(usedforsecurity=False).digest()
        return b"fLaC\x80\x00\x00\x22" + struct.pack(">HH6xQ", 4096, 4096, fields) + md5
    return _through_sndfile(integers << 32 - bits, rate, "FLAC", f"PCM_{bits}")


def _encode_lossy(values: NDArray[np.float32], rate: int, format: str) -> Encoded:
    if not values.size:
        raise AudioError(f"it has no frames, which {format} cannot hold. Write it as flac or wav.")
    _check_level(values)
    if (codec_rate := nearest_rate(format, rate)) != rate:
        clip, rendering = DecodedClip(values, rate), Rendering(codec_rate)
        values = rendering.render(clip, rendering.crop(clip.meta, 0))
        rate = codec_rate
    if FORMATS[format].sndfile[0] == "OGG" and len(values) in VORBIS_POSITIONS:
        values = values[np.argsort(VORBIS_POSITIONS[len(values)])]
    frames = np.ascontiguousarray(values.T)
    data = _through_sndfile(frames, rate, *FORMATS[format].sndfile)
    if data.startswith(b"OggS"):
        data = _with_serial(data, zlib.crc32(frames.data) >> 1)
    return Encoded(data, rate, 0)


def _through_sndfile(frames: NDArray[Any], rate: int, container: str, subtype: str) -> bytes:
    with importing:
        import soundfile

        from ._sndfile_io import open_in_memory

    buffer = io.BytesIO()
    try:
        with open_in_memory(buffer, "w", rate, frames.shape[1], subtype, None, container) as f:
            for start in range(0, len(frames), _BLOCK_FRAMES):
                f.write(frames[start : start + _BLOCK_FRAMES])
    except (soundfile.LibsndfileError, OverflowError) as error:
        raise AudioError(
            f"libsndfile cannot write {frames.shape[1]} channels at {rate} Hz as {container} "
            f"({getattr(error, 'error_string', error)}). Resample it, or write it as wav."
        ) from None
    return buffer.getvalue()


def _with_serial(data: bytes, serial: int) -> bytes:
    """libsndfile draws an Ogg stream's serial number at random."""
    return b"".join(page._replace(serial=serial).to_bytes() for _, page in read_pages(data))
