"""The one background thread of a process, on which all transfers run.

It is not fsspec's. That one waits with epoll, whose set of sockets a fork shares: a child that so
much as collects an inherited connection takes it out of its parent's set, and the parent stalls.
`poll` keeps no state in the kernel.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import os
import selectors
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from ..._importing import at_fork

T = TypeVar("T")

_THREAD_NAME = "shardaudio-io"
_CANCEL_SECONDS = 2

_current: dict[str, asyncio.AbstractEventLoop] = {}
_inherited: list[object] = []  # held, so that a child finalises none
_tasks: set[asyncio.Task[Any]] = set()
_current_call: contextvars.ContextVar[BackgroundCall[Any] | None] = contextvars.ContextVar(
    "current_call", default=None
)


def _after_fork() -> None:
    _inherited.extend([*_current.values(), *_tasks])
    _current.clear()
    _tasks.clear()


at_fork(after_in_child=_after_fork)


def event_loop() -> asyncio.AbstractEventLoop:
    if not _current:
        selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
        loop = asyncio.SelectorEventLoop(selector())
        if _current.setdefault("loop", loop) is loop:
            threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
        else:
            loop.close()
    return _current["loop"]


def running_jobs() -> int:
    return len(_tasks)


class Job(Generic[T]):
    """A coroutine that runs in the background."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._process = os.getpid()
        self._loop = event_loop()
        self._has_ended = threading.Event()
        self._loop.call_soon_threadsafe(self._start, coroutine)

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(coroutine)
        _tasks.add(self._task)
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        _tasks.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log it
        self._has_ended.set()

    @property
    def is_inherited(self) -> bool:
        """Whether it belongs to the process that this one was forked from."""
        return self._process != os.getpid()

    @property
    def may_be_awaited(self) -> bool:
        return not self.is_inherited and _may_wait()

    def result(self) -> T:
        try:
            if call := _current_call.get():
                call.wait_for_job(self)
            self._has_ended.wait()
        except BaseException:
            self.cancel()
            raise
        return self._task.result()

    def cancel(self) -> None:
        """Returns when the job has cleaned up."""
        if self.is_inherited or self._has_ended.is_set():
            return
        self._loop.call_soon_threadsafe(self._insist)
        if self.may_be_awaited:
            self._has_ended.wait(_CANCEL_SECONDS)

    def _insist(self) -> None:
        """A library may swallow a cancellation that meets one of its own timeouts."""
        if self._task.cancel():
            self._loop.call_later(_CANCEL_SECONDS / 4, self._insist)


class BackgroundCall(Generic[T]):
    """Blocking code on a thread of its own. Cancelling it fails the jobs that it waits for."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.future.set_running_or_notify_cancel()
        self._job: Job[Any] | None = None
        self._is_cancelled = False
        self._thread = threading.Thread(
            None, self._run, "shardaudio-background", [function], daemon=True
        )
        self._thread.start()

    def _run(self, function: Callable[[], T]) -> None:
        _current_call.set(self)
        try:
            self.future.set_result(function())
        except BaseException as error:
            self.future.set_exception(error)

    def wait_for_job(self, job: Job[Any]) -> None:
        self._job = job
        if self._is_cancelled:
            raise asyncio.CancelledError

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._job is not None:
            self._job.cancel()
        if _may_wait() and self._thread is not threading.current_thread():
            self._thread.join(_CANCEL_SECONDS)


def _may_wait() -> bool:
    """The garbage collector can run anywhere, the background thread and the exit included."""
    return threading.current_thread().name != _THREAD_NAME and not sys.is_finalizing()


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike an executor's, this thread ends with the call, and never holds up the exit."""
    return asyncio.wrap_future(BackgroundCall(function).future)
