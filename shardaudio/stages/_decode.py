"""The stage that decodes each sample's members."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from webdataset import reraise_exception

from ..decoding._audio import Audio
from ..decoding._decoder import Decoder, MemberHandler
from ..decoding._errors import DecodingError
from ..engine._random import draw_for
from ..engine._stage import Context, Handler, Stage


class Decode(Stage):
    """Takes "audio", image specs and handlers, and `Decoder`'s keyword arguments."""

    def __init__(
        self, *args: MemberHandler | str, handler: Handler = reraise_exception, **kw: Any
    ) -> None:
        self._decoder = Decoder(args, **kw)
        self._handler = handler

    def describe(self) -> str:
        renderings = [h._rendering for h in self._decoder.handlers if isinstance(h, Audio)]
        crops = [float(each.crop_seconds) for each in renderings if each.crop_seconds]
        return f"decode(crop_seconds={crops[0]})" if crops else "decode"

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        run, key = context.run, context.key("crop")
        sums = run.scope.tally.sums
        for sample in source:
            began = time.perf_counter()
            try:
                draw = functools.partial(draw_for, key, run.current)
                decoded = self._decoder._decode_sample(sample, draw)
            except DecodingError as error:
                if run.handle(self._handler, error):
                    continue
                return
            sums["decoding"] += time.perf_counter() - began
            for value in dict.values(decoded):
                if type(value) is tuple and len(value) == 2:
                    sums["decoded_seconds"] += _seconds(*value)
            yield decoded


def _seconds(audio: object, rate: object) -> float:
    if isinstance(audio, torch.Tensor) and audio.ndim and isinstance(rate, int) and rate > 0:
        return audio.shape[-1] / rate
    return 0.0
