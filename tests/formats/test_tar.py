import contextlib
import io
import itertools
import os
import random
import tarfile
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.outside import program
from support.shards import COMPRESSORS, Collect, keys_of, members_of, tar_bytes, write

import shardaudio as sa

FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}
NOISE = random.Random(0).randbytes(4000)


def members(folder=""):
    """Samples differ in their fields, so that no guess can tell when one is whole."""
    return [
        (f"{folder}a.flac", NOISE[:700]),
        (f"{folder}a.json", b"{}"),
        (f"{folder}b.flac", NOISE[700:1212]),
        (f"{folder}b.json", b""),
        (f"{folder}b.txt", b"only b has this"),
        (f"{folder}c.flac", NOISE[2000:2100]),
        (f"{folder}c.json", b"[]"),
    ]


def layout(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return tar.getmembers(), tar.offset


def read_leniently(path, data):
    """Returns the members that arrive under a continue handler, and the errors."""
    errors = Collect()
    dataset = sa.WebDataset(write(path, data), handler=errors, empty_check=False)
    found = members_of(dataset)
    assert dataset.stats["skipped"] == len(errors)
    assert all(isinstance(error, sa.ShardError) and error.url == str(path) for error in errors)
    return found, errors


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("compression", [None, *COMPRESSORS])
@pytest.mark.parametrize("through", ["{}", "pipe:cat {}"])
def test_each_format_and_compression_is_read(format, compression, through, tmp_path):
    expected = members("長い/" + "é" * 40 + "/" + "x" * 60)
    data = tar_bytes([("folder", (tarfile.DIRTYPE, "")), *expected], FORMATS[format])
    path = write(tmp_path / "shard", COMPRESSORS.get(compression, bytes)(data))
    assert members_of(sa.WebDataset(through.format(path))) == expected


@pytest.mark.parametrize("format", ["v7", "oldgnu", "gnu", "ustar", "posix"])
def test_what_gnu_tar_writes_is_read(format, tmp_path):
    (tmp_path / "d").mkdir()
    for name, data in members("d/"):
        write(tmp_path / name, data)
    program("tar", "cf", "x.tar", f"--format={format}", "--sort=name", "d", cwd=tmp_path)
    assert members_of(sa.WebDataset(tmp_path / "x.tar")) == members("d/")


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_member_is_an_error_that_costs_one_sample(format, tmp_path):
    with open(tmp_path / "a.wav", "wb") as file:
        for hole in range(1, 40):
            file.seek(hole * 65536)
            file.write(b"x")
    write(tmp_path / "b.wav", b"dense")
    data = program("tar", "cS", f"--format={format}", "a.wav", "b.wav", cwd=tmp_path)
    found, (error,) = read_leniently(tmp_path / "x.tar", data)
    assert (found, error.member) == ([("b.wav", b"dense")], "a.wav")


def test_sizes_in_base_256_and_signed_checksums_are_read(tmp_path):
    block = bytearray(tar_bytes([("é.txt", b"abc")]))
    block[124:136] = b"\x80" + (3).to_bytes(11, "big")
    block[148:156] = b" " * 8
    block[148:156] = b"%06o\0 " % sum(memoryview(block[:512]).cast("b"))
    assert read_leniently(tmp_path / "x.tar", block) == ([("é.txt", b"abc")], [])


@pytest.mark.parametrize(("format", "folder"), [("ustar", ""), ("pax", ""), ("gnu", "x" * 120)])
def test_a_cut_at_any_byte_is_noticed_and_only_whole_samples_arrive(format, folder, tmp_path):
    everything = members(folder)
    data = tar_bytes(everything, FORMATS[format])
    entries, marker = layout(data)
    # A sample is known to be whole once the next one's header, or a byte of the marker, is there.
    known_from = {0: 0, 2: entries[2].offset_data, 5: entries[5].offset_data, 7: marker + 1}
    path, errors = tmp_path / "cut.tar", Collect()
    assert read_leniently(path, data[: marker + 1024]) == (everything, [])
    dataset = sa.WebDataset(path, handler=errors, empty_check=False)
    # The other formats are longer. They are cut at every 7th byte, and around each block's end.
    sizes = [
        n for n in range(marker + 1024) if format == "ustar" or n % 7 == 0 or (n + 2) % 512 < 5
    ]
    for size in reversed(sizes):
        os.truncate(path, size)
        errors.clear()
        found, (error,) = members_of(dataset), errors
        assert isinstance(error, sa.TruncatedShardError)
        assert (error.url, dataset.stats["skipped"]) == (str(path), 1)
        assert "truncated" in str(error)
        assert len(found) in known_from
        assert found == everything[: len(found)]
        assert len(found) >= max(count for count, start in known_from.items() if size >= start)
        inside = [e.name for e in entries if e.offset_data <= size < e.offset_data + e.size]
        assert inside in ([], [error.member])


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_cut_at_any_byte_of_a_compressed_tar_is_noticed(compression, tmp_path):
    data = COMPRESSORS[compression](tar_bytes(members()))
    for size in range(len(data)):
        found, (error,) = read_leniently(tmp_path / "cut", data[:size])
        assert "truncated" in str(error)
        assert found in [members()[:count] for count in (0, 2, 5, 7)]
    assert found == members()


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_wrong_bit_in_a_compressed_tar_is_noticed(compression, tmp_path):
    data = COMPRESSORS[compression](tar_bytes(members()))
    for at in range(0, len(data), 3):
        damaged = data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]
        found, errors = read_leniently(tmp_path / "bad", damaged)
        assert errors or found == members()


def test_a_bad_gzip_crc_says_that_earlier_samples_are_suspect(tmp_path):
    data = bytearray(COMPRESSORS["gz"](tar_bytes(members())))
    data[-6] ^= 1
    found, (error,) = read_leniently(tmp_path / "bad.tgz", data)
    assert found == members()
    assert "CRC" in str(error)
    assert "suspect" in str(error)


@pytest.mark.parametrize("bit", [0, 1, 4])
def test_a_wrong_bit_in_any_header_is_noticed_and_no_partial_sample_arrives(bit, tmp_path):
    data = tar_bytes(members())
    withheld = 0
    for index, entry in enumerate(layout(data)[0]):
        whole = members()[: max(count for count in (0, 2, 5) if count <= index)]
        for at in set(range(512)) - {148, 154, 155}:  # The checksum's padding may vary.
            damaged = bytearray(data)
            damaged[entry.offset + at] ^= 1 << bit
            found, (error,) = read_leniently(tmp_path / "bad.tar", damaged)
            assert "checksum" in str(error)
            assert found in [whole[:count] for count in (0, 2, 5)]
            withheld += found != whole
            assert found == whole or at <= len(entry.name)
    assert withheld <= 8  # where the wrong bit leaves it open whose member this is


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_header_wiped_with_zeros_is_not_the_end(blocks, tmp_path):
    data = bytearray(tar_bytes([("a.txt", b"1"), ("a.wav", NOISE), ("b.wav", NOISE)]))
    data[1024 : 1024 + 512 * blocks] = bytes(512 * blocks)
    found, (error,) = read_leniently(tmp_path / "bad.tar", data)
    assert found == []
    assert "zeros" in str(error)


@pytest.mark.parametrize("compression", [None, *COMPRESSORS])
def test_joined_archives_and_streams_are_read_to_the_end(compression, tmp_path):
    compress = COMPRESSORS.get(compression, bytes)
    first, second = compress(tar_bytes(members()[:2])), compress(tar_bytes(members()[2:]))
    assert read_leniently(tmp_path / "x", first + second) == (members(), [])
    assert read_leniently(tmp_path / "x", first + second[:40])[1]
    assert read_leniently(tmp_path / "x", first + b"?" + second[1:])[1]


def test_links_resolve_in_a_file_and_are_an_error_in_a_stream(tmp_path):
    links = [
        ("d/a.wav", (tarfile.SYMTYPE, "../e/c.wav")),
        ("d/b.wav", b"sound"),
        ("e/c.wav", (tarfile.LNKTYPE, "./d/b.wav")),
        ("e/d.wav", (tarfile.SYMTYPE, "/etc/hostname")),
        ("e/e.wav", (tarfile.SYMTYPE, "e.wav")),
    ]
    found, errors = read_leniently(tmp_path / "x.tar", tar_bytes(links))
    assert found == [(name, b"sound") for name, _ in links[:3]]
    assert [error.member for error in errors] == ["e/d.wav", "e/e.wav"]
    with pytest.raises(sa.ShardError, match="--hard-dereference"):
        list(sa.WebDataset(f"pipe:cat {tmp_path}/x.tar"))


@pytest.mark.parametrize("through", ["{}", "pipe:cat {}", "pipe:gzip -1 < {}"])
def test_no_members_data_is_kept(through, tmp_path):
    chunk = os.urandom(200_000)
    path = write(tmp_path / "x.tar", tar_bytes([(f"{i}.bin", chunk) for i in range(100)]))
    dataset = sa.WebDataset(through.format(path))
    tracemalloc.start()
    try:
        assert len(keys_of(dataset)) == 100
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_a_huge_stated_size_is_not_allocated(tmp_path):
    entry = tarfile.TarInfo("a.wav")
    entry.size = 7 << 30
    data = entry.tobuf(tarfile.GNU_FORMAT) + NOISE
    for compress in (bytes, COMPRESSORS["gz"]):
        (error,) = read_leniently(tmp_path / "x.tar", compress(data))[1]
        assert isinstance(error, sa.TruncatedShardError)


@given(st.data())
def test_mangled_archives_raise_only_our_errors(tmp_path, data):
    archive = bytearray(tar_bytes(members("x" * 120), data.draw(st.sampled_from([1, 2]))))
    header = data.draw(st.sampled_from([0, 512, 1024]))
    at = header + data.draw(st.sampled_from([0, 3, 124, 130, 156, 257, 345, 482]))
    patch = data.draw(
        st.binary(min_size=1, max_size=4) | st.sampled_from([b"S", b"x", b"-1", b"2"])
    )
    archive[at : at + len(patch)] = patch
    archive[header + 148 : header + 156] = b" " * 8
    archive[header + 148 : header + 155] = b"%06o\0" % sum(archive[header : header + 512])
    with contextlib.suppress(sa.ShardError):
        assert list(sa.WebDataset(write(tmp_path / "x.tar", archive)))


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>" + b" " * 900, "HTML"),
        (b"<!-- a proxy's notice -->\n<html>", "HTML"),
        (b'<?xml version="1.0"?>\n<!DOCTYPE html PUBLIC "-//W3C//DTD XHTML 1.0//EN">', "HTML"),
        ("<html><body>Sign in".encode("utf-16"), "HTML"),
        (COMPRESSORS["gz"](b"<html><body>Sign in"), "HTML"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "S3 error.*AccessDen"),
        (b'\xef\xbb\xbf<?xml version="1.0"?><Error><Code>BlobNotFound</Code>', "XML.*BlobNotFound"),
        (b'{"error": "Invalid username or password."}', "JSON"),
        (b"Entry not found", "Entry not found.*error reply"),
        (b"/annex/objects/SHA256E-s1024--0a.tar\n", "git annex get"),
        (COMPRESSORS["gz"](COMPRESSORS["gz"](tar_bytes(members()))), "compressed again"),
        (b"7z\xbc\xaf\x27\x1c" + NOISE, "7-Zip"),
        (b"Rar!\x1a\x07\x01\0" + NOISE, "RAR"),
        (b"\x04\x22\x4d\x18" + NOISE, "LZ4"),
        (b"PAR1\x15\x04" + NOISE, "Parquet"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"fLaC\0\0\0\x22" + NOISE, "audio file"),
        (NOISE, "no tar or zip archive, or"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_archive_is_called_what_it_is(data, name, tmp_path):
    with pytest.raises(tarfile.ReadError, match=name):
        list(sa.WebDataset(write(tmp_path / "x.tar", data)))


@pytest.mark.parametrize("name", ["BZh9.txt", "PK\x03\x04.txt", "<html>.txt"])
def test_a_first_name_that_looks_like_a_magic_number_is_just_a_name(name, tmp_path):
    assert read_leniently(tmp_path / "x.tar", tar_bytes([(name, b"1")])) == ([(name, b"1")], [])


@pytest.mark.parametrize("count", [1, None])
def test_a_local_stream_can_be_read_again_after_its_members(count, tmp_path):
    data = tar_bytes([(f"{n}.bin", bytes([n]) * 9000) for n in range(200)])
    (shard,) = sa.tariterators.url_opener([{"url": write(tmp_path / "x.tar", data)}])
    with shard["stream"] as stream:
        with contextlib.closing(sa.tariterators.tar_file_iterator(stream)) as members:
            assert len(list(itertools.islice(members, count))) == (count or 200)
        stream.seek(0)
        assert stream.read() == data
