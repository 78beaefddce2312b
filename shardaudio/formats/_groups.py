"""A group is the members of one sample, before they become a dict."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._limits import ORDINARY_RATIO, check_ratio
from ..errors import ShardError
from ._keys import MemberName, Naming
from ._places import places_of

BYTES_PER_MEMBER = 512  # Even an empty one takes memory.


@dataclass(slots=True)
class Group:
    place: int
    """Its number within the shard."""
    key: str | None
    names: list[MemberName] = field(default_factory=list)
    data: list[Any] = field(default_factory=list)
    """Bytes, but for a row's `meta`. Empty if the group was not wanted."""
    error: ShardError | None = None
    """Why a member could not be read."""
    offset: int = 0
    """The second part of its mark."""


def check_sample(group: Group, stored_size: int) -> int:
    """A sample is held whole, so members that are each within the limit may not add up past it.

    Links to one member hold the same object, and count as stored once. Returns the size to which
    the sample may grow without another check.
    """
    overhead = BYTES_PER_MEMBER * len(group.data)
    distinct = {id(data): len(data) for data in group.data}
    stored_size = min(stored_size, overhead + sum(distinct.values()))
    try:
        check_ratio("its sample", overhead + sum(map(len, group.data)), stored_size, ShardError)
    except ShardError as error:
        error.member = group.names[-1].path
        raise
    return ORDINARY_RATIO * stored_size


def samples_among(names: Sequence[MemberName], naming: Naming) -> list[list[int]]:
    """As `bring_together`, for what `Archive.members` gave."""
    if names and names[0].place is not None:
        return [[*run] for _, run in itertools.groupby(range(len(names)), lambda n: names[n].place)]
    return bring_together([name.path for name in names], naming)


def bring_together(paths: Sequence[str], naming: Naming) -> list[list[int]]:
    """The indices of each sample's members. A duplicate starts a list of its own."""
    members: list[tuple[int, str]] = []

    def names() -> Iterator[MemberName]:
        for index, path in enumerate(paths):
            if name := naming.parse(path):
                members.append((index, sys.intern(name.field)))
                yield name

    places = places_of(names())
    groups: list[list[int]] = []
    latest, fields = -1, set[str]()
    for member in places.argsort(kind="stable").data:
        place = places.data[member]
        index, kind = members[member]
        if place != latest or kind in fields:
            groups.append([])
            latest, fields = place, set()
        groups[-1].append(index)
        fields.add(kind)
    return groups
