"""Which lane reads what, in which order, and the ids that travel beside it."""

import itertools
import pickle
from collections import Counter

import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from support.shards import Collect, keys_of, tar_bytes, write

import shardaudio as sa


def by_node(urls, **options):
    return sa.WebDataset(urls, nodesplitter=sa.split_by_node, **options)


def in_each_lane(ranks, workers, read):
    """webdataset's variables stand in for processes here. test_loader.py has real ones."""
    results = []
    for rank, worker in itertools.product(range(ranks), range(workers)):
        with pytest.MonkeyPatch.context() as patch:
            values = {"RANK": rank, "WORLD_SIZE": ranks, "WORKER": worker, "NUM_WORKERS": workers}
            for name, value in values.items():
                patch.setenv(name, str(value))
            results.append(read())
    return results


FORMS = {
    "fluent": lambda urls: by_node(urls, shardshuffle=100).shuffle(5),
    "webdataset's splitters": lambda urls: sa.WebDataset(
        urls, nodesplitter=webdataset.split_by_node, shardshuffle=100, detshuffle=True
    ).compose(sa.split_by_worker),
    "pipeline": lambda urls: sa.DataPipeline(
        sa.SimpleShardList(urls),
        sa.shuffle(100),
        sa.split_by_node,
        sa.split_by_worker,
        sa.tarfile_samples,
    ),
    "another reader": lambda urls: sa.DataPipeline(
        sa.SimpleShardList(urls, seed=3),
        sa.split_by_node,
        sa.split_by_worker,
        webdataset.tarfile_to_samples(),
    ),
    "split samples": lambda urls: sa.DataPipeline(
        sa.SimpleShardList(urls),
        sa.tarfile_to_samples(),
        sa.shuffle(7),
        sa.split_by_node,
        sa.split_by_worker,
    ),
}


@pytest.mark.parametrize("form", FORMS)
@given(shards=st.integers(1, 5), ranks=st.integers(1, 4), workers=st.integers(1, 4))
def test_any_layout_gives_each_sample_once(form, corpus, shards, ranks, workers):
    urls = corpus[0][:shards]
    lanes = in_each_lane(ranks, workers, lambda: keys_of(FORMS[form](urls)))
    assert sorted(itertools.chain(*lanes)) == keys_of(sa.WebDataset(urls))


def test_one_shard_is_shared_evenly(corpus):
    lanes = in_each_lane(2, 3, lambda: keys_of(by_node(corpus[0][2])))
    assert [len(lane) for lane in lanes] == [2] * 6


def test_nothing_is_split_unasked(corpus):
    urls, keys = corpus
    for whole in (
        sa.DataPipeline(sa.SimpleShardList(urls), sa.tarfile_to_samples()),
        sa.WebDataset(urls, nodesplitter=None, workersplitter=None),
    ):
        assert in_each_lane(2, 2, lambda whole=whole: keys_of(whole)) == [keys] * 4


def test_an_explicit_rank_overrides_the_environment(corpus):
    urls, _ = corpus
    lanes = in_each_lane(2, 1, lambda: keys_of(sa.WebDataset(urls, rank=2, world_size=3)))
    assert lanes == [keys_of(sa.WebDataset(urls[2]))] * 2
    with pytest.raises(ValueError, match="both rank and world_size"):
        sa.WebDataset(urls, rank=1)


def test_a_users_own_splitter_sees_the_shards_unshuffled(corpus):
    urls, keys = corpus
    halves = [
        sa.WebDataset(
            urls, shardshuffle=9, nodesplitter=lambda s, i=i: itertools.islice(s, i, None, 2)
        )
        for i in range(2)
    ]
    for _ in range(10):
        assert sorted(keys_of(halves[0]) + keys_of(halves[1])) == keys


def test_a_shared_shards_damage_is_counted_once(tmp_path):
    path = write(tmp_path / "x.tar", tar_bytes([(f"{i}.x", b"1") for i in range(9)])[:7000])
    dataset = sa.WebDataset(path, handler=sa.ignore_and_continue)
    lanes = in_each_lane(1, 3, lambda: (keys_of(dataset), dataset.stats["skipped"]))
    assert lanes == [(["0", "3"], 1), (["1", "4"], 0), (["2", "5"], 0)]


def shuffled(urls, epoch=None, **options):
    dataset = sa.WebDataset(urls, shardshuffle=100, **options).shuffle(10)
    if epoch is not None:
        dataset.set_epoch(epoch)
    return tuple(keys_of(dataset))


def test_the_order_is_a_function_of_seed_and_epoch(corpus):
    urls, _ = corpus
    orders = [shuffled(urls, epoch, seed=seed) for epoch in range(3) for seed in range(3)]
    assert len(set(orders)) == 9
    assert shuffled(urls, 2, seed=1) == orders[7]
    assert shuffled(urls, 1) == orders[3]
    assert shuffled(urls, seed=2) == orders[2]
    assert shuffled(urls) != shuffled(urls)


def test_wds_seed_is_the_default_seed(corpus, monkeypatch):
    expected = shuffled(corpus[0], seed=5)
    monkeypatch.setenv("WDS_SEED", "5")
    assert shuffled(corpus[0]) == expected


def test_the_shuffle_itself_does_not_change():
    assert list(sa.shuffle(4, seed=1)(range(10))) == [2, 1, 4, 5, 7, 3, 6, 8, 9, 0]


def test_a_full_buffer_gives_every_order_about_equally_often():
    orders = Counter(tuple(sa.shuffle(3, seed=seed)(range(3))) for seed in range(1200))
    assert len(orders) == 6
    assert min(orders.values()) > 150


def test_shards_move_between_ranks(corpus):
    hands = {frozenset(shuffled(corpus[0], epoch, rank=0, world_size=2)) for epoch in range(8)}
    assert len(hands) > 2


def test_decoding_does_not_change_the_order(corpus):
    samples = sa.WebDataset(corpus[0], seed=1)
    assert keys_of(samples.shuffle(9)) == keys_of(samples.map(dict).decode().shuffle(9))


@pytest.mark.parametrize(
    "repeat",
    [
        lambda make: make().repeat(2),
        lambda make: sa.WebLoader(make(), batch_size=None).repeat(2),
        lambda make: sa.FluidWrapper(lambda: itertools.chain(make(), make())),
    ],
)
def test_each_pass_within_an_epoch_has_its_own_order(repeat, corpus):
    urls, keys = corpus
    found = keys_of(repeat(lambda: sa.WebDataset(urls, seed=0).shuffle(20)))
    assert sorted(found[:40]) == sorted(found[40:]) == keys
    assert found[:40] != found[40:]


def test_resampling_follows_seed_and_lane(corpus):
    def read(**options):
        return keys_of(sa.WebDataset(corpus[0], resampled=True, **options).with_epoch(300))

    assert read(seed=1) == read(seed=1) != read(seed=2)
    assert read() != read()
    assert len({tuple(lane) for lane in in_each_lane(2, 2, lambda: read(seed=1))}) == 4


def test_rsample_keeps_its_share():
    numbers = sa.FluidWrapper(list(range(1000))).rsample(0.25)
    numbers.set_epoch(0)
    assert 200 < len(list(numbers)) < 300


@pytest.mark.parametrize("resampled", [False, True])
def test_a_corpus_with_no_sample_is_an_error_but_an_empty_lane_is_not(resampled, corpus, tmp_path):
    empty = write(tmp_path / "empty.tar", tar_bytes([]))
    with pytest.raises(ValueError, match="no samples"):
        list(sa.WebDataset([empty, tmp_path / "none.tar"], Collect(), resampled=resampled))
    assert list(sa.WebDataset(empty, empty_check=False)) == []
    lanes = in_each_lane(2, 1, lambda: len(keys_of(by_node([empty, corpus[0][0]]))))
    assert lanes == [0, 9]


def test_a_pipeline_with_a_length_pickles_and_one_without_has_none(corpus):
    dataset = sa.WebDataset(corpus[0], seed=1).shuffle(9)
    assert not hasattr(dataset, "__len__")
    dataset.set_epoch(3)
    copy = pickle.loads(pickle.dumps(dataset.with_length(40, silent=True).decode()))
    assert (len(copy), keys_of(copy)) == (40, keys_of(dataset))
    copy.set_epoch(4)
    assert keys_of(copy) != keys_of(dataset)
