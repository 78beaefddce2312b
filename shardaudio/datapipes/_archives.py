"""Pipes from (path, archive stream) to (path/member, member stream)."""

from __future__ import annotations

import io
import os
import posixpath
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.utils.common import StreamWrapper

from ..errors import ShardAudioError, ShardError
from ..formats._archive import LinkError, MemberError, in_stored_order
from ..formats._detect import open_archive
from ..index._lookup import IndexLookup
from ..index._reading import use_checksums
from ..reading._shard_reader import locate
from ..runner._pass import close_at_exit
from ..storage._address import Address
from ..storage._ranges import from_here
from ..storage._redact import redact
from ._files import AddressedStream, unprinted


def _address_of(path: str, stream: Any) -> Address | None:
    """A name alone is never fetched: it may be a mere label, or lie inside another archive."""
    if isinstance(stream, AddressedStream):
        return stream.address
    return Address.of(path) if os.path.isfile(path) else None


def _read_files(stream: Any, address: Address | None) -> Iterator[tuple[str, bytes]]:
    with open_archive(from_here(stream)) as archive:
        if address and archive.uses_index:
            use_checksums(archive, IndexLookup(address).result())
        for name in archive.walk(in_stored_order):
            try:
                if not name.endswith("/"):
                    yield name, archive.read_checked()
            except MemberError as error:
                may_be_folder = "." not in posixpath.basename(name)
                if not (isinstance(error, LinkError) and may_be_folder):
                    raise ShardError(*error.args, member=name) from None


class _ArchiveLoader(IterDataPipe[tuple[str, StreamWrapper]]):
    def __init__(self, datapipe: Any, length: int = -1) -> None:
        self.datapipe = unprinted(datapipe)
        self.length = length

    def __iter__(self) -> Iterator[tuple[str, StreamWrapper]]:
        for item in self.datapipe:
            if not (isinstance(item, tuple | list) and len(item) == 2 and hasattr(item[1], "read")):
                raise TypeError(
                    f"{type(self).__name__} takes (path, binary stream), not "
                    f"{type(item).__name__}. Put FileOpener(..., mode='b') before it."
                )
            path, stream = redact(os.fsdecode(item[0])), item[1]
            if isinstance(getattr(stream, "file_obj", stream), io.TextIOBase):
                raise TypeError(f"{path} was opened as text. Give the opener mode='rb'.")
            try:
                files = _read_files(stream, _address_of(path, stream))
                close_at_exit.add(files)
                for name, data in files:
                    inner = os.path.normpath(os.path.join(path, name))
                    yield inner, StreamWrapper(io.BytesIO(data), name=inner)
            except (ShardAudioError, OSError) as error:
                raise locate(error, path) from None
            finally:
                if isinstance(stream, StreamWrapper):
                    stream.autoclose()

    def __len__(self) -> int:
        if self.length == -1:
            raise TypeError(f"{type(self).__name__} has no length unless it is given length=")
        return self.length


class TarArchiveLoader(_ArchiveLoader):
    """Reads the files in each tar.

    Args:
        datapipe: Gives (path, binary stream).
        mode: Any mode for reading. The content tells the compression.
        length: What `len` gives. With -1, the pipe has no length.

    Yields:
        (path/member, stream). The stream is in memory, so it can seek and stays valid.
    """

    def __init__(self, datapipe: Any, mode: str = "r:*", length: int = -1) -> None:
        if not mode.startswith("r"):
            raise ValueError(f"mode must be one for reading, such as 'r:*' or 'r|', not {mode!r}")
        super().__init__(datapipe, length)
        self.mode = mode


class ZipArchiveLoader(_ArchiveLoader):
    """Reads the files in each zip.

    Args:
        datapipe: Gives (path, binary stream).
        length: What `len` gives. With -1, the pipe has no length.

    Yields:
        (path/member, stream). The stream is in memory, so it can seek and stays valid.
    """
