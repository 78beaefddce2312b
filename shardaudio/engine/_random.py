"""Randomness as a hash of a seed and counters, so that there is no generator state to save."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

_MASK = (1 << 64) - 1
_ROUNDS = 12


def make_key(*parts: object) -> int:
    """A 64-bit key from integers, strings and tuples of them. It is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def draw_below(key: int, counter: int, bound: int) -> int:
    """The `counter`-th output of SplitMix64, scaled to [0, bound)."""
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return (x ^ x >> 31) * bound >> 64


def draw_many(key: int, counters: NDArray[np.int64]) -> NDArray[np.uint64]:
    """`draw_below` for many counters at once, with a bound of 2**64."""
    u64 = np.uint64
    x = u64(key) + (counters + 1).astype(u64) * u64(0x9E3779B97F4A7C15)
    x = (x ^ x >> u64(30)) * u64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> u64(27)) * u64(0x94D049BB133111EB)
    draws: NDArray[np.uint64] = x ^ x >> u64(31)
    return draws


def permuted(places: NDArray[np.int64], size: int, key: int) -> NDArray[np.int64]:
    """The values at these places of a shuffled `range(size)`, which is never held in memory.

    It is a Feistel network on the cells of a square. A value beyond `size` goes through it again.
    """
    side = math.isqrt(size) // 2 * 2 + 2  # An odd side would give only even permutations.
    row, column = np.divmod(places, side)
    for number in range(_ROUNDS):
        shifts = (draw_many(key, column * _ROUNDS + number) >> np.uint64(2)).astype(np.int64)
        row, column = column, (row + shifts) % side
    values: NDArray[np.int64] = row * side + column
    if (is_beyond := values >= size).any():
        values[is_beyond] = permuted(values[is_beyond], size, key)
    return values


def shuffled(values: Sequence[T], key: int) -> list[T]:
    order = sorted(range(len(values)), key=lambda index: draw_below(key, index, _MASK))
    return [values[index] for index in order]


def draw_for(key: int, sample_id: object) -> float:
    """A number in [0, 1) that belongs to one sample."""
    return (make_key(key, sample_id) >> 11) / (1 << 53)


def plain_seed(seed: object) -> int:
    """Equal seeds give equal keys, whether they are int, NumPy integers or text from a variable."""
    try:
        return int(str(seed))
    except ValueError:
        return make_key(str(seed))
