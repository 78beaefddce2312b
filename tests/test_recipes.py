"""The programs of docs/recipes.md. tests/notebooks.py runs the one for Whisper."""

import importlib
import itertools
import json
import runpy

import numpy as np
import pytest
import torch
from support.manual import blocks_of
from support.outside import ROOT
from support.resume import resumed, saved

import shardaudio as sa

FOLDER = ROOT / "examples/recipes"
PROGRAMS = ["asr", "speakers", "separation", "music_codec", "long_recordings"]


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.fixture
def data(recipe):
    return recipe("demo_data")


def test_the_page_shows_the_programs_own_code():
    cells = json.loads((ROOT / "examples/6_whisper.ipynb").read_text())["cells"]
    sources = [(FOLDER / f"{name}.py").read_text() for name in PROGRAMS]
    sources.append("\n".join("".join(cell["source"]) for cell in cells))
    blocks = [it.code.strip() for it in blocks_of(ROOT / "docs/recipes.md") if it.language == "py"]
    assert [block for block in blocks if not any(block in source for source in sources)] == []
    assert all(any(block in source for block in blocks) for source in sources)


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_program_runs(name, recipe, capsys):
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) >= 2


def test_the_features_of_speech_repeat_after_a_resume(recipe, data, tmp_path):
    asr, sounds = recipe("asr"), [sa.Shards(make(tmp_path)) for make in (data.noises, data.rooms)]
    loader, later = (sa.WebLoader(asr.make_batches(data.SPEECH, *sounds), steps=9) for _ in "ab")
    batches = iter(loader)
    next(batches)
    again = next(iter(resumed(later, saved(loader))))
    banks, frames = asr.features(next(batches))
    assert banks.equal(asr.features(again)[0])
    assert not banks.equal(asr.features({**again, "__seed__": 0})[0])
    assert banks.isfinite().all()
    assert banks.shape[1:] == (frames.max(), 80)


def test_the_steps_of_the_speech_recipe_do_their_arithmetic(recipe):
    asr, generator = recipe("asr"), torch.Generator().manual_seed(0)
    audio, room, noise = (
        torch.randn(2, n, generator=generator) for n in (30_000, asr.TAPS, 30_000)
    )
    expected = np.convolve(audio[1].double(), room[1].double())[:30_000]
    np.testing.assert_allclose(asr.reverberate(audio, room)[1], expected, atol=1e-3)

    audio[1, 10_000:] = 0
    noisy, lengths = audio.clone(), torch.tensor([30_000, 10_000])
    asr.add_noise(noisy, lengths, torch.tensor([1]), noise[:1], torch.tensor([20.0]))
    assert noisy[0].equal(audio[0])
    assert (noisy - audio)[1].std() / audio[1, :10_000].std() == pytest.approx(0.1, rel=0.01)

    # The mel scale has 1,000 Hz at 1,000 mel, and 8,000 Hz at 2,840.
    tone = torch.sin(torch.arange(1600) * 2 * torch.pi / 16)[None]
    assert abs(asr.filter_banks(tone)[0, 0].argmax() + 1 - 81 * 1000 / 2840) < 1

    masked = asr.spec_augment(torch.ones(1, 100, 80).cumsum(1), torch.tensor([100]), half) == 50.5
    assert masked[0].all(1).nonzero().flatten().tolist() == [49, 50, 51]
    assert masked[0].all(0).nonzero().flatten().tolist() == list(range(34, 47))


def half(*shape):
    return torch.full(shape, 0.5)


def test_speakers_are_balanced_and_come_in_pairs(recipe, data, tmp_path):
    batches = recipe("speakers").make_batches(data.SPEECH, data.speakers(tmp_path))
    classes = torch.cat([batch["classes"] for batch in itertools.islice(batches, 10)])
    assert classes[::2].equal(classes[1::2])
    assert (classes.bincount() / len(classes)).tolist() == pytest.approx([1 / 3] * 3, abs=0.08)


def test_sources_add_up_to_their_mixture(recipe, data, tmp_path):
    batches = list(recipe("separation").make_batches(data.mixtures(tmp_path)))
    assert len(batches) == 3
    for batch in batches:
        torch.testing.assert_close(batch["targets"].sum(1), batch["audio"])


def test_the_codecs_batches_have_one_shape(recipe, data, tmp_path):
    batches = recipe("music_codec").make_batches(data.recordings(tmp_path))
    assert [batch["audio"].shape for batch in batches] == [(12, 2, 44100)] * 2


def test_windows_give_the_timeline_of_the_whole_recording(recipe, data, tmp_path):
    program, shard = recipe("long_recordings"), data.recordings(tmp_path)
    timelines = program.infer(shard, program.loudness)
    assert len(timelines) == 2
    for sample in sa.WebDataset(shard).decode(sa.Audio(mono=True)):
        expected = sample["flac"][0][0].unfold(0, 320, 320).std(1)
        torch.testing.assert_close(torch.tensor(timelines[shard, sample["__key__"]]), expected)
