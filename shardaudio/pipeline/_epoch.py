"""What a dataset knows of epochs. It lies in shared memory, so that any loader's workers see it.

`set_epoch` *chooses* an epoch. Without a further choice, each pass counts on from there.
"""

from __future__ import annotations

import operator
import os
import time
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

from ._lane import Lane

_RANK_SLOTS, _WORKER_SLOTS = 8, 32


class Choice(NamedTuple):
    """A call of `set_epoch`. Of several, the latest holds. `Choice()` stands for none."""

    time: int = 0
    epoch: int = 0


class Clock:
    """Puts calls of `set_epoch` in order, even if the system's clock stands still or goes back."""

    latest = 0

    @classmethod
    def tick(cls) -> int:
        cls.latest = max(time.time_ns(), cls.latest + 1)
        return cls.latest


class SharedNumbers:
    """Shared with child processes. Any other pickle is a copy."""

    def __init__(self, count: int) -> None:
        self._own(count)

    def _own(self, values: list[int] | int) -> None:
        self.numbers, self._owner = RawArray("q", values), os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        is_for_child = get_spawning_popen() is not None
        return {**self.__dict__, "numbers": self.numbers if is_for_child else self.numbers[:]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["numbers"], list):
            self._own(state["numbers"])


class ChosenEpoch(SharedNumbers):
    """It follows its `origin` whenever that was set last, and never changes it."""

    def __init__(self, origin: ChosenEpoch | None = None) -> None:
        super().__init__(2)
        self._origins: list[ChosenEpoch] = [*origin._origins, origin] if origin else []

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        Clock.latest = max(Clock.latest, self.numbers[0])

    def get(self) -> Choice:
        return max(Choice(*each.numbers) for each in (*self._origins, self))

    def set(self, epoch: int) -> None:
        if operator.index(epoch) < 0:
            raise ValueError(f"An epoch must be at least 0, not {epoch}.")
        if self._owner != os.getpid():  # Ranks started from one parent must not share a cell.
            self._own(2)
        self.numbers[:] = Clock.tick(), operator.index(epoch)


class NextEpoch(SharedNumbers):
    """The first epoch that each lane has not read. It outlives workers that are made anew.

    Lanes count alone, and may disagree. So a count never decides which lane gets which samples.
    """

    def __init__(self) -> None:
        super().__init__(2 * _RANK_SLOTS * _WORKER_SLOTS)
        self._derived: dict[str, NextEpoch] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_derived": {}}

    def derived(self, stages: str) -> NextEpoch:
        """That of a copy with these further stages, which a program may make anew each epoch."""
        if stages not in self._derived:
            self._derived[stages] = NextEpoch()
        return self._derived[stages]

    def get(self, lane: Lane, choice: Choice) -> int:
        since, epoch = self.numbers[_slot(lane)]
        return int(max(epoch, choice.epoch)) if since >= choice.time else choice.epoch

    def set(self, lane: Lane, choice: Choice, epoch: int) -> None:
        self.numbers[_slot(lane)] = choice.time, epoch

    def set_for_rank(self, lane: Lane, choice: Choice, epoch: int) -> None:
        for worker in range(_WORKER_SLOTS):
            self.set(lane._replace(worker=worker), choice, epoch)


def _slot(lane: Lane) -> slice:
    start = 2 * (lane.rank % _RANK_SLOTS * _WORKER_SLOTS + lane.worker % _WORKER_SLOTS)
    return slice(start, start + 2)
