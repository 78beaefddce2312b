"""hf://, through the real huggingface_hub and a hub on loopback."""

import time

import pytest
from support.hub import ROOT, TOKEN, Hub
from support.remote import random_members, report
from support.server import Fault
from support.shards import members_of, tar_bytes, zip_bytes

import shardaudio as sa

constants = pytest.importorskip("huggingface_hub.constants")

MEMBERS = random_members(12, 400_000)
SHARDS = {f"{n}.tar": tar_bytes(MEMBERS[4 * n : 4 * n + 4]) for n in range(3)}
pytestmark = pytest.mark.usefixtures("hasty")


@pytest.fixture
def hub(monkeypatch):
    # With telemetry on, the library also calls its default endpoint.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    with Hub(dict(SHARDS)) as hub:
        yield hub


def dataset(hub, name, **arguments):
    arguments = {"storage_options": hub.options, "shardshuffle": False} | arguments
    return sa.WebDataset(f"{ROOT}/{name}", **arguments)


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_a_shard_takes_two_requests_to_the_hub_and_none_to_its_api(pack, hub):
    hub.files |= {f"a b/{pack.__name__}-{n}": pack(MEMBERS[4 * n : 4 * n + 4]) for n in range(3)}
    hub.store_faults = [Fault("drop", 70_000), Fault("drop", 70_000)]
    assert members_of(dataset(hub, f"a b/{pack.__name__}-{{0..2}}")) == MEMBERS
    assert len(hub.api_calls) == 1
    assert len(hub.front.requests) <= 1 + 2 * 3 + 2  # A shard's first request may be repeated.
    hub.front.requests.clear()
    assert members_of(dataset(hub, f"a b/{pack.__name__}-{{0..2}}")) == MEMBERS
    assert not hub.api_calls
    assert len(hub.front.requests) <= 2 * 3
    assert not any("authorization" in map(str.lower, r.headers) for r in hub.store.requests)


def test_wildcards_workers_and_the_cache_work(hub, tmp_path):
    samples = dataset(hub, "*.tar", cache_dir=tmp_path)
    listing_calls = len(hub.api_calls)
    loader = sa.WebLoader(samples, batch_size=None, num_workers=2)
    assert sorted(members_of(loader)) == MEMBERS
    assert len(hub.api_calls) <= listing_calls + 2 <= 6
    assert len(hub.front.requests) - len(hub.api_calls) <= 2 * 3
    sent = hub.store.sent
    assert members_of(samples) == MEMBERS
    assert hub.store.sent == sent
    hub.files["0.tar"] = SHARDS["2.tar"]
    assert members_of(samples)[:4] == MEMBERS[8:]


def test_a_cache_of_fsspecs_does_not_list_for_every_read(hub):
    """The shard takes dozens of reads. Opening it takes about nine calls, by fsspec's threads."""
    hub.files["0.tar"] = tar_bytes(members := random_members(12, 1_000_000))
    url, options = f"simplecache::{ROOT}/0.tar", {"hf": hub.options}
    samples = sa.WebDataset(url, storage_options=options, read_ahead_bytes=2_000_000)
    assert members_of(samples) == members
    assert len(hub.api_calls) <= 15


def test_random_access_reuses_a_link_until_it_expires(hub):
    shards = sa.Shards(f"{ROOT}/{{0..2}}.tar", storage_options=hub.options, workers=1)
    hub.front.requests.clear()
    for _ in range(2):
        assert members_of(shards[n] for n in range(12)) == MEMBERS
        hub.expire_links()
    assert 3 <= len(hub.front.requests) <= 2 * 3
    hub.files["0.tar"] = SHARDS["2.tar"]
    assert "replaced" in report(lambda: shards[0], sa.ShardAudioError)


@pytest.mark.parametrize("path", ["/api/", "/datasets/"])
def test_the_hubs_rate_limit_is_waited_out(path, hub, monkeypatch):
    monkeypatch.setattr("shardaudio.storage.remote._retry.BUDGET_TIMEOUTS", 0)
    limits = [Fault(429, headers=[("RateLimit", '"api";r=0;t=2')])]

    def refusal(request):
        is_limited = request.path.startswith(path) and time.monotonic() < start + 1.5
        return limits[0] if is_limited else None

    hub.refusal, start = refusal, time.monotonic()
    assert members_of(dataset(hub, "0.tar")) == MEMBERS[:4]
    assert sum(request.fault is limits[0] for request in hub.front.requests) <= 2


@pytest.mark.parametrize("name", ["0.tar", "*.tar"])
@pytest.mark.parametrize("path", ["/", "/datasets/"])
@pytest.mark.parametrize(("status", "code"), [(403, "GatedRepo"), (401, "GatedRepo"), (403, "")])
def test_a_denial_is_final_and_has_its_status(status, code, path, name, hub):
    fault = Fault(status, headers=[("X-Error-Code", code)])
    hub.refusal = lambda request: fault if request.path.startswith(path) else None
    with pytest.raises(sa.StorageError, match=r"access was denied.*HF_TOKEN") as caught:
        list(dataset(hub, name))
    assert caught.value.status == status
    assert "attempts" not in str(caught.value)
    assert TOKEN not in str(caught.value)


def test_what_is_missing_or_private_is_not_found(hub):
    assert "404 EntryNotFound" in report(dataset(hub, "9.tar"), sa.ShardNotFoundError)
    anonymous = dataset(hub, "0.tar", storage_options=hub.options | {"token": False})
    assert "HF_TOKEN" in report(anonymous, sa.ShardNotFoundError)
