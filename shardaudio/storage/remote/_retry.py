"""When to try again, and when to give up."""

from __future__ import annotations

import logging
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from ..._wording import spell
from .._access import TIMEOUT_SECONDS, Access, RetryCount, servers_heard
from .._redact import redact
from ._clients import renew_s3_clients, settings_token
from ._failures import FailureKind, diagnose

T = TypeVar("T")

BUDGET_TIMEOUTS, LEAST_BUDGET_SECONDS = 3, 15.0
FIRST_CONTACT_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 4.0
_LONGEST_ASKED_SECONDS, _ASKED_WAITS = 900, 3

_log = logging.getLogger("shardaudio")
_jitter = random.SystemRandom()  # It draws nothing from the user's seeded generator.


class RetryBudget:
    """How long one transfer may go on failing without progress."""

    def __init__(
        self,
        url: str,
        access: Access,
        retry_count: RetryCount | None = None,
        doing: str = "reading",
    ) -> None:
        self._url = url
        self._doing = doing
        self._access = access
        self._retry_count = retry_count or RetryCount()
        self._has_heard = self._has_renewed = False
        self._failures = self._asked_waits = 0
        self._first_failure = 0.0

    def _server(self) -> str:
        host = self._url.rpartition("://")[2].partition("/")[0]
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return f"{host} {settings_token(self._access)} {redact(endpoint or '')}"

    def progress(self) -> None:
        self._failures = self._asked_waits = 0
        self._has_renewed = False
        if not self._has_heard:
            self._has_heard = True
            servers_heard.add(self._server())

    def pause_after(self, error: Exception, is_awaited: bool = True) -> float:
        """The seconds to wait before the next attempt. It raises if there is to be none.

        `is_awaited` says that somebody has waited since this attempt began. Other work is never
        given up: the outage may be over by the time that it is needed.
        """
        failure = diagnose(error, self._url, self._access.storage_options, self._doing)
        if failure.kind is FailureKind.STALE_KEYS and not (self._has_renewed and is_awaited):
            self._has_renewed = True
            renew_s3_clients()
        elif failure.kind in (FailureKind.PERMANENT, FailureKind.STALE_KEYS):
            raise failure.error from None
        if not self._failures:
            self._first_failure = time.monotonic()
        self._failures += 1
        timeout = self._access.timeout or TIMEOUT_SECONDS
        budget = max(BUDGET_TIMEOUTS * timeout, LEAST_BUDGET_SECONDS)
        advice = spell(" A larger timeout= waits longer.", "")
        if failure.kind is FailureKind.UNCERTAIN and self._server() not in servers_heard:
            budget, advice = FIRST_CONTACT_SECONDS, ""
        if failure.wait_seconds > max(budget, _LONGEST_ASKED_SECONDS):
            wait = f"It asks for a wait of {failure.wait_seconds:,.0f} s. Try again after that."
            failure.error.args = (f"{failure.error.args[0]} {wait}",)
            raise failure.error from None
        self._asked_waits += failure.wait_seconds > 0
        is_owed_a_try = failure.kind is FailureKind.STALE_KEYS or (
            failure.wait_seconds > 0 and self._asked_waits <= _ASKED_WAITS
        )
        spent = time.monotonic() - self._first_failure
        if spent >= budget and is_awaited and not is_owed_a_try:
            attempts = f"{self._failures} attempts in {spent:.0f} s made no progress."
            failure.error.args = (f"{failure.error.args[0]} {attempts}{advice}",)
            raise failure.error from None
        # The first retry is immediate, as its usual cause is a connection that sat idle.
        pause = _FIRST_PAUSE_SECONDS * (2 ** min(self._failures - 1, 16) - 1)
        pause = min(pause, _LONGEST_PAUSE_SECONDS) * _jitter.uniform(0.6, 1)
        pause = max(min(pause, budget - spent if spent < budget else budget), failure.wait_seconds)
        self._retry_count.retries += 1
        level = logging.WARNING if pause > budget else logging.INFO
        _log.log(level, "%s: retrying in %.2f s (%s)", redact(self._url), pause, failure.cause)
        return pause


def retrying(url: str, access: Access, attempt: Callable[[], T], doing: str = "reading") -> T:
    """For blocking work that may be done twice."""
    budget = RetryBudget(url, access, doing=doing)
    while True:
        try:
            result = attempt()
        except Exception as error:
            pause = budget.pause_after(error)
        else:
            budget.progress()
            return result
        time.sleep(pause)
