import itertools
import json
from collections import Counter

import pytest
from support.shards import keys_of, tar_bytes, write

import shardaudio as sa


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    return [
        sa.WebDataset(
            write(folder / name, tar_bytes([(f"{name}{n}.txt", b"") for n in range(size)]))
        )
        for name, size in [("a", 900), ("b", 50)]
    ]


def shares(samples):
    return Counter(key[0] for key in keys_of(samples))


def test_the_weights_hold_until_every_dataset_was_read_once(parts):
    keys = keys_of(sa.mix(parts, [3, 1]))
    assert len(set(keys)) == 950
    assert shares(sa.mix(parts, [3, 1])) == {"a": 900, "b": pytest.approx(300, abs=60)}


def test_drop_gives_each_sample_once_and_stop_ends_with_the_first(parts):
    assert shares(sa.mix(parts, [1, 1], when_one_ends="drop")) == {"a": 900, "b": 50}
    stopped = shares(sa.mix(parts, [1, 1], when_one_ends="stop"))
    assert stopped == {"a": pytest.approx(50, abs=30), "b": 50}


def test_a_weight_of_zero_leaves_a_dataset_out(parts):
    assert shares(sa.mix(parts, [0, 1])) == {"b": 50}


def test_the_blend_follows_seed_and_epoch(parts):
    def start(seed, epoch):
        loader = sa.WebLoader(sa.mix(parts, [1, 1], seed), batch_size=None)
        loader.set_epoch(epoch)
        return tuple(keys_of(itertools.islice(loader, 40)))

    assert start(1, 0) == start(1, 0)
    assert len({start(1, 0), start(2, 0), start(1, 1)}) == 3


def test_any_iterable_can_be_mixed():
    assert sorted(sa.mix([range(3), "ab"], [1, 1], when_one_ends="drop"), key=str) == [
        0,
        1,
        2,
        *"ab",
    ]


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, float("nan")]])
def test_bad_weights_are_refused(weights, parts):
    with pytest.raises(ValueError, match=r"[Ww]eight"):
        sa.mix(parts, weights)


def corpus_of(folder, name, sizes, **options):
    """Keys are the corpus's name, the shard's number and the sample's."""
    shards = [
        [(f"{name}{shard}_{n}.txt", b"") for n in range(size)] for shard, size in enumerate(sizes)
    ]
    urls = [write(folder / f"{name}{n}", tar_bytes(members)) for n, members in enumerate(shards)]
    return sa.WebDataset(urls, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [([20, 0], {}), ([20, 0, 0, 0], {"shardshuffle": 9}), ([1], {}), ([5, 0], {"resampled": True})],
)
def test_the_weights_hold_where_a_lane_gets_nothing_of_a_corpus(sizes, options, workers, tmp_path):
    seen = Counter()
    for rank in range(2):
        lane = {"rank": rank, "world_size": 2}
        large = corpus_of(tmp_path, "a", [100] * 4, **lane)
        small = corpus_of(tmp_path, "b", sizes, **lane, **options)
        blend = sa.mix([large, small], [1, 1])
        seen += shares(sa.WebLoader(blend, batch_size=None, steps=400, num_workers=workers))
    assert seen["b"] / 800 == pytest.approx(0.5, abs=0.05)


def test_repeat_goes_on_past_a_pass_that_gave_its_lane_nothing(tmp_path):
    clips = corpus_of(tmp_path, "a", [6, 0], shardshuffle=9)
    loader = sa.WebLoader(sa.FluidWrapper(clips).repeat(10), batch_size=None, num_workers=2)
    assert Counter(keys_of(loader)) == {f"a0_{n}": 10 for n in range(6)}


def test_a_corpus_that_gives_nothing_at_all_is_an_error(parts):
    with pytest.raises(sa.SampleError, match="Dataset 1 of the mix gives no samples"):
        list(sa.mix([parts[0], parts[1].select(lambda _: False)], [1, 1]))


def test_a_resize_neither_swells_the_state_nor_starves_a_shard(tmp_path):
    def make(rank, world_size):
        lane = {"rank": rank, "world_size": world_size}
        large = corpus_of(tmp_path, "a", [2000] * 2, **lane)
        blend = sa.mix([large, corpus_of(tmp_path, "b", [2, 60], **lane)], [1, 1])
        return sa.WebLoader(blend, batch_size=None, steps=1000)

    before = [make(rank, 2) for rank in range(2)]
    assert all(len(list(loader)) == 1000 for loader in before)
    states = [loader.state_dict() for loader in before]
    after = make(0, 1)
    after.load_state_dict(states)
    assert len(json.dumps(after.state_dict())) < 2 * len(json.dumps(states))
    from_shard = Counter(key[:2] for key in keys_of(after))
    assert from_shard["b1"] > 10 * from_shard["b0"] > 0
