"""One version of a remote object, read through any number of failed requests."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import AsyncGenerator, Callable

from ...errors import StorageError
from .._access import Access, RetryCount
from .._ranges import Version
from ._clients import HUB, is_http, protocol_of
from ._failures import FailureKind, diagnose, refusal_in
from ._reply import Head, is_date, replaced
from ._retry import RetryBudget
from ._transport import Transport, transport_for

_STEP_BYTES = 4 << 20
_OVERLAP_BYTES = 4096
_PAST_THE_END, _SERVER_ERROR = 416, 500


def _always() -> bool:
    return True


class RemoteObject:
    """The first reply settles `size` and `stamp`, and every later one must agree with it."""

    def __init__(
        self,
        url: str,
        access: Access,
        version: Version | None = None,
        retry_count: RetryCount | None = None,
        step_bytes: int = _STEP_BYTES,
    ) -> None:
        self.url = url
        self.access = access
        self.size: int | None = version.size if version else None
        self.stamp: str | None = version.stamp if version else None
        self.has_ranges: bool | None = None
        self._is_weak: bool | None = None
        self._retry_count = retry_count
        self._step_bytes = step_bytes

    @property
    def allows_pieces(self) -> bool:
        """Whether a reader may go on from one transfer's last byte to another's first."""
        return self.has_ranges is not False and not self._is_weak

    def transport(self) -> Transport:
        """Call it outside the background thread, which a fork must not catch in an import."""
        try:
            return transport_for(self.url, self.access, self._step_bytes, self.stamp)
        except Exception as error:
            raise diagnose(error, self.url, self.access.storage_options).error from None

    def _pin(self, head: Head) -> None:
        sizes = {self.size, head.size} - {None}
        stated = head.stamp_like(self.stamp) if self.stamp else ""
        if (stated and stated != self.stamp) or len(sizes) > 1:
            raise replaced()
        self.size, self.stamp = next(iter(sizes), None), self.stamp or head.stamp
        if self._is_weak is None:
            self._is_weak = head.is_weak

    def _vouches(self, head: Head) -> bool:
        """Whether a reply has the strong ETag without which ranges are not simply joined.

        See RFC 9110, 15.3.7.3. A time does not show two changes within one second.
        """
        is_strong = bool(head.stamp) and not head.is_weak and not is_date(head.stamp)
        return is_strong and head.stamp == self.stamp

    async def describe(
        self, transport: Transport, is_awaited: Callable[[], bool] = _always
    ) -> None:
        """Learn the version, if the server states one, without fetching the object."""
        budget = RetryBudget(self.url, self.access, self._retry_count)
        while not (is_http(self.url) and "?" in self.url):  # A URL is signed for GET alone.
            was_awaited = is_awaited()
            try:
                head = await transport.head()
            except Exception as error:
                failure = diagnose(error, self.url, self.access.storage_options)
                is_refused = failure.kind in (FailureKind.PERMANENT, FailureKind.STALE_KEYS)
                if is_refused and failure.error.status != 404:
                    break  # Some servers lack HEAD, and only the reply to a GET gives a reason.
                pause = budget.pause_after(error, was_awaited and is_awaited())
                if failure.error.status == _SERVER_ERROR:
                    break  # Others crash on it.
            else:
                if not head.size or head.stamp == head.modified:
                    break  # The reply to a GET may have the ETag that this one lacks.
                budget.progress()
                self._pin(head)
                self.has_ranges = head.has_ranges or None
                return
            await asyncio.sleep(pause)
        async for _ in self.chunks(transport, 0, 1, is_awaited):
            pass

    async def chunks(
        self,
        transport: Transport,
        start: int,
        stop: int | None,
        is_awaited: Callable[[], bool] = _always,
        *,
        may_overrun: bool = False,
    ) -> AsyncGenerator[bytes, None]:
        """The bytes from `start` to `stop` or the object's end, each once.

        With `may_overrun`, an object that allows no pieces is read to the end.
        """
        budget = RetryBudget(self.url, self.access, self._retry_count)
        delivered = _Delivered(start)
        while not self._is_past(delivered.end, stop):
            first, before, was_awaited = delivered.resume_at(), delivered.end, is_awaited()
            try:
                head, body = await transport.get(first, stop)
                with contextlib.closing(body):
                    self._accept(head, first, stop)
                    stop = None if may_overrun and not self.allows_pieces else stop
                    if not delivered.restart(head, first, self._vouches(head)):
                        continue
                    while not self._is_past(delivered.end, stop) and (data := await body.read()):
                        if data := delivered.take(data, stop):
                            budget.progress()
                            yield data
                if self.size is None and not self._is_past(delivered.end, stop):
                    # Where only a closed connection marks the end, it may be a drop. It is
                    # believed when a second reply ends at the same byte.
                    if delivered.reached == delivered.end and (
                        head.marks_end or delivered.end == before
                    ):
                        self.size = delivered.end
                    elif head.marks_end and delivered.reached < start:
                        self.size = delivered.reached
                if delivered.end == before and not self._is_past(delivered.end, stop):
                    raise ConnectionError("the reply ended early")
                continue
            except Exception as error:
                refusal = refusal_in(error)
                if refusal and refusal.status == _PAST_THE_END:
                    if self.size is None:
                        self.size = first if first == 0 or first > start else None
                        return
                    error = replaced()
                pause = budget.pause_after(error, was_awaited and is_awaited())
            await asyncio.sleep(pause)

    def _is_past(self, position: int, stop: int | None) -> bool:
        size = self.size
        return (stop is not None and position >= stop) or (size is not None and position >= size)

    def _accept(self, head: Head, first: int, stop: int | None) -> None:
        if head.start > first:
            raise StorageError(
                f"asked for the bytes from {first:,}, the server sent those from {head.start:,}. "
                "Check the server and any proxy before it."
            )
        self._pin(head)
        # A server may answer a range that covers everything as if there had been none.
        is_whole = first == 0 and (stop is None or stop >= (self.size or stop + 1))
        may_ignore = is_http(self.url) or protocol_of(self.url) == HUB
        is_honoured = not head.marks_end or head.start > 0 or is_whole or not may_ignore
        self.has_ranges = head.has_ranges and is_honoured


class _Delivered:
    """What a transfer has passed on, so that a new reply is cut to fit.

    Unless all replies vouch for one version, the bytes that come twice must be the same. Those are
    the last few thousand, which are asked for again. Without ranges they are all, and so they are
    under a weak ETag, by which a server says that its bytes may differ.
    """

    def __init__(self, start: int) -> None:
        self._start = self.end = self.reached = start
        self._tail = self._tail_again = b""
        self._crc = self._crc_again = 0
        self._compares = self._keeps_crc = self._sees_all_again = False

    def resume_at(self) -> int:
        if not self._compares:
            return self.end
        # A link that has just failed to bring all of it again might never get further.
        if self._keeps_crc and self.reached >= self.end:
            return self._start
        return self.end - len(self._tail)

    def restart(self, head: Head, first: int, vouches: bool) -> bool:
        """False if the reply, which was asked for from `first`, starts too late to be compared."""
        if self.end == self._start:
            self._keeps_crc = not vouches and (head.is_weak or not head.has_ranges)
        self._compares |= not vouches
        if first > self.resume_at():
            return False
        self.reached, self._tail_again, self._crc_again = head.start, b"", 0
        self._sees_all_again = head.start <= self._start
        return True

    def take(self, data: bytes, stop: int | None) -> bytes:
        """The part of a reply's next bytes that is new and wanted."""
        offset, self.reached = self.reached, self.reached + len(data)
        if offset < self.end and self._compares:
            self._compare(data[max(self._start - offset, 0) : self.end - offset])
        data = data[self.end - offset : None if stop is None else stop - offset]
        self._tail = (self._tail + data[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        if self._keeps_crc:
            self._crc = zlib.crc32(data, self._crc)
        self.end += len(data)
        return data

    def _compare(self, data: bytes) -> None:
        self._tail_again = (self._tail_again + data[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        self._crc_again = zlib.crc32(data, self._crc_again)
        if self.reached >= self.end:
            has_crc = self._keeps_crc and self._sees_all_again
            if self._tail_again != self._tail or (has_crc and self._crc_again != self._crc):
                raise replaced()
