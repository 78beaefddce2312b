"""A folder as people have it, packed by the programs that people use."""

import os
import sys

import pytest
from support.outside import program

import shardaudio as sa

LONG = "é 語/" + "x" * 110
FILES = {f"{key}.{field}": f"{key} {field}" for key in ("a", "b", LONG) for field in ("wav", "txt")}
SIDE_FILES = "._a.wav", ".DS_Store", "Thumbs.db", "desktop.ini", "a.wav:Zone.Identifier"
LINKS = {"hard.wav": "a.wav", "soft.wav": "b.wav", "é 語/chain.wav": "b.wav"}
TO_STDOUT = [
    "tar c d",
    "tar c --format=posix --xattrs d",
    "tar c --blocking-factor=1 d",
    "tar c --blocking-factor=2048 d",
    "tar c --label=volume.1 d",
    "tar c --listed-incremental=snapshot d",
    "bsdtar cf - d",
    "bsdtar cf - --format=pax d",
    "bsdtar cf - --format=zip d",
    "bsdtar cf - --format=zip --options=zip:zip64 d",
    "zip -r - d",
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    root = tmp_path / "d"
    (root / LONG).parent.mkdir(parents=True)
    for name, text in (FILES | dict.fromkeys(SIDE_FILES, "")).items():
        (root / name).write_text(text, "utf-8")
    os.link(root / "a.wav", root / "hard.wav")
    os.symlink("b.wav", root / "soft.wav")
    os.symlink("../soft.wav", root / "é 語/chain.wav")
    return tmp_path


def check(samples):
    expected = {}
    for name, text in (FILES | {link: FILES[target] for link, target in LINKS.items()}).items():
        key, field = name.split(".")
        expected.setdefault(f"d/{key}", {})[field] = text.encode()
    found = [(s["__key__"], {k: v for k, v in s.items() if k[:2] != "__"}) for s in samples]
    assert sorted(found) == sorted(expected.items())


@pytest.mark.parametrize("command", TO_STDOUT)
def test_a_packed_folder_gives_whole_samples(command, folder):
    path = folder / "shard"
    path.write_bytes(program(*command.split(), cwd=folder))
    check(sa.WebDataset(path))
    shards = sa.Shards(path, workers=1)
    check(shards[position] for position in range(len(shards)))


def test_a_zip_that_keeps_symbolic_links(folder):
    """Some builds of zip cannot write links to a pipe."""
    program("zip", "-ry", "shard.zip", "d", cwd=folder)
    check(sa.WebDataset(folder / "shard.zip"))
    shards = sa.Shards(folder / "shard.zip", workers=1)
    check(shards[position] for position in range(len(shards)))


@pytest.mark.parametrize("module", ["tarfile", "zipfile"])
def test_pythons_own_archivers(module, folder):
    program(sys.executable, "-m", module, "-c", "shard", "d", cwd=folder)
    check(sa.WebDataset(folder / "shard"))


@pytest.mark.parametrize("compression", ["--gzip", "--bzip2", "--xz", "--zstd"])
def test_the_fix_that_errors_name_suits_a_compressed_tar(compression, folder):
    """bsdtar pads what it compresses to a pipe with zeros."""
    options = "--sort=name", "--dereference", "--hard-dereference"
    program("tar", "cf", "plain", *options, "d", cwd=folder)
    (folder / "shard").write_bytes(program("bsdtar", "cf", "-", compression, "@plain", cwd=folder))
    check(sa.WebDataset(folder / "shard"))
