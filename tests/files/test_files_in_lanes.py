"""Splitting, shuffling and resume of loose files. Workers are real; ranks run in turn."""

import itertools
import json
import shutil
from collections import Counter

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.command import clip, make_files
from support.resume import check_resume, plain, resumed, saved
from support.shards import keys_of, write

import shardaudio as sa
from shardaudio.corpus import _blocks

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*different numbers of steps", "error:.*(replays the epoch|were dropped)"
)


def write_manifest(folder, clips=7, segments=0):
    """Whole clips, a row that is missing, and segments of two recordings that are read whole."""
    files = {f"c{n}.wav": clip(n, 80 + n) for n in range(clips)}
    rows = [{"path": name} for name in [*files, "gone.wav"]]
    files |= {f"r{n}.aiff": clip(n, 160 * segments + 99, "aiff") for n in range(2)}
    rows += [
        {"path": f"r{n % 3 % 2}.aiff", "offset": n / 100, "duration": 0.01} for n in range(segments)
    ]
    make_files(folder, files)
    return write(folder / "m.jsonl", "\n".join(map(json.dumps, rows)).encode())


def files(source, **options):
    return sa.Files(source, handler=sa.ignore_and_continue, **options)


@pytest.fixture
def few_blocks(monkeypatch):
    """As in a large corpus, a block has several samples."""
    monkeypatch.setattr(_blocks, "_FEW_BLOCKS", 4)
    monkeypatch.setattr(_blocks, "_MOST_EXTRA_READS", 2)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ranks", [2, 5, 13, 20])
def test_a_small_folder_splits_evenly(ranks, shuffle, tmp_path):
    make_files(tmp_path, {f"{n:02}.wav": b"" for n in range(13)})
    shares = [
        keys_of(sa.Files(tmp_path, shardshuffle=shuffle, rank=rank, world_size=ranks))
        for rank in range(ranks)
    ]
    assert sorted(itertools.chain(*shares)) == [f"{n:02}" for n in range(13)]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_the_segments_of_one_recording_are_split_too(tmp_path):
    write(tmp_path / "a.aiff", clip(0, 16000, "aiff"))
    rows = "".join(f"a.aiff,{n / 100},0.01\n" for n in range(96))
    manifest = write(tmp_path / "m.csv", f"path,offset,duration\n{rows}".encode())
    shares = [
        keys_of(sa.Files(manifest, shardshuffle=True, rank=n, world_size=4)) for n in range(4)
    ]
    assert (list(map(len, shares)), len(set().union(*shares))) == ([24] * 4, 96)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_keep_the_order_of_a_small_manifest(start, tmp_path):
    dataset = files(write_manifest(tmp_path), select_files=lambda name: name != "c6.wav")
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=2 if start == "fork" else 1, multiprocessing_context=start
    )
    assert keys_of(loader) == [f"c{n}" for n in range(6)]


def test_a_manifest_that_is_sorted_by_class_is_mixed_without_a_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(_blocks, "_FEW_BLOCKS", 32)
    write(tmp_path / "a.wav", b"")
    rows = "".join(f"a.wav,{n // 200}\n" for n in range(2000))
    dataset = sa.Files(write(tmp_path / "m.csv", f"path,label\n{rows}".encode()), shardshuffle=100)
    loader = sa.WebLoader(dataset, batch_size=None)
    first, second = list(loader), list(loader)
    labels = [sample["meta"]["label"] for sample in first]
    assert min(len(set(labels[n : n + 50])) for n in range(0, 2000, 50)) >= 8
    assert sorted(keys_of(first)) == sorted(keys_of(second)) == [f"a-{n:04}" for n in range(2000)]
    assert len({*itertools.pairwise(keys_of(first))} & {*itertools.pairwise(keys_of(second))}) < 40


def test_the_seed_decides_the_order(tmp_path, few_blocks):
    manifest = write_manifest(tmp_path, 12)
    orders = [keys_of(files(manifest, shardshuffle=True, seed=seed)) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize(
    ("options", "loading", "every"),
    [
        ({}, {}, 1),
        ({"shardshuffle": True}, {}, 1),
        ({"resampled": True}, {"steps": 5}, 1),
        ({"shardshuffle": True}, {"steps": 7, "num_workers": 2}, 6),
    ],
)
def test_resume_equals_no_stop(options, loading, every, tmp_path, few_blocks):
    manifest = write_manifest(tmp_path, 7, 8)

    def make():
        batches = files(manifest, **options).shuffle(4).audio_batches(3, crop_seconds=0.004)
        return sa.WebLoader(batches, **loading)

    check_resume(make, every=every)


layouts = st.tuples(st.integers(1, 5), st.sampled_from([0, 0, 0, 0, 2]))


@settings(max_examples=25, phases=[Phase.generate])
@given(
    counts=st.tuples(st.integers(1, 20), st.integers(0, 20)),
    shuffle=st.booleans(),
    legs=st.lists(st.tuples(layouts, st.integers(0, 3)), min_size=1, max_size=3),
    last=layouts,
)
def test_each_sample_arrives_once_through_several_resizes(
    tmp_path_factory, few_blocks, counts, shuffle, legs, last
):
    manifest = write_manifest(tmp_path_factory.mktemp("elastic"), *counts)
    found, states = [], None
    for (ranks, workers), steps in [*legs, (last, None)]:
        loaders = []
        for rank in range(ranks):
            lane = {"rank": rank, "world_size": ranks}
            dataset = files(manifest, shardshuffle=shuffle, empty_check=False, **lane)
            loader = sa.WebLoader(dataset.shuffle(2).audio_batches(2), num_workers=workers)
            loaders.append(resumed(loader, states) if states else loader)
            loader.set_epoch(0)
            found += [key for batch in itertools.islice(loader, steps) for key in batch["__key__"]]
        states = list(map(saved, loaders))
    assert sorted(found) == sorted(keys_of(files(manifest)))
    assert len(found) == sum(counts)


def test_it_mixes_with_shards(tmp_path, corpus):
    manifest = write_manifest(tmp_path)

    def make():
        parts = [files(manifest, shardshuffle=True), sa.WebDataset(corpus[0], shardshuffle=100)]
        return sa.WebLoader(sa.mix(parts, [1, 1]).shuffle(3).audio_batches(4), steps=6)

    batches = itertools.chain(*check_resume(make, every=3))
    kinds = Counter(len(key) == 2 for batch in batches for key in batch["__key__"])
    assert min(kinds[True], kinds[False]) > 20


def test_under_steps_a_rank_without_a_share_still_gets_batches(tmp_path):
    make_files(tmp_path, {"a.wav": clip(), "b.wav": clip()})
    dataset = sa.Files(tmp_path, shardshuffle=True, rank=2, world_size=3)
    assert len(list(sa.WebLoader(dataset.audio_batches(1), num_workers=2, steps=4))) == 4


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("", lambda folder: write(folder / "z.wav", b"")),
        ("", lambda folder: (folder / "c6.wav").rename(folder / "c7.wav")),
        ("", lambda folder: write(folder / "c6.wav", clip())),
        ("m.csv", lambda folder: write(folder / "m.csv", b"path,text\nc0.wav,a\nc1.wav,c")),
        ("m.csv", lambda folder: write(folder / "m.csv", b"path,text\nc1.wav,b\nc0.wav,a")),
    ],
    ids=["added", "renamed", "replaced", "label", "order"],
)
def test_a_state_follows_a_corpus_that_moves_but_not_one_that_changes(source, change, tmp_path):
    def make(folder):
        return sa.WebLoader(sa.Files(folder / source, shardshuffle=True), batch_size=None)

    write_manifest(tmp_path / "old")
    write(tmp_path / "old/m.csv", b"path,text\nc0.wav,a\nc1.wav,b")
    loader = make(tmp_path / "old")
    samples = iter(loader)
    next(samples)
    state = saved(loader)
    new = shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    assert plain(list(resumed(make(new), state))) == plain(list(samples))
    change(new)
    with pytest.raises(sa.StateError, match="folder or manifest"):
        list(resumed(make(new), state))
