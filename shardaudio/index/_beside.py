"""The index that lies beside a shard, and what it can still say about that shard."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..errors import ShardNotFoundError, StorageError
from ..storage._address import Address, Version
from ..storage._checked import BadCopyError
from ..storage._redact import redact
from ..storage._urls import INDEX_SUFFIX
from ._build import fingerprint, guard_of
from ._format import ShardIndex

# So many samples' headers are compared. A remote shard takes a request for each.
_LOCAL_PROBES, _REMOTE_PROBES = 64, 3
_REINDEX = "Copy the index again, or run `shardaudio index --overwrite` on a shard that you trust."
_REINDEX_FOREIGN = "Copy the index again, or run `shardaudio index` on a shard that you trust."

DAMAGED_INDEX = (
    "its index is damaged or of a later version, so the shard cannot be checked, and new checksums "
    f"would vouch for any damage in it. {_REINDEX}"
)


def version_beside(shard: Address) -> Version | None:
    """None if no index lies there, or none that we may read."""
    try:
        found = shard.beside(INDEX_SUFFIX).version()
    except StorageError as error:
        is_refused = shard.path is not None or error.status in (400, 401, 403, 405, 410)
        if is_refused or isinstance(error, ShardNotFoundError):
            return None
        raise
    # A link such as /get/7?file=a.tar may give the shard whatever its path says.
    return None if shard.path is None and found == shard.version() else found


def read_beside(shard: Address, version: Version) -> ShardIndex:
    address = shard.beside(INDEX_SUFFIX)
    index = ShardIndex(address.path or address.open(version).read_at(0, version.size))
    index.file.verify()
    return index


def warn_of_lost_checksums(shard: Address, is_damaged: bool) -> None:
    cause = "is damaged or of a later version" if is_damaged else "was made for other contents"
    advice = _REINDEX if is_damaged else _REINDEX_FOREIGN
    warnings.warn(
        f"{redact(shard.url)}: its index {cause}, so any checksums in it no longer protect the "
        f"shard. {advice}",
        stacklevel=2,
    )


def _share_of_same_headers(index: ShardIndex, shard: Address, version: Version) -> float:
    count = min(index.samples, _LOCAL_PROBES if shard.path else _REMOTE_PROBES)
    places = np.linspace(0, index.samples - 1, count).round()
    probed = (index.entry(int(place)).members for place in places)
    members = [member for found in probed for member in (found if shard.path else found[:1])]
    ranges = shard.open(version)
    same = [
        guard_of(ranges, member.extent, index.guard_bytes) == member.guard
        for member in members
        if member.extent.is_located and member.extent.offset <= version.size
    ]
    return sum(same) / len(same) if same else 1.0


def describes(index: ShardIndex, shard: Address, version: Version) -> bool:
    """Whether the shard is the one that was indexed, or a copy of it."""
    origin = index.origin
    is_here, has_stamp = origin.location == shard.location, origin.stamp == version.stamp
    # A copy in another place has another stamp. In the same place, that means a change.
    if origin.size != version.size or (is_here and not has_stamp):
        return False
    if has_stamp and version.stamp and shard.path is None:
        return True  # An ETag is evidence enough. A file's time may be coarse, or set back.
    return origin.fingerprint == fingerprint(shard.open(version), version.size) and (
        is_here or _share_of_same_headers(index, shard, version) == 1
    )


@dataclass(frozen=True)
class Beside:
    """The index that was found beside a shard."""

    index: ShardIndex
    is_current: bool
    """If not, the shard was touched, damaged, cut or appended to. Only the checksums hold."""


def examine_beside(
    shard: Address, on_answer: Callable[[], object] = lambda: None
) -> Beside | Literal["missing", "stale", "damaged", "foreign"]:
    """The index beside a shard, or why there is none to use. Nothing is built or written.

    A stale index held no checksums. A foreign one holds those of other contents. `on_answer` is
    called once it is known whether a file lies there.
    """
    found = version_beside(shard)
    on_answer()
    if found is None:
        return "missing"
    try:
        index, version = read_beside(shard, found), shard.version()
        if describes(index, shard, version):
            return Beside(index, True)
        if not index.checksums:
            return "stale"
        is_akin = _share_of_same_headers(index, shard, version) > 0.5
        return Beside(index, False) if is_akin else "foreign"
    except BadCopyError:
        return "damaged"


def index_beside(shard: Address, on_answer: Callable[[], object] = lambda: None) -> Beside | None:
    """As `examine_beside`, with a warning where checksums may have been lost."""
    found = examine_beside(shard, on_answer)
    if found in ("damaged", "foreign"):
        warn_of_lost_checksums(shard, is_damaged=found == "damaged")
    return found if isinstance(found, Beside) else None


class Checksums:
    """A shard's checksums by offset, for a reader that meets the members in the shard's order."""

    def __init__(self, index: ShardIndex) -> None:
        rows = (
            (member.extent.offset, member.guard, member.extent.crc)
            for entry in index.entries()
            for member in entry.members
            if member.extent.crc is not None
        )
        try:
            table = np.fromiter(rows, np.dtype((np.int64, 3)))
        except BadCopyError:  # It passed `verify`, so it was written wrong, and proves nothing.
            table = np.empty((0, 3), np.int64)
        offsets: NDArray[Any] = table[:, 0]
        self.is_sorted = len(table) == index.members and bool((offsets[:-1] < offsets[1:]).all())
        """Whether the members lie sample by sample, so that each sample's are neighbours."""
        self._offsets, self._guards, self._crcs = table[offsets.argsort()].T.copy()

    def is_damaged(self, offset: int, data: bytes, header: bytes) -> bool:
        """See `Archive.member_identity`. Under another header, it is another member."""
        at = self._offsets.searchsorted(offset)
        return bool(
            at < len(self._offsets)
            and self._offsets[at] == offset
            and self._crcs[at] != zlib.crc32(data)
            and self._guards[at] == zlib.crc32(header)
        )
