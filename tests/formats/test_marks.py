import io
import tarfile

import pytest
from support.shards import COMPRESSORS, tar_bytes, zip_bytes

from shardaudio import ShardError
from shardaudio.formats._keys import Naming
from shardaudio.index._reading import pick_samples, read_shard
from shardaudio.storage._local import open_local
from shardaudio.storage._stream import adapt


def members(count, folder=""):
    return [(f"{folder}{i:04}.{ext}", b"%d" % i * 700) for i in range(count) for ext in "xy"]


SHARDS = {
    "tar": tar_bytes([("README", b"no sample"), *members(9)]),
    "pax": tar_bytes(members(9, "d" * 120), tarfile.PAX_FORMAT),
    "gnu": tar_bytes(members(9, "d" * 120), tarfile.GNU_FORMAT),
    "joined": tar_bytes(members(9)[:8]) + tar_bytes(members(9)[8:]),
    "gz": COMPRESSORS["gz"](tar_bytes(members(9))),
    "zip": zip_bytes(members(9)),
}


class Counted(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data


@pytest.fixture(params=["file", "seekable", "one-way"])
def reopen(request, tmp_path):
    def stream_of(data):
        if request.param != "file":
            return adapt(io.BytesIO(data), seekable=request.param == "seekable")
        (tmp_path / "x").write_bytes(data)
        file = open_local(str(tmp_path / "x"))
        request.addfinalizer(file.close)
        return file

    return stream_of


def read(stream, **options):
    return list(read_shard(stream, Naming(), {}, **options))


def pick(stream, marks):
    return list(pick_samples(stream, Naming(), {}, marks))


@pytest.mark.parametrize("kind", SHARDS)
def test_marks_hold_on_every_stream_of_a_shard(kind, reopen):
    data = SHARDS[kind]
    whole = read(adapt(io.BytesIO(data), seekable=False))
    assert [place for (place, _), _ in whole] == list(range(9))
    for place, (mark, _) in enumerate(whole):
        assert read(reopen(data), start=mark) == whole[place:]
        odd = read(reopen(data), start=mark, is_wanted=lambda place: place % 2)
        assert odd == [pair for pair in whole[place:] if pair[0][0] % 2]
        chosen = whole[place::3]
        assert pick(reopen(data), [mark for mark, _ in reversed(chosen)]) == chosen


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_a_late_mark_costs_no_more_than_an_early_one(pack):
    data = pack(members(500))
    marks = [mark for mark, _ in read(adapt(io.BytesIO(data), seekable=True))]
    for action in (
        lambda stream, mark: pick(stream, [mark]),
        lambda stream, mark: next(read_shard(stream, Naming(), {}, start=mark)),
    ):
        early, late = Counted(data), Counted(data)
        action(adapt(early, seekable=True, buffer_bytes=512), marks[100])
        action(adapt(late, seekable=True, buffer_bytes=512), marks[490])
        assert late.bytes_read <= early.bytes_read + 2048


@pytest.mark.parametrize("kind", SHARDS)
def test_a_mark_beyond_the_shard_is_an_error(kind, reopen):
    with pytest.raises(ShardError):
        pick(reopen(SHARDS[kind]), [(50, 9000)])
