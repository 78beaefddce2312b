"""AAC and ALAC in MP4, where the header lists packets of one length.

The first and the last few packets then tell how long the clip is, with FFmpeg's own trimming, and a
packet's time tells which frames it holds. All other MP4 is decoded whole, as an `AvClip`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._limits import TRUSTED_SAMPLES_PER_BYTE
from ..errors import AudioError
from ._av import AvClip, decode_track, is_one_of_many, open_track
from ._clip import AudioMetaData, Clip, Samples, check_finite, damaged

if TYPE_CHECKING:
    from av import AudioStream, Packet
    from av.container import InputContainer

_LEAST_PACKETS = 32  # Fewer are decoded sooner than probed.
_PROBED_PACKETS = 4
_LEAD_IN_PACKETS = 2
_MOST_SEEKS = 16
_PLAIN_AAC = "LC", 1024  # The other profiles carry more from packet to packet.


def open_mp4(data: bytes) -> Clip:
    with contextlib.suppress(AudioError, struct.error):  # A whole decode names the damage.
        if (ticks := _packet_ticks(memoryview(data))) and (clip := _probe(data, ticks)):
            return clip
    return AvClip(data, "MP4", "mp4")


def _boxes(data: memoryview, path: bytes) -> Iterator[memoryview]:
    """The bodies of the boxes at a path such as b"moov/trak"."""
    (name, _, rest), offset = path.partition(b"/"), 0
    while offset + 8 <= len(data):
        (size, kind), body = struct.unpack_from(">I4s", data, offset), offset + 8
        if size == 1:
            (size,), body = struct.unpack_from(">Q", data, body), body + 8
        end = offset + size if size else len(data)
        if kind == name:
            yield from _boxes(data[body:end], rest) if rest else [data[body:end]]
        offset = max(end, body)


def _packet_ticks(data: memoryview) -> int:
    """How long each packet of the first sound track lasts, but for the last. 0 if not so simple."""
    if any(_boxes(data, b"moov/mvex")):  # Fragments have tables of their own.
        return 0
    for track in _boxes(data, b"moov/trak"):
        if not any(bytes(box[8:12]) == b"soun" for box in _boxes(track, b"mdia/hdlr")):
            continue
        lists = (*_boxes(track, b"edts/elst"), *_boxes(track, b"mdia/minf/stbl/stsd"))
        if any(int.from_bytes(box[4:8], "big") > 1 for box in lists):
            return 0
        for box in _boxes(track, b"mdia/minf/stbl/stts"):
            runs = list(struct.iter_unpack(">II", box[8:]))
            if sum(count for count, _ in runs) < _LEAST_PACKETS:
                return 0
            lengths = {ticks for _, ticks in (runs[:-1] if runs[-1][0] == 1 else runs)}
            return int(lengths.pop()) if len(lengths) == 1 else 0
        break
    return 0


class _Layout(NamedTuple):
    """A packet lasts `ticks` of the track's clock and holds `frames`. That of `time` starts at the
    frame `position`, which is past all that FFmpeg trims from the start.
    """

    ticks: int
    frames: int
    time: int
    position: int

    def time_of(self, frame: int) -> int:
        """Of the packet that holds it."""
        return self.time + (frame - self.position) // self.frames * self.ticks

    def position_of(self, packet: Packet[Any]) -> int:
        return self.position + (_time(packet) - self.time) // self.ticks * self.frames


def _time(packet: Packet[Any]) -> int:
    """The empty packet that ends a track has none."""
    return sys.maxsize if packet.pts is None else packet.pts


def _packets(container: InputContainer, stream: AudioStream, stop: int) -> Iterator[Packet[Any]]:
    """From where the container stands to the time `stop`."""
    return itertools.takewhile(lambda packet: _time(packet) < stop, container.demux(stream))


def _decode(stream: AudioStream, packets: Iterable[Packet[Any]]) -> tuple[Samples, AudioMetaData]:
    return decode_track(stream, packets, "MP4", "mp4")


def _probe(data: bytes, ticks: int) -> Mp4Clip | None:
    with open_track(data, "MP4", "mp4") as (container, stream):
        codec = stream.codec_context.codec.canonical_name
        if codec not in ("aac", "alac") or stream.start_time is None or not stream.duration:
            return None
        head = list(_packets(container, stream, stream.start_time + _PROBED_PACKETS * ticks))
        meta = _decode(stream, head)[1]
        end = stream.start_time + stream.duration
        container.seek(end - _PROBED_PACKETS * ticks, stream=stream)
        tail = list(container.demux(stream))
        if len(tail) < _PROBED_PACKETS or _time(tail[0]) <= _time(head[-1]):
            return None
        frames = _decode(stream, tail[:1])[1].num_frames
        rest = _decode(stream, tail[1:])[1]
        if (
            frames != ticks * meta.sample_rate * (stream.time_base or 0)
            or dataclasses.replace(rest, num_frames=meta.num_frames) != meta
        ):
            return None
        layout = _Layout(ticks, frames, _time(head[-1]) + ticks, meta.num_frames)
        meta.num_frames = layout.position_of(tail[1]) + rest.num_frames
        if meta.num_frames * meta.num_channels > len(data) * TRUSTED_SAMPLES_PER_BYTE:
            return None
        can_seek = codec == "alac" or (stream.codec_context.profile, frames) == _PLAIN_AAC
        return Mp4Clip(data, meta, layout, can_seek)


class Mp4Clip(Clip):
    """Every read gives exactly the samples of a whole decode, by the cheapest way that does."""

    def __init__(self, data: bytes, meta: AudioMetaData, layout: _Layout, can_seek: bool) -> None:
        self._data, self.meta, self._layout, self._can_seek = data, meta, layout, can_seek
        self._reads = 0
        self._samples: Samples | None = None
        self._lock = threading.Lock()

    def read_into(self, start: int, out: Samples) -> None:
        if out.size:
            out[:] = self._read(start, start + out.shape[1])
            check_finite(out)

    def shrink(self) -> None:
        self._samples = None

    def _read(self, start: int, stop: int) -> Samples:
        """Each read parses the whole header, so the many segments of a recording share a decode."""
        self._reads += 1
        may_seek = self._can_seek and self._reads <= _MOST_SEEKS and self._samples is None
        if may_seek and (window := self._seek(start, stop)) is not None:
            return window
        shares = self._reads > 1 and is_one_of_many(range(start, stop), self.meta)
        if self._samples is None and not shares:
            return self._from_start(stop)[:, start:stop]
        with self._lock:
            if (samples := self._samples) is None:
                samples = self._samples = self._from_start(self.meta.num_frames)
        return samples[:, start:stop]

    def _from_start(self, stop: int) -> Samples:
        is_whole = stop == self.meta.num_frames
        with open_track(self._data, "MP4", "mp4") as (container, stream):
            end = self._layout.time_of(stop) + self._layout.ticks
            packets = container.demux(stream) if is_whole else _packets(container, stream, end)
            samples = _decode(stream, packets)[0]
        channels, frames = samples.shape
        if channels != self.meta.num_channels or frames < stop or (is_whole and frames > stop):
            problem = f"it does not decode to the {self.meta.num_frames:,} frames that it lists"
            raise damaged("MP4", f"is truncated or damaged: {problem}")
        return samples

    def _seek(self, start: int, stop: int) -> Samples | None:
        """None where that saves little, or would change the samples.

        AAC may replace bands by noise, whose values depend on all the packets before. Just then
        do the same packets give other samples the second time.
        """
        layout = self._layout
        first = layout.time_of(start) - _LEAD_IN_PACKETS * layout.ticks
        if first < layout.time or start < stop - start:
            return None
        with open_track(self._data, "MP4", "mp4") as (container, stream):
            container.seek(first, stream=stream)
            packets = list(_packets(container, stream, layout.time_of(stop - 1) + layout.ticks))
            if not packets or _time(packets[0]) != first:
                return None
            offset = layout.position_of(packets[0])
            once, again = (
                _decode(stream, packets)[0][:, start - offset : stop - offset] for _ in range(2)
            )
        is_whole = once.shape == (self.meta.num_channels, stop - start)
        return once if is_whole and np.array_equal(once, again) else None
