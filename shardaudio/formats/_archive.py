"""What a shard format is: a subclass of `Archive`, listed in `_detect.FORMATS`.

A shard holds *members*, which are named files such as "a.flac". Members whose names share a *key*,
here "a", form a sample. A sample's *place* is its number within the shard, and its *mark* is that
place with whatever helps the format to jump there.

A format has to say three things: whether a file is its own (`recognizes`), which members there are
(`names`), and what the current one holds (`read`). From those, this class makes the two operations
that the rest of the library uses, `read_span` and `pick`. A format may then go faster:

    groups    to jump to a mark, and to skip unwanted samples without reading them
    locate    to let `Shards` read a member straight from its bytes in the file
    take_part to give the lanes that share a shard a stretch each, and not every n-th sample
    move_to   to let `Shards` keep it open, if it cannot `locate`
"""

from __future__ import annotations

import contextlib
import functools
import io
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from .._limits import DECOMPRESSED_BYTES
from ..errors import ShardAudioError, ShardError
from ..storage._stream import positioned
from ._extent import CRC_MISMATCH, Extent
from ._groups import BYTES_PER_MEMBER, Group, bring_together, check_sample
from ._keys import MemberName, Naming
from ._samples import (
    IsWanted,
    LanePart,
    Mark,
    Results,
    picked_samples,
    refuse_returning_keys,
    samples_of,
    wanted_from,
)

Arrange = Callable[[Sequence[str]], list[list[int]]]
"""Given all names, returns the indices of those to visit, sample by sample."""
IsDamaged = Callable[[int, bytes, bytes], bool]
"""Holds a member against the checksums of an index, given its offset, its data and its header."""

NO_MEMORY = "it does not fit in the memory that is left. Leave it out with select_files."


class MemberError(ShardError):
    """One member cannot be read. The rest of the archive can."""


class LinkError(MemberError):
    """A link does not lead to a file that can be reached."""


def in_stored_order(names: Sequence[str]) -> list[list[int]]:
    """An `Arrange` that visits every member where it lies."""
    return [list(range(len(names)))]


class Archive(ABC):
    """An open shard, with a cursor that moves from member to member."""

    can_seek = True
    """Whether a member can be reached without reading those before it."""
    uses_index = True
    """Whether an index has anything to add to reading in order, such as checksums."""
    regroups = False
    """Whether `groups` brings together the members of a sample that are not neighbours."""
    guard_bytes = 0
    """So many bytes before the data that `locate` gives are the member's header."""
    stored_bytes = 0
    """The bytes of the shard that the members read so far came out of, to bound unpacking."""

    url = ""
    """Set from outside, and without credentials."""
    is_damaged: IsDamaged | None = None
    """Set from outside, if the shard's index has checksums."""
    sorted_samples: int | None = None
    """Set from outside, if the index shows that each sample's members are neighbours: how many."""

    member_number, member_path = 0, ""
    """Of the current member. A `groups` that jumps must keep the numbers of a whole pass."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream

    @staticmethod
    @abstractmethod
    def recognizes(head: bytes) -> bool:
        """Whether a file is of this format, by its first 512 bytes."""

    @abstractmethod
    def names(self, arrange: Arrange) -> Iterator[str]:
        """Move from member to member, and yield each name.

        A format that knows all names beforehand may follow `arrange`. Others ignore it.
        """

    @abstractmethod
    def read(self) -> bytes:
        """The current member's data. It is called at most once for each name.

        Raise `MemberError` if only this member is lost, and `ShardError` if the rest is too.
        """

    def locate(self) -> Extent | None:
        """Where the current member's bytes lie in the file.

        A format gives None for all its members if only `read` can get them.
        """
        return None

    def rows(self) -> Iterator[dict[str, Any]] | None:
        """If the file is a table, its rows as labels: without audio, and as JSON gives them."""
        return None

    def take_part(self, lane: LanePart) -> None:
        """Other lanes read this shard too, so nothing has been fetched ahead yet.

        By default they take its samples in turn, as `is_wanted` says, and each passes over it all.
        """
        if lane.after is None and (raw := positioned(self.stream)):
            raw.read_whole()

    def move_to(self, stream: IO[bytes]) -> bool:
        """Go on with another stream of the same file. False if it has to be opened anew."""
        return False

    def drop_buffers(self) -> None:  # noqa: B027
        """It is kept for `move_to`, but other shards are read meanwhile."""

    @classmethod
    @contextlib.contextmanager
    def open(cls, stream: io.BufferedReader, head: bytes) -> Iterator[Archive]:
        """Make an instance on a stream that can seek and is at its start.

        `head` has been read from `stream`. A one-way stream is copied to a temporary file.
        """
        if stream.seekable():
            stream.seek(0)
            yield cls(stream)
            return
        with tempfile.TemporaryFile() as copy:
            copy.write(head)
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield cls(copy)

    def read_span(
        self, naming: Naming, origin: Mapping[str, str], start: Mark, is_wanted: IsWanted
    ) -> Results:
        """Yield each wanted sample from `start` on, and each fault that costs only one sample.

        A fault that ends the shard is raised. `origin` holds `__url__` and the like.
        """
        return samples_of(self._whole_groups(naming, start, is_wanted), origin)

    def pick(self, naming: Naming, origin: Mapping[str, str], marks: Sequence[Mark]) -> Results:
        """Yield just the samples with these marks, which are sorted and at least one."""
        places = {place for place, _ in marks}
        groups = self._whole_groups(naming, (marks[0][0], 0), places.__contains__)
        return picked_samples(groups, marks, origin)

    def pick_indexed(self, naming: Naming, mark: Mark) -> Results:
        """One sample for `Shards`. Its index has kept `mark_offset`, and vouches for the file."""
        return self.pick(naming, {}, [mark])

    def groups(self, naming: Naming, start: Mark, is_wanted: IsWanted) -> Iterator[Group]:
        """Each sample's members, with data if it is wanted and not before `start`."""
        return self.neighbours(naming, wanted_from(start, is_wanted))

    def _whole_groups(self, naming: Naming, start: Mark, is_wanted: IsWanted) -> Iterator[Group]:
        groups = self.groups(naming, start, is_wanted)
        return groups if self.regroups else refuse_returning_keys(groups)

    def walk(self, arrange: Arrange) -> Iterator[str]:
        """Like `names`, and it keeps track of the current member, for `read_checked`."""
        for number, path in enumerate(self.names(arrange)):
            self.member_number, self.member_path = number, path
            yield path

    def members(self, naming: Naming) -> Iterator[MemberName]:
        """Like `walk`, for the members that `naming` keeps, with their keys and fields."""
        parse, arrange = naming.parse, functools.partial(bring_together, naming=naming)
        for number, path in enumerate(self.names(arrange)):
            self.member_number, self.member_path = number, path
            if name := parse(path):
                yield name

    def read_checked(self) -> bytes:
        """Like `read`, with a check against the index, if there is one."""
        data = self.read()
        if self.is_damaged is not None:
            offset, header = self.member_identity()
            if self.is_damaged(offset, data, header):
                raise MemberError(CRC_MISMATCH, member=self.member_path)
        return data

    def member_identity(self) -> tuple[int, bytes]:
        """What the index knows the current member by.

        With `locate`, that is its offset and its header. Without, it is its number and its name.
        """
        extent = self.locate()
        if extent is None:
            return self.member_number, self.member_path.encode("utf-8", "surrogatepass")
        position = self.stream.tell()
        self.stream.seek(extent.offset - self.guard_bytes)
        header = self.stream.read(self.guard_bytes)
        self.stream.seek(position)
        return extent.offset, header

    def mark_offset(self) -> int:
        """For the mark of a sample that starts here: a number for `groups` to jump by, or 0."""
        return 0

    def neighbours(self, naming: Naming, is_wanted: IsWanted, place: int = 0) -> Iterator[Group]:
        """The groups of neighbouring members from the cursor on. The first has this `place`.

        A group is given only once something shows that it is whole: another key, or the end.
        """
        read = self.read if self.is_damaged is None else self.read_checked
        group: Group | None = None
        wanted, size, safe_size, stored_before = False, 0, 0, 0
        try:
            for name in self.members(naming):
                if group is None or (name.key != group.key and name.key is not None):
                    if group is not None:
                        yield group
                        place += 1
                    group = Group(place, name.key, [], [], None, self.mark_offset())
                    wanted, stored_before = is_wanted(place), self.stored_bytes
                    size, safe_size = 0, DECOMPRESSED_BYTES.value
                group.names.append(name)
                if not wanted:
                    continue
                try:
                    data = read()
                except MemberError as error:
                    group.error = ShardError(*error.args, member=error.member or name.path)
                    continue
                group.data.append(data)
                size += BYTES_PER_MEMBER + len(data)
                if size > safe_size:
                    safe_size = check_sample(group, self.stored_bytes - stored_before)
        except ShardAudioError as error:
            if group is not None and self.is_whole_despite(error, group, naming):
                yield group
            elif group is not None and group.key is not None:
                note = f"Sample {group.key!r} may lack members and is left out."
                error.args = (*error.args, note)
            raise
        if group is not None:
            yield group

    def is_whole_despite(self, error: ShardAudioError, group: Group, naming: Naming) -> bool:
        """Whether the last group before an error that ends the shard surely has all its members."""
        return False

    def differs_from(
        self, listed: Sequence[tuple[str, Extent]], naming: Naming, is_remote: bool
    ) -> bool:
        """Whether the members are others than those that an index lists as "key.field"."""
        names = map(naming.parse, self.names(in_stored_order))
        found = {f"{name.key}.{name.field}" for name in names if name}
        return found != {path for path, _ in listed}
