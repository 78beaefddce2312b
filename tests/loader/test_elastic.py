"""On any other count of ranks and workers, each remaining sample arrives once in its pass.

Workers are real processes. Ranks run in turn, with explicit `rank` and `world_size`.
"""

import dataclasses
import itertools
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.resume import plain, resumed, saved
from support.shards import clip_members, tar_bytes, write, zip_bytes

import shardaudio as sa
from shardaudio.engine._stage import StatefulStage
from shardaudio.engine._stage_state import Buffer, StageState

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*different numbers of steps", "error:.*(replays the epoch|were dropped)"
)

few = settings(max_examples=30, phases=[Phase.generate])  # Shrinking forks for minutes.
layouts = st.tuples(st.integers(1, 3), st.sampled_from([0, 0, 0, 2, 3]))
shard_sizes = st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(lambda s: sum(s) > 3)


def write_shards(folder, sizes, pack=tar_bytes):
    numbers, urls = itertools.count(), []
    for shard, size in enumerate(sizes):
        clips = itertools.islice(numbers, size)
        members = [it for n in clips for it in clip_members(n, 80 + n * 37 % 200, extension="wav")]
        urls.append(write(folder / f"{shard}.shard", pack(members)))
    return urls


def doubled(samples):
    for sample in samples:
        yield sample
        yield {**sample, "__key__": sample["__key__"] + "'"}


TAILS = {
    "batches": lambda samples: samples.shuffle(5).audio_batches(3),
    "buckets": lambda samples: samples.shuffle(3).audio_batches(max_seconds=0.04, buffer_size=5),
    "threads": lambda samples: samples.shuffle(3).audio_batches(2, threads=2),
    "shuffled batches": lambda samples: samples.audio_batches(2).shuffle(3),
    "doubled": lambda samples: samples.compose(sa.stateless(doubled)).shuffle(4).audio_batches(3),
}


def keys_in(batches):
    """Each comes with the draw of `with_pass`, if there is one."""
    return [
        key
        for batch in batches
        for key in (
            zip(batch["__key__"], batch["draw"], strict=True)
            if "draw" in batch
            else batch["__key__"]
        )
    ]


def start(make, layout, states=None, **options):
    ranks, workers = layout
    loaders = [
        sa.WebLoader(make(rank=rank, world_size=ranks), num_workers=workers, **options)
        for rank in range(ranks)
    ]
    return [resumed(loader, states) if states else loader for loader in loaders]


def advance(loaders, steps):
    """All ranks take these steps, as far as they can. Returns the keys and the states."""
    keys = [key for loader in loaders for key in keys_in(itertools.islice(loader, steps))]
    return keys, [saved(loader) for loader in loaders]


@few
@given(
    sizes=shard_sizes,
    pack=st.sampled_from([tar_bytes, zip_bytes]),
    dropped=st.sets(st.integers(0, 30), max_size=12),
    tail=st.sampled_from(list(TAILS)),
    shardshuffle=st.sampled_from([0, 100]),
    legs=st.lists(st.tuples(layouts, st.integers(0, 4)), min_size=1, max_size=3),
    last=layouts,
)
def test_each_sample_arrives_once_through_several_resizes(
    tmp_path_factory, sizes, pack, dropped, tail, shardshuffle, legs, last
):
    urls = write_shards(tmp_path_factory.mktemp("elastic"), sizes, pack)

    def make(**lane):
        samples = sa.WebDataset(urls, shardshuffle=shardshuffle, **lane)
        return TAILS[tail](samples.select(lambda sample: int(sample["__key__"]) not in dropped))

    keys, states = [], None
    for layout, steps in [*legs, (last, None)]:
        loaders = start(make, layout, states)
        for loader in loaders:
            loader.set_epoch(0)
        more, states = advance(loaders, steps)
        keys += more
    suffixes = ("", "'") if tail == "doubled" else ("",)
    expected = [f"{n}{suffix}" for n in {*range(sum(sizes))} - dropped for suffix in suffixes]
    assert sorted(keys) == sorted(expected)
    if expected:
        assert sorted(advance(loaders, None)[0]) == sorted(expected)


@few
@given(sizes=shard_sizes, tail=st.sampled_from(list(TAILS)), layout=layouts, cut=st.integers(0, 9))
def test_the_same_layout_gives_the_same_batches_from_the_list(
    tmp_path_factory, sizes, tail, layout, cut
):
    urls = write_shards(tmp_path_factory.mktemp("exact"), sizes)

    def make(**lane):
        return TAILS[tail](sa.WebDataset(urls, shardshuffle=100, **lane))

    loaders = start(make, layout)
    iterators = list(map(iter, loaders))
    for iterator in iterators:
        list(itertools.islice(iterator, cut))
    agains = start(make, layout, [saved(loader) for loader in loaders])
    for iterator, again in zip(iterators, agains, strict=True):
        again.set_epoch(0)
        assert plain(list(again)) == plain(list(iterator))


def with_pass(sample, generator):
    """The draw is alike for one sample in one pass, whichever lane reads it."""
    return {**sample, "draw": generator.random()}


@settings(few, max_examples=10)
@given(
    sizes=st.lists(st.integers(3, 7), min_size=3, max_size=5),
    first=layouts,
    second=layouts,
    cut=st.integers(1, 14),
)
def test_under_steps_each_sample_arrives_once_in_each_pass(
    tmp_path_factory, sizes, first, second, cut
):
    urls = write_shards(tmp_path_factory.mktemp("steps"), sizes)

    def make(**lane):
        samples = sa.WebDataset(urls, shardshuffle=100, **lane).random_map(with_pass)
        return samples.shuffle(4).audio_batches(3)

    one_lane = keys_in(start(make, (1, 0), steps=4 * sum(sizes))[0])
    before, states = advance(start(make, first, steps=1000), cut)
    after, _ = advance(start(make, second, states, steps=1000), 3 * sum(sizes))
    counts = Counter(before + after)
    assert set(counts.values()) == {1}
    assert counts.keys() >= set(one_lane[: 3 * sum(sizes)])


def test_steps_left_in_the_epoch_carry_over(corpus):
    def make(**lane):
        return sa.WebDataset(corpus[0], shardshuffle=100, **lane).audio_batches(2)

    _, states = advance(start(make, (2, 0), steps=7), 3)
    for loader in start(make, (3, 2), states, steps=7):
        assert [len(list(loader)) for _ in range(2)] == [4, 7]


def test_batch_and_buffer_sizes_may_change_with_the_layout(corpus):
    def sized(size):
        return lambda **lane: sa.WebDataset(corpus[0], **lane).shuffle(size).audio_batches(size)

    before, states = advance(start(sized(4), (2, 0)), 2)
    assert sorted(before + advance(start(sized(2), (4, 0), states), None)[0]) == corpus[1]


def test_a_rank_that_is_dealt_nothing_stays_in_the_epoch_with_the_others(corpus):
    def make(**lane):
        return sa.WebDataset(corpus[0], **lane).audio_batches(1)

    before, states = advance(start(make, (1, 0)), 39)
    assert before + advance(start(make, (3, 0), states), None)[0] == corpus[1]


@pytest.mark.parametrize("when", ["drop", "restart"])
def test_a_mix_is_dealt_again(when, corpus):
    def make(**lane):
        parts = [sa.WebDataset(urls, **lane).shuffle(3) for urls in (corpus[0][:2], corpus[0][2:])]
        parts = [part.random_map(with_pass) for part in parts]
        return sa.mix(parts, [1, 1], when_one_ends=when).shuffle(4).audio_batches(2)

    before, states = advance(start(make, (2, 2)), 3)
    keys = before + advance(start(make, (3, 0), states), None)[0]
    assert len(set(keys)) == len(keys)
    names = sorted(key for key, _ in keys)
    assert (names if when == "drop" else sorted(set(names))) == corpus[1]


def test_resampled_shards_go_on_without_repeating_a_draw(corpus):
    def make(**lane):
        samples = sa.WebDataset(corpus[0], resampled=True, **lane).random_map(with_pass)
        return samples.shuffle(5).audio_batches(4)

    before, states = advance(start(make, (2, 0), steps=99), 6)
    after, _ = advance(start(make, (3, 0), states, steps=99), 6)
    assert len(set(before + after)) == 5 * 6 * 4


def test_the_pipeline_form_is_dealt_again(corpus, monkeypatch):
    def run(ranks, workers, steps, states=None):
        keys, news = [], []
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            head = sa.SimpleShardList(corpus[0]), sa.shuffle(9), sa.split_by_node
            body = sa.tarfile_to_samples(), sa.shuffle(5), sa.to_tuple("__key__")
            dataset = sa.DataPipeline(*head, sa.split_by_worker, *body)
            loader = sa.WebLoader(dataset, batch_size=2, num_workers=workers)
            batches = itertools.islice(resumed(loader, states) if states else loader, steps)
            keys += [key for (batch,) in batches for key in batch]
            news.append(saved(loader))
        return keys, news

    before, states = run(2, 2, 3)
    assert sorted(before + run(3, 0, None, states)[0]) == corpus[1]


@pytest.mark.parametrize(
    ("stages", "reason"),
    [
        (lambda samples: samples.compose(lambda source: source), "stateless"),
        (lambda samples: samples.slice(9), "slice counts within each lane"),
    ],
)
def test_what_cannot_be_dealt_again_is_refused(stages, reason, corpus):
    def make(**lane):
        return stages(sa.WebDataset(corpus[0], **lane)).audio_batches(2)

    _, states = advance(start(make, (2, 0)), 2)
    with pytest.raises(sa.StateError, match=reason):
        start(make, (3, 0), states)


@dataclasses.dataclass
class DelayState(StageState):
    waiting: Buffer = dataclasses.field(default_factory=Buffer)


class Delay(StatefulStage):
    """A stage that the library does not know, with a buffer under a name of its own."""

    def new_state(self):
        return DelayState()

    def iterate(self, inputs, state, context):
        for value in inputs:
            state.waiting.add(context.current_id, value)
            if len(state.waiting) > 4:
                context.current_id, value = state.waiting.take_first()
                yield value
        while state.waiting:
            context.current_id, value = state.waiting.take_first()
            yield value


def test_a_new_stage_with_state_is_resharded_with_no_code_of_its_own(corpus):
    def make(workers):
        dataset = sa.WebDataset(corpus[0], shardshuffle=9).compose(Delay())
        return sa.WebLoader(dataset, batch_size=None, num_workers=workers)

    loader, later = make(0), make(2)
    first = list(itertools.islice(loader, 7))
    later.load_state_dict(loader.state_dict())
    assert sorted(sample["__key__"] for sample in [*first, *later]) == corpus[1]
