"""The list of shard formats. A file's content tells its format, whatever its name."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator

from ._archive import Archive
from .table._archive import ArrowArchive, ParquetArchive
from .tar._archive import TarArchive
from .zip._archive import ZipArchive

FORMATS: list[type[Archive]] = [TarArchive, ZipArchive, ParquetArchive, ArrowArchive]
HEAD_BYTES = 512


def format_of(head: bytes) -> type[Archive] | None:
    """The format of a file that starts with these `HEAD_BYTES`, if one recognizes it."""
    return next((format for format in FORMATS if format.recognizes(head)), None)


@contextlib.contextmanager
def open_archive(stream: io.BufferedReader, url: str = "") -> Iterator[Archive]:
    """Open a shard of any format, from a stream that is at its start. `url` has no credentials."""
    head = stream.read(HEAD_BYTES)
    # What no format recognizes may be a compressed or damaged tar. If not, that says what it is.
    format = format_of(head) or TarArchive
    with format.open(stream, head) as archive:
        archive.url = url
        yield archive
