"""Runs contenders in turns, each in a process of its own, so that none shapes another's heap."""

import collections
import contextlib
import ctypes
import gc
import multiprocessing
import os
import random
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from shardaudio.formats.tar._sorted import _sorted_files

from .checks import Check

Work = Callable[[], Iterable[Any]]
_POLL_SECONDS = 0.005
_PAUSE_SECONDS = 0.2


@dataclass
class Contender:
    name: str
    work: Work
    check: Check | None
    """None for a bound, such as the floor, that does only a part of the work."""
    backend: str = ""
    processes: int = 1
    """So many independent processes each do the whole work, at once."""


@dataclass
class Result:
    cpu_seconds: list[float] = field(default_factory=list)
    wall_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0


def _cpu_seconds() -> float:
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + workers.ru_utime + workers.ru_stime


def _memory(pid: int) -> int:
    """Of a process and its workers, with shared pages counted once and files left out."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # The worker has just ended.
        return 0
    own = sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return own * 1024 + sum(_memory(int(worker)) for worker in workers)


def _serve(contender: Contender, commands: Connection) -> None:
    if contender.backend:
        os.environ["SHARDAUDIO_BACKEND"] = contender.backend
    while (command := commands.recv()) != "stop":
        _sorted_files.clear()  # Each pass pays for what a new worker would.
        start = _cpu_seconds()
        if command == "check" and contender.check:
            contender.check(contender.work())
        elif command == "settle":
            # What a first use imports or copies from the parent is no part of the work.
            next(iter(contender.work()))
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
        elif command == "weigh":
            for number, _ in enumerate(contender.work()):
                if not number:  # A buffer is fullest now, and must be seen so.
                    time.sleep(_PAUSE_SECONDS)
        else:
            collections.deque(contender.work(), maxlen=1)  # As a loop does, it holds the last one.
        commands.send(_cpu_seconds() - start)


class _Runner:
    def __init__(self, contender: Contender) -> None:
        self._name = contender.name
        self._commands, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.Process(target=_serve, args=(contender, theirs))
        self._process.start()
        theirs.close()

    def start(self, command: str) -> None:
        self._commands.send(command)

    def finish(self) -> float:
        try:
            return self._commands.recv()
        except EOFError:
            raise SystemExit(f"{self._name} failed.") from None

    def peak_bytes(self) -> int:
        """The parent's side counts too: a page that the child copies becomes the parent's alone."""
        self.start("settle")
        self.finish()
        before = peak = _memory(os.getpid())
        self.start("weigh")
        while not self._commands.poll(_POLL_SECONDS):
            peak = max(peak, _memory(os.getpid()))
        self.finish()
        return peak - before

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.start("stop")
        self._process.join()


def _in_turns(contenders: list[Contender], rounds: int) -> Iterator[tuple[str, float, float]]:
    """Each round has another order, since a turn's cost depends on what ran before it."""
    order = random.Random(0)
    with contextlib.ExitStack() as stack:
        teams = {
            each.name: [
                stack.enter_context(contextlib.closing(_Runner(each)))
                for _ in range(each.processes)
            ]
            for each in contenders
        }
        for command in ["check", *["run"] * rounds]:
            for name, runners in order.sample(list(teams.items()), len(teams)):
                start = time.perf_counter()
                for runner in runners:
                    runner.start(command)
                cpu = sum(runner.finish() for runner in runners)
                if command == "run":
                    yield name, cpu / len(runners), (time.perf_counter() - start) / len(runners)


def measure(contenders: list[Contender], rounds: int) -> dict[str, Result]:
    """Memory is sampled in a pass of its own, and the check is the warm-up of the timed ones."""
    gc.collect()
    gc.freeze()  # Otherwise a collection would copy every page that the imports filled.
    results = {each.name: Result() for each in contenders}
    for each in contenders:
        with contextlib.closing(_Runner(each)) as runner:
            results[each.name].peak_bytes = runner.peak_bytes() * each.processes
    for name, cpu, wall in _in_turns(contenders, rounds):
        results[name].cpu_seconds.append(cpu)
        results[name].wall_seconds.append(wall)
    return results
