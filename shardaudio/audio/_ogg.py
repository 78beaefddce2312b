"""Opens Ogg files. libsndfile decodes Vorbis and Opus, and FFmpeg all else."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from ._av import AvClip
from ._clip import Clip, Samples, damaged, no_sound
from ._ogg_pages import VORBIS_POSITIONS, Page, read_links
from ._opus import count_from_zero
from ._sndfile import SndfileClip, SndfileRefusedError

_OPUS, _VORBIS = b"OpusHead", b"\x01vorbis"
_AUDIO_HEADERS = (_OPUS, _VORBIS, b"\x7fFLAC", b"fLaC", b"Speex   ")
_VORBIS_HEADER_PACKETS = 3
_LATE_START = 1 << 30


def open_ogg(data: bytes) -> Clip:
    clips = [_open_stream(_first_audio(link)) for link in read_links(data)]
    return clips[0] if len(clips) == 1 else _Chain(clips)


def _first_audio(link: list[list[Page]]) -> list[Page]:
    for stream in link:
        if stream[0].body.startswith(_AUDIO_HEADERS):
            return stream
    raise no_sound("Ogg")


def _open_stream(pages: list[Page]) -> Clip:
    header = pages[0].body
    is_opus = header.startswith(_OPUS)
    if is_opus:
        pages = count_from_zero(pages)
    if is_opus or (header.startswith(_VORBIS) and _has_exact_positions(pages)):
        with contextlib.suppress(SndfileRefusedError):
            clip = SndfileClip(_join(pages if is_opus else _start_above_zero(pages)))
            if not is_opus or header[18] == 1:  # Opus's other mappings name no loudspeakers.
                clip.channel_order = VORBIS_POSITIONS.get(clip.meta.num_channels)
            return clip
    return AvClip(_join(pages), "Ogg", "ogg")


def _join(pages: list[Page]) -> bytes:
    return b"".join(page.to_bytes() for page in pages)


def _start_above_zero(pages: list[Page]) -> list[Page]:
    """Vorbis that was cut may start below zero. libsndfile then drops as much from its end."""
    packets = itertools.accumulate(len(page.sizes) - page.sizes.count(255) for page in pages)
    timed = [
        count > _VORBIS_HEADER_PACKETS and page.granule != -1 and page.granule < 1 << 62
        for count, page in zip(packets, pages, strict=True)
    ]
    if sum(timed) < 2:  # The position of a lone page tells only where the audio ends.
        return pages
    return [
        page._replace(granule=page.granule + _LATE_START) if is_timed else page
        for page, is_timed in zip(pages, timed, strict=True)
    ]


def _has_exact_positions(pages: list[Page]) -> bool:
    """Vorbis advances by quarters of its short block. A copy from WebM has rounded positions."""
    step = max((1 << (int.from_bytes(pages[0].body[28:29], "big") & 15)) // 4, 1)
    return all(page.granule == -1 or page.granule % step == 0 for page in pages[:-1])


class _Chain(Clip):
    def __init__(self, links: list[Clip]) -> None:
        formats = {(link.meta.sample_rate, link.meta.num_channels) for link in links}
        if len(formats) > 1:
            listed = " and ".join(f"{count} at {rate} Hz" for rate, count in sorted(formats)[:2])
            raise damaged("Ogg", f"is a chain of files whose channels or rates differ: {listed}")
        self._links = links
        frames = sum(link.meta.num_frames for link in links)
        self.meta = dataclasses.replace(links[0].meta, num_frames=frames)

    def read_into(self, start: int, out: Samples) -> None:
        for link, offset, part in self._parts(start, out):
            link.read_into(offset, part)

    def seek_into(self, start: int, out: Samples) -> None:
        for link, offset, part in self._parts(start, out):
            link.seek_into(offset, part)

    def shrink(self) -> None:
        for link in self._links:
            link.shrink()

    def _parts(self, start: int, out: Samples) -> Iterator[tuple[Clip, int, Samples]]:
        for link in self._links:
            count = min(link.meta.num_frames - start, out.shape[1])
            if count > 0:
                yield link, start, out[:, :count]
                out = out[:, count:]
            start = max(start - link.meta.num_frames, 0)
