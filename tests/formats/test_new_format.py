"""A format is one class and one registration, and gets all that tar has.

Like Parquet, the first has no member that is simply a stretch of the file's bytes.
"""

import base64
import itertools
from pathlib import Path

import pytest
from support.command import findings, flip, report, run
from support.resume import check_resume, resumed, saved
from support.server import Server
from support.shards import Collect, batch_keys, clip_members, keys_of, members_of, tar_bytes, write

import shardaudio as sa
from shardaudio.formats import _detect
from shardaudio.formats._archive import Archive
from shardaudio.formats._extent import Extent

pytestmark = pytest.mark.filterwarnings("ignore:.*different numbers of steps")


class Base64Archive(Archive):
    """After the first line, each holds a name and its data. The last is "end"."""

    @staticmethod
    def recognizes(head):
        return head.startswith(b"base64 shard\n")

    def names(self, arrange):
        self.stream.readline()
        for line in self.stream:
            if line == b"end\n":
                return
            if line.endswith(b"\n"):
                name, self.text = line.split()
                yield name.decode()
        raise sa.TruncatedShardError("the shard is truncated. Copy it again.")

    def read(self):
        return base64.b64decode(self.text)


def packed(members):
    lines = [b"%s %s\n" % (name.encode(), base64.b64encode(data)) for name, data in members]
    return b"".join([b"base64 shard\n", *lines, b"end\n"])


KEYS = [f"k{n:02}" for n in range(18)]
MEMBERS = [it for n, key in enumerate(KEYS) for it in clip_members(key, 160 + 16 * n, n, "wav")]
PARTS = [MEMBERS[:14], MEMBERS[14:24], MEMBERS[24:]]


@pytest.fixture
def urls(tmp_path, monkeypatch):
    monkeypatch.setattr(_detect, "FORMATS", [*_detect.FORMATS, Base64Archive])
    monkeypatch.setenv("SHARDAUDIO_INDEX_DIR", str(tmp_path / "indexes"))
    return [write(tmp_path / f"{n}.b64", packed(part)) for n, part in enumerate(PARTS)]


def batches(urls, **options):
    return sa.WebDataset(urls, seed=1, interleave=2, **options).shuffle(5).audio_batches(3)


def test_it_streams_from_a_file_and_a_pipe(urls):
    assert members_of(sa.WebDataset(urls)) == MEMBERS
    assert members_of(sa.WebDataset(f"pipe:cat {urls[0]}")) == PARTS[0]


def test_it_is_shuffled_as_tars_are(urls, tmp_path):
    tars = [write(tmp_path / f"{n}.tar", tar_bytes(part)) for n, part in enumerate(PARTS)]
    assert batch_keys(batches(urls)) == batch_keys(batches(tars)) != KEYS


def test_it_is_fetched_cached_and_indexed_from_a_server(urls, tmp_path):
    with Server({"/0.b64": packed(PARTS[0])}) as server:
        url = f"{server.url}/0.b64"
        for _ in range(2):
            assert members_of(sa.WebDataset(url, cache_dir=tmp_path / "cache")) == PARTS[0]
        assert members_of(sa.Shards(url)) == PARTS[0]
    assert len(list((tmp_path / "cache").rglob("*.sacache"))) == 1


def test_it_resumes_exactly(urls):
    check_resume(lambda: sa.WebLoader(batches(urls)))


@pytest.mark.parametrize(("before", "after"), [(1, 4), (2, 3), (4, 1)])
def test_it_resumes_on_another_number_of_ranks(before, after, urls):
    def loaders(ranks):
        options = {"world_size": ranks, "nodesplitter": sa.split_by_node}
        return [sa.WebLoader(batches(urls, rank=rank, **options)) for rank in range(ranks)]

    first = loaders(before)
    keys = [key for loader in first for key in batch_keys(itertools.islice(loader, 1))]
    states = [saved(loader) for loader in first]
    keys += [key for loader in loaders(after) for key in batch_keys(resumed(loader, states))]
    assert sorted(keys) == KEYS


def test_shards_gives_it_by_position_and_key(urls):
    shards = sa.Shards(urls)
    assert members_of(shards) == MEMBERS
    assert members_of([shards["k09"]]) == MEMBERS[18:20]
    assert shards.durations.tolist() == [(160 + 16 * n) / 16000 for n in range(18)]
    assert shards.open("k09").read() == MEMBERS[18][1]
    assert sa.Shards(urls, "audio")[9]["wav"][0].shape == (1, 304)


def test_the_command_lists_and_verifies_it(urls):
    lines = [f"{key}\t{0.010 + 0.001 * n:.3f}\twav json" for n, key in enumerate(KEYS)]
    for is_indexed in (False, True):
        assert run("ls", *urls, "--workers", 1).out.splitlines() == lines
        verdict = report("verify", *urls, "--workers", 1)
        assert (verdict["samples"], verdict["problems"]) == (18, [])
        assert [shard["checksums"] for shard in verdict["shards"]] == [is_indexed] * 3
        report("index", *urls, "--workers", 1)


def test_its_index_shows_damage_to_every_reader(urls):
    report("index", urls[0], "--workers", 1)
    name, data = MEMBERS[4]
    damaged = (name, data[:-1] + bytes([data[-1] ^ 1]))
    write(Path(urls[0]), packed([*PARTS[0][:4], damaged, *PARTS[0][5:]]))

    errors = Collect()
    assert keys_of(sa.WebDataset(urls[0], handler=errors)) == KEYS[:2] + KEYS[3:7]
    assert [(error.member, "CRC" in str(error)) for error in errors] == [(name, True)]
    with pytest.raises(sa.ShardError, match=r"k02\.wav.*CRC"):
        sa.Shards(urls[0])["k02"]
    for command in ("verify", "index"):
        problems = findings(report(command, urls[0], "--workers", 1, status=1))
        assert [member for _, member in problems] == [name]


def test_a_cut_gives_no_part_of_a_sample(urls):
    write(Path(urls[0]), packed(PARTS[0])[:-20])
    errors = Collect()
    assert members_of(sa.WebDataset(urls[0], handler=errors)) == PARTS[0][:-2]
    assert [(type(error), error.url) for error in errors] == [(sa.TruncatedShardError, urls[0])]


class RawArchive(Archive):
    """Each member is its name in 12 bytes, its size in 4, and its data."""

    guard_bytes = 16

    @staticmethod
    def recognizes(head):
        return head.startswith(b"raw!")

    def names(self, arrange):
        self.stream.seek(4)
        while header := self.stream.read(16):
            size = int(header[12:])
            self.extent = Extent(self.stream.tell(), size, size)
            yield header[:12].decode().strip()
            self.stream.seek(self.extent.offset + size)

    def read(self):
        return self.stream.read(self.extent.size)

    def locate(self):
        return self.extent


def test_a_format_that_locates_its_members_is_read_by_offset(urls, tmp_path, monkeypatch):
    _detect.FORMATS.append(RawArchive)
    parts = [b"%12s%4d%s" % (name.encode(), len(data), data) for name, data in MEMBERS]
    url = write(tmp_path / "x.raw", b"raw!" + b"".join(parts))
    report("index", url, "--workers", 1)
    flip(Path(url), MEMBERS[-1][1])
    errors = Collect()
    assert members_of(sa.WebDataset(url, handler=errors)) == MEMBERS[:-2]
    assert [error.member for error in errors] == ["k17.json"]
    shards = sa.Shards(url)
    monkeypatch.setattr(RawArchive, "names", None)
    assert members_of([shards["k09"]]) == MEMBERS[18:20]
