"""Gives files the keys that readers will find again, each key once."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator

from .._problems import Problem, warning
from .._wording import spell
from ..formats._keys import Naming
from ..storage._redact import redact
from ._items import Finding, Item
from ._scratch import as_blob, as_text, scratch_database


def renamed(url: str, key: str) -> Problem:
    """The warning that a file's key is not its name."""
    if url.rpartition("/")[2].startswith("."):
        return warning("renamed", f"its key is {key!r}, since readers pass over hidden files.", url)
    fix = "To keep the dots, pack and read with the key rule last-dot."
    return warning("renamed", f"its key is {key!r}, since a dot would end it. {fix}", url)


def with_unique_keys(findings: Iterable[Finding]) -> Iterator[Finding]:
    """An error takes the place of each item whose key an earlier one has."""
    schema = "CREATE TABLE keys (key BLOB PRIMARY KEY, url BLOB) WITHOUT ROWID"
    with scratch_database(schema) as database:
        for item in findings:
            if isinstance(item, Problem):
                yield item
                continue
            key, url = as_blob(item.key), redact(item.parts[0].url)
            try:
                database.execute("INSERT INTO keys VALUES (?, ?)", (key, as_blob(url)))
            except sqlite3.IntegrityError:
                ((first,),) = database.execute("SELECT url FROM keys WHERE key = ?", (key,))
                option = spell('keys="last-dot"', "--keys last-dot")
                message = (
                    f"its key, {item.key!r}, is also that of {as_text(first)}. Rename one, or keep "
                    f"dots with {option}."
                )
                yield Problem("duplicate-key", message, url)
            else:
                yield item


def as_named(findings: Iterable[Finding], naming: Naming) -> Iterator[Finding]:
    """Apply `select_files` and `rename_files` as a reader would, had the items been packed."""
    sample: Item | None = None
    for item in findings:
        if isinstance(item, Problem):
            yield item
            continue
        for number, part in enumerate(item.parts):
            name = naming.parse(f"{item.key}.{part.field}")
            if name is None or name.key is None:
                continue
            parts = (part._replace(field=name.field),)
            if sample and sample.key == name.key and (number or item.row is None):
                sample = sample._replace(parts=sample.parts + parts)
                continue
            if sample:
                yield sample
            sample = item._replace(key=name.key, parts=parts, span=None if number else item.span)
    if sample:
        yield sample
