"""Loose files on Ceph and over HTTP."""

import json

import numpy as np
import pytest
from support.ceph import new_bucket
from support.command import clip, files_in, make_files, report
from support.remote import Remote
from support.resume import plain, resumed, saved
from support.server import Fault, Server
from support.shards import Collect, write
from support.sounds import reference

import shardaudio as sa
from shardaudio.storage.cache import _folder

CLIPS = {f"d{n % 2}/c{n:02}.wav": clip(n, 160) for n in range(24)}
MANIFEST = "\n".join(json.dumps({"path": name}) for name in CLIPS).encode()
SERVED = {f"/{name}": data for name, data in CLIPS.items()}


def audio(samples):
    return {sample["__key__"] + ".wav": sample["wav"] for sample in samples}


def test_a_folder_on_ceph_is_as_on_disk(tmp_path):
    objects = {name: CLIPS[name] for name in list(CLIPS)[:8]} | {
        "d0/c00.json": b"{}",
        "d0-x/a b#1+é[2].wav": clip(),
        "z.wav": clip(),
        "._z.wav": b"",
        ".git/a.wav": b"",
        "d1/metadata.csv": b"file_name,text\nc07.wav,a\nc05.wav,b\nc03.wav,c\nc01.wav,d\n",
    }
    others = {"in/": b"", "in/d0/": b"", "input/other.wav": b""}
    bucket = new_bucket({f"in/{name}": data for name, data in objects.items()} | others)

    def make(source):
        dataset = sa.Files(source, shardshuffle=True, storage_options=bucket.options)
        return sa.WebLoader(dataset.shuffle(2), batch_size=None, num_workers=2)

    loader = make(make_files(tmp_path / "in", objects))
    samples = iter(loader)
    first = [next(samples) for _ in range(3)]
    state, rest = saved(loader), plain(list(samples))
    assert plain(list(make(bucket.url("in")))) == plain(first) + rest
    assert plain(list(resumed(make(bucket.url("in/")), state))) == rest
    assert len(rest) == 7
    with pytest.raises(sa.ShardNotFoundError, match="no such folder"):
        make(bucket.url("i"))

    options = "--storage-options", json.dumps(bucket.options)
    report("pack", bucket.url("in/"), tmp_path / "remote/a.tar", *options)
    report("pack", tmp_path / "in", tmp_path / "local/a.tar")
    assert files_in(tmp_path / "remote")["a.tar"] == files_in(tmp_path / "local")["a.tar"]


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_faults_are_retried_and_a_missing_file_is_named(protocol):
    objects = CLIPS | {"m.jsonl": MANIFEST + b'\n{"path": "gone.wav"}'}
    with Remote(protocol, objects) as remote:
        errors = Collect()
        dataset = sa.Files(
            remote.url("m.jsonl"),
            handler=errors,
            storage_options=remote.options,
        )
        remote.server.faults = [Fault(503), Fault("drop", 100), Fault("reset", 200)]
        assert list(audio(dataset).items()) == list(CLIPS.items())
        assert dataset.stats["retries"] >= 3
        (error,) = errors
        assert (type(error), error.url) == (sa.ShardNotFoundError, remote.url("gone.wav"))
        assert f"line 25 of {remote.url('m.jsonl')}" in str(error)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("blocks", [1, 4096])
def test_several_files_are_fetched_at_once_and_each_once(blocks, shuffle, tmp_path, monkeypatch):
    monkeypatch.setattr("shardaudio.corpus._blocks._FEW_BLOCKS", blocks)

    def hold_until_three(request):
        if len(server.requests) < 3:
            return Fault("hold")
        server.release.set()

    with Server(SERVED, faults=hold_until_three) as server:
        manifest = write(tmp_path / "m.jsonl", MANIFEST)
        assert audio(sa.Files(manifest, root=server.url, shardshuffle=shuffle)) == CLIPS
        assert len(server.requests) == len(CLIPS)  # One at a time, they would have timed out.


@pytest.mark.parametrize(("budget", "most"), [(0, 1), (9_000_000, 5), (None, 17)])
def test_the_budget_bounds_what_is_fetched_ahead(budget, most, tmp_path):
    with Server(SERVED) as server:
        manifest = write(tmp_path / "m.jsonl", MANIFEST)
        for given, _ in enumerate(sa.Files(manifest, root=server.url, read_ahead_bytes=budget)):
            assert len(server.requests) <= given + most
        assert len(server.requests) == len(CLIPS)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_recording_is_fetched_once_for_all_its_segments(shuffle, tmp_path):
    files = {f"/{n}.flac": clip(n, 8000, "flac") for n in range(20)}
    names = [*files, "/gone.flac"]
    rows = [(name[1:], n) for name in names for n in range(5)]
    text = "".join(f"{name},{n / 10},0.1\n" for name, n in rows[:: -1 if shuffle else 1])
    manifest = write(tmp_path / "m.csv", f"path,offset,duration\n{text}".encode())
    with Server(files) as server:
        dataset = sa.Files(manifest, sa.ignore_and_continue, root=server.url, shardshuffle=shuffle)
        samples = list(dataset.decode("audio"))
        assert sorted(request.path for request in server.gets) == sorted(names)
    assert len(samples) == 100
    for sample in samples:
        start = round(sample["meta"]["offset"] * 16000)
        whole = reference(files["/" + sample["meta"]["path"]])
        assert np.array_equal(sample["flac"][0], whole[:, start : start + 1600])


def test_the_second_pass_reads_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(_folder, "_MANY_COPIES", 8)
    with Server(SERVED) as server:
        manifest = write(tmp_path / "m.jsonl", MANIFEST)
        dataset = sa.Files(manifest, root=server.url, cache_dir=tmp_path / "cache")
        assert audio(dataset) == audio(dataset) == CLIPS
        assert len(server.gets) == len(CLIPS)


def test_a_cache_of_many_files_keeps_its_limit_without_a_look_at_each(tmp_path, monkeypatch):
    monkeypatch.setattr(_folder, "_MANY_COPIES", 8)
    looks, make_room = [], _folder.CacheFolder._make_room
    monkeypatch.setattr(
        _folder.CacheFolder, "_make_room", lambda *args: looks.append(1) or make_room(*args)
    )
    files = {f"/{n}.wav": bytes(1000) for n in range(150)}
    manifest = write(
        tmp_path / "m.csv", "\n".join(["path", *(name[1:] for name in files)]).encode()
    )
    cache = {"cache_dir": tmp_path / "cache", "cache_size": 100_000, "read_ahead_bytes": 0}
    with Server(files) as server:
        for _ in sa.Files(manifest, root=server.url, **cache):
            used = sum(path.stat().st_size for path in tmp_path.glob("cache/*.sacache"))
            assert used <= 100_000
    assert (used > 90_000, len(looks) < 50) == (True, True)


def test_credentials_go_to_no_other_server_and_reach_no_sample_or_state(tmp_path):
    with Server({"/a.wav": clip()}) as server:
        url = server.url.replace("://", "://user:SECRET@")
        rows = [{"path": f"{url}/{name}.wav?token=SECRET"} for name in ("a", "gone")]
        manifest = write(tmp_path / "m.jsonl", "\n".join(map(json.dumps, rows)).encode())
        with pytest.raises(sa.LabelError, match=r"another server.*root="):
            list(sa.Files(manifest, storage_options={"headers": {"Authorization": "Bearer x"}}))
        assert not server.requests
        errors = Collect()
        dataset = sa.Files(manifest, handler=errors)
        loader = sa.WebLoader(dataset, batch_size=None)
        (sample,) = loader
    assert (sample["wav"], len(errors)) == (clip(), 1)
    assert "SECRET" not in repr((sample, errors, saved(loader), loader.stats))
