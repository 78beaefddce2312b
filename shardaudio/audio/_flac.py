"""A FLAC clip: its true length, seeking, and feeding frames to a back end.

A stream that was cut out of a longer one does not number its samples from zero. Inside this
module, sample numbers are those that the frames carry.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from .._importing import importing
from .._limits import TRUSTED_SAMPLES_PER_BYTE
from ..errors import AudioError
from . import _flac_native
from ._backend import backend
from ._clip import AudioMetaData, Clip, check_decoded, damaged, truncated
from ._flac_format import (
    MAX_HEADER_BYTES,
    STREAM_START,
    FlacFormat,
    Frame,
    StreamInfo,
    crc16_holds,
    find_frames,
    parse_first_header,
    read_metadata,
)
from ._flac_native import FlacJob, FlacResult
from ._source import MemorySource, Source
from ._tags import end_before_tags

_WINDOW_BYTES = 8 << 20
_MAX_FRAME_BYTES = 16 << 20  # the most that STREAMINFO can state
_WALK_BYTES = 1 << 19  # The kernel follows headers this far in the time of a guess or two.
_CANDIDATES = 16
_CHECKED_FROM_SAMPLES = 1 << 22


def _is_from_ffmpeg(source: Source, offset: int, info: StreamInfo) -> bool:
    """`ffmpeg -ss ... -c copy` leaves the length of the file that it cut from."""
    return b"Lavf" in source.read(offset + 42, min(info.first_frame_offset - offset - 42, 1 << 20))


@functools.lru_cache(maxsize=64)
def _with_step(format: FlacFormat, step: int) -> FlacFormat:
    return format._replace(step=min(step, 65535))


def _decode_frames(name: str, job: FlacJob, is_last_window: bool, may_skip: bool) -> FlacResult:
    if name != "soundfile":
        return _flac_native.decode_frames(name, job, is_last_window, may_skip)
    with importing:
        from . import _flac_fallback  # Importing libsndfile takes a while.

    return _flac_fallback.decode_frames(job, is_last_window)


def read_together(reads: Sequence[tuple[Clip, int, NDArray[Any]]]) -> list[int]:
    """`read_into` for many clips at once, whose frames then fill the kernel's lanes.

    Returns the indices of those left to do: all but sound FLAC in memory.
    """
    name = backend()
    left, clips = [], []
    jobs: list[FlacJob] = []
    for index, (clip, start, out) in enumerate(reads):
        if type(clip) is FlacClip and clip._is_in_memory and out.size and name != "soundfile":
            first = clip._first.sample + start
            offset, sample, _, _ = clip._seek(first, walks=True)
            window = clip._source.view(offset, clip._source.size)
            jobs.append((window, clip._format, sample, first, out.shape[1], out))
            clips.append((index, clip, offset, first + out.shape[1]))
        else:
            left.append(index)
    results = _flac_native.decode_together(name, jobs) if jobs else ()
    for (index, clip, offset, stop), result in zip(clips, results, strict=True):
        consumed, sample, problem = result
        if problem or sample < stop or clip._has_excess(offset + consumed, sample):
            left.append(index)
    return left


class FlacClip(Clip):
    def __init__(self, source: Source, offset: int = 0) -> None:
        info = read_metadata(source, offset)
        self._source = source
        self._is_in_memory = type(source) is MemorySource
        self._format = info.format
        self._audio_bytes = source.size - info.first_frame_offset
        head = source.read(info.first_frame_offset, MAX_HEADER_BYTES)
        self._sync = head[:2]
        rate, channels, depth, _ = info.format
        self.meta = AudioMetaData(rate, info.total, channels, depth, "FLAC")
        self._first = self._first_frame(info, head)
        self._end_sample = self._first.sample + info.total
        if not self._first.end_sample:
            return

        trusted = self._audio_bytes * TRUSTED_SAMPLES_PER_BYTE
        if self._first.sample and _is_from_ffmpeg(source, offset, info):
            self._measure(0)
        elif not info.total or info.is_provisional:
            self._measure(info.total)
        elif info.total * channels > min(trusted, _CHECKED_FROM_SAMPLES):
            self.check_length()
        if self.meta.num_frames <= 0:
            raise damaged("FLAC", "is damaged: its frames are out of order")
        if self.meta.num_frames * channels > trusted:
            check_decoded(self.meta.num_frames * channels)
            self._decode(backend(), self._first, self._first.sample, self.meta.num_frames, None)

    def _measure(self, guess: int) -> None:
        """Take the length from the last frame, where the header's is only a guess.

        Fewer frames than were guessed may be a cut, unless the encoder itself closed the stream.
        """
        last = self._last_frame()
        held = last.end_sample - self._first.sample
        has_closing_block = last.end_sample - last.sample < self._format.step
        # A WAV stream's placeholder size of 2 or 4 GB is passed on as a length.
        is_placeholder = guess * self._format.channels * -(-self._format.depth // 8) >= 0x7FFF0000
        if held < guess and (self._first.sample or not (has_closing_block or is_placeholder)):
            raise self._wrong_length(last.end_sample)
        self.meta.num_frames, self._end_sample = held, last.end_sample

    def check_length(self) -> None:
        if self.meta.num_frames and (end := self._last_frame().end_sample) != self._end_sample:
            raise self._wrong_length(end)

    def read_into(self, start: int, out: NDArray[Any]) -> None:
        first, count = self._first.sample + start, out.shape[1]
        if not count:
            return self.check_length()
        name = backend()
        if first >= self._first.end_sample:
            # A walk stops at earlier damage, and any seek may meet audio that looks like a header.
            for walks in (True, False) if self._is_in_memory and name != "soundfile" else (False,):
                try:
                    return self._decode(name, self._seek(first, walks), first, count, out, walks)
                except AudioError:
                    pass
        self._decode(name, self._first, first, count, out)

    def _first_frame(self, info: StreamInfo, head: bytes) -> Frame:
        """Also settles what the numbers in frame headers count."""
        offset = info.first_frame_offset
        frame = parse_first_header(head, info.format)
        if frame is None or not frame.fits:
            if not info.total and offset >= end_before_tags(self._source):
                return Frame(offset, 0, 0)
            if len(head) < MAX_HEADER_BYTES:
                raise truncated("FLAC", "it ends before its first frame")
            raise damaged(
                "FLAC", f"is damaged: no frame that fits STREAMINFO is at byte {offset:,}"
            )
        number, size = frame.sample, frame.end_sample - frame.sample
        by_sample = bool(head[1] & 1)
        if not by_sample and info.min_block_size != info.max_block_size:
            # Streams from before the blocking bit existed number samples without saying so.
            second = self._next_frame(offset + 1, self._source.size, range(1, number + size + 1))
            by_sample = second is not None and second.sample == number + size
        if not by_sample:
            step = size if not number else max(size, info.max_block_size)
            self._format = _with_step(info.format, step)
            number *= self._format.step
        return tuple.__new__(Frame, (offset, number, number + size, True))

    def _next_frame(self, start: int, stop: int, samples: range) -> Frame | None:
        """The first frame header in bytes [start, stop) whose sample number is plausible."""
        size = 4096
        while start < stop:
            window = self._source.read(start, min(size, stop - start) + MAX_HEADER_BYTES)
            for frame in find_frames(window, self._sync, self._format):
                if frame.fits and frame.sample in samples and start + frame.offset < stop:
                    return frame._replace(offset=start + frame.offset)
            start += size
            size = min(size * 2, _WINDOW_BYTES)
        return None

    def _last_frame(self) -> Frame:
        """The last header that agrees with STREAMINFO's length or whose frame closes the file."""
        ends = {self._source.size, end_before_tags(self._source)}
        size = 16384
        while True:
            start = max(min(ends) - size, self._first.offset)
            window = self._source.read(start, self._source.size - start)
            candidates = list(find_frames(window, self._sync, self._format))[-_CANDIDATES:]
            for frame in reversed(candidates):
                if frame.fits and frame.end_sample == self._end_sample:
                    return frame
                tails = (window[frame.offset : end - start] for end in ends)
                if any(tail and crc16_holds(tail) for tail in tails):
                    if not frame.fits:
                        raise damaged("FLAC", f"{_flac_native.FORMAT_CHANGE} before its end")
                    return frame
            if (
                len(candidates) == _CANDIDATES
                or start == self._first.offset
                or size > _MAX_FRAME_BYTES
            ):
                raise truncated("FLAC", "it does not end with a whole, undamaged frame")
            size *= 4

    def _seek(self, target: int, walks: bool) -> Frame:
        """A frame shortly before a sample, or within the kernel's walk of it. It needs no table."""
        low, high, high_sample = self._first, self._source.size, self._end_sample
        walk_bytes = _WALK_BYTES if walks else 0
        if target < low.end_sample or high < walk_bytes:
            return low
        for turn in itertools.count(1):
            block, span = low.end_sample - low.sample, high - low.offset
            if span * (target - low.sample) < walk_bytes * (high_sample - low.sample):
                break
            if target < low.end_sample + block or span < MAX_HEADER_BYTES:
                break
            # Halving now and then bounds the search where the bit rate is very uneven.
            share = (target - low.sample - block) / (high_sample - low.sample) if turn % 4 else 0.5
            guess = low.offset + max(1, int(span * share))
            frame = self._next_frame(guess, high, range(low.end_sample, self._end_sample))
            if frame and frame.sample <= target:
                low = frame
            else:
                high, high_sample = guess, frame.sample if frame else high_sample
        return low

    def _decode(
        self,
        name: str,
        frame: Frame,
        first: int,
        count: int,
        out: NDArray[Any] | None,
        may_skip: bool = False,
    ) -> None:
        source, offset, sample, stop = self._source, frame.offset, frame.sample, first + count
        bytes_per_sample = self._audio_bytes / self.meta.num_frames
        slack = 3 * (frame.end_sample - sample)
        least = 4096
        while sample < stop:
            if offset == source.size:
                raise self._wrong_length(sample)
            estimate = int((stop - sample + slack) * bytes_per_sample * 1.1)
            window = source.view(offset, max(least, min(estimate, _WINDOW_BYTES)))
            is_last = offset + len(window) == source.size or least > _MAX_FRAME_BYTES
            job = window, self._format, sample, first, count, out
            consumed, sample, problem = _decode_frames(name, job, is_last, may_skip)
            offset += consumed
            if problem:
                raise damaged("FLAC", f"{problem} at byte {offset:,}")
            if not consumed:
                least = 2 * len(window)
        if self._has_excess(offset, sample):
            raise self._wrong_length(self._end_sample + 1)

    def _has_excess(self, offset: int, sample: int) -> bool:
        """Tags and padding may follow the last frame, but no more audio."""
        if sample != self._end_sample or offset == self._source.size:
            return sample > self._end_sample
        rest = self._source.read(offset, 65536)
        return rest.startswith(self._sync) or bool(STREAM_START.search(rest))

    def _wrong_length(self, end_sample: int) -> AudioError:
        stated = f"the {self.meta.num_frames:,} frames that its header states"
        if end_sample < self._end_sample:
            held = end_sample - self._first.sample
            hint = "as it also does after ffmpeg -t ... -c copy (cut it without -c copy)"
            return truncated("FLAC", f"it holds {held:,} of {stated}, {hint}")
        return damaged("FLAC", f"is damaged, or two files were joined: it holds more than {stated}")
