"""Names in a code page, unknown type flags, and many links to one member."""

import gzip
import shutil
import stat
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from support.odd_archives import STORED_SHARDS, typed_tar, unicode_field, windows_zip
from support.outside import program
from support.server import Server
from support.shards import keys_of, members_of, tar_bytes, write

import shardaudio as sa
from shardaudio.index import _store as _index_store

STORED = Path(__file__).parents[1] / "stored"
# The second byte of 表, 功 and 乗 is that of a backslash.
NAMES = {"cp932": "音声/発表", "big5": "錄音/成功", "gbk": "录音/乗", "cp866": "речь/один"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDAUDIO_INDEX_DIR", str(tmp_path / "cache"))


def read_both_ways(path):
    streamed = members_of(sa.WebDataset(path))
    assert members_of(sa.Shards(path)) == streamed
    return streamed


@pytest.mark.parametrize("encoding", NAMES)
@pytest.mark.parametrize("in_local_header", [True, False])
def test_a_zip_gives_the_names_in_its_unicode_path_fields(encoding, in_local_header, tmp_path):
    members = [(f"{NAMES[encoding]}.wav", b"sound"), (f"{NAMES[encoding]}.txt", b"text")]
    data = windows_zip(members, encoding, in_local_header=in_local_header)
    assert read_both_ways(write(tmp_path / "x.zip", data)) == members


def test_the_unicode_path_is_found_among_other_fields(tmp_path):
    def field(name, stored_name):
        return b"UT\x05\x00\x01upup" + unicode_field(name, stored_name) + b"zz\x00\x00"

    members = [("発表.txt", b"text")]
    data = windows_zip(members, "cp932", field)
    assert read_both_ways(write(tmp_path / "x.zip", data)) == members


def test_a_unicode_path_is_void_once_the_member_was_renamed(tmp_path):
    data = windows_zip([("new.txt", b"text")], "ascii", lambda *_: unicode_field("旧.txt", b"old"))
    assert read_both_ways(write(tmp_path / "x.zip", data)) == [("new.txt", b"text")]


def test_without_that_field_no_sample_is_lost(tmp_path):
    members = [("発表.txt", b"first"), ("音声.txt", b"second")]
    data = windows_zip(members, "cp932", lambda *_: b"")
    found = read_both_ways(write(tmp_path / "x.zip", data))
    assert [(name.encode("cp437").decode("cp932"), data) for name, data in found] == members


def test_a_link_finds_a_target_that_is_named_in_a_code_page(tmp_path):
    data = windows_zip([("音声/発表.txt", b"text"), ("音声/写し.txt", "発表.txt")], "cp932")
    expected = [("音声/発表.txt", b"text"), ("音声/写し.txt", b"text")]
    assert read_both_ways(write(tmp_path / "x.zip", data)) == expected


@pytest.mark.parametrize("flag", [b"7", b"8", b"Z", b"q", b" ", b"\xff"])
@pytest.mark.parametrize("folder", ["", "long" * 30 + "/"])
def test_a_member_of_unknown_type_is_a_file_as_for_gnu_tar(flag, folder, tmp_path):
    members = [(f"{folder}{key}.txt", key.encode() * 600) for key in "abc"]
    typed = [(*member, kind) for member, kind in zip(members, [flag, b"0", flag], strict=True)]
    data = typed_tar(typed, tarfile.GNU_FORMAT)
    path = write(tmp_path / "x.tar", data)
    program("tar", "xf", "x.tar", cwd=tmp_path)
    assert [(name, (tmp_path / name).read_bytes()) for name, _ in members] == members
    assert read_both_ways(path) == members
    assert members_of(sa.WebDataset(write(tmp_path / "x.tgz", gzip.compress(data)))) == members


def test_labels_devices_and_folder_listings_are_no_files(tmp_path):
    flags = [b"V", b"3", b"4", b"5", b"6", b"D"]
    typed = [(f"{number}.txt", b"", flag) for number, flag in enumerate(flags)]
    data = typed_tar([*typed, ("a.txt", b"text", b"0")], tarfile.GNU_FORMAT)
    assert read_both_ways(write(tmp_path / "x.tar", data)) == [("a.txt", b"text")]


def with_links(kind, names, data, folder):
    """The first name holds the data, and the others link to it."""
    if kind != "zip":
        links = [(name, (kind, names[0])) for name in names[1:]]
        return write(folder / "x.tar", tar_bytes([(names[0], data), *links]))
    with zipfile.ZipFile(folder / "x.zip", "w") as archive:
        archive.writestr(names[0], data)
        for name in names[1:]:
            link = zipfile.ZipInfo(name)
            link.external_attr = stat.S_IFLNK << 16
            archive.writestr(link, names[0])
    return str(folder / "x.zip")


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE, "zip"])
@pytest.mark.parametrize("pattern", ["k{}.bin", "k.bin{}"])
def test_links_to_one_member_share_its_memory(kind, pattern, tmp_path):
    data, names = b"x" * 1_000_000, [pattern.format(number) for number in range(100)]
    path, found = with_links(kind, names, data, tmp_path), []
    assert peak_bytes(lambda: found.extend(members_of(list(sa.WebDataset(path))))) < 10 * len(data)
    assert found == [(name, data) for name in names]


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, "zip"])
@pytest.mark.parametrize("reader", [sa.WebDataset, sa.Shards])
def test_a_sample_that_links_blow_up_is_refused(kind, reader, tmp_path):
    path = with_links(kind, [f"k.bin{number}" for number in range(400)], bytes(10**6), tmp_path)

    def read():
        with pytest.raises(sa.ShardError, match="decompressed_bytes"):
            list(reader(path))

    assert peak_bytes(read) < 20e6


def test_linked_data_is_let_go_with_its_samples(tmp_path):
    files = [(f"a{number}.bin", bytes([number]) * 500_000) for number in range(40)]
    links = [(f"b{name}", (tarfile.LNKTYPE, name)) for name, _ in files]
    path, firsts = write(tmp_path / "x.tar", tar_bytes(files + links)), []
    assert peak_bytes(lambda: firsts.extend(s["bin"][0] for s in sa.WebDataset(path))) < 8e6
    assert firsts == [*range(40)] * 2


def with_stored_index(name, folder):
    shutil.copyfile(STORED / f"{name}.saidx", folder / f"{name}.saidx")
    return write(folder / name, STORED_SHARDS[name])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "keys"), [("windows.zip", ["発表", "音声"]), ("type-flag.tar", ["a", "b", "c"])]
)
def test_a_stored_index_that_lacks_members_is_rebuilt(name, keys, tmp_path):
    path = with_stored_index(name, tmp_path)
    assert keys_of(sa.Shards(path)) == keys_of(sa.WebDataset(path)) == keys
    files = {f"/{file.name}": file.read_bytes() for file in tmp_path.glob(f"{name}*")}
    with Server(files) as server:
        assert keys_of(sa.Shards(f"{server.url}/{name}")) == keys


def test_the_rebuilt_index_keeps_the_stored_checksums(tmp_path):
    path = with_stored_index("type-flag.tar", tmp_path)
    write(Path(path), STORED_SHARDS["type-flag.tar"].replace(b"third", b"THIRD"))
    shards = sa.Shards(path)
    assert shards["b"]["txt"] == b"second"
    with pytest.raises(sa.ShardError, match="CRC"):
        shards["c"]


def test_a_stored_index_that_is_right_is_used_as_it_is(tmp_path, monkeypatch):
    monkeypatch.delattr(_index_store, "build_index")
    assert keys_of(sa.Shards(with_stored_index("ascii.zip", tmp_path))) == ["a", "b"]


def test_an_unsorted_remote_tar_does_not_follow_an_index_that_lacks_members(tmp_path):
    with_stored_index("type-flag.tar", tmp_path)
    with (
        Server({f"/{file.name}": file.read_bytes() for file in tmp_path.glob("*.*")}) as server,
        pytest.raises(sa.ShardError, match="Run `shardaudio index`"),
    ):
        list(sa.WebDataset(f"{server.url}/type-flag.tar"))
