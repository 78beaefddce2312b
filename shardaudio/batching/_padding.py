"""Fills up the rows of a batch: those of its audio, and those of sequences such as labels."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from .._arguments import check_seconds
from ..audio._clip import Samples

PadMode: TypeAlias = Literal["zeros", "repeat"]


@dataclass(frozen=True)
class Padding:
    """The arguments of `audio_batches` that start with `pad_`."""

    seconds: float | None = None
    mode: PadMode = "zeros"
    values: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_seconds("pad_seconds", self.seconds)
        if self.mode not in ("zeros", "repeat"):
            raise ValueError(f"pad_mode must be 'zeros' or 'repeat', not {self.mode!r}")
        if not isinstance(self.values, Mapping) or not all(
            isinstance(value, numbers.Real) for value in self.values.values()
        ):
            raise ValueError(
                "pad_values must give members a number each, as in {'labels': -100}, not "
                f"{self.values!r}"
            )

    def frames(self, rate: int) -> int:
        """The fixed width at this rate, or 0 if there is none."""
        return max(round(self.seconds * rate), 1) if self.seconds else 0


def repeat(row: Samples, period: int) -> None:
    """Fill the row with repeats of its first `period` frames."""
    while 0 < period < row.shape[1]:
        rest = row[:, period : 2 * period]
        rest[:] = row[:, : rest.shape[1]]
        period *= 2


def lengths_name(name: str) -> str:
    """The key of the batch that has the lengths of a padded member."""
    return f"{name}_lengths"


def as_lengths(lengths: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(lengths, np.int64))


def as_sequence(value: Any) -> torch.Tensor | None:
    """None if the value is no list, array or tensor of numbers."""
    if isinstance(value, np.ndarray):  # torch takes neither reversed nor big-endian ones.
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    try:
        is_tensor = isinstance(value, torch.Tensor)
        tensor: torch.Tensor = value if is_tensor else torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return None
    return tensor if tensor.ndim and not isinstance(value, bytes | bytearray) else None


def pad_sequences(sequences: Sequence[torch.Tensor], value: float) -> torch.Tensor:
    """Along their first dimension, in a type that holds them all and `value`."""
    fill = torch.tensor(value, device="cpu")
    filled = [each for each in sequences if len(each)]  # An empty list has no type or shape.
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in filled} or {fill.dtype})
    if not dtype.is_floating_point and fill.to(dtype).item() != value:
        dtype = fill.dtype
    longest = max(sequences, key=len)
    padded = longest.new_full((len(sequences), *longest.shape), value, dtype=dtype)
    for row, sequence in zip(padded, sequences, strict=True):
        if len(sequence):
            row[: len(sequence)] = sequence
    return padded
