"""Groups: runs of neighbouring members that share a key.

A tar does not say how many members a group has. So a group is let out only when something shows
that it is whole: a member with another key, or the end of the archive.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from posixpath import basename

from .._limits import DECOMPRESSED_BYTES, ORDINARY_RATIO, check_ratio
from ..errors import ShardAudioError, ShardError, TruncatedShardError
from ._archive import Archive, MemberError
from ._keys import MemberName, Naming
from ._places import places_of

_BYTES_PER_MEMBER = 512  # Even an empty one takes memory.


@dataclass(slots=True)
class Group:
    place: int
    """Its number within the shard."""
    key: str | None
    names: list[MemberName] = field(default_factory=list)
    data: list[bytes] = field(default_factory=list)
    """Empty if the group was not wanted."""
    error: ShardError | None = None
    """Why a member could not be read."""
    offset: int | None = None
    """Where its first header starts, if a reader can jump there and find it whole."""


def read_groups(
    archive: Archive, naming: Naming, is_wanted: Callable[[int], bool], first_place: int = 0
) -> Iterator[Group]:
    group: Group | None = None
    wanted, parse, read = False, naming.parse, archive.read
    key, place, size, safe_size, stored_before = None, first_place, 0, 0, 0
    try:
        for path in archive.names(lambda paths: bring_together(paths, naming)):
            name = parse(path)
            if name is None:
                continue
            if group is None or (name.key != key and name.key is not None):
                if group is not None:
                    yield group
                    place += 1
                key = name.key
                group = Group(place, key, [], [], None, archive.header_offset)
                wanted, size, stored_before = is_wanted(place), 0, archive.stored_bytes
                safe_size = DECOMPRESSED_BYTES.value
            group.names.append(name)
            if wanted:
                try:
                    group.data.append(data := read())
                except MemberError as error:
                    group.error = ShardError(*error.args, member=error.member)
                    continue
                if (size := size + _BYTES_PER_MEMBER + len(data)) > safe_size:
                    safe_size = check_sample(group, archive.stored_bytes - stored_before)
    except ShardAudioError as error:
        if group is not None and _is_whole(group, archive, naming, error):
            yield group
        elif group is not None and group.key is not None:
            error.args = (*error.args, f"Sample {group.key!r} may lack members and is left out.")
        raise
    if group is not None:
        yield group


def check_sample(group: Group, stored_size: int) -> int:
    """A sample is held whole, so members that are each within the limit may not add up past it.

    Links to one member hold the same object, and count as stored once. Returns the size to which
    the sample may grow without another check.
    """
    overhead = _BYTES_PER_MEMBER * len(group.data)
    distinct = {id(data): len(data) for data in group.data}
    stored_size = min(stored_size, overhead + sum(distinct.values()))
    try:
        check_ratio("its sample", overhead + sum(map(len, group.data)), stored_size, ShardError)
    except ShardError as error:
        error.member = group.names[-1].path
        raise
    return ORDINARY_RATIO * stored_size


def _is_whole(group: Group, archive: Archive, naming: Naming, error: ShardAudioError) -> bool:
    if archive.has_ended:
        return True
    names = [name for name in map(naming.parse, archive.next_names) if name and name.key]
    if group.key is None:
        return False
    if isinstance(error, TruncatedShardError):
        # A cut header may lack the folder, so compare without it.
        return any(basename(name.key or "") != basename(group.key) for name in names)
    # In a damaged header the key itself may be the damage. A field that repeats is a second sign.
    fields = {name.field for name in group.names}
    if any(name.key == group.key and name.field not in fields for name in names):
        return False
    return any(name.key != group.key and name.field in fields for name in names)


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
        place, (index, kind) = places.data[member], members[member]
        if place != latest or kind in fields:
            groups.append([])
            latest, fields = place, set()
        groups[-1].append(index)
        fields.add(kind)
    return groups
