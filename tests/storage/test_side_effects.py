"""What importing and a local read load, and where files go by default."""

import os
import subprocess
import sys

import pytest
from support.outside import ROOT

import shardaudio as sa

SHARD = ROOT / "shards/train-000.tar"


def python(code):
    return subprocess.check_output([sys.executable, "-c", code, SHARD], text=True)


def test_a_local_flac_shard_loads_no_network_code_and_no_other_codec():
    loaded = python(
        "import sys, shardaudio as sa\n"
        "next(iter(sa.WebLoader(sa.WebDataset(sys.argv[1]).audio_batches(2), batch_size=None)))\n"
        "print(*sys.modules)"
    ).split()
    assert "shardaudio.audio._flac" in loaded
    unneeded = ["storage.remote", "storage.cache", "audio._av", "audio._containers", "audio._ogg"]
    prefixes = ("fsspec", "platformdirs", *(f"shardaudio.{name}" for name in unneeded))
    assert [name for name in loaded if name.startswith(prefixes)] == []


def test_importing_frees_no_block_that_would_retune_the_allocator():
    largest = python(
        "import numpy\n"
        "sizes, empty = [0], numpy.empty\n"
        "numpy.empty = lambda *a, **k: sizes.append((array := empty(*a, **k)).nbytes) or array\n"
        "from shardaudio import info, load\n"
        "print(max(sizes))"
    )
    assert int(largest) < 128 << 10  # glibc's first threshold for mapping a block


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have other cache folders.")
@pytest.mark.parametrize(("variable", "under"), [("HOME", ".cache"), ("XDG_CACHE_HOME", "")])
def test_indexes_lie_where_they_always_have(variable, under, tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDAUDIO_INDEX_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "a.tar").write_bytes(SHARD.read_bytes())
    assert len(sa.Shards(tmp_path / "a.tar"))
    assert os.listdir(tmp_path / under / "shardaudio/index")
