"""What a shard holds, from its index or else its headers. No audio is decoded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._problems import Problem
from .._progress import count_bytes
from ..audio._clip import AudioMetaData, NoSoundError
from ..audio._probe import clip_names, has_audio_extension, has_video_extension, open_clip
from ..audio._source import MemorySource, Source, StreamSource
from ..errors import AudioError, ShardAudioError
from ..formats._archive import Archive, MemberError
from ..formats._detect import open_archive
from ..formats._extent import open_member
from ..formats._keys import MemberName, Naming
from ..index._beside import Beside, examine_beside
from ..index._format import rule_of
from ..index._members import address_of, group, naming_errors
from ..index._outdated import is_outdated
from ..storage._access import Options
from ..storage._address import Address
from ..storage._checked import BadCopyError
from ..storage._open import open_url
from ..storage._ranges import Ranges
from ..storage._redact import redact

_WORTH_A_REQUEST_BYTES = 4 << 20


class Field(NamedTuple):
    name: str
    size: int
    audio: AudioMetaData | None


class Listing(NamedTuple):
    samples: list[tuple[str, list[Field]]]
    problems: list[Problem]


def seconds_of(audio: AudioMetaData) -> float:
    return audio.num_frames / audio.sample_rate


def clips_among(fields: list[Field]) -> list[Field]:
    names = clip_names(field.name for field in fields)
    return [field for field in fields if field.name in names]


def list_shard(url: str, options: Options, naming: Naming) -> Listing:
    names: list[MemberName] = []
    fields: list[Field] = []
    problems: list[Problem] = []
    try:
        with naming_errors(url):
            address = address_of(url, options)
            if address and (indexed := _from_index(address, naming)):
                return indexed
            for name, field in _from_headers(url, options, naming, problems):
                names.append(name)
                fields.append(field)
                count_bytes(field.size)
    except ShardAudioError as error:
        problems.append(Problem.of(error))
    groups = group(url, names, naming, problems)
    return Listing([(names[g[0]].key or "", [fields[i] for i in g]) for g in groups], problems)


def _from_index(address: Address, naming: Naming) -> Listing | None:
    """None if there is no right index, and also if a clip is bad: the index does not say why."""
    beside = examine_beside(address)
    if not isinstance(beside, Beside) or not beside.is_current:
        return None
    index = beside.index
    try:
        if index.origin.keys != rule_of(naming) or is_outdated(
            index, address.open(), not address.path
        ):
            return None
        samples = [
            (key, [Field(member.field, member.extent.size, member.audio) for member in members])
            for key, members in index.entries()
        ]
    except BadCopyError:
        return None
    has_all_clips = all(field.audio for _, fields in samples for field in clips_among(fields))
    return Listing(samples, []) if has_all_clips else None


def _from_headers(
    url: str, options: Options, naming: Naming, problems: list[Problem]
) -> Iterator[tuple[MemberName, Field]]:
    with open_url(url, options) as stream, open_archive(stream, redact(url)) as archive:
        can_jump = stream.seekable() and archive.can_seek
        address = address_of(url, options) if can_jump else None
        ranges = address.open() if address else None
        least = 0 if address and address.path else _WORTH_A_REQUEST_BYTES
        for name in archive.members(naming):
            size, audio = 0, None
            try:
                source = _current(archive, ranges, least)
                size = source.size
                if has_audio_extension(name.field):
                    audio = open_clip(source, name.field).meta
            except (MemberError, AudioError) as error:
                if not (isinstance(error, NoSoundError) and has_video_extension(name.field)):
                    problems.append(Problem.of(error, redact(url), name.path))
            yield name, Field(name.field, size, audio)


def _current(archive: Archive, ranges: Ranges | None, least: int) -> Source:
    """Of a stored member of `least` bytes or more, only what a parser asks for is read."""
    if ranges is not None:
        extent = archive.locate()
        if extent is not None and not extent.method and extent.size >= least:
            return StreamSource(open_member(ranges, extent), extent.size)
    return MemorySource(archive.read())
