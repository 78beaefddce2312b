"""Refuses keys and fields that would not read back as they were written."""

from __future__ import annotations

import re
from collections.abc import Collection

from .._wording import spell
from ..errors import SampleError
from ..formats._keys import Naming

ADDED_BY_READERS = ("__key__", "__url__", "__local_path__", "__offset__", "__speed__")
SHARD_NUMBER = re.compile(r"%(0\d+)?d(?![a-z])")
"""Where a pattern for writing, such as "train-%06d.tar", has the shard's number."""
_ESCAPES = re.compile(r"^[/\\]|^[A-Za-z]:[/\\]|(^|[/\\])\.\.[/\\]")


def check_names(key: object, fields: Collection[str], naming: Naming) -> None:
    if not isinstance(key, str):
        raise SampleError(f"a sample's __key__ must be a string, not {key!r}. Pass it through str.")
    if not fields:
        raise SampleError(f"the sample {key!r} has no fields, so it would be lost. Give it one.")
    if len({field.lower() for field in fields}) < len(fields):
        raise SampleError(
            f"the sample {key!r} has fields that differ only in letter case, which readers ignore: "
            f"{sorted(fields)}. Rename one."
        )
    for field in fields:
        if problem := _problem(key, field, naming):
            raise SampleError(problem, member=f"{key}.{field}")


def _problem(key: str, field: str, naming: Naming) -> str | None:
    path = f"{key}.{field}"
    if _ESCAPES.search(path):
        return "it would be extracted outside the target folder. Use a relative key without '..'."
    if not field or "/" in field or re.search("[\0\ud800-\udc7f\udd00-\udfff]", path):
        return "its field is empty or holds a slash, or its name holds a NUL or a lone surrogate."
    if field.lower() in ADDED_BY_READERS:
        return "readers set that field themselves. Rename it."
    name = naming.parse(path)
    if name is None:
        return "readers pass over hidden files, side files and __x__ folders. Use another key."
    if name.key == key:
        return None
    option = spell('keys="last-dot"', "--keys last-dot")
    fix = (
        f"Replace the dots in the key, or pass {option} to both the writer and the reader."
        if naming.keys == "first-dot"
        else "Replace the dots in the field."
    )
    return f"it would read back with the key {name.key!r} and the field {name.field!r}. {fix}"


class KeysSeen:
    """The keys of one shard."""

    def __init__(self) -> None:
        self._fields_by_key: dict[str, frozenset[str]] = {}
        self._field_sets: dict[frozenset[str], frozenset[str]] = {}
        self._last: str | None = None

    def __contains__(self, key: str) -> bool:
        return key in self._fields_by_key

    def allows(self, key: str, fields: Collection[str]) -> bool:
        """A key that repeats reads as two samples if they lie apart and have the same fields."""
        earlier = self._fields_by_key.get(key)
        return earlier is None or (key != self._last and earlier == set(map(str.lower, fields)))

    def add(self, key: str, fields: Collection[str]) -> None:
        if not self.allows(key, fields):
            raise SampleError(
                f"the key {key!r} is a duplicate in this shard, and readers would merge or refuse "
                "the two samples. Give each sample its own key, and write all its fields at once."
            )
        names = frozenset(map(str.lower, fields))
        self._fields_by_key[key], self._last = self._field_sets.setdefault(names, names), key
