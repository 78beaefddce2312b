"""Fixed widths, stems, padded labels, and what else a batch carries."""

import io

import numpy as np
import pytest
import torch
from support.resume import check_resume
from support.shards import Collect, batch_keys, tar_bytes, write
from support.sounds import encode, signal

import shardaudio as sa

STEMS = ["mix.wav", "s1.flac", "s2.wav"]


def dataset(*samples):
    return sa.FluidWrapper(
        [{"__key__": str(n), "__url__": "a.tar", **each} for n, each in enumerate(samples)]
    )


def clips(*lengths, rate=16000):
    return dataset(*({"wav": encode(signal(n), "wav", rate)} for n in lengths))


def stems(*lengths):
    return {name: encode(signal(n, seed=n)) for name, n in zip(STEMS, lengths, strict=True)}


@pytest.mark.parametrize("mode", ["zeros", "repeat"])
def test_every_batch_has_the_fixed_width(mode):
    lengths = [0, 300, 1600, 801]
    batches = clips(*lengths).audio_batches(1, mono=True, pad_seconds=0.1, pad_mode=mode)
    for batch, length in zip(batches, lengths, strict=True):
        sound = signal(length)[0]
        expected = np.resize(sound, 1600) if mode == "repeat" else np.pad(sound, (0, 1600 - length))
        np.testing.assert_array_equal(batch["audio"], expected[None])
        assert batch["lengths"].tolist() == [length]
    assert batches.stats["padding"] == pytest.approx(1 - sum(lengths) / 6400)


def test_a_longer_clip_is_an_error_unless_it_is_cropped():
    with pytest.raises(sa.SampleError, match=r"a\.tar.*1\.wav.*more than pad_seconds=0\.1"):
        list(clips(1600, 1601).audio_batches(2, pad_seconds=0.1))
    assert batch_keys(clips(1601, 9).audio_batches(2, pad_seconds=0.1, handler=Collect())) == ["1"]
    (batch,) = clips(9, 5000).audio_batches(2, pad_seconds=0.1, crop_seconds=0.1)
    assert batch["lengths"].tolist() == [9, 1600]


@pytest.mark.parametrize(("stored", "wanted"), [(22050, 16000), (11025, 48000), (44100, 44100)])
def test_a_window_of_that_duration_fits_at_any_rate(stored, wanted):
    windows = clips(stored, rate=stored).windows(0.35)
    (batch,) = windows.audio_batches(max_seconds=1.05, pad_seconds=0.35, sample_rate=wanted)
    assert batch["audio"].shape == (3, 1, round(0.35 * wanted))


def test_the_cap_on_seconds_counts_the_padding():
    batches = clips(*[100] * 7).audio_batches(max_seconds=0.35, pad_seconds=0.1)
    assert sorted(len(batch["audio"]) for batch in batches) == [1, 3, 3]


@pytest.mark.parametrize("is_decoded", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_stems_are_tensors_of_one_width(is_decoded, threads):
    lengths = [(500, 500, 400), (300, 700, 300), (10, 10, 10)]
    samples = dataset(*({**stems(*each), "rir.wav": encode(signal(5))} for each in lengths))
    samples = samples.decode("audio") if is_decoded else samples
    (batch,) = samples.audio_batches(3, field=STEMS, mono=True, threads=threads)
    for name, of_stem in zip(["audio", *STEMS[1:]], zip(*lengths, strict=True), strict=True):
        expected = [np.pad(signal(n, seed=n)[0], (0, 700 - n)) for n in of_stem]
        np.testing.assert_array_equal(batch[name], expected)
        assert batch[f"{name}_lengths".removeprefix("audio_")].tolist() == list(of_stem)
    assert "mix.wav" not in batch
    assert batch["rir.wav"][0][0].shape == (1, 5)


def test_repeated_stems_stay_in_step():
    options = {"field": STEMS, "mono": True, "pad_seconds": 0.1, "pad_mode": "repeat"}
    (batch,) = dataset(stems(500, 500, 400)).audio_batches(1, **options)
    period = np.pad(signal(400, seed=400)[0], (0, 100))
    np.testing.assert_array_equal(batch["s2.wav"][0], np.resize(period, 1600))


def test_stems_are_cropped_alike_and_resume_in_workers(tmp_path):
    sounds = [signal(3000 + n, 2, seed=n) for n in range(6)]
    members = [
        member
        for n, sound in enumerate(sounds)
        for member in [(f"{n}.mix.flac", encode(sound)), (f"{n}.s1.wav", encode(-sound[:1], "wav"))]
    ]
    shard = write(tmp_path / "a.tar", tar_bytes(members))
    options = {"field": ("mix.flac", "s1.wav"), "crop_seconds": 0.05, "buffer_size": 3}
    batches = sa.WebDataset(shard).audio_batches(max_seconds=0.1, **options)
    for batch in list(sa.WebLoader(batches, num_workers=2)):
        assert batch["s1.wav"].equal(-batch["audio"][:, :1])
        assert set(batch["__url__"]) == {shard}
    check_resume(lambda: sa.WebLoader(batches.compose()), epochs=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"s2.wav": encode(signal(9), rate=8000)}, r"1\.s2\.wav.*8000 Hz.*sample_rate="),
        ({"s2.wav": encode(signal(9, 2))}, r"1\.s2\.wav.*2 channels"),
        ({"s2.wav": encode(signal(9000))[:-99]}, r"1\.s2\.wav.*truncated"),
        ({"s2.wav": None}, r"1\.s2\.wav.*NoneType"),
        ({"s2.wav_lengths": 1}, "named 's2.wav_lengths'"),
    ],
)
def test_a_bad_stem_is_named_and_costs_only_its_row(change, message):
    samples, errors = dataset(stems(9, 9, 9), stems(9, 9, 9) | change, stems(9, 9, 9)), Collect()
    with pytest.raises(sa.ShardAudioError, match=message):
        list(samples.audio_batches(3, field=STEMS))
    assert batch_keys(samples.audio_batches(3, field=STEMS, handler=errors)) == ["0", "2"]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "values", "pad", "expected"),
    [
        ("labels", [[1, 2], [], [3]], -100, torch.tensor([[1, 2], [-100, -100], [3, -100]])),
        ("labels", [[1], torch.tensor([0.5, 2])], 0, torch.tensor([[1, 0], [0.5, 2]])),
        ("labels", [np.uint8([1, 2]), np.uint8([3])], -100, torch.tensor([[1, 2], [3, -100]])),
        ("labels", [np.int32([1, 2]), np.int32([3])], 0, torch.tensor([[1, 2], [3, 0]]).int()),
        (
            "labels",
            [[[1, 2]], [[3, 4], [5, 6]]],
            0,
            torch.tensor([[[1, 2], [0, 0]], [[3, 4], [5, 6]]]),
        ),
        ("ids.json", [b"[1, 2]", b"[3]"], 0, torch.tensor([[1, 2], [3, 0]])),
        ("npy", [npy(np.uint16([1, 2])), npy(np.uint16([3]))], -1, torch.tensor([[1, 2], [3, -1]])),
    ],
)
def test_pad_values(name, values, pad, expected):
    samples = dataset(*({"flac": encode(signal(9)), name: value} for value in values))
    (batch,) = samples.audio_batches(3, pad_values={name: pad})
    torch.testing.assert_close(batch[name], expected)
    lengths = [2, 1] if isinstance(values[0], bytes) else [len(value) for value in values]
    assert batch[f"{name}_lengths"].tolist() == lengths


@pytest.mark.parametrize("bad", [{}, *({"labels": it} for it in ["ab", b"ab", 3, [[1], [2]]])])
def test_labels_that_cannot_be_padded_cost_only_their_row(bad):
    samples = dataset(*({"flac": encode(signal(9)), **it} for it in ({"labels": [1]}, bad)))
    with pytest.raises(sa.SampleError, match=r"a\.tar.*1\.labels.*pad_values"):
        list(samples.audio_batches(2, pad_values={"labels": 0}))
    (batch,) = samples.audio_batches(2, pad_values={"labels": 0}, handler=Collect())
    assert batch["labels"].tolist() == [[1]]


@pytest.mark.parametrize(
    "options",
    [
        *({"mono": 7}, {"mono": 0}, {"mono": [0]}, {"pad_seconds": 0}, {"pad_mode": "reflect"}),
        *({"pad_values": ["labels"]}, {"pad_values": {"labels": "x"}}, {"field": []}),
        *({"field": ["a", "a"]}, {"field": {"a", "b"}}, {"max_seconds": 1, "pad_seconds": 2}),
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sa.audio_batches(2, **options)


def test_no_reader_takes_mono_for_a_channels_number():
    for read in (lambda: sa.Audio(mono=1), lambda: sa.load(encode(signal(9)), mono=0)):
        with pytest.raises(ValueError, match="mono must be True or False"):
            read()


def test_seeds_differ_between_batches_ranks_epochs_and_seeds(corpus):
    def seeds(rank, epoch, seed):
        batches = sa.WebDataset(corpus[0], seed=seed, rank=rank, world_size=2).audio_batches(8)
        batches.set_epoch(epoch)
        return [batch["__seed__"] for batch in batches]

    found = [*seeds(0, 0, 0), *seeds(1, 0, 0), *seeds(0, 1, 0), *seeds(0, 0, 1)]
    assert len(set(found)) == len(found)
    assert seeds(1, 0, 0) == seeds(1, 0, 0)
    assert all(type(seed) is int and 0 <= seed < 1 << 32 for seed in found)


def test_a_batch_can_still_be_taken_apart():
    def without_rate(batch):
        return {name: value for name, value in batch.items() if name != "sample_rate"}

    rows = list(clips(9, 9).audio_batches(2).map(without_rate).unbatched())
    assert [row["__key__"] for row in rows] == ["0", "1"]
    assert rows[0]["__seed__"] == rows[1]["__seed__"]
