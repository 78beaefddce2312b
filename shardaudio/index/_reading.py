"""Reads a shard of any format, with the help of the index beside it.

The index gives checksums. It also says whether each sample's members are neighbours, and where
they are if not.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..formats._archive import Archive
from ..formats._detect import open_archive
from ..formats._groups import Group
from ..formats._keys import Naming
from ..formats._samples import (
    START,
    IsWanted,
    LanePart,
    Mark,
    Results,
    picked_samples,
    samples_of,
    wanted_from,
)
from ..storage._address import Address
from ..storage._redact import redact
from ._beside import Beside, Checksums
from ._lookup import IndexLookup
from ._scattered import indexed_groups, is_scattered


def read_shard(
    stream: io.BufferedReader,
    naming: Naming,
    origin: Mapping[str, str],
    *,
    address: Address | IndexLookup | None = None,
    start: Mark = START,
    is_wanted: IsWanted = lambda place: True,
    lane: LanePart | None = None,
) -> Results:
    """Yield each wanted sample from `start` on, and each fault that costs no more than one sample.

    A fault that ends the shard is raised. `origin` holds `__url__` and the like. `address` is the
    shard's, and serves to find its index. With `lane`, the format may choose its own part.
    """
    with open_archive(stream, origin.get("__url__", "")) as archive:
        if lane is not None:
            archive.take_part(lane)
        if follow_index := consult_index(archive, address, naming):
            yield from samples_of(follow_index(wanted_from(start, is_wanted)), origin)
        else:
            yield from archive.read_span(naming, origin, start, is_wanted)


def pick_samples(
    stream: io.BufferedReader,
    naming: Naming,
    origin: Mapping[str, str],
    marks: Iterable[Mark],
    *,
    address: Address | IndexLookup | None = None,
) -> Results:
    """Like `read_shard`, for just the samples with these marks, in order of place."""
    offsets = dict(sorted(marks))
    if not offsets:
        return
    chosen = list(offsets.items())
    with open_archive(stream, origin.get("__url__", "")) as archive:
        follow_index = consult_index(archive, address, naming)
        if follow_index and not (archive.can_seek and all(offsets.values())):
            yield from picked_samples(follow_index(offsets.__contains__), chosen, origin)
        else:
            yield from archive.pick(naming, origin, chosen)


def whole_groups(
    stream: io.BufferedReader, naming: Naming, address: Address | None = None
) -> Iterator[Group]:
    """For callers that make samples themselves. A key that returns is left to them."""
    with open_archive(stream, redact(address.url) if address else "") as archive:
        if follow_index := consult_index(archive, address, naming):
            yield from follow_index(lambda place: True)
        else:
            yield from archive.groups(naming, START, lambda place: True)


def use_checksums(archive: Archive, beside: Beside | None) -> Checksums | None:
    """Have `archive.read_checked` hold members against the index's checksums, if it has any."""
    if beside is None or not beside.index.checksums or not archive.uses_index:
        return None
    checksums = Checksums(beside.index)
    archive.is_damaged = checksums.is_damaged
    return checksums


def consult_index(
    archive: Archive, address: Address | IndexLookup | None, naming: Naming
) -> Callable[[IsWanted], Iterator[Group]] | None:
    """Tell the archive what its index knows.

    Returns a function that reads groups by the index, if only that can give whole samples.
    Otherwise the index is let go, since it costs memory or a descriptor.
    """
    if address is None or not archive.uses_index:
        return None
    lookup = IndexLookup(address) if isinstance(address, Address) else address
    beside = lookup.result()
    if beside is None:
        return None
    index, shard = beside.index, lookup.address
    checksums = use_checksums(archive, beside)
    if checksums is not None and checksums.is_sorted and beside.is_current:
        if naming.is_plain and naming.keys == index.origin.keys and index.is_listed_right:
            archive.sorted_samples = index.samples
        return None
    if archive.regroups or not is_scattered(index, naming):
        return None
    # Damage makes an index look stale. If it has every checksum, it is safe to follow.
    if beside.is_current or (
        index.checksums == index.members and index.origin.size == shard.version().size
    ):
        return functools.partial(indexed_groups, index, shard.open(), naming)
    return None
