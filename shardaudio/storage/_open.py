"""Opens a path, a `pipe:` command or an fsspec URL. Callers add the URL to its errors."""

from __future__ import annotations

import contextlib
import io
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, cast

from .._importing import importing
from ..errors import StorageError
from . import _fsspec_instances  # noqa: F401  # Its hook must be in place before workers are forked.
from ._access import ReadPlan
from ._local import local_path, open_local, open_path
from ._stream import BUFFER_BYTES, adapt

__all__ = ["is_remote", "local_path", "open_path", "open_url"]


def is_remote(url: str) -> bool:
    return local_path(url) is None and url != "-" and not url.startswith("pipe:")


def open_url(
    url: str,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    plan: ReadPlan = ReadPlan.WHOLE,
) -> io.BufferedReader:
    if is_remote(url):
        with importing:
            from ._remote import open_remote

        return open_remote(url, options, timeout, plan)
    if (path := local_path(url)) is not None:
        return open_local(path)
    if url == "-":
        return adapt(sys.stdin.buffer, seekable=False)
    return io.BufferedReader(Pipe(url[5:], timeout), BUFFER_BYTES)


def _are_commands_refused() -> bool:
    """webdataset's switch, which a program may also set. Importing it here would load torch."""
    by_variable = os.environ.get("WDS_SECURE", "0") not in ("", "0")
    return bool(getattr(sys.modules.get("webdataset.utils"), "enforce_security", by_variable))


class Pipe(io.RawIOBase):
    """The command runs in a session of its own, so that closing ends all that it started."""

    def __init__(self, command: str, timeout: float | None = None) -> None:
        if _are_commands_refused():
            raise StorageError("pipe: URLs are refused while WDS_SECURE is set. Use a plain URL.")
        self._owner = os.getpid()
        self._timeout = timeout
        self._process = subprocess.Popen(
            command, shell=True, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        self._output = cast(io.FileIO, self._process.stdout)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._timeout is not None and hasattr(selectors, "PollSelector"):  # not on Windows
            self._wait(self._timeout)
        count = self._output.readinto(buffer) or 0
        if not count and len(buffer) and (status := self._process.wait()):
            raise StorageError(
                f"the command failed with exit status {status}, so its output may be truncated. "
                "Run it in a shell to see why."
            )
        return count

    def _wait(self, timeout: float) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            if not selector.select(timeout):
                raise StorageError(
                    f"the command timed out: it gave nothing for {timeout:g} s. Raise timeout=, or "
                    "use a plain URL, which is retried."
                )

    def close(self) -> None:
        if not self.closed and hasattr(self, "_output"):
            if os.getpid() == self._owner and self._process.returncode is None:
                with contextlib.suppress(OSError, AttributeError):  # Windows has no groups.
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.kill()
                self._process.wait()
            self._output.close()
        super().close()
