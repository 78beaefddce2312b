"""Whole groups from a tar in which a sample's members are not neighbours."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ...errors import ShardError
from ...index._format import ShardIndex
from ...index._outdated import lacks_members
from ...storage._checked import BadCopyError
from ...storage._ranges import Ranges
from .._archive import MemberError
from .._extent import Extent, Prefetched, check_together, read_member
from .._groups import Group, check_sample
from .._keys import MemberName, Naming
from .._places import places_of
from ._archive import TarArchive

_BATCH_BYTES = 16 << 20
_BATCH_SAMPLES = 256


class Plan:
    """Where each member of a seekable tar is, by place, from a pass over its headers."""

    def __init__(self, archive: TarArchive, naming: Naming) -> None:
        self._archive = archive
        self._naming = naming
        self._offsets = array("q")
        self._fields: set[str] = set()
        self._damage: ShardError | None = None
        self._places = places = places_of(self._names())
        strays = places[places < np.maximum.accumulate(places)]
        self.first_scattered: int | None = int(strays.min()) if len(strays) else None
        """The first place whose members are not neighbours."""

    def _names(self) -> Iterator[MemberName]:
        self._archive.jump(0)
        try:
            for path in self._archive.names():
                if name := self._naming.parse(path):
                    self._offsets.append(self._archive.header_offset or 0)
                    self._fields.add(name.field)
                    yield name
        except ShardError as error:
            self._damage = error

    def groups(self, is_wanted: Callable[[int], bool]) -> Iterator[Group]:
        """Any sample may have lost members to damage. Then only those with every field come."""
        order = np.argsort(self._places, kind="stable")
        left_out = 0
        for place, members in itertools.groupby(order.data, self._places.data.__getitem__):
            if not is_wanted(place):
                continue
            try:
                group = self._read(place, members)
            except ShardError:
                if self._damage is None:
                    raise
                group = Group(place, None)
            if self._damage and not self._fields <= {"", *(name.field for name in group.names)}:
                left_out += 1
            else:
                yield group
        if self._damage:
            if left_out:
                note = (
                    f"It is not sorted, so {left_out:,} samples may lack members and are left out."
                )
                self._damage.args = (*self._damage.args, note)
            raise self._damage

    def _read(self, place: int, members: Iterable[int]) -> Group:
        group, stored_before = Group(place, None), self._archive.stored_bytes
        for member in members:
            self._archive.jump(self._offsets[member])
            name = self._naming.parse(next(self._archive.names(), "/"))
            if name is None or (group.names and name.key not in (None, group.key)):
                raise ShardError(
                    "its members changed while it was read. Write no shard that is in use, and "
                    "let select_files and rename_files depend on the name alone."
                )
            group.key = group.key or name.key
            group.names.append(name)
            try:
                group.data.append(self._archive.read())
            except MemberError as error:
                group.error = ShardError(*error.args, member=name.path)
        check_sample(group, self._archive.stored_bytes - stored_before)
        return group


def shows_strays(index: ShardIndex, naming: Naming) -> bool:
    """Whether the index groups members as `naming` would, and some that are not neighbours."""
    if index.origin.keys != naming.keys or naming.rename_files or naming.keep_keyless:
        return False
    offsets = (member.extent.offset for entry in index.entries() for member in entry.members)
    try:
        return any(a >= b for a, b in itertools.pairwise(offsets))
    except BadCopyError:
        return False


_Located = tuple[Group, list[Extent]]


def indexed_groups(
    index: ShardIndex, ranges: Ranges, naming: Naming, is_wanted: Callable[[int], bool]
) -> Iterator[Group]:
    """Members are fetched for many samples at a time, so that neighbours share a request."""
    if not index.is_listed_right and lacks_members(index, ranges, is_remote=True):
        raise ShardError(
            "its index is from an earlier release, which left out a member with an unknown type "
            "flag. Run `shardaudio index` on it again."
        )
    batch: list[_Located] = []
    size = 0
    for group, extents in _locate(index, naming):
        if is_wanted(group.place):
            batch.append((group, extents))
            size += sum(extent.size for extent in extents)
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_SAMPLES:
            yield from _fetch(batch, ranges)
            batch, size = [], 0
    yield from _fetch(batch, ranges)


def _locate(index: ShardIndex, naming: Naming) -> Iterator[_Located]:
    place = 0
    try:
        for key, members in index.entries():
            named = [(naming.parse(f"{key}.{member.field}"), member.extent) for member in members]
            if names := [name for name, _ in named if name]:
                yield Group(place, key, names), [extent for name, extent in named if name]
                place += 1
    except BadCopyError:
        raise ShardError("its index is damaged. Run `shardaudio index` on it again.") from None


def _fetch(batch: list[_Located], ranges: Ranges) -> Iterator[Group]:
    spans = [(each.offset, each.offset + each.size) for _, extents in batch for each in extents]
    # Links have the extent of their target, and share its data.
    read = functools.cache(functools.partial(read_member, Prefetched(ranges, spans)))
    for group, extents in batch:
        check_together(extents)
        for name, extent in zip(group.names, extents, strict=True):
            try:
                group.data.append(read(extent))
            except ShardError as error:
                group.error = type(error)(*error.args, member=name.path)
        yield group
