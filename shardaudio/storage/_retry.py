"""When to try again, and when to give up."""

from __future__ import annotations

import logging
import random
import time
from dataclasses import dataclass

from ._access import TIMEOUT_SECONDS, Access
from ._clients import settings_token
from ._failures import Outlook, diagnose
from ._redact import redact

PATIENCE_TIMEOUTS, LEAST_PATIENCE_SECONDS = 3, 15.0
FIRST_CONTACT_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 4.0

_log = logging.getLogger("shardaudio")
_jitter = random.SystemRandom()  # It draws nothing from the user's seeded generator.
servers_heard: set[str] = set()
"""Silence from one of these is an outage, and from any other a wrong address."""


@dataclass
class RetryCount:
    retries: int = 0


class Patience:
    """The retry budget of one transfer: a time without progress."""

    def __init__(self, url: str, access: Access, tally: RetryCount | None = None) -> None:
        self._url = url
        self._access = access
        self._tally = tally or RetryCount()
        self._has_heard = False
        self._failures = 0
        self._first_failure = 0.0

    def _server(self) -> str:
        host = self._url.rpartition("://")[2].partition("/")[0]
        return f"{host} {settings_token(self._access)}"

    def progress(self) -> None:
        self._failures = 0
        if not self._has_heard:
            self._has_heard = True
            servers_heard.add(self._server())

    def pause_after(self, error: Exception, is_awaited: bool = True) -> float:
        """The seconds to wait before the next attempt. It raises if there is to be none.

        `is_awaited` says that somebody has waited since this attempt began. Other work is never
        given up: the outage may be over by the time that it is needed.
        """
        failure = diagnose(error, self._url, self._access.storage_options)
        if failure.outlook is Outlook.FINAL:
            raise failure.error from None
        if not self._failures:
            self._first_failure = time.monotonic()
        self._failures += 1
        timeout = self._access.timeout or TIMEOUT_SECONDS
        budget = max(PATIENCE_TIMEOUTS * timeout, LEAST_PATIENCE_SECONDS)
        advice = " A larger timeout= waits longer."
        if failure.outlook is Outlook.DOUBTFUL and self._server() not in servers_heard:
            budget, advice = FIRST_CONTACT_SECONDS, ""
        spent = time.monotonic() - self._first_failure
        if spent >= budget and is_awaited:
            attempts = f"{self._failures} attempts in {spent:.0f} s made no progress."
            failure.error.args = (f"{failure.error.args[0]} {attempts}{advice}",)
            raise failure.error from None
        # The first retry is immediate, as its usual cause is a connection that sat idle.
        pause = _FIRST_PAUSE_SECONDS * (2 ** min(self._failures - 1, 16) - 1)
        pause = min(pause, _LONGEST_PAUSE_SECONDS) * _jitter.uniform(0.6, 1)
        pause = min(max(pause, failure.wait_seconds), budget - spent if spent < budget else budget)
        self._tally.retries += 1
        _log.info("%s: retrying in %.2f s (%s)", redact(self._url), pause, failure.cause)
        return pause
