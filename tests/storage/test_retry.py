"""Failed requests: what is tried again, what is not, and what the error says."""

import itertools
import logging
import random
import re
import socket
import sys
import time

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile
from support.ceph import KEY, SECRET, free_port, new_bucket, options_for
from support.command import wait_for
from support.remote import Remote, at_rest, random_members, report
from support.server import Fault, Server
from support.shards import members_of, tar_bytes, zip_bytes

import shardaudio as sa
from shardaudio.reading._opener import ShardOpener
from shardaudio.shardlists import expand_urls
from shardaudio.storage._access import Access
from shardaudio.storage._address import Address
from shardaudio.storage.remote import _retry

MEMBERS = random_members(12)
TAR, OTHER_TAR = tar_bytes(MEMBERS), tar_bytes(random_members(12, seed=1))
both = pytest.mark.parametrize("protocol", ["http", "s3"])
pytestmark = pytest.mark.usefixtures("hasty")


@both
def test_every_kind_of_fault_resumes_at_the_byte(protocol):
    faults = [Fault("drop", 70_001), Fault(503), Fault("drop", 99_999), Fault(429)]
    faults += [Fault("drop", 0), Fault("drop", 1), Fault(500), Fault("reset")]
    with Remote(protocol, {"a.tar": TAR}, faults=faults) as remote:
        opener = ShardOpener(Access(remote.options))
        with opener.open(remote.url("a.tar")) as stream:
            assert stream.read() == TAR
        starts = [start for start, _ in itertools.groupby(get.start for get in remote.server.gets)]
        assert starts == [0, 70_001, 170_000, 170_001]
        assert opener.retried.retries >= len(faults) - 1  # aiohttp repeats one request by itself


@both
def test_a_stall_times_out_and_is_resumed(protocol):
    with Remote(protocol, {"a.tar": TAR}, faults=[Fault("stall", 99_999), Fault("stall")]) as r:
        assert members_of(r.dataset("a.tar", timeout=0.33)) == MEMBERS
        assert len(r.server.gets) >= 3


@both
@pytest.mark.parametrize("kind", ["drop", "reset"])
def test_progress_resets_the_budget(protocol, kind, monkeypatch):
    """The transfer fails more often than its budget allows, and no connection lasts 10 kB."""
    monkeypatch.setattr(_retry, "BUDGET_TIMEOUTS", 0)
    with Remote(
        protocol, {"a.tar": TAR}, faults=lambda _: Fault(kind, 9_999), delay=0.02
    ) as remote:
        assert members_of(remote.dataset("a.tar")) == MEMBERS


@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
@pytest.mark.parametrize("etag", [True, False])
@pytest.mark.parametrize("ranges", [True, False])
def test_any_server_survives_drops(ranges, etag, framing):
    for data in (TAR, zip_bytes(MEMBERS)):
        faults = [Fault("drop", after) for after in (200_000, 100, 300_000)]
        behaviour = {"ranges": ranges, "etag": etag, "framing": framing}
        with Remote("http", {"a": data}, faults=faults, **behaviour) as remote:
            assert members_of(remote.dataset("a")) == MEMBERS


@both
@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_counts_retries(protocol, workers):
    shards = {f"{n}.tar": tar_bytes(MEMBERS[n::6]) for n in range(6)}
    faults = [Fault(503), Fault("drop", 100), Fault(429)] * 3
    with Remote(protocol, shards, faults=faults) as remote:
        dataset = remote.dataset("{0..5}.tar", shardshuffle=100)
        loader = sa.WebLoader(dataset, batch_size=None, num_workers=workers)
        assert sorted(members_of(loader)) == MEMBERS
        assert loader.stats["retries"] == len(faults)


@both
def test_random_faults_in_workers_lose_and_repeat_nothing(protocol):
    draw = random.Random(0)

    def faults(request):
        kind = draw.choice(["drop", "drop", "reset", 503, 429, None])
        return kind and Fault(kind, draw.randrange(100_000))

    shards = {f"{n}.tar": tar_bytes(MEMBERS[n::4]) for n in range(3)}
    with Remote(protocol, shards | {"3.tar": zip_bytes(MEMBERS[3::4])}, faults=faults) as remote:
        loader = sa.WebLoader(remote.dataset("{0..3}.tar"), batch_size=None, num_workers=2)
        assert sorted(members_of(loader)) == MEMBERS
        assert sum(request.fault is not None for request in remote.server.requests) > 5


@both
def test_a_pause_outlasts_the_timeout_a_hang_up_and_an_outage(protocol):
    members = random_members(12, 1_000_000)
    with Remote(protocol, {"a.tar": tar_bytes(members)}) as remote:
        samples = iter(remote.dataset("a.tar", timeout=0.33, read_ahead_bytes=1_000_000))
        first = next(samples)
        at_rest(lambda: remote.server.sent)
        remote.server.hang_up()
        time.sleep(0.5)
        assert members_of([first, *samples]) == members
        assert remote.server.gets[-1].start > 0

    with Remote(
        protocol, {"a.tar": TAR}, faults=[Fault("drop", 200_000), *[Fault(503)] * 999]
    ) as r:
        samples = iter(r.dataset("a.tar", timeout=0.33))
        first = next(samples)
        wait_for(lambda: len(r.server.gets) > 40)  # Twice the budget, but nobody waits yet.
        # The outage ends while one of its refusals is still on the way.
        r.server.delay, refused = 0.2, len(r.server.faults)
        wait_for(lambda: len(r.server.faults) < refused)
        r.server.faults.clear()
        assert members_of([first, *samples]) == MEMBERS


def test_retry_after_is_obeyed():
    fault = Fault(429, headers=[("Retry-After", "1")])
    with Remote("http", {"a.tar": TAR}, faults=[fault]) as remote:
        start = time.monotonic()
        assert members_of(remote.dataset("a.tar")) == MEMBERS
        assert time.monotonic() - start >= 1


@pytest.mark.parametrize("replacement", [OTHER_TAR, TAR[:1000]], ids=["same-size", "shorter"])
@pytest.mark.parametrize(
    ("protocol", "ranges", "etag"),
    [("s3", True, True), *[("http", *pair) for pair in itertools.product([True, False], repeat=2)]],
)
def test_a_replaced_object_is_an_error_and_no_mix(protocol, ranges, etag, replacement):
    def faults(request):
        if len(remote.server.gets) <= 1:
            return Fault("drop", 200_000)
        remote.put("a.tar", replacement)
        return None

    with Remote(protocol, {"a.tar": TAR}, faults=faults, ranges=ranges, etag=etag) as remote:
        samples = []
        assert "a.tar" in (text := report(map(samples.append, remote.dataset("a.tar"))))
        assert "replaced" in text
        assert members_of(samples) == MEMBERS[: len(samples)]


def test_without_a_version_or_ranges_every_byte_read_twice_is_compared():
    def faults(request):
        if len(remote.server.gets) <= 1:
            return Fault("drop", 200_000)
        remote.put("a.tar", TAR[:600] + b"other" + TAR[605:])
        return None

    with Remote("http", {"a.tar": TAR}, faults=faults, ranges=False, etag=False) as remote:
        assert "replaced" in report(remote.dataset("a.tar"))


@both
def test_a_range_is_one_retried_request_of_one_version(protocol):
    with Remote(protocol, {"a.tar": TAR, "empty": b""}) as remote:
        address = Address.of(remote.url("a.tar"), remote.options)
        ranges = address.open(version := address.version())
        assert (version.size, len(remote.server.requests)) == (len(TAR), 1)
        for offset, count in [(7, 100_000), (len(TAR) - 5, 9), (len(TAR), 1), (0, 0)]:
            assert ranges.read_at(offset, count) == TAR[offset : offset + count]
        assert len(remote.server.requests) == 3
        remote.server.faults = [Fault(503), Fault("drop", 50)]
        assert ranges.read_at(1000, 100) == TAR[1000:1100]
        assert address.open().read_at(len(TAR) + 5, 1) == b""
        assert Address.of(remote.url("empty"), remote.options).version().size == 0
        assert "empty" in report(remote.dataset("empty"), sa.TruncatedShardError)
        remote.put("a.tar", OTHER_TAR)
        assert "replaced" in report(lambda: ranges.read_at(0, 10))


def test_ranges_of_a_server_without_them_are_right_and_warn():
    with Remote("http", {"a": TAR}, ranges=False, head=False, framing="chunked") as remote:
        address = Address.of(remote.url("a"))
        assert address.version().size == len(TAR)
        with pytest.warns(RuntimeWarning, match="ignores ranges"):
            assert address.open().read_at(100_000, 10) == TAR[100_000:100_010]


def test_refusals_by_ceph_give_the_url_the_status_and_the_fix(caplog):
    caplog.set_level(logging.DEBUG)
    bucket = new_bucket({"a.tar": TAR})
    wrong = bucket.options | {"secret": "not-" + SECRET}
    for url, options, words in [
        (bucket.url("a.tar"), wrong, "403 SignatureDoesNotMatch). Check the credentials"),
        (bucket.url("b.tar"), bucket.options, "404 NoSuchKey). Check"),
        ("s3://no-such-bucket/a.tar", bucket.options, "404 NoSuchBucket"),
        (bucket.url("*.tar"), wrong, "403"),
        (bucket.url("a*.tar"), wrong, "403"),
        (bucket.url("b?.tar"), bucket.options, "matches no file"),
        (f"s3://{bucket.name}", bucket.options, "is a bucket"),
    ]:
        text = report(lambda: list(sa.WebDataset(url, storage_options=options)))  # noqa: B023
        assert url in text
        assert words in text
        assert SECRET not in text + caplog.text


def test_a_signed_url_is_read_and_its_signature_never_shown(caplog):
    caplog.set_level(logging.DEBUG)
    bucket = new_bucket({"a b+é.tar": TAR})
    url = bucket.signed_url("a b+é.tar")
    caplog.clear()
    samples = list(sa.WebDataset(url))
    assert members_of(samples) == MEMBERS
    assert Address.of(url).version().size == len(TAR)
    with Server(
        upstream=bucket.endpoint, faults=[Fault("drop"), Fault("drop"), Fault(503)]
    ) as proxy:
        text = report(sa.WebDataset(url.replace(bucket.endpoint, proxy.url)))
    assert "403" in text
    assert "retrying" in caplog.text
    for secret in (KEY, url.rpartition("=")[2]):
        assert secret not in text + caplog.text + samples[0]["__url__"]


def test_the_aws_variables_and_anonymous_access_work(monkeypatch, tmp_path):
    bucket = new_bucket({"a.tar": TAR})
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"]:
        monkeypatch.delenv(name, raising=False)
    for name in ["AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"]:
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert members_of(sa.WebDataset(bucket.url("*.tar"))) == MEMBERS
    bucket.make_public()
    anonymous = {"s3": {"anon": True, "client_kwargs": {"endpoint_url": bucket.endpoint}}}
    for url in (bucket.url("a.tar"), "simplecache::" + bucket.url("a.tar")):
        assert members_of(sa.WebDataset(url, storage_options=anonymous)) == MEMBERS


@pytest.mark.parametrize("name", ["a.tar", "*.tar", "a*.tar"])
def test_a_wrong_endpoint_is_not_waited_for(name):
    endpoint = f"http://127.0.0.1:{free_port()}"
    options = options_for(endpoint)
    text = report(lambda: list(sa.WebDataset(f"s3://b/{name}", storage_options=options)))
    assert all(word in text for word in [f"s3://b/{name}", endpoint, "Check endpoint_url"])
    assert "cannot be reached" in report(sa.WebDataset(f"{endpoint}/a.tar"))
    assert int(re.search(r"(\d+) attempts", text)[1]) < 10  # An outage would get 1,200.


def test_the_next_epochs_workers_wait_for_a_server_that_the_last_ones_reached():
    with Server({"/a.tar": TAR}) as server:
        samples = sa.WebDataset(f"{server.url}/a.tar", timeout=0.5)
        loader = sa.WebLoader(samples, batch_size=None, num_workers=1)
        assert members_of(loader) == MEMBERS
    assert "A larger timeout= waits longer" in report(loader)


def test_https_to_a_plain_port_is_a_wrong_address():
    with Server({}) as server:
        url = server.url.replace("http", "https") + "/a.tar"
        assert "cannot be reached" in report(sa.WebDataset(url, timeout=0.5))


@both
def test_a_server_that_dies_is_waited_for_and_then_reported(protocol):
    with Remote(protocol, {"a.tar": TAR}, faults=[Fault("stall", 200_000)]) as remote:
        samples = iter(remote.dataset("a.tar", timeout=0.33))
        next(samples)
        remote.server.faults = lambda _: Fault("stall")
    assert "A larger timeout= waits longer" in report(samples)


def test_a_server_that_never_answers_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/a.tar"
        assert "timed out" in report(sa.WebDataset(url, timeout=0.2))


@pytest.mark.parametrize(("url", "package"), [("s3://b/a.tar", "s3fs"), ("http://h/a", "aiohttp")])
def test_a_missing_extra_is_named(url, package, monkeypatch):
    def missing(protocol):
        raise ImportError(package)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in report(sa.WebDataset(url, timeout=1.234))


def test_a_listing_that_fails_in_part_hides_no_shard():
    keys = [f"{folder}/a.tar" for folder in "xyz"]
    failed = set()

    def faults(request):
        is_first_try = "prefix=y%2F" in request.path and "max-keys" not in request.path
        if is_first_try and len(failed) < 2:
            failed.add(id(request))
            return Fault(503)
        return None

    with Remote("s3", dict.fromkeys(keys, b"1"), faults=faults) as remote:
        assert expand_urls(remote.url("*/a.tar"), remote.options) == list(map(remote.url, keys))
        assert len(failed) == 2
        remote.put("zz/a.tar", b"1")
        assert len(expand_urls(remote.url("*/a.tar"), remote.options)) == 4


class Flaky(fsspec.AbstractFileSystem):
    """A filesystem that reads by separate ranges, as most of fsspec's do."""

    data, before_read = TAR, None

    def info(self, path, **kwargs):
        if not path.endswith(".tar"):
            raise FileNotFoundError(path)
        return {"name": path, "size": len(Flaky.data), "type": "file", "etag": hash(Flaky.data)}

    def cat_file(self, path, start=None, end=None, **kwargs):
        Flaky.before_read(start)
        return Flaky.data[start:end]

    def _open(self, path, mode, block_size, **kwargs):
        file = AbstractBufferedFile(self, path, mode, block_size)
        file.cache.fetcher = lambda start, end: self.cat_file(path, start, end)  # for old fsspec
        return file


def test_other_protocols_are_retried_and_pinned_too(monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    calls = itertools.count()

    def fail_in_turns(start):
        if next(calls) % 2:
            raise ConnectionResetError

    monkeypatch.setattr(Flaky, "before_read", fail_in_turns)
    assert members_of(sa.WebDataset("flaky://a.tar")) == MEMBERS
    assert next(calls) > 2
    swap = lambda start: start and monkeypatch.setattr(Flaky, "data", OTHER_TAR)  # noqa: E731
    monkeypatch.setattr(Flaky, "before_read", swap)
    assert "replaced" in report(sa.WebDataset("flaky://a.tar"))


@pytest.mark.parametrize(
    "bad",
    [{"timeout": 0}, {"timeout": "3"}, {"cache_size": "1 GB"}, {"read_ahead_bytes": -1}],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        sa.WebDataset("a.tar", **bad)
