"""Looks for the index beside a shard that is about to be streamed."""

from __future__ import annotations

import functools
import os
import threading
import warnings

from .._importing import importing
from ..errors import StorageError
from ..storage._address import Address
from ..storage._redact import redact
from ._beside import Beside, index_beside

_ANSWER_SECONDS, _ANSWER_AGAIN_SECONDS = 5.0, 0.5

_mute_servers: set[str] = set()


class IndexLookup:
    """For a remote shard it starts at once, in a thread, so one made early costs no waiting."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._process = os.getpid()
        self._has_answered = has_answered = threading.Event()
        self._call = None
        if address.path is None:
            with importing:
                from ..storage.remote._loop import BackgroundCall

            self._call = BackgroundCall(functools.partial(index_beside, address, has_answered.set))
            self._call.future.add_done_callback(lambda _: has_answered.set())

    def result(self) -> Beside | None:
        """Call it once the shard itself has answered."""
        try:
            if self._call is None or self._process != os.getpid():
                return index_beside(self.address)
            self._await_answer()
            beside, self._call = self._call.future.result(), None
            return beside
        except StorageError as error:
            self.close()
            warnings.warn(
                f"{redact(self.address.url)} is read without the checksums of any index beside it: "
                f"{error}",
                stacklevel=2,
            )
            return None

    def _await_answer(self) -> None:
        """Some servers meet an unknown name with a 500 or a hang-up, which is no outage."""
        server = self.address.url.rpartition("://")[2].partition("/")[0]
        seconds = _ANSWER_AGAIN_SECONDS if server in _mute_servers else _ANSWER_SECONDS
        if not self._has_answered.wait(seconds):
            _mute_servers.add(server)
            raise StorageError("the server does not say whether there is one.")
        _mute_servers.discard(server)

    def close(self) -> None:
        if self._call is not None:
            self._call.cancel()

    __del__ = close
