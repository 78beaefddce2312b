"""Whole samples from a stream whose members lie scattered, by following its index."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from ..errors import ShardError
from ..formats._extent import Extent, Prefetched, check_together, read_member
from ..formats._groups import Group
from ..formats._keys import Naming
from ..formats._samples import IsWanted
from ..storage._checked import BadCopyError
from ..storage._ranges import Ranges
from ._format import ShardIndex
from ._outdated import lacks_members

_BATCH_BYTES = 16 << 20
_BATCH_SAMPLES = 256


def is_scattered(index: ShardIndex, naming: Naming) -> bool:
    """Whether the index groups members as `naming` would, and some that are not neighbours."""
    if index.origin.keys != naming.keys or naming.rename_files or naming.keep_keyless:
        return False
    extents = (member.extent for entry in index.entries() for member in entry.members)
    offsets = (extent.offset for extent in extents if extent.is_located)
    try:
        return any(first >= second for first, second in itertools.pairwise(offsets))
    except BadCopyError:
        return False


_Located = tuple[Group, list[Extent]]


def indexed_groups(
    index: ShardIndex, ranges: Ranges, naming: Naming, is_wanted: IsWanted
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
