"""Gives files the keys that readers will find again, each key once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .._problems import Problem, warning
from ..formats._keys import KeyRule
from ..storage._redact import redact
from ._items import Item


def readable_key(stem: str, keys: KeyRule | None) -> str:
    """Readers pass over a name that starts with a dot, and by default end a key at its first."""
    folder, slash, base = stem.rpartition("/")
    if keys == "last-dot":
        return folder + slash + base.lstrip(".").rjust(len(base), "_")
    return folder + slash + base.replace(".", "_")


def renamed(url: str, key: str) -> Problem:
    """The warning that a file's key is not its name."""
    if url.rpartition("/")[2].startswith("."):
        return warning("renamed", f"its key is {key!r}, since readers pass over hidden files.", url)
    fix = "To keep the dots, pack and read with the key rule last-dot."
    return warning("renamed", f"its key is {key!r}, since a dot would end it. {fix}", url)


def with_unique_keys(items: Iterable[Item], problems: list[Problem]) -> Iterator[Item]:
    """Leave out each item whose key an earlier one has, and add an error to `problems`."""
    first_urls: dict[str, str] = {}
    for item in items:
        url = item.parts[0].url
        if item.key in first_urls:
            message = (
                f"its key, {item.key!r}, is also that of {redact(first_urls[item.key])}. Rename "
                "one, or keep dots with --keys last-dot."
            )
            problems.append(Problem("duplicate-key", message, redact(url)))
        else:
            first_urls[item.key] = url
            yield item
