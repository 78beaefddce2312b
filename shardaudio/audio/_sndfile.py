"""Formats that libsndfile decodes. It returns what it can of a cut file, so we look for cuts."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

import numpy as np
import soundfile

from .._limits import TRUSTED_SAMPLES_PER_BYTE
from ..errors import AudioError
from ._clip import (
    AudioMetaData,
    Clip,
    Samples,
    check_decoded,
    check_finite,
    check_format,
    damaged,
    truncated,
)
from ._containers import check_caf
from ._sndfile_io import MemoryFile, open_in_memory

_BLOCK_FRAMES = 1 << 16
_LEAD_IN_SECONDS = 3  # A codec settles within this after a seek.
_SEEK_FROM_SECONDS = 30
_UNKNOWN_LENGTH = (1 << 63) - 1
_WAVE64_ID = b"\xf3\xac\xd3\x11"  # It follows the name of each chunk.

# A subtype's encoding and bits. In these, every frame stands alone, and seeking is exact.
_PLAIN = {
    "PCM_U8": ("PCM_U", 8),
    "PCM_S8": ("PCM_S", 8),
    "PCM_16": ("PCM_S", 16),
    "PCM_24": ("PCM_S", 24),
    "PCM_32": ("PCM_S", 32),
    "FLOAT": ("PCM_F", 32),
    "DOUBLE": ("PCM_F", 64),
    "ULAW": ("ULAW", 8),
    "ALAW": ("ALAW", 8),
}
_CODED = {"MPEG_LAYER_III": "MP3", "GSM610": "GSM"}

# libsndfile notes a size that passes the end of an AIFF, AU or Wave64 file only in its log.
_SIZE_IN_LOG = re.compile(
    r"^ *(?:SSND|Data Size|riff) *: (\d+) \(should be (-?\d+)\)", re.MULTILINE
)
_PLACEHOLDER_SIZES = 0x7F000000


class SndfileRefusedError(AudioError):
    """libsndfile does not open it. Its reason is only for show: any thread may overwrite that."""


def gsm_frames(size: int) -> int:
    """libsndfile decodes the padding after the last block of 65 bytes as one more block."""
    return max(size, 0) // 65 * 320


def read_blocks(file: MemoryFile, count: int) -> Iterator[Samples]:
    """Up to `count` frames, as [channels, frames] blocks that share one buffer."""
    buffer = np.empty((min(count, _BLOCK_FRAMES), file.channels), np.float32)
    while count > 0 and len(block := file.read(out=buffer[:count])):
        count -= len(block)
        yield block.T


class SndfileClip(Clip):
    def __init__(
        self, data: bytes, num_frames: int | None = None, is_length_exact: bool = False
    ) -> None:
        """For MPEG, libsndfile's length is an estimate, unless the caller knows better."""
        self._data = data = _end_with_audio(_fill_in_sizes(_drop_repeated_headers(data)))
        try:
            with open_in_memory(io.BytesIO(data)) as file:
                self._name, self._is_plain = file.format, file.subtype in _PLAIN
                self._can_seek = file.subtype == "MPEG_LAYER_III"
                check_format(file.samplerate, file.channels)
                _check_is_read_rightly(file, data)
                self._check_log(file.extra_info)
                if num_frames is None:
                    num_frames = self._length(file, is_length_exact)
                coded = _CODED.get(file.subtype, "UNKNOWN"), 0
                encoding, bits = _PLAIN.get(file.subtype, coded)
                self.meta = AudioMetaData(
                    file.samplerate, num_frames, file.channels, bits, encoding
                )
        except soundfile.LibsndfileError as error:
            raise SndfileRefusedError(_refusal(error)) from None

    def _check_log(self, log: str) -> None:
        for stated, held in _SIZE_IN_LOG.findall(log):
            if int(held) < int(stated) < _PLACEHOLDER_SIZES:
                raise truncated(self._name, f"it holds {int(held):,} of {int(stated):,} bytes")
        if self._name == "CAF":
            check_caf(self._data)
        if "truncated file" in log:
            raise truncated(self._name, "it is shorter than its header states")

    def _length(self, file: MemoryFile, is_exact: bool) -> int:
        stated: int = file.frames
        if (file.format, file.subtype) == ("W64", "GSM610"):
            return min(stated, gsm_frames(_wave64_audio_bytes(self._data)))
        is_estimate = not is_exact and file.subtype.startswith("MPEG")
        if not is_estimate and stated * file.channels <= len(self._data) * TRUSTED_SAMPLES_PER_BYTE:
            return stated
        if stated != _UNKNOWN_LENGTH:
            check_decoded(stated * file.channels)
        frames = 0
        for block in read_blocks(file, stated):
            frames += block.shape[1]
            check_decoded(frames * file.channels)
        return frames

    def read_into(self, start: int, out: Samples) -> None:
        self._read_from(start if self._is_plain else 0, start, out)  # A codec's seek is inexact.

    def seek_into(self, start: int, out: Samples) -> None:
        rate = self.meta.sample_rate
        first = start - _LEAD_IN_SECONDS * rate
        if self._can_seek and first >= _SEEK_FROM_SECONDS * rate:
            self._read_from(first, start, out)
        else:
            self.read_into(start, out)

    def _check_opened(self, file: MemoryFile) -> None:
        """For a clip whose `meta` does not come from libsndfile."""

    def _read_from(self, first: int, start: int, out: Samples) -> None:
        if not out.size:
            return
        done = 0
        try:
            with open_in_memory(io.BytesIO(self._data)) as file:
                self._check_opened(file)
                if first:
                    file.seek(first)
                for _ in read_blocks(file, start - first):
                    pass
                if len(out) == 1:  # Mono needs no copy to separate channels.
                    done = len(file.read(out=out.T))
                else:
                    for block in read_blocks(file, out.shape[1]):
                        out[:, done : done + block.shape[1]] = block
                        done += block.shape[1]
        except soundfile.LibsndfileError as error:
            raise AudioError(_refusal(error)) from None
        if done < out.shape[1]:
            raise damaged(
                self._name,
                f"is truncated or damaged: fewer than its {self.meta.num_frames:,} frames decode",
            )
        if self.meta.encoding == "PCM_F":
            check_finite(out)


def _check_is_read_rightly(file: MemoryFile, data: bytes) -> None:
    """What is refused here goes to FFmpeg."""
    if file.subtype.startswith("ALAC") and file.channels > 2:
        raise SndfileRefusedError("libsndfile keeps ALAC's own order of channels.")
    if file.format == "W64":
        fmt = _wave64_format(data)
        if fmt.startswith(b"\xfe\xff") and not fmt.endswith(b"\1\0"):
            raise SndfileRefusedError("libsndfile takes all extensible Wave64 for integers.")


def _wave64_format(data: bytes) -> bytes:
    """WAV's fields, up to the tag that an extensible format holds."""
    at = data.find(b"fmt " + _WAVE64_ID) + 24
    return data[at : at + 26]


def _wave64_audio_bytes(data: bytes) -> int:
    at = data.find(b"data" + _WAVE64_ID)
    return int.from_bytes(data[at + 16 : at + 24], "little") - 24


def _end_with_audio(data: bytes) -> bytes:
    """libsndfile takes the chunks and tags that follow Wave64's audio for samples."""
    if data.startswith(b"riff") and (at := data.find(b"data" + _WAVE64_ID)) > 24:
        end = at + 24 + _wave64_audio_bytes(data)
        if at + 24 < end < len(data):
            return data[:16] + end.to_bytes(8, "little") + data[24:end]
    return data


def _drop_repeated_headers(data: bytes) -> bytes:
    """On a pipe, SoX writes a CAF or Wave64 header twice before the audio, and again after it."""
    is_caf = data.startswith(b"caff")
    if not (is_caf or data.startswith(b"riff")):
        return data
    size = data.find(data[:16], 16, 1 << 16)
    if size < 40 or not data.startswith(b"data", size - (16 if is_caf else 24)):
        return data
    if len(data) < 3 * size or not data.startswith(data[:16], len(data) - size):
        raise truncated("CAF" if is_caf else "W64", "it lacks the header that SoX closes it with")
    header, audio = data[-size:], data[2 * size : -size]
    return header + audio if is_caf else header[:16] + b"\xff" * 8 + header[24:] + audio


def _fill_in_sizes(data: bytes) -> bytes:
    """CAF and Wave64 that went to a pipe have placeholders, which libsndfile refuses."""
    if data.startswith(b"caff") and (at := data.find(b"data" + b"\xff" * 8, 0, 1 << 16)) > 0:
        return data[: at + 4] + (len(data) - at - 12).to_bytes(8, "big") + data[at + 12 :]
    is_piped_wave64 = data.startswith(b"riff") and data[16:24] == b"\xff" * 8
    if is_piped_wave64 and (at := data.find(b"data" + _WAVE64_ID, 0, 1 << 16)) > 24:
        whole, chunk = (size.to_bytes(8, "little") for size in (len(data), len(data) - at))
        return data[:16] + whole + data[24 : at + 16] + chunk + data[at + 24 :]
    return data


def _refusal(error: soundfile.LibsndfileError) -> str:
    return (
        f"the audio is truncated, damaged or of a rare kind (libsndfile: {error.error_string}) "
        "Replace the file from its source, or convert it to FLAC."
    )
