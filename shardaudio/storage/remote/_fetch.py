"""A transfer that runs ahead of its reader, into bounded memory."""

from __future__ import annotations

import asyncio
import bisect
import collections
import contextlib
import threading

from ._loop import Job, event_loop
from ._object import RemoteObject
from ._transport import Transport

_FIRST_LEAD_BYTES = 4 << 20
_BEHIND_BYTES = 1 << 17
_UNTRIMMED_BYTES = 1 << 19
_RECENT_READS = 4
_SKIP_BYTES = 1 << 20
_WAKE_BYTES, _WAKE_SECONDS = 1 << 20, 0.003


class Fetch:
    """The bytes from `start` to `stop`, of which about `limit` at most are held at a time.

    Its lead over the reader grows with what has been read, so a shard that is only expected, or
    soon left, costs little. The background thread holds no reference to the reader.
    """

    def __init__(
        self,
        remote: RemoteObject,
        start: int,
        stop: int | None,
        limit: int,
        keeps_all: bool = False,
    ) -> None:
        self._remote = remote
        self._stop = stop
        self.limit = limit
        self.keeps_all = keeps_all
        self._offsets: list[int] = []
        self._chunks: list[bytes] = []
        self._first = self._frontier = self._position = start
        self._consumed = 0
        self._recent = collections.deque([start], maxlen=_RECENT_READS)
        self._is_awaited = self._is_paused = self._has_ended = False
        self._error: Exception | None = None
        self._changed = threading.Condition()
        self._has_room = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self.job = Job(self._pump(remote.transport(), start))

    @property
    def stop(self) -> int | None:
        return self._stop if self._remote.allows_pieces else None

    def covers(self, position: int) -> bool:
        """Whether that byte is held, or comes sooner than a new request would bring it."""
        if position < self._first or (self.stop is not None and position >= self.stop):
            return False
        is_near = position <= self._frontier + _SKIP_BYTES
        return is_near or self.keeps_all or not self._remote.has_ranges

    def read(self, position: int) -> memoryview:
        """The rest of a chunk: at least one byte, unless the object ends before it."""
        with self._changed:
            self._position = position
            self._recent.append(position)
            self._make_room()
            while position >= self._frontier and not self._has_ended:
                self._is_awaited = True
                self._changed.wait()
                self._make_room()
            self._is_awaited = False
            if position >= self._frontier:
                if self._error is not None:
                    raise self._error
                return memoryview(b"")
            index = bisect.bisect_right(self._offsets, position) - 1
            skip = position - self._offsets[index]
            data = memoryview(self._chunks[index])[skip:]
            self._consumed += len(data)
            return data

    def _make_room(self) -> None:
        # The reader of a zip comes back: from its directory, and from a label stored far off.
        is_pressed = self._position - self._first > self.limit / 2
        if not self.keeps_all and (is_pressed or self._consumed > _UNTRIMMED_BYTES):
            needed = self._position if is_pressed else min(self._recent)
            count = bisect.bisect_right(self._offsets, needed - _BEHIND_BYTES) - 1
            if count > 0:
                del self._offsets[:count], self._chunks[:count]
                self._first = self._offsets[0]
        if self._is_paused and not self._is_full(0.75):
            self._is_paused = False
            event_loop().call_soon_threadsafe(self._has_room.set)

    def _is_full(self, share: float) -> bool:
        lead = self._frontier - self._position
        return lead > 0 and (
            lead >= share * (_FIRST_LEAD_BYTES + 4 * self._consumed)
            or self._frontier - self._first >= share * self.limit
        )

    async def _pump(self, transport: Transport, start: int) -> None:
        chunks = self._remote.chunks(
            transport, start, self._stop, lambda: self._is_awaited, may_overrun=True
        )
        try:
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    self._has_room.clear()
                    with self._changed:
                        self._offsets.append(self._frontier)
                        self._chunks.append(chunk)
                        self._frontier += len(chunk)
                        self._is_paused = must_wait = self._is_full(1)
                    # Waking the reader for every chunk costs more than the chunk does.
                    if must_wait or self._frontier - self._position >= _WAKE_BYTES:
                        self._wake_reader()
                    elif self._alarm is None:
                        self._alarm = event_loop().call_later(_WAKE_SECONDS, self._wake_reader)
                    if must_wait:
                        await self._has_room.wait()
        except Exception as error:
            self._error = error
        finally:
            self._has_ended = True
            self._wake_reader()

    def _wake_reader(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        with self._changed:
            self._changed.notify()

    def close(self) -> None:
        self.job.cancel()
        self._offsets, self._chunks = [], []
