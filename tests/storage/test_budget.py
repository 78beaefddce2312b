"""A worker has one budget of memory and open files, however many corpora it blends."""

import itertools
import json
import subprocess
import sys
import tracemalloc
import zlib

import pytest
from support.remote import Remote, at_rest, random_members
from support.server import Fault
from support.shards import members_of, tar_bytes, write, zip_bytes

import shardaudio as sa

MEMBERS = random_members(12, size=30_000)
TAR = tar_bytes(MEMBERS)

FEW_FILES = """
import json, resource, sys, zlib, shardaudio as sa
from shardaudio.index import _lookup
_lookup._ANSWER_SECONDS = 120  # A busy machine must not make it warn.
urls, options = json.loads(sys.argv[1])
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
parts = [sa.WebDataset([url] * 4, shardshuffle=4, **options) for url in urls]
blend = sa.mix(parts, [1] * len(parts), when_one_ends="drop")
sums = dict.fromkeys(urls, 0)
for sample in blend:
    sums[sample["__url__"]] += zlib.crc32(sample["bin"])
print(json.dumps(list(sums.values())))
"""


@pytest.mark.parametrize("place", ["local", "indexed", "http", "s3", "cached"])
def test_a_hundred_corpora_need_fewer_than_256_descriptors(place, tmp_path):
    members = MEMBERS[:4] if place in ("s3", "http") else MEMBERS
    files = {f"{number}.tar": tar_bytes(members) for number in range(100)}
    with Remote("s3" if place == "s3" else "http", files) as remote:
        urls, options = list(map(remote.url, files)), {"storage_options": remote.options}
        if place in ("local", "indexed"):
            urls = [write(tmp_path / name, data) for name, data in files.items()]
        if place == "indexed":
            sa.Shards(urls, index_beside=True, workers=1)
        if place == "cached":
            options["cache_dir"] = str(tmp_path)
        command = [sys.executable, "-W", "error::UserWarning", "-c", FEW_FILES]
        output = subprocess.check_output([*command, json.dumps([urls, options])])
    assert json.loads(output) == [4 * sum(zlib.crc32(data) for _, data in members)] * 100


@pytest.mark.parametrize(
    ("blend", "bound"),
    [(lambda parts: sa.mix(parts, [1] * 30), 12_000_000), (sa.RandomMix, 64_000_000)],
    ids=["ours", "webdataset's"],
)
def test_thirty_remote_corpora_share_one_bound(blend, bound):
    with Remote("http", {"a.tar": tar_bytes(random_members(400, 20_000))}, etag=False) as remote:
        next(iter(remote.dataset("a.tar")))  # What is imported does not count.
        parts = [remote.dataset("a.tar", read_ahead_bytes=bound) for _ in range(30)]
        tracemalloc.start()
        try:
            samples = iter(blend(parts))
            assert sum(1 for _ in itertools.islice(samples, 3000)) == 3000
            at_rest(lambda: remote.server.sent)
            used = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert used < bound


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
@pytest.mark.parametrize(
    "behaviour",
    [{}, {"ranges": False}, {"faults": [Fault(503), Fault("drop", 9), Fault("reset", 20_000)]}],
    ids=["plain", "no ranges", "faults"],
)
def test_a_rare_corpus_is_read_whole_and_fetched_about_once(pack, behaviour):
    data = pack(MEMBERS)
    with Remote("http", {"a": data}, **behaviour) as remote:
        blend = sa.mix([remote.dataset("a"), []], [1, 999], when_one_ends="drop")
        assert members_of(blend) == MEMBERS
        assert remote.server.sent < 1.5 * len(data)


def test_shards_that_wait_their_turn_are_cached_in_the_end(tmp_path):
    files = {f"{number}.tar": TAR for number in range(40)}
    with Remote("http", files, rate=30e6) as remote:
        parts = [remote.dataset(name, cache_dir=tmp_path) for name in files]
        blend = sa.mix(parts, [1] * 40, when_one_ends="drop")
        assert sorted(members_of(blend)) == sorted(MEMBERS * 40)
        list(blend)
        sent = remote.server.sent
        assert sorted(members_of(blend)) == sorted(MEMBERS * 40)
        assert remote.server.sent == sent
