"""From groups of members to sample dicts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..errors import ShardError
from ._groups import Group
from ._keys import MemberName

Sample = dict[str, Any]
Mark = tuple[int, int]
"""Where a sample is, in any stream of the same shard: its place, which is its number there, and an
offset. That is the number of its first tar block, from 1, or 0 if it must be found by its place."""
START: Mark = (0, 0)


def build_samples(
    groups: Iterable[Group], origin: Mapping[str, str]
) -> Iterator[tuple[int, Sample | ShardError]]:
    """Yield each sample with its place, and each fault that costs no more than one sample.

    `origin` holds `__url__` and the like.
    """
    for group in refuse_returning_keys(groups):
        for result in build_sample(group, origin):
            yield group.place, result


def refuse_returning_keys(groups: Iterable[Group]) -> Iterator[Group]:
    fields_by_key: dict[int, frozenset[str]] = {}
    field_sets: dict[frozenset[str], frozenset[str]] = {}
    for group in groups:
        fields = frozenset([name.field for name in group.names])
        earlier = fields_by_key.get(hash(group.key))
        if earlier is not None and earlier.isdisjoint(fields):
            raise returning_key_error(group.names[0])
        fields_by_key[hash(group.key)] = field_sets.setdefault(fields, fields)
        yield group


def returning_key_error(name: MemberName) -> ShardError:
    return ShardError(
        f"the key {name.key!r} returns after other keys, so its members are not neighbours, and "
        "the samples already read from this shard are suspect: they may lack members. Pack it "
        "again in sorted order (tar --sort=name), or read it as a plain tar, from a local disk or "
        "with an index beside it (shardaudio index).",
        member=name.path,
    )


def build_sample(group: Group, origin: Mapping[str, str]) -> list[Sample | ShardError]:
    """The group's faults, and then its sample if it has one."""
    if group.error is not None:
        return [group.error]
    if not group.data:
        return []
    sample: Sample = {"__key__": group.key, **origin}
    results: list[Sample | ShardError] = [sample]
    data = iter(group.data)
    for name in group.names:
        value, field = next(data), name.field
        if field in sample:
            results.insert(-1, duplicate_error(name.path, field))
        else:
            sample[field] = value
    return results


def duplicate_error(path: str, field: str) -> ShardError:
    return ShardError(
        f"it is a duplicate: its sample already has the field {field!r}. "
        "Pack the shard again with one of them removed or renamed.",
        member=path,
    )
