"""Text and JSON as editors and shells save them."""

from __future__ import annotations

import base64
import json
from typing import Any

import numpy as np

from .._limits import JSON_DEPTH
from .._wording import spell
from ..errors import SampleError

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_decode_json_start = json.JSONDecoder().raw_decode
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def decode_text(data: bytes) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a BOM. No other encoding can be told from its bytes."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise SampleError(
            f"its text is not valid {error.encoding.upper()} at byte {error.start:,}, so it is "
            "damaged or in another encoding, such as Latin-1 or GBK. Convert it to UTF-8 with "
            f"iconv{spell(', or give decode() a handler for it', '')}."
        ) from None


def parse_json(text: str) -> Any:
    """Like `json.loads`, within the limit on nesting."""
    if len(text) > JSON_DEPTH.value and text.count("[") + text.count("{") > JSON_DEPTH.value:
        JSON_DEPTH.check(_depth_of(text), "its JSON is nested {} levels deep", SampleError)
    try:
        if text[:1] == "{":  # Most labels are short, and `loads` spends as long on spaces.
            value, end = _decode_json_start(text)
            if not text[end:].strip(" \r\n"):
                return value
        return json.loads(text)
    except RecursionError:
        raise SampleError(
            "its JSON is nested more deeply than Python can follow. See sys.setrecursionlimit."
        ) from None


def to_json(value: Any) -> bytes:
    """Bytes become base64, and whatever else JSON lacks, such as a date, becomes text."""

    def as_text(other: Any) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    return json.dumps(value, ensure_ascii=False, default=as_text).encode("utf-8", "surrogatepass")


def _depth_of(text: str) -> int:
    data = text.encode("ascii", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(data.translate(_STEPS, _NO_STRUCTURE).split(b'"')[::2])
    return int(np.frombuffer(outside_strings, np.int8).cumsum(dtype=np.int32).max(initial=0))
