"""The two uses of the fast scan: to tell whether a local tar is sorted, and to read one that is.

Here "sorted" means that no key returns after other keys. Only all the names can show that, so
they are scanned before the first sample, however slow the disk is.
"""

from __future__ import annotations

import contextlib
import time
from array import array
from collections.abc import Generator, Iterator, Mapping

import numpy as np

from ..._limits import MEMBER_BYTES
from ...errors import ShardError
from ...storage._local import LocalFile
from .._compression import STEP_BYTES
from .._keys import Naming
from .._samples import IsWanted, Mark, Sample
from ._header import BLOCK, offset_of
from ._reader import TarReader
from ._scan import scan

_NAMES_READ_BYTES = 1 << 17
_READER_BUFFER_BYTES = 1 << 13
# Copying a member empties the processor's cache. Later steps are faster if that pauses.
_BURST_SAMPLES, _BURST_BYTES = 32, 1 << 20
_SETTLED_NANOSECONDS = 2e9  # A file that is written again sooner may keep its time.
_MOST_REMEMBERED = 1 << 16

_sorted_files: dict[tuple[object, ...], int] = {}
"""Those that this process has scanned before, with their counts of samples."""


def count_if_sorted(reader: TarReader, file: LocalFile, naming: Naming) -> int | None:
    """About how many samples there are, or None if a key may return. It moves the cursor."""
    status = file.status
    identity = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns, naming.keys
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
    may_remember = is_settled and naming.rename_files is None
    if may_remember and identity in _sorted_files:
        return _sorted_files[identity]

    found = array("q")
    try:
        for paths in _all_paths(reader, file):
            found.fromlist(naming.key_hashes(paths))
    except ShardError:  # It is reported later, when the samples before it have been read.
        may_remember = False
    hashes = np.frombuffer(found, np.int64)
    runs = np.append(hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]])
    runs.sort()
    if (runs[1:] == runs[:-1]).any():
        return None
    if may_remember and len(_sorted_files) < _MOST_REMEMBERED:
        _sorted_files[identity] = len(runs)
    return len(runs)


def _all_paths(reader: TarReader, file: LocalFile) -> Iterator[list[str]]:
    """The members' names, some dozens at a time."""
    rest = 0
    for _, _, members, rest in scan(file.peek_at, 0, _NAMES_READ_BYTES, names_only=True):  # noqa: B007
        yield [member[0] for member in members]
    with reader.buffering(_READER_BUFFER_BYTES):
        reader.jump(rest)
        for path in reader.names():
            yield [path]


def sorted_samples(
    reader: TarReader,
    file: LocalFile,
    naming: Naming,
    origin: Mapping[str, str],
    mark: Mark,
    is_wanted: IsWanted,
    needs_equal_fields: bool,
) -> Generator[tuple[Mark, Sample], None, Mark]:
    """Yield the wanted samples from `mark` on, until anything is unusual.

    Returns the mark of the first sample that is left, which `reader` then reads with all its
    checks. That is the last sample at the latest, since only `reader` can judge a tar's end. With
    `needs_equal_fields`, a sample whose fields differ from the first one's is unusual.
    """
    split, is_damaged = naming.split, reader.is_damaged
    most_bytes = min(MEMBER_BYTES.value, STEP_BYTES)
    burst_bytes = file.buffer_bytes(_BURST_BYTES)
    blank: Sample = {"__key__": "", **origin}
    sample: Sample = {}
    burst: list[tuple[Mark, Sample]] = []
    burst_start = first_header = offset_of(mark[1])
    latest_key, first_fields, next_place, wanted = None, None, mark[0], False

    # A large member is read straight into its bytes object. The file is checked once for a burst.
    read_at = file.peek_at
    with contextlib.suppress(_UnusualError, OSError, MemoryError):
        chunks = scan(read_at, first_header, burst_bytes, names_only=False)
        for chunk, chunk_offset, members, _ in chunks:
            for path, start, at, size in members:
                name = split(path)
                if name is None or ("__" in path and not naming.parse(path)):
                    continue
                key, field = name
                if key != latest_key:
                    if needs_equal_fields and sample:
                        first_fields = first_fields or set(sample)
                        if sample.keys() != first_fields:
                            raise _UnusualError
                    if wanted:
                        burst.append((mark, sample))
                    mark = next_place, start // BLOCK + 1
                    if len(burst) == _BURST_SAMPLES or start - burst_start > burst_bytes:
                        file.require_same(chunk_offset, chunk)
                        yield from burst
                        burst, burst_start = [], start
                    wanted = is_wanted(next_place)
                    next_place += 1
                    sample = blank.copy()
                    sample["__key__"] = latest_key = key
                if field in sample or size > most_bytes:
                    raise _UnusualError
                if not wanted:
                    sample[field] = None
                    continue
                if at + size <= len(chunk):
                    data = chunk[at : at + size]
                elif len(data := read_at(chunk_offset + at, size)) < size:
                    raise _UnusualError
                if is_damaged and is_damaged(chunk_offset + at, data, chunk[at - BLOCK : at]):
                    raise _UnusualError
                sample[field] = data
            del chunk  # As in `scan`.
    file.require_same(0, b"")
    yield from burst
    return mark


class _UnusualError(Exception):
    """Ends `sorted_samples`."""
