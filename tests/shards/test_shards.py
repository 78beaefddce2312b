"""`Shards` as a dataset: lookup, parity with the stream, crops, damage, and forked workers."""

import gzip
import io
import os
import pickle
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.resume import check_resume
from support.shards import clip_members, keys_of, members_of, tar_bytes, write, zip_bytes
from support.sounds import encode, reference, signal
from torch.utils.data import DataLoader, DistributedSampler

import shardaudio as sa
from shardaudio.formats._keys import Naming
from shardaudio.index._reading import read_shard
from shardaudio.storage._local import Descriptor, open_local

MEMBERS = [member for n in range(6) for member in clip_members(f"d/k{n}", 900 + 100 * n, seed=n)]
PACKERS = {
    "ustar": tar_bytes,
    "pax": lambda members: tar_bytes(members, tarfile.PAX_FORMAT),
    "joined": lambda members: tar_bytes(members[:4]) + tar_bytes(members[4:]),
    "stored": lambda members: zip_bytes(members, zipfile.ZIP_STORED),
    "deflated": zip_bytes,
    "bzip2": lambda members: zip_bytes(members, zipfile.ZIP_BZIP2),
    "lzma": lambda members: zip_bytes(members, zipfile.ZIP_LZMA),
    "zip64": lambda members: zip_bytes(members, zip64=True),
}


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


@pytest.mark.parametrize("kind", PACKERS)
def test_samples_are_those_of_the_stream(tmp_path, kind):
    url = write(tmp_path / "s", PACKERS[kind](MEMBERS))
    assert members_of(sa.Shards(url)) == MEMBERS
    assert list(sa.Shards(url)) == list(sa.WebDataset(url, shardshuffle=False))
    streamed = sa.WebDataset(url, shardshuffle=False).decode("audio")
    for ours, theirs in zip(sa.Shards(url, decode=sa.Audio()), streamed, strict=True):
        assert torch.equal(ours["flac"][0], theirs["flac"][0])
        assert (ours["flac"][1], ours["json"]) == (16000, theirs["json"])


@given(
    names=st.lists(st.sampled_from([f"{k}.{f}" for k in "abc" for f in "xyz"]), max_size=7),
    kind=st.sampled_from(["ustar", "deflated"]),
)
@settings(max_examples=150)
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_any_order_of_names_gives_the_stream_s_samples_or_its_refusal(
    tmp_path_factory, names, kind
):
    members = [(name, bytes([n])) for n, name in enumerate(names)]
    url = write(tmp_path_factory.mktemp("order") / "s", PACKERS[kind](members))
    try:
        with open_local(url) as file:
            origin = {"__url__": url, "__local_path__": url}
            expected = [result for _, result in read_shard(file, Naming(), origin)]
    except sa.ShardError as error:
        expected = [error]
    if any(isinstance(result, sa.ShardError) for result in expected):
        with pytest.raises(sa.ShardError):
            sa.Shards(url)
    else:
        assert list(sa.Shards(url)) == expected


def test_lookup_by_position_and_key(corpus):
    urls, keys = corpus
    ds = sa.Shards(urls)
    assert (len(ds), list(ds.keys()), keys_of(ds)) == (len(keys), keys, keys)
    assert keys_of(ds[key] for key in reversed(keys)) == keys[::-1]
    assert keys_of([ds[-1], ds[np.int64(9)], ds[torch.tensor(14)]]) == ["c039", "c009", "c014"]
    assert [key in ds for key in ("c003", "c999", "\ud800", 3)] == [True, False, False, False]
    for outside in (len(keys), -len(keys) - 1):
        with pytest.raises(IndexError, match="40 samples"):
            ds[outside]
    with pytest.raises(KeyError, match="c999"):
        ds["c999"]


def test_keys_that_collide_repeat_or_are_odd(tmp_path):
    keys = ["plumless", "buckeroo", "語" * 60, "caf\udce9", "twice"]  # The first two share a CRC.
    members = [(f"{key}.txt", str(n).encode()) for n, key in enumerate(keys)]
    urls = [
        write(tmp_path / "a.tar", tar_bytes(members, tarfile.GNU_FORMAT)),
        write(tmp_path / "empty.tar", tar_bytes([])),
        write(tmp_path / "b.tar", tar_bytes([("twice.txt", b"")])),
    ]
    ds = sa.Shards(urls)
    assert [ds[key]["txt"] for key in keys[:4]] == [b"0", b"1", b"2", b"3"]
    assert (ds[4]["txt"], ds[5]["txt"]) == (b"4", b"")
    with pytest.raises(sa.SampleError, match=r"2 samples.*\[4, 5\]"):
        ds["twice"]


def test_unsorted_members_links_and_dotted_keys(tmp_path):
    link = ("c.1.txt", (tarfile.LNKTYPE, "a.1.txt"))
    members = [("a.1.txt", b"A"), ("b.1.txt", b"B"), link, ("._a.1.txt", b"?"), ("a.1.cls", b"7")]
    url = write(tmp_path / "s.tar", tar_bytes(members))
    assert members_of(sa.Shards(url, keys="last-dot")) == [
        ("a.1.txt", b"A"), ("a.1.cls", b"7"), ("b.1.txt", b"B"), ("c.1.txt", b"A"),
    ]  # fmt: skip
    assert keys_of(sa.Shards(url, keys="last-dot")) == ["a.1", "b.1", "c.1"]
    assert keys_of(sa.Shards(url)) == ["a", "b", "c"]


def test_durations_and_metadata_come_from_the_index(tmp_path):
    clips = {"a.flac": encode(signal(8000)), "b.mp3": encode(signal(48000, 2), "mp3", 48000)}
    members = [*clips.items(), ("c.txt", b"no audio"), ("d.wav", b"RIFF but broken")]
    url = write(tmp_path / "s.tar", tar_bytes(members))
    ds = sa.Shards(url)
    with pytest.raises(sa.AudioError, match=r"s\.tar/d\.wav"):
        ds.info("d")
    os.remove(url)
    np.testing.assert_array_equal(ds.durations, [0.5, 1.0, np.nan, np.nan])
    assert [ds.info("a"), ds.info(1, ".MP3")] == [sa.info(clip) for clip in clips.values()]
    with pytest.raises(KeyError, match=r"no flac.*\['txt'\]"):
        ds.open("c", "flac")


def test_samplers_shuffle_across_all_shards(corpus):
    urls, keys = corpus
    ds = sa.Shards(urls)
    samplers = [DistributedSampler(ds, 2, rank, seed=1) for rank in (0, 1)]
    ranks = [list(DataLoader(ds, None, sampler=sampler)) for sampler in samplers]
    assert sorted(keys_of(ranks[0] + ranks[1])) == keys
    assert len({sample["__url__"] for sample in ranks[0][:8]}) > 2


@pytest.fixture(scope="module")
def recording():
    data = encode(signal(16000 * 120, 4))
    return data, reference(data)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_at = [], Descriptor.read_at

    def counting(self, offset, count):
        counts.append(count)
        return read_at(self, offset, count)

    monkeypatch.setattr(Descriptor, "read_at", counting)
    return counts


@pytest.mark.parametrize("kind", ["ustar", "stored"])
def test_a_crop_reads_little_of_a_long_recording(tmp_path, kind, recording, bytes_read):
    data, expected = recording
    url = write(tmp_path / "s", PACKERS[kind]([("m.flac", data), ("m.txt", b"hi")]))
    ds = sa.Shards(url, decode=sa.Audio(crop_seconds=0.25))
    for start in (0, 4095, 1_000_001, expected.shape[1] - 4000):
        bytes_read.clear()
        crop, _ = sa.load(ds.open("m", "flac"), start, 4000)
        np.testing.assert_array_equal(crop, expected[:, start : start + 4000])
        assert 0 < sum(bytes_read) < 0.02 * len(data)
    bytes_read.clear()
    sample = ds[0]
    assert 0 < sum(bytes_read) < 0.02 * len(data)
    crop = sample["flac"][0].numpy()
    starts = np.flatnonzero((expected == crop[:, :1]).all(0))
    assert (crop.shape, sample["txt"]) == ((4, 4000), "hi")
    assert any(np.array_equal(expected[:, at : at + 4000], crop) for at in starts)


@pytest.mark.parametrize("workers", [0, 2])
def test_crops_follow_torchs_seed(workers, corpus):
    ds = sa.Shards(corpus[0][0], decode=sa.Audio(crop_seconds=0.01))

    def crops():
        loader = DataLoader(ds, batch_size=None, num_workers=workers)
        return [sample["flac"][0].tolist() for sample in loader]

    torch.manual_seed(1)
    first, checkpoint, second = crops(), torch.get_rng_state(), crops()
    assert first != second
    torch.manual_seed(1)
    assert crops() == first
    torch.manual_seed(2)
    assert crops() != first
    torch.set_rng_state(checkpoint)
    assert crops() == second


@pytest.mark.filterwarnings("ignore:.*resume replays the epoch")
@pytest.mark.parametrize("workers", [0, 2])
def test_crops_repeat_after_a_resume(workers, corpus):
    def make():
        torch.manual_seed(1)
        ds = sa.Shards(corpus[0][0], decode=sa.Audio(crop_seconds=0.01))
        return sa.WebLoader(ds, batch_size=None, shuffle=True, num_workers=workers)

    epochs = check_resume(make, epochs=1, every=3)
    first, second = ({s["__key__"]: s["flac"] for s in epoch} for epoch in epochs)
    assert first.keys() == second.keys()
    assert first != second


def test_a_stream_is_a_file_of_its_own(tmp_path, recording):
    data = recording[0]
    ds = sa.Shards(write(tmp_path / "s.tar", tar_bytes([("m.flac", data), ("n.txt", b"x")])))
    first, second = ds.open("m"), ds.open("m")
    del ds
    first.seek(-5, io.SEEK_END)
    assert (second.read(4), first.read(100), first.read()) == (b"fLaC", data[-5:], b"")
    assert (sa.info(second), second.tell()) == (sa.info(data), 4)


def test_a_compressed_tar_says_why_and_what_to_do(tmp_path):
    url = write(tmp_path / "s.tar.gz", gzip.compress(tar_bytes(MEMBERS)))
    with pytest.raises(sa.ShardError, match=r"s\.tar\.gz.*compressed.*random access.*Decompress"):
        sa.Shards(url)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tar_bytes(MEMBERS)[:5000], "truncated"),
        (zip_bytes(MEMBERS)[:-30], "truncated"),
        (tar_bytes([("a.txt", b"1"), ("a.TXT", b"2")]), "duplicate"),
        (tar_bytes([("a.txt", (tarfile.SYMTYPE, "gone.txt"))]), r"a\.txt.*link"),
        (b"<html>Please log in</html>", "HTML"),
    ],
    ids=range(5),
)
def test_a_bad_shard_is_refused_by_name(tmp_path, data, message):
    with pytest.raises(sa.ShardError, match=rf"bad-shard.*{message}"):
        sa.Shards(write(tmp_path / "bad-shard", data))


def test_what_allows_no_random_access_is_refused(tmp_path):
    with pytest.raises(sa.StorageError, match="one-way"):
        sa.Shards("pipe:cat s.tar")
    with pytest.raises(FileNotFoundError, match=r"gone\.tar"):
        sa.Shards(tmp_path / "gone.tar")


def arrays(n):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, x=np.random.default_rng(n).random(3000))
    return buffer.getvalue()


ARRAYS = [(f"{n:02}.npz", arrays(n)) for n in range(24)]


@pytest.mark.parametrize("kind", ["ustar", "stored", "deflated"])
def test_forked_workers_after_the_parent_has_read(tmp_path, kind):
    ds = sa.Shards(write(tmp_path / "s", PACKERS[kind](ARRAYS)), decode=[])
    order = np.random.default_rng(0).integers(0, len(ds), 300).tolist()
    assert ds["03"]["npz"]["x"].shape == (3000,)
    options = {"num_workers": 3, "multiprocessing_context": "fork"}
    for n, sample in zip(order, DataLoader(ds, None, sampler=order, **options), strict=True):
        np.testing.assert_array_equal(sample["npz"]["x"], np.random.default_rng(n).random(3000))
        assert ds[n]["__key__"] == sample["__key__"]


def read_around_a_child(first, child, second):
    """The interleaving that workers meet by chance."""
    start = first()
    if (pid := os.fork()) == 0:
        try:
            child()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    return start + second()


def test_a_child_s_read_spoils_a_shared_tarfile_but_not_our_stream(tmp_path, recording):
    data = recording[0]
    url = write(tmp_path / "s.tar", tar_bytes([("l.txt", b"!"), *ARRAYS, ("m.flac", data)]))
    with tarfile.open(url) as tar:
        tar.getmembers()
        usual = read_around_a_child(
            *(tar.extractfile(n).read for n in ("l.txt", "07.npz", "00.npz"))
        )
    assert len(usual) == 1 + len(ARRAYS[0][1])
    assert usual != b"!" + ARRAYS[0][1]
    ds = sa.Shards(url)
    ours = read_around_a_child(*(ds.open(*n).read for n in (("l", "txt"), ("m",), ("00", "npz"))))
    assert ours == b"!" + ARRAYS[0][1]
    stream = ds.open("m")
    assert read_around_a_child(lambda: stream.read(100), stream.read, stream.read) == data


def test_a_child_s_read_gives_a_shared_zipfile_a_bad_crc_but_not_us(tmp_path):
    url = write(tmp_path / "s.zip", zip_bytes(ARRAYS, zipfile.ZIP_STORED))
    with zipfile.ZipFile(url) as archive, archive.open("00.npz") as stream:
        reads = lambda: stream.read(100), lambda: archive.read("07.npz"), stream.read
        with pytest.raises(zipfile.BadZipFile, match="Bad CRC-32"):
            read_around_a_child(*reads)
    ds = sa.Shards(url)
    stream = ds.open("00", "npz")
    assert read_around_a_child(lambda: stream.read(100), lambda: ds[7], stream.read) == ARRAYS[0][1]


@pytest.mark.parametrize("kind", ["stored", "deflated", "bzip2", "lzma"])
def test_damage_in_a_zip_names_its_member_and_spares_the_rest(tmp_path, kind):
    url = write(tmp_path / "s.zip", PACKERS[kind](ARRAYS[:4]))
    with zipfile.ZipFile(url) as archive:
        flip(url, archive.getinfo("02.npz").header_offset + 5000)
    ds = sa.Shards(url)
    for _ in range(2):
        with pytest.raises(sa.ShardError, match="CRC") as caught:
            ds[2]
        assert (caught.value.url, caught.value.member) == (url, "02.npz")
        assert members_of([ds[0], ds[1], ds[3]]) == [ARRAYS[0], ARRAYS[1], ARRAYS[3]]
    samples = iter(DataLoader(ds, None, sampler=[2, 3], num_workers=1))
    with pytest.raises(sa.ShardError, match=r"02\.npz.*CRC"):
        next(samples)
    assert members_of(samples) == [ARRAYS[3]]


def test_damage_inside_an_npz_in_a_tar_names_its_member(tmp_path):
    url = write(tmp_path / "s.tar", tar_bytes(ARRAYS[:2]))
    flip(url, 5000)
    ds = sa.Shards(url, decode=[])
    with pytest.raises(sa.DecodingError, match=r"s\.tar.*00\.npz"):
        ds[0]
    assert ds[1]["npz"]["x"].shape == (3000,)


def test_a_shard_that_changes_while_in_use_is_an_error(tmp_path):
    url = write(tmp_path / "s.tar", tar_bytes(MEMBERS))
    ds = sa.Shards(url)
    os.truncate(url, 600)
    with pytest.raises(sa.TruncatedShardError, match=r"k0\.flac"):
        ds[0]
    write(tmp_path / "s.tar", tar_bytes(MEMBERS[2:] + MEMBERS[:2]))
    with pytest.raises(sa.ShardError, match=r"k0\.flac.*replaced"):
        ds[0]


def test_it_works_without_calls_that_only_posix_has(tmp_path, monkeypatch):
    for name in ("pread", "preadv", "sched_getaffinity", "fork", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)
    urls = [write(tmp_path / kind, PACKERS[kind](MEMBERS)) for kind in ("ustar", "deflated")]
    ds = sa.Shards(urls)
    with ThreadPoolExecutor(4) as pool:
        assert members_of(pool.map(ds.__getitem__, list(range(12)) * 5)) == MEMBERS * 10
    pipe = sa.datapipes.FileOpener(urls[:1], "b").load_from_tar()
    assert [stream.read() for _, stream in pipe] == [data for _, data in MEMBERS]


def test_a_pickle_holds_addresses_alone(tmp_path):
    members = [(f"{n}.txt", b"x") for n in range(2000)]
    ds = sa.Shards(write(tmp_path / "s.tar", tar_bytes(members)))
    sample, _ = ds["1500"], ds.durations
    assert len(pickle.dumps(ds)) < 3000
    assert pickle.loads(pickle.dumps(ds))["1500"] == sample


def test_more_shards_than_open_files(tmp_path):
    urls = [write(tmp_path / f"{n}.tar", tar_bytes([(f"{n}.txt", b"x")])) for n in range(300)]
    before = len(os.listdir("/dev/fd"))
    ds = sa.Shards(urls)
    assert keys_of(ds[str(n)] for n in range(300)) == [str(n) for n in range(300)]
    assert len(os.listdir("/dev/fd")) - before < 140
