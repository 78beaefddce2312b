"""What a job over many files reports, so that one bad file does not hide the others."""

from __future__ import annotations

from typing import NamedTuple

from .errors import AudioError, SampleError, ShardAudioError, ShardError, StorageError
from .storage._redact import redact_text

_KINDS = {StorageError: "storage", ShardError: "shard", AudioError: "audio", SampleError: "sample"}


class UsageError(ValueError):
    """The arguments are at fault, and not the data. The command then exits with status 2."""


class Problem(NamedTuple):
    """An error or a warning about a shard, a file or a member."""

    kind: str
    message: str
    """The cause, and then the fix."""
    shard: str | None = None
    member: str | None = None
    severity: str = "error"

    @classmethod
    def of(cls, error: Exception, shard: str | None = None, member: str | None = None) -> Problem:
        """`shard` and `member` stand in where the error names none."""
        if not isinstance(error, ShardAudioError):
            cause = redact_text(f"{type(error).__name__}: {error}")
            advice = (
                "If that does not explain it, set SHARDAUDIO_TRACEBACK=1 and report the output."
            )
            return cls("other", f"{cause.rstrip('.')}. {advice}", shard, member)
        kind = next((name for known, name in _KINDS.items() if isinstance(error, known)), "other")
        message = " ".join(map(str, error.args))
        return cls(kind, message, error.url or shard, error.member or member)

    def __str__(self) -> str:
        error = ShardAudioError(self.message, url=self.shard, member=self.member)
        return f"{self.severity}: {error}"


def warning(kind: str, message: str, shard: str | None, member: str | None = None) -> Problem:
    return Problem(kind, message, shard, member, "warning")
