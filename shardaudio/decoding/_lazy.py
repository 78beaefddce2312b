"""Audio that a transform has changed but nobody has decoded, and the sample that carries it.

The segments of a recording, for example, all share its bytes. Our own stages look at a sample
through `raw_members`, and decode `LazyAudio` straight from those bytes. To everyone else the sample
is a dict of bytes: the first look at such a member encodes a file of just the transformed audio.
"""

from __future__ import annotations

import dataclasses
import gzip
from collections.abc import Iterator, Mapping
from typing import Any

from .._importing import importing
from ..audio._clip import Clip
from ..errors import AudioError, ShardAudioError
from ._errors import undecodable


@dataclasses.dataclass(frozen=True, slots=True)
class LazyAudio:
    """A member's value that holds a clip in place of bytes."""

    content: Clip | str
    """A string says what is wrong with the recording. That matters only if it is decoded."""

    def open(self) -> Clip:
        if isinstance(self.content, str):
            raise AudioError(self.content)
        return self.content

    def encode(self, field: str) -> bytes:
        """The bytes that stand for it under the name `field`."""
        with importing:
            from ..audio._encode import encode_clip

        data = encode_clip(self.open())
        return gzip.compress(data, 1, mtime=0) if field.endswith(".gz") else data


class LazySample(dict[str, Any]):
    """A sample whose `LazyAudio` members turn into bytes when they are looked at."""

    def __getitem__(self, field: str) -> Any:
        value = super().__getitem__(field)
        if isinstance(value, LazyAudio):
            try:
                value = self[field] = value.encode(field)
            except ShardAudioError as error:
                raise undecodable(self, field, error) from error
        return value

    def __iter__(self) -> Iterator[str]:
        """With this defined, `dict(sample)` and `{**sample}` go through `__getitem__`."""
        return super().__iter__()

    def _encoded(self) -> LazySample:
        for field in list(self):
            self[field]
        return self

    def get(self, field: str, default: Any = None) -> Any:
        return self[field] if field in self else default  # noqa: SIM401

    def pop(self, field: str, *default: Any) -> Any:
        self.get(field)
        return super().pop(field, *default)

    def setdefault(self, field: str, default: Any = None) -> Any:
        self.get(field)
        return super().setdefault(field, default)

    def items(self) -> Any:
        return dict.items(self._encoded())

    def values(self) -> Any:
        return dict.values(self._encoded())

    def popitem(self) -> tuple[str, Any]:
        return dict.popitem(self._encoded())

    def copy(self) -> LazySample:
        return LazySample(dict.items(self))

    __copy__ = copy

    def __eq__(self, other: object) -> bool:
        return dict(self) == (dict(other) if isinstance(other, dict) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        """An error here would be lost in a queue's thread, so it goes along to the receiver."""
        members = {}
        for field in list(self):
            try:
                members[field] = self[field]
            except ShardAudioError as error:
                members[field] = LazyAudio(" ".join(error.args))
        has_failed = any(isinstance(value, LazyAudio) for value in members.values())
        return LazySample if has_failed else dict, (members,)


def raw_members(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    """The sample's members as they are held: `LazyAudio` is not turned into bytes."""
    return dict(dict.items(sample)) if isinstance(sample, LazySample) else sample


def as_sample(members: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `raw_members`."""
    has_lazy_audio = any(isinstance(value, LazyAudio) for value in members.values())
    return LazySample(members) if has_lazy_audio else members
