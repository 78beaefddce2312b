"""Our errors. Each is also the built-in error that a webdataset or torchaudio program catches."""

from __future__ import annotations

import tarfile
from typing import Any

__all__ = [
    "AudioError",
    "LabelError",
    "RankError",
    "SampleError",
    "ShardAudioError",
    "ShardError",
    "ShardNotFoundError",
    "StateError",
    "StorageError",
    "TruncatedShardError",
]


class ShardAudioError(Exception):
    """The base of our errors. `url` names the shard or file and `member` the file inside it.

    A layer that does not know them leaves them as None, and its caller fills them in. The
    problem alone is enough to construct one, because a stock DataLoader rebuilds a worker's
    error from a single string.
    """

    def __init__(
        self, problem: str = "", *, url: str | None = None, member: str | None = None
    ) -> None:
        Exception.__init__(self, problem)
        self.url = url
        self.member = member

    def __str__(self) -> str:
        member = None if self.member is None else f"member {self.member!r}"
        place = ", ".join(part for part in (self.url, member) if part)
        problem = " ".join(map(str, self.args))
        return f"{place}: {problem}" if place else problem

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {**self.__dict__, "args": self.args}


class StorageError(ShardAudioError, OSError):
    """The bytes could not be fetched."""

    status: int | None = None
    """The HTTP status, if a server refused."""


class ShardNotFoundError(StorageError, FileNotFoundError):
    """A file does not exist, or a pattern matches none."""


class ShardError(ShardAudioError, tarfile.ReadError, ValueError):
    """A shard is damaged, is no archive, or holds members that do not form samples."""


class TruncatedShardError(ShardError):
    """A shard ends too early."""


class AudioError(ShardAudioError, ValueError, RuntimeError):
    """Audio is damaged, cut short, or in a format that cannot be read."""


class SampleError(ShardAudioError, ValueError):
    """A sample is sound, but does not suit a stage: too long for a batch, for example."""


class LabelError(ShardAudioError, ValueError):
    """A label file cannot be read, or does not say clearly what it means."""


class RankError(ShardAudioError, ValueError, RuntimeError):
    """It is not clear how ranks share the data, or a rank that the others wait for fails them."""


class StateError(ShardAudioError, ValueError):
    """A saved state is damaged, or was not made for this loader."""
