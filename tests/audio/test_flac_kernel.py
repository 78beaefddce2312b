"""The FLAC and PCM kernels. These tests also run under the sanitizers, and for Arm."""

import random

import numpy as np
import pytest
from support import flac_writer

from shardaudio.audio import _kernel


def decode(name, *job, may_skip=False):
    return _kernel.decode_flac(name, [job], may_skip)[0]


def exact(data):
    """A copy with nothing after it, so that a sanitizer sees a read past the end."""
    return np.frombuffer(data, np.uint8).copy()


def run(name, frames, format, count):
    out = np.zeros((format[1], count), np.int32)
    status, consumed, sample = decode(name, exact(frames), format, 0, 0, count, out)
    return status == 0, consumed, sample, out[:, :sample].tobytes()


def assert_lanes_are_exact(name, rng, blocks, depth, settings):
    """Each block is a frame, with the coefficients, shift and parameter that `settings` gives."""
    frames = b""
    for number, block in enumerate(blocks):
        body = flac_writer.lpc_subframe(block, depth, *settings())
        frames += flac_writer.frame(rng, np.array([block]), depth, number, body=body)
    samples = np.array(blocks, np.int32)
    result = run(name, frames, (16000, 1, depth, samples.shape[1]), samples.size)
    assert result == (True, len(frames), samples.size, samples.tobytes())


@pytest.mark.parametrize("k", range(31))
def test_rice_codes_of_every_length_are_exact_in_all_lanes(k, instruction_set):
    rng = random.Random(k)

    def value(longest):
        quotient = rng.choice([0, 1, rng.randint(0, longest), longest])
        folded = min(quotient << k | rng.getrandbits(k), (1 << 32) - 2)
        return folded >> 1 ^ -(folded & 1)

    longest = [2, 5, 9, 15 - k // 2, 30 - k, 31 - k, 32 - k, 70] * 3
    blocks = [[value(most) for _ in range(271)] for most in longest]
    assert_lanes_are_exact(instruction_set, rng, blocks, 32, lambda: ([0], 0, k))


@pytest.mark.parametrize("order", [1, 3, 4, 5, 8, 11, 12, 15, 16, 17, 32])
def test_16_bit_prediction_is_exact_up_to_the_greatest_sums(order, instruction_set):
    rng, top = random.Random(order), min(65535 // order, 16383)

    def settings():
        coefficients = [rng.choice([-top, top, rng.randint(-top, top)]) for _ in range(order)]
        return coefficients, (shift := rng.randint(1, 15)), 30 - shift

    choices = [-32768, 32767] * 8 + [rng.randint(-32768, 32767) for _ in range(8)]
    blocks = [rng.choices(choices, k=300) for _ in range(24)]
    assert_lanes_are_exact(instruction_set, rng, blocks, 16, settings)


@pytest.mark.parametrize("excess", [1 << 16, 1 << 17, 1 << 29])
def test_a_sample_that_is_in_range_only_in_its_low_bits_is_noticed(excess, instruction_set):
    block = [5] * 40 + [5 + excess]
    body = flac_writer.lpc_subframe(block, 16, [1000, -900], 15, 24)
    frame = flac_writer.frame(random.Random(0), np.array([block]), 16, 0, body=body)
    assert not run(instruction_set, frame, (16000, 1, 16, 41), 41)[0]


@pytest.mark.parametrize(("channels", "depth"), [(1, 16), (2, 16), (2, 24), (2, 32), (3, 7)])
def test_all_paths_agree_on_nonsense_under_a_valid_crc(channels, depth):
    rng = random.Random(depth)
    _, frames, samples = flac_writer.random_stream(rng, channels, depth, 18, 64)
    format, outcomes = (16000, channels, depth, 64), set()
    for _ in range(400):
        index = rng.randrange(len(frames))
        body = bytearray(frames[index][:-2])
        at = rng.randrange(len(body))
        body[at] = rng.choice([0, 255, body[at] ^ 1 << rng.randrange(8)])
        body += flac_writer.crc(body, 0x8005, 16).to_bytes(2, "big")
        data = b"".join([*frames[:index], body, *frames[index + 1 :]])
        results = {run(n, data, format, samples.shape[1]) for n in _kernel.instruction_sets()}
        assert len(results) == 1
        outcomes.add(results.pop()[0])
    assert outcomes == {True, False}


@pytest.mark.parametrize("size", [1, 2, *range(210, 250), 469, 470, 471, 2048, 2049, 9001])
def test_the_crc_is_right_for_frames_of_any_length(size, instruction_set):
    block = np.random.default_rng(size).integers(-128, 128, (1, size))
    frame = flac_writer.frame(random.Random(0), block, 8, 0, kinds=["verbatim"])
    assert run(instruction_set, frame, (16000, 1, 8, size), size)[0]
    damaged = frame[:-3] + bytes([frame[-3] ^ 4]) + frame[-2:]
    assert not run(instruction_set, damaged, (16000, 1, 8, size), size)[0]


@pytest.mark.parametrize("factor", [0x3, 0x8003], ids=["x + 1", "x^15 + x + 1"])
def test_damage_that_only_one_factor_of_the_crc_shows_is_noticed(factor, instruction_set):
    block = np.random.default_rng(0).integers(-128, 128, (1, 1000))
    frame = flac_writer.frame(random.Random(0), block, 8, 0, kinds=["verbatim"])
    for shift in range(0, 7900, 13):
        damaged = (int.from_bytes(frame, "big") ^ factor << shift).to_bytes(len(frame), "big")
        assert not run(instruction_set, damaged, (16000, 1, 8, 1000), 1000)[0]


@pytest.mark.parametrize("block_size", [192, None])
def test_a_skip_passes_over_just_the_frames_before_the_first_sample(block_size, instruction_set):
    _, frames, samples = flac_writer.random_stream(random.Random(0), 2, 16, 20, block_size)
    format, out = (16000, 2, 16, block_size or 1), np.empty((2, 1), np.int32)
    before, sample = b"", 0
    for frame in frames:
        end = decode(instruction_set, frame, format, sample, sample, 1, None)[2]
        damaged = frame[:-1] + bytes([frame[-1] ^ 1])
        for target in (sample, end - 1):
            job = format, 0, target, 1, out
            result = decode(instruction_set, exact(before + frame), *job, may_skip=True)
            assert result == (0, len(before + frame), end)
            assert np.array_equal(out[:, 0], samples[:, target])
            assert decode(instruction_set, before + damaged, *job, may_skip=True)[0]
            assert bool(decode(instruction_set, before + frame, *job)[0]) == bool(before)
        before, sample = before + damaged, end


@pytest.mark.parametrize("seed", range(12))
def test_streams_that_share_the_lanes_do_not_affect_each_other(seed, instruction_set):
    rng, jobs, expected = random.Random(seed), [], []
    for _ in range(12):
        channels, depth = rng.choice([1, 1, 2, 3]), rng.choice([8, 16, 16, 24, 32])
        size = rng.choice([None, 16, 192])
        _, frames, samples = flac_writer.random_stream(
            rng, channels, depth, rng.choice([1, 3, 9, 20]), size
        )
        data = b"".join(frames)
        is_sound = rng.random() < 0.7
        if not is_sound:
            data = rng.choice([data[:-1], data[:-1] + bytes([data[-1] ^ 8]), data[:5]])
        first = rng.randrange(samples.shape[1])
        out = np.zeros((channels, samples.shape[1] - first), np.int32)
        jobs.append((exact(data), (16000, channels, depth, size or 1), 0, first, out.shape[1], out))
        expected.append(samples[:, first:] if is_sound else None)
    results = _kernel.decode_flac(instruction_set, jobs, True)
    for job, result, samples in zip(jobs, results, expected, strict=True):
        assert (result[0] == 0) == (samples is not None)
        assert samples is None or np.array_equal(job[-1], samples)
        assert result == decode(instruction_set, *job, may_skip=True)


@pytest.mark.parametrize("count", [0, 1, 7, 8, 33, 65536])
@pytest.mark.parametrize("shift", [0, 1])
def test_pcm_is_converted_exactly_at_any_alignment(count, shift):
    values = np.random.default_rng(0).permutation(65536).astype(np.int16)[:count]
    canvas = np.full((1, count + 2), 9, np.float32)
    _kernel.convert_pcm16(exact(bytes(shift) + values.tobytes())[shift:], canvas[:, 1:-1])
    assert canvas[0].tolist() == [9, *(values / 32768), 9]


def test_nothing_is_written_outside_the_output(instruction_set):
    _, frames, samples = flac_writer.random_stream(random.Random(0), 2, 16, 20, 192)
    canvas = np.full((2, 3000), 12345, np.int32)
    arguments = b"".join(frames), (16000, 2, 16, 192), 0, 100, 2000, canvas[:, 500:2500]
    assert decode(instruction_set, *arguments)[0] == 0
    assert np.array_equal(canvas[:, 500:2500], samples[:, 100:2100])
    assert (canvas[:, :500] == 12345).all()
    assert (canvas[:, 2500:] == 12345).all()
