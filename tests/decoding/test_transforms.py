"""A new lazy transform needs one class and one call, and then works with every stage."""

import functools

import numpy as np
import pytest
import torch
from support.resume import check_resume
from support.shards import keys_of, tar_bytes, write
from support.sounds import encode, reference, signal

import shardaudio as sa
from shardaudio.audio._flac import FlacClip
from shardaudio.audio._transforms import Excerpt, SomeChannels, Transform
from shardaudio.decoding._transforming import transform_sample

SOUNDS = [signal(1600 * (n + 1), 2, seed=n) for n in range(6)]
EXPECTED = [sound[:, ::2] * np.float32(7.3) for sound in SOUNDS]


class FastAndLoud(Transform):
    """Every second frame, beyond full scale and off the grid of integers."""

    def __init__(self, source):
        super().__init__(source, num_frames=source.meta.num_frames // 2)

    def fill(self, read_source, start, out):
        samples = np.empty((len(out), 2 * out.shape[1]), np.float32)
        read_source(2 * start, samples)
        out[:] = samples[:, ::2] * np.float32(7.3)


toy = functools.partial(transform_sample, transform=FastAndLoud)


@pytest.fixture
def shard(tmp_path):
    members = []
    for n, sound in enumerate(SOUNDS):
        members += [(f"{n}.flac", encode(sound)), (f"{n}.s1.wav", encode(-sound, "wav"))]
        members += [(f"{n}.txt", b"text")]
    return write(tmp_path / "a.tar", tar_bytes(members))


@pytest.fixture(params=["encoded", "decoded"])
def dataset(request, shard):
    plain = sa.WebDataset(shard)
    return (plain.decode("audio") if request.param == "decoded" else plain).map(toy)


def test_decode_gives_every_audio_member_transformed(dataset):
    for sample, expected in zip(dataset.decode("audio"), EXPECTED, strict=True):
        np.testing.assert_array_equal(sample["flac"][0], expected)
        np.testing.assert_array_equal(sample["s1.wav"][0], -expected)
        assert (sample["flac"][1], sample["txt"]) == (16000, "text")


def test_filters_and_batches_see_the_new_duration(dataset):
    chosen = dataset.select_duration(0.1, 0.2, field="flac")
    (batch,) = chosen.audio_batches(max_seconds=0.6, field="flac")
    assert sorted(batch["__key__"]) == ["1", "2", "3"]
    for row, key in enumerate(batch["__key__"]):
        expected = EXPECTED[int(key)]
        np.testing.assert_array_equal(batch["audio"][row, :, : batch["lengths"][row]], expected)
        np.testing.assert_array_equal(batch["s1.wav"][row][0], -expected)


def test_only_what_a_crop_needs_is_decoded(shard, monkeypatch):
    counts, read_into = [], FlacClip.read_into

    def spy(self, start, out):
        counts.append(out.shape[1])
        read_into(self, start, out)

    monkeypatch.setattr(FlacClip, "read_into", spy)
    chosen = sa.WebDataset(shard).map(toy).shuffle(4).select_duration(0.3, field="flac")
    assert (keys_of(chosen), counts) == (["5"], [])
    list(chosen.audio_batches(1, crop_seconds=0.01, field="flac"))
    assert counts == [320]


def test_a_transformed_pipeline_resumes(dataset):
    batches = dataset.shuffle(3).audio_batches(max_seconds=0.4, field="flac", crop_seconds=0.15)
    check_resume(lambda: sa.WebLoader(batches, batch_size=None))


def test_other_code_gets_a_file_of_exactly_the_transformed_samples(shard):
    for sample, expected in zip(sa.WebDataset(shard).map(toy), EXPECTED, strict=True):
        np.testing.assert_array_equal(reference(sample["flac"]), expected)


def test_transforms_stack():
    sample = toy({"flac": encode(SOUNDS[0])})
    sample = transform_sample(sample, lambda clip: Excerpt(SomeChannels(clip, (1,)), 100, 50))
    np.testing.assert_array_equal(reference(sample["flac"]), EXPECTED[0][1:, 100:150])


@pytest.mark.parametrize(
    "audio",
    [np.linspace(0, 1, 30), torch.linspace(0, 1, 30).bfloat16(), torch.rand(2, 30).double()],
)
def test_decoded_audio_keeps_its_type_shape_and_values(audio):
    result, rate = transform_sample({"a": (audio, 8000)}, lambda clip: Excerpt(clip, 5, 9))["a"]
    assert (type(result), result.dtype, rate) == (type(audio), audio.dtype, 8000)
    assert result.tolist() == audio[..., 5:14].tolist()


def test_errors_name_the_shard_and_the_member():
    def refuse(clip):
        raise sa.AudioError("it has no channel 7.")

    sample = {"__url__": "a.tar", "__key__": "x", "flac": encode(SOUNDS[0])}
    with pytest.raises(sa.DecodingError, match=r"a\.tar.*x\.flac.*no channel 7"):
        transform_sample(sample, refuse)
    damaged = toy({**sample, "flac": b"fLaC"})
    with pytest.raises(sa.DecodingError, match=r"a\.tar.*x\.flac.*truncated"):
        sa.Decoder(["audio"])(damaged)
