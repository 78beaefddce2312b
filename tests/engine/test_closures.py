"""Lambdas and closures reach workers, however those are started."""

import copy
import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import soxr
from support.shards import tar_bytes, write
from support.sounds import encode, reference, signal

import shardaudio as sa
from shardaudio.engine._closures import portable

METHODS = ["fork", "forkserver", "spawn"]
TEXTS = ["a", "bad", "cab", "face", "z"]
CLIPS = [encode(signal(4800 * (n + 1), seed=n), "mp3", 48000) for n in range(5)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    members = []
    for n, (clip, text) in enumerate(zip(CLIPS, TEXTS, strict=True)):
        members += [(f"k{n}.mp3", clip), (f"k{n}.txt", text.encode())]
    url = write(tmp_path_factory.mktemp("closures") / "s.tar", tar_bytes(members))
    command = [sys.executable, Path(__file__).with_name("closures_job.py"), url, *METHODS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_mp3_is_filtered_resampled_and_tokenised_under_every_start_method(results):
    expected = []
    for n in (1, 2, 3):
        loudness = abs(soxr.resample(reference(CLIPS[n])[0], 48000, 16000)).sum()
        tokens = [ord(letter) - ord("a") for letter in TEXTS[n]]
        expected.append([f"k{n}", 1600 * (n + 1), 16000, pytest.approx(loudness, 1e-3), tokens])
    for method in METHODS:
        found = results[method]
        if method != "spawn":
            assert found.pop("loaded Shards") == list(map(len, TEXTS))
        assert len(found) >= 7
        assert found == dict.fromkeys(found, expected), method
    assert "local object" in results["webdataset"]


def test_a_closure_may_refer_to_its_own_pipeline(corpus):
    ds = sa.WebDataset(corpus[0], shardshuffle=False)
    ds.append(lambda samples: (len(ds.pipeline) for _ in samples))
    clone = pickle.loads(pickle.dumps(ds))
    clone.append(lambda samples: samples)
    assert set(clone) == {len(ds.pipeline) + 1}


def test_copies_keep_the_very_functions():
    function = portable(lambda: 1)
    assert copy.copy(function).__wrapped__ is copy.deepcopy(function).__wrapped__


def test_a_closure_keeps_sharing_memory_with_its_parent():
    counter = multiprocessing.get_context("forkserver").Value("i", 0)

    def count():
        counter.value += 1

    child = multiprocessing.get_context("forkserver").Process(target=portable(count))
    child.start()
    child.join()
    assert counter.value == 1


def test_a_function_from_a_notebook_needs_no_importable_home(monkeypatch):
    main = sys.modules["__main__"]
    space = {"__name__": "__main__"}
    exec("STEP = 3\ndef add(n): return n + STEP", space)
    monkeypatch.setattr(main, "add", space["add"], raising=False)
    data = pickle.dumps(portable(main.add))
    monkeypatch.delattr(main, "add")
    assert pickle.loads(data)(1) == 4


def test_what_no_pickler_can_carry_is_still_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="lock"):
        pickle.dumps(portable(lambda: lock))
