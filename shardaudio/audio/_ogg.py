"""Opens Ogg files. Opus and Vorbis are read packet by packet, and FFmpeg reads all else."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ._av import AvClip
from ._clip import Clip, Samples, damaged, no_sound
from ._ogg_pages import OggStream, Page, read_links
from ._opus import OpusClip
from ._vorbis import VorbisClip

_OPUS, _VORBIS = b"OpusHead", b"\x01vorbis"
_AUDIO_HEADERS = (_OPUS, _VORBIS, b"\x7fFLAC", b"fLaC", b"Speex   ")


def open_ogg(data: bytes) -> Clip:
    if stream := OggStream.scan(data):
        return _open_stream(stream)
    clips = [_open_stream(OggStream.of_pages(_first_audio(link))) for link in read_links(data)]
    return clips[0] if len(clips) == 1 else _Chain(clips)


def _first_audio(link: list[list[Page]]) -> list[Page]:
    return next((pages for pages in link if pages[0].body.startswith(_AUDIO_HEADERS)), link[0])


def _open_stream(stream: OggStream) -> Clip:
    header = stream.page(0).body
    if header.startswith(_OPUS):
        return OpusClip(stream, header)
    if header.startswith(_VORBIS):
        return VorbisClip(stream, header)
    if header.startswith(_AUDIO_HEADERS):
        return AvClip(stream.data, "Ogg", "ogg")
    raise no_sound("Ogg")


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
