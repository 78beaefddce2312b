"""A file that can be read at any offset, held as its address alone."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .._arguments import check_seconds
from .._importing import importing
from ..errors import StorageError
from ._local import Descriptor, local_path, open_file, replacing
from ._ranges import Ranges, Version
from ._redact import name_in_errors, unsigned

if TYPE_CHECKING:
    from ._remote import RemoteRanges

__all__ = ["Address", "Version", "local_version"]

_HTTP_PATH = re.compile(r"(?:\w+::)*https?://[^/?#]*(/[^?#]*)?", re.IGNORECASE)
_FIRST_PATH = re.compile(r".*?://(?:\[.*?\])?.*?(?=::|\?.*=|$)")


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    path: str | None
    """Absolute, if the file is local."""
    options: Mapping[str, Any] | None = field(repr=False)
    timeout: float | None = None

    @classmethod
    def of(
        cls, url: str, options: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> Address:
        check_seconds("timeout", timeout)
        path = local_path(url)
        if path is None and (url == "-" or url.startswith("pipe:")):
            raise StorageError(
                "a one-way stream allows no random access. Give the shard's path or URL, or read "
                "it with WebDataset.",
                url=name_in_errors(url),
            )
        return cls(url, path and os.path.abspath(path), options, timeout)

    @property
    def location(self) -> str:
        """A digest of where the file lies. Signing a URL again does not change it."""
        place = self.path or unsigned(self.url)
        return hashlib.blake2b(os.fsencode(place), digest_size=16).hexdigest()

    def beside(self, suffix: str) -> Address:
        if self.path is not None:
            return Address(self.url + suffix, self.path + suffix, None)
        return Address(_with_suffix(self.url, suffix), None, self.options, self.timeout)

    def open(self, version: Version | None = None) -> Ranges:
        """The file is closed when the result is dropped.

        Remote reads fail unless they meet `version`, or else the version that the first one met.
        """
        if self.path is None:
            return self._open_remote(version)
        return Descriptor(open_file(self.path))

    def version(self) -> Version:
        if self.path is None:
            return self._open_remote(None).version()
        return local_version(Descriptor(open_file(self.path)).stat())

    def _open_remote(self, version: Version | None) -> RemoteRanges:
        with importing:
            from ._remote import RemoteRanges

        return RemoteRanges(self.url, self.options, self.timeout, version)

    def write(self, data: bytes) -> None:
        """The file appears whole or not at all."""
        if self.path is None:
            with importing:
                from .remote._write import write_remote

            write_remote(self.url, self.options, data)
            return
        with replacing(self.path) as file:
            file.write(data)


def local_version(status: os.stat_result) -> Version:
    return Version(status.st_size, str(status.st_mtime_ns))


def _with_suffix(url: str, suffix: str) -> str:
    """It goes on the first path of a chain, and never on a host's name."""
    if match := _HTTP_PATH.match(url):
        return url[: match.end()] + ("" if match[1] else "/") + suffix + url[match.end() :]
    match = _FIRST_PATH.match(url)
    end = match.end() if match else len(url)
    return url[:end] + suffix + url[end:]
