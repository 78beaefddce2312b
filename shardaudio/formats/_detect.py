"""Tells an archive's format by its content."""

from __future__ import annotations

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator

from ..errors import ShardError, TruncatedShardError
from ._archive import Archive
from ._compression import Decompressed, compression_of
from ._impostors import describe_impostor
from .tar._archive import TarArchive
from .tar._header import BLOCK, checksum_holds
from .zip._archive import ZipArchive


@contextlib.contextmanager
def open_archive(stream: io.BufferedReader) -> Iterator[Archive]:
    head = stream.read(BLOCK)
    if len(head) == BLOCK and checksum_holds(head):
        yield TarArchive(stream, head)
    elif head.startswith((b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08")):
        if stream.seekable():
            yield ZipArchive(stream)
            return
        with tempfile.TemporaryFile() as copy:  # A zip's directory comes last.
            copy.write(head)
            shutil.copyfileobj(stream, copy)
            yield ZipArchive(copy)
    elif compression := compression_of(head):
        decompressed = Decompressed(compression, head, stream)
        yield _open_tar(decompressed, decompressed.read(BLOCK))
    else:
        yield _open_tar(stream, head)


def _open_tar(stream: io.BufferedReader | Decompressed, head: bytes) -> TarArchive:
    if not head:
        raise TruncatedShardError("the shard is empty, as if truncated to nothing. Copy it again.")
    if len(head) < BLOCK or not (checksum_holds(head) or b"ustar" in head[257:263]):
        if description := describe_impostor(head):
            raise ShardError(f"it is no tar or zip archive but {description}.")
        if len(head) < BLOCK and b"\0" not in head:
            raise TruncatedShardError(
                f"it holds only {len(head)} bytes, which start with {head[:24]!r}. The shard is "
                "truncated, or this is a server's error reply. Download it again."
            )
        if len(head) == BLOCK and any(head):
            raise ShardError(
                f"it is no tar or zip archive, or its first header has a wrong checksum: it "
                f"starts with {head[:16]!r}. Check the URL, or copy the shard again."
            )
    return TarArchive(stream, head)
