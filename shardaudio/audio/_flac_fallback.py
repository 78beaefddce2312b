"""FLAC frames through libsndfile, for installations without the C extension.

libsndfile fails on streams of unknown length, trusts a wrong one, and fills missing frames with
silence. So the frames are counted here, and it gets only an unbroken run under an exact header.
"""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from ..errors import AudioError
from ._flac_format import STREAM_START, FlacFormat, Frame, crc16_holds, find_frames
from ._flac_native import FlacJob, FlacResult
from ._sndfile import read_blocks
from ._sndfile_io import open_in_memory

_PROBLEM = "is truncated, is damaged or changes its format, by libsndfile's account, in the frames"


def decode_frames(job: FlacJob, is_last_window: bool) -> FlacResult:
    view, format, sample, first, count, out = job
    window, wanted = bytes(view), range(first, first + count)
    if format.depth not in (8, 16, 24):
        raise AudioError(
            f"libsndfile cannot read {format.depth}-bit FLAC. Use shardaudio's C extension: "
            "unset SHARDAUDIO_BACKEND, or install a C compiler and reinstall shardaudio."
        )
    frames, end = _whole_frames(window, is_last_window, format, sample, wanted.stop)
    if not frames:
        return 0, sample, _PROBLEM if is_last_window else None
    stop = frames[-1].end_sample
    stream = io.BytesIO(_stream_header(format, frames) + window[:end])
    position = sample
    try:
        with open_in_memory(stream) as file:
            for block in read_blocks(file, stop - sample):
                if out is not None:
                    _copy_wanted_part(block, position, wanted, out)
                position += block.shape[1]
    except soundfile.LibsndfileError:
        return 0, sample, _PROBLEM
    return (end, stop, None) if position == stop else (0, sample, _PROBLEM)


def _whole_frames(
    window: bytes, is_last_window: bool, format: FlacFormat, sample: int, stop: int
) -> tuple[list[Frame], int]:
    """The run of frames that opens the window, up to sample `stop`, and the byte where it ends."""
    frames: list[Frame] = []
    for frame in find_frames(window, window[:2], format):
        if frame.fits and frame.sample == sample and (frames or frame.offset == 0):
            if sample >= stop:
                return frames, frame.offset
            frames.append(frame)
            sample = frame.end_sample
        elif frames and crc16_holds(window[frames[-1].offset : frame.offset]):
            return frames, frame.offset  # A real frame, not chance, and it breaks the run.
    if not frames:
        return frames, 0
    if not is_last_window:
        return frames[:-1], frames[-1].offset
    next_stream = STREAM_START.search(window, frames[-1].offset)
    return frames, next_stream.start() if next_stream else len(window)


def _stream_header(format: FlacFormat, frames: list[Frame]) -> bytes:
    # Unequal block sizes tell libFLAC that frames are numbered by sample.
    sizes = (16, 65535) if format.step == 1 else (format.step, format.step)
    fields = format.sample_rate << 44 | format.channels - 1 << 41 | format.depth - 1 << 36
    fields |= frames[-1].end_sample
    return b"fLaC\x80\x00\x00\x22" + struct.pack(">HH6xQ16x", *sizes, fields)


def _copy_wanted_part(
    block: NDArray[np.float32], position: int, wanted: range, out: NDArray[Any]
) -> None:
    start, stop = max(position, wanted.start), min(position + block.shape[1], wanted.stop)
    if start < stop:
        part = block[:, start - position : stop - position]
        out[:, start - wanted.start : stop - wanted.start] = part
