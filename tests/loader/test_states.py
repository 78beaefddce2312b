"""A state is refused, with the reason, unless it fits. One that was stored keeps loading.

SHARDAUDIO_FUZZ_EXAMPLES=20000 makes a long run of the fuzz tests, with a new seed each time.
"""

import copy
import itertools
import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.outside import ROOT
from support.resume import plain, resumed, saved
from support.shards import batch_keys, tar_bytes, write, write_corpus

import shardaudio as sa

pytestmark = pytest.mark.filterwarnings("ignore:.*different numbers of steps")

EXAMPLES = int(os.environ.get("SHARDAUDIO_FUZZ_EXAMPLES", 0))
fuzz = settings(max_examples=EXAMPLES or 150, derandomize=not EXAMPLES)


def job(urls, shuffle=6, seconds=0.4, steps=None, workers=0, **options):
    samples = sa.WebDataset(urls, shardshuffle=100, **options).shuffle(shuffle)
    batches = samples.audio_batches(max_seconds=seconds, buffer_size=5)
    return sa.WebLoader(batches, steps=steps, num_workers=workers)


def state_of(loader, steps=2):
    list(itertools.islice(loader, steps))
    return saved(loader)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda urls: job(urls[:4]), "it had 5 shards, and this dataset has 4"),
        (lambda urls: job(urls[::-1]), "other file names, or another order"),
        (lambda urls: job(urls, shuffle=7), r"had shuffle\(6.* has shuffle\(7"),
        (lambda urls: job(urls, shuffle=0), "other stages"),
        (lambda urls: job(urls, seconds=0.5), "max_seconds=0.4.*max_seconds=0.5"),
        (lambda urls: job(urls, seed=1), "seed=1"),
        (lambda urls: job(urls, keys="last-dot"), "last-dot"),
        (lambda urls: job(urls).map(len), "had nothing where this pipeline has map"),
        (lambda urls: job(urls, steps=9), "steps="),
    ],
)
def test_a_state_for_other_shards_or_stages_is_refused(other, reason, corpus):
    with pytest.raises(sa.StateError, match=reason):
        other(corpus[0]).load_state_dict(state_of(job(corpus[0])))


def test_other_shards_under_the_same_names_are_refused(corpus, tmp_path):
    others, _ = write_corpus(tmp_path, [3, 4, 5, 6, 8])
    with pytest.raises(sa.StateError, match="same names, but other contents"):
        job(others).load_state_dict(state_of(job(corpus[0])))


def test_one_shard_that_was_packed_again_is_an_error_when_it_is_read(corpus, tmp_path):
    urls = [shutil.copy(url, tmp_path) for url in corpus[0]]

    def make():
        return sa.WebLoader(sa.WebDataset(urls), batch_size=None)

    state = state_of(make(), 11)
    shutil.copy(urls[0], urls[1])
    with pytest.raises(sa.ShardAudioError, match=r"shard-001\.tar"):
        list(resumed(make(), state))


@pytest.mark.parametrize(
    ("pick", "reason"),
    [
        (lambda states, _: states[1], "that of rank 1 of 3.*this is rank 0 of 3"),
        (lambda states, _: states[:2], r"ranks \[0, 1\], of 3"),
        (lambda states, late: [*states, late], "one state of every rank"),
        (lambda states, _: [], "no state"),
        (lambda states, _: {"data": states[0]}, "no state"),
        (lambda states, _: None, "no state"),
    ],
)
def test_another_ranks_state_or_part_of_the_list_is_refused(pick, reason, corpus):
    states = [state_of(job(corpus[0], rank=rank, world_size=3)) for rank in range(3)]
    late = state_of(job(corpus[0], rank=0, world_size=3), 3)
    with pytest.raises(sa.StateError, match=reason):
        job(corpus[0], rank=0, world_size=3).load_state_dict(pick(states, late))


def test_states_of_different_epochs_are_not_pooled(corpus):
    loaders = [job(corpus[0], rank=rank, world_size=2) for rank in range(2)]
    loaders[1].set_epoch(1)
    with pytest.raises(sa.StateError, match="not from one checkpoint"):
        job(corpus[0]).load_state_dict(list(map(state_of, loaders)))


def test_a_later_version_asks_for_an_upgrade(corpus):
    with pytest.raises(sa.StateError, match="Upgrade"):
        job(corpus[0]).load_state_dict(state_of(job(corpus[0])) | {"version": 99})


def test_a_refused_state_leaves_the_loader_as_it_was(corpus):
    loader = job(corpus[0])
    with pytest.raises(sa.StateError):
        loader.load_state_dict(state_of(job(corpus[0], seed=1)))
    assert batch_keys(loader) == batch_keys(job(corpus[0]))


def test_a_state_holds_no_command_and_no_signature(corpus):
    urls = [f"pipe:TOKEN=hunter2 cat {url}" for url in corpus[0]]
    assert "hunter2" not in json.dumps(state_of(job(urls)))


def test_a_state_with_a_buffer_of_2000_is_under_100_kb(tmp_path):
    members = [[(f"{n}-{k}.txt", bytes(k % 3000)) for k in range(1500)] for n in range(5)]
    urls = [write(tmp_path / f"{n}.tar", tar_bytes(each)) for n, each in enumerate(members)]
    samples = sa.WebDataset(urls, shardshuffle=100).shuffle(2000)
    state = state_of(sa.WebLoader(samples, batch_size=100), 30)
    assert 4_000 < len(json.dumps(state)) < 100_000


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text() | st.integers(), inner, max_size=2)
        | st.tuples(inner)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def stopped(corpus):
    state = state_of(job(corpus[0]))
    return state, plain(list(resumed(job(corpus[0]), state)))


def check_right_or_refused(state, corpus, rest):
    loader = job(corpus[0])
    try:
        loader.load_state_dict(state)
    except sa.StateError:
        return
    assert plain(list(loader)) == rest


@fuzz
@given(data=st.data(), value=values, deletes=st.booleans(), as_list=st.booleans())
def test_any_edit_of_a_state_is_refused(data, value, deletes, as_list, corpus, stopped):
    holder = [copy.deepcopy(stopped[0])]
    *path, last = data.draw(st.sampled_from(list(places_in(holder))[1:]))
    parent = holder
    for key in path:
        parent = parent[key]
    if deletes and path:
        del parent[last]
    else:
        parent[last] = value
    check_right_or_refused(holder if as_list else holder[0], corpus, stopped[1])


@fuzz
@given(data=st.data(), character=st.sampled_from('0189aZ"{[,.- '))
def test_any_changed_character_of_its_json_is_refused(data, character, corpus, stopped):
    text = json.dumps(stopped[0])
    place = data.draw(st.integers(0, len(text) - 1))
    try:
        state = json.loads(text[:place] + character + text[place + 1 :])
    except ValueError:
        return
    check_right_or_refused(state, corpus, stopped[1])


def stored_job(threads=None, **lane):
    """Between them, its stages use every part of a state. One part needs threads."""
    demo = sa.WebDataset(f"{ROOT}/shards/train-{{000..002}}.tar", shardshuffle=9, **lane)
    dev = sa.WebDataset(ROOT / "shards/dev-000.zip", **lane).listed(2).unlisted()
    blend = sa.mix([demo.shuffle(3), dev], [3, 1], seed=5).rsample(0.9).shuffle(4)
    options = {"sample_rate": 16000, "mono": True, "crop_seconds": 1, "buffer_size": 4}
    return blend.audio_batches(max_seconds=2, threads=threads, **options)


def summary(batches):
    """The first sound of each row shows its crop."""
    return [[batch["__key__"], (batch["audio"][:, 0] * 1000).round().tolist()] for batch in batches]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_loader_state_gives_the_batches_that_followed_it(version):
    stored = json.loads((ROOT / f"tests/stored/loader-state-v{version}.json").read_text())
    for rank, expected in enumerate(stored["batches"]):
        loader = sa.WebLoader(stored_job(rank=rank, world_size=2), num_workers=2, steps=9)
        assert summary(resumed(loader, stored["states"])) == expected
    loader = sa.WebLoader(stored_job(), steps=9)
    assert summary(resumed(loader, stored["states"])) == stored["batches on one lane"]


def seeded_job(**options):
    clips = sa.WebDataset(f"{ROOT}/shards/train-{{000..002}}.tar", shardshuffle=9, seed=7)
    batches = clips.shuffle(3).audio_batches(2, sample_rate=16000, mono=True, crop_seconds=1)
    return sa.WebLoader(batches, steps=4, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_from_version_1_keep_its_deal_in_later_epochs_and_states(workers, monkeypatch):
    stored = json.loads((ROOT / "tests/stored/seeded-state-v1.json").read_text())[str(workers)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, (state, epochs) in enumerate(stored):
        monkeypatch.setenv("RANK", str(rank))
        for expected in epochs:
            loader = resumed(seeded_job(num_workers=workers), state)
            assert summary(loader) == expected
            state = saved(loader)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_iterator_state_gives_the_batches_that_followed_it(version):
    stored = json.loads((ROOT / f"tests/stored/iterator-state-v{version}.json").read_text())
    assert summary(resumed(iter(stored_job()), stored["state"])) == stored["batches"]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_stored_state_of_version_1_gives_what_threads_had_read_ahead(threads):
    stored = json.loads((ROOT / "tests/stored/ahead-state-v1.json").read_text())
    loader = sa.WebLoader(stored_job(threads), steps=9)
    assert summary(resumed(loader, stored["state"])) == stored["batches"]
