"""Whole groups from a tar in which a sample's members are not neighbours."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ...errors import ShardError
from .._archive import MemberError
from .._groups import Group, check_sample
from .._keys import MemberName, Naming
from .._places import places_of
from ._reader import TarReader


class MemberTable:
    """Where each member of a seekable tar is, by place, from a pass over its headers."""

    def __init__(self, reader: TarReader, naming: Naming) -> None:
        self._reader = reader
        self._naming = naming
        self._offsets = array("q")
        self._fields: set[str] = set()
        self._damage: ShardError | None = None
        places = places_of(self._names())
        self._places = places
        strays = places[places < np.maximum.accumulate(places)]
        self.first_scattered: int | None = int(strays.min()) if len(strays) else None
        """The first place whose members are not neighbours."""

    def _names(self) -> Iterator[MemberName]:
        self._reader.jump(0)
        try:
            for name in self._reader.members(self._naming):
                self._offsets.append(self._reader.header_offset)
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
        group, stored_before = Group(place, None), self._reader.stored_bytes
        for member in members:
            self._reader.jump(self._offsets[member])
            name = self._naming.parse(next(self._reader.names(), "/"))
            if name is None or (group.names and name.key not in (None, group.key)):
                raise ShardError(
                    "its members changed while it was read. Write no shard that is in use, and "
                    "let select_files and rename_files depend on the name alone."
                )
            group.key = group.key or name.key
            group.names.append(name)
            try:
                group.data.append(self._reader.read_checked())
            except MemberError as error:
                group.error = ShardError(*error.args, member=name.path)
        check_sample(group, self._reader.stored_bytes - stored_before)
        return group
