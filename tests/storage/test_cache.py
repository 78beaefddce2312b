"""The cache of remote shards."""

import multiprocessing
import os
import resource
import shutil
import signal
import struct
import warnings
import zipfile
import zlib

import fsspec
import pytest
from support.outside import ROOT
from support.remote import Remote, eventually, random_members, report
from support.server import Fault
from support.shards import members_of, tar_bytes, write, zip_bytes

import shardaudio as sa

MEMBERS, OTHERS = random_members(12), random_members(12, seed=1)
TAR, OTHER_TAR = tar_bytes(MEMBERS), tar_bytes(OTHERS)
both = pytest.mark.parametrize("protocol", ["http", "s3"])
fork = multiprocessing.get_context("fork")


def used(folder):
    total = 0
    for entry in os.scandir(folder):
        try:
            total += entry.stat().st_size
        except FileNotFoundError:
            continue
    return total


def suffixes(folder):
    return sorted(path.suffix for path in folder.iterdir())


def in_child(function, *args):
    child = fork.Process(target=function, args=args)
    child.start()
    return child


def expect_members(dataset):
    assert members_of(dataset) == MEMBERS


@both
def test_the_second_epoch_fetches_nothing_and_gives_the_same_samples(protocol, tmp_path):
    objects = {"train/0.tar": TAR, "dev/0.tar": OTHER_TAR}
    with Remote(protocol, objects, faults=[Fault("drop", 100_000), Fault(503)]) as remote:
        dataset = remote.dataset("{train,dev}/0.tar", cache_dir=tmp_path / "new")
        first = list(dataset)
        assert members_of(first) == MEMBERS + OTHERS
        assert list(dataset) == first
        assert remote.server.sent == 2 * len(TAR)
        assert list(remote.dataset("{train,dev}/0.tar")) == first


@both
def test_a_new_version_takes_the_place_of_the_old(protocol, tmp_path):
    with Remote(protocol, {"a.tar": TAR}) as remote:
        expect_members(dataset := remote.dataset("a.tar", cache_dir=tmp_path))
        remote.put("a.tar", OTHER_TAR)
        assert members_of(dataset) == OTHERS
        assert suffixes(tmp_path) == [".sacache"]
        assert "404" in report(remote.dataset("none.tar", cache_dir=tmp_path))


def test_the_query_is_part_of_the_key_and_is_not_stored(tmp_path):
    with Remote("http", {"get?id=hunter2": TAR, "get?id=hunter3": TAR}) as remote:
        assert members_of(remote.dataset("get?id=hunter{2,3}", cache_dir=tmp_path)) == 2 * MEMBERS
    assert suffixes(tmp_path) == [".sacache"] * 2
    assert not any(b"hunter" in bytes(path) + path.read_bytes() for path in tmp_path.glob("*-*-*"))


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_the_first_sample_does_not_wait_for_the_shard(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("shardaudio.storage.cache._stream._FINISH_SECONDS", 60)
    members = random_members(80)
    data = tar_bytes(members) if kind == "tar" else zip_bytes(members, zipfile.ZIP_STORED)

    def faults(request):
        return None if request.start else Fault("hold", 200_000)

    with Remote("http", {"a": data}, faults=faults, rate=40e6) as remote:
        samples = iter(dataset := remote.dataset("a", cache_dir=tmp_path))
        first = next(samples)
        assert suffixes(tmp_path) == [".part"]
        remote.server.release.set()
        assert members_of([first, *samples]) == members_of(dataset) == members
        assert remote.server.sent < len(data) + 200_000


@pytest.mark.parametrize("behaviour", [{"head": False}, {"ranges": False}], ids=str)
def test_a_plainer_server_is_cached_too(behaviour, tmp_path):
    with Remote("http", {"a": zip_bytes(MEMBERS)}, **behaviour) as remote:
        for _ in range(3):
            expect_members(remote.dataset("a", cache_dir=tmp_path))
        assert remote.server.sent < 1.1 * len(TAR)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def swap_blocks(data):
    first, second, third = (60 + 65540 * number for number in range(3))
    return data[:first] + data[second:third] + data[first:second] + data[third:]


@pytest.mark.parametrize(
    "damage",
    [
        *[lambda data, at=at: flip(data, at) for at in (0, 17, 40, 1000, 300_000, len(TAR) + 99)],
        swap_blocks,
        lambda data: data[: 60 + 65540],
        lambda data: data + b"1",
        lambda data: b"",
        lambda data: data[:70_000] + bytes(len(data) - 70_000),
    ],
)
def test_a_damaged_copy_is_never_served_and_is_fetched_again(damage, tmp_path):
    with Remote("http", {"a.tar": TAR}) as remote:
        expect_members(dataset := remote.dataset("a.tar", cache_dir=tmp_path))
        (path,) = tmp_path.iterdir()
        sound = path.read_bytes()
        path.write_bytes(damage(sound))
        expect_members(dataset)
        assert path.read_bytes() == sound
        assert remote.server.sent == 2 * len(TAR)


def test_a_copy_may_be_cut_or_the_cache_cleared_in_mid_read(tmp_path):
    with Remote("http", {"a.tar": TAR}, faults=[Fault("hold", 200_000)]) as remote:
        dataset = remote.dataset("a.tar", cache_dir=tmp_path / "c")
        first = next(samples := iter(dataset))
        shutil.rmtree(tmp_path / "c")
        remote.server.release.set()
        expect_members([first, *samples])
        expect_members(dataset)
        first = next(samples := iter(dataset))
        os.truncate(*(tmp_path / "c").iterdir(), 100)
        expect_members([first, *samples])


@both
def test_several_processes_download_a_shard_once(protocol, tmp_path):
    with Remote(protocol, {"a.tar": TAR}, faults=[Fault("hold", 200_000)]) as remote:
        dataset = remote.dataset("a.tar", cache_dir=tmp_path)
        paused = iter(dataset)  # The filler's reader holds nobody up.
        next(paused)
        children = [in_child(expect_members, dataset) for _ in range(3)]
        eventually(lambda: sum(r.path.endswith("a.tar") for r in remote.server.requests) == 5)
        remote.server.release.set()
        expect_members(dataset)
        assert [child.join() or child.exitcode for child in children] == [0] * 3
        assert len(remote.server.gets) == 1


def test_a_killed_filler_leaves_nothing(tmp_path):
    with Remote("http", {"a.tar": TAR, "b.tar": OTHER_TAR}) as remote:
        for is_followed in (False, True):
            remote.server.faults = [Fault("stall", 200_000)]
            child = in_child(list, dataset := remote.dataset("a.tar", cache_dir=tmp_path))
            eventually(lambda: any(path.stat().st_size for path in tmp_path.glob("*.part")))
            samples = iter(dataset if is_followed else remote.dataset("b.tar", cache_dir=tmp_path))
            taken = [next(samples)] if is_followed else []
            child.kill()
            child.join()
            assert members_of([*taken, *samples]) == (MEMBERS if is_followed else OTHERS)
            assert suffixes(tmp_path) == [".sacache"] * (1 + is_followed)


def test_a_suspended_filler_is_not_waited_for(tmp_path):
    with Remote("http", {"a.tar": TAR}, faults=[Fault("stall", 200_000)]) as remote:
        child = in_child(list, remote.dataset("a.tar", cache_dir=tmp_path))
        eventually(lambda: used(tmp_path))
        os.kill(child.pid, signal.SIGSTOP)
        try:
            expect_members(remote.dataset("a.tar", cache_dir=tmp_path, timeout=0.3))
        finally:
            child.kill()
            child.join()


def test_the_limit_holds_among_workers_and_spares_other_files(tmp_path):
    limit = int(2.5 * len(TAR))
    (tmp_path / "mine.part").touch()
    with Remote("http", {f"{n}.tar": TAR for n in range(10)}) as remote:
        dataset = remote.dataset("{0..9}.tar", cache_dir=tmp_path, cache_size=limit)
        loader = sa.WebLoader(dataset, batch_size=None, num_workers=2)
        samples = [sample for sample in loader if used(tmp_path) <= limit]
        assert sorted(members_of(samples)) == sorted(10 * MEMBERS)
    assert suffixes(tmp_path) == [".part", ".sacache", ".sacache"]


def test_the_copy_used_longest_ago_goes_first(tmp_path):
    with Remote("http", dict.fromkeys("abc", TAR)) as remote:
        for name in "abacab":
            for path in tmp_path.iterdir():  # The clock may be coarser than this loop.
                os.utime(path, (0, path.stat().st_mtime - 10))
            list(remote.dataset(name, cache_dir=tmp_path, cache_size=2.5 * len(TAR)))
        assert [get.path for get in remote.server.gets] == ["/a", "/b", "/c", "/b"]
        with pytest.warns(RuntimeWarning, match="does not fit"):
            expect_members(remote.dataset("a", cache_dir=tmp_path / "small", cache_size=1000))
        assert not used(tmp_path / "small")


def read_on_a_full_disk(dataset):
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert members_of(dataset) == 3 * MEMBERS
    assert [each.category for each in caught] == [RuntimeWarning]
    assert "cannot be written" in str(caught[0].message)


def test_a_full_disk_or_a_bad_folder_means_streaming_and_one_warning(tmp_path):
    with Remote("http", dict.fromkeys("abc", TAR)) as remote:
        for folder in (tmp_path / "full", write(tmp_path / "file", b"")):
            child = in_child(read_on_a_full_disk, remote.dataset("{a,b,c}", cache_dir=folder))
            child.join()
            assert child.exitcode == 0
    assert suffixes(tmp_path / "full") == []


def test_what_has_no_version_is_not_cached_and_says_so(tmp_path):
    with Remote("http", {"a.tar": TAR}, etag=False) as remote:
        for n, url in enumerate([remote.url("a.tar"), f"pipe:cat {write(tmp_path / 'a', TAR)}"]):
            with pytest.warns(RuntimeWarning, match="is not cached"):
                expect_members(sa.WebDataset(url, cache_dir=tmp_path / str(n)))
    assert os.listdir(tmp_path) == ["a"]


def test_webdatasets_variables_reach_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WDS_CACHE", str(tmp_path))
    monkeypatch.setenv("WDS_CACHE_SIZE", "1e6")
    with Remote("http", dict.fromkeys("ab", TAR)) as remote:
        expect_members(remote.dataset("a", cache_size=0))
        assert suffixes(tmp_path) == []
        expect_members(remote.dataset("a"))
        (first,) = tmp_path.iterdir()
        expect_members(
            sa.DataPipeline(sa.SimpleShardList(remote.url("b")), sa.tarfile_to_samples())
        )
        (second,) = tmp_path.iterdir()
        assert first != second


def test_a_stored_copy_of_version_1_is_served(tmp_path):
    (stored,) = (ROOT / "tests/stored").glob("*.sacache")
    shutil.copy(stored, tmp_path)
    data = stored.read_bytes()
    assert struct.unpack_from("<16sIQ", data) == (b"shardaudio cache", 1, 71680)
    assert (
        zlib.crc32(data[:60] + bytes(8) + data[60:65596]).to_bytes(4, "little") == data[65596:65600]
    )

    class Gone(fsspec.AbstractFileSystem):
        def info(self, path, **kwargs):
            return {"name": path, "size": 71680, "type": "file", "ETag": '"v1"'}

    fsspec.register_implementation("stored", Gone, clobber=True)
    samples = sa.WebDataset("stored://corpus/a.tar", cache_dir=tmp_path)
    assert members_of(samples) == [("a.txt", b"first" * 13_000), ("b.txt", b"second")]
