"""Gives every clip the same channels."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from webdataset import reraise_exception

from .._limits import CHANNELS
from ..audio._clip import Clip
from ..audio._transforms import SomeChannels
from ..engine._scope import Handler
from ..engine._stage import Context, Stage
from ..errors import AudioError
from ._editing import edit_each, whole


class Channels(Stage):
    """Give each clip so many channels, or pick some of its channels. Nothing is decoded.

    Args:
        channels: A count, to repeat mono so many times, or with 1 to average any clip to mono.
            Or a list of channels, counted from 0, to keep those in that order.
        handler: Gets the error for a clip that lacks a listed channel, or has several but not as
            many as the count, and for a sample that has no audio.
    """

    def __init__(
        self, channels: int | Iterable[int], *, handler: Handler = reraise_exception
    ) -> None:
        if isinstance(channels, torch.Tensor):
            channels = channels.tolist()
        self._is_count = not isinstance(channels, Iterable)
        given = list(channels) if isinstance(channels, Iterable) else [channels]
        least = 1 if self._is_count else 0
        if not given or not all(_is_integer(n) and least <= n <= CHANNELS.value for n in given):
            raise ValueError(
                f"channels takes a count from 1 to {CHANNELS.value}, or a list of channels that "
                f"are counted from 0, such as [0], not {channels!r}"
            )
        self._numbers = tuple(map(int, given))
        self._handler = handler

    def describe(self) -> str:
        return f"channels({self._numbers[0] if self._is_count else list(self._numbers)})"

    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        transform = self._repeat_or_mix if self._is_count else self._pick
        return edit_each(
            inputs, lambda clips: [whole(clips, transform)], "channels", self._handler, context
        )

    def _repeat_or_mix(self, clip: Clip) -> Clip:
        has, (count,) = clip.meta.num_channels, self._numbers
        if has == count:
            return clip
        if 1 not in (has, count):
            raise AudioError(
                f"it has {has} channels, and there are many ways to make {count} of them. Pick "
                f"some with a list, as in channels([0, 1]), or average all first with channels(1)."
            )
        return SomeChannels(clip, () if count == 1 else (0,) * count)

    def _pick(self, clip: Clip) -> Clip:
        has = clip.meta.num_channels
        if max(self._numbers) >= has:
            raise AudioError(
                f"it has no channel {max(self._numbers)}: it has {has}, counted from 0. Pick "
                "others, or skip such clips with a handler."
            )
        return clip if self._numbers == tuple(range(has)) else SomeChannels(clip, self._numbers)


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
