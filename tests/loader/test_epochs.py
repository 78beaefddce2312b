"""Epochs, `steps=` and `stats`, on ranks that run in turn."""

import itertools
import time
from collections import Counter

import pytest
import torch
from support.resume import plain, resumed, saved
from support.shards import batch_keys, keys_of, tar_bytes, write
from torch.utils.data import DataLoader

import shardaudio as sa


def job(urls, **options):
    return sa.WebDataset(urls, shardshuffle=100, **options).shuffle(6).audio_batches(3)


@pytest.mark.parametrize("workers", [0, 2])
def test_steps_cuts_one_stream_and_the_rest_carries_over(workers, corpus):
    whole = batch_keys(sa.WebLoader(job(corpus[0]), num_workers=workers, steps=40))
    loader = sa.WebLoader(job(corpus[0]), num_workers=workers, steps=8)
    assert len(loader) == 8
    assert [key for _ in range(5) for key in batch_keys(loader)] == whole
    assert sorted(whole[:40]) == sorted(whole[40:80]) == corpus[1]
    assert whole[:40] != whole[40:80]


def test_under_steps_a_break_or_set_epoch_loses_nothing(corpus):
    whole = batch_keys(sa.WebLoader(job(corpus[0]), steps=15))
    loader, keys = sa.WebLoader(job(corpus[0]), steps=6), []
    for epoch, count in enumerate([6, 3, 6]):
        loader.set_epoch(epoch)
        keys += batch_keys(itertools.islice(loader, count))
    assert keys == whole


def test_without_steps_a_break_ends_the_epoch(corpus):
    loader, other = (sa.WebLoader(job(corpus[0])) for _ in range(2))
    next(iter(loader))
    other.set_epoch(1)
    assert batch_keys(loader) == batch_keys(other)


def test_set_epoch_keeps_a_loaded_position_only_in_its_own_epoch(corpus):
    loader = sa.WebLoader(job(corpus[0]))
    loader.set_epoch(2)
    batches = iter(loader)
    next(batches)
    state, rest = saved(loader), batch_keys(batches)
    for epoch, expected in (2, rest), (3, batch_keys(loader)):
        again = resumed(sa.WebLoader(job(corpus[0])), state)
        again.set_epoch(epoch)
        assert batch_keys(again) == expected


def test_steps_hold_on_a_rank_whose_own_shards_are_all_filtered_out(corpus):
    for rank in range(3):
        samples = sa.WebDataset(corpus[0], rank=rank, world_size=3)
        few = samples.select(lambda sample: sample["__key__"] < "c005").audio_batches(2)
        assert len(list(sa.WebLoader(few, steps=7))) == 7


def test_under_steps_uneven_hands_do_not_favour_some_samples(corpus):
    counts = Counter()
    for rank in range(2):
        samples = sa.WebDataset(corpus[0], rank=rank, world_size=2)
        counts.update(keys_of(sa.WebLoader(samples, batch_size=None, steps=200)))
    assert counts == dict.fromkeys(corpus[1], 10)


def test_several_ranks_without_steps_or_even_warn_once(corpus):
    loader = sa.WebLoader(job(corpus[0], rank=0, world_size=2))
    with pytest.warns(UserWarning, match="steps=N") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


def test_shuffled_shards_are_read_in_turn(corpus):
    def switches(**options):
        urls = [sample["__url__"] for sample in sa.WebDataset(corpus[0], seed=0, **options)]
        return sum(a != b for a, b in itertools.pairwise(urls))

    assert switches() == switches(shardshuffle=100, interleave=1) == 4
    assert switches(shardshuffle=100) > 20


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"steps": 5}, {"resampled": True}])
def test_a_handler_that_drops_everything_ends_in_an_error(options, workers, tmp_path):
    members = [(f"{n}.flac", b"no audio") for n in range(300)]
    urls = [write(tmp_path / f"{n}.tar", tar_bytes(members)) for n in range(2)]
    samples = sa.WebDataset(urls, resampled=options.get("resampled", False))
    batches = samples.audio_batches(4, handler=sa.ignore_and_continue)
    with pytest.raises(sa.SampleError, match=r"all were dropped.*DecodingError"):
        list(sa.WebLoader(batches, num_workers=workers, steps=options.get("steps")))


def test_a_filter_that_drops_everything_does_not_spin_under_steps(corpus):
    with pytest.raises(sa.SampleError, match="filters"):
        list(sa.WebLoader(sa.WebDataset(corpus[0]).select(lambda _: False), steps=5))


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_are_summed_over_workers(workers, corpus):
    loader = sa.WebLoader(job(corpus[0]), num_workers=workers)
    batches = list(loader)
    frames = sum(label["frames"] for batch in batches for label in batch["json"])
    sizes = [len(s["flac"]) + len(s["json"]) for s in sa.WebDataset(corpus[0])]
    stats = loader.stats
    assert (stats["samples"], stats["bytes"], stats["skipped"]) == (40, sum(sizes), 0)
    assert stats["audio_hours"] == pytest.approx(frames / 16000 / 3600)
    assert stats["padding"] == pytest.approx(1 - frames / sum(b["audio"].numel() for b in batches))
    assert all(0 < stats[share] <= 1 for share in ("reading", "decoding", "waiting"))


def test_waiting_tells_a_starved_model_from_a_fed_one(corpus, monkeypatch):
    seconds = []  # The clock moves only by these.
    monkeypatch.setattr(time, "perf_counter", lambda: sum(seconds))
    loader = sa.WebLoader(job(corpus[0]).map(lambda batch: seconds.append(3) or batch))
    for step_seconds in 1, 27:
        for number, _ in enumerate(loader, 1):
            waited, worked = 3 * number, step_seconds * (number - 1)
            assert loader.stats["waiting"] == waited / (waited + worked)
            seconds.append(step_seconds)


LOADERS = {
    "ours": lambda dataset, workers: sa.WebLoader(dataset, batch_size=None, num_workers=workers),
    "stock": lambda dataset, workers: DataLoader(dataset, batch_size=None, num_workers=workers),
}


def with_noise(sample):
    return {**sample, "noise": torch.rand(()).item()}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_new_loader_for_each_epoch_gives_new_orders_crops_and_noise(kind, workers, corpus):
    clips = sa.WebDataset(corpus[0], shardshuffle=100, seed=1).shuffle(10)
    batches = clips.audio_batches(1, mono=True, crop_seconds=0.01).map(with_noise)

    def epoch():
        read = list(LOADERS[kind](batches, workers))
        crops = {batch["__key__"][0]: plain(batch["audio"]) for batch in read}
        return batch_keys(read), crops, {batch["noise"] for batch in read}

    (keys, crops, noise), (later_keys, later_crops, later_noise) = epoch(), epoch()
    assert sorted(keys) == sorted(later_keys) == corpus[1]
    assert keys != later_keys
    assert sum(crops[key] == later_crops[key] for key in keys) < 3
    assert not noise & later_noise

    named = [batches.set_epoch(5) or epoch()[:2] for _ in range(2)]
    assert named[0] == named[1]


@pytest.mark.parametrize("kind", LOADERS)
def test_resampled_epochs_under_new_loaders_cover_the_corpus(kind, corpus):
    clips = sa.WebDataset(corpus[0], resampled=True, seed=1).with_epoch(12)
    seen = {key for _ in range(20) for key in keys_of(LOADERS[kind](clips, 0))}
    assert len(seen) > 35
