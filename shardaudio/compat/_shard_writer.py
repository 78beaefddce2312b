"""webdataset's `ShardWriter`, whose shards never blend with those of an earlier run."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from webdataset.gopen import rewrite_url

from ..storage._open import local_path
from ..storage._redact import redact
from ..writing._publish import ShardExistsError
from ..writing._shard_file import warn_if_dropped
from ..writing._shard_set import ShardSet
from ._tar_writer import Sample, TarWriter, Writer, needs_gopen


class ShardWriter(Writer):
    """Writes to `pattern % number`, and starts the next shard once one has reached a limit.

    Args:
        pattern: A path or URL with a place for the number, such as "train-%06d.tar".
        maxcount: The most samples in a shard.
        maxsize: A shard ends once its members have this many bytes.
        post: Called with the name of each shard that has appeared.
        start_shard: The first shard's number. With it, other writers may have other ranges of
            the numbers. Without it, all shards that the pattern names are of an earlier run.
        verbose: Print a line as each shard starts.
        opener: Takes a shard's name, and returns the stream to write it to.
        overwrite: Replace the shards of an earlier run, all together at `close`.
        **kw: Further arguments of `TarWriter`.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        maxcount: int = 100000,
        maxsize: float = 3e9,
        post: Callable[[str], Any] | None = None,
        start_shard: int | None = None,
        verbose: int = 1,
        opener: Callable[[str], Any] | None = None,
        *,
        overwrite: bool = False,
        **kw: Any,
    ) -> None:
        self.pattern = os.fspath(pattern)
        self.shard = start_shard or 0
        try:
            self.fname = self.pattern % self.shard
        except (TypeError, ValueError):
            raise ValueError(
                f"The pattern {redact(self.pattern)!r} needs one place for the shard's number, as "
                "in 'train-%06d.tar'. Write any other % as %%."
            ) from None
        self.maxcount, self.maxsize, self.post = maxcount, maxsize, post
        self.verbose, self.opener, self.kw = verbose, opener, kw
        self.total = self.count = self.size = 0
        self.tarstream: TarWriter | None = None
        self._is_open = False
        self._shards = self._find_shards(start_shard, overwrite)
        self._held: list[tuple[str, weakref.finalize[Any, Any]]] = []
        """The names of the shards that appear at `close`, each with its warning if none comes."""
        self.next_stream()

    def _find_shards(self, start: int | None, overwrite: bool) -> ShardSet | None:
        """None where a command or an opener takes the shards."""
        url_of = functools.partial(_numbered, self.pattern)
        first = url_of(self.shard)
        if needs_gopen(first) or (self.opener and local_path(first) is None):
            return None
        shards = ShardSet(url_of, self.kw.get("storage_options"), overwrite, start)
        if self.opener and (shards.has_old or os.path.isfile(first)):
            raise ShardExistsError(
                "shards of this pattern exist, and an opener would write straight over them. "
                "Remove them first, or leave out opener= and pass overwrite=True.",
                url=self.pattern,
            )
        return None if self.opener else shards

    def next_stream(self) -> TarWriter:
        """Complete the current shard, and start the next.

        Returns:
            The new shard's writer.
        """
        self.finish()
        self.fname = self.pattern % self.shard
        if self.verbose:
            gigabytes = f"{self.size / 1e9:.1f} GB"
            print("# writing", redact(self.fname), self.count, gigabytes, self.total)
        self.tarstream = TarWriter(
            self.opener(self.fname) if self.opener else self.fname, **self.kw
        )
        if self._shards is not None:
            self.tarstream._file.publish = functools.partial(self._shards.add, self.shard)
        self._is_open = True
        self.shard += 1
        self.count = self.size = 0
        return self.tarstream

    def write(self, obj: Sample) -> None:
        """Add a sample, to a new shard if the current one is full.

        Args:
            obj: A dict with a `__key__`, and a value for each field.
        """
        writer = self.tarstream
        if writer is None or self.count >= self.maxcount or self.size >= self.maxsize:
            writer = self.next_stream()
        self.size += writer.write(obj)
        self.count += 1
        self.total += 1

    def finish(self) -> None:
        """Complete the current shard. The next `write` starts another."""
        writer, self.tarstream = self.tarstream, None
        if writer is None:
            return
        if self.total and not self.count and not self.opener and writer._file.is_open:
            writer.abort()  # It was opened for a sample that was then refused.
            return
        try:
            writer.close()
        finally:
            if not (is_complete := writer._file.is_complete):
                self.abort()  # The new shards lack this one, so they must not replace the old.
        del writer  # An opener's file closes with its last reference.
        if self._shards is not None and self._shards.is_held(self.shard - 1):
            self._held.append((self.fname, warn_if_dropped(self, self.fname)))
        elif is_complete and callable(self.post):
            self.post(self.fname)

    def close(self) -> None:
        """Complete the current shard, and replace those of an earlier run."""
        try:
            self.finish()
            if self._is_open and self._shards is not None:
                self._commit(self._shards)
        except BaseException:
            self.abort()
            raise
        self._is_open = False
        for name in self._take_held():
            if callable(self.post):
                self.post(name)

    def _commit(self, shards: ShardSet) -> None:
        if shards.has_old and not self.total:
            raise ShardExistsError(
                "no sample was written, so the shards that are there stay. Check the input.",
                url=redact(self.pattern),
            )
        shards.commit()

    def abort(self) -> None:
        """Drop the current shard, and any that would replace old ones. Those that appeared stay."""
        self._is_open = False
        self._take_held()
        if self.tarstream is not None:
            self.tarstream.abort()
            self.tarstream = None
        if self._shards is not None:
            self._shards.abort()

    def _take_held(self) -> list[str]:
        held, self._held = self._held, []
        for _, unclosed in held:
            unclosed.detach()
        return [name for name, _ in held]


def _numbered(pattern: str, number: int) -> str:
    url: str = rewrite_url(pattern % number)
    return url
