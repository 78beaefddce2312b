"""What a table's columns are to a sample: its key, its clips, and the rest, which is `meta`."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from ..._limits import JSON_DEPTH, MEMBER_BYTES, NAME_LENGTH
from ...audio._encode import float_wav
from ...audio._probe import extension_of, has_audio_extension
from ...errors import AudioError, SampleError, ShardError
from ...storage._redact import redact
from .._archive import MemberError
from .._keys import ColumnChoice
from .._text import parse_json
from ._cursor import RowCursor, has_row
from ._table import Projection, StoredTable, field_type, is_binary, is_list

_IDS = ("id", "__key__")
_PATHS = ("path", "audio_filepath", "audio_path", "file_path", "file_name", "filename", "file")
_RATES = ("sampling_rate", "sample_rate", "samplerate", "sr")
_SAMPLES = ("audio", "array", "audio_array", "waveform", "wav", "speech", "samples", "signal")
_OF_A_CLIP = frozenset(("bytes", "path", "array", *_RATES))
_SHOWN_ROWS, _SHOWN_CLIPS = 256, 5
_MOST_CHANNELS = 64


def _is_encoded(kind: pa.DataType) -> bool:
    inner = field_type(kind, "bytes")
    return is_binary(kind) or (inner is not None and (is_binary(inner) or inner == pa.null()))


def _is_floats(kind: pa.DataType | None) -> bool:
    """A list of floats, or a list of such for the channels."""
    if kind is None or not is_list(kind):
        return False
    inner = kind.value_type
    return bool(pa.types.is_floating(inner.value_type if is_list(inner) else inner))


def _depth_of(kind: pa.DataType) -> int:
    return 1 + max((_depth_of(kind.field(n).type) for n in range(kind.num_fields)), default=0)


def _features_of(schema: pa.Schema) -> dict[str, str]:
    """What Hugging Face's datasets say that each column holds, or a list of, such as "Audio"."""
    features = {}
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, IndexError):
        text = schema.metadata[b"huggingface"].decode()
        for name, feature in parse_json(text)["info"]["features"].items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            features[name] = str(item.get("_type")) if isinstance(item, dict) else ""
    return features


def _stem_of(path: str) -> str:
    """datasets keeps some paths as chains, such as "zip://a.wav::https://host/all.zip"."""
    base = re.split(r"[/\\]", redact(path.partition("::")[0]))[-1]
    return base.rpartition(".")[0] or base


def _text_of(value: object) -> str:
    if isinstance(value, dict):
        return _stem_of(value["path"]) if isinstance(value.get("path"), str) else ""
    if isinstance(value, float):  # pandas makes floats of integers that have gaps.
        return "" if value != value else str(int(value) if value.is_integer() else value)
    return "" if value is None else value.hex() if isinstance(value, bytes) else str(value)


class ColumnRoles:
    """They are decided from the schema and the file's first rows, so all lanes agree."""

    def __init__(self, table: StoredTable, choice: ColumnChoice) -> None:
        schema, names = table.schema, table.schema.names
        _check_names(names, choice)
        self._types = types = dict(zip(names, schema.types, strict=True))
        depth = max(map(_depth_of, schema.types), default=0)
        JSON_DEPTH.check(depth, "a column is nested {} levels deep", ShardError)
        by_spelling = {name.lower(): name for name in reversed(names)}

        def first_of(known: tuple[str, ...]) -> str | None:
            found = (name if name in types else by_spelling.get(name) for name in known)
            return next((it for it in found if it and not types[it].num_fields), None)

        self._features, self._rate = _features_of(schema), first_of(_RATES)
        self.chosen = [name for name in names if choice.columns is None or name in choice.columns]
        is_audio = functools.cache(functools.partial(self._is_audio, table))
        self.audio = list(filter(is_audio, self.chosen))
        self.audio += self._bare_samples()
        self._is_key_chosen = choice.key_column is not None
        self._id = choice.key_column or first_of(_IDS)
        self._path = first_of(_PATHS)
        # The key is the same whichever columns are read.
        has_path = [name for name in names if field_type(types[name], "path") is not None]
        self._named_clip = next(filter(is_audio, has_path), None)
        self._json = [it for it in self.chosen if self._features.get(it) == "Json"]

        blobs = [it for it in self.chosen if it in self.audio or _is_encoded(types[it])]
        for_key = [self._id, self._path, self._named_clip, self._rate]
        others = [it for it in names if it not in blobs and (it in self.chosen or it in for_key)]
        paths = [it for it in others if it in has_path and it not in self.chosen]
        self.projection = Projection([it for it in others if it not in paths], blobs, paths)
        self._meta = [name for name in self.chosen if name not in self.audio]
        self.has_path = has_path
        self._floats = {name for name in self.audio if _is_floats(types[name])}
        self._lists = {name for name in self.audio if is_list(types[name])} - self._floats
        self._binaries = {name for name in self.audio if is_binary(types[name])}

    def _is_audio(self, table: StoredTable, name: str) -> bool:
        kind = self._types[name]
        kind = kind.value_type if is_list(kind) else kind
        if _is_floats(field_type(kind, "array")):
            return bool(self._rate) or any(field_type(kind, it) is not None for it in _RATES)
        feature = self._features.get(name)
        if feature == "Audio" or name.lower() == "audio" or has_audio_extension(name):
            return _is_encoded(kind) or field_type(kind, "path") is not None
        if not _is_encoded(kind) or feature in ("Image", "Video", "Pdf", "Nifti"):
            return False
        votes = _first_values_are_audio(table, name)
        return 2 * sum(votes) >= len(votes) and (bool(votes) or not is_binary(kind))

    def _bare_samples(self) -> list[str]:
        """Lists of floats beside a column of rates. They may also be embeddings or features."""
        floats = [name for name, kind in self._types.items() if _is_floats(kind) and self._rate]
        named = [name for name in floats if set(_SAMPLES) & set(name.lower().split("_")[-1:])]
        has_clips = any(_is_encoded(kind) for kind in self._types.values()) or self.audio
        found = named or (floats if len(floats) == 1 and not has_clips else [])
        return [name for name in found if name in self.chosen]

    def key_of(self, row: dict[str, Any]) -> str:
        """Empty if the row has neither an id nor a path."""
        key = _text_of(row.get(self._id)) if self._id else ""
        if not key and self._is_key_chosen:
            raise MemberError(f"its {self._id!r} is empty. Pass another column as key_column=.")
        key = key or _text_of(row.get(self._named_clip or ""))
        if not key and isinstance(path := row.get(self._path or ""), str):
            key = _stem_of(path)
        if len(key) > NAME_LENGTH.value:
            NAME_LENGTH.check(len(key), "its key has {} characters", MemberError)
        return key

    def meta_of(self, row: dict[str, Any]) -> dict[str, Any]:
        meta = {name: row[name] for name in self._meta}
        for name in self.audio:
            if isinstance(clip := row[name], dict) and not _OF_A_CLIP.issuperset(clip):
                meta[name] = {it: _plain(clip[it]) for it in clip if it not in _OF_A_CLIP}
        for name in self._json:
            if isinstance(meta.get(name), str):
                with contextlib.suppress(json.JSONDecodeError, SampleError):
                    meta[name] = parse_json(meta[name])
        return meta

    def clips_of(self, row: dict[str, Any], name: str) -> list[tuple[str, bytes]]:
        """The fields and data of the members that an audio column gives. A null gives none."""
        has_several = len(self.audio) > 1
        if name in self._lists:
            clips = [(f"{name}.{number}.", clip) for number, clip in enumerate(row[name] or ())]
        else:
            clips = [(f"{name}." if has_several else "", row[name])]
        path = row.get(self._path or "") if name in self._binaries and not has_several else None
        members = []
        for prefix, clip in clips:
            if not isinstance(clip, dict):
                clip = {"array" if name in self._floats else "bytes": clip, "path": path}
            if data := self._data_of(clip, row, name):
                extension = extension_of(data, str(clip.get("path") or name)) or "audio"
                members.append((prefix + extension, data))
        return members

    def _data_of(self, clip: dict[str, Any], row: dict[str, Any], name: str) -> bytes | None:
        if data := clip.get("bytes"):
            MEMBER_BYTES.check(len(data), "it has {} bytes", MemberError)
            return bytes(data)
        if clip.get("array") is not None:
            rates = [*(clip.get(it) for it in _RATES), row.get(self._rate or "")]
            return _wav_of(clip["array"], next((it for it in rates if it is not None), None), name)
        if path := clip.get("path"):
            raise MemberError(
                f"its column {name!r} has a path, {redact(str(path))[:200]!r}, and no bytes: the "
                "audio was not embedded. Write the dataset again with push_to_hub or save_to_disk, "
                "which embed it, or read the files themselves with shardaudio.Files."
            )
        return None


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _wav_of(array: Any, rate: Any, name: str) -> bytes:
    if type(rate) not in (int, float) or not 0 < rate < 1 << 30 or rate % 1:
        raise MemberError(f"its column {name!r} has floats, but {rate!r} is no sample rate.")
    try:
        samples = np.atleast_2d(np.asarray(array, np.float32))
        if np.isnan(samples).any():
            raise ValueError("it holds nulls or NaN")
        is_by_frame = len(samples) > max(_MOST_CHANNELS, samples.shape[1])
        return float_wav(samples if is_by_frame else samples.T, int(rate))
    except (ValueError, AudioError, OverflowError) as error:
        raise MemberError(f"its column {name!r} is no audio: {error}") from None


def _check_names(names: list[str], choice: ColumnChoice) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ShardError(f"it has two columns {repeated[0]!r}. Write it again with one renamed.")
    asked = {"columns": choice.columns or (), "key_column": filter(None, [choice.key_column])}
    for option, wanted in asked.items():
        if missing := [name for name in wanted if name not in names]:
            raise ShardError(
                f"it has no column {missing[0]!r}. Give {option}= from these: {names[:50]}."
            )


def _first_values_are_audio(table: StoredTable, name: str) -> list[bool]:
    """Images and clips are stored alike, so only their bytes or their paths tell them apart."""
    cursor, votes = RowCursor(table, Projection([], [name], []), 0), list[bool]()
    with contextlib.suppress(ShardError):  # The reader will meet it too.
        for row in range(_SHOWN_ROWS):
            if len(votes) >= _SHOWN_CLIPS or not has_row(table, row):
                break
            cell = cursor.cell(row, name)
            for clip in cell if isinstance(cell, list) else [cell]:
                clip = clip if isinstance(clip, dict) else {"bytes": clip}
                if clip.get("bytes") or clip.get("path"):
                    found = extension_of(clip.get("bytes") or b"", str(clip.get("path") or ""))
                    votes.append(found is not None)
    return votes
