from array import array
from typing import Any

from numpy.typing import NDArray

from ._flac_native import FlacJob

def instruction_sets() -> tuple[str, ...]:
    """The paths that this processor can run, fastest first."""

def scan_ogg(data: bytes, /) -> tuple[bytes, bytes] | None:
    """The two arrays of kernel/ogg.h, or None unless it is one whole and sound Ogg stream."""

def decode_flac(
    instruction_set: str, jobs: list[FlacJob], may_skip: bool, /
) -> list[tuple[int, int, int]]:
    """Decode FLAC frames. Gives each job's (status, bytes consumed, number of the next sample).

    A job is (data, format, sample, first, count, out). `data` starts with the frame of sample
    number `sample`. `format` is (sample rate, channels, bit depth, samples per unit of a frame's
    coded number). Samples `first` to `first + count` go to `out`, float32 or int32 of shape
    [channels, count]; None only checks them. With `may_skip`, earlier frames are not checked.
    """

def walk_mp3(data: bytes, offset: int, sizes: array[int], removed: int, /) -> bytes:
    """Where some frames end, less `removed`, in 64 bits each: those like the one at `offset`.

    `sizes` has a frame's size for each value of its header's third byte, in 16 bits, or 0 to stop.
    """

def decode_mp3(
    instruction_set: str,
    data: bytes,
    offsets: array[int],
    channels: int,
    first: int,
    out: NDArray[Any],
    /,
) -> tuple[int, int]:
    """Decode Layer III from the sample `first` on. Gives a status, and the frame that it is about.

    `offsets` are 64 bits each: where each frame starts in `data`, and where the last one ends.
    `out` is float32 of shape [channels, count], or [1, count] for the average of the channels.
    """

def plan_resampling(
    block: tuple[int, int], hop: tuple[int, int], response: NDArray[Any], /
) -> object | None:
    """A plan for `resample`, or None if the kernel does not take these sizes.

    `block` and `hop` are each (input frames, output frames). `response` is float32 of shape
    [1, bins]: what each bin of a block's spectrum is multiplied by.
    """

def resample(
    instruction_set: str, plan: object, samples: NDArray[Any], out: NDArray[Any], /
) -> None:
    """Both are float32 of shape [channels, frames]. An `out` of one channel gets the average."""

def convert_pcm16(data: bytes | memoryview, out: NDArray[Any], /) -> None:
    """From int16 in the processor's byte order to float32 in [-1, 1), of shape [1, count]."""

def read_tar_header(data: bytes, at: int, verify: bool, /) -> tuple[str, int, int] | None:
    """The path, type flag and size of the header at this offset. None if it is cut or unusual, or
    if it is to `verify` the checksum and that is wrong.
    """
