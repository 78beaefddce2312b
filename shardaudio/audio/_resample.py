"""Mixing down and resampling, from one array into another.

The filter is soxr's HQ. The kernel applies it for the usual ratios (kernel/resample/resample.h says
how), and soxr itself for the others.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import NamedTuple

import numpy as np

from .._importing import importing
from ._backend import backend
from ._clip import Samples

with contextlib.suppress(ImportError):  # absent from installations without a compiler
    from . import _kernel

# In frames of the lower rate:
_FILTER_LENGTH = 192  # Beyond this, the filter's weights are under 1e-7 of the largest.
_LEAST_BLOCK = 1024
_LARGEST_BLOCK = 1 << 15  # in frames of the higher rate
_LARGEST_RATIO = 12  # Measuring a plan costs its square.
_ROUNDING = 2e-6


class _ResamplingPlan(NamedTuple):
    of_kernel: object
    start: Samples | None
    """What each of the first input frames adds to each of the first output frames, if anything."""


def resample_into(samples: Samples, from_rate: int, to_rate: int, out: Samples) -> None:
    """Fill `out` with `samples` at another rate. If `out` has fewer channels, with their average.

    Only the ratio of the rates matters. There is silence before and after `samples`.
    """
    if from_rate == to_rate or not samples.size:
        _copy_or_mix(samples, out)
    elif (name := backend()) != "soundfile" and (plan := _plan(from_rate, to_rate)):
        _kernel.resample(name, plan.of_kernel, samples, out)
        if plan.start is not None:
            _start_as_soxr_does(samples, plan.start, out)
    else:
        # soxr rounds its length to nearest. Zeros, as it would add itself, yield the last frame.
        count = samples.shape[1]
        padded = np.zeros((len(out), count + from_rate // to_rate + 1), np.float32)
        _copy_or_mix(samples, padded[:, :count])
        out[:] = _with_soxr(padded, from_rate, to_rate)[:, : out.shape[1]]


def _copy_or_mix(samples: Samples, out: Samples) -> None:
    samples = samples[:, : out.shape[1]]
    if len(out) == len(samples):
        out[:] = samples
    else:
        np.add.reduce(samples, axis=0, out=out[0])
        out /= len(samples)


def _with_soxr(samples: Samples, from_rate: int, to_rate: int) -> Samples:
    with importing:
        import soxr

    resampled: Samples = soxr.resample(samples.T, from_rate, to_rate, "HQ").T
    return resampled


def _start_as_soxr_does(samples: Samples, start: Samples, out: Samples) -> None:
    inputs, outputs = min(samples.shape[1], len(start)), min(out.shape[1], start.shape[1])
    added = np.einsum("ci,io->co", samples[:, :inputs], start[:inputs, :outputs])
    out[:, :outputs] += added if len(out) == len(added) else added.mean(axis=0)


@functools.lru_cache(maxsize=64)
def _plan(from_rate: int, to_rate: int) -> _ResamplingPlan | None:
    """None for a ratio whose terms are large, or have a large prime factor.

    Blocks and hops are whole *periods*, after which the two rates' frames coincide again.
    """
    common = math.gcd(from_rate, to_rate)
    period_in, period_out = from_rate // common, to_rate // common
    shorter, longer = sorted((period_in, period_out))
    overlap = math.ceil(_FILTER_LENGTH / shorter)
    periods = 2 ** math.ceil(math.log2(max(4 * overlap, _LEAST_BLOCK / shorter)))
    if periods * longer > _LARGEST_BLOCK or longer > _LARGEST_RATIO * shorter:
        return None
    block = periods * period_in, periods * period_out
    hop = (periods - overlap) * period_in, (periods - overlap) * period_out
    of_kernel = _kernel.plan_resampling(block, hop, _measure_response(*block))
    return _ResamplingPlan(of_kernel, _measure_start(*block)) if of_kernel else None


def _measure_response(block_in: int, block_out: int) -> Samples:
    """soxr's filter differs a little from ratio to ratio, so we take it from an impulse."""
    impulse = np.zeros((1, block_in), np.float32)
    impulse[0, block_in // 2] = 1
    centred = np.fft.ifftshift(_with_soxr(impulse, block_in, block_out).astype(np.float64))
    response = np.fft.rfft(centred).real[:, : min(block_in, block_out) // 2] / block_out
    return response.astype(np.float32)


def _measure_start(block_in: int, block_out: int) -> Samples | None:
    """Where soxr works in stages, each drops what rings before the start of the signal.

    That changes the first few frames by up to 0.08. To see how, an impulse at each of the first
    frames is compared with one in the middle of the block.
    """

    def measure(signals: Samples) -> Samples:
        half = np.pad(signals, ((0, 0), (0, block_in // 2 - count)))
        early, late = np.split(_with_soxr(np.tile(half, 2), block_in, block_out), 2, axis=1)
        changes = (early - late)[:, : block_out // 4]
        (changed,) = np.nonzero(np.abs(changes).max(axis=0) > _ROUNDING)
        return changes[:, : changed.max(initial=-1) + 1].copy()

    count = _FILTER_LENGTH // 2 * block_in // min(block_in, block_out)
    chirp = np.cos(np.arange(count, dtype=np.float32) ** 2)  # It shows whether there are stages.
    return measure(np.eye(count, dtype=np.float32)) if measure(chirp[None]).size else None
