"""What the tar and zip readers have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from ..errors import ShardError
from ._extent import Extent

Arrange = Callable[[Sequence[str]], list[list[int]]]
"""Given all names, returns the indices of those to visit, group by group."""

NO_MEMORY = "it does not fit in the memory that is left. Leave it out with select_files."


class MemberError(ShardError):
    """One member cannot be read. The rest of the archive can."""


class LinkError(MemberError):
    """A link does not lead to a file that can be reached."""


class Archive(ABC):
    """A cursor over an archive's files. Only data that links lead to is kept."""

    guard_bytes: int
    """So many bytes before any member's data belong to its header."""
    header_offset: int | None = None
    """In a tar, where the current file's headers start."""
    stored_bytes = 0
    """The bytes of the shard that all members read so far have come out of."""
    has_ended = False
    """After a failure: the last member had been passed."""
    next_names: Sequence[str] = ()
    """After a failure in a header: what the name of its member may have been."""

    @abstractmethod
    def names(self, arrange: Arrange) -> Iterator[str]:
        """Move from file to file. An archive that is read as a stream ignores `arrange`."""

    @abstractmethod
    def read(self) -> bytes:
        """The current file's data. Call it at most once for each name."""

    @abstractmethod
    def locate(self) -> Extent:
        """Where the current file's data lies in the shard."""
