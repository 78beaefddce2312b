"""Pipes that list and open files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes import iter as stock
from torch.utils.data.datapipes.utils.common import StreamWrapper, match_masks

from ..reading._shard_reader import locate
from ..storage._address import Address
from ..storage._redact import redact
from ..storage._remote import open_remote
from ..storage.remote._filesystem import list_remote, open_remote_as


def _as_pipe(root: Any) -> Any:
    if isinstance(root, IterDataPipe):
        return root
    roots = [root] if isinstance(root, str | os.PathLike) else root
    return stock.IterableWrapper([os.fsdecode(root) for root in roots])


def unprinted(source: Any) -> Any:
    """torch adds a pipe's arguments to its errors, and a list of URLs may hold credentials."""
    return source if isinstance(source, IterDataPipe) else _Unprinted(source)


class _Unprinted:
    def __init__(self, items: Any) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        yield from self._items

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return type(self._items).__name__


class FileLister(stock.FileLister):
    """Lists local files. It is torch's `FileLister`, and also takes `Path`s.

    Args:
        root: A folder or a file, several of them, or a pipe that gives them.
        masks: Patterns such as "*.tar", of which a name must match one.
        recursive: Go into subfolders.
        abspath: Give absolute paths.
        non_deterministic: Do not sort the names.
        length: What `len` gives. With -1, the pipe has no length.

    Yields:
        Each file's path.
    """

    def __init__(
        self,
        root: Any = ".",
        masks: str | list[str] = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
    ) -> None:
        super().__init__(
            _as_pipe(root),
            masks,
            recursive=recursive,
            abspath=abspath,
            non_deterministic=non_deterministic,
            length=length,
        )


class FileOpener(stock.FileOpener):
    """Opens local files. It is torch's `FileOpener`, and the methods chained after it are ours.

    Args:
        datapipe: Gives paths.
        mode: "b" or "rb" for bytes, and "r", "t" or "rt" for text.
        encoding: Of text.
        length: What `len` gives. With -1, the pipe has no length.

    Yields:
        (path, stream).
    """


class FSSpecFileLister(IterDataPipe[str]):
    """Lists files through fsspec.

    Args:
        root: The URL of a folder or a file, several of them, or a pipe that gives them.
        masks: Patterns such as "*.tar", of which a name must match one.
        **kwargs: For fsspec, such as credentials and an endpoint.

    Yields:
        The URL of each entry of a folder, and that of a root that is a file.
    """

    def __init__(self, root: Any, masks: str | list[str] = "", **kwargs: Any) -> None:
        self.datapipe = _as_pipe(root)
        self.masks = masks
        self.kwargs_for_connection = kwargs

    def __iter__(self) -> Iterator[str]:
        for root in self.datapipe:
            entries = list_remote(root, self.kwargs_for_connection)
            if entries is None:
                yield root
            else:
                yield from (url for path, url in entries if match_masks(path, self.masks))


class AddressedStream(StreamWrapper):
    """Lets an archive loader find the index beside a remote tar."""

    address: Address | None = None


class FSSpecFileOpener(IterDataPipe[tuple[str, StreamWrapper]]):
    """Opens files through fsspec.

    Args:
        source_datapipe: Gives URLs.
        mode: "rb" for bytes, or "r" for text.
        kwargs_for_open: For the file system's `open`.
        **kwargs: For fsspec, such as credentials and an endpoint.

    Yields:
        (URL without credentials, stream).
    """

    def __init__(
        self,
        source_datapipe: Any,
        mode: str = "r",
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.source_datapipe = unprinted(source_datapipe)
        self.mode = mode
        self._open_options = kwargs_for_open or {}  # Under its own name, torch would print it.
        self.kwargs_for_connection = kwargs

    def __iter__(self) -> Iterator[tuple[str, StreamWrapper]]:
        options = self.kwargs_for_connection
        for url in map(os.fsdecode, self.source_datapipe):
            try:
                if self.mode in ("b", "rb") and not self._open_options:
                    stream = open_remote(url, options)
                else:
                    stream = open_remote_as(url, options, self.mode, self._open_options)
            except OSError as error:
                raise locate(error, url) from None
            wrapper = AddressedStream(stream, name=redact(url))
            wrapper.address = Address.of(url, options)
            yield redact(url), wrapper

    def __len__(self) -> int:
        return len(self.source_datapipe)
