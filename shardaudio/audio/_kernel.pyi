from typing import Any

from numpy.typing import NDArray

from ._flac_native import FlacJob

def instruction_sets() -> tuple[str, ...]:
    """The paths that this processor can run, fastest first."""

def scan_ogg(data: bytes, /) -> tuple[bytes, bytes] | None:
    """The two arrays of kernel/ogg.h, or None unless it is one whole and sound Ogg stream."""

def decode(
    instruction_set: str, jobs: list[FlacJob], may_skip: bool, /
) -> list[tuple[int, int, int]]:
    """Decode FLAC frames. Gives each job's (status, bytes consumed, number of the next sample).

    A job is (data, format, sample, first, count, out). `data` starts with the frame of sample
    number `sample`. `format` is (sample rate, channels, bit depth, samples per unit of a frame's
    coded number). Samples `first` to `first + count` go to `out`, float32 or int32 of shape
    [channels, count]; None only checks them. With `may_skip`, earlier frames are not checked.
    """

def convert_pcm16(data: bytes | memoryview, out: NDArray[Any], /) -> None:
    """From int16 in the processor's byte order to float32 in [-1, 1), of shape [1, count]."""
