"""A remote object that is one of very many being read, as in a large blend.

It is fetched in small pieces, one ahead of its reader, and holds no connection between them.
"""

from __future__ import annotations

from .._access import ReadPlan
from .._budget import MOST_STREAMS, Share
from ._fetch import Fetch
from ._loop import running_jobs
from ._object import RemoteObject
from ._stream import ObjectStream, RemoteStream

_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 15, 1 << 20


def stream_within(share: Share, remote: RemoteObject, plan: ReadPlan) -> ObjectStream:
    return (RemoteStream if share.may_stream else PiecewiseStream)(remote, plan, share)


class PiecewiseStream(ObjectStream):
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
