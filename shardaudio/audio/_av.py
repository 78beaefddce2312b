"""Decodes through PyAV's FFmpeg. Only decoding tells a clip's length, so that comes first."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .._importing import importing
from ..errors import AudioError
from ._clip import (
    AudioMetaData,
    Clip,
    Samples,
    check_decoded,
    check_finite,
    check_format,
    damaged,
    no_sound,
    truncated,
)
from ._opus import packet_samples

if TYPE_CHECKING:
    from av import AudioCodecContext, AudioFrame, AudioStream, Packet
    from av.container import InputContainer

_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
# What FFmpeg may find in data that we do not recognise. None of these refers to other files.
_RARE_DEMUXERS = "adx,ast,dsf,dss,gsm,iff,ilbc,loas,mlp,mpc,mpc8,mxf,nut,oma,qcp,rm,shn,truehd,wtv"
_STATE_EXACT_LENGTH = ("ape", "ast", "dsf", "mxf", "nistsphere", "tak", "tta", "wv")
_GUESS_LENGTH = ("aac", "ac3", "amr", "dts", "loas", "mpeg", "mpegts")
# In a pause, AMR sends frames of at most this size, for which FFmpeg has no decoder.
_AMR_PAUSE_BYTES = 7
_AMR_RATES = {"amr_nb": 8000, "amr_wb": 16000}
_AMR_FRAMES_A_SECOND = 50
_FEW_PARTS = 4
_SOUND_VORBIS_SINCE = (62, 28, 102)  # the libavcodec of FFmpeg 8.1.2, in PyAV 18
_SSE_FLAG = 0x8


def is_one_of_many(part: range, meta: AudioMetaData) -> bool:
    """Whether to keep a whole decode for the clip's other parts, which may wait in a buffer.

    A few long parts rather decode it again. The last may be short however few there are.
    """
    return len(part) * _FEW_PARTS < meta.num_frames and part.stop < meta.num_frames


class AvClip(Clip):
    """`name` is the format's in errors. The caller looks for cuts, of which FFmpeg misses most."""

    def __init__(self, data: bytes, name: str = "audio", demuxer: str | None = None) -> None:
        self._decode = functools.partial(_decode, data, name, demuxer)
        self._samples: Samples | None
        self._samples, self.meta = self._decode()

    def read_into(self, start: int, out: Samples) -> None:
        if (samples := self._samples) is None:
            samples = self._decode()[0]
        out[:] = samples[:, start : start + out.shape[1]]
        check_finite(out)

    def seek_into(self, start: int, out: Samples) -> None:
        if self._samples is None and is_one_of_many(range(start, start + out.shape[1]), self.meta):
            self._samples = self._decode()[0]
        self.read_into(start, out)

    def shrink(self) -> None:
        self._samples = None


@contextlib.contextmanager
def ffmpeg_errors(name: str) -> Iterator[None]:
    """Turns FFmpeg's errors into ours."""
    with importing:
        import av

    try:
        yield
    except MemoryError:
        raise AudioError(f"the {name} data does not fit in memory. Convert it to FLAC.") from None
    except (av.FFmpegError, ValueError, OSError) as error:
        if isinstance(error, AudioError):
            raise
        raise damaged(name, f"is truncated or damaged (FFmpeg: {error})") from None


@contextlib.contextmanager
def open_track(
    data: bytes, name: str, demuxer: str | None
) -> Iterator[tuple[InputContainer, AudioStream]]:
    """The file and its first audio track."""
    with ffmpeg_errors(name), _open(data, demuxer) as container:
        if not container.streams.audio and container.streams.video:
            raise no_sound(name)
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise damaged(name, "is truncated or has no audio track that FFmpeg can decode")
        yield container, container.streams.audio[0]


def _decode(data: bytes, name: str, demuxer: str | None) -> tuple[Samples, AudioMetaData]:
    with open_track(data, name, demuxer) as (container, stream):
        return decode_track(stream, container.demux(stream), name, container.format.name)


def _open(data: bytes, demuxer: str | None) -> InputContainer:
    """FFmpeg never gets to choose a demuxer for playlists, and may open no file or URL."""
    import av

    allowed = {"format_whitelist": demuxer or _RARE_DEMUXERS, "protocol_whitelist": "none"}
    options: dict[str, Any] = {"container_options": allowed}
    if int(av.__version__.partition(".")[0]) < 19:  # Later ones have no such option.
        options["metadata_errors"] = "replace"  # A tag that is not UTF-8 is no damage.
    try:
        container: InputContainer = av.open(io.BytesIO(data), "r", demuxer, **options)
    except (av.FFmpegError, ValueError, OSError):
        if demuxer:
            raise
        raise AudioError(
            f"the data has no header of a known audio format: it starts with {data[:16]!r}. "
            "If it is audio, convert it to FLAC or WAV."
        ) from None
    return container


def decode_track(
    stream: AudioStream, packets: Iterable[Packet[Any]], name: str, demuxer: str
) -> tuple[Samples, AudioMetaData]:
    track, stated = stream.codec_context, 0
    if stream.duration and stream.time_base and demuxer not in _GUESS_LENGTH:
        stated = round(stream.duration * stream.time_base * track.sample_rate)
        check_decoded(stated * track.channels)
    decoder = track if track.is_open else _decoder_for(track)
    blocks: list[Samples] = []
    formats, count = set(), 0
    # Opus's header has the last word on how much to skip. FFmpeg 5 writes too little into WebM and
    # MP4 for rates under 48 kHz, and later versions believe that.
    is_opus = track.codec.canonical_name == "opus"
    to_skip = int.from_bytes((track.extradata or b"")[10:12], "little") if is_opus else 0
    for packet in packets:
        if packet.is_corrupt:
            raise damaged(name, "is truncated or damaged: a packet is not whole")
        decoded = _decode_packet(decoder, packet)
        if to_skip > 0 and packet.size and not blocks:
            given = sum(block.shape[1] for block, _ in decoded)
            head = np.frombuffer(bytes(packet).ljust(2, b"\0"), ">u2", 1)
            to_skip -= int(packet_samples(head)[0]) - given
        for block, rate in decoded:
            formats.add((rate, len(block)))
            check_format(rate, len(block))
            check_decoded(count := count + block.size)
            blocks.append(block)
    if len(formats) != 1:
        raise damaged(name, "is truncated or damaged: it has no audio of one steady format")
    (rate, channels), samples = formats.pop(), np.concatenate(blocks, axis=1)[:, max(to_skip, 0) :]
    frames = samples.shape[1]
    if demuxer in _STATE_EXACT_LENGTH and frames < stated:
        raise truncated(name, f"it holds {frames:,} of the {stated:,} frames stated")
    return samples, AudioMetaData(rate, frames, channels, *_describe(track, samples))


def _decoder_for(track: AudioCodecContext) -> AudioCodecContext:
    import av

    decoder: Any = track
    options = {"err_detect": "crccheck+bitstream+buffer+explode"}
    # Ogg goes to libopus too, so samples agree. But FFmpeg's wrapper of it reorders channels
    # even in the mappings above 1, which name no loudspeakers.
    if track.codec.canonical_name == "opus" and (track.extradata or b"")[18:19] <= b"\1":
        decoder = av.CodecContext.create("libopus", "r")
        decoder.extradata, decoder.layout = track.extradata, track.layout
        options["request_sample_fmt"] = "flt"
    decoder.options, decoder.thread_count = options, 1
    if track.codec.canonical_name == "vorbis":
        open_vorbis(decoder)
    return decoder  # type: ignore[no-any-return]


def open_vorbis(decoder: AudioCodecContext) -> None:
    """Older FFmpeg's SSE code gives a wrong second channel for some stereo Vorbis.

    A decoder chooses its code when it is opened, so SSE is hidden for that moment.
    """
    import av

    if av.library_versions["libavcodec"] >= _SOUND_VORBIS_SINCE:
        return
    with importing:  # No other thread, and no fork, comes between the two changes.
        ffmpeg = ctypes.CDLL(av.codec.codec.__file__)
        flags = ffmpeg.av_get_cpu_flags()
        ffmpeg.av_force_cpu_flags(flags & ~_SSE_FLAG)
        try:
            decoder.open()
        finally:
            ffmpeg.av_force_cpu_flags(flags)


def _decode_packet(decoder: AudioCodecContext, packet: Packet[Any]) -> list[tuple[Samples, int]]:
    """Blocks of samples, each with its rate."""
    amr_rate = _AMR_RATES.get(decoder.codec.canonical_name)
    if amr_rate and 0 < packet.size <= _AMR_PAUSE_BYTES:
        return [(np.zeros((1, amr_rate // _AMR_FRAMES_A_SECOND), np.float32), amr_rate)]
    return [(to_floats(frame), frame.sample_rate) for frame in decoder.decode(packet)]


def _describe(track: AudioCodecContext, samples: Samples) -> tuple[int, str]:
    """The bits and the encoding."""
    encoding, setup = track.codec.canonical_name.upper(), track.extradata or b""
    if encoding == "FLAC":
        return (int.from_bytes(setup[12:14], "big") >> 4 & 31) + 1, encoding
    if encoding == "ALAC":
        return int.from_bytes(setup[17:18], "big"), encoding
    if encoding in ("PCM_MULAW", "PCM_ALAW"):
        return 8, encoding[-4:]
    if not track.codec.lossless or encoding == "DTS":
        return 0, encoding
    bits = track.format.bits
    if track.format.name.startswith("s32") and not (samples * 2**23 % 1).any():
        bits = 24  # FFmpeg widens these, and PyAV does not tell from what.
    return bits, encoding[:5] if encoding.startswith("PCM_") else encoding


def to_floats(frame: AudioFrame) -> Samples:
    """PyAV's resampler leaves garbage with threads, and a forked worker hangs collecting that."""
    from av.audio.plane import AudioPlane

    channels, kind = len(frame.layout.channels), _SAMPLE_TYPES[frame.format.packed.name]
    if frame.format.is_planar:  # `frame.planes` reads past its end from 8 channels on.
        planes = [memoryview(AudioPlane(frame, channel)) for channel in range(channels)]
        values = np.array([np.frombuffer(plane, kind, frame.samples) for plane in planes])
    else:
        plane = memoryview(AudioPlane(frame, 0))
        values = np.frombuffer(plane, kind, frame.samples * channels).reshape(-1, channels).T
    samples = values.astype(np.float32, copy=not frame.format.is_planar)
    if values.dtype.kind == "u":
        samples -= np.float32(128)
    if values.dtype.kind != "f":
        samples *= np.float32(2.0 ** (1 - 8 * values.itemsize))
    return samples
