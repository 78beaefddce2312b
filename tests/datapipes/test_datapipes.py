"""The datapipes, beside the real torchdata 0.9 and beside our own WebDataset."""

import importlib
import inspect
import io
import os
import sys
import tarfile
import warnings
import zipfile

import numpy as np
import pytest
import soundfile
import torch
from support.import_orders import assert_imports_in_either_order
from support.server import Server
from support.shards import COMPRESSORS, Collect, clip_members, tar_bytes, write, zip_bytes
from support.sounds import FORMATS, encode, reference, signal
from torch.utils.data import DataLoader

import shardaudio as sa
from shardaudio import datapipes as ours
from shardaudio.index._store import portable_index
from shardaudio.storage._address import Address

PIPES = """FileLister FileOpener FSSpecFileLister FSSpecFileOpener TarArchiveLoader ZipArchiveLoader
    WebDataset Mapper IterableWrapper""".split()  # noqa: SIM905
CLIPS = {extension: encode(signal(9000, 2), extension) for extension in FORMATS}
MEMBERS = [member for n in range(4) for member in clip_members(f"d/k{n}", 900 + n, seed=n)]
SIX = [(extension, kind) for extension in ("wav", "flac") for kind in ("loose", "tar", "zip")]


@pytest.fixture
def theirs():
    if sys.version_info >= (3, 13):
        pytest.skip("torchdata 0.9, the last with datapipes, has no build for this Python")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It announces its own end.
        return importlib.import_module("torchdata.datapipes.iter")


class OneWay(io.RawIOBase):
    """Like a socket, it cannot seek and gives short reads."""

    def __init__(self, stream):
        self._stream = stream

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._stream.readinto(memoryview(buffer)[:1000])


@pytest.fixture
def report(tmp_path, monkeypatch):
    """One clip as wav and as flac: loose, in a tar and in a deflated zip."""
    for extension in ("wav", "flac"):
        member = f"clip.{extension}", CLIPS[extension]
        write(tmp_path / f"{extension}.loose", member[1])
        write(tmp_path / f"{extension}.tar", tar_bytes([member]))
        write(tmp_path / f"{extension}.zip", zip_bytes([member]))
    monkeypatch.chdir(tmp_path)


def streams(library, extension, kind, mode="r", one_way=False):
    dp = library.FileLister(".", masks=[f"{extension}.{kind}"], recursive=True)
    dp = library.FileOpener(dp, mode="b")
    if one_way:
        dp = library.Mapper(dp, OneWay, input_col=1)
    if kind == "loose":
        return dp
    return (
        library.TarArchiveLoader(dp, mode=mode) if kind == "tar" else library.ZipArchiveLoader(dp)
    )


def assert_is_the_clip(dp, extension):
    ((meta, (audio, rate)),) = ours.Mapper(dp, lambda e: (sa.info(e[1]), sa.load(e[1])))
    assert str(meta) == (
        "AudioMetaData(sample_rate=16000, num_frames=9000, num_channels=2, bits_per_sample=16, "
        f"encoding={'FLAC' if extension == 'flac' else 'PCM_S'})"
    )
    assert rate == 16000
    np.testing.assert_array_equal(audio, signal(9000, 2))


@pytest.mark.parametrize("one_way", [False, True])
@pytest.mark.parametrize("mode", ["r", "r|"])
@pytest.mark.parametrize(("extension", "kind"), SIX)
def test_info_then_load_works_in_all_six_combinations(report, extension, kind, mode, one_way):
    assert_is_the_clip(streams(ours, extension, kind, mode, one_way), extension)


@pytest.mark.parametrize("mode", ["r", "r|"])
@pytest.mark.parametrize(("extension", "kind"), SIX)
def test_info_then_load_works_on_torchdata_s_own_streams(report, extension, kind, mode, theirs):
    assert_is_the_clip(streams(theirs, extension, kind, mode), extension)


@pytest.mark.parametrize(("extension", "kind"), SIX)
def test_the_same_steps_fail_with_torchdata_and_soundfile(report, extension, kind, theirs):
    for _, stream in streams(theirs, extension, kind):
        soundfile.info(stream)
        with pytest.raises(soundfile.LibsndfileError):
            soundfile.read(stream)


def test_streams_outlive_a_shuffle_and_their_archive(tmp_path, theirs):
    url = write(tmp_path / "s.tar", tar_bytes(MEMBERS))

    def held(library):
        return list(library.FileOpener([url], "b").load_from_tar(mode="r|").shuffle())

    with pytest.raises(tarfile.StreamError):
        [stream.read() for _, stream in held(theirs)]
    items = held(ours)
    os.remove(url)
    for path, stream in items:
        data = dict(MEMBERS)[os.path.relpath(path, url)]
        assert (stream.read(), stream.seekable()) == (data, True)
        assert (stream.seek(3), stream.read(4)) == (3, data[3:7])


def test_streams_cross_from_workers(tmp_path):
    urls = [write(tmp_path / f"{n}.zip", zip_bytes(MEMBERS[n::2])) for n in (0, 1)]
    dp = ours.IterableWrapper(urls).sharding_filter().open_files("b").load_from_zip()
    assert [stream.read() for _, stream in DataLoader(dp, None, num_workers=2)] == [
        data for _, data in MEMBERS
    ]


@pytest.mark.parametrize("name", PIPES)
def test_signatures_are_torchdata_s(name, theirs):
    def parameters(library):
        found = inspect.signature(getattr(library, name).__init__).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in found]

    assert parameters(ours) == parameters(theirs)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.read() if hasattr(value, "read") else value


CHAINS = {
    "list": lambda lib, root: lib.FileLister(root, ["*.tar", "*.zip"], recursive=True),
    "list_files": lambda lib, root: lib.IterableWrapper([root]).list_files(abspath=True),
    "text": lambda lib, root: lib.FileLister(root, "*.txt").open_files(encoding="utf-8"),
    "tar": lambda lib, root: lib.FileLister(root, "*.tar").open_files("b").load_from_tar(),
    "tgz": lambda lib, root: lib.FileLister(root, "*.tgz").open_files("b").load_from_tar("r:gz"),
    "zip": lambda lib, root: lib.FileLister(root, "*.zip").open_files("b").load_from_zip(),
    "nested": lambda lib, root: (
        lib.FileOpener([f"{root}/sub/outer.zip"], "b").load_from_zip().load_from_tar()
    ),
    "samples": lambda lib, root: CHAINS["tar"](lib, root).webdataset(),
    "columns": lambda lib, root: CHAINS["zip"](lib, root).map(len, input_col=0, output_col=-1),
    "fsspec": lambda lib, root: lib.FSSpecFileLister(root, "*.tar").open_files_by_fsspec("rb"),
    "fsspec file": lambda lib, root: lib.FSSpecFileLister([f"file://{root}/s.tar"], "*.zip"),
    "fsspec url": lambda lib, root: (
        lib.IterableWrapper([f"file://{root}"])
        .list_files_by_fsspec(masks="*.zip")
        .open_files_by_fsspec(mode="rb")
        .load_from_zip()
        .webdataset()
    ),
    "fsspec text": lambda lib, root: lib.FSSpecFileOpener(
        [f"{root}/a.txt"], kwargs_for_open={"encoding": "latin-1"}
    ),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_values_are_torchdata_s(tmp_path, chain, theirs):
    members = [("README", b"no key"), *MEMBERS, ("./v1.0/X.Seg.TXT", b"odd")]
    root = tmp_path / "v.2"
    (root / "sub").mkdir(parents=True)
    write(root / "s.tar", tar_bytes([("d", (tarfile.DIRTYPE, "")), *members]))
    write(root / "s.tgz", COMPRESSORS["gz"](tar_bytes(members)))
    write(root / "s.zip", zip_bytes([("d/", b""), *members]))
    write(root / "sub" / "outer.zip", zip_bytes([("inner.tar", tar_bytes(members))]))
    write(root / "a.txt", "café".encode())
    mine, real = ([plain(item) for item in CHAINS[chain](lib, str(root))] for lib in (ours, theirs))
    assert mine == real != []


def test_each_library_keeps_its_own_functional_forms(theirs):
    for library in (ours, theirs):
        dp = library.IterableWrapper([]).shuffle()
        assert type(dp.load_from_tar()) is library.TarArchiveLoader
        assert type(dp.load_from_zip()) is library.ZipArchiveLoader
        assert type(dp.webdataset()) is library.WebDataset
        assert type(dp.list_files_by_fsspec()) is library.FSSpecFileLister
        assert type(dp.open_files_by_fsspec()) is library.FSSpecFileOpener


def test_lengths_are_torchdata_s(theirs):
    for library in (ours, theirs):
        dp = library.IterableWrapper(["a", "b"])
        lengths = dp.load_from_tar(length=7), dp.load_from_zip(3), dp.open_files_by_fsspec()
        assert list(map(len, lengths)) == [7, 3, 2]
        with pytest.raises(TypeError):
            len(dp.load_from_tar())


ARCHIVES = {
    "tar": tar_bytes,
    **{name: lambda m, pack=pack: pack(tar_bytes(m)) for name, pack in COMPRESSORS.items()},
    "stored": lambda members: zip_bytes(members, zipfile.ZIP_STORED),
    "deflated": zip_bytes,
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_both_paths_give_identical_tensors_and_metadata(tmp_path, kind):
    members = [m for e in CLIPS for m in ((f"{e}.{e}", CLIPS[e]), (f"{e}.json", b'{"n": 1}'))]
    url = write(tmp_path / "s", ARCHIVES[kind](members))
    files = ours.FileOpener([url], "b")
    dp = files.load_from_zip() if kind in ("stored", "deflated") else files.load_from_tar()
    ds = sa.WebDataset(url, shardshuffle=False)
    paths = list(dp.webdataset()), list(dp.webdataset().decode_samples()), ds, ds.decode("audio")
    for extension, streams, decoded, raw, expected in zip(CLIPS, *paths, strict=True):
        stream = streams[f".{extension}"]
        assert sa.info(stream) == sa.info(raw[extension])
        for audio, rate in (sa.load(stream), decoded[f".{extension}"]):
            assert torch.equal(audio, expected[extension][0])
            assert rate == expected[extension][1]
        np.testing.assert_allclose(audio, reference(CLIPS[extension]), atol=1e-4)
        assert (decoded["__key__"], decoded[".json"]) == (f"{url}/{extension}", expected["json"])


def test_decoding_takes_files_handlers_and_an_error_handler(tmp_path):
    members = [("a.FLAC", CLIPS["flac"]), ("b.flac", CLIPS["flac"][:-99]), ("c.pkl", b"N.")]
    files = ours.FileOpener([write(tmp_path / "s.tar", tar_bytes(members))], "b").load_from_tar()
    errors = Collect()
    ((path, (audio, rate)),) = files.decode_samples(sa.Audio(8000, mono=True), handler=errors)
    assert (os.path.basename(path), audio.shape, rate) == ("a.FLAC", (1, 4500), 8000)
    assert [error.member for error in errors] == [f"{tmp_path}/s.tar/{n}" for n, _ in members[1:]]
    assert "allow_pickle" in str(errors[1])
    with pytest.raises(sa.DecodingError, match=r"s\.tar/b\.flac"):
        list(files.webdataset().decode_samples())


def test_a_cut_that_torchdata_misses_is_an_error(tmp_path, theirs):
    whole = tar_bytes(MEMBERS)
    url = write(tmp_path / "s.tar", whole[: whole.index(b"d/k2.flac")])
    assert len(list(theirs.FileOpener([url], "b").load_from_tar())) == 4
    with pytest.raises(sa.TruncatedShardError, match=r"s\.tar.*k1\.json"):
        list(ours.FileOpener([url], "b").load_from_tar())


def test_damage_in_a_zip_names_archive_and_member(tmp_path):
    data = zip_bytes([("a.txt", b"sound")], zipfile.ZIP_STORED).replace(b"sound", b"wound")
    with pytest.raises(sa.ShardError, match=r"s\.zip.*a\.txt.*CRC"):
        list(ours.FileOpener([write(tmp_path / "s.zip", data)], "b").load_from_zip())


def test_checksums_beside_a_tar_expose_damage(tmp_path):
    data = tar_bytes([("a.txt", b"fine"), ("b.txt", b"sound")])
    url = write(tmp_path / "s.tar", data)
    index, data = portable_index(Address.of(url)), data.replace(b"sound", b"wound")
    write(tmp_path / "s.tar", data)
    write(tmp_path / "s.tar.saidx", index)
    with Server({"/s.tar": data, "/s.tar.saidx": index}) as server:
        remote = ours.FSSpecFileOpener([f"{server.url}/s.tar"], "rb")
        for files in (ours.FileOpener([url], "b"), remote):
            members = iter(files.load_from_tar())
            assert next(members)[1].read() == b"fine"
            with pytest.raises(sa.ShardError, match=r"s\.tar.*b\.txt.*checksum"):
                next(members)


def test_members_that_torchdata_would_split_or_drop_are_an_error(theirs):
    apart, twice = ["a.wav", "b.wav", "a.txt"], ["a.wav", "a.wav"]
    for names, message, count in ((apart, "returns after", 3), (twice, "duplicate", 1)):
        items = [(name, b"") for name in names]
        assert len(list(theirs.WebDataset(items))) == count
        with pytest.raises(sa.ShardError, match=message):
            list(ours.WebDataset(items))


def test_mistakes_get_advice(report):
    with pytest.raises(TypeError, match="FileOpener"):
        list(ours.FileLister(".", "*.tar").load_from_tar())
    with pytest.raises(TypeError, match="as text"):
        list(ours.FileLister(".", "*.tar").open_files().load_from_tar())
    with pytest.raises(ValueError, match="reading"):
        ours.TarArchiveLoader([], mode="w")


def test_a_forked_child_cannot_move_an_open_archive(tmp_path):
    members = [(f"{n}.bin", os.urandom(100_000)) for n in range(4)]
    url = write(tmp_path / "s.zip", zip_bytes(members, zipfile.ZIP_STORED))
    items = iter(ours.FileOpener([url], "b").load_from_zip())
    first = next(items)
    if (pid := os.fork()) == 0:
        try:
            list(items)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert [stream.read() for _, stream in (first, *items)] == [data for _, data in members]


def test_it_imports_in_either_order_beside_torchdata(tmp_path, theirs):
    assert_imports_in_either_order("torchdata.datapipes.iter", tmp_path)
    with pytest.raises(Exception, match="already taken"):  # the usual way to add such a form
        torch.utils.data.functional_datapipe("load_from_tar")(ours.TarArchiveLoader)
