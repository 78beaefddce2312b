import os
import random
import zipfile

import pytest
from support.outside import program
from support.shards import Collect, keys_of, members_of, write, zip_bytes

import shardaudio as sa

NOISE = random.Random(0).randbytes(300)
MEMBERS = [(f"{key}.{ext}", NOISE[i : i + 50]) for i, key in enumerate("abc") for ext in "xy"]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("through", ["{}", "pipe:cat {}"])
def test_stored_deflated_and_zip64_are_read(compression, zip64, through, tmp_path):
    path = write(tmp_path / "shard.tar", zip_bytes(MEMBERS, compression, zip64))
    assert members_of(sa.WebDataset(through.format(path))) == MEMBERS


def test_more_members_than_a_plain_zip_can_count(tmp_path):
    data = zip_bytes([(f"{i}.x", b"") for i in range(65_540)], zipfile.ZIP_STORED)
    assert len(keys_of(sa.WebDataset(write(tmp_path / "x.zip", data)))) == 65_540


@pytest.mark.parametrize("options", [[], ["-fz"], ["--symlinks"]])
def test_what_info_zip_writes_is_read(options, tmp_path):
    (tmp_path / "d").mkdir()
    write(tmp_path / "d/é.wav", NOISE)
    os.symlink("é.wav", tmp_path / "d/link.wav")
    program("zip", "-r", *options, "x.zip", "d", cwd=tmp_path)
    found = sorted(members_of(sa.WebDataset(tmp_path / "x.zip")))
    assert found == [("d/link.wav", NOISE), ("d/é.wav", NOISE)]


def test_an_encrypted_member_is_explained(tmp_path):
    write(tmp_path / "a.wav", NOISE)
    program("zip", "-P", "password", "x.zip", "a.wav", cwd=tmp_path)
    with pytest.raises(sa.ShardError, match=r"a\.wav.*encrypted"):
        list(sa.WebDataset(tmp_path / "x.zip"))


def test_members_that_lie_apart_give_whole_samples(tmp_path):
    path = write(tmp_path / "x.zip", zip_bytes(MEMBERS[::2] + MEMBERS[1::2]))
    assert members_of(sa.WebDataset(path)) == MEMBERS


def test_a_bad_crc_names_the_member_and_costs_one_sample(tmp_path):
    data = bytearray(zip_bytes(MEMBERS, zipfile.ZIP_STORED))
    data[data.index(b"b.y") + 10] ^= 1
    errors = Collect()
    dataset = sa.WebDataset(write(tmp_path / "x.zip", data), handler=errors)
    assert members_of(dataset) == MEMBERS[:2] + MEMBERS[4:]
    assert [(error.member, "CRC" in str(error)) for error in errors] == [("b.y", True)]
    assert dataset.stats["skips"] == {"ShardError": 1}


def test_a_cut_at_any_byte_is_noticed(tmp_path):
    data = zip_bytes(MEMBERS)
    for size in range(len(data)):
        with pytest.raises(sa.TruncatedShardError, match=r"x\.zip.*truncated"):
            list(sa.WebDataset(write(tmp_path / "x.zip", data[:size])))


@pytest.mark.parametrize("bit", [0, 1, 6])
def test_a_wrong_bit_anywhere_is_harmless_or_an_error_and_no_partial_sample_arrives(bit, tmp_path):
    data = zip_bytes(MEMBERS)
    for at in range(len(data)):
        damaged, errors = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :], Collect()
        path = write(tmp_path / "x.zip", damaged)
        samples = list(sa.WebDataset(path, handler=errors, empty_check=False))
        assert all(isinstance(error, sa.ShardError) for error in errors), at
        assert errors or members_of(samples) == MEMBERS, at
        assert all(members_of([s]) in (MEMBERS[:2], MEMBERS[2:4], MEMBERS[4:]) for s in samples), at


def test_two_joined_zips_are_refused(tmp_path):
    path = write(tmp_path / "x.zip", zip_bytes(MEMBERS[:2]) + zip_bytes(MEMBERS[2:]))
    with pytest.raises(sa.ShardError, match="joined"):
        list(sa.WebDataset(path))
