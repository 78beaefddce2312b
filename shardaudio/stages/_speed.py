"""Speed perturbation."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from webdataset import reraise_exception

from ..audio._transforms import Speed
from ..decoding._lazy import as_sample
from ..decoding._offsets import SPEED
from ..decoding._transforming import SampleClips
from ..engine._random import draw_for
from ..engine._scope import Handler
from ..engine._stage import Context, Stage
from ._editing import edit_each, own_key, whole

_SLOWEST, _FASTEST = 0.1, 10
_LARGEST_DENOMINATOR = 100_000  # It makes 9/10 of a float32's 0.9 too.


class SpeedPerturbation(Stage):
    """Play each sample faster or slower, which changes its pitch too. Nothing is decoded.

    Later stages see the new duration, and the factor as `__speed__`. It is drawn anew in each pass.

    Args:
        factors: One of these is drawn for each sample. 1.1 is a tenth faster, and so shorter.
        handler: Gets the error for a sample that has no audio.
    """

    def __init__(
        self, factors: Iterable[float] | float, *, handler: Handler = reraise_exception
    ) -> None:
        given = np.ravel(list(factors) if isinstance(factors, Iterable) else factors).tolist()
        if not given or not all(map(_is_factor, given)):
            raise ValueError(
                f"speed takes factors from {_SLOWEST} to {_FASTEST}, such as [0.9, 1.0, 1.1], not "
                f"{factors!r}"
            )
        self._factors = [Fraction(each).limit_denominator(_LARGEST_DENOMINATOR) for each in given]
        self._handler = handler

    def describe(self) -> str:
        return f"speed({[float(factor) for factor in self._factors]})"

    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        key = own_key(self, "speed", context)

        def perturbed(clips: SampleClips) -> list[dict[str, Any]]:
            factor = self._factors[int(draw_for(key, context.current_id) * len(self._factors))]
            if factor == 1:  # Its clips need not even be opened.
                sample = as_sample(dict(clips.members))
            else:
                sample = whole(clips, lambda clip: Speed(clip, factor))
            sample[SPEED] = float(sample.get(SPEED) or 1) * float(factor)
            return [sample]

        return edit_each(inputs, perturbed, "speed", self._handler, context)


def _is_factor(value: Any) -> bool:
    return isinstance(value, numbers.Real) and _SLOWEST <= float(value) <= _FASTEST
