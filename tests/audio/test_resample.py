"""The resampler, against soxr. These tests also run under the sanitizers, and for Arm."""

import numpy as np
import pytest
import soxr

from shardaudio.audio import _kernel
from shardaudio.audio._resample import _plan, resample_into

USUAL = [8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000]
SPEEDS = [(n * 160, 16000) for n in (85, 90, 95, 105, 110, 115, 130)] + [(48510, 16000)]
RATIOS = [(48000, 16000), (44100, 16000), (22050, 24000), (8000, 48000), (96000, 16000), *SPEEDS]


def with_soxr(samples, from_rate, to_rate):
    count = -(-samples.shape[1] * to_rate // from_rate)
    padded = np.pad(samples, ((0, 0), (0, 20)))
    return soxr.resample(padded.T, from_rate, to_rate, "HQ").T[:, :count]


def resample(samples, from_rate, to_rate, channels=None):
    """Into the middle of a larger array, whose rest must stay as it is."""
    count = -(-samples.shape[1] * to_rate // from_rate)
    canvas = np.full((channels or len(samples), count + 2), 7, np.float32)
    resample_into(samples, from_rate, to_rate, canvas[:, 1:-1])
    assert (canvas[:, [0, -1]] == 7).all()
    return canvas[:, 1:-1]


def loud_noise(channels, count):
    return np.random.default_rng(count).choice(np.float32([-1, 1]), (channels, count))


@pytest.mark.parametrize("to_rate", [8000, 16000, 24000, 44100])
def test_the_kernel_takes_the_usual_rates(to_rate):
    for from_rate in set(USUAL) - {to_rate}:
        samples = loud_noise(1, 3000)
        assert _plan(from_rate, to_rate)
        expected = with_soxr(samples, from_rate, to_rate)
        np.testing.assert_allclose(resample(samples, from_rate, to_rate), expected, atol=2e-5)


@pytest.mark.parametrize("rates", RATIOS, ids=str)
def test_any_length_has_soxrs_samples(rates, instruction_set):
    assert _plan(*rates)
    for count in (1, 2, 100, 170_000 * rates[0] // 48000):
        samples = loud_noise(1, count)
        np.testing.assert_allclose(resample(samples, *rates), with_soxr(samples, *rates), atol=2e-5)


@pytest.mark.parametrize("rates", [(24000, 16000), (17600, 16000), (8000, 16000)], ids=str)
def test_no_signal_within_full_scale_differs_by_1e_4(rates):
    """The worst signal for an output frame has the signs of its errors for single impulses."""
    impulses = np.eye(1600, dtype=np.float32)
    errors = np.abs(resample(impulses, *rates) - with_soxr(impulses, *rates))
    assert 0 < errors.sum(axis=0).max() < 1e-4


@pytest.mark.parametrize("channels", [2, 3, 6])
@pytest.mark.parametrize("rates", [(44100, 16000), (16000, 16000), (16001, 16000)], ids=str)
def test_channels_are_resampled_each_alone_or_averaged(channels, rates, backend):
    samples = loud_noise(channels, 50_001)[:, 1:]
    each = resample(samples, *rates)
    assert np.array_equal(each[-1:], resample(samples[-1:], *rates))
    np.testing.assert_allclose(resample(samples, *rates, 1)[0], each.mean(axis=0), atol=2e-5)


@pytest.mark.parametrize("rates", [(16001, 16000), (29, 30), (192000, 8000)], ids=str)
def test_odd_ratios_are_left_to_soxr(rates):
    samples = loud_noise(2, 5000)
    assert _plan(*rates) is None
    assert np.array_equal(resample(samples, *rates), with_soxr(samples, *rates))


@pytest.mark.parametrize(
    ("block", "hop", "bins"),
    [
        ((512, 256), (512, 256), 128),
        ((512, 256), (8, 4), 128),
        ((512, 256), (256, 257), 128),
        ((512, 256), (256, 128), 129),
        ((512, 256), (256, 128), 0),
        ((1 << 16, 256), (256, 128), 128),
        ((0, 0), (0, 0), 1),
    ],
)
def test_sizes_that_do_not_fit_get_no_plan(block, hop, bins):
    assert _kernel.plan_resampling(block, hop, np.ones((1, bins), np.float32)) is None
