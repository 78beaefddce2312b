"""Holds what a contender produced against what soundfile decodes from the same files."""

import collections
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .corpora import RATE, Corpus
from .decoders import Decoder, with_soundfile
from .pipelines import CROP_SECONDS

Check = Callable[[Iterable[Any]], None]
Match = Callable[[np.ndarray, np.ndarray], bool]


class WrongOutputError(Exception):
    pass


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise WrongOutputError(problem)


def _require_each(keys: list[int], corpus: Corpus, repeats: int) -> None:
    expected = dict.fromkeys(range(len(corpus.files)), repeats)
    _require(collections.Counter(keys) == expected, "clips are missing or repeated")


def is_close(clip: np.ndarray, expected: np.ndarray) -> bool:
    """For resampling: one rounds the length up, another to nearest."""
    common = min(len(clip), len(expected))
    is_as_long = abs(len(clip) - len(expected)) <= 1
    return is_as_long and np.allclose(clip[:common], expected[:common], rtol=0, atol=1e-5)


def is_crop(clip: np.ndarray, expected: np.ndarray) -> bool:
    is_as_long = len(clip) == min(len(expected), CROP_SECONDS * RATE)
    return is_as_long and clip.tobytes() in expected.tobytes()


def of_clips(corpus: Corpus) -> Check:
    def check(clips: Iterable[np.ndarray]) -> None:
        for key, (clip, data) in enumerate(zip(clips, corpus.files, strict=True)):
            is_equal = np.array_equal(clip.squeeze(), with_soundfile(data))
            _require(is_equal and clip.dtype == np.float32, f"clip {key} differs")

    return check


def of_batches(
    corpus: Corpus,
    repeats: int = 1,
    matches: Match = np.array_equal,
    decode: Decoder = with_soundfile,
) -> Check:
    expected = [decode(data) for data in corpus.files]

    def check(batches: Iterable[dict[str, Any]]) -> None:
        keys = []
        for batch in batches:
            labels = batch.get("json") or batch["meta"]
            rows = zip(batch["audio"].numpy(), batch["lengths"], labels, strict=True)
            for row, length, label in rows:
                keys.append(key := int(label["id"]))
                _require(matches(row[:length], expected[key]), f"clip {key} differs")
                _require(not row[length:].any(), f"clip {key} is not padded with zeros")
        _require_each(keys, corpus, repeats)

    return check


def of_samples(corpus: Corpus, repeats: int = 1) -> Check:
    def check(samples: Iterable[dict[str, Any]]) -> None:
        keys = []
        for sample in samples:
            keys.append(key := json.loads(sample["json"])["id"])
            _require(sample[corpus.extension] == corpus.files[key], f"sample {key} differs")
        _require_each(keys, corpus, repeats)

    return check
