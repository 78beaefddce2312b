"""`mix`: a weighted blend of datasets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..engine._random import plain_seed
from ..runner._mix import Mix, WhenOneEnds
from ._fluent import FluidWrapper


def mix(
    datasets: Iterable[Any],
    weights: Iterable[float],
    seed: int = 0,
    *,
    when_one_ends: WhenOneEnds = "restart",
) -> FluidWrapper:
    """Blend datasets: each value comes from one that is drawn by weight.

    Args:
        datasets: Ours, or any other iterables.
        weights: One for each dataset. They need not add up to 1, and 0 leaves a dataset out.
        seed: Together with the epoch, it decides the draws.
        when_one_ends: With "restart", a dataset that ends begins a new pass, until all have ended
            once: the weights hold throughout, and nothing is left out. "drop" goes on without
            it, and "stop" ends the pass there.

    Returns:
        A dataset with the fluent methods, which `WebLoader` can resume.
    """
    source = Mix(list(datasets), list(map(float, weights)), plain_seed(seed), when_one_ends)
    blend = FluidWrapper(source)
    blend._lanes = source.lanes
    return blend
