"""Errors about one sample, made to name its shard and member."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import webdataset

from ..errors import SampleError, ShardAudioError
from ._by_extension import PickleRefusedError


class DecodingError(ShardAudioError, webdataset.DecodingError, ValueError):
    """A member does not decode. Each argument but `problem` is also an attribute.

    Args:
        problem: The cause and the fix.
        url: The shard.
        member: The member's full name.
        key: The sample's key, as in webdataset.
        k: The member's extension, as in webdataset.
        sample: The sample, or None if the error has come from a worker.
    """

    def __init__(
        self,
        problem: str = "",
        *,
        url: str | None = None,
        member: str | None = None,
        key: str | None = None,
        k: str | None = None,
        sample: Mapping[str, Any] | None = None,
    ) -> None:
        ShardAudioError.__init__(self, problem, url=url, member=member)
        self.key, self.k, self.sample = key, k, sample

    def __reduce__(self) -> tuple[Any, ...]:
        # The sample may be large, or hold anything at all. It stays in the worker.
        return type(self), (), {**self.__dict__, "args": self.args, "sample": None}


def _url(sample: Mapping[str, Any]) -> str | None:
    url = sample.get("__url__")
    return url if isinstance(url, str) else None  # A batch has a list.


def _member(sample: Mapping[str, Any], field: str | None) -> str | None:
    return ".".join(str(part) for part in (sample.get("__key__"), field) if part) or None


def unsuitable(sample: Mapping[str, Any], field: str | None, problem: str) -> SampleError:
    return SampleError(problem, url=_url(sample), member=_member(sample, field))


def undecodable(sample: Mapping[str, Any], field: str, cause: Exception) -> DecodingError:
    if isinstance(cause, ShardAudioError):
        problem = str(cause)
    elif isinstance(cause, PickleRefusedError):
        problem = f"{cause}."
    elif isinstance(cause, UnicodeDecodeError):
        problem = f"its text is not in the UTF-8 or UTF-16 encoding ({cause}). Save it as UTF-8."
    else:
        problem = (
            f"it does not decode ({type(cause).__name__}: {cause}). Repair it, or pass "
            "handler=shardaudio.warn_and_continue to skip its sample."
        )
    error = DecodingError(
        problem,
        url=_url(sample),
        member=_member(sample, field),
        key=sample.get("__key__"),
        k=field,
        sample=sample,
    )
    error.__cause__ = cause
    return error


def require_sample(sample: Any, stage: str) -> None:
    """For a stage that works on one clip at a time."""
    require_dict(sample, stage)
    if isinstance(dict.get(sample, "__key__"), list):
        raise TypeError(
            f"{stage} takes single samples, not batches. Put it before audio_batches and batched."
        )


def require_dict(sample: object, stage: str) -> None:
    if not isinstance(sample, dict):
        raise TypeError(
            f"{stage} takes sample dicts, not {type(sample).__name__}. "
            "Put it before stages such as to_tuple and batched."
        )
