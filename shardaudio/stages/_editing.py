"""What the stages share that edit a sample's clips without decoding them.

A clip that does not open is passed on. It is an error of the stage that decodes it, as it would be
without these stages, so one handler there takes all damage.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from ..audio._clip import AudioMetaData, Clip
from ..audio._transforms import Excerpt
from ..decoding._errors import require_sample, unsuitable
from ..decoding._lazy import as_sample
from ..decoding._offsets import OFFSET, offset_at
from ..decoding._transforming import SampleClips
from ..engine._scope import Handler
from ..engine._stage import Context, Stage
from ..errors import ShardAudioError

_MUTABLE = (dict, list)
_PART_SUFFIXES = re.compile(r"(-(win|crop)\d+)+$")

Editor: TypeAlias = Callable[[SampleClips], Iterable[dict[str, Any]]]
"""Gives the samples that one sample becomes."""


def edit_each(
    inputs: Iterator[Any], edit: Editor, name: str, handler: Handler, context: Context
) -> Iterator[dict[str, Any]]:
    """The outputs of the stage `name`."""
    for sample in inputs:
        require_sample(sample, name)
        try:
            clips = SampleClips(sample)
            if not clips.fields:
                raise unsuitable(
                    sample,
                    None,
                    f"{name}() finds no audio among its members {list(sample)}. Give the audio a "
                    "name such as 'flac' with rename(), make it a (tensor, rate) pair, or skip "
                    "the sample with a handler.",
                )
            yield from edit(clips)
            clips.shrink()  # Whatever still refers to them waits in a buffer.
        except ShardAudioError as error:
            if not context.handle(handler, error):
                return


def own_key(stage: Stage, name: str, context: Context) -> int:
    """A random key that no other stage of the same kind has."""
    return context.key(name, sum(type(earlier) is type(stage) for earlier in context.before))


def whole(clips: SampleClips, transform: Callable[[Clip], Clip]) -> dict[str, Any]:
    """The sample with each clip transformed."""
    return as_sample({**clips.members, **clips.transformed(transform)})


def recording_key(sample: Mapping[str, Any]) -> str:
    """The key that a window or a crop was made from. Any other sample's is its own."""
    key = str(sample["__key__"])
    return _PART_SUFFIXES.sub("", key) if OFFSET in sample else key


def part(
    clips: SampleClips, suffix: str, frames_of: Callable[[AudioMetaData], range]
) -> dict[str, Any]:
    """A sample of these frames of each clip, with its offset, and `suffix` added to its key."""

    def cut(clip: Clip) -> Clip:
        frames = range(clip.meta.num_frames)
        wanted = frames_of(clip.meta)
        kept = frames[wanted.start : wanted.stop]
        return clip if kept == frames else Excerpt(clip, kept.start, len(kept))

    # A later map may change one part's labels in place.
    members = {
        name: copy.copy(value) if isinstance(value, _MUTABLE) else value
        for name, value in clips.members.items()
    }
    if "__key__" in members:
        members["__key__"] = f"{members['__key__']}{suffix}"
    for meta in clips.metas[:1]:
        members[OFFSET] = offset_at(members, frames_of(meta).start, meta)
    return as_sample(members | clips.transformed(cut))
