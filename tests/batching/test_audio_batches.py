import contextlib
import gc
import io
import itertools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.outside import program, shared
from support.resume import check_resume, plain, resumed, saved
from support.shards import Collect, batch_keys, clip_members, keys_of, tar_bytes, write
from support.sounds import encode, signal

import shardaudio as sa


def dataset(tmp_path, *samples, **options):
    members = list(itertools.chain(*samples))
    return sa.WebDataset(write(tmp_path / "x.tar", tar_bytes(members)), **options)


def silent(lengths, rate=10):
    samples = [{"__key__": str(i), "wav": (torch.zeros(1, n), rate)} for i, n in enumerate(lengths)]
    return sa.FluidWrapper(samples)


def damaged(key):
    (name, audio), label = clip_members(key, 1500)
    return [(name, audio[:-9] + bytes(9)), label]


@pytest.mark.parametrize("options", [{"batch_size": 7}, {"max_seconds": 0.7, "buffer_size": 15}])
@pytest.mark.parametrize("decoded", [False, True])
def test_rows_hold_their_clip_then_zeros(options, decoded, corpus, backend):
    urls, keys = corpus
    samples = sa.WebDataset(urls).decode("audio") if decoded else sa.WebDataset(urls)
    batches = list(samples.audio_batches(**options, mono=True))  # All are kept: none is reused.
    assert sorted(batch_keys(batches)) == keys
    for batch in batches:
        assert " ".join(batch) == "audio lengths sample_rate __key__ __url__ json __seed__"
        assert (batch["audio"].dtype, batch["lengths"].dtype) == (torch.float32, torch.int64)
        assert batch["audio"].is_contiguous()
        assert batch["audio"].shape == (len(batch["__key__"]), batch["lengths"].max())
        assert batch["sample_rate"] == 16000
        assert [label["key"] for label in batch["json"]] == batch["__key__"]
        for row, length, label in zip(batch["audio"], batch["lengths"], batch["json"], strict=True):
            assert np.array_equal(row[:length], signal(label["frames"], 1, label["seed"])[0])
            assert not row[length:].any()


def test_batch_size_alone_keeps_the_order(corpus):
    urls, keys = corpus
    assert batch_keys(sa.WebDataset(urls).audio_batches(16)) == keys
    assert batch_keys(sa.WebDataset(urls).audio_batches(16, drop_last=True)) == keys[:32]


def test_formats_rates_and_channels_mix_when_converted(tmp_path):
    kinds = [("flac", 16000, 1), ("wav", 44100, 2), ("mp3", 48000, 2), ("opus", 24000, 1)]
    samples = [clip_members(f"k{i}", 7001, i, *kind) for i, kind in enumerate(kinds)]
    (batch,) = dataset(tmp_path, *samples).audio_batches(9, sample_rate=16000, mono=True)
    for row, length, members in zip(batch["audio"], batch["lengths"], samples, strict=True):
        assert torch.equal(row[:length], sa.load(members[0][1], sample_rate=16000, mono=True)[0][0])


def test_m4a_is_not_held_decoded_but_arrives(tmp_path):
    program("ffmpeg", "-i", "-", tmp_path / "a.m4a", data=encode(signal(9000), "wav"))
    members = [("a.m4a", (tmp_path / "a.m4a").read_bytes())]
    (batch,) = dataset(tmp_path, members).audio_batches(max_seconds=9)
    assert torch.equal(batch["audio"][0], sa.load(tmp_path / "a.m4a")[0])


def test_channels_are_kept_without_mono(tmp_path):
    samples = clip_members("a", 5000, 1, channels=2), clip_members("b", 9000, 2, channels=2)
    (batch,) = dataset(tmp_path, *samples).audio_batches(2)
    assert batch["audio"].shape == (2, 2, 9000)
    assert np.array_equal(batch["audio"][0], np.pad(signal(5000, 2, 1), [(0, 0), (0, 4000)]))


def test_a_member_that_a_sample_lacks_is_none(tmp_path):
    samples = clip_members("a", 0, 0, "wav")[:1], [*clip_members("b", 9), ("b.txt", b"hi")]
    (batch,) = dataset(tmp_path, *samples).audio_batches(2)
    assert (batch["txt"], batch["lengths"].tolist()) == ([None, "hi"], [0, 9])


@pytest.mark.parametrize("name", ["audio", "speech"])
def test_audio_under_any_name_is_found(name, tmp_path):
    (batch,) = dataset(tmp_path, clip_members("a", 99)).rename(**{name: "flac"}).audio_batches(1)
    assert np.array_equal(batch["audio"][0], signal(99))


def test_field_chooses_among_clips_and_the_others_are_decoded(tmp_path):
    members = [("a.mix.wav", encode(signal(90), "wav")), ("a.s1.flac", encode(signal(90, 1, 1)))]
    (batch,) = dataset(tmp_path, members).audio_batches(1, field="mix.flac;mix.wav")
    assert np.array_equal(batch["audio"][0], signal(90))
    assert np.array_equal(batch["s1.flac"][0][0], signal(90, 1, 1))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (clip_members("b", 1500, rate=8000), "8000 Hz.*sample_rate="),
        (clip_members("b", 1500, channels=2), "2 channels.*mono=True"),
        (clip_members("b", 16001), "max_seconds=1"),
        ([*clip_members("b", 1500), ("b.lengths", b"1")], "'lengths'.*rename"),
        ([*clip_members("b", 1500), ("b.2.wav", b"")], "field=.*last-dot"),
        (clip_members("b", 1500)[1:], "no audio"),
        ([clip_members("b", 1500)[0], ("b.json", b"{")], "JSON"),
        ([("b.wav", encode(signal(99), "wav")[:-2])], "truncated"),
        (damaged("b"), "damaged"),
    ],
)
def test_an_unfit_sample_goes_to_the_handler(bad, message, tmp_path):
    samples = dataset(tmp_path, clip_members("a", 900), bad, clip_members("c", 900))
    with pytest.raises(sa.ShardAudioError, match=rf"x\.tar, member 'b.*{message}"):
        list(samples.audio_batches(max_seconds=1))
    lenient = samples.audio_batches(max_seconds=1, handler=sa.ignore_and_continue)
    assert [sorted(batch["__key__"]) for batch in lenient] == [["a", "c"]]
    assert lenient.stats["skipped"] == 1


def of_formats(letters):
    """Mono at 10 Hz, but for `s`, which is stereo, and `r`, which has another rate."""
    return [
        {"__key__": str(n), "wav": (torch.zeros(1 + (kind == "s"), 5), 10 + (kind == "r"))}
        for n, kind in enumerate(letters)
    ]


@pytest.mark.parametrize("options", [{}, {"max_seconds": 9, "buffer_size": 3}, {"threads": 2}])
@pytest.mark.parametrize(
    ("letters", "message"),
    [
        ("m" + "s" * 50, "'2.wav'.*2 channels.*mono=True.*2 clips .* only 1 kept"),
        ("m" + "r" * 50, "11 Hz.*sample_rate=.*2 clips .* only 1 kept"),
        ("mmmsrsmsrm", "'8.wav'.*5 clips .* only 4 kept"),
    ],
)
def test_skips_for_format_that_outnumber_the_clips_kept_are_an_error(letters, message, options):
    samples = sa.FluidWrapper(of_formats(letters))
    with pytest.raises(sa.SampleError, match=message):
        list(samples.audio_batches(2, handler=sa.ignore_and_continue, **options))


@pytest.mark.parametrize("options", [{}, {"max_seconds": 9, "buffer_size": 3}, {"threads": 2}])
def test_a_resume_keeps_the_count_of_skips_for_format(options, tmp_path):
    samples = [clip_members(f"k{n:02}", 99, channels=1 + (n >= 8)) for n in range(17)]

    def loader(count):
        clips = dataset(tmp_path, *samples).select(lambda s: int(s["__key__"][1:]) < count)
        return sa.WebLoader(clips.audio_batches(2, handler=sa.ignore_and_continue, **options))

    assert len(batch_keys(check_resume(lambda: loader(16), epochs=1)[0])) == 8
    stopped = loader(17)
    next(iter(stopped))
    with pytest.raises(sa.SampleError, match=r"9 clips .* only 8 kept"):
        list(resumed(loader(17), saved(stopped)))


def test_two_workers_of_a_stock_loader_deliver_one_rate(tmp_path):
    urls = [
        write(tmp_path / f"{rate}.tar", tar_bytes(clip_members(f"k{rate}", 99, rate=rate)))
        for rate in (8000, 16000)
    ]
    batches, rates = sa.WebDataset(urls).audio_batches(1, handler=sa.ignore_and_continue), []
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2)
    with pytest.raises(sa.SampleError, match=r"another worker have \d+ Hz.*sample_rate="):
        list(map(rates.append, (batch["sample_rate"] for batch in loader)))
    assert len(rates) <= 1


def test_one_stage_serves_loaders_of_different_rates(tmp_path):
    stage = sa.audio_batches(1)
    for rate, workers in (8000, 2), (16000, 1):
        samples = dataset(tmp_path, *(clip_members(key, 99, rate=rate) for key in "ab"))
        loader = torch.utils.data.DataLoader(samples.compose(stage), None, num_workers=workers)
        assert [batch["sample_rate"] for batch in loader] == [rate, rate]


@pytest.mark.parametrize("options", [{}, {"max_seconds": 99, "buffer_size": 5}])
def test_a_row_that_fails_to_decode_is_replaced(options, tmp_path):
    samples = [damaged(k) if k in "bcg" else clip_members(k, 1500) for k in "abcdefghijkl"]
    errors = Collect()
    batches = list(dataset(tmp_path, *samples).audio_batches(3, handler=errors, **options))
    assert [len(batch["audio"]) for batch in batches] == [3, 3, 3]
    assert sorted(batch_keys(batches)) == list("adefhijkl")
    assert sorted(error.member for error in errors) == ["b.flac", "c.flac", "g.flac"]


def test_a_stop_handler_ends_the_pass_at_the_bad_row(tmp_path):
    samples = [damaged(k) if k == "e" else clip_members(k, 1500) for k in "abcdefg"]
    batches = dataset(tmp_path, *samples).audio_batches(3, handler=sa.ignore_and_stop)
    assert batch_keys(batches) == list("abcd")


@given(
    lengths=st.lists(st.integers(0, 100), max_size=80),
    buffer_size=st.integers(1, 50),
    batch_size=st.none() | st.integers(1, 9),
    drop_last=st.booleans(),
)
def test_max_seconds_caps_each_batch_and_loses_nothing(lengths, buffer_size, batch_size, drop_last):
    options = {"max_seconds": 10, "buffer_size": buffer_size, "drop_last": drop_last}
    batches = list(silent(lengths).audio_batches(batch_size, **options))
    assert all(
        b["audio"].numel() <= 100 and len(b["audio"]) <= (batch_size or 100) for b in batches
    )
    keys = [int(key) for key in batch_keys(batches)]
    missing = [lengths[i] for i in set(range(len(lengths))) - set(keys)]
    assert len(keys) == len(set(keys))
    assert not missing or (drop_last and len(missing) * max(missing) < 100)


def test_no_clip_waits_for_ever_in_an_endless_stream():
    lengths = [1, 99, *[20, 21, 22, 23] * 500]
    early = itertools.islice(silent(lengths).audio_batches(max_seconds=10, buffer_size=21), 30)
    assert {"0", "1"} <= set(batch_keys(early))


def test_padding_wastes_under_a_tenth_on_librispeech(tmp_path):
    paths = sorted(shared("data/librispeech").rglob("*.flac"))
    shards = [
        write(tmp_path / f"{i}.tar", tar_bytes((p.name, p.read_bytes()) for p in paths[i::8]))
        for i in range(8)
    ]
    samples = sa.WebDataset(shards * 10, shardshuffle=100).shuffle(1000)
    batches = samples.audio_batches(max_seconds=200, sample_rate=16000, mono=True)
    counts = [
        (len(batch["audio"]), batch["lengths"].sum(), batch["audio"].numel())
        for batch in sa.WebLoader(batches, num_workers=2)
    ]
    clips, frames, padded = np.sum(counts, axis=0)
    assert clips == 10 * len(paths)
    assert 1 - frames / padded < 0.1


@pytest.mark.parametrize("rate", [None, 22050])
def test_crops_have_one_length_and_match_the_audio_handlers(rate, corpus):
    samples, options = sa.WebDataset(corpus[0], seed=4), {"sample_rate": rate, "crop_seconds": 0.1}
    rows = samples.audio_batches(6, **options).unbatched()
    for row, sample in zip(rows, samples.decode(sa.Audio(**options)), strict=True):
        assert row["sample_rate"] == (rate or 16000)
        assert torch.equal(row["audio"][:, : row["lengths"]], sample["flac"][0])
        if row["json"]["frames"] >= 1600:
            assert row["lengths"] == row["sample_rate"] // 10


def test_the_output_does_not_depend_on_threads_and_none_is_left(corpus):
    def read(threads):
        samples = sa.WebDataset(corpus[0], seed=1).shuffle(9)
        batches = samples.audio_batches(max_seconds=0.5, crop_seconds=0.1, threads=threads)
        return [(batch["__key__"], batch["audio"].tolist()) for batch in batches]

    before = set(threading.enumerate())
    assert read(None) == read(3)
    next(iter(sa.WebDataset(corpus[0]).audio_batches(8, threads=3)))
    assert set(threading.enumerate()) <= before


@pytest.fixture
def faulty(tmp_path):
    """Some clips fail when they are opened, some when they are checked, and some when decoded."""
    odd = {"e": damaged("e"), "h": [("h.flac", b"fLaC")], "k": damaged("k")}
    odd["n"] = clip_members("n", 900, rate=8000)
    samples = [odd.get(key) or clip_members(key, 1500, ord(key)) for key in "abcdefghijklmnopqr"]
    return lambda skipped="": dataset(tmp_path, *samples).select(
        lambda sample: sample["__key__"] not in skipped
    )


@pytest.mark.parametrize("options", [{}, {"max_seconds": 9, "buffer_size": 4}])
@pytest.mark.parametrize("skipped", ["", "e", "eh", "ehk"])
@pytest.mark.parametrize("answer", ["raise", True, False])
def test_threads_meet_each_fault_where_one_thread_does(answer, skipped, options, faulty):
    def events(threads):
        log = []

        def handler(error):
            log.append(error.member)
            return sa.reraise_exception(error) if answer == "raise" else answer

        batches = faulty(skipped).audio_batches(3, threads=threads, handler=handler, **options)
        with contextlib.suppress(sa.ShardAudioError):
            for batch in batches:
                log.append(plain(batch))
        return log

    assert events(3) == events(1)


@pytest.mark.parametrize("options", [{}, {"max_seconds": 9, "buffer_size": 4}])
@pytest.mark.parametrize("skipped", ["", "e"])
@pytest.mark.parametrize("handler", [sa.ignore_and_continue, sa.ignore_and_stop])
def test_a_state_holds_what_threads_read_ahead_for_any_count(handler, skipped, options, faulty):
    counts = itertools.cycle([2, 1, 2, 2, 1])

    def make():
        more = {"threads": next(counts), "handler": handler}
        return sa.WebLoader(faulty(skipped).audio_batches(3, **more, **options))

    check_resume(make, epochs=1)


def test_threads_take_the_next_batchs_samples_only_where_a_state_can_hold_them(corpus):
    def taken(samples, threads):
        seen = []
        batches = samples.map(lambda sample: seen.append(sample) or sample)
        next(iter(batches.audio_batches(4, threads=threads)))
        return len(seen)

    shards = sa.WebDataset(corpus[0])
    opaque = shards.compose(lambda samples: (sample for sample in samples))
    assert [taken(shards, 1), taken(shards, 2), taken(opaque, 2)] == [4, 8, 4]


def test_an_iterators_state_keeps_the_batch_that_an_error_cut_short(corpus):
    def batches(bad_key):
        samples = sa.WebDataset(corpus[0]).map(lambda s: s if s["__key__"] != bad_key else 1 / 0)
        return iter(samples.audio_batches(4, threads=2))

    failing, keys = batches(corpus[1][13]), []
    with pytest.raises(ZeroDivisionError):
        list(map(keys.extend, (batch["__key__"] for batch in failing)))
    keys += batch_keys(resumed(batches(None), saved(failing)))
    assert keys == corpus[1][:13] + corpus[1][14:]


def test_threads_begin_no_pass_that_would_change_later_epochs(corpus):
    def epochs(threads):
        inner = sa.WebDataset(corpus[0][0]).slice(7).compose(sa.detshuffle(7)).repeat()
        batches = sa.FluidWrapper(inner).audio_batches(7, threads=threads).with_epoch(1)
        return [batch_keys(batches) for _ in range(3)]

    assert epochs(3) == epochs(1)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("handler", [sa.ignore_and_stop, sa.reraise_exception])
def test_a_clip_that_ends_the_pass_leaves_no_shard_open(handler, threads, tmp_path):
    samples = [clip_members(f"k{n}", 900) if n != 3 else [("b.flac", b"fLaC")] for n in range(99)]
    batches = dataset(tmp_path, *samples).audio_batches(2, handler=handler, threads=threads)
    gc.collect()
    gc.disable()
    try:
        with contextlib.suppress(sa.DecodingError):
            list(batches)
        files = [file for file in gc.get_objects() if type(file) is io.FileIO and not file.closed]
    finally:
        gc.enable()
    assert str(tmp_path / "x.tar") not in [file.name for file in files]


def test_a_state_loses_nothing_to_an_error_met_while_reading_ahead(corpus):
    def loader(bad_key):
        samples = sa.WebDataset(corpus[0]).map(lambda s: s if s["__key__"] != bad_key else 1 / 0)
        return sa.WebLoader(samples.audio_batches(4, threads=2))

    failing, batches = loader(corpus[1][13]), []
    with pytest.raises(ZeroDivisionError):
        list(map(batches.append, failing))
    batches += resumed(loader(None), saved(failing))
    assert batch_keys(batches) == corpus[1]


@pytest.mark.parametrize("crop_seconds", [None, 0.4])
def test_flac_of_all_kinds_in_one_batch_is_as_each_clip_alone(crop_seconds, tmp_path, backend):
    samples = []
    for n, (frames, options) in enumerate(
        [(30_000, "-0"), (9, "-8"), (70_000, "-b192"), (5000, "-l32"), (41_000, "-b4608")] * 2
    ):
        wav = encode(signal(frames, 1, n), "wav", subtype=("PCM_16", "PCM_24")[n % 2])
        flac = program("flac", "-s", "--lax", options, "-c", "-", data=wav)
        samples.append([(f"{n}.flac", flac + b"TAG" + bytes(125) if n == 4 else flac)])
    clips = dataset(tmp_path, *samples, seed=1)
    (batch,) = clips.audio_batches(10, mono=True, crop_seconds=crop_seconds)
    alone = clips.decode(sa.Audio(crop_seconds=crop_seconds))
    for row, length, sample in zip(batch["audio"], batch["lengths"], alone, strict=True):
        assert torch.equal(row[:length], sample["flac"][0][0])
        assert not row[length:].any()


@pytest.mark.parametrize("harm", ["joined", "cut at a frame", "cut in a frame"])
def test_flac_of_a_wrong_length_fails_in_a_batch_as_it_does_alone(harm, tmp_path, backend):
    whole = encode(signal(20_000))
    last_frame = whole.rindex(b"\xff\xf8")
    data = {"joined": whole * 2, "cut at a frame": whole[:last_frame]}.get(harm, whole[:-3])
    with pytest.raises(sa.AudioError) as alone:
        sa.load(data)
    errors, samples = Collect(), (clip_members("a", 9000), [("b.flac", data)])
    assert batch_keys(dataset(tmp_path, *samples).audio_batches(2, handler=errors)) == ["a"]
    assert [str(alone.value) in str(error) for error in errors] == [True]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ((np.zeros((900, 2)), 16000), "shape"),
        ((torch.zeros(9, dtype=torch.int16), 16000), "int16"),
        (torch.zeros(9), "Tensor"),
    ],
)
def test_decoded_audio_that_is_ambiguous_is_refused(value, message):
    with pytest.raises(sa.DecodingError, match=message):
        list(sa.FluidWrapper([{"__key__": "a", "wav": value}]).audio_batches(1))


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 0}, {"max_seconds": -1}, {"batch_size": 1, "crop_seconds": 0}]
)
def test_impossible_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=list(options)[-1] if options else "max_seconds"):
        silent([]).audio_batches(**options)


def test_select_duration_includes_both_bounds_and_does_not_decode(tmp_path):
    samples = [clip_members(k, n) for k, n in zip("abcd", [799, 800, 1600, 1601], strict=True)]
    selected = list(dataset(tmp_path, *samples, damaged("e")).select_duration(0.05, 0.1))
    assert keys_of(selected) == ["b", "c", "e"]
    assert isinstance(selected[0]["flac"], bytes)
    assert keys_of(silent([5, 50]).select_duration(max_seconds=1)) == ["0"]
    with pytest.raises(sa.DecodingError, match=r"a\.wav.*empty"):
        list(dataset(tmp_path, [("a.wav", b"")]).select_duration(1))


KEEPERS = {
    "the batch": lambda audio: audio,
    "a view": lambda audio: audio[1, 5:],
    "an array": lambda audio: audio.numpy()[1:],
    "a storage": lambda audio: torch.empty(0).set_(audio.untyped_storage()),
    "DLPack": lambda audio: np.from_dlpack(audio),
}


@pytest.mark.parametrize("keep", KEEPERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_what_is_kept_of_a_batch_is_never_overwritten(keep, workers, corpus):
    batches = sa.WebDataset(corpus[0] * 4).audio_batches(2, mono=True)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers)
    kept = []
    for step, batch in enumerate(loader):
        for row, label in zip(batch["audio"], batch["json"], strict=True):
            clip = signal(label["frames"], 1, label["seed"])[0]
            assert np.array_equal(row, np.pad(clip, (0, len(row) - len(clip))))
        if step % 3 == 0 and len(batch["audio"]) == 2:
            part = KEEPERS[keep](batch["audio"])
            kept.append((part, np.asarray(part).copy()))
    assert len(kept) > 20
    assert all(np.array_equal(part, copy) for part, copy in kept)


def compare_later(inbox, outbox):
    audio = inbox.get()
    outbox.put(audio.numpy().tobytes())
    inbox.get()
    outbox.put(audio.numpy().tobytes())


def test_a_batch_that_was_passed_on_to_another_process_is_never_overwritten(corpus):
    context = torch.multiprocessing.get_context("fork")
    inbox, outbox = context.Queue(), context.Queue()
    other = context.Process(target=compare_later, args=(inbox, outbox), daemon=True)
    other.start()
    batches = iter(sa.WebLoader(sa.WebDataset(corpus[0]).audio_batches(2), num_workers=1))
    inbox.put(next(batches)["audio"])
    before = outbox.get()
    assert sum(1 for _ in batches) == 19
    inbox.put(None)
    assert outbox.get() == before
    other.join()


def test_batches_leave_a_worker_where_python_lacks_memfd(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    batches = silent([3, 5]).audio_batches(2)
    (batch,) = sa.WebLoader(batches, num_workers=1, multiprocessing_context="fork")
    assert torch.equal(batch["audio"], torch.zeros(2, 1, 5))
