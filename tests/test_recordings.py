"""A format that `load` reads is read on every path, and its damage is noticed on each."""

import json

import numpy as np
import pytest
import torch
import webdataset
from support.command import findings, make_files, members_in, report
from support.ffmpeg import PICTURES, recording
from support.shards import Collect, batch_keys, keys_of, tar_bytes, write
from support.sounds import encode, signal

import shardaudio as sa

VIDEO = f"mp4 {PICTURES} -c:v mpeg4"
KINDS = [
    "webm -live 1",
    "mka -c:a flac",
    f"mkv {PICTURES} -c:v mpeg4",
    "mp4",
    VIDEO,
    "mov",
    "3gp -c:a aac",
    "spx -ar 16000",
    "wv",
    "ac3",
    "wma",
]


def shard_of(tmp_path, members):
    return write(tmp_path / "x.tar", tar_bytes(members))


@pytest.fixture(params=KINDS)
def clip(request):
    return request.param.split()[0], recording(request.param)


def test_every_reader_gives_what_load_gives(clip, tmp_path):
    extension, data = clip
    audio, rate = sa.load(data)
    shard = shard_of(tmp_path, [(f"a.{extension}", data), ("a.txt", b"words")])
    samples, shards = sa.WebDataset(shard), sa.Shards(shard, decode="audio")
    for sample in (
        next(iter(samples.decode("audio"))),
        next(iter(samples.decode(sa.torch_audio))),
        next(iter(webdataset.WebDataset(shard, shardshuffle=False).decode(sa.Audio()))),
        shards[0],
    ):
        assert torch.equal(sample[extension][0], audio)
    (batch,) = samples.select_duration(0.9, 1.1).audio_batches(max_seconds=9)
    assert (batch["sample_rate"], batch["txt"]) == (rate, ["words"])
    assert torch.equal(batch["audio"][0], audio)
    assert not list(samples.select_duration(1.2))
    assert shards.info("a") == sa.info(data)
    assert shards.durations.tolist() == [audio.shape[1] / rate]
    assert torch.equal(sa.load(shards.open("a"))[0], audio)
    cropped = sa.Shards(shard, decode=sa.Audio(crop_seconds=0.5))[0][extension][0]
    assert cropped.shape == (2, rate // 2)


def test_pack_copies_and_converts_it_and_verify_measures_it(clip, tmp_path):
    extension, data = clip
    audio, rate = sa.load(data)
    folder = make_files(tmp_path / "in", {f"a.{extension}": data})
    report("pack", folder, tmp_path / "copy/%d.tar")
    assert members_in(tmp_path / "copy") == [(f"a.{extension}", data)]
    for command in ("verify", "stats"):
        seconds = report(command, tmp_path / "copy/0.tar")["hours"] * 3600
        assert seconds == pytest.approx(audio.shape[1] / rate)
    report("pack", folder, tmp_path / "flac/%d.tar", "--format", "flac")
    ((name, converted),) = members_in(tmp_path / "flac")
    assert name == "a.flac"
    assert torch.allclose(sa.load(converted)[0], audio, rtol=0, atol=1 / 32768)


def test_junk_and_cuts_go_to_the_handler_and_fail_verify(clip, tmp_path):
    extension, data = clip
    files = {"cut": data[: len(data) // 2 | 1], "good": data, "junk": b"not audio at all" * 99}
    shard = shard_of(tmp_path, [(f"{key}.{extension}", file) for key, file in files.items()])
    errors = Collect()
    assert keys_of(sa.WebDataset(shard).decode("audio", handler=errors)) == ["good"]
    assert batch_keys(sa.WebDataset(shard).audio_batches(2, handler=errors)) == ["good"]
    assert len(errors) == 4
    assert np.isnan(sa.Shards(shard).durations).tolist() == [True, False, True]
    failed = [member for _, member in findings(report("verify", shard, status=1))]
    assert failed == [f"cut.{extension}", f"junk.{extension}"]


def test_a_segment_is_a_slice(clip, tmp_path):
    extension, data = clip
    audio, rate = sa.load(data)
    row = {"audio_filepath": f"a.{extension}", "offset": 0.25, "duration": 0.5, "text": "words"}
    labels = write(tmp_path / "labels.jsonl", json.dumps(row).encode())
    samples = sa.WebDataset(shard_of(tmp_path, [(f"a.{extension}", data)])).join(labels)
    (batch,) = samples.audio_batches(1)
    (sample,) = samples.decode("audio")
    for segment in (batch["audio"][0], sample[extension][0]):
        assert torch.equal(segment, audio[:, rate // 4 : 3 * rate // 4])


def test_a_lone_video_can_stay_bytes(tmp_path):
    shard = shard_of(tmp_path, [("a.mp4", recording(f"{VIDEO} -an")), ("a.txt", b"words")])
    with pytest.raises(sa.DecodingError, match="no audio track"):
        list(sa.WebDataset(shard).decode("audio"))
    (sample,) = sa.WebDataset(shard).decode("audio", only=["txt"])
    assert (sample["mp4"], sample["txt"]) == (recording(f"{VIDEO} -an"), "words")


@pytest.mark.parametrize("kind", [VIDEO, f"{VIDEO} -an"])
def test_a_video_beside_a_clip_stays_bytes(kind, tmp_path):
    source = signal(900)
    shard = shard_of(tmp_path, [("a.mp4", recording(kind)), ("a.wav", encode(source, "wav"))])
    shards = sa.Shards(shard, decode="audio")
    for sample in (next(iter(sa.WebDataset(shard).decode("audio"))), shards[0]):
        assert sample["mp4"] == recording(kind)
        assert np.array_equal(sample["wav"][0], source)
    (batch,) = sa.WebDataset(shard).audio_batches(1)
    assert np.array_equal(batch["audio"][0], source)
    assert batch["mp4"] == [recording(kind)]
    assert shards.durations.tolist() == [900 / 16000]
    assert report("verify", shard)["hours"] * 3600 == pytest.approx(900 / 16000)


def test_a_videos_sound_can_be_asked_for_by_name(tmp_path):
    shard = shard_of(tmp_path, [("a.mp4", recording(VIDEO)), ("a.wav", encode(signal(9), "wav"))])
    (batch,) = sa.WebDataset(shard).audio_batches(1, field="mp4")
    assert torch.equal(batch["audio"][0], sa.load(recording(VIDEO))[0])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"sample_rate": 8000, "mono": True}])
def test_nan_and_infinity_go_to_the_handler(value, options, tmp_path):
    bad = signal(900)
    bad[0, 500] = value
    clips = {"a": signal(900), "b": bad, "c": signal(900)}
    members = [(f"{key}.wav", encode(each, "wav", subtype="FLOAT")) for key, each in clips.items()]
    shard, errors = shard_of(tmp_path, members), Collect()
    (batch,) = sa.WebDataset(shard).audio_batches(2, handler=errors, **options)
    assert batch["__key__"] == ["a", "c"]
    assert batch["audio"].isfinite().all()
    assert keys_of(sa.WebDataset(shard).decode("audio", handler=errors)) == ["a", "c"]
    assert ["b.wav" in str(error) and "NaN" in str(error) for error in errors] == [True, True]
    with pytest.raises(sa.DecodingError, match="NaN"):
        sa.Shards(shard, decode="audio")["b"]
    assert [member for _, member in findings(report("verify", shard, status=1))] == ["b.wav"]
