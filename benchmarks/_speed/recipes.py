"""The speech recipe of examples/recipes/asr.py, beside the same job done with Lhotse Shar."""

import collections
import functools
import importlib
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest import mock

import lhotse
import lhotse.dataset
import numpy as np
import soxr

import shardaudio as sa

from . import checks, pipelines
from .checks import _require, _require_each
from .corpora import RATE, SHUFFLE_BUFFER, Corpora, Corpus, encode
from .decoders import with_soundfile
from .measure import Contender
from .pipelines import Batch

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples/recipes"))
asr = importlib.import_module("asr")

FACTORS, MAX_SECONDS = [0.9, 1.0, 1.1], 100
LHOTSE, WITH_OUR_STEPS = "Lhotse Shar", "Lhotse Shar, then the recipe's own torch code"
UNEDITED = "the plain buffer"
_STEPS = "add_sounds", "reverberate", "add_noise", "filter_banks", "spec_augment"


def _sped(urls: list[str]) -> Any:
    clips = sa.WebDataset(urls, shardshuffle=False, seed=0).speed(FACTORS)
    return clips.audio_batches(max_seconds=MAX_SECONDS, sample_rate=RATE, mono=True)


def _sped_cuts(fields: dict[str, list[str]]) -> Iterator[lhotse.CutSet]:
    """Sorting a whole buffer is faster than DynamicBucketingSampler, and pads less."""
    lhotse.set_current_audio_backend("LibsndfileBackend")
    draw, cuts = random.Random(0), []
    for cut in lhotse.CutSet.from_shar(fields):
        factor = draw.choice(FACTORS)
        cuts.append(cut if factor == 1 else cut.perturb_speed(factor, affix_id=False))
    cuts.sort(key=lambda cut: cut.duration, reverse=True)
    while cuts:
        rows = max(int(MAX_SECONDS / cuts[0].duration), 1)
        yield lhotse.CutSet(cuts[:rows])
        del cuts[:rows]


def _lhotse_batches(fields: dict[str, list[str]]) -> Iterator[Batch]:
    for cuts in _sped_cuts(fields):
        yield pipelines.pad([(cut.load_audio()[0], cut.label) for cut in cuts])


def _lhotse_recipe(fields: dict[str, list[str]], noises: Corpus, rooms: Corpus) -> Iterator[Batch]:
    """Lhotse's own transforms, with the recipe's settings. Its sounds are held in memory."""
    warnings.simplefilter("ignore")
    reverberate = lhotse.dataset.ReverbWithImpulseResponse(_recordings(rooms), p=0.5)
    noise_cuts = lhotse.CutSet([recording.to_cut() for recording in _recordings(noises)])
    add_noise = lhotse.dataset.CutMix(noise_cuts, p=0.5, pad_to_longest=False)
    options = {"round_to_power_of_two": False, "remove_dc_offset": False, "preemph_coeff": 0.0}
    extractor = lhotse.Fbank(lhotse.FbankConfig(torchaudio_compatible_mel_scale=False, **options))
    filter_banks = lhotse.dataset.OnTheFlyFeatures(extractor, use_batch_extract=False)
    spec_augment = lhotse.dataset.SpecAugment(time_warp_factor=None, num_frame_masks=2, p=1)
    for cuts in _sped_cuts(fields):
        banks, frames = filter_banks(add_noise(reverberate(cuts)))
        yield {"banks": spec_augment(banks), "frames": frames, "json": [c.label for c in cuts]}


@functools.cache
def _recordings(corpus: Corpus) -> list[lhotse.Recording]:
    return [lhotse.Recording.from_bytes(data, str(n)) for n, data in enumerate(corpus.files)]


def _with_features(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        banks, frames = asr.features(batch)
        yield {"banks": banks, "frames": frames, "json": batch["json"]}


def _is_sped(clip: np.ndarray, whole: np.ndarray) -> bool:
    """The two resamplers' filters differ near 8 kHz."""
    factor = min(FACTORS, key=lambda factor: abs(len(whole) / factor - len(clip)))
    expected = soxr.resample(whole, *Fraction(str(factor)).as_integer_ratio())
    common = min(len(clip), len(expected))
    error = np.linalg.norm(clip[:common] - expected[:common]) / np.linalg.norm(expected)
    return abs(len(clip) - len(expected)) <= 1 and error < 0.3


def _check_features(corpus: Corpus, repeats: int, batches: Iterable[Batch]) -> None:
    keys = []
    for batch in batches:
        _require(batch["banks"].shape[2] == 80 and batch["banks"].isfinite().all(), "bad features")
        for frames, label in zip(batch["frames"].tolist(), batch["json"], strict=True):
            keys.append(key := label["id"])
            misses = (abs(100 * corpus.seconds[key] / factor - frames) for factor in FACTORS)
            _require(min(misses) < 3, f"clip {key} has the wrong length")
    _require_each(keys, corpus, repeats)


def speed(corpora: Corpora, repeats: int) -> list[Contender]:
    corpus = corpora.flac
    fields = pipelines.shar_fields(corpus, repeats)
    check = checks.of_batches(corpus, repeats, _is_sped)
    return [
        Contender("shardaudio", _sped(corpus.shards * repeats).__iter__, check),
        Contender(LHOTSE, functools.partial(_lhotse_batches, fields), check),
    ]


def whole_recipe(corpora: Corpora, repeats: int) -> list[Contender]:
    corpus, rng = corpora.flac, np.random.default_rng(0)
    decay = np.logspace(0, -3, RATE // 2)
    responses = [encode(rng.normal(0, 0.1, len(decay)) * decay, RATE, "WAV") for _ in range(16)]
    babble = [np.resize(with_soundfile(data), 30 * RATE) for data in corpus.files[:16]]
    rooms = Corpus(corpus.folder / "rooms", "wav", responses)
    noises = Corpus(corpus.folder / "noises", "flac", [encode(b, RATE, "FLAC") for b in babble])
    sounds = [sa.Shards(each.shards, index_dir=each.folder, workers=1) for each in (noises, rooms)]
    fields = pipelines.shar_fields(corpus, repeats)
    batches = asr.make_batches(corpus.shards * repeats, *sounds)

    def with_our_steps() -> Iterator[Batch]:
        seeded = ({**batch, "__seed__": n} for n, batch in enumerate(_lhotse_batches(fields)))
        return _with_features(asr.add_sounds(batch, *sounds) for batch in seeded)

    _print_shares(lambda: _with_features(batches))
    check = functools.partial(_check_features, corpus, repeats)
    return [
        Contender("shardaudio", lambda: _with_features(batches), check),
        Contender(LHOTSE, functools.partial(_lhotse_recipe, fields, noises, rooms), check),
        Contender(WITH_OUR_STEPS, with_our_steps, check),
    ]


def _print_shares(work: Callable[[], Iterable[Batch]]) -> None:
    seconds: collections.Counter[str] = collections.Counter()

    def timed(name: str, function: Callable[..., Any], *args: Any) -> Any:
        began = time.process_time()
        result = function(*args)
        seconds[name] += time.process_time() - began
        return result

    steps = {name: functools.partial(timed, name, getattr(asr, name)) for name in _STEPS}
    steps["features"] = functools.partial(timed, "features", asr.features)
    next(iter(work()))
    with mock.patch.multiple(asr, **steps):
        timed("all", collections.deque, work(), 1)
    total, features = seconds.pop("all"), seconds.pop("features")
    seconds["shards to sped batches"] = total - features - seconds["add_sounds"]
    seconds["copying rows"] = total - seconds.total()
    shares = ", ".join(f"{name} {each / total:.0%}" for name, each in seconds.most_common())
    print(f"The shares of the speech recipe: {shares}.\n")


def buffers(corpora: Corpora) -> list[Contender]:
    """A window is longer than any clip, so that both hold the same bytes."""
    clips = sa.WebDataset(corpora.one_buffer.shards, shardshuffle=False)
    edited = clips.channels(2).speed([0.9, 1.1]).windows(100).crops(1, 2)
    return [
        Contender(name, samples.shuffle(SHUFFLE_BUFFER, initial=SHUFFLE_BUFFER).__iter__, None)
        for name, samples in (("shardaudio", edited), (UNEDITED, clips))
    ]
