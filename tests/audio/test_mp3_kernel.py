"""The MP3 decoder. These tests also run under the sanitizers, and for Arm."""

import functools
import io
import random
from array import array
from itertools import accumulate

import av
import numpy as np
import pytest
from support.mp3_writer import MODES, RATES, random_frames
from support.outside import program, shared, shared_files
from support.sounds import decode, encode, probe, reference, signal

from shardaudio.audio import _kernel
from shardaudio.audio._mp3 import _parse_header
from shardaudio.errors import AudioError

THREE_BIT_POSITIONS = [258, 259]  # libsndfile takes only 7 for "no position", in any MPEG-2 frame.


def run(name, frames, channels, count, first=0, mixes_down=False):
    """On a copy with nothing after it, so that a sanitizer sees a read past the end."""
    data = np.frombuffer(b"".join(frames), np.uint8).copy()
    offsets = array("q", accumulate(map(len, frames), initial=0))
    out = np.full((1 if mixes_down else channels, count), np.nan, np.float32)
    return _kernel.decode_mp3(name, data, offsets, channels, first, out), out


def whole_frames(data):
    frames = []
    while (header := _parse_header(data[:4], 0)) and header.size <= len(data):
        frames.append(data[: header.size])
        data = data[header.size :]
    return frames


def steps_off(samples, expected):
    return np.abs((samples * 32768).clip(-32768, 32767) - expected).max()


def with_ffmpeg(data):
    with av.open(io.BytesIO(data), format="mp3") as container:
        return np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)


@functools.cache
def from_lame(rate, channels, options):
    """Tones, noise and clicks, which call for all block types."""
    samples = signal(rate // 2, channels)
    samples[:, 1000:3000] += np.random.default_rng(0).uniform(-0.5, 0.5, 2000)
    samples[0, :: rate // 13] = 0.99
    arguments = "--quiet", "--resample", rate / 1000, *options.split(), "-", "-"
    return program("lame", *arguments, data=encode(samples, "wav", rate))


CONFORMANCE = "M2L3_bitrate_16_all M2L3_compl24 l3-he_32khz l3-he_free l3-hecommon l3-si_block"


@pytest.mark.parametrize("name", CONFORMANCE.split())
def test_isos_streams_are_within_a_step_of_their_references(name, instruction_set):
    samples = decode(shared(f"data/mp3/{name}.bit").read_bytes())
    expected = np.fromfile(shared(f"data/mp3/{name}.pcm"), "<i2").reshape(-1, len(samples)).T
    assert 0 <= samples.shape[1] - expected.shape[1] <= 1152
    assert steps_off(samples[:, : expected.shape[1]], expected) < 0.6


@pytest.mark.parametrize("name", ["l3-compl", "l3-he_mode"])
def test_so_are_the_frames_of_those_that_are_cut_or_change_their_channels(name, instruction_set):
    frames = whole_frames(shared(f"data/mp3/{name}.bit").read_bytes())
    expected = np.fromfile(shared(f"data/mp3/{name}.pcm"), "<i2")
    (status, _), samples = run(instruction_set, frames, 2, 1152 * len(frames))
    parts = np.split(samples, len(frames), axis=1)
    interleaved = np.concatenate(
        [
            part[0] if frame[3] >> 6 == 3 else part.T.ravel()
            for frame, part in zip(frames, parts, strict=True)
        ]
    )
    assert status == 0
    assert 0 <= len(interleaved) - len(expected) <= 2 * 1152
    assert steps_off(interleaved[: len(expected)], expected) < 0.6


@pytest.mark.parametrize("path", shared_files("data/other-audio/*.mp3"))
def test_real_files_have_libsndfiles_samples(path, instruction_set):
    data = path.read_bytes()
    np.testing.assert_allclose(decode(data), reference(data), rtol=0, atol=1e-5)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize(
    ("channels", "options"), [(1, "-b 32"), (1, "-b 320 -p"), (2, "-b 64 -m j"), (2, "-b 160 -m s")]
)
def test_lames_files_have_libsndfiles_samples(rate, channels, options, instruction_set):
    data = from_lame(rate, channels, options)
    expected = reference(data)  # Its length is an estimate.
    assert expected.shape[1] > rate // 2
    np.testing.assert_allclose(decode(data)[:, : expected.shape[1]], expected, rtol=0, atol=1e-5)


def test_lames_smallest_frames_have_ffmpegs_samples(instruction_set):
    """Each holds three bytes of audio, and libsndfile decodes some of them wrongly."""
    data = from_lame(24000, 2, "-b 8")
    np.testing.assert_allclose(decode(data), with_ffmpeg(data), rtol=0, atol=1e-5)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("mode", MODES)
def test_any_stream_has_other_decoders_samples(rate, mode, instruction_set):
    """Each of the two departs from the standard somewhere in intensity stereo."""
    is_mpeg2_intensity = rate < 32000 and mode in ("intensity", "both")
    positions = THREE_BIT_POSITIONS if is_mpeg2_intensity else None
    for is_mixed in (False,) if is_mpeg2_intensity else (False, True):
        data = b"".join(random_frames(random.Random(1), rate, mode, 40, is_mixed, positions))
        expected = reference(data) if is_mpeg2_intensity else with_ffmpeg(data)
        error = decode(data)[:, : expected.shape[1]] - expected
        assert np.abs(error).max() < 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("rate", [44100, 24000, 8000])
@pytest.mark.parametrize("mode", ["mono", "ms", "both"])
def test_a_crop_equals_the_slice_bit_for_bit(rate, mode, instruction_set):
    rng = random.Random(2)
    for data in (b"".join(random_frames(rng, rate, mode, 50, True)), from_lame(rate, 2, "-V 9")):
        whole = decode(data)
        for start in [0, 1, 575, 576, 1152, 1153, *rng.sample(range(whole.shape[1]), 12)]:
            count = rng.randint(0, whole.shape[1] - start)
            assert decode(data, start, count).tobytes() == whole[:, start:][:, :count].tobytes()


@pytest.mark.parametrize("rate", [44100, 24000])
@pytest.mark.parametrize("mode", ["lame", "stereo", "ms", "both"])
def test_one_channel_of_output_gets_the_average(rate, mode, instruction_set):
    if mode == "lame":  # It changes between the two kinds of stereo.
        data = from_lame(rate, 2, "-b 64 -m j")
    else:
        data = b"".join(random_frames(random.Random(4), rate, mode, 30))
    mixed, both = np.empty((1, 9000), np.float32), decode(data, 700, 9000)
    probe(data).read_into(700, mixed)
    np.testing.assert_allclose(mixed[0], both.mean(axis=0), rtol=0, atol=1e-6 * both.max())


def test_a_crop_reads_only_the_frames_near_it(instruction_set):
    frames = random_frames(random.Random(3), 48000, "mono", 40)
    _, whole = run(instruction_set, frames, 1, 40 * 1152)
    frames[1:15] = frames[25:39] = [b"junk"] * 14
    (status, _), crop = run(instruction_set, frames, 1, 2000, 20 * 1152)
    assert status == 0
    assert np.array_equal(crop, whole[:, 20 * 1152 :][:, :2000])


def test_frames_whose_reservoir_was_cut_away_are_silent_as_in_libsndfile(instruction_set):
    frames = whole_frames(from_lame(24000, 1, "-b 32"))
    first = next(number for number in range(2, 20) if frames[number][4] > 10)
    data = b"".join(frames[first:])
    samples = decode(data)
    assert not samples[:, :576].any()
    np.testing.assert_allclose(samples, reference(data), rtol=0, atol=1e-5)


def test_a_splice_spoils_only_the_frames_at_it(instruction_set):
    frames = whole_frames(from_lame(48000, 1, "-b 32"))
    whole, spliced = decode(b"".join(frames)), decode(b"".join(frames[:12] + frames[3:]))
    assert np.array_equal(spliced[:, : 12 * 1152], whole[:, : 12 * 1152])
    assert np.array_equal(spliced[:, -1152:], whole[:, -1152:])


@pytest.mark.parametrize(
    ("bit", "bits"),
    [(18 + 12, "1" * 9), (18 + 33, "100"), (0, "0" * 18 + "1" * 12)],
    ids=["too many values", "reserved block type", "more bits than it has"],
)
def test_impossible_side_information_is_an_error(bit, bits, instruction_set):
    frames = whole_frames(from_lame(48000, 1, "-b 32"))
    side_info = f"{int.from_bytes(frames[7][4:21], 'big'):0136b}"
    side_info = side_info[:bit] + bits + side_info[bit + len(bits) :]
    frames[7] = frames[7][:4] + int(side_info, 2).to_bytes(17, "big") + frames[7][21:]
    with pytest.raises(AudioError, match="damaged: its frame 7 has impossible side information"):
        decode(b"".join(frames))


@pytest.mark.parametrize("seed", range(6))
def test_wrong_bits_give_an_error_or_finite_samples_within_the_output(seed, instruction_set):
    rng = random.Random(seed)
    sound = random_frames(rng, RATES[seed], rng.choice(list(MODES)), 6, seed % 2)
    statuses = set()
    for _ in range(40):
        frames = [bytearray(frame) for frame in sound]
        for _ in range(3):
            rng.choice(frames)[rng.randrange(40)] ^= 1 << rng.randrange(8)
        (status, _), samples = run(instruction_set, frames, 2, 6 * 576 - 9, 9)
        statuses.add(status)
        assert status or np.isfinite(samples).all()
    assert len(statuses) > 1


@pytest.mark.parametrize("offsets", [[0], [0, 3], [0, 10**6], [-1, 700], [700, 0]])
def test_offsets_that_are_not_frames_are_refused(offsets, instruction_set):
    data = b"".join(random_frames(random.Random(0), 48000, "mono", 2))
    out = np.empty((1, 10), np.float32)
    assert _kernel.decode_mp3(instruction_set, data, array("q", offsets), 1, 0, out)[0] != 0


@pytest.mark.parametrize("flags", [1, 3, 5, 9, 15])
@pytest.mark.parametrize("name", [b"LAME", b"GOGO", bytes(4)])
def test_any_xing_frame_trims_what_libsndfile_trims(flags, name):
    data = encode(signal(9000), "mp3", 44100)
    size, at = _parse_header(data[:4], 0).size, data.index(b"Xing") + 8
    fields = data[at : at + 4], data[at + 4 : at + 8], data[at + 8 : at + 108], bytes(4)
    kept = b"".join(field for bit, field in enumerate(fields) if flags >> bit & 1)
    tag = data[: at - 1] + bytes([flags]) + kept + name + data[at + 116 : at + 148]
    data = tag.ljust(size, b"\0") + data[size:]
    np.testing.assert_allclose(decode(data), reference(data), rtol=0, atol=1e-5)


def test_frames_are_found_beyond_one_walk_and_between_tags(backend):
    frames = whole_frames(from_lame(8000, 1, "-b 32"))
    part = b"".join(frames) * 250
    samples = decode(part + b"TAG" + bytes(125) + part)
    assert samples.shape[1] == 500 * len(frames) * 576 > 2 * 2048 * 576
    np.testing.assert_allclose(samples[:, -3000:], decode(b"".join(frames))[:, -3000:], atol=1e-5)
