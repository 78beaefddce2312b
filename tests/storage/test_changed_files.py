"""A local shard that changes while it is read gives one version, or an error."""

import gzip
import os
import shutil

import pytest
from support.remote import random_members
from support.shards import members_of, tar_bytes, write, zip_bytes

import shardaudio as sa
from shardaudio.datapipes import FileOpener, IterableWrapper
from shardaudio.storage import _local

OLD, NEW = random_members(30), random_members(30, seed=1)
FORMS = {
    "tar": tar_bytes,
    "zip": lambda members: zip_bytes(members, compression=0),
    "gz": lambda members: gzip.compress(tar_bytes(members), 0),
}


def old_shard(path, pack=tar_bytes):
    write(path, pack(OLD))
    os.utime(path, (1e9, 1e9))
    return path


def begun(values):
    values = iter(values)
    return [next(values)], values


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_shard_that_is_copied_over_gives_no_blend(form, keeps_time, tmp_path):
    path = old_shard(tmp_path / "a", FORMS[form])
    seen, samples = begun(sa.WebDataset(path))
    write(path, FORMS[form](NEW))
    if keeps_time:
        os.utime(path, (1e9, 1e9))
    with pytest.raises(sa.StorageError, match=r"/a.*changed or replaced"):
        seen.extend(samples)
    assert members_of(seen) == OLD[: len(seen)]


def test_a_datapipe_notices_it_too(tmp_path):
    path = old_shard(tmp_path / "a.tar")
    _, members = begun(FileOpener(IterableWrapper([str(path)]), mode="b").load_from_tar())
    write(path, tar_bytes(NEW))
    with pytest.raises(sa.StorageError, match="changed or replaced"):
        [stream.read() for _, stream in members]


def test_random_access_notices_it_and_bears_a_touch(tmp_path):
    path = old_shard(tmp_path / "a.tar")
    shards = sa.Shards(path, workers=1)
    path.touch()
    assert shards[7]["bin"] == OLD[7][1]
    write(path, tar_bytes(NEW))
    os.utime(path, (2e9, 2e9))
    with pytest.raises(sa.ShardError, match=r"a\.tar.*replaced"):
        shards[7]


def rename_over(path):
    os.replace(write(path.with_name("new"), tar_bytes(NEW)), path)


@pytest.mark.parametrize(
    "change",
    [rename_over, os.remove, lambda path: path.chmod(0o400), lambda p: shutil.move(p, f"{p}2")],
)
def test_a_new_name_or_mode_does_no_harm(change, tmp_path):
    seen, samples = begun(sa.WebDataset(path := old_shard(tmp_path / "a.tar")))
    change(path)
    assert members_of([*seen, *samples]) == OLD


def test_a_shard_that_had_to_be_closed_is_opened_again_only_if_it_is_the_same(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(_local, "MOST_OPEN", 1)
    paths = [old_shard(tmp_path / name) for name in "abc"]
    (seen, kept), (_, replaced), _ = [begun(sa.WebDataset(path)) for path in paths]
    rename_over(paths[1])
    os.utime(paths[1], (1e9, 1e9))
    assert members_of([*seen, *kept]) == OLD
    with pytest.raises(sa.StorageError, match="changed or replaced"):
        list(replaced)
