"""Some channels of a clip, as a clip of their own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._clip import Clip, Samples, check_decoded


class SomeChannels(Clip):
    def __init__(self, whole: Clip, channels: tuple[int, ...]) -> None:
        """No `channels` stand for the average of all."""
        self._whole, self._channels = whole, list(channels)
        self.meta = dataclasses.replace(whole.meta, num_channels=len(channels) or 1)

    def read_into(self, start: int, out: Samples) -> None:
        self._pick(self._whole.read_into, start, out)

    def seek_into(self, start: int, out: Samples) -> None:
        self._pick(self._whole.seek_into, start, out)

    def _pick(self, read: Callable[[int, Samples], None], start: int, out: Samples) -> None:
        shape = self._whole.meta.num_channels, out.shape[1]
        check_decoded(shape[0] * shape[1])
        samples = np.empty(shape, np.float32)
        read(start, samples)
        out[:] = samples[self._channels] if self._channels else samples.mean(axis=0)

    def read_integers(self, start: int, count: int) -> NDArray[Any] | None:
        integers = self._whole.read_integers(start, count) if self._channels else None
        return None if integers is None else integers[self._channels]
