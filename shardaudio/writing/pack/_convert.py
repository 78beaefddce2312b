"""Reads the files of an item, converts its audio, and makes tar blocks. It runs in a worker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..._problems import Problem, warning
from ..._sources import open_source
from ...audio._encode import FORMATS, encode_audio, nearest_rate
from ...audio._probe import clip_names, open_clip
from ...audio._render import Rendering
from ...audio._source import MemorySource, Source
from ...audio._transforms import Excerpt, SomeChannels
from ...corpus._items import Item, Part
from ...errors import AudioError, SampleError, ShardAudioError
from ...formats._keys import KeyRule, Naming
from ...index._members import naming_errors
from ...labels._excerpts import select
from ...storage._access import Options
from ...storage._open import open_url
from ...storage._redact import redact
from .._names import check_names
from .._tar_stream import Headers, encode_sample


class Packed(NamedTuple):
    blocks: bytes
    """Empty if the sample is bad."""
    fields: tuple[str, ...]
    problems: list[Problem]


@dataclass(frozen=True)
class Recipe:
    """What becomes of each sample. Its `repr` is part of the journal's digest."""

    keys: KeyRule
    format: str | None
    sample_rate: int | None
    mono: bool

    @property
    def converts(self) -> bool:
        return bool(self.format or self.sample_rate or self.mono)


def pack_items(items: list[Item], recipe: Recipe, options: Options) -> list[Packed]:
    return [_pack_item(item, recipe, options) for item in items]


def _pack_item(item: Item, recipe: Recipe, options: Options) -> Packed:
    members: dict[str, bytes] = {}
    if item.row is not None:
        has_own_json = any(part.field == "json" for part in item.parts[1:])
        members["meta.json" if has_own_json else "json"] = item.row
    problems: list[Problem] = []
    for part in item.parts:
        shard = item.shard or redact(part.url)
        name = f"{item.key}.{part.field}" if item.shard else None
        try:
            with naming_errors(shard):
                field, data, notes = _pack_part(part, item, recipe, options)
            if field in members:
                raise SampleError(f"its sample would have two {field} members. Remove one of them.")
            check_names(item.key, [field], Naming(recipe.keys))
        except ShardAudioError as error:
            return Packed(b"", (), [Problem.of(error, shard, name)])
        members[field] = data
        problems += [warning(kind, note, shard, name) for kind, note in notes.items()]
    return Packed(encode_sample(item.key, members, Headers()), tuple(members), problems)


def _pack_part(
    part: Part, item: Item, recipe: Recipe, options: Options
) -> tuple[str, bytes, dict[str, str]]:
    """The member's field and bytes, and any warnings by their kind."""
    is_clip = part.field in clip_names(other.field for other in item.parts)
    with open_url(part.url, options) as file:
        if part.offset is not None:
            file.seek(part.offset)
        if not (is_clip and (recipe.converts or item.span)):
            data = file.read(-1 if part.offset is None else part.size)
            return part.field, data, _header_warnings(part.field, data) if is_clip else {}
        if part.offset is not None:
            return _convert(MemorySource(file.read(part.size)), part.field, item, recipe)
        with open_source(file) as source:
            return _convert(source, part.field, item, recipe)


def _header_warnings(field: str, data: bytes) -> dict[str, str]:
    """A copy is made whatever its bytes, but a header that is plainly bad deserves a word."""
    try:
        open_clip(MemorySource(data), field)
    except AudioError as error:
        return {"audio": f"packed as it is, but {Problem.of(error).message}"}
    return {}


def _convert(
    source: Source, field: str, item: Item, recipe: Recipe
) -> tuple[str, bytes, dict[str, str]]:
    clip, (prefix, dot, extension) = open_clip(source, field), field.rpartition(".")
    start, count, is_whole, notes = 0, clip.meta.num_frames, True, {}
    if item.span is not None:
        part = select(item.span.cut, clip.meta, item.span.is_only_cut)
        start, count, is_whole = part.frames.start, len(part.frames), part.is_all_of(clip.meta)
        if part.channels is not None:
            clip = SomeChannels(clip, part.channels)
    meta = clip.meta
    rate = recipe.sample_rate or meta.sample_rate
    keeps_values = rate == meta.sample_rate and not (recipe.mono and meta.num_channels > 1)
    is_as_asked = (
        keeps_values
        and is_whole
        and recipe.format in (None, extension)
        and (recipe.format != "flac" or meta.encoding == "FLAC")
    )
    if is_as_asked:
        return field, source.read(0, source.size), {}
    format = recipe.format or extension
    if not recipe.format and (format not in FORMATS or nearest_rate(format, rate) != rate):
        format = "flac"
    rendering = Rendering(nearest_rate(format, rate), recipe.mono)
    if rendering.rate(meta) != rate:
        notes["resampled"] = (
            f"{format} has no rate of {rate} Hz, so it was resampled to {rendering.rate(meta)} Hz. "
            "Choose the rate with --sample-rate."
        )
    # Floats would round 32-bit integers.
    samples = clip.read_integers(start, count) if format == "wav" and keeps_values else None
    if samples is None:
        samples = rendering.render(Excerpt(clip, start, count), rendering.window(meta, 0, count))
    bits = 16 if meta.bits_per_sample <= 16 else 24 if meta.bits_per_sample <= 24 else None
    encoded = encode_audio(samples, rendering.rate(meta), format, bits)
    if bits is None and format == "flac":
        notes["rounded"] = (
            f"its {meta.bits_per_sample} bits became at most 24. To keep them, use --format wav."
        )
    if encoded.clipped:
        notes["clipped"] = (
            f"{encoded.clipped:,} of its values were beyond full scale, and were clipped. "
            "If that is many, lower its level first."
        )
    return f"{prefix}{dot}{format}", encoded.data, notes
