"""The index: where it is kept, when it is rebuilt, and what its checksums expose."""

import os
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from support.shards import clip_members, keys_of, members_of, tar_bytes, write
from support.sounds import encode, signal
from torch.utils.data import DataLoader

import shardaudio as sa
from shardaudio.index import _pool as _index_pool
from shardaudio.index import _store as _index_store
from shardaudio.index._beside import Checksums, examine_beside
from shardaudio.index._store import IndexStore, portable_index
from shardaudio.storage._address import Address

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STORED = Path(__file__).parents[1] / "stored"


def wavs(count=40, seed=0, prefix="k"):
    keys = [f"{prefix}{n:02}" for n in range(count)]
    return [m for n, key in enumerate(keys) for m in clip_members(key, 3000, seed + n, "wav")]


MEMBERS = wavs()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDAUDIO_INDEX_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def shard(tmp_path):
    write(tmp_path / "s.tar", tar_bytes(MEMBERS))
    return tmp_path / "s.tar"


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], _index_store.build_index

    def counting(*args, **kwargs):
        calls.append(args)
        return build(*args, **kwargs)

    monkeypatch.setattr(_index_store, "build_index", counting)
    return calls


def beside(shard):
    return Path(f"{shard}.saidx")


def overwrite(path, offset, data=b"\xa5\x5a"):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def advance_time(path):
    later = os.stat(path).st_mtime_ns + 10**10
    os.utime(path, ns=(later, later))


def copy_with_index(shard):
    folder = shard.parent / "elsewhere"
    folder.mkdir()
    shutil.copyfile(beside(shard), beside(folder / shard.name))
    shutil.copyfile(shard, folder / shard.name)
    advance_time(folder / shard.name)
    return folder / shard.name


def test_it_is_built_once_and_leaves_the_shard_s_folder_alone(shard, cache, builds):
    assert members_of(sa.Shards(shard)) == members_of(sa.Shards(shard)) == MEMBERS
    assert len(builds) == 1
    assert sorted(os.listdir(shard.parent)) == ["cache", "s.tar"]
    assert [path.suffix for path in cache.iterdir()] == [".saidx"]


def test_shards_of_one_name_in_two_folders_are_told_apart(tmp_path):
    for folder in ("train", "dev"):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "s.tar", tar_bytes([(f"{folder}.txt", b"x")]))
    assert keys_of(sa.Shards(f"{tmp_path}/{{train,dev}}/s.tar")) == ["train", "dev"]


def test_another_machine_finds_the_index_beside_a_copy(shard, tmp_path, builds):
    sa.Shards(shard, index_beside=True)
    copy = copy_with_index(shard)
    unwritable = write(tmp_path / "a-file", b"")
    ds = sa.Shards(f"{copy.parent}/*", index_dir=unwritable)
    assert (members_of(ds), ds["k07"]["__url__"], len(builds)) == (MEMBERS, str(copy), 1)


def test_a_folder_that_cannot_be_written_is_named(shard, tmp_path):
    with pytest.raises(sa.StorageError, match=r"a-file.*index_dir="):
        sa.Shards(shard, index_dir=write(tmp_path / "a-file", b""))


@pytest.mark.parametrize("place", ["cache", "beside", "copy"])
@pytest.mark.parametrize("change", ["appended", "same size", "same time", "middle", "label"])
def test_a_stale_index_is_rebuilt(shard, place, change):
    sa.Shards(shard, index_beside=place != "cache")
    shard = copy_with_index(shard) if place == "copy" else shard
    members = {
        "appended": wavs(43),
        "middle": MEMBERS[:40] + wavs(prefix="x")[40:42] + MEMBERS[42:],
        "label": [*MEMBERS[:41], ("k20.json", b"{}"), *MEMBERS[42:]],
    }.get(change, wavs(prefix="n"))
    status = os.stat(shard)
    write(shard, tar_bytes(members))
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9 * (change != "same time")))
    assert (os.path.getsize(shard) == status.st_size) == (change != "appended")
    assert members_of(sa.Shards(shard)) == members


def rot(path, kind):
    size = os.path.getsize(path)
    if kind == "deleted":
        os.remove(path)
    elif kind in ("emptied", "cut"):
        os.truncate(path, 0 if kind == "emptied" else size // 2)
    elif kind == "zeroed":
        overwrite(path, 0, bytes(size))
    elif kind == "later version":
        overwrite(path, 12, b"\x02")
    else:
        overwrite(path, {"start": 20, "middle": size // 2, "end": size - 2}[kind])


ROT = ["deleted", "emptied", "cut", "zeroed", "later version", "start", "middle", "end"]


@pytest.mark.parametrize("is_open", [False, True], ids=["between runs", "while mapped"])
@pytest.mark.parametrize("kind", ROT)
def test_rotten_files_are_rebuilt_and_never_served(shard, cache, kind, is_open):
    ds = sa.Shards(shard)
    assert ds["k05"]["json"] == MEMBERS[11][1]
    sound = {path: path.read_bytes() for path in cache.iterdir()}
    assert sorted(path.suffix for path in sound) == [".saidx", ".sakeys"]
    for path in sound:
        rot(path, kind)
    ds = ds if is_open else sa.Shards(shard)
    assert members_of(ds[f"k{n:02}"] for n in range(40)) == MEMBERS
    assert ds.durations.tolist() == [3000 / 16000] * 40
    if not is_open:
        assert {path: path.read_bytes() for path in cache.iterdir()} == sound


def test_a_plain_mapped_table_serves_the_same_rot(tmp_path):
    np.save(tmp_path / "offsets.npy", np.arange(1000))
    offsets = np.load(tmp_path / "offsets.npy", mmap_mode="r")
    rot(tmp_path / "offsets.npy", "middle")
    assert offsets.tolist() != list(range(1000))


def test_workers_that_meet_rot_together_all_recover(shard, cache):
    ds = sa.Shards(shard)
    loader = DataLoader(ds, None, num_workers=2, multiprocessing_context="fork")
    assert members_of([ds[0]]) == MEMBERS[:2]
    rot(next(cache.iterdir()), "cut")
    assert members_of(loader) == MEMBERS
    assert len(os.listdir(cache)) == 1


def test_a_rebuild_refuses_a_shard_that_was_replaced_while_in_use(shard, cache):
    ds = sa.Shards(shard)
    write(shard, tar_bytes(wavs(prefix="n")))
    rot(next(cache.iterdir()), "zeroed")
    with pytest.raises(sa.ShardError, match=r"s\.tar.*replaced while in use"):
        ds[0]


def test_an_interrupted_write_leaves_nothing(shard, cache, monkeypatch):
    def interrupt(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(sa.StorageError, match="No space"):
        sa.Shards(shard)
    assert os.listdir(cache) == []


@pytest.fixture
def started(monkeypatch):
    children, start = [], subprocess.Popen
    monkeypatch.setattr(_index_pool, "_WORTH_PROCESSES_BYTES", 0)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **kw: children.append(start(*a, **kw)) or children[-1]
    )
    return children


def test_processes_build_in_parallel_with_a_bar_and_end(corpus, started, builds, capsys):
    urls, keys = corpus
    threads = set(threading.enumerate())
    assert keys_of(sa.Shards(urls, workers=2, progress=True)) == keys
    assert (len(started), builds, set(threading.enumerate()) - threads) == (2, [], set())
    assert all(child.poll() is not None for child in started)
    assert "5/5" in capsys.readouterr().err
    sa.Shards(urls, progress=True)
    assert capsys.readouterr().err == ""


def test_errors_and_warnings_come_back_from_processes(shard, tmp_path, started, builds):
    write(beside(shard), b"rot")
    whole, cut = (write(tmp_path / name, shard.read_bytes()) for name in ("whole.tar", "cut.tar"))
    os.truncate(cut, 9000)
    with pytest.warns(UserWarning, match=r"s\.tar: its index is damaged"):
        assert len(sa.Shards([shard, whole], workers=2)) == 80
    with pytest.raises(sa.TruncatedShardError) as caught:
        sa.Shards([whole, cut], workers=2, index_dir=tmp_path / "fresh")
    assert (caught.value.url, builds) == (cut, [])


def test_the_parent_builds_where_no_child_can_run(corpus, started, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    assert keys_of(sa.Shards(corpus[0], workers=2)) == corpus[1]


def add_checksums(shard, afresh=False):
    store = IndexStore(_index_store.default_folder(), writes_beside=True, checksums=True)
    return store.build(Address.of(str(shard)), afresh)


def damage(shard, name):
    with tarfile.open(shard) as tar:
        offset = tar.getmember(name).offset_data
    overwrite(shard, offset + 24)  # In WAV, the sample rate.


def assert_only_damaged(ds, name):
    key, _, field = name.partition(".")
    for read in (lambda: ds[key], lambda: ds.open(key, field)):
        with pytest.raises(sa.ShardError, match="checksum") as caught:
            read()
        assert caught.value.member == name
    sound = [member for member in MEMBERS if not member[0].startswith(key)]
    assert members_of(ds[n] for n in range(40) if n != int(key[1:])) == sound
    assert ds.durations[:40].tolist() == [3000 / 16000] * 40


@pytest.mark.parametrize("name", ["k00.wav", "k20.json", "k39.wav"])
@pytest.mark.parametrize("fate", ["rot", "edit", "copy", "append", "other keys", "rewritten"])
def test_checksums_expose_damage_whatever_became_of_the_shard(shard, fate, name):
    add_checksums(shard)
    status = os.stat(shard)
    damage(shard, name)
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    if fate != "rot":
        advance_time(shard)
    if fate == "copy":
        shard = copy_with_index(shard)
    if fate == "append":
        write(shard, shard.read_bytes() + tar_bytes([("new.txt", b"x")]))
    keys = "last-dot" if fate == "other keys" else "first-dot"
    for _ in range(2):
        assert_only_damaged(sa.Shards(shard, keys=keys, index_beside=fate == "rewritten"), name)
    with tarfile.open(shard) as tar:
        entry, data = tar.getmember(name), tar.extractfile(name).read()
    assert data != dict(MEMBERS)[name]  # tarfile notices nothing.
    checksums = Checksums(examine_beside(Address.of(str(shard))).index)
    assert checksums.is_damaged(entry.offset_data, data, entry.tobuf())
    assert not checksums.is_damaged(entry.offset_data, dict(MEMBERS)[name], entry.tobuf())


def test_indexing_again_does_not_bless_damage_unless_told_to(shard):
    add_checksums(shard)
    before = beside(shard).read_bytes()
    damage(shard, "k20.json")
    with pytest.raises(sa.ShardError, match=r"k20\.json.*checksum.*delete the \.saidx"):
        add_checksums(shard)
    assert beside(shard).read_bytes() == before
    add_checksums(shard, afresh=True)
    assert b"\xa5\x5a" in sa.Shards(shard)["k20"]["json"]


def test_deleting_the_index_accepts_a_change_as_the_error_says(shard):
    add_checksums(shard)
    damage(shard, "k20.json")
    advance_time(shard)
    assert_only_damaged(sa.Shards(shard), "k20.json")
    os.remove(beside(shard))
    assert b"\xa5\x5a" in sa.Shards(shard)["k20"]["json"]


def test_checksums_that_arrive_after_the_cache_was_filled_are_used(shard):
    index = portable_index(Address.of(str(shard)))
    damage(shard, "k00.wav")
    sa.Shards(shard)
    write(beside(shard), index)
    assert_only_damaged(sa.Shards(shard), "k00.wav")


def test_losing_checksums_is_never_silent(shard):
    add_checksums(shard)
    members = wavs(prefix="n")
    write(shard, tar_bytes(members))
    assert examine_beside(Address.of(str(shard))) == "foreign"
    with pytest.warns(UserWarning, match="other contents"):
        assert members_of(sa.Shards(shard)) == members
    rot(beside(shard), "middle")
    advance_time(beside(shard))
    assert examine_beside(Address.of(str(shard))) == "damaged"
    with pytest.warns(UserWarning, match="index is damaged"):
        assert members_of(sa.Shards(shard)) == members


@pytest.mark.parametrize("old", ["damaged", "foreign"])
def test_index_beside_leaves_an_index_that_casts_doubt_on_its_shard(shard, old):
    add_checksums(shard)
    members = MEMBERS if old == "damaged" else wavs(prefix="n")
    write(shard, tar_bytes(members))
    if old == "damaged":
        rot(beside(shard), "middle")
    before = beside(shard).read_bytes()
    for _ in range(2):
        with pytest.warns(UserWarning, match="no longer protect"):
            assert members_of(sa.Shards(shard, index_beside=True)) == members
    assert beside(shard).read_bytes() == before


def test_a_cut_shard_keeps_its_checksums(shard):
    add_checksums(shard)
    os.truncate(shard, 100_000)
    found = examine_beside(Address.of(str(shard)))
    assert (found.is_current, found.index.checksums) == (False, 80)


def test_a_long_member_is_checked_when_it_is_read_whole(tmp_path):
    data = encode(signal(700_000), "wav") + b"LIST\x04\0\0\0INFO"
    url = write(tmp_path / "s.tar", tar_bytes([("m.wav", data)]))
    add_checksums(url)
    assert sa.load(sa.Shards(url).open("m"))[0].shape == (1, 700_000)
    overwrite(url, 900_000)
    with pytest.raises(sa.ShardError, match=r"s\.tar/m\.wav.*checksum"):
        sa.load(sa.Shards(url).open("m"))


def stored_members():
    header = b"RIFF\x34\0\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0\x40\x1f\0\0\x80\x3e\0\0\x02\0\x10\0"
    wav = header + b"data\x10\0\0\0" + bytes(range(16))
    return [("a.wav", wav), ("a.txt", b"first"), ("b.txt", b"second")]


def test_stored_files_of_version_1_still_open(tmp_path, cache, builds):
    url = write(tmp_path / "s.tar", tar_bytes(stored_members()))
    shutil.copyfile(STORED / "index-v1.saidx", beside(url))
    (table,) = STORED.glob("*.sakeys")
    cache.mkdir()
    inode = os.stat(shutil.copyfile(table, cache / table.name)).st_ino
    ds = sa.Shards(url)
    assert members_of([ds["a"], ds["b"]]) == stored_members()
    assert ds.info("a") == sa.AudioMetaData(8000, 8, 1, 16, "PCM_S")
    assert (builds, [path.stat().st_ino for path in cache.glob("*.sa*")]) == ([], [inode])
    assert examine_beside(Address.of(url)).index.checksums == 3
