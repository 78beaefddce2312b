"""Keys that change during a run, and what S3 means by a 403."""

import gc
import os
import re
import sys

import pytest
from support.ceph import new_bucket
from support.remote import at_rest, random_members, report
from support.server import Fault, Server
from support.shards import members_of, tar_bytes

import shardaudio as sa

MEMBERS = random_members(12, 400_000)
TAR = tar_bytes(MEMBERS)
LISTING = f"""<ListBucketResult><KeyCount>1</KeyCount>
<Contents><Key>a.tar</Key><Size>{len(TAR)}</Size></Contents></ListBucketResult>"""
pytestmark = pytest.mark.usefixtures("hasty")


def refusal(status, code):
    return Fault(status, body=f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode())


class Store(Server):
    """An S3 bucket that takes one key at a time."""

    def __init__(self):
        self.key, self.refusal = "first", refusal(400, "ExpiredToken")
        super().__init__({"/b/a.tar": TAR}, faults=self._check_key)

    def _check_key(self, request):
        key = re.search(r"Credential=(\w+)/", request.headers["Authorization"])[1]
        if key != self.key:
            return self.refusal
        is_listing = re.search(r"list-type=2.*prefix=a?(&|$)", request.path)
        return Fault(200, body=LISTING.encode()) if is_listing else None


@pytest.fixture
def store(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with Store() as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
        yield store


@pytest.fixture(params=["file", "variables", "process"])
def rotate(request, store, monkeypatch, tmp_path):
    """Gives the user a new key, and ends the old one."""

    def rotate(key):
        if request.param == "file":
            lines = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = dummy\n"
            (tmp_path / "credentials").write_text(lines + "aws_session_token = dummy\n")
        elif request.param == "variables":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        else:
            keys = f'{{"Version": 1, "AccessKeyId": "{key}", "SecretAccessKey": "dummy"}}'
            (tmp_path / "keys.json").write_text(keys)
        store.key = key

    if request.param == "process":
        (tmp_path / "config").write_text(
            f"[default]\ncredential_process = cat {tmp_path}/keys.json"
        )
    rotate("first")
    return rotate


@pytest.mark.parametrize(
    "fault", [refusal(400, "ExpiredToken"), refusal(403, "InvalidAccessKeyId")]
)
def test_a_pass_goes_on_with_new_keys(fault, store, rotate, caplog, monkeypatch):
    unraisable, store.refusal = [], fault
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    store.files["/b/a.tar"] = tar_bytes(members := random_members(12, 1_500_000))
    samples = iter(sa.WebDataset("s3://b/a.tar", read_ahead_bytes=1_000_000))
    first = next(samples)
    at_rest(lambda: store.sent)
    rotate("second")
    store.hang_up()
    assert members_of([first, *samples]) == members
    assert "second" in store.gets[-1].headers["Authorization"]
    gc.collect()
    assert (unraisable, caplog.messages) == ([], [])


def test_every_way_of_reading_and_writing_follows_new_keys(store, rotate, tmp_path):
    shards = sa.Shards("s3://b/a.tar", workers=1)

    def write():
        with sa.TarWriter("s3://b/new.tar", overwrite=True) as writer:
            writer.write({"__key__": store.key, "txt": "a"})
        assert store.key.encode() in store.files["/b/new.tar"]
        return MEMBERS

    for number, work in enumerate(
        [
            lambda: members_of(sa.WebDataset("s3://b/a.tar")),
            lambda: members_of(sa.WebDataset("s3://b/a.tar", cache_dir=tmp_path / "cache")),
            lambda: members_of(shards[n] for n in range(12)),
            lambda: members_of(sa.WebDataset("s3://b/*.tar")),
            lambda: members_of(sa.WebDataset("simplecache::s3://b/a.tar")),
            write,
        ]
    ):
        assert work() == MEMBERS
        rotate(f"key{number}")
        assert work() == MEMBERS


def test_a_stream_under_way_outlives_its_client(store, rotate):
    store.files["/b/long.tar"] = tar_bytes(members := random_members(12, 1_500_000))
    samples = iter(sa.WebDataset("s3://b/long.tar", read_ahead_bytes=1_000_000))
    first = next(samples)
    rotate("second")
    assert members_of(sa.WebDataset("s3://b/a.tar")) == MEMBERS
    gc.collect()
    assert members_of([first, *samples]) == members


@pytest.mark.parametrize("cached", [False, True])
def test_expired_keys_with_no_successor_are_named(cached, store, tmp_path):
    options = {"key": "old", "secret": "dummy"}
    cache_dir = tmp_path if cached else None
    text = report(sa.WebDataset("s3://b/a.tar", storage_options=options, cache_dir=cache_dir))
    assert all(words in text for words in ["400 ExpiredToken", "have expired", "credentials file"])
    assert len(store.requests) < 12


def test_an_archived_key_is_no_fault_of_the_credentials(store):
    store.refusal = refusal(403, "InvalidObjectState")
    text = report(sa.WebDataset("s3://b/a.tar", storage_options={"key": "k", "secret": "dummy"}))
    assert "Restore it" in text
    assert "credentials" not in text


def test_a_403_for_a_missing_key_points_at_the_key():
    bucket = new_bucket({"a.tar": TAR})
    bucket.make_public()  # but not its listing
    options = {"anon": True, "endpoint_url": bucket.endpoint}
    text = report(sa.WebDataset(bucket.url("b.tar"), storage_options=options))
    assert "403" in text
    assert "Check the key too" in text
