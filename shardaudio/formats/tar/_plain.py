"""A short cut from a sorted, local tar to samples, for as long as nothing in it is unusual.

It is one loop, where `TarArchive`, `read_groups` and `build_sample` are three. It reports nothing:
at a link, a long name, damage or the end it stops, and they go on from the first sample not given.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Generator, Mapping

from ..._limits import HEADER_BYTES, MEMBER_BYTES
from .._compression import STEP_BYTES
from .._keys import Naming
from .._samples import Mark, Sample
from ._header import BLOCK, parse_pax, parse_plain_header

# Copying a member empties the processor's cache. Later steps are faster if that pauses.
_BURST_SAMPLES, BURST_BYTES = 32, 1 << 18
_FOLDER, _PAX = b"5x"
_IDLE_RECORDS = frozenset([b"mtime", b"atime", b"ctime", b"uid", b"gid", b"uname", b"gname"])


def plain_samples(
    stream: io.BufferedReader,
    naming: Naming,
    origin: Mapping[str, str],
    mark: Mark,
    is_wanted: Callable[[int], bool],
    fields: set[str] | None,
    is_damaged: Callable[[int, bytes, bytes], bool] | None,
    burst_bytes: int = BURST_BYTES,
) -> Generator[tuple[Mark, Sample], None, Mark]:
    """From `mark` on, while samples are wanted and have just these `fields`, if any are given.

    Returns the mark of the first that is left.
    """
    read, split, most_bytes = stream.read, naming.split, min(MEMBER_BYTES.value, STEP_BYTES)
    blank: Sample = {"__key__": "", **origin}
    expected = fields and {*blank, *fields}
    burst: list[tuple[Mark, Sample]] = []
    sample: Sample = {}
    latest, place = None, mark[0]
    # `start` is where a member's first header is, and `offset` where the next block is.
    start = offset = burst_start = stream.seek(max(mark[1] - 1, 0) * BLOCK)
    try:
        while True:
            path, size = parse_plain_header(header := read(BLOCK))
            if not path or not 0 <= size <= most_bytes:
                if parse_plain_header(header, _FOLDER)[0]:
                    start = offset = offset + BLOCK
                elif start == offset and _is_idle_pax(header, read(BLOCK)):
                    offset += 2 * BLOCK
                else:
                    break
                continue
            if not (name := split(path)) or ("__" in path and not naming.parse(path)):
                start = offset = stream.seek(size + -size % BLOCK, io.SEEK_CUR)
                continue
            key, field = name
            if key != latest:
                if sample:
                    if expected and sample.keys() != expected:
                        break
                    burst.append((mark, sample))
                mark = place, start // BLOCK + 1
                if not is_wanted(place):
                    break
                if len(burst) == _BURST_SAMPLES or start - burst_start > burst_bytes:
                    yield from burst
                    burst, burst_start = [], start
                sample, place = blank.copy(), place + 1
                sample["__key__"] = latest = key
            if field in sample:
                break
            try:
                sample[field] = data = read(size)
            except MemoryError:
                break
            if len(data) < size or (is_damaged and is_damaged(offset + BLOCK, data, header)):
                break
            start = offset = offset + BLOCK + size + len(read(-size % BLOCK))
    except OSError:
        yield from burst
        raise
    yield from burst
    return mark


def _is_idle_pax(header: bytes, body: bytes) -> bool:
    """Such as the one in which Python's `tarfile` keeps a fraction of a second."""
    name, size = parse_plain_header(header, _PAX)
    fits = 0 < size <= len(body) == BLOCK and BLOCK + size <= HEADER_BYTES.value
    try:
        return bool(name) and fits and _IDLE_RECORDS.issuperset(parse_pax(body[:size]))
    except ValueError:
        return False
