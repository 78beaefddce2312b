"""The corpora, all made from one folder of 16 kHz mono speech, and each only when first used."""

import functools
import io
import json
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soundfile
import soxr

RATE, HIGH_RATE = 16000, 48000
SHARDS = 8
HIGH_RATE_CLIPS = 32
SECONDS_OF_WAV = 4096
SHUFFLE_BUFFER = 1000


def encode(samples: np.ndarray, rate: int, format: str, subtype: str | None = None) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


class Form(NamedTuple):
    """How a corpus is stored."""

    extension: str
    rate: int
    kilobits: int = 0
    """For MP3 and Opus, which FFmpeg encodes. libsndfile writes the rest, with its defaults."""
    channels: int = 1

    def encode(self, samples: np.ndarray) -> bytes:
        if not self.kilobits:
            return encode(samples, self.rate, self.extension.upper())
        file, layout = io.BytesIO(), "mono" if self.channels == 1 else "stereo"
        codec = {"mp3": "libmp3lame", "opus": "libopus"}[self.extension]
        with av.open(file, "w", format=self.extension) as container:
            stream = container.add_stream(codec, self.rate, layout=layout)
            stream.bit_rate = 1000 * self.kilobits
            interleaved = samples.astype(np.float32).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout)
            frame.rate, frame.pts = self.rate, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
        return file.getvalue()


def _widen(clip: np.ndarray, rate: int) -> np.ndarray:
    """Speech at a higher rate. An empty top band would flatter the decoders, so it gets the
    overtones of the rectified speech."""
    if rate == RATE:
        return clip
    speech = soxr.resample(clip, RATE, rate)
    rectified = np.abs(speech)
    below = soxr.resample(soxr.resample(np.pad(rectified, (0, 9)), rate, RATE), RATE, rate)
    return 0.8 * (speech + rectified - below[: len(speech)])


def _two_talkers(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Each is nearer one of two microphones."""
    return np.stack([near, np.resize(far, len(near))], axis=1) @ [[0.6, 0.4], [0.1, 0.3]]


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> str:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return str(path)


class Corpus:
    """Encoded clips. A clip's key is its number."""

    def __init__(self, folder: Path, extension: str, files: list[bytes]) -> None:
        folder.mkdir()
        self.folder, self.extension, self.files = folder, extension, files
        self.headers = [soundfile.info(io.BytesIO(data)) for data in files]
        self.seconds = [header.duration for header in self.headers]

    def label(self, key: int) -> dict[str, object]:
        return {"id": key, "text": "a line about as long as a short transcript", "language": "en"}

    def keys_of(self, shard: int) -> range:
        return range(shard, len(self.files), SHARDS)

    @functools.cached_property
    def paths(self) -> list[str]:
        paths = [self.folder / f"{key}.{self.extension}" for key in range(len(self.files))]
        for path, data in zip(paths, self.files, strict=True):
            path.write_bytes(data)
        return [str(path) for path in paths]

    @functools.cached_property
    def shards(self) -> list[str]:
        def members(shard: int) -> Iterable[tuple[str, bytes]]:
            for key in self.keys_of(shard):
                yield f"{key:06}.{self.extension}", self.files[key]
                yield f"{key:06}.json", json.dumps(self.label(key)).encode()

        return [write_tar(self.folder / f"train-{n:03}.tar", members(n)) for n in range(SHARDS)]


class Corpora:
    def __init__(self, speech: list[Path], folder: Path) -> None:
        self._speech, self._folder = speech, folder
        self._wideband: dict[Form, Corpus] = {}

    def _clips(self, count: int | None = None) -> Iterable[np.ndarray]:
        """All of the speech, or `count` clips from all over it."""
        step = max(len(self._speech) // count, 1) if count else 1
        return (soundfile.read(path)[0] for path in self._speech[::step][:count])

    @functools.cached_property
    def flac(self) -> Corpus:
        return Corpus(self._folder / "flac", "flac", [path.read_bytes() for path in self._speech])

    def stereo(self, depth: int) -> Corpus:
        """Two talkers over a noise floor of -80 dB."""
        rng, files = np.random.default_rng(0), []
        clips = [soxr.resample(clip, RATE, HIGH_RATE) for clip in self._clips(HIGH_RATE_CLIPS)]
        for near, far in zip(clips, clips[1:] + clips[:1], strict=True):
            samples = _two_talkers(near, far) + rng.normal(0, 1e-4, (len(near), 2))
            files.append(encode(samples, HIGH_RATE, "FLAC", f"PCM_{depth}"))
        return Corpus(self._folder / f"stereo-{depth}", "flac", files)

    @functools.cached_property
    def wav(self) -> Corpus:
        speech = np.resize(np.concatenate(list(self._clips())), (SECONDS_OF_WAV, RATE))
        return Corpus(self._folder / "wav", "wav", [encode(s, RATE, "WAV") for s in speech])

    def wideband(self, form: Form) -> Corpus:
        if form not in self._wideband:
            clips = [_widen(clip, form.rate) for clip in self._clips(2 * HIGH_RATE_CLIPS)]
            if form.channels == 2:
                clips = list(map(_two_talkers, clips, clips[1:] + clips[:1]))
            folder = self._folder / "-".join(map(str, form))
            self._wideband[form] = Corpus(folder, form.extension, list(map(form.encode, clips)))
        return self._wideband[form]

    @functools.cached_property
    def one_buffer(self) -> Corpus:
        """Exactly one shuffle buffer of clips, so that every contender holds the same ones."""
        files = self.flac.files
        files = [files[key % len(files)] for key in range(SHUFFLE_BUFFER)]
        return Corpus(self._folder / "buffer", "flac", files)
