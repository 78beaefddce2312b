"""Every audio member of a sample gets one start time and the same treatment, on every path."""

import gzip
import io

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from support.shards import Collect, tar_bytes, write
from support.sounds import encode, signal

import shardaudio as sa
from shardaudio import datapipes
from shardaudio.audio._render import Rendering

FIELDS = ["mix.wav", "s1.flac", "s2.wav"]


def clock(seconds, rate):
    """Each value is its own time, in hundreds of seconds, on the 24-bit grid."""
    times = np.arange(round(seconds * rate)) / rate
    return np.round(times[None] / 100 * 2**23) / 2**23


def shard(tmp_path, *clips, count=8):
    """`clips` holds (samples, rate) for each of `FIELDS`."""
    files = [
        (field, encode(samples, field.partition(".")[2], rate, "PCM_24"))
        for field, (samples, rate) in zip(FIELDS, clips, strict=False)
    ]
    members = [(f"k{n}.{field}", data) for n in range(count) for field, data in files]
    return write(tmp_path / "s.tar", tar_bytes(members))


def files(url):
    return datapipes.FileOpener([url], "b").load_from_tar()


def without_dots(samples):
    return ({name.lstrip("."): value for name, value in sample.items()} for sample in samples)


def rows(samples, **options):
    for batch in samples.audio_batches(3, field="mix.wav", **options):
        for n, length in enumerate(batch["lengths"]):
            mix = torch.atleast_2d(batch["audio"][n])[:, :length], batch["sample_rate"]
            yield {"mix.wav": mix} | {field: batch[field][n] for field in FIELDS if field in batch}


def wrapped(options):
    audio = sa.Audio(**options)
    return lambda key, data: audio(key, data)


PATHS = {
    "decode": lambda url, o: sa.WebDataset(url).decode(sa.Audio(**o)),
    "a wrapped handler": lambda url, o: sa.WebDataset(url).decode(wrapped(o)),
    "Decoder": lambda url, o: sa.WebDataset(url).map(sa.Decoder([sa.Audio(**o)])),
    "batches": lambda url, o: rows(sa.WebDataset(url), **o),
    "buckets": lambda url, o: rows(sa.WebDataset(url), max_seconds=99, threads=2, **o),
    "decoded batches": lambda url, o: rows(sa.WebDataset(url).decode("audio"), **o),
    "half decoded": lambda url, o: rows(sa.WebDataset(url).decode("audio", only="s1.flac"), **o),
    "decode_samples": lambda url, o: without_dots(
        files(url).webdataset().decode_samples(sa.Audio(**o))
    ),
    "decode_samples of files": lambda url, o: without_dots(
        files(url).decode_samples(sa.Audio(**o)).webdataset()
    ),
    "webdataset": lambda url, o: webdataset.WebDataset(url, shardshuffle=False).decode(
        sa.Audio(**o)
    ),
    "Shards": lambda url, o: sa.Shards(url, sa.Audio(**o)),
    "Shards, wrapped": lambda url, o: sa.Shards(url, wrapped(o)),
}
each_path = pytest.mark.parametrize("read", PATHS.values(), ids=PATHS)


def starts_of(samples, fields=FIELDS):
    return np.array([[100 * sample[field][0][0, 0] for field in fields] for sample in samples])


@each_path
def test_stems_of_other_lengths_give_the_same_samples(read, tmp_path):
    speech = signal(16000, 2)
    stems = np.pad(speech, [(0, 0), (0, 640)]), speech, np.pad(speech, [(0, 0), (0, 9000)])
    url = shard(tmp_path, *((stem, 16000) for stem in stems))
    samples = list(read(url, {"crop_seconds": 0.25, "sample_rate": 8000, "mono": True}))
    for sample in samples:
        for field in FIELDS:
            assert (sample[field][0].shape, sample[field][1]) == ((1, 2000), 8000)
            assert torch.equal(sample[field][0], sample["mix.wav"][0])
    assert len({sample["mix.wav"][0].numpy().tobytes() for sample in samples}) > 4


@each_path
def test_stems_of_other_rates_start_at_one_instant(read, tmp_path):
    clips = [(clock(1 + n / 9, rate), rate) for n, rate in enumerate([8000, 44100, 16000])]
    starts = starts_of(read(shard(tmp_path, *clips), {"crop_seconds": 0.1}))
    assert not np.ptp(starts, axis=1).any()
    assert np.ptp(starts) > 0


@each_path
def test_a_stem_shorter_than_the_crop_stays_whole_and_in_step(read, tmp_path):
    url = shard(tmp_path, (clock(1, 8000), 8000), (clock(0.4, 8000), 8000), count=2)
    for sample in read(url, {"crop_seconds": 0.5}):
        mix, stem = sample["mix.wav"][0], sample["s1.flac"][0]
        assert (mix.shape, stem.shape) == ((1, 4000), (1, 3200))
        assert torch.equal(mix[:, :3200], stem)


@each_path
def test_a_short_clip_does_not_pin_the_crops_of_a_long_one_in_silence(read, tmp_path):
    url = shard(tmp_path, (clock(20, 800), 800), (clock(1, 800), 800), count=1)
    with pytest.raises(webdataset.DecodingError) as caught:
        list(read(url, {"crop_seconds": 2}))
    assert "last from 1.00 to 20.00 s" in str(caught.value.__cause__)


def test_a_clip_that_is_renamed_as_the_error_says_stays_out_of_the_crop(tmp_path):
    url = shard(tmp_path, (clock(20, 800), 800), (clock(1, 800), 800))
    samples, crop = sa.WebDataset(url, seed=0).rename(echo="s1.flac"), sa.Audio(crop_seconds=2)
    assert starts_of(samples.decode(crop), ["mix.wav"]).max() > 5
    assert starts_of(sa.WebDataset(url, seed=0).decode(crop, only="mix.wav"), ["mix.wav"]).max() > 5
    (batch,) = samples.audio_batches(8, field="mix.wav", crop_seconds=2)
    assert 100 * batch["audio"][:, 0, 0].max() > 5
    assert sa.load(batch["echo"][0])[0].shape == (1, 800)


def test_shards_keeps_stems_in_step_that_it_reads_in_part_and_whole(tmp_path):
    clips = [(clock(seconds, rate), rate) for seconds, rate in [(8, 48000), (7, 800), (9, 48000)]]
    shards = sa.Shards(shard(tmp_path, *clips, count=1), sa.Audio(crop_seconds=0.1))
    starts = starts_of(shards[0] for _ in range(8))
    assert not np.ptp(starts, axis=1).any()
    assert np.ptp(starts) > 0


def test_batches_crop_stems_that_are_compressed_or_all_renamed(tmp_path):
    mix, stem = (encode(clock(seconds, 8000), "wav", 8000, "PCM_24") for seconds in (1, 1.5))
    for sample in {"a.wav": mix, "b.wav.gz": gzip.compress(stem)}, {"a": mix, "b": stem}:
        first, second = sample
        (batch,) = sa.FluidWrapper([sample]).audio_batches(1, field=first, crop_seconds=0.1)
        assert torch.equal(batch["audio"][0], batch[second][0][0])


def test_batches_refuse_a_stem_without_a_rate_only_if_it_would_fall_out_of_step():
    samples = sa.FluidWrapper([{"mix.wav": (torch.ones(90), 10), "s1.wav": torch.ones(90)}])
    assert next(iter(samples.audio_batches(1, field="mix.wav")))["s1.wav"][0].shape == (90,)
    with pytest.raises(sa.DecodingError, match=r"s1\.wav.*\(tensor, rate\)"):
        list(samples.audio_batches(1, field="mix.wav", crop_seconds=1))


def test_a_damaged_stem_is_the_one_that_is_named(tmp_path):
    members = [("a.mix.wav", encode(signal(9000), "wav")), ("a.s1.wav", b"RIFF")]
    samples, errors = sa.WebDataset(write(tmp_path / "s.tar", tar_bytes(members))), Collect()
    for stage in (
        samples.decode(sa.Audio(crop_seconds=0.1), handler=errors),
        samples.audio_batches(1, field="mix.wav", crop_seconds=0.1, handler=errors),
    ):
        with pytest.raises(sa.SampleError, match="all were dropped"):
            list(sa.WebLoader(stage, batch_size=None))
    pipe = datapipes.IterableWrapper([(name, io.BytesIO(data)) for name, data in members] * 2)
    decoded = pipe.decode_samples(sa.Audio(crop_seconds=0.1), handler=errors)
    assert [path for path, _ in decoded] == ["a.mix.wav"] * 2
    assert [error.member for error in errors] == ["a.s1.wav"] * 4


def meta(frames, rate):
    return sa.AudioMetaData(rate, frames, 1, 16, "PCM_S")


RATES = st.sampled_from([8000, 11025, 16000, 44100, 44101])
DRAWS = st.floats(0, 1, exclude_max=True)


@given(
    st.lists(st.builds(meta, st.integers(0, 40000), RATES), min_size=1), DRAWS, st.none() | RATES
)
def test_windows_lie_within_their_stems_and_start_together(stems, draw, rate):
    windows = [Rendering(rate, crop_seconds=0.3).crop(stem, draw, stems) for stem in stems]
    for stem, window in zip(stems, windows, strict=True):
        assert 0 <= window.start <= stem.num_frames - window.count
        assert window.start * stems[0].sample_rate == windows[0].start * stem.sample_rate


@given(st.builds(meta, st.integers(0, 10**6), RATES), DRAWS, st.none() | RATES)
def test_equal_stems_are_cropped_as_one_clip_is_so_saved_states_hold(stem, draw, rate):
    rendering = Rendering(rate, crop_seconds=0.3)
    assert rendering.crop(stem, draw, [stem, stem]) == rendering.crop(stem, draw)
