"""Which code decodes FLAC and MP3, and resamples."""

from __future__ import annotations

import functools
import os
import warnings


@functools.cache
def available_backends() -> tuple[str, ...]:
    """Fastest first."""
    try:
        from ._kernel import instruction_sets
    except ImportError:
        return ("soundfile",)
    return (*instruction_sets(), "soundfile")


@functools.cache
def _default_backend() -> str:
    best = available_backends()[0]
    if best == "soundfile":
        warnings.warn(
            "shardaudio's C extension is not built, so it uses the slower 'soundfile' back end. "
            "Install a C compiler and reinstall shardaudio, or set "
            "SHARDAUDIO_BACKEND=soundfile to silence this.",
            stacklevel=2,
        )
    return best


def backend() -> str:
    """Name what decodes FLAC and MP3, and resamples: the fastest here, or SHARDAUDIO_BACKEND.

    Returns:
        "avx512", "avx2" or "portable" for the C extension, or "soundfile" for libsndfile and
        soxr.
    """
    name = os.environ.get("SHARDAUDIO_BACKEND")
    if not name:
        return _default_backend()
    if name not in available_backends():
        raise ValueError(
            f"SHARDAUDIO_BACKEND is {name!r}, but this installation has only "
            f"{', '.join(available_backends())}. Name one of those, or unset it."
        )
    return name
