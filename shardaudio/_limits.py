"""Bounds on what input can make us allocate or do. docs/formats.md explains each.

They are kept in the environment, which is how they reach other processes. A fork server keeps the
environment that it started with, so a dataset also takes them along to its workers.
"""

from __future__ import annotations

import operator
import os

from ._wording import spell
from .errors import ShardAudioError

TRUSTED_SAMPLES_PER_BYTE = 64
"""A header that claims more audio than this is believed only after the audio has been counted."""

MOST_CHUNKS = 10_000
"""An audio file with more blocks of metadata before its samples is damaged."""

ORDINARY_RATIO = 100
"""Data that unpacks to no more than so many times its stored size is no bomb."""

_LIMITS: dict[str, Limit] = {}


class Limit:
    """One bound. Its variable, if that is set, comes before `default`."""

    def __init__(self, name: str, default: int) -> None:
        self.name = name
        self.variable = f"SHARDAUDIO_MAX_{name.upper()}"
        text = os.environ.get(self.variable) or str(default)
        if not text.isdecimal() or not int(text):
            raise ValueError(f"{self.variable} must be a positive integer, not {text!r}")
        self.value = int(text)
        _LIMITS[name] = self

    def check(self, amount: int, claim: str, kind: type[ShardAudioError]) -> None:
        """`claim` says what is too large, with {} for the amount."""
        if amount > self.value:
            means = spell(f"shardaudio.limits({self.name}=...) or", "the variable")
            raise kind(
                f"{claim.format(f'{amount:,}')}, over the limit of {self.value:,}. Unless that is "
                f"damage or a mistake, raise the limit with {means} {self.variable}."
            )


MEMBER_BYTES = Limit("member_bytes", 8 << 30)
DECOMPRESSED_BYTES = Limit("decompressed_bytes", 256 << 20)
HEADER_BYTES = Limit("header_bytes", 16 << 20)
NAME_LENGTH = Limit("name_length", 16_384)
DECODED_SAMPLES = Limit("decoded_samples", 1 << 31)
CHANNELS = Limit("channels", 256)
SAMPLE_RATE = Limit("sample_rate", 4_000_000)
UPSAMPLING = Limit("upsampling", 256)
JSON_DEPTH = Limit("json_depth", 200)
URLS = Limit("urls", 10_000_000)


def limits(**values: int) -> dict[str, int]:
    """Change limits on what input may cost, here and in processes started later.

    Args:
        **values: New values by name, such as `channels=512`. docs/formats.md lists the names.

    Returns:
        All limits as they were before, so that `limits(**before)` restores them.
    """
    before = {name: limit.value for name, limit in _LIMITS.items()}
    for name, value in values.items():
        if name not in _LIMITS:
            raise TypeError(f"There is no limit {name!r}. The limits are {', '.join(_LIMITS)}.")
        if operator.index(value) < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")
    for name, value in values.items():
        _LIMITS[name].value = int(value)
        os.environ[_LIMITS[name].variable] = str(int(value))
    return before


def check_unpacked(size: int, stored_size: int, kind: type[ShardAudioError]) -> None:
    """For one member that has come out of `stored_size` compressed bytes, or will."""
    MEMBER_BYTES.check(size, "it unpacks to {} bytes or more", kind)
    check_ratio("it", size, stored_size, kind)


def check_ratio(what: str, size: int, stored_size: int, kind: type[ShardAudioError]) -> None:
    if size > ORDINARY_RATIO * stored_size:
        claim = f"{what} unpacks from {stored_size:,} bytes to {{}} or more"
        DECOMPRESSED_BYTES.check(size, f"like a decompression bomb, {claim}", kind)
