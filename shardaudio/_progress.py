"""The progress bar of the library and the command, on standard error."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

_byte_listener: Callable[[int], None] | None = None


def count_bytes(count: int) -> None:
    """Report bytes that were read or written, so that the bar moves within a long shard.

    Any thread may call it, also in a worker of a `ProcessPool`.
    """
    if listener := _byte_listener:
        listener(count)


def listen_for_bytes(listener: Callable[[int], None] | None) -> None:
    """Choose what gets this process's calls of `count_bytes`."""
    global _byte_listener
    _byte_listener = listener


class ProgressBar:
    """Shows one task at a time.

    Args:
        show: Whether to show it. By default, only on a terminal.
        leave: Whether a finished bar stays on the screen.
    """

    def __init__(self, show: bool | None = None, leave: bool = False) -> None:
        self._show, self._leave = show, leave
        self._bar: Any = None
        self._bytes = 0

    def start(self, task: str, total: int | None, unit: str) -> None:
        """End any earlier task, and begin one of `total` steps. None is an unknown number."""
        self.close()
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        if self._show or (self._show is None and is_terminal):
            self._bar = _tqdm(desc=task, total=total, unit=f" {unit}s", leave=self._leave)
            listen_for_bytes(self._add_bytes)

    def advance(self, count: int = 1) -> None:
        if self._bar is not None:
            self._bar.update(count)

    def _add_bytes(self, count: int) -> None:
        self._bytes += count
        if (bar := self._bar) is not None:
            bar.set_postfix_str(bar.format_sizeof(self._bytes, "B"), refresh=False)
            bar.update(0)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the bar while the block prints."""
        with contextlib.nullcontext() if self._bar is None else self._bar.external_write_mode():
            yield
            sys.stdout.flush()

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            listen_for_bytes(None)
            bar.close()


def _tqdm(**options: Any) -> Any:
    from tqdm import tqdm  # Only here, so that a run without a bar does not wait for it.

    class ThreadlessBar(tqdm):
        monitor_interval = 0  # tqdm's own thread would outlive the bar, and be there at a fork.

    with contextlib.suppress(OSError):  # Standard error may be no terminal.
        if not all(os.get_terminal_size(sys.stderr.fileno())):
            # A terminal of no stated size, as in many containers, would get no bar.
            options |= {"ncols": 80, "nrows": 24}
    return ThreadlessBar(miniters=0, **options)
