"""What is fetched, when, and what is left behind."""

import gc
import io
import multiprocessing
import os
import pickle
import random
import threading
import tracemalloc
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.ceph import new_bucket
from support.remote import Remote, at_rest, eventually, random_members, wait_until_hung_up
from support.server import Fault
from support.shards import members_of, tar_bytes, zip_bytes
from support.sounds import encode, signal

import shardaudio as sa
from shardaudio.reading._opener import ShardOpener
from shardaudio.storage._access import Access

MEMBERS = random_members(12)
TAR = tar_bytes(MEMBERS)
LARGE = random.Random(0).randbytes(1_000_003) * 24
both = pytest.mark.parametrize("protocol", ["http", "s3"])


@pytest.fixture(scope="module")
def large_files():
    with Remote("http", {"a": LARGE, "small": LARGE[:3_000_000]}, etag=False) as remote:
        yield remote


@given(
    st.lists(st.tuples(st.integers(0, 3_100_000), st.integers(0, 400_000)), max_size=14),
    st.booleans(),
    st.sampled_from([0, 300_000, None]),
)
def test_a_stream_seeks_like_a_file(large_files, reads, will_seek, memory):
    opener = ShardOpener(Access(read_ahead_bytes=memory))
    with opener.open(large_files.url("small"), will_seek=will_seek) as stream:
        for offset, count in reads:
            stream.seek(offset)
            assert stream.read(count) == LARGE[:3_000_000][offset : offset + count]


def test_scattered_reads_fetch_little_and_running_on_takes_few_requests():
    with Remote("http", {"a": LARGE}, etag=False) as remote:
        with ShardOpener(Access()).open(remote.url("a"), will_seek=True) as stream:
            assert stream.seek(0, io.SEEK_END) == len(LARGE)
            assert len(remote.server.requests) == 1
            for offset in range(1_000_000, 20_000_000, 2_000_000):
                stream.seek(offset)
                assert stream.read(30_000) == LARGE[offset : offset + 30_000]
            assert (len(remote.server.requests), remote.server.sent) == (11, 11 * 65536)
            stream.seek(5_500_000)
            while stream.read(512):
                stream.seek(100_000, io.SEEK_CUR)
        assert len(remote.server.requests) <= 11 + 5


@both
@pytest.mark.parametrize("order", ["sorted", "by-field", "random"])
def test_a_zip_takes_few_requests(protocol, order):
    members = random_members(150, 40_000)
    members += [(name.replace("bin", "txt"), name.encode()) for name, _ in members]
    stored = {"sorted": sorted(members), "by-field": members}.get(order)
    data = zip_bytes(stored or random.Random(0).sample(members, 300), zipfile.ZIP_STORED)
    with Remote(protocol, {"a.zip": data}) as remote:
        assert sorted(members_of(remote.dataset("a.zip"))) == sorted(members)
        assert len(remote.server.gets) <= (3 if order == "sorted" else 15)
        assert remote.server.sent < (2.2 if order == "random" else 1.1) * len(data)


@both
@pytest.mark.parametrize("extension", ["flac", "wav"])
def test_a_crop_fetches_little_of_a_long_recording(protocol, extension):
    data = encode(signal(16000 * 240, 1, 0), extension, 16000)
    with Remote(protocol, {"a": data}) as remote:
        url, options = remote.url("a"), remote.options
        assert sa.info(url, storage_options=options) == sa.info(data)
        crop, _ = sa.load(url, 2_000_000, 16000, storage_options=options)
        assert torch.equal(crop, sa.load(data, 2_000_000, 16000)[0])
        assert remote.server.sent < len(data) / 8
        assert torch.equal(sa.load(url, storage_options=options)[0], sa.load(data)[0])


def test_the_next_shard_is_requested_while_one_is_read():
    with Remote("http", {f"{n}.tar": TAR for n in range(4)}) as remote:
        samples = iter(remote.dataset("{0..3}.tar"))
        first = next(samples)
        eventually(lambda: remote.server.sent == 2 * len(TAR))
        assert at_rest(lambda: len(remote.server.gets)) == 2
        assert members_of([first, *samples]) == 4 * MEMBERS
        assert len(remote.server.gets) == 4
        heads = [each.path for each in remote.server.requests if each.method == "HEAD"]
        assert sorted(heads) == [f"/{n}.tar.saidx" for n in range(4)]


def test_a_missing_next_shard_fails_in_its_turn():
    with Remote("http", {"0.tar": TAR, "2.tar": TAR}) as remote:
        seen = []
        dataset = remote.dataset("{0..2}.tar", handler=lambda error: not seen.append(error.status))
        for sample in dataset:
            seen.append(sample["__url__"][-5])
        assert seen == [*"0" * 12, 404, *"2" * 12]


@pytest.mark.parametrize("at_once", [1, 3])
def test_the_memory_bound_holds_for_all_open_shards_together(large_files, at_once):
    bound, url = 12_000_000, large_files.url("a")
    opener = ShardOpener(Access(read_ahead_bytes=bound), at_once)
    opener.open(url).close()
    tracemalloc.start()
    try:
        streams = [opener.open(url) for _ in range(at_once)]
        for _ in range(5):
            opener.expect(url)
        for stream in streams * 60:
            stream.read(100_000)
        eventually(lambda: tracemalloc.get_traced_memory()[1] > bound / 4)
        at_rest(lambda: large_files.server.sent)
        assert tracemalloc.get_traced_memory()[1] < bound
    finally:
        tracemalloc.stop()
        opener.close()


def test_more_streams_than_a_clients_pool_can_be_open():
    bucket = new_bucket({"a": LARGE[:8_000_000]})
    opener = ShardOpener(Access(bucket.options, read_ahead_bytes=0), 12)
    streams = [opener.open(bucket.url("a")) for _ in range(12)]
    assert [stream.read(9) for stream in streams] == [LARGE[:9]] * 12


@both
@pytest.mark.parametrize("shuffle", [0, 100])
@pytest.mark.parametrize("is_cached", [False, True])
def test_leaving_early_leaves_no_thread_socket_or_file(protocol, shuffle, is_cached, tmp_path):
    def threads():
        return {thread for thread in threading.enumerate() if "process_request" not in thread.name}

    with Remote(protocol, {f"{n}.tar": TAR for n in range(7)}) as remote:
        list(remote.dataset("0.tar"))
        remote.server.hang_up()
        eventually(lambda: not remote.server.connections)
        before = threads(), at_rest(lambda: len(os.listdir("/proc/self/fd")))
        remote.server.faults = lambda request: Fault("stall", 200_000)
        cache = tmp_path if is_cached else None
        for _ in range(3):
            for _ in remote.dataset("{0..6}.tar", cache_dir=cache, shardshuffle=shuffle):
                break
        wait_until_hung_up(remote.server)
        eventually(lambda: threads() <= before[0] and not list(tmp_path.iterdir()))
        eventually(lambda: len(os.listdir("/proc/self/fd")) <= before[1])


def test_leaving_early_ends_the_search_for_the_next_index():
    def searches():
        return {each for each in threading.enumerate() if each.name == "shardaudio-background"}

    def faults(request):
        return Fault("stall") if request.path == "/1.tar.saidx" else None

    with Remote("http", {"0.tar": TAR, "1.tar": TAR}, faults=faults) as remote:
        before = searches()
        for _ in remote.dataset("{0,1}.tar"):
            eventually(lambda: len(remote.server.requests) == 4)
            assert searches() - before
            break
        wait_until_hung_up(remote.server)
        eventually(lambda: searches() <= before)


def test_interleaved_shards_and_the_next_share_the_memory_bound():
    bound, data = 16_000_000, tar_bytes(random_members(160))
    with Remote("http", {f"{n}.tar": data for n in range(7)}, etag=False) as remote:
        next(iter(remote.dataset("0.tar")))
        remote.server.requests.clear()
        samples = iter(remote.dataset("{0..6}.tar", shardshuffle=100, read_ahead_bytes=bound))
        tracemalloc.start()
        try:
            urls = {next(samples)["__url__"] for _ in range(100)}
            eventually(lambda: len(remote.server.gets) >= 5)
            eventually(lambda: tracemalloc.get_traced_memory()[1] > bound / 4)
            at_rest(lambda: remote.server.sent)
            assert (len(urls), len(remote.server.gets)) == (4, 5)
            assert sum(1 for _ in samples) == 7 * 160 - 100
            assert tracemalloc.get_traced_memory()[1] < bound
        finally:
            tracemalloc.stop()


def _read_on(stream, dataset):
    assert stream.read(5_000_000) == LARGE[10:5_000_010]
    stream.close()
    assert members_of(dataset) == MEMBERS
    gc.collect(1)


@both
def test_a_fork_in_mid_read_harms_neither_parent_nor_child(protocol):
    with Remote(protocol, {"a": LARGE[:12_000_000], "a.tar": TAR}) as remote:
        opener = ShardOpener(Access(remote.options, read_ahead_bytes=1_000_000))
        dataset = remote.dataset("a.tar")
        with opener.open(remote.url("a")) as stream:
            assert stream.read(10) == LARGE[:10]
            assert members_of(dataset) == MEMBERS
            child = multiprocessing.get_context("fork").Process(
                None, _read_on, "", (stream, dataset)
            )
            child.start()
            child.join()
            assert child.exitcode == 0
            assert stream.read() == LARGE[10:12_000_000]
        with opener.open(remote.url("a.tar")) as stream:
            assert stream.read() == TAR
        assert opener.retried.retries == 0


def test_workers_read_from_ceph_after_their_parent_has():
    bucket = new_bucket({f"{n}.tar": tar_bytes(MEMBERS[n::2]) for n in range(2)})
    dataset = sa.WebDataset(bucket.url("*.tar"), storage_options=bucket.options)
    loader = sa.WebLoader(dataset, batch_size=None, num_workers=2)
    for source in (dataset, loader, dataset, pickle.loads(pickle.dumps(dataset))):
        assert sorted(members_of(source)) == MEMBERS
