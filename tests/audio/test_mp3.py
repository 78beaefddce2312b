"""MP3 with Fraunhofer's VBRI header, and in free format. Both are made from plain frames."""

import struct

import numpy as np
import pytest
import torch
from support.ffmpeg import check_like_ffmpeg, recording
from support.outside import shared
from support.sounds import ID3V1, id3v2

import shardaudio as sa

KILOBITS = 128


def frames_of(rate, channels):
    data = recording(f"mp3 -ar {rate} -b:a {KILOBITS}k -write_xing 0 -id3v2_version 0", channels)
    frames, size = [], (144 if rate >= 32000 else 72) * KILOBITS * 1000 // rate
    while data:
        end = size + (data[2] >> 1 & 1)
        frames.append(data[:end])
        data = data[end:]
    return frames


def with_vbri(frames, counts_itself=False):
    size = len(frames[0]) + sum(map(len, frames))
    fields = struct.pack(">HHHIIHHHH", 1, 576, 75, size, len(frames) + counts_itself, 0, 1, 2, 1)
    return [(frames[0][:4] + bytes(32) + b"VBRI" + fields).ljust(len(frames[0]), b"\0"), *frames]


def in_free_format(frames):
    return [frame[:2] + bytes([frame[2] & 0x0F]) + frame[3:] for frame in frames]


@pytest.fixture(params=[(44100, 2), (48000, 1), (22050, 1)], ids=str)
def frames(request):
    return frames_of(*request.param)


@pytest.mark.parametrize("counts_itself", [False, True])
def test_a_vbri_header_adds_no_frame(frames, counts_itself):
    check_like_ffmpeg(b"".join(with_vbri(frames, counts_itself)))


def test_a_cut_is_noticed_after_a_vbri_header_even_between_frames(frames):
    frames = with_vbri(frames)
    for count in (1, 2, len(frames) // 2, len(frames) - 1):
        for rest in (b"", frames[count][:100]):
            with pytest.raises(sa.AudioError, match="truncated"):
                sa.load(b"".join(frames[:count]) + rest)


def test_free_format_has_the_samples_of_the_same_frames_with_a_bit_rate(frames):
    data = b"".join(in_free_format(frames))
    check_like_ffmpeg(data, reference=b"".join(frames))
    assert torch.equal(sa.load(id3v2() + data + ID3V1)[0], sa.load(data)[0])


def test_a_cut_inside_a_free_format_frame_is_noticed(frames):
    frames = in_free_format(frames)
    for count in (1, 2, 3, len(frames) // 2, len(frames) - 1):
        for size in (1, 3, 100, len(frames[count]) - 1):
            # Without two headers, it is not known as MP3.
            with pytest.raises(sa.AudioError, match="truncated" if count > 1 else None):
                sa.load(b"".join(frames[:count]) + frames[count][:size])


def test_isos_free_format_stream_has_its_reference_samples():
    audio = sa.load(shared("data/mp3/l3-he_free.bit"))[0].numpy()
    expected = np.fromfile(shared("data/mp3/l3-he_free.pcm"), "<i2").reshape(-1, len(audio)).T
    assert 0 <= audio.shape[1] - expected.shape[1] <= 1152
    assert np.abs(audio[:, : expected.shape[1]] * 32768 - expected).max() <= 1.5
