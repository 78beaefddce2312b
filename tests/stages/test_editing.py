"""windows, crops, speed and channels. Expected samples come from slices and from soxr."""

import json
import math
import pickle
import tracemalloc
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.outside import program
from support.resume import check_resume, plain, resumed, saved
from support.shards import Collect, batch_keys, keys_of, tar_bytes, write, write_corpus
from support.sounds import encode, reference, signal

import shardaudio as sa
from shardaudio.audio import _av, _transforms
from shardaudio.audio._flac import FlacClip

pytestmark = pytest.mark.filterwarnings(
    "error:.*(replays the epoch|were dropped)", "ignore:.*different numbers of steps"
)

RATE = 16000
SOUND = signal(40_000, 2)
FLAC = encode(SOUND)
either_form = pytest.mark.parametrize("form", ["encoded", "decoded", "read by a map"])


def dataset(*samples, form="encoded"):
    made = sa.FluidWrapper([{"__key__": "x", "__url__": "a.tar", **each} for each in samples])
    return in_form(made, form)


def in_form(samples, form):
    if form == "decoded":
        return samples.decode("audio")
    return samples.map(lambda sample: {**sample}) if form == "read by a map" else samples


def audio_of(samples, field="flac", **options):
    return [sample[field][0].numpy() for sample in samples.decode(sa.Audio(**options))]


def resampled(sound, step):
    """With silence around it, at `step` frames from each output to the next."""
    padded = np.pad(sound, ((0, 0), (0, 50)))
    return soxr.resample(padded.T, step.numerator, step.denominator, "HQ").T


def assert_close(audio, expected):
    np.testing.assert_allclose(audio, expected[:, : audio.shape[1]], rtol=0, atol=2e-5)


@either_form
@pytest.mark.parametrize(
    ("seconds", "hop", "starts"),
    [
        (1, None, [0, 1, 2]),
        (1.25, None, [0, 1.25]),
        (1, 0.5, [0, 0.5, 1, 1.5]),
        (1, 0.7, [0, 0.7, 1.4, 2.1]),
        (0.25, 1.25, [0, 1.25]),
        (2.5, 0.1, [0]),
        (30, None, [0]),
    ],
)
def test_the_last_window_is_the_first_that_reaches_the_end(form, seconds, hop, starts):
    windows = dataset({"flac": FLAC, "txt": "label"}, form=form).windows(seconds, hop)
    assert [(w["__key__"], w["__offset__"], w["txt"]) for w in windows] == [
        (f"x-win{number}", start, "label") for number, start in enumerate(starts)
    ]
    for audio, start in zip(audio_of(windows), starts, strict=True):
        np.testing.assert_array_equal(
            audio, SOUND[:, round(start * RATE) :][:, : int(seconds * RATE)]
        )


def test_windows_of_no_whole_number_of_frames_leave_no_gap():
    windows = dataset({"flac": encode(SOUND, rate=22050)}).windows(0.1234)
    np.testing.assert_array_equal(np.concatenate(audio_of(windows), axis=1), SOUND)


def test_windows_cover_the_longest_stem_at_each_ones_rate():
    high = signal(44100 * 3 + 7, seed=1)
    windows = dataset({"a.flac": FLAC, "b.wav": encode(high, "wav", 44100), "c.wav": None})
    windows = windows.windows(1)
    assert [audio.shape[1] for audio in audio_of(windows, "a.flac")] == [RATE, RATE, 8000, 0]
    for number, audio in enumerate(audio_of(windows, "b.wav")):
        np.testing.assert_array_equal(audio, high[:, number * 44100 :][:, :44100])


def test_a_change_to_one_windows_labels_leaves_the_others_alone():
    def mark(sample):
        sample["meta"]["offset"] = sample["__offset__"]
        return sample

    windows = list(dataset({"flac": FLAC, "meta": {}}).windows(1).map(mark))
    assert [window["meta"]["offset"] for window in windows] == [0, 1, 2]


@either_form
def test_crops_are_neighbours_and_new_in_each_epoch(form):
    stems = {"mix.flac": FLAC, "s1.wav": encode(-SOUND, "wav")}
    short = {"__key__": "y", "mix.flac": encode(SOUND[:, :99]), "s1.wav": encode(-SOUND[:, :99])}
    crops, offsets = dataset(stems, short, form=form).crops(3, 0.5).decode("audio"), []
    for epoch in (0, 1, 0):
        crops.set_epoch(epoch)
        samples = list(crops)
        assert keys_of(samples) == [f"{key}-crop{n}" for key in "xy" for n in range(3)]
        for sample, frames in zip(samples, [8000] * 3 + [99] * 3, strict=True):
            expected = SOUND[:, round(sample["__offset__"] * RATE) :][:, :frames]
            np.testing.assert_array_equal(sample["mix.flac"][0], expected)
            np.testing.assert_array_equal(sample["s1.wav"][0], -expected)
        offsets.append([sample["__offset__"] for sample in samples[:3]])
    assert offsets[0] == offsets[2]
    assert len({*offsets[0], *offsets[1]}) == 6


@pytest.mark.parametrize(
    ("form", "ending"),
    [
        ("encoded", "decode"),
        ("read by a map", "decode"),
        ("encoded", "batch"),
        ("decoded", "batch"),
    ],
)
def test_an_offset_counts_from_the_recording_through_every_kind_of_cut(form, ending, tmp_path):
    rows = [{"audio_filepath": "x.flac", "offset": start, "duration": 1} for start in (0.25, 1.5)]
    manifest = write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows)).encode())
    parts = in_form(dataset({"flac": FLAC}).join(manifest), form).windows(0.5).crops(2, 0.3)
    if ending == "decode":
        samples = parts.decode(sa.Audio(crop_seconds=0.1))
        found = [(sample["__offset__"], sample["flac"][0]) for sample in samples]
    else:
        (batch,) = parts.audio_batches(8, crop_seconds=0.1)
        found = list(zip(batch["__offset__"], batch["audio"], strict=True))
    for (offset, audio), start in zip(found, np.repeat([0.25, 0.75, 1.5, 2], 2), strict=True):
        assert start <= offset <= start + 0.4
        np.testing.assert_array_equal(audio, SOUND[:, round(offset * RATE) :][:, :1600])


@either_form
def test_an_offset_after_speed_is_in_seconds_of_the_recording(form):
    windows = in_form(dataset({"flac": FLAC}).speed([1.25]), form).windows(0.8)
    assert [(w["__offset__"], w["__speed__"]) for w in windows] == [(n, 1.25) for n in range(3)]


def test_windows_of_a_loose_files_segment_count_from_the_file(tmp_path):
    write(tmp_path / "x.flac", FLAC)
    manifest = write(tmp_path / "rows.csv", b"file,offset,duration\nx.flac,1,1\n")
    assert [window["__offset__"] for window in sa.Files(manifest).windows(0.5)] == [1, 1.5]


def test_segments_cannot_be_cut_after_speed(tmp_path):
    manifest = write(tmp_path / "rows.csv", b"file,offset,duration\nx.flac,1,1\n")
    with pytest.raises(sa.SampleError, match=r"Put join\(\) before speed"):
        list(dataset({"flac": FLAC}).speed([0.9]).join(manifest))


@either_form
@pytest.mark.parametrize("factor", ["0.9", "1.1", "1.0137", "2"])
def test_speed_resamples(form, factor):
    (audio,) = audio_of(dataset({"flac": FLAC}, form=form).speed([float(factor)]))
    assert audio.shape == (2, math.ceil(40_000 / Fraction(factor)))
    assert_close(audio, resampled(SOUND, Fraction(factor)))


@given(
    factor=st.sampled_from(["0.9", "0.95", "1.1", "1.5"]),
    rates=st.sampled_from([(16000, 16000), (48000, 16000), (44100, 16000), (8000, 16000)]),
    frames=st.integers(500, 4000).map(lambda n: 3 * n),
    channel=st.sampled_from([[0, 1], [1], [1, 1, 0]]),
)
def test_a_window_after_speed_is_a_slice_of_one_pass(factor, rates, frames, channel):
    stored, wanted = rates
    frames = 441 * (frames // 441) if stored == 44100 else frames
    sound = SOUND[:, :15_000]
    sped = dataset({"wav": encode(sound, "wav", stored)}).speed([float(factor)])
    windows = audio_of(sped.windows(frames / stored).channels(channel), "wav", sample_rate=wanted)
    expected = resampled(sound[channel], Fraction(factor) * stored / wanted)
    assert_close(np.concatenate(windows, axis=1), expected)


def test_speed_after_a_window_hears_only_that_window():
    sped = audio_of(dataset({"flac": FLAC}).windows(1).speed([0.9]), sample_rate=8000, mono=True)
    assert_close(sped[1], resampled(SOUND[:, RATE : 2 * RATE].mean(0)[None], Fraction(9, 5)))


def test_any_chain_is_one_pass_over_the_chosen_channels(monkeypatch, instruction_set):
    calls, resample_into = [], _transforms.resample_into

    def spy(samples, from_rate, to_rate, out):
        calls.append((len(samples), Fraction(from_rate, to_rate), samples.shape[1] < 20_000))
        resample_into(samples, from_rate, to_rate, out)

    monkeypatch.setattr(_transforms, "resample_into", spy)
    monkeypatch.setattr(FlacClip, "read_into", None)  # The rows must share the kernel's lanes.
    array = dataset({"flac": encode(signal(100_000, 8), rate=48000)})
    edited = array.windows(1.5).speed(0.9).channels([7]).crops(1, 0.25).speed(1.1).channels(2)
    (batch,) = edited.audio_batches(2, sample_rate=RATE)
    assert calls == [(1, Fraction(99, 100) * 3, True)] * 2
    assert batch["audio"].shape == (2, 2, 3637)


def test_factors_are_drawn_evenly_and_buckets_see_the_new_duration(tmp_path):
    members = [(f"{n}.flac", encode(SOUND[:1, :990])) for n in range(300)]
    clips = sa.WebDataset(write(tmp_path / "a.tar", tar_bytes(members)), seed=0)
    sped = clips.speed([0.9, 1.0, 1.1])
    batches = list(sped.audio_batches(max_seconds=1, mono=True))
    assert max(batch["audio"].numel() for batch in batches) <= RATE
    rows = (zip(batch["__speed__"], batch["lengths"].tolist(), strict=True) for batch in batches)
    counts = Counter(row for batch in rows for row in batch)
    assert set(counts) == {(0.9, 1100), (1.0, 990), (1.1, 900)}
    assert min(counts.values()) > 70
    assert {sample["__speed__"] for sample in sped.select_duration(1000 / RATE)} == {0.9}
    assert len({sample["__speed__"] for sample in clips.speed([1, 2]).speed([1, 2])}) == 3


@either_form
@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [
        (SOUND[:1], 2, SOUND[[0, 0]]),
        (SOUND, 2, SOUND),
        (SOUND, 1, SOUND.mean(0)[None]),
        (SOUND, [1], SOUND[1:]),
        (SOUND, np.array([1, 0, 1]), SOUND[[1, 0, 1]]),
    ],
)
def test_channels(form, stored, asked, expected):
    chosen = dataset({"flac": encode(stored)}, form=form).channels(asked)
    np.testing.assert_array_equal(audio_of(chosen)[0], expected)
    (batch,) = chosen.audio_batches(1, mono=True)
    np.testing.assert_allclose(batch["audio"][0], expected.mean(0), atol=1e-7)


@pytest.mark.parametrize(
    ("stage", "arguments", "sample", "message"),
    [
        (sa.channels, [[2]], {"flac": FLAC}, r"x\.flac.*no channel 2"),
        (sa.channels, [3], {"flac": FLAC}, r"x\.flac.*channels\(\[0, 1\]\)"),
        (sa.speed, [[0.9]], {"txt": b"a"}, "finds no audio"),
        (sa.windows, [1], {"samples": [0.5]}, "finds no audio"),
        (sa.crops, [2, 0.1], {"flac": encode(signal(99_000)), "wav": encode(signal(9))}, "stem"),
    ],
)
def test_a_sample_that_does_not_suit_goes_to_the_handler(stage, arguments, sample, message):
    samples, errors = dataset(sample, {"flac": encode(signal(9, 3))}), Collect()
    with pytest.raises(sa.ShardAudioError, match=rf"a\.tar.*{message}"):
        list(sa.DataPipeline(samples, stage(*arguments)))
    assert list(sa.DataPipeline(samples, stage(*arguments, handler=errors)))
    assert len(errors) == 1


def test_damage_goes_to_the_handler_of_the_stage_that_decodes():
    samples = dataset({"flac": b"fLaC"}, {"__key__": "cut", "flac": FLAC[: len(FLAC) * 7 // 8]})
    errors = Collect()
    batches = samples.channels(1).speed([1]).windows(1).crops(1, 1).audio_batches(9, handler=errors)
    assert batch_keys(batches) == ["cut-win0-crop0", "cut-win1-crop0"]
    assert [error.member for error in errors] == ["x-win0-crop0.flac", "cut-win2-crop0.flac"]


@pytest.mark.parametrize(
    "call",
    [
        *("windows(0)", "windows(None)", "windows(1, -1)", "crops(0, 1)", "crops(1.5, 2)"),
        *("crops(2, None)", "speed([])", "speed([0])", "speed([90, 110])", "speed('fast')"),
        *("channels(0)", "channels([])", "channels([-1])", "channels(True)", "channels(1.0)"),
    ],
)
def test_bad_arguments_are_refused_at_once(call):
    with pytest.raises(ValueError, match="not"):
        eval(f"sa.{call}")


def test_writers_take_edited_samples(tmp_path):
    edited = dataset({"flac": FLAC, "txt": b"label"}).channels([1]).speed([1.1]).windows(1)
    with sa.TarWriter(tmp_path / "a.tar", keep_meta=True) as writer:
        for sample in edited:
            writer.write(sample)
    written = sa.WebDataset(tmp_path / "a.tar")
    assert keys_of(written) == ["x-win0", "x-win1", "x-win2"]
    for sample, expected in zip(written, audio_of(edited), strict=True):
        np.testing.assert_allclose(reference(sample["flac"]), expected, rtol=0, atol=2**-23)


@pytest.mark.parametrize("form", ["encoded", "read by a map"])
@pytest.mark.parametrize(
    ("extension", "encoding"),
    [("flac", "FLAC"), ("mp3", "MP3"), ("opus", "OPUS"), ("ogg", "VORBIS"), ("wav", "PCM_F")],
)
def test_a_writer_encodes_an_edited_clip_by_its_extension(tmp_path, form, extension, encoding):
    edited = in_form(dataset({extension: encode(SOUND, extension)}).speed([1.25]), form)
    with sa.TarWriter(tmp_path / "a.tar") as writer:
        writer.write(pickle.loads(pickle.dumps(next(iter(edited)))))
    (sample,) = sa.WebDataset(tmp_path / "a.tar")
    assert sa.info(sample[extension]).encoding == encoding
    assert reference(sample[extension]).shape == (2, 32_000)


@either_form
def test_a_part_is_joined_by_its_own_key_or_else_its_recordings(form, tmp_path):
    rows = write(tmp_path / "a.csv", b"id,text\nx,whole\n")
    parts = dataset({"flac": FLAC}, form=form).windows(1)
    assert [s["meta"]["text"] for s in parts.crops(2, 0.1).join(rows)] == ["whole"] * 6
    rows = write(tmp_path / "b.csv", b"id,offset,duration\nx-win1,0.25,0.5\n")
    (segment,) = parts.join(rows, handler=sa.ignore_and_continue)
    assert segment["__offset__"] == 1.25


def test_a_recordings_segments_are_not_cut_from_its_windows(tmp_path):
    rows = write(tmp_path / "a.csv", b"id,offset,duration\nx,0.25,0.5\n")
    windows = dataset({"flac": FLAC}).windows(1)
    with pytest.raises(sa.SampleError, match=r"Put join\(\) before windows"):
        list(windows.join(rows))
    assert keys_of(windows.join(rows, segments=False)) == ["x-win0", "x-win1", "x-win2"]


def test_a_key_that_only_looks_like_a_windows_gets_no_other_clips_row(tmp_path):
    rows = write(tmp_path / "a.csv", b"id,text\nx,whole\n")
    with pytest.raises(sa.SampleError, match="no row"):
        list(dataset({"__key__": "x-win0", "flac": FLAC}).join(rows))


@pytest.mark.parametrize("call", ["windows(1)", "speed([1.1])", "select_duration(1)"])
def test_a_stage_after_batching_says_where_it_belongs(call):
    batches = dataset({"flac": FLAC}).audio_batches(1)
    with pytest.raises(TypeError, match="before audio_batches"):
        list(batches.compose(eval(f"sa.{call}")))
    with pytest.raises(sa.SampleError, match="has no audio"):  # Its URL is a list.
        list(batches.audio_batches(1))


@pytest.mark.parametrize(
    ("rates", "seconds"), [((16000, 22050), 0.25), ((22050, 44100), 0.35), ((11025, 48000), 0.3)]
)
def test_windows_of_stems_at_two_rates_fit_the_same_pad_seconds(rates, seconds):
    stems = {f"{rate}.wav": (torch.ones(1, 2 * rate), rate) for rate in rates}
    options = {"field": list(stems), "sample_rate": 16000, "pad_seconds": seconds}
    (batch,) = dataset(stems).windows(seconds).audio_batches(99, **options)
    assert batch["audio"].shape == (math.ceil(2 / seconds), 1, round(seconds * 16000))
    with pytest.raises(sa.SampleError, match="more than pad_seconds"):
        list(dataset(stems).windows(seconds + 0.001).audio_batches(99, **options))


def test_channels_and_padded_members_may_be_any_array():
    sample = {"flac": FLAC, "a": np.arange(3)[::-1], "b": np.arange(3, dtype=">i4")}
    picked = dataset(sample).channels(torch.tensor([1]))
    (batch,) = picked.audio_batches(1, pad_values={"a": 0, "b": 0})
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([[2, 1, 0]], [[0, 1, 2]])
    assert_close(batch["audio"][0].numpy(), reference(FLAC)[1:])


def held(make):
    """The bytes of what it returns."""
    make()  # A first use imports.
    tracemalloc.start()
    kept = make()  # noqa: F841
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size


@pytest.mark.parametrize("extension", ["opus", "ogg", "webm", "m4a"])
def test_windows_of_short_clips_add_little_to_a_buffer_even_once_read(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    program("ffmpeg", "-i", "-", path, data=encode(signal(10 * RATE, 2)))
    shard = tar_bytes((f"{n}.{extension}", path.read_bytes()) for n in range(6))
    clips = sa.WebDataset(write(tmp_path / "a.tar", shard))

    def read_windows():
        windows = list(clips.windows(6))
        assert len(audio_of(sa.FluidWrapper(windows), extension)) == 12
        return windows

    assert held(read_windows) < 1.1 * held(lambda: list(clips))


@pytest.mark.parametrize("extension", ["flac", "mp3", "opus", "ogg"])
def test_edits_add_little_to_a_buffer(tmp_path, extension):
    data = encode(signal(10 * RATE), extension)
    shard = write(tmp_path / "a.tar", tar_bytes((f"{n}.{extension}", data) for n in range(30)))

    clips = sa.WebDataset(shard)
    edited = clips.channels(2).speed([0.9]).crops(1, 5)
    assert held(lambda: list(edited)) < 1.1 * held(lambda: list(clips))
    assert audio_of(edited.slice(1), extension)[0].shape == (2, 5 * RATE)


@pytest.mark.parametrize("extension", ["mp3", "ogg", "webm"])
def test_windows_of_a_lossy_recording_are_slices_of_at_most_two_decodes(
    extension, tmp_path, monkeypatch
):
    path = tmp_path / f"a.{extension}"
    program("ffmpeg", "-i", "-", path, data=FLAC)
    whole, decodes, decode = sa.load(path, mono=True)[0], [], _av._decode
    monkeypatch.setattr(_av, "_decode", lambda *args: decodes.append(1) or decode(*args))
    windows = dataset({extension: path.read_bytes()}).channels(1).windows(0.3)
    assert_close(np.concatenate(audio_of(windows, extension), axis=1), whole.numpy())
    assert len(decodes) <= 2


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("edited"), [3, 1, 2])[0]


def job(urls, **lane):
    clips = sa.WebDataset(urls, shardshuffle=10, **lane).speed([0.9, 1, 1.1]).windows(0.04)
    parts = clips.shuffle(3).channels(2).crops(2, 0.02)
    return parts.audio_batches(max_seconds=0.06, buffer_size=5, crop_seconds=0.015)


@pytest.mark.parametrize("workers", [0, 2])
def test_resume_equals_no_stop(urls, workers):
    every = 9 if workers else 1
    first, second = check_resume(lambda: sa.WebLoader(job(urls), num_workers=workers), 1, every)
    seeds = [batch["__seed__"] for batch in first + second]
    assert len(set(seeds)) == len(seeds)


def rows_of(batches):
    return [
        (key, offset, plain(audio[:, :length]))
        for b in batches
        for key, offset, audio, length in zip(
            b["__key__"], b["__offset__"], b["audio"], b["lengths"], strict=True
        )
    ]


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1)])
def test_other_ranks_get_the_same_parts_that_remained(urls, before, after):
    def loaders(count):
        return [sa.WebLoader(job(urls, rank=rank, world_size=count)) for rank in range(count)]

    first = loaders(before)
    rows = rows_of([next(iter(loader)) for loader in first])
    states = [saved(loader) for loader in first]
    rows += rows_of(batch for loader in loaders(after) for batch in resumed(loader, states))
    assert sorted(rows) == sorted(rows_of(loaders(1)[0]))


def test_a_resume_reads_a_recording_once_for_all_its_windows_in_a_buffer(tmp_path):
    shard, seen = write(tmp_path / "a.tar", tar_bytes([("x.flac", FLAC), ("y.flac", FLAC)])), []

    def make():
        clips = sa.WebDataset(shard).map(lambda sample: seen.append(sample["__key__"]) or sample)
        return sa.WebLoader(clips.windows(0.05).shuffle(70).audio_batches(2))

    loader = make()
    next(iter(loader))
    seen.clear()
    assert len(list(resumed(make(), saved(loader)))) == 49
    assert sorted(seen) == ["x", "y", "y"]  # The second is also the one that was being cut.


def test_decoded_audio_keeps_its_type():
    (sample,) = dataset({"a": (torch.tensor(SOUND[0]).double(), RATE)}).speed([2]).crops(1, 1)
    assert (sample["a"][0].dtype, sample["a"][0].shape) == (torch.float64, (RATE,))
