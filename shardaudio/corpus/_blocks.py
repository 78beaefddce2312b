"""Divides a corpus's samples into *blocks*, which play the part of shards, and writes them down.

Blocks are what lanes divide, shuffle and resume. Up to 4,096 samples, each is a block of its own.
For shuffling, the samples are first put in one fixed random order, so that a block is a random
draw from the whole corpus. Segments stay together where each would cost a read of their recording.

The payload of the file, in the container of storage/_checked.py:

    blocks    for each, zlib of a JSON list of its samples and errors
    facts     the JSON of `ListingFacts`
    u32       the size of the facts
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from .._problems import Problem
from ..storage._checked import HEADER_BYTES, BadCopyError, CheckedFile, seal
from ..storage._open import is_remote
from ._items import Finding, Item, Part, RowCut, RowPlace, cut_from_list, cut_to_list
from ._metadata import NO_ROW
from ._scratch import scratch_database

VERSION = 1
"""It also rises when the rules for listing change."""

_FEW_BLOCKS, _USUAL_SAMPLES, _MOST_BLOCKS = 4096, 64, 32_768
_MOST_SEGMENTS, _MOST_EXTRA_READS = 4096, 16
_FACTS_SIZE = struct.Struct("<I")
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class ListingFacts(NamedTuple):
    version: int
    samples: int
    errors: int
    content: str
    """A digest of the samples and their blocks, which does not depend on where the files lie."""
    ends: list[int]
    """Where each block ends in the payload."""
    unlisted: tuple[int, str]
    """How many clips have no row in their folder's metadata, and the first of them."""
    sources: list[Any] | None
    """The manifests' versions."""
    tried: dict[str, str]
    """Some paths on which the samples depend, each with the file that it led to, or nothing."""


class Listed(NamedTuple):
    """One entry of a block."""

    finding: Finding
    """An item has its row in `row`, and not as JSON."""
    row: dict[str, Any] | None
    group: int
    """Entries with the same number are best read one after another."""


def write_blocks(
    file: BinaryIO,
    findings: Iterable[Finding],
    is_shuffled: bool,
    sources: list[Any] | None,
    tried: dict[str, str],
) -> None:
    """`tried` is read only after the last of `findings`."""
    # Saved states hold this digest, so what goes into it must never change.
    content = hashlib.blake2b(b"shuffled" if is_shuffled else b"in order", digest_size=16)
    samples = errors = unlisted = 0
    first_unlisted = ""

    def entries() -> Iterator[tuple[int, int, bytearray]]:
        nonlocal samples, errors, unlisted, first_unlisted
        for found in findings:
            group = -(samples + errors)
            if isinstance(found, Item):
                samples += 1
                field, url = found.parts[0][:2]
                if found.place and found.span and not is_read_in_part(url, field):
                    group = found.place.first_row
                identity, data = _encode(found, group)
            elif found.severity == "error":
                errors += 1
                identity, data = b"error", _to_json([group, found[:3]]).encode()
            else:
                if found.kind == NO_ROW:
                    unlisted += 1
                    first_unlisted = first_unlisted or f"{found.member} in {found.shard}"
                continue
            content.update(identity)
            yield _random_position(group) if is_shuffled else 0, group, bytearray(data)

    file.write(bytes(HEADER_BYTES))
    ends = []
    with scratch_database("CREATE TABLE entries (position, `group`, data)") as database:
        database.executemany("INSERT INTO entries VALUES (?, ?, ?)", entries())
        order = "position, rowid" if is_shuffled else "rowid"
        in_order = database.execute(f"SELECT `group`, data FROM entries ORDER BY {order}")
        for block in _blocks(in_order, samples + errors):
            file.write(zlib.compress(b"[%b]" % b",".join(block), 1))
            ends.append(file.tell() - HEADER_BYTES)
            content.update(b"%d " % len(block))
    no_row = unlisted, first_unlisted
    facts = VERSION, samples, errors, content.hexdigest(), ends, no_row, sources, tried
    data = _to_json(facts).encode()
    file.write(data + _FACTS_SIZE.pack(len(data)))
    seal(file)


def is_read_in_part(url: str, field: str) -> bool:
    """Whether a segment of this recording costs only its own bytes, and not the whole file's."""
    return field in ("wav", "flac") and not is_remote(url)


def _random_position(group: int) -> int:
    return int.from_bytes(hashlib.blake2b(b"%d" % group, digest_size=7).digest(), "little")


def _blocks(entries: Iterable[tuple[int, bytes]], count: int) -> Iterator[list[bytes]]:
    """There is at least one. A group is divided only if it would leave the lanes very unequal."""
    usual = max(min(-(-count // _FEW_BLOCKS), _USUAL_SAMPLES), -(-count // _MOST_BLOCKS), 1)
    most = max(min(-(-count // _MOST_EXTRA_READS), _MOST_SEGMENTS), usual)
    block: list[bytes] = []
    last_group = None
    for group, data in entries:
        if len(block) >= (most if group == last_group else usual):
            yield block
            block = []
        block.append(data)
        last_group = group
    yield block


def _encode(item: Item, group: int) -> tuple[bytes, bytes]:
    """What stays the same when its files move, and all of it."""
    span = item.span and [cut_to_list(item.span.cut), item.span.is_only_cut]
    fields = [(part.field, part.size) for part in item.parts]
    what, row = (group, item.key, fields, span), item.row or b"null"
    data = _to_json([what, [part.url for part in item.parts], item.place]).encode()
    return b"%a%b" % (what, row), b"[%b,%b]" % (row, data)


def _decode(entry: list[Any]) -> Listed:
    if isinstance(entry[0], int):
        return Listed(Problem(*entry[1]), None, entry[0])
    row, ((group, key, fields, span), urls, place) = entry
    parts = tuple(Part(field, url, size) for (field, size), url in zip(fields, urls, strict=True))
    cut = span and cut_from_list(span[0])
    item = Item(key, parts, None, cut and RowCut(cut, span[1]), None, place and RowPlace(*place))
    return Listed(item, row, group)


class BlockFile:
    """Reads what `write_blocks` wrote, from a path or from bytes. It may raise BadCopyError."""

    def __init__(self, source: str | bytes) -> None:
        self._file = file = CheckedFile(source, mapped=False)
        end = file.size - _FACTS_SIZE.size
        (size,) = _FACTS_SIZE.unpack(file.read(end, _FACTS_SIZE.size))
        facts = json.loads(file.read(end - size, size))
        if facts[0] != VERSION:
            raise BadCopyError
        self.facts, self.digest = ListingFacts(*facts), file.digest
        self.verify = file.verify

    def block(self, number: int) -> list[Listed]:
        ends = self.facts.ends
        start = ends[number - 1] if number else 0
        data = self._file.read(start, ends[number] - start)
        return list(map(_decode, json.loads(zlib.decompress(data))))
