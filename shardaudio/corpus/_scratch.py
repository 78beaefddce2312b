"""What a listing must remember of each row goes to temporary files, so that memory stays level."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator

from ..errors import StorageError


@contextlib.contextmanager
def scratch_database(schema: str) -> Iterator[sqlite3.Connection]:
    """It stays in memory while it is small, and is gone when it is closed or its process dies."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.executescript(f"PRAGMA journal_mode = OFF; {schema}")
            yield database
    except sqlite3.OperationalError as error:
        raise StorageError(
            f"The list of files cannot be sorted in the temporary folder ({error}). Name a "
            "writable folder with room for it in TMPDIR."
        ) from None


def as_blob(text: str) -> bytearray:
    """A file's name need not be valid Unicode. sqlite3 binds this faster than bytes."""
    return bytearray(text, "utf-8", "surrogatepass")


def as_text(blob: bytes) -> str:
    return blob.decode("utf-8", "surrogatepass")
