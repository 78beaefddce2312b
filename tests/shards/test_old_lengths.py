"""An index from a release whose decoder measured some clips wrongly, or did not know them.

The stored one says that the GSM clip has 2,560 frames, and has no length for the WebM. The clips
are synthetic.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.command import flip, report, run
from support.server import Server

import shardaudio as sa
from shardaudio.formats._extent import Extent
from shardaudio.index import _store
from shardaudio.index._format import IndexedMember, ShardIndex
from shardaudio.index._outdated import needs_measuring

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STORED = Path(__file__).parents[1] / "stored"
SECONDS = [160 / 16000, 2240 / 8000, 4800 / 48000]


@pytest.fixture
def shard(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDAUDIO_INDEX_DIR", str(tmp_path / "cache"))
    for name in ("old-lengths.tar", "old-lengths.tar.saidx"):
        shutil.copyfile(STORED / name, tmp_path / name)
    stored = ShardIndex(str(STORED / "old-lengths.tar.saidx")).durations()
    np.testing.assert_equal(stored, [0.01, 0.32, np.nan])
    return tmp_path / "old-lengths.tar"


@pytest.mark.parametrize("index_beside", [False, True])
def test_the_clips_are_measured_again_once(shard, index_beside, monkeypatch):
    for _ in range(2):
        shards = sa.Shards(shard, index_beside=index_beside)
        assert shards.durations.tolist() == SECONDS
        assert shards.info("gsm").num_frames == 2240
        monkeypatch.setattr(_store, "build_index", None)


def test_so_are_those_of_a_remote_shard(shard):
    files = {f"/{file.name}": file.read_bytes() for file in shard.parent.glob("old-*")}
    with Server(files) as server:
        assert sa.Shards(f"{server.url}/{shard.name}").durations.tolist() == SECONDS


def test_the_old_checksums_still_show_damage(shard):
    flip(shard, b"a label")
    shards = sa.Shards(shard)
    assert shards.durations.tolist() == SECONDS
    for read in (lambda: shards["webm"], lambda: list(sa.WebDataset(shard))):
        with pytest.raises(sa.ShardError, match=r"webm\.txt.*CRC"):
            read()


def test_a_damaged_clip_gets_no_new_length(shard):
    flip(shard, b"\x31\x00\x01\x00\x40")  # GSM, one channel, and the rate's low byte
    shards = sa.Shards(shard)
    np.testing.assert_equal(shards.durations, [SECONDS[0], np.nan, SECONDS[2]])
    with pytest.raises(sa.ShardError, match=r"gsm\.wav.*CRC"):
        shards.info("gsm")


def test_the_command_shows_the_right_lengths_and_renews_the_index(shard):
    assert [sample["seconds"] for sample in report("ls", shard)["samples"]] == SECONDS
    assert run("index", shard)[::2] == (0, "")
    assert ShardIndex(f"{shard}.saidx").durations().tolist() == SECONDS


@pytest.mark.parametrize(
    ("field", "bytes_per_frame", "bits", "encoding", "expected"),
    [
        ("flac", 1, 16, "FLAC", False),
        ("wav", 2, 16, "PCM_S", False),
        ("mic.wav", 3, 24, "PCM_S", False),
        ("wav", 4, 24, "PCM_S", True),
        ("wav", 1, 0, "MP3", True),
        ("mp3", 1, 0, "MP3", True),
        ("ogg", 1, 16, "FLAC", True),
        ("opus", 1, 0, "OPUS", True),
    ],
)
def test_only_flac_and_plain_wav_are_trusted(field, bytes_per_frame, bits, encoding, expected):
    size, audio = 44 + 1000 * bytes_per_frame, sa.AudioMetaData(16000, 1000, 1, bits, encoding)
    assert needs_measuring(IndexedMember(field, Extent(512, size, size), 0, audio)) == expected
