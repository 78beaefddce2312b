"""What the C extension does with Python's objects. These tests also run under the sanitizers."""

import random
import sys
import tarfile
import threading
import time
from array import array
from itertools import accumulate

import numpy as np
import pytest
from support import sounds
from support.mp3_writer import random_frames
from support.sounds import encode, signal

import shardaudio as sa
from shardaudio.audio import _kernel
from shardaudio.audio._flac_format import read_metadata
from shardaudio.audio._resample import _plan
from shardaudio.audio._source import MemorySource

FLAC = encode(signal(50_000, 2))
FLAC_FRAMES = FLAC[read_metadata(MemorySource(FLAC), 0).first_frame_offset :]
MP3_FRAMES = random_frames(random.Random(0), 48000, "ms", 50)
MP3_OFFSETS = array("q", accumulate(map(len, MP3_FRAMES), initial=0))


def decode_flac(out, name="portable"):
    job = FLAC_FRAMES, (16000, 2, 16, 4096), 0, 0, out.shape[-1], out
    _kernel.decode_flac(name, [job], False)


def decode_mp3(out, name="portable"):
    _kernel.decode_mp3(name, b"".join(MP3_FRAMES), MP3_OFFSETS, 2, 0, out)


def resample(out, name="portable", samples=np.ones((2, 9), np.float32)):  # noqa: B008
    _kernel.resample(name, _plan(3, 1).of_kernel, samples, out)


CALLS = [decode_flac, decode_mp3, resample]


def test_the_widest_instruction_set_that_the_processor_has_is_chosen(monkeypatch):
    core = np._core if np.__version__ >= "2" else np.core
    features = core._multiarray_umath.__cpu_features__
    expected = ("avx2", "portable") if features.get("AVX2") else ("portable",)
    monkeypatch.delenv("SHARDAUDIO_BACKEND", raising=False)
    if all(features.get(f"AVX512{name}") for name in ["F", "BW", "CD", "VBMI2", "VNNI"]):
        expected = ("avx512", *expected)
    assert _kernel.instruction_sets() == expected
    assert sa.backend() == expected[0]
    used, original = [], _kernel.decode_flac
    monkeypatch.setattr(_kernel, "decode_flac", lambda *a: used.append(a[0]) or original(*a))
    sounds.decode(encode(signal(100)))
    for name in expected:
        monkeypatch.setenv("SHARDAUDIO_BACKEND", name)
        assert sa.backend() == name
        sounds.decode(encode(signal(100)))
    assert used == [expected[0], *expected]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "out",
    [
        np.zeros((3, 100), np.float32),
        np.zeros((0, 100), np.float32),
        np.zeros((2, 100), np.float64),
        np.zeros((2, 100), np.int16),
        np.zeros((2, 100), ">f4"),
        np.zeros(200, np.float32),
        np.zeros((100, 2), np.float32).T,
        np.zeros((2, 100), np.float32)[::-1],
        np.zeros((2, 200), np.float32)[:, ::2],
        np.zeros(801, np.uint8)[1:].view(np.float32).reshape(2, 100),
        np.broadcast_to(np.zeros(100, np.float32), (2, 100)),
    ],
)
def test_an_unfit_output_is_refused(call, out):
    with pytest.raises(ValueError, match=r"bad|read-only"):
        call(out)


@pytest.mark.parametrize("call", CALLS)
def test_an_unknown_instruction_set_is_refused(call):
    with pytest.raises(ValueError, match="bad instruction set: mmx"):
        call(np.zeros((2, 100), np.float32), "mmx")


def test_flac_needs_an_output_of_the_length_stated():
    data, outs = bytearray(4), (None, np.zeros((2, 99), np.float32))
    jobs = [(data, (16000, 2, 16, 192), 0, 0, 100, out) for out in outs]
    with pytest.raises(ValueError, match="output array"):
        _kernel.decode_flac("portable", jobs, False)
    data.clear()  # which fails if a view of it is still held


@pytest.mark.parametrize("shape", [(1, 3), (1, 5), (2, 2)])
def test_pcm_needs_an_output_that_fits(shape):
    with pytest.raises(ValueError, match="bad output"):
        _kernel.convert_pcm16(bytes(8), np.zeros(shape, np.float32))


@pytest.mark.parametrize("call", CALLS)
def test_other_threads_run_meanwhile(call):
    out = np.zeros((2, 50_000), np.float32)
    call(out)
    may_run, has_run = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: may_run.wait() and has_run.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Only a call that lets go of the GIL then gives it a turn.
    try:
        thread.start()
        may_run.set()
        deadline = time.monotonic() + 60
        while not has_run.is_set() and time.monotonic() < deadline:
            call(out)
        assert has_run.is_set()
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("at", [-1, 1, 512, 1 << 62])
def test_a_tar_header_must_lie_within_the_data(at):
    header = tarfile.TarInfo("a.wav").tobuf()
    assert _kernel.read_tar_header(header, 0, True) == ("a.wav", ord("0"), 0)
    assert _kernel.read_tar_header(header, at, False) is None
