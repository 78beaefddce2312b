"""Rows with an offset: whatever comes after join() sees the segment, and nothing else."""

import copy
import gzip
import io
import json
import pickle
import tracemalloc
import wave

import numpy as np
import pytest
import torch
import webdataset
from support.outside import program
from support.shards import Collect, keys_of, tar_bytes, write
from support.sounds import encode, reference, signal

import shardaudio as sa
from shardaudio.audio import _sndfile
from shardaudio.audio._flac import FlacClip
from shardaudio.errors import LabelError

RATE = 16000
SOUND = signal(3 * RATE, 2)
SPANS = [(0.5, 0.25), (1.0, 1.5), (2.9, 0.1)]
PARTS = [SOUND[:, round(a * RATE) : round((a + n) * RATE)] for a, n in SPANS]
FLAC = encode(SOUND)


@pytest.fixture
def joined(tmp_path):
    def joined(members=None, spans=SPANS, before=lambda dataset: dataset, **options):
        members = {"flac": FLAC} if members is None else members
        tar = write(tmp_path / "a.tar", tar_bytes([(f"x.{f}", d) for f, d in members.items()]))
        rows = [{"path": "x.wav", "offset": a, "duration": n} for a, n in spans]
        manifest = write(tmp_path / "m.json", json.dumps(rows).encode())
        return before(sa.WebDataset(tar)).join(manifest, **options)

    return joined


def assert_parts(found, expected=PARTS):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def own_decoder(key, data):
    return (reference(data), RATE) if key == ".flac" else None


class OwnDecoder(sa.Decoder):
    def decode1(self, key, data):
        return reference(data), RATE


def first(samples):
    return [sample["flac"][0] for sample in samples]


def decoded(values):
    return [reference(value) for value in values]


WAYS = {
    "audio": lambda ds: first(ds.decode("audio")),
    "torch_audio": lambda ds: first(ds.decode("rgb", sa.torch_audio)),
    "decode twice": lambda ds: first(ds.decode().decode(only="txt").decode(sa.Audio())),
    "own handler": lambda ds: first(ds.decode(own_decoder, "audio")),
    "own Decoder": lambda ds: first(ds.map(OwnDecoder([]))),
    "webdataset's": lambda ds: first(ds.map(webdataset.Decoder([sa.torch_audio], partial=True))),
    "load": lambda ds: [sa.load(sample["flac"])[0] for sample in ds],
    "map_dict": lambda ds: [s["flac"] for s in ds.map_dict(flac=reference)],
    "to_tuple": lambda ds: decoded(value for (value,) in ds.to_tuple("wav;flac")),
    "rename": lambda ds: decoded(s["audio"] for s in ds.rename(audio="flac")),
    "batched": lambda ds: decoded(next(iter(ds.batched(3)))["flac"]),
    "audio_batches": lambda ds: [batch["audio"][0] for batch in ds.shuffle(1).audio_batches(1)],
    "worker": lambda ds: decoded(
        s["flac"] for s in torch.utils.data.DataLoader(ds, batch_size=None, num_workers=1)
    ),
}
LOOKS = {
    "get": lambda s: s.get("flac"),
    "pop": lambda s: s.pop("flac"),
    "setdefault": lambda s: s.setdefault("flac"),
    "dict": lambda s: dict(s)["flac"],
    "stars": lambda s: {**s}["flac"],
    "or": lambda s: (s | {})["flac"],
    "reflected or": lambda s: ({} | s)["flac"],
    "call": lambda s: (lambda flac, **rest: flac)(**s),
    "items": lambda s: dict(list(s.items()))["flac"],
    "values": lambda s: next(v for v in s.values() if not isinstance(v, str)),
    "copy": lambda s: copy.copy(s.copy())["flac"],
    "deepcopy": lambda s: copy.deepcopy(s)["flac"],
    "pickle": lambda s: pickle.loads(pickle.dumps(s))["flac"],
}


@pytest.mark.parametrize("way", WAYS)
def test_each_stage_sees_only_the_segment(joined, way):
    assert_parts(WAYS[way](joined()))


@pytest.mark.parametrize("look", LOOKS)
def test_each_look_at_the_sample_gives_the_bytes_of_a_file(joined, look):
    values = [LOOKS[look](sample) for sample in joined()]
    assert all(type(value) is bytes and value.startswith(b"fLaC") for value in values)
    assert_parts(decoded(values))


def test_segments_have_their_own_keys_rows_and_lengths(joined):
    dataset = joined({"flac": FLAC, "txt": b"shared"})
    samples = list(dataset)
    assert keys_of(samples) == ["x-sub0", "x-sub1", "x-sub2"]
    assert samples == list(dataset)
    assert [(s["meta"]["offset"], s["txt"]) for s in samples] == [(a, b"shared") for a, _ in SPANS]
    assert [sa.info(s["flac"]).num_frames for s in samples] == [4000, 24000, 1600]
    assert keys_of(dataset.select_duration(0.2, 1)) == ["x-sub0"]
    (batch,) = dataset.audio_batches(3, sample_rate=8000, crop_seconds=1, threads=2)
    assert batch["lengths"].tolist() == [2000, 8000, 800]
    assert batch["meta"] == [sample["meta"] for sample in samples]


@pytest.mark.parametrize(
    ("extension", "subtype"),
    [
        *(("wav", s) for s in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW")),
        ("flac", "PCM_24"),
        *((extension, None) for extension in ("sph", "mp3", "ogg", "opus")),
    ],
)
def test_a_segment_equals_a_slice_in_any_format(joined, extension, subtype):
    data = encode(SOUND * 0.777, extension, subtype=subtype)
    whole, dataset = sa.load(data)[0], joined({extension: data})
    for (a, n), raw, sample in zip(SPANS, dataset, dataset.decode("audio"), strict=True):
        expected = whole[:, round(a * RATE) : round((a + n) * RATE)]
        np.testing.assert_allclose(sample[extension][0], expected, atol=0 if subtype else 1e-4)
        np.testing.assert_array_equal(reference(raw[extension]), sample[extension][0])


@pytest.mark.parametrize(("extension", "error"), [("mp3", 1e-4)])
def test_a_late_segment_of_a_lossy_recording_is_reached_by_a_seek(
    joined, tmp_path, monkeypatch, extension, error
):
    looped = ["-stream_loop", 99, "-i", tmp_path / "in.wav", "-ar", 8000]
    write(tmp_path / "in.wav", encode(SOUND[:1], "wav"))
    program("ffmpeg", *looped, tmp_path / f"long.{extension}")
    data = (tmp_path / f"long.{extension}").read_bytes()
    (whole, rate), counts, read_blocks = sa.load(data), [], _sndfile.read_blocks
    dataset = joined({extension: data}, [(150, 1), (299, 0.5)])
    monkeypatch.setattr(_sndfile, "read_blocks", lambda f, n: counts.append(n) or read_blocks(f, n))
    for sample in dataset.decode("audio"):
        start, audio = sample["meta"]["offset"] * rate, sample[extension][0]
        np.testing.assert_allclose(audio, whole[:, start : start + audio.shape[1]], atol=error)
    assert sum(counts) < 150 * rate


def test_every_clip_of_the_sample_is_cut(joined):
    wav = encode(SOUND, "wav")
    dataset = joined({"flac": FLAC, "far.wav": wav, "wav.gz": gzip.compress(wav)})
    batches = list(dataset.audio_batches(1, field="flac"))
    for field in ("far.wav", "wav.gz"):
        assert_parts(sample[field][0] for sample in dataset.decode("audio"))
        assert_parts(batch[field][0][0] for batch in batches)
    with wave.open(io.BytesIO(next(iter(dataset))["far.wav"])) as file:
        assert (file.getnframes(), file.getsampwidth()) == (4000, 2)


def test_audio_that_is_already_decoded_is_cut_too(joined):
    assert_parts(first(joined(before=lambda dataset: dataset.decode("audio"))))


def test_only_the_segments_that_pass_a_filter_are_decoded(joined, monkeypatch):
    reads, read_into = [], FlacClip.read_into

    def spy(self, start, out):
        reads.append((start, out.shape[1]))
        read_into(self, start, out)

    monkeypatch.setattr(FlacClip, "read_into", spy)
    chosen = joined().select(lambda s: s["meta"]["offset"] == 1).select_duration(0, 9).decode()
    assert keys_of(chosen.shuffle(5)) == ["x-sub1"]
    assert reads == []
    list(chosen.decode("audio"))
    assert reads == [(16000, 24000)]


def test_segments_in_a_buffer_share_their_recording(joined):
    wav = encode(signal(60 * RATE), "wav")
    dataset = joined({"wav": wav}, [(n / 10, 30) for n in range(200)]).shuffle(1000)
    tracemalloc.start()
    try:
        samples = list(dataset)
        size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(samples) == 200
    assert size < 2 * len(wav)


def test_times_may_be_rounded_absent_or_text(joined):
    spans = [(2.5, 0.52), (2.5, None), ("2.5", "0.5"), (None, 1), (0, 3)]
    samples = list(joined(spans=spans))
    expected = [*[SOUND[:, 40000:]] * 3, SOUND[:, :16000], SOUND]
    assert_parts(decoded(sample["flac"] for sample in samples), expected)
    assert samples[2]["meta"]["duration"] == 0.5
    assert samples[-1]["flac"] == FLAC


@pytest.mark.parametrize(
    ("span", "words"),
    [
        ((2.5, 1), "passes the end"),
        ((500, None), "passes the end"),
        ((1e308, 1e308), "passes the end"),
        ((1, 0), "empty"),
        ((-1, 1), "offset is -1"),
        ((float("nan"), 1), "offset is nan"),
        ((1, "n/a"), "duration is 'n/a'"),
    ],
)
def test_a_bad_segment_goes_to_the_handler_and_costs_no_other(joined, span, words):
    errors = Collect()
    assert keys_of(joined(spans=[span, (0, 1)], handler=errors)) == ["x-sub1"]
    (error,) = errors
    assert error.member == "x-sub0"
    assert words in str(error)
    assert "m.json" in str(error)


@pytest.mark.parametrize("damage", [b"junk" * 20, FLAC[:20000] + bytes(50) + FLAC[20050:]], ids=len)
def test_damage_shows_when_the_segment_is_decoded(joined, damage):
    dataset = joined({"flac": damage}, [(0.25, 1)])
    (sample,) = dataset
    for look in (
        lambda: sample["flac"],
        lambda: pickle.loads(pickle.dumps(sample))["flac"],
        lambda: list(dataset.decode("audio")),
        lambda: list(dataset.decode(own_decoder)),
        lambda: list(dataset.audio_batches(1)),
    ):
        with pytest.raises(sa.DecodingError, match=r"a\.tar, member 'x\.flac'"):
            look()


def test_an_offset_is_never_ignored(joined, tmp_path):
    with pytest.raises(sa.SampleError, match="no audio to cut"):
        list(joined({"pth": b"tensor"}))
    dataset = joined()
    manifest = write(tmp_path / "m.csv", b"File;Offset (ms);Duration (ms)\nx;500;250\n")
    plain = sa.WebDataset(tmp_path / "a.tar")
    assert_parts(first(plain.join(manifest).decode("audio")), PARTS[:1])
    with pytest.raises(LabelError, match="line 3 has an offset, but its path is empty"):
        dataset.join(write(tmp_path / "m.csv", b"path,offset\nx,0\n,1\n"))
