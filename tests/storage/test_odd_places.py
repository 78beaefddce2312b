"""Servers that bend HTTP, and fsspec's chains."""

import time
import traceback

import fsspec
import pytest
from support.remote import random_members
from support.server import Fault, Server
from support.shards import members_of, tar_bytes, write, zip_bytes

import shardaudio as sa
from shardaudio import datapipes
from shardaudio.index import _lookup
from shardaudio.storage._address import Address
from shardaudio.storage.remote._filesystem import _url_of

MEMBERS = random_members(6)
TAR, ZIP = tar_bytes(MEMBERS), zip_bytes(MEMBERS)
pytestmark = pytest.mark.usefixtures("hasty")


def assert_read_every_way(url, folder):
    assert members_of(sa.WebDataset(url)) == MEMBERS
    assert members_of(sa.WebDataset(url, cache_dir=folder / "cache")) == MEMBERS
    assert members_of(sa.Shards(url, index_dir=folder)) == MEMBERS


@pytest.mark.filterwarnings("ignore:The server of .* ignores ranges")
@pytest.mark.parametrize("status", [400, 416, 501])
def test_a_server_that_refuses_ranges_is_read_without(status, tmp_path):
    def faults(request):
        wanted = request.headers.get("Range")
        return Fault(status) if wanted and (status != 416 or not request.start) else None

    with Server({"/a.tar": TAR, "/a.zip": ZIP}, faults=faults, ranges=False) as server:
        for name in server.files:
            assert_read_every_way(server.url + name, tmp_path)


@pytest.mark.parametrize("status", [403, 405, 500])
def test_a_server_may_fail_every_head(status, tmp_path):
    with Server({"/a": TAR}, faults=lambda r: r.method == "HEAD" and Fault(status)) as server:
        assert_read_every_way(f"{server.url}/a", tmp_path)


@pytest.mark.parametrize("fault", [Fault(500), Fault("drop"), Fault("stall")], ids=str)
def test_a_server_that_fails_on_unknown_names_does_not_hold_up_its_shards(fault, monkeypatch):
    monkeypatch.setattr(_lookup, "_ANSWER_SECONDS", 0.3)
    with Server({"/a": TAR}, faults=lambda request: request.path != "/a" and fault) as server:
        start = time.monotonic()
        with pytest.warns(UserWarning, match="without the checksums"):
            assert members_of(sa.WebDataset(f"{server.url}/a", timeout=60)) == MEMBERS
        assert time.monotonic() - start < 30


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_shard_that_comes_under_any_name_is_not_taken_for_its_index(tmp_path):
    with Server({"/get": TAR, "/get.saidx": TAR}) as server:
        assert_read_every_way(f"{server.url}/get?file=a.tar", tmp_path)
        assert sum(get.sent for get in server.gets if "saidx" in get.path) < 10


@pytest.mark.parametrize(
    "marked",
    [
        "s3://b/a.tar|",
        "s3://b/a?.tar|",
        "s3://b/a.tar|?versionId=1",
        "https://h/a.tar|?s=1#x",
        "http://[::1]:80/a.tar|#x",
        "ftp://[::1]/a.tar|",
        "simplecache::s3://b/a.tar|",
        "simplecache::http://h/a|?s",
        "zip://s/a.tar|::http://h/o.zip?s=1",
    ],
)
def test_an_index_lies_beside_the_path(marked):
    assert Address.of(marked.replace("|", "")).beside(".x").url == marked.replace("|", ".x")


def test_an_index_is_never_sought_on_another_host():
    assert Address.of("https://h?id=1").beside(".x").url == "https://h/.x?id=1"


def test_the_index_is_sought_where_the_shard_is_read(monkeypatch):
    with Server({"/new/a": TAR}) as server:
        monkeypatch.setenv("GOPEN_REWRITE", f"{server.url}/old={server.url}/new")
        assert members_of(sa.WebDataset(f"{server.url}/old/a")) == MEMBERS
        assert {request.path for request in server.requests} == {"/new/a", "/new/a.saidx"}


@pytest.mark.parametrize(
    ("url", "stripped", "path", "expected"),
    [
        ("ftp://me@h:21/", "/", "/a.tar", "ftp://me@h:21/a.tar"),
        ("ftp://h", "", "/a.tar", "ftp://h/a.tar"),
        ("ftp://data/data", "/data", "/data/a.tar", "ftp://data/data/a.tar"),
        ("s3://s", "s", "s/a.tar", "s3://s/a.tar"),
        ("zip://::s3://b/o.zip", "", "a.tar", "zip://a.tar::s3://b/o.zip"),
        ("simplecache::/d/*.tar", "/d/*.tar", "/d/a.tar", "simplecache::/d/a.tar"),
    ],
)
def test_a_listed_path_keeps_its_host_and_chain(url, stripped, path, expected):
    assert _url_of(path, url, stripped, None) == expected


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_chains_are_read_every_way(tmp_path):
    fsspec.filesystem("memory").pipe("/chains/a.tar", TAR)
    outer = zip_bytes([("s/a.tar", TAR)])
    with Server({"/o.zip": outer, "/a.tar": TAR}) as server:
        for url in [
            "simplecache::" + write(tmp_path / "a.tar", TAR),
            "simplecache::memory://chains/*.tar",
            f"simplecache::{server.url}/a.tar",
            f"zip://s/*.tar::{server.url}/o.zip?s=1",
        ]:
            assert_read_every_way(url, tmp_path)


def test_torch_adds_no_credentials_to_a_datapipes_error():
    token = "hunter2"
    with Server({"/cut.tar": TAR[:1000]}) as server:
        cut, missing = (f"{server.url}/{name}.tar?token={token}" for name in ("cut", "no"))
        headers = {"headers": {"Authorization": token}}
        for pipe in [
            datapipes.FSSpecFileOpener([missing], "rb"),
            datapipes.FSSpecFileOpener([missing], "rb", kwargs_for_open=headers),
            datapipes.IterableWrapper([missing]).open_files_by_fsspec("rb").load_from_tar(),
            datapipes.TarArchiveLoader([(cut, fsspec.open(cut).open())]),
        ]:
            with pytest.raises(sa.ShardAudioError) as caught:
                list(pipe)
            assert token not in "".join(traceback.format_exception(caught.value, limit=0))
