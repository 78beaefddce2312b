"""Each decoder at its fastest: a path or bytes in, float32 out, [frames] or [frames, channels].

No peer is made to copy its samples into another layout.
"""

import io
from collections.abc import Callable

import av
import miniaudio
import numpy as np
import soundfile
import soxr
from torchcodec.decoders import AudioDecoder

import shardaudio as sa

Source = str | bytes
Decoder = Callable[[Source], np.ndarray]


def _file(source: Source) -> str | io.BytesIO:
    return source if isinstance(source, str) else io.BytesIO(source)


def _frames(interleaved: np.ndarray, channels: int) -> np.ndarray:
    return interleaved if channels == 1 else interleaved.reshape(-1, channels)


def with_shardaudio(source: Source) -> np.ndarray:
    return sa.load(source)[0].numpy().T


def with_soundfile(source: Source) -> np.ndarray:
    return soundfile.read(_file(source), dtype="float32")[0]


def with_miniaudio(source: Source) -> np.ndarray:
    if isinstance(source, str):
        sound = miniaudio.flac_read_file_f32(source)
    elif source.startswith(b"RIFF"):
        sound = miniaudio.wav_read_f32(source)
    else:
        sound = miniaudio.flac_read_f32(source)
    return _frames(np.frombuffer(sound.samples, np.float32), sound.nchannels)


def with_torchcodec(source: Source) -> np.ndarray:
    return AudioDecoder(source).get_all_samples().data.numpy().T


def with_pyav(source: Source) -> np.ndarray:
    """Converting once with NumPy is faster than FFmpeg's conversion of each frame."""
    with av.open(_file(source), format="flac") as container:
        codec = container.streams.audio[0].codec_context
        codec.thread_count = 1
        channels, bits = codec.channels, codec.format.bits
        parts = [
            np.frombuffer(frame.planes[0], f"int{bits}", frame.samples * channels)
            for frame in container.decode(audio=0)
        ]
    samples = np.concatenate(parts, dtype=np.float32)
    samples *= np.float32(2.0 ** (1 - bits))
    return _frames(samples, channels)


def as_mono_at(rate: int) -> Decoder:
    """soundfile, and then soxr. Adding two columns is many times faster than their `mean`."""

    def decode(source: Source) -> np.ndarray:
        samples, own_rate = soundfile.read(_file(source), dtype="float32")
        if samples.ndim == 2:
            samples = samples[:, 0] + samples[:, 1]
            samples *= 0.5
        return samples if own_rate == rate else soxr.resample(samples, own_rate, rate, "HQ")

    return decode


PEERS: dict[str, Decoder] = {
    "soundfile": with_soundfile,
    "miniaudio": with_miniaudio,
    "torchcodec": with_torchcodec,
    "PyAV": with_pyav,
}
