"""`load` and `info` on every kind of source, and their options."""

import contextlib
import gc
import gzip
import io
import math
import os
import tarfile
import threading
import zipfile

import fsspec
import numpy as np
import pytest
import soxr
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support.server import serve
from support.shards import tar_bytes, write, zip_bytes
from support.sounds import encode, signal

import shardaudio as sa
from shardaudio import _sources

SAMPLES = signal(20000, 2)
FILES = {name: encode(SAMPLES, name) for name in ("wav", "flac", "mp3", "ogg", "opus", "sph")}


class OnlyRead:
    def __init__(self, data):
        self._stream = io.BytesIO(data)

    def read(self, count):
        return self._stream.read(min(count, 777))


class Slotted:
    __slots__ = ("read",)

    def __init__(self, data):
        self.read = io.BytesIO(data).read


class ShortReads(io.BytesIO):
    def read(self, count=-1):
        return super().read(min(count, 333))


class ClaimsToSeek(io.BytesIO):
    def seek(self, *args):
        raise OSError("cannot seek after all")


class OnlySeeksInPlace(io.BytesIO):
    """As HTTP responses that fsspec streams do."""

    def seek(self, offset, whence=0):
        if (offset, whence) != (self.tell(), 0):
            raise ValueError("cannot seek a stream")


def os_pipe(data):
    read_end, write_end = os.pipe()

    def feed():
        with open(write_end, "wb") as file:
            file.write(data)

    threading.Thread(target=feed).start()
    return open(read_end, "rb")


def tar_member(data, mode):
    packed = tar_bytes([("a.bin", data)])
    stream = io.BytesIO(gzip.compress(packed) if mode.endswith("gz") else packed)
    archive = tarfile.open(fileobj=stream, mode=mode)  # noqa: SIM115
    return archive.extractfile(archive.next())


STREAMS = {
    "BytesIO": io.BytesIO,
    "short reads": ShortReads,
    "only read": OnlyRead,
    "slots": Slotted,
    "claims to seek": ClaimsToSeek,
    "seeks in place": OnlySeeksInPlace,
    "pipe": os_pipe,
    "tar": lambda data: tar_member(data, "r"),
    "tar.gz": lambda data: tar_member(data, "r:gz"),
    "streamed tar": lambda data: tar_member(data, "r|"),
    "zip": lambda data: zipfile.ZipFile(io.BytesIO(zip_bytes([("a", data)]))).open("a"),  # noqa: SIM115
    "gzip": lambda data: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data))),
    "one-way gzip": lambda data: gzip.GzipFile(fileobj=OnlyRead(gzip.compress(data))),
    "bytearray": bytearray,
    "memoryview": memoryview,
    "array": lambda data: np.frombuffer(data, np.uint8),
}


@pytest.mark.parametrize("extension", FILES)
@pytest.mark.parametrize("kind", STREAMS)
def test_info_and_load_work_in_any_order_on_one_source(kind, extension):
    data = FILES[extension]
    expected, meta, source = sa.load(data)[0], sa.info(data), STREAMS[kind](data)
    for _ in range(2):
        assert sa.info(source) == meta
        assert torch.equal(sa.load(source, 9000, 100)[0], expected[:, 9000:9100])
        assert torch.equal(sa.load(source)[0], expected)
    getattr(source, "close", int)()


@pytest.mark.parametrize("data", [FILES["flac"], FILES["flac"][:3000]], ids=["whole", "cut"])
def test_a_seekable_stream_is_read_from_zero_and_left_where_it_was(data):
    stream = io.BytesIO(data)
    stream.seek(123)
    for function in (sa.info, sa.load):
        with contextlib.suppress(sa.AudioError):
            function(stream)
        gc.collect()
        assert stream.tell() == 123


@pytest.mark.parametrize("kind", [OnlyRead, Slotted])
def test_a_one_way_streams_bytes_go_when_it_does(kind):
    gc.collect()
    before = len(_sources._kept)
    for frames in range(1, 30):
        assert sa.info(kind(encode(signal(frames)))).num_frames == frames
    assert len(_sources._kept) <= before + 1


def test_a_one_way_stream_that_failed_keeps_failing():
    class Flaky(OnlyRead):
        calls = 0

        def read(self, count):
            self.calls += 1
            if self.calls == 2:
                raise ConnectionResetError("reset")
            return super().read(count)

    stream = Flaky(FILES["mp3"])
    for _ in range(2):
        with pytest.raises(sa.StorageError, match="reset"):
            sa.load(stream)


def test_paths_and_urls_load(tmp_path):
    path = write(tmp_path / "take [1] 100%.mp3", FILES["flac"])  # The content decides.
    fsspec.filesystem("memory").pipe("/load/a.flac", FILES["flac"])
    archive = write(tmp_path / "a.zip", zip_bytes([("d/a.flac", FILES["flac"])]))
    with serve({"/a.flac": FILES["flac"]}) as base:
        for source in [
            path,
            tmp_path / "take [1] 100%.mp3",
            (tmp_path / "take [1] 100%.mp3").as_uri(),
            "memory://load/a.flac",
            f"zip://d/a.flac::{archive}",
            f"{base}/a.flac",
        ]:
            assert sa.info(source).num_frames == 20000
            assert np.array_equal(sa.load(source, 5, 7000)[0], SAMPLES[:, 5:7005])


@pytest.mark.parametrize("function", [sa.load, sa.info, lambda source: sa.load(source, 5, 9)])
def test_a_command_is_refused_and_a_file_named_like_one_is_read(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "pipe:touch ran hunter2"
    with pytest.raises(sa.StorageError, match="it is a command") as caught:
        function(name)
    assert "hunter2" not in str(caught.value)
    write(tmp_path / name, FILES["flac"])
    function(name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_errors_name_the_file(tmp_path):
    path = write(tmp_path / "cut.wav", FILES["wav"][:5000])
    with open(path, "rb") as stream:
        for source in (path, stream):
            with pytest.raises(sa.AudioError, match=r"cut\.wav.*truncated") as caught:
                sa.load(source)
            assert caught.value.url == path
    with pytest.raises(FileNotFoundError, match=r"none\.wav"):
        sa.info(tmp_path / "none.wav")
    with open(path) as text, pytest.raises(TypeError, match="'rb'"):
        sa.load(text)
    with pytest.raises(TypeError, match="not int"):
        sa.load(7)


def test_a_wav_crop_reads_little():
    class Counting(io.BytesIO):
        total = 0

        def read(self, count):
            self.total += count
            return super().read(count)

    stream = Counting(encode(signal(2_000_000), "wav"))
    sa.load(stream, 1_500_000, 16000)
    assert 32000 <= stream.total < 40000


def test_metadata_prints_as_torchaudios_did():
    assert str(sa.info(FILES["wav"])) == (
        "AudioMetaData(sample_rate=16000, num_frames=20000, num_channels=2, bits_per_sample=16, "
        "encoding=PCM_S)"
    )


def test_channels_last_and_mono():
    audio = sa.load(FILES["flac"], channels_first=False)[0]
    assert audio.is_contiguous()
    assert np.array_equal(audio, SAMPLES.T)
    assert np.array_equal(sa.load(FILES["flac"], mono=True)[0], (SAMPLES[:1] + SAMPLES[1:]) / 2)
    assert sa.load(FILES["flac"], normalize=False)[0].dtype == torch.float32


@given(
    frames=st.integers(0, 3000),
    rates=st.permutations([8000, 11025, 16000, 22050, 44100, 48000]),
    mono=st.booleans(),
)
@example(frames=0, rates=[8000, 11025], mono=False)
def test_resampling_is_soxrs_and_its_length_rounds_up(frames, rates, mono):
    samples = signal(frames + 10, 2)
    audio, rate = sa.load(encode(samples, "wav", rates[0]), 10, sample_rate=rates[1], mono=mono)
    assert (rate, audio.shape) == (rates[1], (2 - mono, math.ceil(frames * rates[1] / rates[0])))
    source = samples.mean(0, keepdims=True) if mono else samples
    expected = soxr.resample(source[:, 10:].T, rates[0], rates[1], "HQ").T
    assert np.allclose(audio[:, : expected.shape[1]], expected, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"frame_offset": -1},
        {"num_frames": -2},
        {"sample_rate": 0},
        {"sample_rate": 8000, "normalize": False},
    ],
)
def test_impossible_options_are_refused(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        sa.load(FILES["wav"], **options)


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDAUDIO_BACKEND", "neon")
    with pytest.raises(ValueError, match="portable, soundfile"):
        sa.load(FILES["flac"])


@pytest.mark.parametrize("as_source", [bytes, io.BytesIO])
def test_damage_before_a_crop_of_flac_does_not_touch_it(as_source, backend):
    samples = signal(160_000)
    data = encode(samples)
    for at in range(2000, len(data) // 2, 9000):
        damaged = as_source(data[:at] + bytes(9000) + data[at + 9000 :])
        assert np.array_equal(sa.load(damaged, 140_000, 16_000)[0], samples[:, 140_000:156_000])
