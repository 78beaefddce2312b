"""A remote object, read through the cache.

One process fills the copy, at the link's pace and not at its reader's, so a reader that pauses
holds up no other. Every reader, the filler's own too, follows the growing file. What the copy
cannot give comes straight from the server.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import threading
import time

from .._access import TIMEOUT_SECONDS, ReadPlan, Share
from .._redact import public_options, redact, warn_once, warn_uncached
from ..remote._clients import HTTP, S3, protocol_of
from ..remote._loop import Job
from ..remote._object import RemoteObject
from ..remote._stream import ObjectStream, stream_within
from ..remote._transport import Transport
from ._file import BLOCK_BYTES, DamagedCopyError, Identity, file_bytes
from ._folder import CacheFolder, Claim, is_being_filled

_NEAR_BYTES = 1 << 20
_MOST_ATTEMPTS = 3
_FINISH_SECONDS = 2
_MOST_FILLS = 16


@functools.cache
def _fill_slots(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """A fill holds a connection and a file. A forked process has a new loop, and so new slots."""
    return asyncio.Semaphore(_MOST_FILLS)


def identity_of(remote: RemoteObject) -> Identity | None:
    if not remote.stamp or not remote.size:
        return None
    # With other protocols, the options may name the host or the archive.
    is_whole = protocol_of(remote.url) in HTTP + S3
    place = "" if is_whole else public_options(remote.access.storage_options)
    return Identity(_digest(remote.url + place), _digest(remote.stamp), remote.size)


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


class _Attempt:
    """Finds or fills a copy, in the background."""

    def __init__(self, remote: RemoteObject, folder: CacheFolder) -> None:
        self.claim: Claim | None = None
        self.is_settled = threading.Event()
        """Set once it is known whether there is a copy to read."""
        self.is_filling = False
        self.is_awaited = False
        """A reader waits for it, so its retries are limited."""
        self._is_closed = False
        self.is_queued = False
        """It waits for its turn to fill. Meanwhile, the shard is read from the server."""
        self.error: Exception | None = None
        self.disk_error: OSError | None = None
        self.job = Job(self._run(remote, remote.transport(), folder))

    async def _run(self, remote: RemoteObject, transport: Transport, folder: CacheFolder) -> None:
        try:
            if remote.stamp is None:
                await remote.describe(transport, lambda: self.is_awaited)
            if identity := identity_of(remote):
                await self._find_or_fill(remote, transport, folder, identity)
        except Exception as error:
            self.error = error
        finally:
            if self.claim is not None:
                self.claim.stop_filling()
                if self._is_closed:
                    self.claim.reader.file.close()
            self.is_filling = self.is_queued = False
            self.is_settled.set()

    async def _find_or_fill(
        self, remote: RemoteObject, transport: Transport, folder: CacheFolder, identity: Identity
    ) -> None:
        slots = _fill_slots(asyncio.get_running_loop())
        if slots.locked():
            await self._take_claim(folder, identity, may_fill=False)
            if self.claim or self.disk_error:
                return
            self.is_queued = True
            self.is_settled.set()
        async with slots:
            await self._take_claim(folder, identity, may_fill=True)
            if self.claim is not None:
                await self._fill(remote, transport, self.claim)

    async def _take_claim(self, folder: CacheFolder, identity: Identity, may_fill: bool) -> None:
        try:
            self.claim = await folder.claim(identity, may_fill)
        except OSError as error:
            self.disk_error = error

    async def _fill(self, remote: RemoteObject, transport: Transport, claim: Claim) -> None:
        if claim.writer is None:
            return
        self.is_filling, self.is_queued = True, False
        self.is_settled.set()
        written = 0
        chunks = remote.chunks(transport, 0, None, lambda: self.is_awaited)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                written += len(chunk)
                try:
                    claim.writer.write(chunk)
                    if written == remote.size:
                        claim.publish()
                except FileNotFoundError:
                    return  # Somebody cleared the cache.
                except OSError as error:
                    self.disk_error = error
                    return

    def is_growing(self, claim: Claim) -> bool:
        return self.is_filling if claim.writer else is_being_filled(claim.reader.file.descriptor())

    def close(self) -> None:
        self._is_closed = True
        self.job.cancel()
        if self.claim is not None:
            self.claim.reader.file.close()


class CachedStream(ObjectStream):
    def __init__(self, remote: RemoteObject, plan: ReadPlan, share: Share) -> None:
        super().__init__(remote)
        self._plan, self._share = plan, share
        self._folder = CacheFolder(str(remote.access.cache_dir), remote.access.cache_size)
        self._direct: ObjectStream | None = None
        self._first_passed: int | None = None
        """The lowest position that was read from the server, because the fill had not got there."""
        self._attempts = 1
        self._attempt: _Attempt | None = None  # `close` needs it even if the next line raises.
        self._attempt = _Attempt(remote, self._folder)

    def wait_until_open(self) -> None:
        if self._claim() is None:
            super().wait_until_open()

    def seekable(self) -> bool:
        """The same in every epoch, whether or not there is a copy yet."""
        return identity_of(self._remote) is not None or super().seekable()

    def read_whole(self) -> None:
        self._plan = ReadPlan.WHOLE

    def read_ahead(self, start: int, stop: int | None) -> None:
        if self._attempt is None and self._direct is not None:
            self._direct.read_ahead(start, stop)

    def finish(self) -> None:
        """Other lanes read the rest, and the copy is for them too."""
        self._plan, self._first_passed = ReadPlan.WHOLE, 1

    def read_some(self, position: int, count: int) -> memoryview:
        while (claim := self._claim()) and self._attempt:
            try:
                data = claim.reader.read(position) or self._wait_for(self._attempt, claim, position)
            except DamagedCopyError:
                claim.discard()
                self._start_over()
                continue
            if data is not None:
                return data
            if self._attempt and self._attempt.claim is claim:
                self._first_passed = min(position, self._first_passed or position)
                break
        if self._direct is None:
            is_whole = self._plan is ReadPlan.WHOLE and not position
            plan = ReadPlan.WHOLE if is_whole else ReadPlan.SEEK
            self._direct = stream_within(self._share, self._remote, plan)
        return self._direct.read_some(position, count)

    def _claim(self) -> Claim | None:
        """The copy, once it is known whether there is one."""
        if self._attempt is not None and self._attempt.job.is_inherited:
            self._attempt = _Attempt(self._remote, self._folder)
        if (attempt := self._attempt) is None:
            return None
        if not attempt.is_settled.is_set():
            attempt.is_awaited = True
            attempt.is_settled.wait()
            attempt.is_awaited = False
        if attempt.is_queued:
            return None
        if attempt.claim is None:
            if attempt.error is not None:
                raise attempt.error
            self._go_direct()
        return attempt.claim

    def _wait_for(self, attempt: _Attempt, claim: Claim, position: int) -> memoryview | None:
        """None if the byte is far beyond the fill, or this attempt has been given up."""
        filled, since, pause = -1, 0.0, 0.0005
        timeout = self._remote.access.timeout or TIMEOUT_SECONDS
        attempt.is_awaited = True
        try:
            while attempt.is_growing(claim):
                if data := claim.reader.read(position):
                    return data
                if (now := claim.reader.filled()) != filled:
                    filled, since = now, time.monotonic()
                if position > filled + _NEAR_BYTES and self._remote.has_ranges:
                    return None
                if not claim.writer and time.monotonic() - since > timeout:
                    self._go_direct()  # The other process may have been suspended.
                    return None
                time.sleep(pause)
                pause = min(2 * pause, 0.01)
        finally:
            attempt.is_awaited = False
        if data := claim.reader.read(position):
            return data
        if attempt.error is not None:
            raise attempt.error
        self._start_over()
        return None

    def _start_over(self) -> None:
        has_disk_failed = self._attempt is not None and self._attempt.disk_error is not None
        self._go_direct()
        if self._attempts < _MOST_ATTEMPTS and not has_disk_failed:
            self._attempts += 1
            self._attempt = _Attempt(self._remote, self._folder)

    def _go_direct(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            attempt.close()
            self._explain(attempt)

    def _explain(self, attempt: _Attempt) -> None:
        folder, size = self._folder, self._remote.size
        if error := attempt.disk_error:
            warn_once(
                ("disk", folder.path),
                f"The cache in {folder.path} cannot be written ({error.strerror or error}), so "
                "shards are streamed without it. Free some space, lower cache_size, or choose "
                "another cache_dir.",
            )
        elif size != 0 and identity_of(self._remote) is None:
            warn_uncached(self._remote.url, folder.path)
        elif size and folder.limit is not None and file_bytes(size) > folder.limit:
            warn_once(
                ("size", folder.path),
                f"{redact(self._remote.url)} has {size:,} bytes and does not fit a cache_size of "
                f"{folder.limit:,}, so it is streamed without the cache.",
            )

    def _let_fill_finish(self) -> None:
        """The reader of a zip took its end from the server, and so may be done before the fill."""
        attempt, filled, since = self._attempt, -1, 0.0
        if not (attempt and attempt.claim and self._first_passed and attempt.job.may_be_awaited):
            return
        while attempt.is_filling:
            if (now := attempt.claim.reader.filled()) != filled:
                filled, since = now, time.monotonic()
            is_behind = filled + BLOCK_BYTES < self._first_passed
            has_stalled = time.monotonic() - since > _FINISH_SECONDS
            if is_behind or has_stalled or self._plan is not ReadPlan.WHOLE:
                return
            time.sleep(0.002)

    def close(self) -> None:
        try:
            with contextlib.suppress(DamagedCopyError):
                self._let_fill_finish()
        finally:
            attempt, self._attempt = self._attempt, None
            for part in (attempt, self._direct):
                if part is not None:
                    part.close()
            super().close()
