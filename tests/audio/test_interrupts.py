"""What a signal's handler raises reaches the caller, also from inside libsndfile's callbacks."""

import sys

import pytest
from support.sounds import FORMATS, encode, signal

import shardaudio as sa
from shardaudio.audio._encode import encode_audio

SAMPLES = signal(24000, 2)
MOST_POINTS = 150


def calls_of(work, interrupt_at=None):
    """Python runs a handler as a function starts. So does this, but at a chosen one."""
    count = 0

    def on_event(frame, event, _):
        nonlocal count
        is_final = "__del__" in (frame.f_code.co_name, frame.f_back and frame.f_back.f_code.co_name)
        if event == "call" and not is_final and "soundfile" in frame.f_back.f_code.co_filename:
            count += 1
            if count == interrupt_at:
                raise KeyboardInterrupt

    sys.setprofile(on_event)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def check_every_interrupt_is_raised(work):
    work()
    calls = min(calls_of(work), calls_of(work))
    assert calls > 20
    for point in range(1, calls + 1, -(-calls // MOST_POINTS)):
        with pytest.raises(KeyboardInterrupt):
            calls_of(work, point)


@pytest.mark.parametrize("extension", sorted(FORMATS.keys() - {"wav", "ogg", "opus"}))
def test_an_interrupted_decode_is_not_taken_for_damage(extension, monkeypatch):
    monkeypatch.setenv("SHARDAUDIO_BACKEND", "soundfile")
    data = encode(SAMPLES, extension)
    check_every_interrupt_is_raised(lambda: sa.load(data))


@pytest.mark.parametrize("extension", ["flac", "mp3", "ogg", "opus"])
def test_an_interrupted_encode_gives_no_file(extension):
    check_every_interrupt_is_raised(lambda: encode_audio(SAMPLES[:, :4000], 16000, extension))
