import itertools
import os
import time
import types

import pytest
from hypothesis import HealthCheck, settings

from shardaudio.audio._backend import available_backends

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_skipped = []


@pytest.fixture(params=available_backends())
def backend(request, monkeypatch):
    monkeypatch.setenv("SHARDAUDIO_BACKEND", request.param)
    return request.param


@pytest.fixture(params=[name for name in available_backends() if name != "soundfile"])
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("SHARDAUDIO_BACKEND", request.param)
    return request.param


@pytest.fixture
def hasty(monkeypatch):
    """Short pauses, and a clock for retries that moves 0.05 s with each failure and else stands.

    So a transfer gives up after 20 failures for each second of its budget, on any machine.
    """
    from shardaudio.storage.remote import _retry

    clock = types.SimpleNamespace(monotonic=itertools.count(0, 0.05).__next__, sleep=time.sleep)
    monkeypatch.setattr(_retry, "time", clock)
    monkeypatch.setattr(_retry, "_FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr(_retry, "_LONGEST_PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(_retry, "LEAST_BUDGET_SECONDS", 1.0)
    monkeypatch.setattr(_retry, "FIRST_CONTACT_SECONDS", 0.3)
    _retry.servers_heard.clear()


@pytest.fixture(scope="session", autouse=True)
def _no_writing_to_home(tmp_path_factory):
    os.environ["SHARDAUDIO_INDEX_DIR"] = str(tmp_path_factory.mktemp("indexes"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from support.shards import write_corpus

    return write_corpus(tmp_path_factory.mktemp("corpus"), [9, 5, 12, 7, 7])


def pytest_runtest_logreport(report):
    if report.skipped:
        _skipped.append(report.nodeid)


pytest_collectreport = pytest_runtest_logreport  # A whole file may skip.


def pytest_sessionfinish(session):
    if _skipped and os.environ.get("SHARDAUDIO_TEST_NO_SKIPS"):
        print(f"\n{len(_skipped)} tests skipped, and SHARDAUDIO_TEST_NO_SKIPS forbids that")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
