"""`Shards` over HTTP: how many requests and bytes it takes, and which index it trusts."""

import os
import pickle
import zipfile

import fsspec
import numpy as np
import pytest
from support.server import Fault, Server
from support.shards import clip_members, members_of, tar_bytes, write, zip_bytes
from support.sounds import encode, reference, signal
from torch.utils.data import DataLoader

import shardaudio as sa
from shardaudio.index._store import portable_index
from shardaudio.storage._address import Address

MEMBERS = [member for n in range(30) for member in clip_members(f"k{n:02}", 30000, n, "wav")]
TAR = tar_bytes(MEMBERS)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDAUDIO_INDEX_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def index(tmp_path):
    return portable_index(Address.of(write(tmp_path / "s.tar", TAR)))


@pytest.mark.parametrize("method", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_indexing_downloads_once_and_then_a_sample_takes_one_request(method):
    data = TAR if method is None else zip_bytes(MEMBERS, method)
    with Server({"/s": data}) as server:
        ds = sa.Shards(f"{server.url}/s", timeout=30)
        assert server.sent <= len(data)
        assert sum(request.path == "/s" for request in server.gets) <= 3
        server.requests.clear()
        assert members_of([ds["k07"]]) == MEMBERS[14:16]
        assert (len(server.requests), server.sent < 62_000) == (1, True)
        stream = ds.open("k09", "wav")
        assert sa.load(stream)[0].shape[1] == sa.info(stream).num_frames == 30000
        assert len(server.requests) == 2
        server.requests.clear()
        again = sa.Shards(f"{server.url}/s?Signature=new")
        assert (len(again), again.durations.sum()) == (30, 30 * 30000 / 16000)
        assert server.sent < 100


def test_members_far_apart_are_fetched_without_what_lies_between():
    members = [("a.txt", b"1"), ("b.bin", bytes(3 << 20)), ("a.cls", b"2")]
    with Server({"/s": tar_bytes(members)}) as server:
        ds = sa.Shards(f"{server.url}/s")
        server.requests.clear()
        assert members_of([ds["a"]]) == members[::2]
        assert (len(server.requests), server.sent) == (2, 2 * 513)


def test_a_crop_fetches_only_what_it_needs():
    data = encode(signal(16000 * 120, 4))
    with Server({"/s": tar_bytes([("m.flac", data), ("m.txt", b"hi")])}) as server:
        ds = sa.Shards(f"{server.url}/s", decode=sa.Audio(crop_seconds=0.25))
        assert server.sent < len(data) / 2
        server.requests.clear()
        crop, _ = sa.load(ds.open("m"), 1_234_567, 4000)
        np.testing.assert_array_equal(crop, reference(data)[:, 1_234_567:][:, :4000])
        assert server.sent < 0.02 * len(data)
        assert len(server.requests) <= 10
        server.requests.clear()
        assert ds[0]["flac"][0].shape == (4, 4000)
        assert server.sent < 0.025 * len(data)


def test_an_index_beside_saves_the_download_and_exposes_damage(index):
    at = TAR.index(b"k15.wav") + 9000
    damaged = TAR[:at] + b"oops" + TAR[at + 4 :]
    with Server({"/s.tar": damaged, "/s.tar.saidx": index}) as server:
        ds = sa.Shards(f"{server.url}/s.tar")
        assert server.sent < len(TAR) / 10
        with pytest.raises(sa.ShardError, match=r"s\.tar.*k15\.wav.*checksum"):
            ds[15]
        assert members_of([ds[16]]) == MEMBERS[32:34]
        server.files["/s.tar"] = TAR[:600] + b"oops" + TAR[604:]
        with pytest.raises(sa.ShardError, match=r"k00\.wav.*checksum"):
            sa.Shards(f"{server.url}/s.tar")[0]


def test_a_rotten_copy_of_the_index_is_fetched_again(index, cache):
    with Server({"/s.tar": TAR, "/s.tar.saidx": index}) as server:
        ds = sa.Shards(f"{server.url}/s.tar")
        os.truncate(next(cache.iterdir()), 100)
        server.requests.clear()
        assert members_of([ds[3]]) == MEMBERS[6:8]
        assert server.sent < len(TAR) / 5


def test_a_forbidden_index_counts_as_none_but_a_failing_server_does_not():
    with Server({"/s.tar": TAR, "/s.tar.saidx": 403}) as server:
        assert len(sa.Shards(f"{server.url}/s.tar")) == 30
        server.files["/s.tar.saidx"] = 501  # It is not retried, as a 503 would be first.
        with pytest.raises(sa.StorageError, match="501"):
            sa.Shards(f"{server.url}/s.tar")


def test_a_dropped_read_resumes_and_a_replaced_object_is_an_error():
    with Server({"/s.tar": TAR}) as server:
        ds = sa.Shards(f"{server.url}/s.tar?token=hunter2")
        server.faults.append(Fault("drop", after=5000))
        assert members_of([ds[0]]) == MEMBERS[:2]
        assert "hunter2" not in ds[0]["__url__"]
        members = [(name, data[::-1]) for name, data in MEMBERS]  # under the same headers
        server.files["/s.tar"] = tar_bytes(members)
        with pytest.raises(sa.StorageError, match="replaced") as caught:
            ds[1]
        assert "hunter2" not in str(caught.value)
        assert members_of(sa.Shards(f"{server.url}/s.tar?token=hunter2")) == members


def test_workers_read_after_the_parent_and_the_parent_after_them():
    with Server({"/s.tar": TAR}) as server:
        ds = sa.Shards(f"{server.url}/s.tar")
        first = ds[0]
        loader = DataLoader(ds, None, num_workers=2, multiprocessing_context="fork")
        assert members_of(loader) == MEMBERS
        assert ds[0] == pickle.loads(pickle.dumps(ds))[0] == first


def test_an_index_is_written_beside_a_remote_shard(tmp_path):
    url, memory = f"memory://{tmp_path.name}/s.tar", fsspec.filesystem("memory")
    memory.pipe_file(url, TAR)
    assert members_of(sa.Shards(url, index_beside=True)) == MEMBERS
    index = memory.cat_file(f"{url}.saidx")
    with Server({"/s.tar": TAR, "/s.tar.saidx": index}) as server:
        assert len(sa.Shards(f"{server.url}/s.tar")) == 30
        assert server.sent < len(TAR) / 10
    memory.rm(os.path.dirname(url), recursive=True)
