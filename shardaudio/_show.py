"""Shows a sample in a notebook. All of its text reaches the page through `_text`, escaped."""

from __future__ import annotations

import base64
import html
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ._arguments import check_count, check_seconds
from ._sources import open_source
from .audio._clip import Clip, Samples
from .audio._encode import encode_audio, nearest_rate
from .audio._probe import has_audio_extension, looks_like_audio, open_clip
from .audio._render import Rendering
from .decoding._clips import is_decoded, open_field
from .decoding._lazy import LazyAudio, raw_members
from .errors import SampleError, ShardAudioError
from .formats._text import decode_text, parse_json
from .storage._redact import redact

_MOST_CHARACTERS = 2000
_MOST_BYTES = 4 << 20
_WAVEFORM_COLUMNS = 300
_IMAGES = {b"\x89PNG\r\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}
_UNPRINTABLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\ud800-\udfff]")
_CELL = 'style="text-align:left;vertical-align:top"'


class View:
    """What `show` returns. A notebook displays its HTML, and a terminal its `repr`.

    Args:
        rows: Each member's name, its description, and HTML of our own making.
    """

    def __init__(self, rows: list[tuple[str, str, str]]) -> None:
        self._rows = rows

    def __repr__(self) -> str:
        return "\n".join(f"{_printable(name)}: {_printable(text)}" for name, text, _ in self._rows)

    def _repr_html_(self) -> str:
        rows = (
            f"<tr><th {_CELL}>{_text(name)}</th><td {_CELL}>{_text(text)}{media}</td></tr>"
            for name, text, media in self._rows
        )
        return f"<table>{''.join(rows)}</table>"


def show(sample: Any, *, max_seconds: float | None = 30, max_clips: int | None = 4) -> View:
    """Show a sample as a table, with a waveform and a player for each clip.

    Damage is shown, not raised, and nothing is unpickled.

    Args:
        sample: A sample that is encoded or decoded, a tuple of members, a `(tensor, rate)` pair,
            or an audio batch.
        max_seconds: How much of a clip's start its player holds. None is all.
        max_clips: How many clips of a batch are shown. None is all.

    Returns:
        A view for a notebook: end a cell with it, or pass it to `display`. A terminal gets text.
    """
    check_seconds("max_seconds", max_seconds)
    check_count("max_clips", max_clips)
    members = _members(sample, max_clips)
    return View([(name, *_describe(name, value, max_seconds)) for name, value in members])


def _members(sample: Any, max_clips: int | None) -> Iterator[tuple[str, Any]]:
    if isinstance(sample, Mapping):
        if _is_batch(sample):
            yield from _batch_members(sample, max_clips)
        else:
            members = raw_members(sample).items()
            yield from ((str(name), value) for name, value in members if name != "__local_path__")
    elif isinstance(sample, tuple | list) and not is_decoded(sample):
        yield from ((str(number), value) for number, value in enumerate(sample))
    else:
        yield "value", sample


def _is_batch(sample: Mapping[str, Any]) -> bool:
    members = raw_members(sample)
    audio: Any = members.get("audio")
    lengths = members.get("lengths")
    return (
        is_decoded((audio, members.get("sample_rate")))
        and isinstance(lengths, torch.Tensor | np.ndarray)
        and lengths.shape == audio.shape[:1]
    )


def _batch_members(batch: Mapping[str, Any], max_clips: int | None) -> Iterator[tuple[str, Any]]:
    lengths = batch["lengths"].tolist()
    shown = lengths[:max_clips]
    yield "batch", f"{len(shown)} of {len(lengths)} clips, padded to {list(batch['audio'].shape)}"
    for number, length in enumerate(shown):
        for name, values in batch.items():
            if isinstance(values, list) and len(values) == len(lengths):
                yield f"{name}[{number}]", values[number]
        yield f"audio[{number}]", (batch["audio"][number][..., :length], batch["sample_rate"])


def _describe(name: str, value: Any, max_seconds: float | None) -> tuple[str, str]:
    """A member's description, and the HTML of its player or picture."""
    try:
        if hasattr(value, "read"):  # a datapipe's member
            with open_source(value, None) as source:
                if has_audio_extension(name) or looks_like_audio(source.read(0, 512)):
                    return _describe_clip(open_clip(source, name), max_seconds)
                value = source.read(0, source.size)
        if isinstance(value, bytearray | memoryview):
            value = bytes(value)
        is_encoded = isinstance(value, bytes) and (
            has_audio_extension(name.removesuffix(".gz")) or looks_like_audio(value)
        )
        if is_encoded or is_decoded(value) or isinstance(value, LazyAudio):
            return _describe_clip(open_field({name: value}, name), max_seconds)
    except ShardAudioError as error:
        cause = error.__cause__ if isinstance(error.__cause__, ShardAudioError) else error
        return f"Cannot be shown: {' '.join(cause.args)}", ""
    if isinstance(value, bytes):
        return _describe_bytes(name, value)
    if isinstance(value, str):
        return redact(value) if name in ("__url__", "__key__") else value, ""
    return _as_json(value), ""


def _describe_bytes(name: str, data: bytes) -> tuple[str, str]:
    size = f"{len(data):,} bytes"
    if len(data) > _MOST_BYTES:
        return size, ""
    for magic, kind in _IMAGES.items():
        if data.startswith(magic):
            return size, f'<img style="max-height:200px" src="{_data_url(kind, data)}">'
    try:
        text = decode_text(data)
    except SampleError:
        return size, ""
    try:
        return _as_json(parse_json(text)) if name.endswith("json") else text, ""
    except ValueError:
        return text, ""


def _as_json(value: Any) -> str:
    def summary(part: Any) -> str:
        if isinstance(part, torch.Tensor | np.ndarray) and np.prod(part.shape) > 8:
            return f"{part.dtype} {list(part.shape)}"
        return f"{len(part):,} bytes" if isinstance(part, bytes) else repr(part)

    if isinstance(value, dict | list | tuple):
        try:
            return json.dumps(value, ensure_ascii=False, default=summary)
        except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
            pass
    return summary(value)


def _describe_clip(clip: Clip, max_seconds: float | None) -> tuple[str, str]:
    meta = clip.meta
    text = (
        f"{meta.num_frames / meta.sample_rate:.2f} s, {meta.sample_rate:,} Hz, "
        f"{meta.num_channels} channel{'s' * (meta.num_channels > 1)}"
    )
    # Browsers play the rates that MP3 has, and not all play more than two channels.
    rate = nearest_rate("mp3", meta.sample_rate)
    rendering = Rendering(rate, meta.num_channels > 2, max_seconds)
    window = rendering.crop(meta, 0)
    samples = rendering.render(clip, window)
    if not samples.size:
        return text, ""
    peak = float(np.abs(samples).max())
    if not np.isfinite(peak):
        return f"{text}; it holds NaN or infinity", ""
    if window.count < meta.num_frames:
        text += f"; the first {max_seconds:g} s are shown"
    if rendering.mono:
        text += "; mixed down"
    if peak > 1:
        text += f"; turned down from a peak of {peak:.3g}"
        samples /= peak
    sound = _data_url("audio/flac", encode_audio(samples, rate, "flac", 16).data)
    picture = _data_url("image/svg+xml", _waveform(samples).encode())
    return text, f'<img alt="waveform" src="{picture}"><br><audio controls src="{sound}"></audio>'


def _waveform(samples: Samples) -> str:
    starts = np.arange(_WAVEFORM_COLUMNS) * samples.shape[1] // _WAVEFORM_COLUMNS
    tops = 24 - 24 * np.maximum.reduceat(samples.max(axis=0), starts)
    bottoms = 25 - 24 * np.minimum.reduceat(samples.min(axis=0), starts)
    path = "".join(f"M{x}.5 {tops[x]:.0f}V{bottoms[x]:.0f}" for x in range(_WAVEFORM_COLUMNS))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WAVEFORM_COLUMNS}" height="49">'
        f'<path stroke="#1f77b4" d="{path}"/></svg>'
    )


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _printable(text: str) -> str:
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[:_MOST_CHARACTERS]}… ({len(text):,} characters)"
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _text(text: str) -> str:
    """MathJax leaves `pre` alone, so that a label's dollar signs stay text too."""
    return f'<pre style="white-space:pre-wrap;margin:0">{html.escape(_printable(text))}</pre>'
