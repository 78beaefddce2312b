"""Makes files with the `ffmpeg` program, and holds our samples against its own."""

import functools
import tempfile
from pathlib import Path

import av
import numpy as np

import shardaudio as sa

from .outside import program
from .sounds import encode, signal

FRAMES = 48000
PICTURES = "-f lavfi -i color=size=32x32:duration=1:rate=25"


def convert(data, extension, options="", input_options=""):
    """Through files, since many formats come out differently on a pipe."""
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "source"), Path(folder, f"result.{extension}")
        source.write_bytes(data)
        program("ffmpeg", *input_options.split(), "-i", source, *options.split(), result)
        return result.read_bytes()


@functools.cache
def recording(kind, channels=2, frames=FRAMES):
    """`kind` is an extension, and then options. The sound is `signal`'s, at 48 kHz."""
    extension, _, options = kind.partition(" ")
    return convert(encode(signal(frames, channels), "wav", 48000), extension, options)


def check_like_ffmpeg(data, reference=None, atol=1e-4):
    """`data` has the samples that FFmpeg decodes from it, or from `reference`."""
    audio, rate = sa.load(data)
    meta = sa.info(data)
    decoder = "-c:a libopus -request_sample_fmt flt" if meta.encoding == "OPUS" else ""
    wav = convert(reference or data, "wav", "-c:a pcm_f32le", decoder)
    expected, expected_rate = sa.load(wav)
    # From version 9 on, FFmpeg drops the padding at the end of AAC in MP4. Debian's is older.
    if meta.encoding == "AAC" and av.library_versions["libavcodec"] >= (63,):
        assert 0 <= expected.shape[1] - audio.shape[1] < 1024
        expected = expected[:, : audio.shape[1]]
    assert (rate, audio.shape) == (expected_rate, expected.shape)
    assert (meta.sample_rate, meta.num_channels, meta.num_frames) == (rate, *audio.shape)
    assert expected.any()
    assert np.allclose(audio, expected, rtol=0, atol=atol)
