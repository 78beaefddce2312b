"""Reads a shard's samples: all from some point on, or a chosen few."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import cast

from ..errors import ShardError
from ..index._beside import Checksums
from ..index._lookup import IndexLookup
from ..storage._address import Address
from ..storage._local_file import LocalFile, local_file_of
from ..storage._stream import BUFFER_BYTES
from ._archive import Archive
from ._detect import open_archive
from ._groups import Group, read_groups
from ._keys import Naming
from ._samples import START, Mark, Sample, build_sample, refuse_returning_keys, returning_key_error
from .tar._archive import TarArchive
from .tar._header import BLOCK
from .tar._plain import BURST_BYTES, plain_samples
from .tar._survey import Survey
from .tar._unsorted import Plan, indexed_groups, shows_strays

Results = Iterator[tuple[Mark, Sample | ShardError]]
_IsWanted = Callable[[int], bool]
_SHORT_BUFFER_BYTES, _LARGE_SAMPLE_BYTES, _LONG_BUFFER_BYTES = 1 << 13, 1 << 16, 1 << 18


def read_shard(
    stream: io.BufferedReader,
    naming: Naming,
    origin: Mapping[str, str],
    *,
    address: Address | IndexLookup | None = None,
    start: Mark = START,
    is_wanted: _IsWanted = lambda place: True,
) -> Results:
    """Yield each wanted sample from `start` on, and each fault that costs no more than one sample.

    A fault that ends the shard is raised. `origin` holds `__url__` and the like.
    """
    with open_archive(stream) as archive:
        shard = _Shard(stream, archive, naming, address)
        start = yield from shard.plain_samples(origin, start, is_wanted)
        for group in shard.groups(start, is_wanted):
            mark = _mark_of(group)
            for result in build_sample(group, origin):
                yield mark, result


def pick_samples(
    stream: io.BufferedReader,
    naming: Naming,
    origin: Mapping[str, str],
    marks: Iterable[Mark],
    *,
    address: Address | IndexLookup | None = None,
) -> Results:
    """Yield just these samples, in order of place."""
    offsets = dict(sorted(marks))
    if not offsets:
        return
    with open_archive(stream) as archive:
        groups = _Shard(stream, archive, naming, address).chosen_groups(offsets)
        for place in offsets:
            group = next((group for group in groups if group.place == place), None)
            if group is None:
                raise ShardError(
                    f"it has no sample number {place:,}, so it is not the shard that was read "
                    "before. Restore it, or start without the saved state."
                )
            for result in build_sample(group, origin):
                yield _mark_of(group), result


def whole_groups(
    stream: io.BufferedReader, naming: Naming, address: Address | None = None
) -> Iterator[Group]:
    """For callers that make samples themselves. A key that returns is left to them."""
    with open_archive(stream) as archive:
        yield from _Shard(stream, archive, naming, address).groups(START, lambda _: True, False)


def _mark_of(group: Group) -> Mark:
    return group.place, 0 if group.offset is None else group.offset // BLOCK + 1


class _Shard:
    """Chooses how to get whole groups from an archive. Every way gives the same places."""

    def __init__(
        self,
        stream: io.BufferedReader,
        archive: Archive,
        naming: Naming,
        address: Address | IndexLookup | None,
    ) -> None:
        self._file = local_file_of(stream)
        self._archive = archive
        self._naming = naming
        self._lookup = self._beside = self._tar = None
        if isinstance(archive, TarArchive) and not archive.is_compressed:
            self._tar = archive if archive.can_seek else None
            self._lookup = IndexLookup(address) if isinstance(address, Address) else address
            beside = self._lookup.result() if self._lookup else None
            if beside and beside.index.checksums:
                archive.is_damaged = Checksums(beside.index).is_damaged
            # An index costs memory or a descriptor, so it is kept only if it must lead the way.
            if beside and not self._file and shows_strays(beside.index, naming):
                self._beside = beside

    def plain_samples(
        self, origin: Mapping[str, str], start: Mark, is_wanted: _IsWanted
    ) -> Generator[tuple[Mark, Sample], None, Mark]:
        """Those from `start` on to which a short cut leads. Returns the mark of the next."""
        tar, naming, can_jump = self._tar, self._naming, start[1] or not start[0]
        if not (tar and can_jump and self._file and naming.is_plain):
            return start
        fields = self._survey.regular_fields(is_resuming=start[1] > 0)
        if not fields and self._survey.may_key_return():
            return start
        buffer_bytes = self._file.buffer_bytes(BUFFER_BYTES) if fields else self._buffer_bytes()
        burst_bytes = self._file.buffer_bytes(BURST_BYTES)
        with tar.buffering(buffer_bytes) as stream:
            samples = plain_samples(
                stream, naming, origin, start, is_wanted, fields, tar.is_damaged, burst_bytes
            )
            return (yield from samples)

    def groups(self, start: Mark, is_wanted: _IsWanted, refuses: bool = True) -> Iterator[Group]:
        def is_due(place: int) -> bool:
            return place >= start[0] and is_wanted(place)

        wanted = is_due if start[0] else is_wanted
        if self._tar and self._file:
            return self._local_groups(self._tar, start, wanted)
        if self._lookup and self._beside:
            index, address = self._beside.index, self._lookup.address
            # Damage makes an index look stale. If it has every checksum, it is safe to follow.
            if self._beside.is_current or (
                index.checksums == index.members and index.origin.size == address.version().size
            ):
                return indexed_groups(index, address.open(), self._naming, wanted)
        runs = self._runs(start, wanted)
        is_tar = isinstance(self._archive, TarArchive)
        return refuse_returning_keys(runs) if is_tar and refuses else runs

    def chosen_groups(self, offsets: dict[int, int]) -> Iterator[Group]:
        if not (self._tar and all(offsets.values())):
            yield from self.groups((min(offsets), 0), offsets.__contains__)
            return
        for mark in offsets.items():
            yield from itertools.islice(self._runs(mark, lambda place: True), 1)

    def _runs(self, start: Mark, is_wanted: _IsWanted) -> Iterator[Group]:
        """Groups of neighbours: from `start` if it can be jumped to, else from the first."""
        if not self._tar:
            return read_groups(self._archive, self._naming, is_wanted)
        place, offset = start
        self._tar.jump(max(offset - 1, 0) * BLOCK)
        return read_groups(self._tar, self._naming, is_wanted, place if offset else 0)

    @functools.cached_property
    def _survey(self) -> Survey:
        return Survey(cast(LocalFile, self._file), self._naming)

    def _buffer_bytes(self) -> int:
        """Large members are read past a small buffer, with one copy less."""
        is_dense = self._survey.bytes_per_sample() < _LARGE_SAMPLE_BYTES
        wanted = _LONG_BUFFER_BYTES if is_dense else _SHORT_BUFFER_BYTES
        return cast(LocalFile, self._file).buffer_bytes(wanted)

    def _local_groups(self, tar: TarArchive, start: Mark, is_wanted: _IsWanted) -> Iterator[Group]:
        survey, is_resuming = self._survey, start[1] > 0
        # A later mark without an offset comes from a tar that proved to be unsorted.
        if (is_resuming or not start[0]) and (fields := survey.regular_fields(is_resuming)):
            for group in self._runs(start, is_wanted):
                if {name.field for name in group.names} != fields:
                    start = _mark_of(group)
                    break
                yield group
            else:
                return
        may_return = survey.may_key_return()
        with tar.buffering(_SHORT_BUFFER_BYTES if may_return else self._buffer_bytes()):
            plan = Plan(tar, self._naming) if may_return else None
            if plan is None or plan.first_scattered is None:
                yield from self._runs(start, is_wanted)
            elif start[1] and plan.first_scattered < start[0]:
                stray = next(plan.groups(lambda place: place == plan.first_scattered))
                raise returning_key_error(stray.names[-1])
            else:
                yield from plan.groups(lambda place: place >= start[0] and is_wanted(place))
