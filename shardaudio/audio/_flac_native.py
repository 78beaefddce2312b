"""FLAC frames through the C extension."""

from __future__ import annotations

import contextlib
from typing import Any, TypeAlias

from numpy.typing import NDArray

from ._flac_format import FlacFormat

with contextlib.suppress(ImportError):  # absent from installations without a compiler
    from . import _kernel

FORMAT_CHANGE = "changes its sample rate, channels or bit depth, which one tensor cannot hold,"
# In the order of flac_status in kernel/flac/flac.h.
_PROBLEMS = (
    None,
    "is truncated, or damaged near its end: it stops inside the frame",
    "is damaged: no frame starts",
    "is damaged: an invalid frame header stands",
    "is damaged: the header's CRC does not match in the frame",
    FORMAT_CHANGE,
    "is damaged: a frame is missing or out of order",
    "is damaged: a subframe is invalid in the frame",
    "is damaged: the CRC does not match in the frame",
    "is damaged: a sample exceeds the bit depth in the frame",
)
_TRUNCATED = 1


FlacJob: TypeAlias = tuple[bytes | memoryview, FlacFormat, int, int, int, NDArray[Any] | None]
"""A window of a file, its format and its first sample; the first sample wanted, their count, and
where they go."""
FlacResult: TypeAlias = tuple[int, int, str | None]
"""The bytes consumed, the next sample, and what stopped the decoder."""


def decode_frames(
    instruction_set: str, job: FlacJob, is_last_window: bool, may_skip: bool
) -> FlacResult:
    ((status, consumed, sample),) = _kernel.decode_flac(instruction_set, [job], may_skip)
    needs_more = status == _TRUNCATED and not is_last_window
    return consumed, sample, None if needs_more else _PROBLEMS[status]


def decode_together(instruction_set: str, jobs: list[FlacJob]) -> list[FlacResult]:
    results = _kernel.decode_flac(instruction_set, jobs, True)
    return [(consumed, sample, _PROBLEMS[status]) for status, consumed, sample in results]
