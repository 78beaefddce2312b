"""A second run over the shards of a first: nothing is lost, and the two never blend."""

import contextlib
import gc
import itertools
import json
import os
import signal

import fsspec
import pytest
from support.ceph import new_bucket
from support.command import clip, files_in, make_files, report, run, start, wait_for
from support.server import Server
from support.shards import keys_of, tar_bytes

import shardaudio as sa
from shardaudio.writing import _shard_set as _write_set


class Place:
    """A folder for shards, on disk, in memory or on S3."""

    def __init__(self, kind, tmp_path):
        bucket = new_bucket() if kind == "s3" else None
        self.options = bucket and bucket.options
        self.url = bucket.url("out") if bucket else f"{kind}{tmp_path}/out"

    def writer(self, pattern="s-%02d.tar", **options):
        options = {"maxcount": 2, "verbose": 0, "storage_options": self.options} | options
        return sa.ShardWriter(f"{self.url}/{pattern}", **options)

    def write(self, keys, **options):
        with self.writer(**options) as writer:
            for key in keys:
                writer.write({"__key__": key, "txt": key})

    def dataset(self, pattern="s-*.tar"):
        return sa.WebDataset(f"{self.url}/{pattern}", storage_options=self.options)

    def keys(self, pattern="s-*.tar"):
        return "".join(keys_of(self.dataset(pattern)))

    def files(self):
        filesystem, path = fsspec.url_to_fs(self.url, **self.options or {})
        filesystem.invalidate_cache()
        return {name[len(path) + 1 :]: filesystem.cat_file(name) for name in filesystem.find(path)}


@pytest.fixture(params=["", "memory://"], ids=["disk", "memory"])
def place(request, tmp_path):
    return Place(request.param, tmp_path)


@pytest.fixture
def disk(tmp_path):
    return Place("", tmp_path)


def shard_names(count):
    return [f"s-{n:02}.tar{end}" for n in range(count) for end in ("", ".saidx")]


@pytest.mark.parametrize("keys", ["ABCDEF", "AB", "ab", "abcdEFGH", ""])
def test_another_corpus_is_refused_and_changes_nothing(keys, place):
    place.write("abcdef")
    before = place.files()
    with pytest.raises(FileExistsError, match=r"s-0\d\.tar.*overwrite=True"):
        place.write(keys)
    assert place.files() == before


@pytest.mark.parametrize("keys", ["ABC", "ab", "abcdEFGHI"])
def test_overwrite_leaves_the_new_corpus_alone(keys, place):
    place.write("abcdef")
    place.write(keys, overwrite=True)
    assert place.keys() == keys
    assert sorted(place.files()) == shard_names(-(-len(keys) // 2))
    options = ("--storage-options", json.dumps(place.options or {}), "--workers", 1)
    assert not any(s["built"] for s in report("index", f"{place.url}/s-*", *options)["shards"])


def test_the_same_run_again_completes_what_is_missing(disk, tmp_path):
    disk.write("abcdefgh")
    before, inode = disk.files(), os.stat(tmp_path / "out/s-01.tar").st_ino
    for name in "s-00.tar", "s-01.tar.saidx", "s-03.tar":
        os.remove(tmp_path / "out" / name)
    disk.write("abcdefgh")
    assert (disk.files(), os.stat(tmp_path / "out/s-01.tar").st_ino) == (before, inode)
    assert sorted(os.listdir(tmp_path / "out")) == shard_names(4)


def test_no_shard_appears_beside_old_ones_of_other_numbers(place):
    place.write("abcd", start_shard=5)
    before = place.files()
    with pytest.raises(FileExistsError, match=r"s-05\.tar"):
        place.write("ABCD")
    assert place.files() == before
    place.write("ABCD", overwrite=True)
    assert place.keys() == "ABCD"


@pytest.mark.parametrize("maxcount", [1, 3])
def test_resharding_in_place_loses_nothing(maxcount, place):
    def reshard(**options):
        with place.writer(maxcount=maxcount, **options) as writer:
            for sample in place.dataset():
                writer.write(sample)

    place.write("abcdefgh")
    with pytest.raises(FileExistsError):
        reshard()
    assert place.keys() == "abcdefgh"
    reshard(overwrite=True)
    assert place.keys() == "abcdefgh"
    assert sorted(place.files()) == shard_names(-(-8 // maxcount))


def test_a_run_that_fails_or_writes_nothing_replaces_nothing(place):
    def failing():
        yield from "ABCDE"
        raise KeyboardInterrupt

    place.write("abcdef")
    before = place.files()
    with pytest.raises(KeyboardInterrupt):
        place.write(failing(), overwrite=True)
    with pytest.raises(FileExistsError, match="no sample was written"):
        place.write("", overwrite=True)
    with place.writer(overwrite=True) as writer:
        writer.write({"__key__": "A", "txt": ""})
        writer.finish()
        writer.abort()
    assert place.files() == before


@pytest.mark.parametrize("keys", ["AB", "ABC"])
def test_a_run_that_lost_a_shard_replaces_nothing_though_it_went_on(keys, disk, monkeypatch):
    disk.write("abcdef")
    with disk.writer(overwrite=True) as writer:
        for key in keys:
            writer.write({"__key__": key, "txt": ""})
        if keys == "AB":
            writer.next_stream()
        monkeypatch.setattr("shardaudio.writing._tar_stream.TarStream.append", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            writer.write({"__key__": "D", "txt": ""})
    assert disk.keys() == "abcdef"


class Killed(BaseException):
    pass


@pytest.mark.parametrize("kind", ["", "memory://"])
@pytest.mark.parametrize("keys", ["ABC", "ABCDEFGH"])
def test_a_stop_at_any_step_of_the_replacement_leaves_no_blend(keys, kind, tmp_path, monkeypatch):
    def stopping(function):
        def call(*args):
            if next(steps) >= last_step:
                raise Killed
            return function(*args)

        return call

    seen = set()
    for last_step in itertools.count():
        place, steps = Place(kind, tmp_path / str(last_step)), itertools.count()
        place.write("abcdef")
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in "move", "remove":
                patch.setattr(_write_set, name, stopping(getattr(_write_set, name)))
            place.write(keys, overwrite=True)
            break
        try:
            seen.add(place.keys())
        except sa.ShardError as error:
            seen.add(str(error).partition("a note")[1])
        files = place.files()
        held = {data for name, data in files.items() if name.endswith(".new")}
        shards = {data for name, data in files.items() if name.endswith(".tar")}
        has_old, has_new = (
            any(f"{k}.txt".encode() in s for s in shards for k in ks) for ks in ("abcdef", keys)
        )
        assert not (has_old and has_new)
        assert all(any(f"{key}.txt".encode() in data for data in held | shards) for key in keys)
        place.write(keys, overwrite=True)
        assert (place.keys(), sorted(place.files())) == (keys, shard_names(-(-len(keys) // 2)))
    assert seen == {"a note", keys}


def test_post_is_told_of_a_replacement_once_it_is_in_place(disk):
    disk.write("abcd")
    seen = []
    disk.write("ABC", overwrite=True, post=lambda name: seen.append(keys_of(sa.WebDataset(name))))
    assert seen == [["A", "B"], ["C"]]


def test_a_replacement_that_is_never_closed_says_so(disk):
    disk.write("abcd")
    writer = disk.writer(overwrite=True)
    writer.write({"__key__": "A", "txt": ""})
    writer.finish()
    with pytest.warns(UserWarning, match=r"s-00\.tar was not written"):  # noqa: PT031
        del writer
        gc.collect()
    assert disk.keys() == "abcd"


def test_writers_with_a_start_shard_leave_each_others_ranges_alone(disk):
    for first, keys in (10, "wxyz"), (0, "abcd"), (2, "ef"):
        disk.write(keys, start_shard=first)
    disk.write("CD", start_shard=1, overwrite=True)
    assert disk.keys() == "abCDwxyz"


def test_two_replacements_at_once_do_not_mix(disk):
    disk.write("abcd")
    first, second = disk.writer(overwrite=True), disk.writer(overwrite=True)
    for writer, keys in (first, "ABC"), (second, "WXY"):
        for key in keys:
            writer.write({"__key__": key, "txt": "" if writer is first else "x" * 20000})
    with pytest.raises(sa.StorageError, match="one writer at a time"):
        first.close()
    second.abort()
    assert disk.keys() == "abcd"


@pytest.mark.parametrize("pattern", ["v2%d.tar", "%03d/s.tar", "[x] 100%% %2d.tar.gz", "%012d.tar"])
def test_only_what_the_pattern_names_is_replaced(pattern, place):
    place.write("ab", pattern="v2-%d.tar")
    place.write("ab", pattern="%04d/s.tar")
    place.write("ab", pattern="005/t%d.tar")
    others = place.files()
    place.write("abcdef", pattern=pattern)
    place.write("ABC", pattern=pattern, overwrite=True)
    files = place.files()
    assert others.items() <= files.items()
    assert {name.removesuffix(".saidx") for name in files.keys() - others} == {
        pattern % 0,
        pattern % 1,
    }


def test_on_s3_shards_are_replaced_together_and_only_when_asked(tmp_path):
    place = Place("s3", tmp_path)
    place.write("abcde", pattern="[s]-%02d.tar")
    before = place.files()
    with pytest.raises(FileExistsError, match=r"-01\.tar"):
        place.write("ab", pattern="[s]-%02d.tar")
    with place.writer("[s]-%02d.tar", maxcount=3, overwrite=True) as writer:
        for sample in place.dataset("*.tar"):
            writer.write(sample)
        assert before.items() < place.files().items()
    assert place.keys("*.tar") == "abcde"
    assert sorted(place.files()) == [f"[s]{name[1:]}" for name in shard_names(2)]


def test_an_opener_never_writes_over_old_shards(disk):
    disk.write("abcd")
    with pytest.raises(FileExistsError, match="opener"):
        disk.writer(opener=lambda name: open(name, "wb"), overwrite=True)  # noqa: SIM115
    assert disk.keys() == "abcd"


def test_a_store_that_allows_no_look_needs_overwrite():
    with Server({"/s.tar": 403}) as server, pytest.raises(sa.StorageError, match="overwrite=True"):
        sa.TarWriter(f"{server.url}/s.tar").close()


def test_a_killed_pack_leaves_the_old_shards_and_carries_on(tmp_path):
    """The last input is a named pipe that nobody writes to, so the run is sure to be unfinished."""
    out, source = tmp_path / "out", tmp_path / "in"
    Place("", tmp_path).write("abcdef")
    before = files_in(out)
    members = [(f"{i:03}.wav", clip(i, 99)) for i in range(250)]
    make_files(source, {"0.tar": tar_bytes(members)})
    os.mkfifo(source / "1.tar")
    words = "pack", source / "{0,1}.tar", "--max-count", 20, "--workers", 2, "--overwrite"
    process = start(*words, out / "s-%02d.tar", start_new_session=True)
    try:
        wait_for(lambda: list(out.glob(".*/2.new")))
    finally:
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert {name: data for name, data in files_in(out).items() if name[0] != "."} == before

    inode = next(out.glob(".*/1.new")).stat().st_ino
    os.link(next(out.glob(".*/1.new")), tmp_path / "keeps the inode in use")
    (source / "1.tar").unlink()
    make_files(source, {"1.tar": tar_bytes([("last.wav", clip())])})
    report(*words, out / "s-%02d.tar")
    report(*words, tmp_path / "whole/s-%02d.tar")
    assert files_in(out) == files_in(tmp_path / "whole")
    assert (out / "s-01.tar").stat().st_ino == inode


def test_a_pack_that_meets_bad_input_leaves_the_old_shards(place, tmp_path):
    place.write("abcdef")
    source = make_files(tmp_path / "in", {f"{key}.wav": clip() for key in "ABC"} | {"D.wav": b"?"})
    words = "pack", source, f"{place.url}/s-%02d.tar", "--max-count", 1, "--format", "flac"
    words += "--storage-options", json.dumps(place.options or {}), "--workers", 1, "--overwrite"
    assert run(*words).status == 1
    assert place.keys() == "abcdef"
    (source / "D.wav").unlink()
    report(*words)
    assert (place.keys(), sorted(place.files())) == ("ABC", shard_names(3))
