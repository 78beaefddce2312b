"""Turns the values of a sample into the bytes of its members."""

from __future__ import annotations

import numbers
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..audio._encode import FORMATS, StandInWav, encode_audio
from ..audio._probe import open_clip
from ..audio._render import Rendering
from ..audio._source import MemorySource
from ..errors import SampleError, ShardAudioError
from ._names import ADDED_BY_READERS
from ._tar_stream import compressor

_BYTES = (bytes, bytearray, memoryview)


def encode_values(
    sample: Mapping[str, Any], handlers: Mapping[str, Any], bits: int | None
) -> dict[str, Any]:
    """Encode each field by its extension: with one of `handlers`, or else as audio of `bits`."""
    encoded = dict(sample)
    for field, value in sample.items():
        if field.startswith("_"):
            continue
        member = f"{sample.get('__key__', '')}.{field}"
        extension = field.removesuffix(".gz").rpartition(".")[2].lower()
        if isinstance(value, str):
            data = value.encode()
        elif isinstance(value, StandInWav) and extension in FORMATS and extension != "wav":
            data = _encode_clip(_decoded(value), extension, bits, member)
        elif isinstance(value, _BYTES):
            data = bytes(value)
        elif extension in handlers:
            data = handlers[extension](value)
        elif extension in FORMATS:
            data = _encode_clip(value, extension, bits, member)
        else:
            raise SampleError(
                f"no handler found for {extension!r} to encode a {type(value).__name__}. Give "
                f"bytes, or end the field in one of {', '.join(FORMATS)}, json, npy or pth.",
                member=member,
            )
        if field.endswith(".gz"):
            gzip = compressor("gz")
            data = gzip.compress(data) + gzip.flush()
        encoded[field] = data
    return encoded


def _decoded(data: bytes) -> tuple[Any, int]:
    clip, as_stored = open_clip(MemorySource(data)), Rendering()
    return as_stored.render(clip, as_stored.crop(clip.meta, 0)), clip.meta.sample_rate


def _as_array(value: Any) -> Any:
    """A tensor becomes a NumPy array. Anything else stays as it is."""
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _encode_clip(value: Any, format: str, bits: int | None, member: str) -> bytes:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    samples, rate = (_as_array(value[0]), _as_array(value[1])) if is_pair else (None, 0)
    if isinstance(rate, np.ndarray) and not rate.shape:
        rate = rate.item()
    is_rate = isinstance(rate, numbers.Real) and float(rate) > 0 and float(rate).is_integer()
    if not (isinstance(samples, np.ndarray) and is_rate):
        raise SampleError(
            "audio must be bytes, or a pair of a tensor or array and a whole, positive sample "
            "rate, as in (waveform, 16000).",
            member=member,
        )
    try:
        encoded = encode_audio(samples, int(rate), format, bits)
    except ShardAudioError as error:
        error.member = member
        raise
    if encoded.clipped:
        warnings.warn(
            f"{member!r}: {encoded.clipped:,} values beyond [-1, 1] were clipped. Scale the audio "
            "down, or write it as wav without audio_bits, which keeps floats.",
            stacklevel=4,
        )
    if encoded.rate != rate:
        message = f"{format} has no rate of {rate} Hz, so such clips become {encoded.rate} Hz."
        warnings.warn(message, stacklevel=4)
    return encoded.data


def members_of(sample: Mapping[str, Any], keep_meta: bool) -> tuple[str, dict[str, bytes]]:
    """The key and the members of an encoded sample. `keep_meta` keeps fields that start with _."""
    if "__key__" not in sample:
        raise SampleError(f"a sample must contain a __key__. This one has {list(sample)}.")
    members = {}
    for field, value in sample.items():
        is_meta = field.startswith("_")
        if field in ADDED_BY_READERS or (is_meta and not keep_meta):
            continue
        if not isinstance(value, _BYTES) and not (is_meta and isinstance(value, str)):
            raise SampleError(
                f"it is a {type(value).__name__} after encoding. Give bytes, or text for a "
                "field that starts with '_'.",
                member=f"{sample['__key__']}.{field}",
            )
        members[field] = value.encode() if isinstance(value, str) else bytes(value)
    return sample["__key__"], members
