"""HTTP as servers really speak it: redirects, proxies, weak versions, uploads and waits."""

import base64
import email.utils
import logging
import os
import subprocess
import time

import pytest
from support.ceph import free_port, new_bucket
from support.remote import Remote, random_members, report
from support.server import Fault, Server
from support.shards import members_of, tar_bytes, zip_bytes

import shardaudio as sa
from shardaudio.storage import _access
from shardaudio.storage._access import Access
from shardaudio.storage.remote import _retry
from shardaudio.storage.remote._failures import HttpStatusError

MEMBERS, OTHER_MEMBERS = random_members(12), random_members(12, seed=1)
TAR, OTHER_TAR = tar_bytes(MEMBERS), tar_bytes(OTHER_MEMBERS)
DATE = ("Last-Modified", "Wed, 01 May 2024 10:00:00 GMT")
pytestmark = pytest.mark.usefixtures("hasty")


def redirect(location, status=302):
    return Fault(status, headers=[("Location", location)])


@pytest.mark.parametrize(
    "target",
    [
        "/a.tar?disposition=inline%3B+filename*%3DUTF-8%27%27a.tar%3B&Signature=x~y%2Fz%7E__",
        "/b%2Fc%3A%7e/%28a%29.tar?key=%41&empty=&a=%2b",
        "/a[1]|b.tar?filter[x]={y}^",
    ],
)
def test_a_signed_url_is_sent_as_curl_sends_it(target, tmp_path):
    def refuse_others(request):
        return None if request.path == target else Fault(403)

    with (
        Server({target: TAR}, faults=refuse_others) as store,
        Server({}, faults=lambda r: r.path == "/a" and redirect(store.url + target)) as front,
    ):
        url = f"{front.url}/a"
        assert subprocess.check_output(["curl", "-fsL", "--noproxy", "*", url]) == TAR
        assert members_of(sa.WebDataset(url)) == MEMBERS
        assert members_of(sa.WebDataset(url, cache_dir=tmp_path)) == MEMBERS
        assert members_of(sa.WebDataset(f"simplecache::{url}")) == MEMBERS
        assert members_of([sa.Shards(url, workers=1)[3]]) == MEMBERS[3:4]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_relative_redirect_with_a_space_is_followed_and_resumed(status):
    drops = [Fault("drop", 70_000)]

    def faults(request):
        if request.path == "/x/y/a.tar":
            return redirect("../b c%2B.tar?s=%2F", status)
        return drops.pop() if drops and "?" in request.path else None

    with Server({"/x/b%20c%2B.tar?s=%2F": TAR}, faults=faults) as server:
        assert members_of(sa.WebDataset(f"{server.url}/x/y/a.tar")) == MEMBERS
        assert server.gets[-1].start == 70_000


def test_credentials_do_not_follow_a_redirect_to_another_server():
    with (
        Server({"/a.tar": TAR}) as store,
        Server({}, faults=lambda request: redirect(store.url + request.path)) as front,
    ):
        options = {"headers": {"Authorization": "Bearer dummy"}}
        assert members_of(sa.WebDataset(f"{front.url}/a.tar", storage_options=options)) == MEMBERS
        assert members_of(sa.WebDataset(front.url.replace("//", "//u:p%40@") + "/a.tar")) == MEMBERS
    sent = {request.headers["Authorization"] for request in front.requests}
    assert sent == {"Bearer dummy", "Basic " + base64.b64encode(b"u:p@").decode()}
    assert not any("Authorization" in request.headers for request in store.requests)


def test_a_redirect_in_a_circle_is_an_error_at_once():
    with Server({}, faults=lambda request: redirect(request.path)) as server:
        assert "TooManyRedirects" in report(sa.WebDataset(f"{server.url}/a.tar"))


@pytest.fixture
def proxied(monkeypatch):
    """A server, and a proxy that has other contents for its URLs."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Server({"/a.tar": OTHER_TAR}) as origin, Server({f"{origin.url}/a.tar": TAR}) as proxy:
        yield origin, proxy


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_reads_and_writes_go_through_the_proxy(variable, proxied, monkeypatch):
    origin, proxy = proxied
    monkeypatch.setenv(variable, proxy.url.removeprefix("http://"))
    assert members_of(sa.WebDataset(f"{origin.url}/a.tar")) == MEMBERS
    with sa.TarWriter(f"{origin.url}/b.tar") as writer:
        writer.write({"__key__": "a", "txt": "b"})
    assert f"{origin.url}/b.tar" in proxy.files
    assert not origin.requests


@pytest.mark.parametrize(
    ("no_proxy", "is_direct"),
    [
        *[(text, True) for text in ["127.0.0.1", "*", "a.test, 127.0.0.0/8", "127.0.0.1:{}"]],
        *[(text, False) for text in ["", "a.test,10.0.0.0/8", "127.0.0.1:1"]],
    ],
)
def test_no_proxy_names_the_exceptions(no_proxy, is_direct, proxied, monkeypatch):
    origin, proxy = proxied
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", no_proxy.format(origin.server_port))
    expected = OTHER_MEMBERS if is_direct else MEMBERS
    assert members_of(sa.WebDataset(f"{origin.url}/a.tar")) == expected


def test_the_proxy_is_chosen_anew_after_a_redirect(proxied, monkeypatch):
    origin, proxy = proxied
    with Server({}, faults=lambda request: redirect(origin.url + request.path)) as front:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", f"127.0.0.1:{front.server_port}")
        assert members_of(sa.WebDataset(f"{front.url}/a.tar")) == MEMBERS


def test_options_come_before_the_variables(proxied, monkeypatch):
    origin, proxy = proxied
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    url, direct = f"{origin.url}/a.tar", {"client_kwargs": {"trust_env": False}}
    assert "http_proxy" in report(sa.WebDataset(url))
    assert members_of(sa.WebDataset(url, storage_options={"proxy": proxy.url})) == MEMBERS
    assert members_of(sa.WebDataset(url, storage_options=direct)) == OTHER_MEMBERS


@pytest.mark.parametrize(("scheme", "status"), [("http", 407), ("https", 407), ("https", 403)])
def test_a_proxys_refusal_names_it_and_not_its_password(scheme, status, proxied, monkeypatch):
    origin, proxy = proxied
    proxy.faults = lambda _: Fault(status)
    monkeypatch.setenv(f"{scheme}_proxy", proxy.url.replace("//", "//user:dummy-password@"))
    text = report(sa.WebDataset(origin.url.replace("http", scheme) + "/a.tar"))
    assert f"the proxy answered {status}" in text
    assert "dummy-password" not in text
    login = base64.b64encode(b"user:dummy-password").decode()
    assert proxy.requests[0].headers["Proxy-Authorization"] == f"Basic {login}"


def test_the_proxys_password_does_not_reach_the_server(proxied, monkeypatch):
    origin, proxy = proxied
    proxy.faults = lambda request: redirect(store.url + "/a.tar")
    with Server({"/a.tar": TAR}) as store:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//user:dummy-password@"))
        monkeypatch.setenv("no_proxy", f"127.0.0.1:{store.server_port}")
        assert members_of(sa.WebDataset(f"{origin.url}/a.tar")) == MEMBERS
    assert not any("Proxy-Authorization" in request.headers for request in store.requests)


def test_s3_goes_through_the_proxy_too(proxied, monkeypatch):
    origin, proxy = proxied
    proxy.files[f"{origin.url}/bucket/a.tar"] = TAR
    monkeypatch.setenv("http_proxy", proxy.url)
    options = {"endpoint_url": origin.url, "key": "dummy", "secret": "dummy"}
    assert members_of(sa.WebDataset("s3://bucket/a.tar", storage_options=options)) == MEMBERS


def weak(request):
    return [("ETag", 'W/"1"'), DATE]


def changed_around(data, offset):
    """The same in the 10 kB before `offset`, and another on both sides of them."""
    other = bytearray(data)
    other[offset - 12_000] ^= 1
    other[offset + 100] ^= 1
    return bytes(other)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("version", "replacement"),
    [(weak, OTHER_TAR), (weak, changed_around(TAR, 180_000)), (lambda _: [DATE], OTHER_TAR)],
    ids=["weak", "weak, small changes", "time alone"],
)
def test_only_a_strong_etag_is_trusted_to_join_ranges(version, replacement, cached, tmp_path):
    def faults(request):
        if request.method == "HEAD" or request.headers.get("Range") == "bytes=0-0":
            return None
        if not any(get.fault for get in server.gets):
            return Fault("drop", 180_000)
        server.files["/a.tar"] = replacement
        return None

    with Server({"/a.tar": TAR}, faults=faults, etag=version) as server:
        samples = []
        dataset = sa.WebDataset(f"{server.url}/a.tar", cache_dir=tmp_path if cached else None)
        assert "replaced" in report(map(samples.append, dataset))
    assert members_of(samples) == MEMBERS[: len(samples)]


def test_the_pieces_of_a_large_blend_are_not_joined_under_a_weak_etag(monkeypatch):
    monkeypatch.setattr(_access, "MOST_STREAMS", 1)  # so that no shard has a stream

    def replace_after_one_piece(request):
        if len(server.gets) > 1:
            server.files["/a.tar"] = OTHER_TAR

    with Server({"/a.tar": TAR}, faults=replace_after_one_piece, etag=weak) as server:
        samples, dataset = [], sa.WebDataset(f"{server.url}/a.tar", read_ahead_bytes=800_000)
        assert "replaced" in report(map(samples.append, dataset))
        assert members_of(samples) == MEMBERS[: len(samples)]
        assert members_of(dataset) == OTHER_MEMBERS


VERSIONS = {
    "weak": weak,
    "weak unless a range": lambda r: [("ETag", '"1"' if r.start else 'W/"1"')],
    "HEAD says nothing": lambda r: [("ETag", '"1"')] * (r.method == "GET"),
    "HEAD has a time": lambda r: [DATE] + [("ETag", '"1"')] * (r.method == "GET"),
    "GET has a time": lambda r: [DATE] + [("ETag", '"1"')] * (r.method == "HEAD"),
    "ranges have no ETag": lambda r: [DATE] + [("ETag", '"1"')] * (r.start == 0),
}


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
@pytest.mark.parametrize("version", VERSIONS)
def test_an_unchanged_object_is_read_however_its_version_is_stated(version, pack, tmp_path):
    with Server({"/a": pack(MEMBERS)}, etag=VERSIONS[version]) as server:
        url = f"{server.url}/a"
        for cache_dir in (None, tmp_path):
            server.faults = [Fault("drop", after) for after in (200_000, 100, 300_000, 9_000)]
            assert members_of(sa.WebDataset(url, cache_dir=cache_dir)) == MEMBERS
        before = server.sent
        assert members_of(sa.WebDataset(url, cache_dir=tmp_path)) == MEMBERS
        assert server.sent - before <= 1
        shards = sa.Shards(url, workers=1)
        assert members_of(shards[n] for n in range(len(shards))) == MEMBERS


def test_a_change_is_noticed_where_only_get_has_an_etag(tmp_path):
    def version(request):
        etag = f'"{hash(server.files["/a.tar"])}"'
        return [DATE] + [("ETag", etag)] * (request.method == "GET")

    with Server({"/a.tar": TAR}, etag=version) as server:
        dataset = sa.WebDataset(f"{server.url}/a.tar", cache_dir=tmp_path)
        shards = sa.Shards(f"{server.url}/a.tar", workers=1)
        assert members_of(dataset) == MEMBERS
        server.files["/a.tar"] = OTHER_TAR
        assert members_of(dataset) == OTHER_MEMBERS
        assert "replaced" in report(lambda: shards[0], sa.ShardAudioError)


def test_random_access_notices_other_members_under_the_same_weak_etag():
    with Server({"/a.tar": TAR}, etag=weak) as server:
        shards = sa.Shards(f"{server.url}/a.tar", workers=1)
        server.files["/a.tar"] = tar_bytes(MEMBERS[::-1])
        assert "replaced" in report(lambda: shards[2], sa.ShardError)


def write_members(writer):
    with writer:
        for name, data in MEMBERS:
            writer.write({"__key__": name.removesuffix(".bin"), "bin": data})


def test_shards_are_written_by_put_with_their_length_and_the_users_headers():
    options = {"headers": {"Authorization": "Bearer dummy"}}
    with Server({}) as server:
        pattern = f"{server.url}/%d.tar"
        write_members(sa.ShardWriter(pattern, maxcount=6, storage_options=options, verbose=0))
        assert all(r.headers["Authorization"] == "Bearer dummy" for r in server.requests)
        assert sorted(server.files) == ["/0.tar", "/0.tar.saidx", "/1.tar", "/1.tar.saidx"]
        assert members_of(sa.WebDataset(server.url + "/{0..1}.tar", shardshuffle=False)) == MEMBERS
        with sa.TarWriter(pattern % 0, overwrite=True, index=False) as writer:
            writer.write({"__key__": "a", "txt": "b"})
        assert "/0.tar.saidx" not in server.files


def test_an_upload_outlasts_faults_and_redirects():
    faults = [Fault(503), Fault("reset"), redirect("/b.tar?s=%7E", 307)]

    def on_put(request):
        return faults.pop(0) if faults and request.method == "PUT" else None

    with Server({}, faults=on_put) as server:
        write_members(sa.TarWriter(f"{server.url}/a.tar", index=False))
        assert members_of(sa.WebDataset(f"{server.url}/b.tar?s=%7E")) == MEMBERS


@pytest.mark.parametrize("fault", [Fault(403), Fault(405), redirect("/login", 303)], ids=str)
def test_an_upload_that_is_not_taken_is_an_error(fault):
    with Server({"/login": b"Log in"}, faults=lambda r: r.method == "PUT" and fault) as server:
        assert str(fault.kind) in report(lambda: write_members(sa.TarWriter(f"{server.url}/a.tar")))


def test_a_shard_is_written_to_a_url_that_ceph_signed():
    bucket = new_bucket()
    url = bucket.signed_url("a b.tar", "put_object")
    write_members(sa.TarWriter(url, overwrite=True, index=False))
    assert members_of(sa.WebDataset(bucket.signed_url("a b.tar"))) == MEMBERS


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_retry_after_beyond_the_budget_is_waited_out(protocol, caplog, monkeypatch):
    monkeypatch.setattr(_retry, "BUDGET_TIMEOUTS", 0)

    def faults(request):
        times.append(time.monotonic())
        return None if times[1:] else Fault(429, headers=[("Retry-After", "2")])

    times = []
    with Remote(protocol, {"a.tar": TAR}) as remote:
        remote.server.faults = lambda r: faults(r) if r.path.endswith(".tar") else None
        assert members_of(remote.dataset("a.tar")) == MEMBERS
    assert times[1] - times[0] >= 2
    assert [r.levelno for r in caplog.records if "retrying" in r.message] == [logging.WARNING]


def test_retry_after_may_be_minutes_or_a_date():
    date = email.utils.formatdate(time.time() + 300, usegmt=True)
    for value in ["300", date]:
        patience = _retry.RetryBudget("http://host/a.tar", Access())
        pause = patience.pause_after(HttpStatusError(503, {"retry-after": value}))
        assert pause == pytest.approx(300, abs=30)


def test_a_wait_of_hours_is_reported_at_once():
    with Server({}, faults=lambda _: Fault(429, headers=[("Retry-After", "7200")])) as server:
        assert "a wait of 7,200 s" in report(sa.WebDataset(f"{server.url}/a.tar"))
        assert len(server.gets) == 1
