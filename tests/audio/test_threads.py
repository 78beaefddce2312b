"""Decoding in several threads, and in a process that is forked meanwhile."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from support.ffmpeg import recording
from support.sounds import decode, encode, signal

# libsndfile refuses MP3 behind zeros, and only then do we look for its frames.
FILES = [bytes(50) + encode(signal(900), "mp3"), encode(signal(900), "ogg")]

FORK = """
import io, os, signal, sys, threading, shardaudio as sa
data, moment = open(sys.argv[1], "rb").read(), sys.argv[2]
info, reached, forked = sa.info, threading.Event(), threading.Event()

def pause(frame, event, _):
    code = frame.f_code
    if not reached.is_set() and moment in f"{frame.f_globals.get('__name__')}:{code.co_name}":
        reached.set()
        forked.wait(0.3)  # The fork may rightly wait for this thread.

def work():
    sys.setprofile(pause)
    if moment.startswith("soundfile:vio"):
        import soundfile
        soundfile.info(io.BytesIO(data))
    else:
        info(data)

threading.Thread(target=work).start()
assert reached.wait(30)
if not (child := os.fork()):
    signal.alarm(20)
    os._exit(info(data).num_frames < 48000)
forked.set()
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.parametrize(
    ("kind", "moment"),
    [
        ("aiff", "soundfile:vio_"),  # A program's own use of soundfile holds soundfile's lock.
        ("aiff", "_sndfile_io:size"),
        ("aiff", "soundfile:<module>"),
        ("webm", "av.about:<module>"),
        ("webm", "_av:to_floats"),
    ],
)
def test_a_process_forked_while_a_thread_decodes_can_decode(kind, moment, tmp_path):
    (tmp_path / "clip").write_bytes(recording(kind))
    subprocess.run([sys.executable, "-c", FORK, tmp_path / "clip", moment], check=True)


def test_threads_get_what_one_thread_gets():
    files = [*FILES, recording("webm", 1, 900), recording("m4a", 1, 900), recording("opus", 1, 900)]
    expected = [decode(data) for data in files]
    with ThreadPoolExecutor(4) as pool:
        for index, audio in enumerate(pool.map(decode, files * 100)):
            assert np.array_equal(audio, expected[index % len(files)])


def test_libsndfiles_reason_for_a_refusal_decides_nothing(monkeypatch):
    """It has one variable for that, which an open in any other thread clears."""
    expected, init = decode(FILES[0]), soundfile.LibsndfileError.__init__
    monkeypatch.setattr(soundfile.LibsndfileError, "__init__", lambda self, *_, **__: init(self, 0))
    assert np.array_equal(decode(FILES[0]), expected)
