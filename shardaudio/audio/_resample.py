"""Mixing down and resampling, from one array into another."""

from __future__ import annotations

import numpy as np

from .._importing import importing
from ._clip import Samples


def resample_into(samples: Samples, from_rate: int, to_rate: int, out: Samples) -> None:
    """Fill `out` with `samples` at another rate. If `out` has fewer channels, with their average.

    Only the ratio of the rates matters. There is silence before and after `samples`.
    """
    if len(out) < len(samples):
        samples = samples.mean(axis=0, keepdims=True)
    if from_rate != to_rate and samples.size:
        with importing:
            import soxr

        # soxr rounds its length to nearest. Zeros, as it would add itself, yield the last frame.
        samples = np.pad(samples, ((0, 0), (0, from_rate // to_rate + 1)))
        samples = soxr.resample(samples.T, from_rate, to_rate, "HQ").T
    out[:] = samples[:, : out.shape[1]]
