"""What retries leave behind for the loader, which passes it between its workers."""

from dataclasses import dataclass

servers_heard: set[str] = set()
"""Servers that have answered. Silence from one is an outage, and from any other a wrong address."""


@dataclass
class RetryCount:
    retries: int = 0
