"""The stage that decodes each sample's members."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from webdataset import reraise_exception

from ..decoding._audio import Audio
from ..decoding._decoder import Decoder, MemberHandler
from ..decoding._errors import DecodingError
from ..engine._random import draw_for
from ..engine._scope import Handler
from ..engine._stage import Context, Stage


class Decode(Stage):
    """Decode each member by its extension. Audio stays bytes unless it is asked for.

    Args:
        *args: "audio" or `Audio(...)` for (float32 [channels, frames], rate) pairs, an image spec
            such as "rgb", or functions of (extension, bytes) that return None to pass.
        pre: The functions to try before those. By default, the one that unpacks `.gz`.
        post: Those to try after them. By default, the ones for json, txt, cls, npy and the like.
        only: The extensions to decode, if not all.
        partial: Accepted as in webdataset. Values that are not bytes always pass.
        handler: Gets the error for a sample that does not decode.
        allow_pickle: Unpickle members that need it, which can run any code.
    """

    def __init__(
        self,
        *args: MemberHandler | str,
        pre: Sequence[MemberHandler] | None = None,
        post: Sequence[MemberHandler] | None = None,
        only: Iterable[str] | None = None,
        partial: bool = False,
        handler: Handler = reraise_exception,
        allow_pickle: bool = False,
    ) -> None:
        self._decoder = Decoder(args, pre, post, only, partial, allow_pickle=allow_pickle)
        self._handler = handler

    def describe(self) -> str:
        renderings = [h._rendering for h in self._decoder.handlers if isinstance(h, Audio)]
        crops = [float(each.crop_seconds) for each in renderings if each.crop_seconds]
        return f"decode(crop_seconds={crops[0]})" if crops else "decode"

    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        key = context.key("crop")
        sums = context.stats.sums
        for sample in inputs:
            began = time.perf_counter()
            try:
                draw = functools.partial(draw_for, key, context.current_id)
                decoded = self._decoder._decode_sample(sample, draw)
            except DecodingError as error:
                if context.handle(self._handler, error):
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
