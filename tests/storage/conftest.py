import pytest

from shardaudio.storage.remote import _retry


@pytest.fixture
def hasty(monkeypatch):
    """Shortens the waits between attempts, and the least time before giving up."""
    monkeypatch.setattr(_retry, "_FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr(_retry, "_LONGEST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(_retry, "LEAST_BUDGET_SECONDS", 1.0)
    monkeypatch.setattr(_retry, "FIRST_CONTACT_SECONDS", 0.1)
    _retry.servers_heard.clear()
