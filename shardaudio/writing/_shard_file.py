"""One tar that is being written. At its place it appears whole, with its index, or not at all."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ..formats._keys import Naming
from ..index._store import portable_index
from ..storage._access import Options
from ..storage._address import Address
from ..storage._open import local_path
from ..storage._put import Draft, writing
from ..storage._redact import redact
from ._names import KeysSeen, check_names
from ._publish import publish_shard
from ._tar_stream import Headers, TarStream, encode_sample


def warn_if_dropped(writer: object, url: str) -> weakref.finalize[Any, Any]:
    """Warn that `url` was lost if the writer goes away before the result is detached."""
    return weakref.finalize(writer, _warn_unclosed, redact(url), os.getpid())


def _warn_unclosed(url: str, owner: int) -> None:
    if os.getpid() == owner:
        warnings.warn(
            f"{url} was not written, because its writer was never closed. Call close(), or use "
            "the writer in a with statement.",
            stacklevel=1,
        )


class ShardFile:
    """Takes encoded samples, and refuses any that would not read back as they were written.

    Args:
        target: A path, a URL, "-" for standard output, or an open stream, which stays open.
        compression: One of `COMPRESSIONS`, or None.
        naming: The rule by which readers will split names into keys and fields.
        options: fsspec's options.
        overwrite: Whether a file with other bytes may be replaced.
        index: Whether to write an index beside a plain tar.
        send: Takes the path of the finished shard, and delivers it where fsspec cannot.
    """

    def __init__(
        self,
        target: Any,
        compression: str | None,
        naming: Naming,
        options: Options,
        overwrite: bool,
        index: bool,
        send: Callable[[str], None] | None = None,
    ) -> None:
        self._naming, self._options, self._send = naming, options, send
        self._overwrite, self._has_index = overwrite, index and not compression
        self._keys = KeysSeen()
        self._draft: Draft | None = None
        self._unclosed: weakref.finalize[Any, Any] | None = None
        self.own_file: Any = None
        """A device or a named pipe that was opened here."""
        self.publish: Callable[[Draft, bytes | None], object] | None = None
        """If set, it puts the finished shard and its index in place, as `ShardSet.add` does."""
        self.stream = self._open(target) if isinstance(target, str) else target
        self._tar = TarStream(self.stream.write, compression)
        self.is_open, self.is_complete = True, False
        if self._draft is not None:
            self._unclosed = warn_if_dropped(self, target)

    def _open(self, url: str) -> Any:
        if url == "-":
            return sys.stdout.buffer
        path = local_path(url)
        if path is not None and os.path.exists(path) and not os.path.isfile(path):
            with writing(url):  # A device or a named pipe must not be replaced.
                self.own_file = open(path, "wb")  # noqa: SIM115
            return self.own_file
        self._draft = Draft(url, self._options, self._send)
        return self._draft

    def add(self, key: str, members: Mapping[str, bytes], headers: Headers) -> None:
        """A sample that is refused leaves the shard sound. A write that fails drops it."""
        check_names(key, members, self._naming)
        blocks = encode_sample(key, members, headers)
        if key in self._keys and self._keys.allows(key, members):
            warnings.warn(
                f"The key {key!r} is a duplicate in this shard. Both samples can be read, but "
                "not looked up by key or extracted.",
                stacklevel=3,
            )
        self._keys.add(key, members)
        try:
            self._tar.append(blocks)
        except BaseException:
            self.abort()
            raise

    def close(self) -> None:
        """Complete the shard, and put it in its place."""
        if not self.is_open:
            return
        try:
            self._tar.finish()
            if self._draft is not None:
                self._publish(self._draft)
            elif hasattr(self.stream, "flush"):
                self.stream.flush()
            self.is_complete = True
        finally:
            self.abort()  # After a success, this only cleans up.

    def _publish(self, draft: Draft) -> None:
        if self._send is not None:
            draft.publish()
            return
        drafted = Address.of(draft.path)
        index = portable_index(drafted, self._naming.keys) if self._has_index else None
        if self.publish is not None:
            self.publish(draft, index)
        else:
            publish_shard(draft, Address.of(draft.url, self._options), index, self._overwrite)

    def abort(self) -> None:
        """Drop the shard, unless it is complete. A stream is left without its end marker."""
        self.is_open = False
        if self._unclosed is not None:
            self._unclosed.detach()
        if self._draft is not None:
            self._draft.discard()
        if self.own_file is not None:
            self.own_file.close()
            self.own_file = None
