import gzip
import io
import json
import pickle

import numpy as np
import pytest
import torch
import webdataset
from support.shards import Collect, clip_members, keys_of, tar_bytes, write
from support.sounds import encode, signal

import shardaudio as sa


def saved(save, *args, **kw):
    buffer = io.BytesIO()
    save(buffer, *args, **kw)
    return buffer.getvalue()


def dataset(tmp_path, members, **options):
    return sa.WebDataset(write(tmp_path / "x.tar", tar_bytes(members)), **options)


class Payload:
    """Unpickling it leaves a mark."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return type(self.mark).touch, (self.mark,)


PICKLERS = {
    "pyd": pickle.dumps,
    "pkl": pickle.dumps,
    "pickle": pickle.dumps,
    "pkl.gz": lambda value: gzip.compress(pickle.dumps(value)),
    "pth": webdataset.torch_dumps,
    "npy": lambda value: saved(np.save, np.array([value])),
    "npz": lambda value: saved(np.savez, a=np.array([value])),
}


def test_members_decode_by_extension(tmp_path):
    members = {
        "a.json": json.dumps({"x": [1]}).encode("utf-16"),
        "a.txt": "café".encode("utf-8-sig"),
        "a.transcript": "語".encode("utf-16"),
        "a.txt.gz": gzip.compress(b"hello"),
        "a.cls": b"7\n",
        "a.npy": saved(np.save, np.arange(3)),
        "a.npz": saved(np.savez_compressed, v=np.arange(2)),
        "a.pth": webdataset.torch_dumps(torch.arange(4)),
        "a.flac": b"left alone",
    }
    (sample,) = dataset(tmp_path, members.items()).decode()
    assert (sample["json"], sample["txt"], sample["transcript"]) == ({"x": [1]}, "café", "語")
    assert (sample["txt.gz"], sample["cls"], sample["flac"]) == ("hello", 7, b"left alone")
    assert sample["npy"].tolist() == [0, 1, 2]
    assert sample["npz"]["v"].tolist() == [0, 1]
    assert sample["pth"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("extension", PICKLERS)
def test_pickles_are_opt_in(extension, tmp_path):
    mark = tmp_path / "mark"
    members = [*clip_members("a", 99), (f"a.{extension}", PICKLERS[extension](Payload(mark)))]
    for refusing in (
        dataset(tmp_path, members).decode(),
        dataset(tmp_path, members).audio_batches(1),
    ):
        with pytest.raises(sa.DecodingError, match=rf"x\.tar.*a\.{extension}.*allow_pickle"):
            list(refusing)
    assert not mark.exists()
    list(dataset(tmp_path, members).decode(allow_pickle=True))
    assert mark.exists()


@pytest.mark.parametrize("version", ["2.5.1", "2.9.1+cu128", "2.10.0a0+git1234"])
def test_pth_needs_trust_where_weights_only_has_known_flaws(version, tmp_path, monkeypatch):
    data = saved(lambda file: torch.save(torch.ones(2), file))
    samples = dataset(tmp_path, [*clip_members("a", 99), ("a.pth", data)])
    monkeypatch.setattr(torch, "__version__", "2.10.0+cpu")
    assert next(iter(samples.decode()))["pth"].tolist() == [1, 1]
    monkeypatch.setattr(torch, "__version__", version)
    for refusing in (samples.decode(), samples.audio_batches(1)):
        with pytest.raises(sa.DecodingError, match=r"a\.pth.*Upgrade to torch 2\.10.*allow_pickle"):
            list(refusing)
    with pytest.raises(sa.DecodingError, match="Upgrade"):
        sa.Shards(tmp_path / "x.tar", decode="audio")[0]
    with pytest.raises(ValueError, match="Upgrade"):
        sa.torch_loads(data)
    assert next(iter(samples.decode(allow_pickle=True)))["pth"].tolist() == [1, 1]


def test_xdecode_does_not_unpickle_unasked(tmp_path):
    samples = dataset(tmp_path, [("a.pyd", pickle.dumps([1]))])
    with pytest.raises(ValueError, match="allow_pickle"):
        list(samples.xdecode())
    assert next(iter(samples.xdecode(allow_pickle=True)))["pyd"] == [1]


def test_a_programs_additions_to_webdatasets_table_are_used(tmp_path, monkeypatch):
    monkeypatch.setitem(sa.autodecode.decoders, "mine", len)
    monkeypatch.setitem(sa.autodecode.decoders, "txt", bytes.upper)
    (sample,) = dataset(tmp_path, [("a.mine", b"123"), ("a.txt", b"x")]).decode()
    assert (sample["mine"], sample["txt"]) == (3, b"X")


@pytest.mark.parametrize("library", [sa, webdataset])
@pytest.mark.parametrize("handler", [sa.Audio(), sa.torch_audio])
def test_audio_handlers_work_in_both_libraries(library, handler, tmp_path):
    members = clip_members("a", 900, 1) + clip_members("b", 700, 2, "wav", 8000, 2)
    path = write(tmp_path / "x.tar", tar_bytes(members))
    first, second = library.WebDataset(path, shardshuffle=False).decode(handler)
    assert np.array_equal(first["flac"][0], signal(900, 1, 1))
    assert np.array_equal(second["wav"][0], signal(700, 2, 2))
    assert (first["flac"][1], second["wav"][1], first["json"]["key"]) == (16000, 8000, "a")


def test_audio_resamples_and_mixes_down_as_load_does(tmp_path):
    members = clip_members("a", 4801, 0, "mp3", 48000, 2)
    (sample,) = dataset(tmp_path, members).decode(sa.Audio(sample_rate=16000, mono=True))
    expected = sa.load(members[0][1], sample_rate=16000, mono=True)
    assert torch.equal(sample["mp3"][0], expected[0])
    assert sample["mp3"][1] == 16000


def test_a_crop_follows_the_seed_and_is_shared_within_a_sample(tmp_path):
    ramp = np.arange(16000, dtype=np.float32)[None] / 32768
    members = [("a.clean.flac", encode(ramp)), ("a.noisy.wav", encode(ramp, "wav"))]

    def start(seed):
        (sample,) = dataset(tmp_path, members, seed=seed).decode(sa.Audio(crop_seconds=0.25))
        audio = sample["clean.flac"][0]
        assert torch.equal(audio, sample["noisy.wav"][0])
        first = int(audio[0, 0] * 32768)
        assert np.array_equal(audio, ramp[:, first : first + 4000])
        return first

    starts = [start(seed) for seed in range(40)]
    assert starts[:3] == [start(seed) for seed in range(3)]
    assert min(starts) < 2000
    assert max(starts) > 10000


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("b.json", b"{", "JSONDecodeError"),
        ("b.txt", "café".encode("latin-1"), "UTF-8"),
        ("b.wav", encode(signal(900), "wav")[:999], "truncated"),
        ("b.flac", encode(signal(900))[:-1] + b"?", "CRC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_member_is_named_and_can_be_skipped(name, data, cause, tmp_path):
    samples = dataset(tmp_path, [("a.txt", b"1"), (name, data), ("c.txt", b"3")])
    with pytest.raises(webdataset.DecodingError, match=cause) as caught:
        list(samples.decode("audio"))
    error = caught.value
    assert isinstance(error, sa.ShardAudioError)
    assert (error.url, error.member) == (str(tmp_path / "x.tar"), name)
    assert (error.key, error.k, error.sample[error.k]) == ("b", name[2:], data)

    lenient = samples.decode("audio", handler=Collect())
    assert keys_of(lenient) == ["a", "c"]
    assert lenient.stats["skips"] == {"DecodingError": 1}
    assert keys_of(samples.decode("audio", handler=sa.ignore_and_stop)) == ["a"]


def test_the_class_in_place_of_an_instance_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"Audio\(\)"):
        dataset(tmp_path, []).decode(sa.Audio)
