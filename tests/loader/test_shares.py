"""Which rank gets which samples. Here the ranks take turns in one process."""

import gc
import itertools

import pytest
from support.shards import batch_keys, keys_of, write_corpus
from torch.utils.data import DataLoader

import shardaudio as sa


@pytest.fixture
def on_each_rank(monkeypatch):
    def run(read):
        results = []
        for rank in range(2):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", "2")
            results.append(read(rank))
        return results

    return run


@pytest.fixture(scope="module")
def even_corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("even"), [5] * 8)


@pytest.mark.parametrize(
    "read",
    [
        iter,
        lambda clips: DataLoader(clips, batch_size=None),
        lambda clips: DataLoader(clips, batch_size=None, num_workers=1),
        lambda clips: sa.WebLoader(clips, batch_size=None),
        lambda clips: sa.WebLoader(clips, batch_size=None, num_workers=1),
        lambda clips: sa.mix([clips], [1]),
    ],
)
def test_a_dataset_does_not_split_unasked(read, on_each_rank, corpus, monkeypatch):
    # A loader that only a traceback holds waits so long for its workers when it is collected.
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)

    def first(rank):
        with pytest.raises(ValueError, match="2 ranks") as caught:
            next(iter(read(sa.WebDataset(corpus[0]))))
        return str(caught.value)

    for message in on_each_rank(first):
        for way in ("steps=", "even='pad'", "nodesplitter=None", "split_by_node", "world_size="):
            assert way in message
    gc.collect()


@pytest.mark.parametrize(
    "options",
    [lambda rank: {"nodesplitter": sa.split_by_node}, lambda rank: {"rank": rank, "world_size": 2}],
)
def test_asked_for_it_splits_whatever_the_seeds_and_peeks(options, on_each_rank, corpus):
    def read(rank):
        clips = sa.WebDataset(corpus[0], shardshuffle=100, seed=42 + rank, **options(rank))
        if rank:
            next(iter(clips))
        return keys_of(DataLoader(clips, batch_size=None))

    first, second = on_each_rank(read)
    assert first
    assert second
    assert sorted(first + second) == corpus[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_under_steps_each_rank_may_have_its_own_seed(workers, on_each_rank, even_corpus):
    def read(rank):
        clips = sa.WebDataset(even_corpus[0], shardshuffle=100, seed=42 + rank).shuffle(8)
        loader = sa.WebLoader(clips, batch_size=None, steps=20, num_workers=workers)
        return keys_of(loader), keys_of(loader)

    first, second = on_each_rank(read)
    for epoch in range(2):
        assert sorted(first[epoch] + second[epoch]) == even_corpus[1]
    assert set(first[0]) != set(first[1])


@pytest.mark.parametrize("sets_epochs", [False, True])
def test_one_ranks_peek_does_not_change_the_shares(sets_epochs, on_each_rank, even_corpus):
    def read(rank):
        clips = sa.WebDataset(even_corpus[0], shardshuffle=100)
        loader = sa.WebLoader(clips, batch_size=None, steps=20)
        peeked = keys_of(itertools.islice(loader, rank))
        if sets_epochs:
            loader.set_epoch(0)
            return keys_of(loader)
        return (peeked + keys_of(loader))[:20]

    first, second = on_each_rank(read)
    assert sorted(first + second) == even_corpus[1]


def test_set_epoch_moves_shards_between_ranks(on_each_rank, corpus):
    def read(rank):
        clips = sa.WebDataset(corpus[0], shardshuffle=100, seed=rank, rank=rank, world_size=2)
        return [clips.set_epoch(epoch) or keys_of(clips) for epoch in range(4)]

    first, second = on_each_rank(read)
    assert all(sorted(a + b) == corpus[1] for a, b in zip(first, second, strict=True))
    assert len(set(map(frozenset, first))) > 1


@pytest.mark.parametrize(
    ("options", "are_alike"),
    [({"seed": 3}, True), ({}, False), ({"seed": 3, "resampled": True}, False)],
)
def test_unsplit_ranks_have_one_order_only_with_a_seed(options, are_alike, on_each_rank, corpus):
    def read(rank):
        shuffles = {} if "resampled" in options else {"shardshuffle": 100}
        clips = sa.WebDataset(corpus[0], nodesplitter=None, **shuffles, **options).shuffle(10)
        batches = clips.audio_batches(4, mono=True, crop_seconds=0.02).with_epoch(10)
        return [batch_keys(DataLoader(batches, batch_size=None)) for _ in range(2)]

    first, second = on_each_rank(read)
    assert (first == second) == are_alike
    assert first[0] != first[1]


def test_one_ranks_peek_leaves_unsplit_ranks_one_order(on_each_rank, corpus):
    def two_passes(rank):
        dataset = sa.WebDataset(corpus[0], shardshuffle=9, nodesplitter=None, seed=0).shuffle(9)
        if rank == 0:
            next(iter(dataset))
        return keys_of(dataset), keys_of(dataset)

    (first, second), other = on_each_rank(two_passes)
    assert (first, second) == other
    assert first != second
