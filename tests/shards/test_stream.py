"""`Shards.stream`: a global shuffle, or draws by weight."""

import itertools
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.remote import eventually
from support.resume import check_resume, resumed, saved
from support.server import Fault, Server
from support.shards import (
    Collect,
    batch_keys,
    clip_members,
    keys_of,
    tar_bytes,
    write,
    write_corpus,
)
from torch.utils.data import DataLoader

import shardaudio as sa
from shardaudio.engine._random import make_key, permuted

pytestmark = pytest.mark.filterwarnings(
    "error:.*(replays the epoch|were dropped)", "ignore:.*different numbers of steps"
)


@pytest.fixture(scope="module")
def shards(corpus):
    return sa.Shards(corpus[0])


def take(values, count):
    return list(itertools.islice(values, count))


@given(st.integers(0, 3000), st.integers(0, 2**64 - 1))
def test_a_permutation_has_each_value_once(size, key):
    assert sorted(permuted(np.arange(size), size, key)) == list(range(size))


def test_all_orders_are_equally_likely():
    orders = Counter(tuple(permuted(np.arange(4), 4, make_key(seed))) for seed in range(720))
    assert len(orders) == 24
    assert sum((count - 30) ** 2 / 30 for count in orders.values()) < 50  # p = 0.001


def test_a_long_permutation_keeps_no_neighbours_together():
    values = permuted(np.arange(10_000), 10**9, make_key(0)) / 1e9
    assert np.histogram(values, 10, (0, 1))[0].min() > 900
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.04


def test_the_order_of_a_seed_is_pinned(shards):
    assert keys_of(take(shards.stream(seed=1), 4)) == ["c027", "c011", "c021", "c032"]
    assert keys_of(take(shards.stream(range(40), seed=1), 4)) == ["c036", "c039", "c032", "c024"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", [DataLoader, sa.WebLoader])
def test_each_pass_is_a_new_shuffle_of_all_samples(shards, corpus, loader, workers):
    made = loader(shards.stream(), batch_size=None, num_workers=workers)
    first, second = list(made), keys_of(made)
    assert sorted(first, key=lambda sample: sample["__key__"]) == list(sa.WebDataset(corpus[0]))
    assert sorted(second) == corpus[1]
    assert corpus[1] != keys_of(first) != second != corpus[1]


def test_ranks_get_equal_shares_even_with_different_seeds(shards, corpus):
    def shares(epoch):
        streams = [shards.stream(seed=rank, rank=rank, world_size=3) for rank in range(3)]
        return [stream.set_epoch(epoch) or set(keys_of(stream)) for stream in streams]

    assert list(map(len, shares(0))) == [14, 13, 13]
    assert sorted(set.union(*shares(0))) == corpus[1]
    assert shares(0) != shares(1)


def test_ranks_must_be_told_how_to_share_a_pass(shards, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sa.RankError, match="steps="):
        list(shards.stream())
    assert len(set(batch_keys(sa.WebLoader(shards.stream().audio_batches(4), steps=5)))) == 20
    assert len(list(shards.stream(nodesplitter=sa.split_by_node))) == 20
    assert len(list(shards.stream(nodesplitter=None))) == 40
    assert len(take(shards.stream([1] * 40), 50)) == 50


def test_draws_follow_the_weights_and_differ_between_lanes(shards):
    weights = np.zeros(40)
    weights[[0, 17, 38]] = 1e300, 3e300, 6e300
    lanes = [keys_of(take(shards.stream(weights, rank=n, world_size=2), 1500)) for n in range(2)]
    shares = {key: count / 3000 for key, count in Counter(lanes[0] + lanes[1]).items()}
    assert shares == pytest.approx({"c000": 0.1, "c017": 0.3, "c038": 0.6}, abs=0.03)
    assert lanes[0][:50] != lanes[1][:50]


def test_each_draw_of_a_sample_has_a_crop_of_its_own(shards):
    crops = shards.stream(np.arange(40) == 17).crops(1, 0.01)
    assert len({sample["__offset__"] for sample in take(crops, 10)}) > 8


@pytest.mark.parametrize("weights", [[1] * 39, [0] * 40, [-1] + [1] * 39, [np.nan] * 40, 1])
def test_bad_weights_are_refused(shards, weights):
    with pytest.raises(ValueError, match="eight"):
        shards.stream(weights)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("small"), [4, 0, 5])[0]


JOBS = {
    "plain": lambda urls: sa.WebLoader(sa.Shards(urls).stream(), batch_size=None),
    "decoded crops": lambda urls: sa.WebLoader(
        sa.Shards(urls, sa.Audio(crop_seconds=0.01)).stream().shuffle(3).audio_batches(2)
    ),
    "weights": lambda urls: sa.WebLoader(
        sa.Shards(urls)
        .stream(range(9))
        .crops(2, 0.02)
        .audio_batches(max_seconds=0.06, buffer_size=7),
        steps=4,
    ),
    "mix": lambda urls: sa.WebLoader(
        sa.mix([sa.Shards(urls).stream(), sa.WebDataset(urls)], [2, 1]).shuffle(4).audio_batches(4),
        steps=4,
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_resume_equals_no_stop(small, job):
    check_resume(lambda: JOBS[job](small))


def test_weights_by_key_are_refused(shards):
    with pytest.raises(ValueError, match=r"in the order of keys\(\), not this dict"):
        shards.stream(dict.fromkeys(shards.keys(), 1))


def test_a_state_is_refused_under_other_weights(shards):
    state = saved(sa.WebLoader(shards.stream(range(40))))
    with pytest.raises(sa.StateError, match="weights"):
        resumed(sa.WebLoader(shards.stream([1] * 40)), state)


def start(shards, layout, states, weights=None):
    ranks, workers = layout
    streams = (shards.stream(weights, rank=rank, world_size=ranks) for rank in range(ranks))
    batches = (stream.crops(1, 0.01).shuffle(3).audio_batches(2) for stream in streams)
    loaders = [sa.WebLoader(each, num_workers=workers) for each in batches]
    return [resumed(loader, states) if states else loader for loader in loaders]


layouts = st.tuples(st.integers(1, 3), st.sampled_from([0, 0, 0, 2]))


@settings(max_examples=12, phases=[Phase.generate])
@given(legs=st.lists(st.tuples(layouts, st.integers(0, 2)), min_size=1, max_size=2), last=layouts)
def test_each_sample_arrives_once_through_resizes(shards, corpus, legs, last):
    keys, states = [], None
    for layout, steps in [*legs, (last, None)]:
        loaders = start(shards, layout, states)
        keys += [key for loader in loaders for key in batch_keys(take(loader, steps))]
        states = [saved(loader) for loader in loaders]
    assert sorted(keys) == [f"{key}-crop0" for key in corpus[1]]


def test_no_draw_is_repeated_after_a_resize(shards):
    draws, states = [], None
    for ranks in (2, 3, 1):
        loaders = start(shards, (ranks, 0), states, range(40))
        for batch in [batch for loader in loaders for batch in take(loader, 5)]:
            draws += zip(batch["__key__"], batch["__offset__"], strict=True)
        states = [saved(loader) for loader in loaders]
    assert len(set(draws)) == len(draws) == 60


def test_a_damaged_sample_goes_to_the_handler(tmp_path):
    members = [*clip_members("a", 99), ("b.flac", b"fLaC"), *clip_members("c", 99)]
    shards, errors = sa.Shards(write(tmp_path / "s.tar", tar_bytes(members)), "audio"), Collect()
    with pytest.raises(sa.DecodingError, match=r"s\.tar.*b\.flac"):
        list(shards.stream())
    assert sorted(keys_of(shards.stream(handler=errors))) == ["a", "c"]
    assert [error.member for error in errors] == ["b.flac"]


def test_remote_samples_are_fetched_ahead_and_labels_can_be_joined(tmp_path):
    members = [member for n in range(40) for member in clip_members(f"k{n}", 99, n)]
    data, rows = tar_bytes(members), "id,text\n" + "".join(f"k{n},t{n}\n" for n in range(40))
    with Server({"/s.tar": data, "/rows.csv": rows.encode()}) as server:
        shards = sa.Shards(f"{server.url}/s.tar")
        samples = shards.stream().join(f"{server.url}/rows.csv")
        server.requests.clear()
        server.faults = lambda request: Fault("hold") if request.path == "/s.tar" else None
        found = []
        reader = threading.Thread(target=found.extend, args=[samples])
        reader.start()
        try:  # No request is answered until many are under way.
            eventually(lambda: sum(request.path == "/s.tar" for request in server.gets) == 16)
        finally:
            server.release.set()
            reader.join()
        assert keys_of(found) == keys_of(sa.Shards(write(tmp_path / "s.tar", data)).stream())
        assert all(sample["meta"]["text"][1:] == sample["__key__"][1:] for sample in found)
        buffered = shards.stream().shuffle(9).audio_batches(20)
        loader = sa.WebLoader(buffered)
        keys = batch_keys(take(loader, 1)) + batch_keys(
            resumed(sa.WebLoader(buffered), saved(loader))
        )
        assert sorted(keys) == sorted(keys_of(found))
