"""From groups of members to sample dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import ShardError
from ._groups import Group
from ._keys import MemberName

Sample = dict[str, Any]
Mark = tuple[int, int]
"""Where a sample is, in any stream of the same shard: its place, which is its number there, and an
offset that lets its format jump to it. With the offset 0, it must be found by its place."""
START: Mark = (0, 0)
IsWanted = Callable[[int], bool]
"""Says by a sample's place whether to read it."""
Results = Iterator[tuple[Mark, Sample | ShardError]]
"""Samples, and the faults that cost no more than one sample."""
Division = tuple[int, int, int]
"""What was left of a shard from a place on was divided: that place, a part's number, and of how
many."""


class LanePart(NamedTuple):
    """For a lane that shares its shard with others."""

    divisions: Sequence[Division]
    """Each divides the part that the one before it gave."""
    after: int | None
    """After a resume, the last place that was read. Its sample is wanted once more."""


def wanted_from(start: Mark, is_wanted: IsWanted) -> IsWanted:
    """`is_wanted`, without the samples before `start`."""
    first = start[0]
    return (lambda place: place >= first and is_wanted(place)) if first else is_wanted


def samples_of(groups: Iterable[Group], origin: Mapping[str, str]) -> Results:
    """`origin` holds `__url__` and the like."""
    for group in groups:
        for result in _build_sample(group, origin):
            yield (group.place, group.offset), result


def picked_samples(
    groups: Iterator[Group], marks: Sequence[Mark], origin: Mapping[str, str]
) -> Results:
    """The samples with these sorted marks. No group is taken after the last of them."""
    for place, _ in marks:
        group = next((group for group in groups if group.place == place), None)
        if group is None:
            raise missing_sample_error(place)
        yield from samples_of([group], origin)


def missing_sample_error(place: int) -> ShardError:
    return ShardError(
        f"it has no sample number {place:,}, so it is not the shard that was read before. Restore "
        "it, or start without the saved state."
    )


def refuse_returning_keys(groups: Iterable[Group]) -> Iterator[Group]:
    """Raise an error at a group that holds the rest of an earlier sample."""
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


def _build_sample(group: Group, origin: Mapping[str, str]) -> list[Sample | ShardError]:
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
