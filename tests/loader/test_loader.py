"""Real worker processes and ranks, under our loader, webdataset's and torch's."""

import json
import multiprocessing
import subprocess
import sys
import tarfile
import traceback

import numpy as np
import pytest
import torch
import webdataset
from support.shards import batch_keys, clip_members, keys_of, tar_bytes, write
from support.sounds import signal
from torch.utils.data import DataLoader, get_worker_info

import shardaudio as sa

LOADERS = pytest.mark.parametrize("loader", [sa.WebLoader, webdataset.WebLoader, DataLoader])


def job(urls, **options):
    samples = sa.WebDataset(urls, shardshuffle=100, **options).shuffle(1000)
    return samples.audio_batches(max_seconds=0.8, sample_rate=16000, mono=True)


@LOADERS
@pytest.mark.parametrize("workers", [0, 2, 7])
def test_the_main_job_gives_each_clip_once_and_exact(loader, workers, corpus):
    urls, keys = corpus
    batches = list(loader(job(urls), batch_size=None, num_workers=workers))
    assert sorted(batch_keys(batches)) == keys
    for batch in batches:
        for row, label in zip(batch["audio"], batch["json"], strict=True):
            clip = signal(label["frames"], 1, label["seed"])[0]
            assert np.array_equal(row, np.pad(clip, (0, len(row) - len(clip))))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_epochs_differ_and_do_not_depend_on_how_workers_start(method, corpus):
    def epochs(**options):
        loader = sa.WebLoader(job(corpus[0]), num_workers=2, **options)
        return [tuple(batch_keys(loader)) for _ in range(3)]

    expected = epochs()
    assert len(set(expected)) == 3
    assert epochs(persistent_workers=True, multiprocessing_context=method) == expected


def test_set_epoch_on_the_loader_or_the_dataset_picks_the_epoch(corpus):
    dataset = job(corpus[0])
    loader = sa.WebLoader(dataset)
    epochs = [batch_keys(loader) for _ in range(4)]
    for target in (loader, dataset, dataset, loader):
        target.set_epoch(2)
        assert [batch_keys(loader), batch_keys(loader)] == epochs[2:]
    loader.set_epoch(0)
    next(iter(loader))
    assert batch_keys(loader) == epochs[1]


@pytest.mark.parametrize("persistent", [False, True])
def test_under_a_stock_loader_epochs_differ_and_set_epoch_fixes_them(persistent, corpus):
    dataset = sa.WebDataset(corpus[0], shardshuffle=100).shuffle(50)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=persistent)
    assert keys_of(loader) != keys_of(loader)
    ours = sa.WebLoader(dataset, batch_size=None, num_workers=2)
    expected = [keys_of(ours) for _ in range(2)]
    for epoch in (1, 0):
        dataset.set_epoch(epoch)
        assert keys_of(loader) == expected[epoch]


def test_the_epoch_reaches_datasets_inside_a_mix(corpus):
    parts = [sa.WebDataset(url).shuffle(9).audio_batches(2) for url in corpus[0][:2]]
    loader = sa.WebLoader(sa.RoundRobin(parts, longest=True), num_workers=2)
    first, second = batch_keys(loader), batch_keys(loader)
    loader.set_epoch(0)
    assert batch_keys(loader) == first != second


@pytest.mark.parametrize("drop_last", [False, True])
def test_batching_and_collation_are_dataloaders(drop_last, corpus):
    dataset = sa.WebDataset(corpus[0]).decode().map(lambda s: (s["__key__"], s["json"]["frames"]))
    ours, stock = (
        [
            (keys, frames.tolist())
            for keys, frames in loader(dataset, 6, num_workers=2, drop_last=drop_last)
        ]
        for loader in (sa.WebLoader, DataLoader)
    )
    assert ours == stock


def test_worker_init_fn_sees_the_users_dataset(corpus):
    def start(worker):
        get_worker_info().dataset.append(sa.map(lambda sample: worker))

    loader = sa.WebLoader(sa.WebDataset(corpus[0]), None, num_workers=2, worker_init_fn=start)
    assert set(loader) == {0, 1}


def test_stages_can_follow_the_loader(corpus):
    loader = sa.WebLoader(job(corpus[0]), num_workers=2).unbatched().shuffle(20)
    assert sorted(keys_of(loader)) == corpus[1]


def test_a_map_style_dataset_passes_through():
    assert torch.cat(list(sa.WebLoader(range(5), batch_size=2))).tolist() == [0, 1, 2, 3, 4]


@pytest.fixture
def faulty(corpus, tmp_path):
    members = clip_members("x", 900) + clip_members("y", 900)
    cut = write(tmp_path / "cut.tar", tar_bytes(members)[:4200])
    bad = write(tmp_path / "bad.tar", tar_bytes([("z.flac", members[0][1][:-1] + b"?")]))
    return {"cut": cut, "bad": bad, "none": str(tmp_path / "none.tar")}


@LOADERS
@pytest.mark.parametrize(
    ("name", "kind", "member", "cause"),
    [
        ("cut", tarfile.ReadError, "y.flac", "truncated"),
        ("bad", webdataset.DecodingError, "z.flac", "CRC"),
        ("none", FileNotFoundError, None, "no such file"),
    ],
)
def test_errors_survive_a_worker(loader, name, kind, member, cause, faulty, corpus):
    with pytest.raises(kind, match=f"{name}.tar.*{member or ''}.*{cause}") as caught:
        list(loader(job([corpus[0][0], faulty[name]]), batch_size=None, num_workers=2))
    assert isinstance(caught.value, sa.ShardAudioError)
    if loader is sa.WebLoader:
        assert (caught.value.url, caught.value.member) == (faulty[name], member)
    # Left to the cycle collector, a stock loader waits five seconds for each worker.
    traceback.clear_frames(caught.tb)


@pytest.mark.parametrize("workers", [0, 2])
def test_skips_are_summed_over_workers_for_each_epoch(workers, faulty, corpus):
    def refuse_one(sample):
        return {**sample, "n": 1 // (sample["__key__"] != "c001")}

    skip = sa.ignore_and_continue
    samples = sa.WebDataset([corpus[0][0], *faulty.values()], handler=skip).map(refuse_one, skip)
    loader = sa.WebLoader(samples.audio_batches(4, handler=skip), num_workers=workers)
    kinds = ["DecodingError", "ShardNotFoundError", "TruncatedShardError", "ZeroDivisionError"]
    for _ in range(2):
        assert len(batch_keys(loader)) == 9
        assert (loader.stats["skipped"], loader.stats["skips"]) == (4, dict.fromkeys(kinds, 1))


def test_warn_and_continue_warns_with_the_whole_message(faulty):
    with pytest.warns(UserWarning, match=r"cut\.tar.*truncated"):
        assert keys_of(sa.WebDataset(faulty["cut"], handler=sa.warn_and_continue)) == ["x"]


@pytest.mark.parametrize("steps", [None, 99])
def test_leaving_a_loop_or_an_error_ends_its_workers(steps, corpus, faulty):
    before = set(multiprocessing.active_children())
    for _ in sa.WebLoader(job(corpus[0]), num_workers=2, steps=steps):
        break
    with pytest.raises(sa.TruncatedShardError):
        list(sa.WebLoader(job(faulty["cut"]), num_workers=2, steps=steps))
    assert set(multiprocessing.active_children()) <= before


RANK = """
import json, sys, torch.distributed, shardaudio as sa
if __name__ == "__main__":
    rank, rendezvous, *urls = sys.argv[1:]
    torch.distributed.init_process_group("gloo", rendezvous, rank=int(rank), world_size=2)
    samples = sa.WebDataset(urls, shardshuffle=100, nodesplitter=sa.split_by_node)
    dataset = samples.shuffle(10).audio_batches(4)
    loader = sa.WebLoader(dataset, num_workers=1, multiprocessing_context="spawn")
    print(json.dumps([key for batch in loader for key in batch["__key__"]]))
    torch.distributed.destroy_process_group()
"""


def test_two_real_ranks_with_spawned_workers_share_the_corpus(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    script = write(tmp_path / "rank.py", RANK.encode())
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(rank), (tmp_path / "meet").as_uri(), *corpus[0]],
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    first, second = (json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks)
    assert first
    assert second
    assert sorted(first + second) == corpus[1]


def test_the_workers_seed_is_drawn_on_the_default_device(corpus, monkeypatch):
    """DataLoader draws it there, and rejects a generator of another device. No GPU is needed."""
    devices, on_cpu = [], torch.Generator
    monkeypatch.setattr(torch, "get_default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "Generator", lambda device: devices.append(device) or on_cpu())
    next(iter(sa.WebLoader(sa.WebDataset(corpus[0]), batch_size=None)))
    assert devices == [torch.device("cuda")]
