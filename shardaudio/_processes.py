"""The process pool of the library and the command.

The standard library's pools do not serve. They cannot end a job that is running, so Ctrl-C would
wait for whole shards, and their workers outlive a parent that is killed. Unless they fork, they
import the user's script again, and they cannot start from a DataLoader's worker.

The parent and each worker exchange pickles over two pipes. A job goes out. Back come any counts of
bytes for the progress bar, and then one `_JobReply`.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

from ._progress import count_bytes, listen_for_bytes
from ._wording import is_for_command, set_for_command
from .errors import ShardAudioError

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_BYTES_AHEAD = 512 << 20
_POLL_SECONDS = 0.2
_WORKER_PROGRAM = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from {__name__} import _serve_standard_streams
_serve_standard_streams()
"""


class WorkerDiedError(ShardAudioError):
    """A worker process ended in the middle of a job, or could not start."""


class _JobReply(NamedTuple):
    result: Any
    error: Exception | None
    warnings: list[tuple[str, type[Warning]]]


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class InlineExecutor(Executor):
    """Runs a job at once, in the thread that submits it."""

    def submit(self, function: Callable[..., Result], /, *args: Any) -> Future[Result]:  # type: ignore[override]
        future: Future[Result] = Future()
        future.set_result(function(*args))
        return future


class ProcessPool(Executor):
    """Runs jobs in worker processes. Their errors and warnings come back to this one.

    Args:
        count: The number of workers. With 1 there is none, and a job runs when it is submitted.
        may_fork: Fork the workers on Linux, which spares them their imports. That is safe in the
            command, but not in a user's program, which may have threads or have started CUDA.
    """

    def __init__(self, count: int, may_fork: bool = False) -> None:
        self.count = count
        self._is_shut_down = False
        self._workers: list[_PoolWorker] = []
        self._idle: queue.SimpleQueue[_PoolWorker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count)  # Each waits for one worker's reply.
        try:
            for _ in range(count if count > 1 else 0):
                self._workers.append(_PoolWorker(fork=may_fork and sys.platform == "linux"))
                self._idle.put(self._workers[-1])
        except BaseException:
            self.shutdown()
            raise

    def submit(self, function: Callable[..., Result], /, *args: Any) -> Future[Result]:  # type: ignore[override]
        if not self._workers:
            return InlineExecutor().submit(function, *args)
        return self._threads.submit(self._run, function, args)

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        job = pickle.dumps((function, args, is_for_command()))
        worker = self._idle.get()
        try:
            reply = worker.ask(job)
        except Exception:
            worker.kill()  # If it still lives, its next reply could be this job's.
            if self._is_shut_down:
                raise CancelledError from None
            raise WorkerDiedError(
                "a worker process died, most likely for lack of memory. Try fewer --workers."
            ) from None
        finally:
            self._idle.put(worker)
        for message, category in reply.warnings:
            warnings.warn(message, category, stacklevel=1)
        if reply.error is not None:
            raise reply.error
        return reply.result

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """End the workers, and with them any jobs that still run."""
        self._is_shut_down = True
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()


class _PoolWorker:
    """The parent's side of one worker process."""

    def __init__(self, fork: bool) -> None:
        job_reader, job_writer = os.pipe()
        reply_reader, reply_writer = os.pipe()
        self._jobs, self._replies = os.fdopen(job_writer, "wb"), os.fdopen(reply_reader, "rb")
        self._wait: Callable[[], object]
        try:
            if fork:
                child = multiprocessing.get_context("fork").Process(
                    target=self._serve_forked, args=(job_reader, reply_writer), daemon=True
                )
                child.start()
                self.kill, self._wait = child.kill, child.join
            else:
                command = [sys.executable, "-c", _WORKER_PROGRAM, *map(os.path.abspath, sys.path)]
                program = subprocess.Popen(command, stdin=job_reader, stdout=reply_writer)
                self.kill, self._wait = program.kill, program.wait
        finally:
            os.close(job_reader)
            os.close(reply_writer)

    def _serve_forked(self, jobs: int, replies: int) -> NoReturn:
        self._jobs.close()  # Otherwise the pipe would not end with the parent.
        self._replies.close()
        _serve(jobs, replies)

    def ask(self, job: bytes) -> _JobReply:
        self._jobs.write(job)
        self._jobs.flush()
        while not isinstance(reply := pickle.load(self._replies), _JobReply):
            count_bytes(reply)
        return reply

    def close(self) -> None:
        self._wait()
        self._replies.close()
        with contextlib.suppress(OSError):  # Part of a job may still be in the buffer.
            self._jobs.close()


def _serve_standard_streams() -> NoReturn:
    """Move the pipes aside, so that nothing that a job reads or prints gets into them."""
    jobs, replies = os.dup(0), os.dup(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    _serve(jobs, replies)


def _serve(job_descriptor: int, reply_descriptor: int) -> NoReturn:
    """A worker's loop."""
    # The parent gets Ctrl-C too, and ends us. SIG_IGN would pass on to `pipe:` commands.
    signal.signal(signal.SIGINT, lambda *_: None)
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(os.fdopen(job_descriptor, "rb"), jobs)).start()
    sender = _ReplySender(os.fdopen(reply_descriptor, "wb"))
    listen_for_bytes(sender.count_bytes)
    try:
        while True:
            function, args, for_command = jobs.get()
            set_for_command(for_command)
            sender.send(_reply_to(function, args))
    finally:
        os._exit(1)


def _receive(pipe: IO[bytes], jobs: queue.SimpleQueue[Any]) -> NoReturn:
    """Runs in a thread, so that a worker ends with its parent even in the middle of a job."""
    try:
        while True:
            jobs.put(pickle.load(pipe))
    finally:
        os._exit(1)


def _reply_to(function: Callable[..., Any], args: tuple[Any, ...]) -> _JobReply:
    result = error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)  # The parent's filters decide.
        try:
            result = function(*args)
        except Exception as raised:
            error = raised
    return _JobReply(result, error, [(str(each.message), each.category) for each in caught])


class _ReplySender:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._unsent_bytes, self._sent_at = 0, 0.0

    def send(self, message: _JobReply | int) -> None:
        self._pipe.write(pickle.dumps(message))
        self._pipe.flush()

    def count_bytes(self, count: int) -> None:
        self._unsent_bytes += count
        if time.monotonic() - self._sent_at > _POLL_SECONDS:
            self.send(self._unsent_bytes)
            self._unsent_bytes, self._sent_at = 0, time.monotonic()


def result_of(future: Future[Result]) -> Result:
    """Like `future.result()`, which sleeps through a Ctrl-C that comes just as it begins."""
    while not future.done():
        concurrent.futures.wait([future], _POLL_SECONDS)
    return future.result()


def in_order(
    executor: Executor,
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    ahead: int,
    size_of: Callable[[Job], int] = lambda job: 0,
) -> Iterator[tuple[Job, Result]]:
    """Like `executor.map`, but it yields each job with its result, and in bounded memory.

    It runs at most `ahead` jobs, and 512 MiB by `size_of`, ahead of the consumer.
    """
    pending: deque[tuple[Job, Future[Result]]] = deque()
    pending_bytes = 0
    for job in jobs:
        pending.append((job, executor.submit(function, job)))
        pending_bytes += size_of(job)
        while pending and (
            len(pending) > ahead or pending_bytes > _MOST_BYTES_AHEAD or pending[0][1].done()
        ):
            first, future = pending.popleft()
            pending_bytes -= size_of(first)
            yield first, result_of(future)
    while pending:
        first, future = pending.popleft()
        yield first, result_of(future)
