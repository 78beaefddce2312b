"""Randomness as a hash of a seed and counters, so that there is no generator state to save."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

_MASK = (1 << 64) - 1


def make_key(*parts: object) -> int:
    """A 64-bit key from integers, strings and tuples of them. It is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def draw_below(key: int, counter: int, bound: int) -> int:
    """The `counter`-th output of SplitMix64, scaled to [0, bound)."""
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return (x ^ x >> 31) * bound >> 64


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
