"""A remote object as a seekable stream. A seek costs nothing; the read after it decides."""

from __future__ import annotations

import io
from typing import Any

from .._access import MOST_STREAMS, ReadPlan, Share
from .._stream import PositionedStream
from ._fetch import Fetch
from ._loop import running_jobs
from ._object import RemoteObject

_PIECE_BYTES = 1 << 16
_MOST_PIECES = 3
_CLIENT_BYTES = 3 << 19  # aiohttp's buffer, and the chunk that passes the limit
_GAP_BYTES = 1 << 18
_STREAK_TO_STREAM = 4
_STRIDE_BYTES = 1 << 20
_JUMPS_TO_KEEP_ALL = 8
_READ_ALL_BYTES = 8 << 20

_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 15, 1 << 20


class ObjectStream(PositionedStream):
    """A subclass gives `read_some`, which finds the bytes."""

    def __init__(self, remote: RemoteObject) -> None:
        self._remote = remote
        self._held_at, self._held = 0, memoryview(b"")

    def read_some(self, position: int, count: int) -> memoryview:
        """What is at hand, which may be more or less than the `count` wanted. Empty at the end."""
        raise NotImplementedError

    def wait_until_open(self) -> None:
        """Wait for the server's first reply, and raise what it had to say."""
        self.read_some(0, 1)

    def buffered(self, share: Share) -> io.BufferedReader:
        """Wait until it is open, and give it a buffer. If it fails to open, it is closed."""
        try:
            self.wait_until_open()
        except BaseException:
            self.close()
            raise
        return io.BufferedReader(self, share.buffer_bytes())

    def seekable(self) -> bool:
        return bool(self._remote.has_ranges) and self._remote.size is not None

    def _end(self) -> int:
        if self._remote.size is None:
            raise io.UnsupportedOperation("seek")
        return self._remote.size

    def _advance(self, count: int) -> memoryview:
        if self.closed:
            raise ValueError("read of closed file")
        skip = self._position - self._held_at
        if not 0 <= skip < len(self._held):
            if not count or (self._remote.size is not None and self._position >= self._remote.size):
                return memoryview(b"")
            self._held = self.read_some(self._position, count)
            self._held_at, skip = self._position, 0
        data = self._held[skip : skip + count]
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._advance(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._advance(_READ_ALL_BYTES), b""))


class RemoteStream(ObjectStream):
    """One open-ended request, and beside it a few pieces, all within its share of memory."""

    def __init__(self, remote: RemoteObject, plan: ReadPlan, share: Share) -> None:
        super().__init__(remote)
        self._plan, self._share = plan, share
        self._pieces: dict[Fetch, int] = {}  # each with the count of pieces that led up to it
        self._jumps = 0
        self._main: Fetch | None = None
        self._reached: int | None = None
        """Once `read_ahead` leads the main request: how far the reader has followed it."""
        self._main_stop: int | None = None
        self._pieces_since_main = 0
        if plan is ReadPlan.WHOLE:
            self._stream_from(0)

    @property
    def _main_limit(self) -> int:
        memory = self._share.memory
        return max(memory * 3 // 4 - _CLIENT_BYTES, memory // 8)

    def read_some(self, position: int, count: int) -> memoryview:
        if self._main is not None and not self._main.keeps_all:
            self._main.limit = self._main_limit
        fetch = self._fetch_for(position, count)
        data = fetch.read(position)
        if fetch is self._main and self._reached is not None:
            self._reached, self._pieces_since_main = max(self._reached, position + len(data)), 0
        return data

    def read_whole(self) -> None:
        self._plan = ReadPlan.WHOLE
        if self._main is None:
            self._stream_from(0)

    def read_ahead(self, start: int, stop: int | None) -> None:
        self._plan, self._reached = ReadPlan.PARTS, start
        if start != stop and not (
            self._main and self._main.covers(start) and self._main_stop == stop
        ):
            self._main_stop = stop
            self._stream_from(start)

    def _is_led_to(self, position: int) -> bool:
        """A look at another column, far ahead, must not make the main request drop its bytes."""
        return self._reached is None or position <= self._reached + _STRIDE_BYTES

    def _has_left_main(self, position: int) -> bool:
        """Whether the reader now runs on elsewhere, within the bytes that it has announced."""
        is_announced = self._main_stop is None or position < self._main_stop
        is_led = self._reached is not None and self._main is not None
        return is_led and is_announced and self._pieces_since_main >= _STREAK_TO_STREAM

    def _fetch_for(self, position: int, count: int) -> Fetch:
        for fetch in (*self._pieces, self._main):
            if fetch is not None and fetch.job.is_inherited:
                self._main, self._pieces = None, {}
                break
            is_usable = fetch is not self._main or self._is_led_to(position)
            if fetch is not None and is_usable and fetch.covers(position):
                return fetch
        if self._remote.has_ranges is False:
            return self._stream_from(position)
        gap = 0 if self._plan is ReadPlan.PARTS else _GAP_BYTES
        for piece in self._pieces:
            if 0 <= position - (piece.stop or 0) <= gap:
                streak = self._pieces.pop(piece) + 1
                piece.close()
                may_stream = self._plan is not ReadPlan.PARTS or self._has_left_main(position)
                if streak >= _STREAK_TO_STREAM and may_stream:
                    return self._stream_from(position)
                return self._add_piece(position, count, streak)
        self._jumps += 1
        fits = (self._remote.size or self._main_limit) < self._main_limit
        if self._plan is ReadPlan.WHOLE and self._jumps >= _JUMPS_TO_KEEP_ALL and fits:
            return self._stream_from(0, keeps_all=True)  # a zip whose members lie in no order
        return self._add_piece(position, count, 0)

    def _stream_from(self, position: int, keeps_all: bool = False) -> Fetch:
        if self._main is not None:
            self._main.close()
        self._main = Fetch(self._remote, position, self._main_stop, self._main_limit, keeps_all)
        self._reached = None if self._reached is None else position
        return self._main

    def _add_piece(self, position: int, count: int, streak: int) -> Fetch:
        if len(self._pieces) == _MOST_PIECES:
            oldest = next(iter(self._pieces))
            del self._pieces[oldest]
            oldest.close()
        growth = min(streak, 7) if self._reached is None else 0
        stop = position + max(count, _PIECE_BYTES << growth)
        piece = Fetch(self._remote, position, stop, self._share.memory // 16)
        self._pieces[piece] = streak
        self._pieces_since_main += 1
        return piece

    def close(self) -> None:
        for fetch in (self._main, *self._pieces):
            if fetch is not None:
                fetch.close()
        self._main, self._pieces, self._held = None, {}, memoryview(b"")
        super().close()


def stream_within(share: Share, remote: RemoteObject, plan: ReadPlan) -> ObjectStream:
    return (RemoteStream if share.may_stream else PiecewiseStream)(remote, plan, share)


class PiecewiseStream(ObjectStream):
    """For one of very many objects being read, as in a large blend.

    It is fetched in small pieces, one ahead of its reader, and holds no connection between them.
    """

    def __init__(self, remote: RemoteObject, plan: ReadPlan, share: Share) -> None:
        super().__init__(remote)
        self._share = share
        self._piece: Fetch | None = None
        self._next = self._fetch_early(0) if plan is ReadPlan.WHOLE else None

    def read_some(self, position: int, count: int) -> memoryview:
        piece = self._piece = self._piece_for(position, count)
        data = piece.read(position)
        stop, size = piece.stop, self._remote.size
        if self._next is None and stop is not None and size is not None and stop < size:
            self._next = self._fetch_early(stop)
        return data

    def _piece_for(self, position: int, count: int) -> Fetch:
        if self._piece is not None and _serves(self._piece, position):
            return self._piece
        upcoming = self._next
        if upcoming is not None and _serves(upcoming, position):
            self._next = None
            self._drop_pieces()
            return upcoming
        self._drop_pieces()
        return self._fetch(position, count)

    def _fetch(self, position: int, count: int) -> Fetch:
        usual = min(max(self._share.memory // 3, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
        # With room for the whole piece, its connection is free for others as soon as it is here.
        return Fetch(self._remote, position, position + max(count, usual), 2 * usual)

    def _fetch_early(self, position: int) -> Fetch | None:
        return self._fetch(position, 0) if running_jobs() < 2 * MOST_STREAMS else None

    def _drop_pieces(self) -> None:
        for piece in (self._piece, self._next):
            if piece is not None:
                piece.close()
        self._piece = self._next = None

    def close(self) -> None:
        self._drop_pieces()
        self._held = memoryview(b"")
        super().close()


def _serves(piece: Fetch, position: int) -> bool:
    return not piece.job.is_inherited and piece.covers(position)
