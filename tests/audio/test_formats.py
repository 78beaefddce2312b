"""What holds for every format, and the framing checks of those that libraries decode."""

import contextlib
import gc
import io
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from support.outside import program, shared_files
from support.sounds import FORMATS, ID3V1, decode, encode, id3v2, reference, signal

import shardaudio as sa

SAMPLES = signal(24000, 2)
FILES = {extension: encode(SAMPLES, extension) for extension in FORMATS}
LOSSY = {"mp3": "MP3", "ogg": "VORBIS", "opus": "OPUS"}


def ffmpeg(*options, data=FILES["wav"]):
    return program("ffmpeg", "-i", "-", *options, "-", data=data)


def ffmpeg_decode(data):
    return np.frombuffer(ffmpeg("-f", "f32le", data=data), np.float32).reshape(-1, 2).T


@pytest.mark.parametrize("extension", FILES)
def test_each_format_loads_and_is_described(extension):
    data = FILES[extension]
    audio, rate = sa.load(data)
    encoding = LOSSY.get(extension, "FLAC" if extension == "flac" else "PCM_S")
    assert sa.info(data) == sa.AudioMetaData(
        rate, 24000, 2, 16 * (extension not in LOSSY), encoding
    )
    assert rate == 16000
    if extension in LOSSY:
        assert np.allclose(audio, reference(data), atol=1e-6)
    else:
        assert np.array_equal(audio, SAMPLES)


@pytest.mark.parametrize("extension", FILES)
@given(start=st.integers(0, 25000), count=st.integers(0, 25000))
def test_a_crop_equals_a_slice(extension, start, count):
    whole = sa.load(FILES[extension])[0]
    assert np.array_equal(sa.load(FILES[extension], start, count)[0], whole[:, start:][:, :count])


@pytest.mark.parametrize("extension", FILES)
def test_a_cut_is_noticed(extension):
    data = FILES[extension]
    sizes = [*range(1, 200), *range(200, len(data), 37), len(data) - 1]
    for size in sizes:
        with pytest.raises(sa.AudioError, match="truncated"):
            sa.load(data[:size])
    with pytest.raises(sa.AudioError, match="truncated"):
        sa.info(data[: len(data) // 2])


@pytest.mark.parametrize("extension", FILES)
def test_damage_raises_our_error_or_none(extension):
    rng = random.Random(0)
    for _ in range(150):
        data = bytearray(FILES[extension])
        data[rng.randrange(rng.choice([64, 1100]))] = rng.choice([0, 255, rng.randrange(256)])
        with contextlib.suppress(sa.AudioError):
            assert sa.load(data)[0].shape[1] == sa.info(data).num_frames


@pytest.mark.parametrize("path", shared_files("data/other-audio/*"))
def test_real_recordings_match_libsndfile(path):
    expected, rate = soundfile.read(path, dtype="float32", always_2d=True)
    audio, our_rate = sa.load(path)
    assert (our_rate, audio.shape[1]) == (rate, sa.info(path).num_frames)
    common = min(len(expected), audio.shape[1])  # libsndfile only estimates some MP3 lengths.
    assert len(expected) - common < 1152
    assert np.allclose(audio[:, :common], expected.T[:, :common], atol=1e-6)


@pytest.mark.parametrize("quality", [["-q:a", "4"], ["-b:a", "32k"]])
@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_mp3_without_a_xing_header_is_whole(quality, rate):
    fading = SAMPLES * (np.arange(24000) < 6000)  # The first frames are the largest.
    options = *quality, "-ar", rate, "-write_xing", "0", "-f", "mp3"
    data = ffmpeg(*options, data=encode(fading, "wav"))
    expected = ffmpeg_decode(data)
    assert sa.info(data).num_frames == expected.shape[1]
    assert np.allclose(sa.load(data)[0], expected, atol=1e-4)
    with pytest.raises(sa.AudioError, match="truncated"):
        sa.load(data[:-5])


@pytest.mark.parametrize(
    ("before", "after"), [(id3v2() + bytes(900), b""), (bytes(50), ID3V1), (id3v2(), b"\1junk" * 9)]
)
def test_mp3_tags_and_padding_are_passed_over(before, after):
    assert np.array_equal(sa.load(before + FILES["mp3"] + after)[0], sa.load(FILES["mp3"])[0])


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_an_mp3s_length_is_libsndfiles_whatever_its_tag_trims(rate, channels):
    data = encode(SAMPLES[:channels, :4000], "mp3", rate)
    at = data.index(b"LAME") + 21

    def trimmed(delay, padding):
        return data[:at] + (delay << 12 | padding).to_bytes(3, "big") + data[at + 3 :]

    whole = reference(trimmed(0, 0))  # After a long delay, libsndfile's first samples are wrong.
    paddings = [0, 1, 528, 529, 530, 1151, 1800, 4095]
    for delay, padding in itertools.product([0, 576, 1105, 4095], paddings):
        file = trimmed(delay, padding)
        frames = soundfile.info(io.BytesIO(file)).frames
        if 0 < frames < 1 << 32:
            assert sa.info(file).num_frames == frames
            assert np.allclose(sa.load(file)[0], whole[:, delay:][:, :frames], rtol=0, atol=1e-6)


def test_mp3_behind_junk_needs_the_format_hint():
    data = b"not audio at all" * 9 + FILES["mp3"]
    with pytest.raises(sa.AudioError, match="known audio format"):
        sa.load(data)
    assert sa.load(data, format="mp3")[0].shape == (2, 24000)


def test_joined_mp3_files_are_read_to_the_end():
    assert sa.load(FILES["mp3"] + ID3V1 + id3v2() + FILES["mp3"])[0].shape[1] >= 48000


def test_a_hole_in_mp3_is_an_error():
    data = FILES["mp3"]
    with pytest.raises(sa.AudioError, match="break off"):
        sa.load(data[:2000] + bytes(900) + data[2900:])


@pytest.mark.parametrize("extension", ["ogg", "opus"])
def test_damage_to_ogg_pages_is_an_error(extension):
    data = encode(signal(90000), extension)
    pages = [b"OggS" + page for page in data.split(b"OggS")[1:]]
    at = len(data) // 2
    for damaged, cause in [
        (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "CRC"),
        (b"".join(pages[:3] + pages[4:]), "missing"),
        (b"".join(pages[:-1]), "truncated"),
        (data + encode(signal(900, 2), extension), "chain"),
    ]:
        with pytest.raises(sa.AudioError, match=cause):
            sa.load(damaged)


def test_sphere_that_only_claims_shorten_is_an_error():
    data = FILES["sph"].replace(b"-s3 pcm", b"-s26 pcm,embedded-shorten-v2.00")
    with pytest.raises(sa.AudioError, match="shorten"):
        sa.load(data)


def test_ogg_flac_is_exact():
    data = ffmpeg("-c:a", "flac", "-f", "ogg")
    assert sa.info(data) == sa.AudioMetaData(16000, 24000, 2, 16, "FLAC")
    assert np.array_equal(sa.load(data)[0], SAMPLES)


def test_a_tag_that_is_not_utf_8_is_no_damage(tmp_path):
    program("ffmpeg", "-i", "-", "-metadata", "title=cafe", tmp_path / "a.m4a", data=FILES["wav"])
    data = (tmp_path / "a.m4a").read_bytes()
    assert b"cafe" in data
    assert np.array_equal(sa.load(data.replace(b"cafe", b"caf\xe9"))[0], sa.load(data)[0])


@pytest.mark.parametrize("layout", ["+faststart", "0"])
def test_m4a_goes_through_pyav(layout, tmp_path):
    program("ffmpeg", "-i", "-", "-movflags", layout, tmp_path / "a.m4a", data=FILES["wav"])
    data = (tmp_path / "a.m4a").read_bytes()
    audio = sa.load(data)[0]
    assert sa.info(data) == sa.AudioMetaData(16000, audio.shape[1], 2, 0, "AAC")
    assert np.abs(audio[:, :24000].numpy() - SAMPLES).mean() < 0.01
    for size in range(50, len(data), 499):
        with pytest.raises(sa.AudioError, match="truncated"):
            sa.load(data[:size])


def test_flac_frames_without_a_header_are_not_taken_for_aac():
    data = encode(signal(9000), "flac")
    with pytest.raises(sa.AudioError, match="FLAC data has no header"):
        sa.load(data[data.index(b"\xff\xf8", 42) :])


@pytest.mark.parametrize(
    ("codec", "channels"),
    [("alac", 1), ("alac -sample_fmt s32p", 2), ("aac", 1), ("aac", 8), ("flac -f ogg", 8)],
)
def test_pyav_gives_ffmpegs_samples_and_leaves_no_thread_to_hang_a_fork(codec, channels, tmp_path):
    threads = Path("/proc/self/task")
    if not threads.exists():
        pytest.skip("needs Linux's list of threads")
    path, source = tmp_path / "a.m4a", encode(signal(4096, channels), "wav")
    program("ffmpeg", "-i", "-", "-c:a", *codec.split(), path, data=source)
    expected = np.frombuffer(program("ffmpeg", "-i", path, "-f", "f32le", "-"), np.float32)
    gc.disable()
    try:
        before = set(threads.iterdir())
        audio = decode(path.read_bytes())
        assert set(threads.iterdir()) <= before
    finally:
        gc.enable()
    assert np.allclose(audio, expected.reshape(-1, channels).T, rtol=0, atol=1e-5)
