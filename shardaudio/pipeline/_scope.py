"""A scope says which epoch and which pass is being read, and holds the tally.

It reaches a pipeline through a context variable, and so also through code that knows nothing of
us, such as webdataset's RandomMix or a user's own IterableDataset.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import get_worker_info

from ._lane import Rank
from ._random import make_key
from ._snapshot import VERSION
from ._tally import Tally

CURRENT: ContextVar[Scope | None] = ContextVar("shardaudio_scope", default=None)
END: Any = object()
_COUNTED = "_shardaudio_counted"


@dataclass
class Scope:
    # What the order follows.
    epoch: int | None
    """None under a stock loader until `set_epoch` is called."""
    seed: int | None = None
    further: int = 0
    """Under a stock loader, how many passes this lane has begun since `set_epoch`."""
    chosen_at: int = 0
    """The time of the latest `set_epoch` that `epoch` takes into account."""
    passes: tuple[int, ...] = ()
    """The number of the current pass in each enclosing pipeline, outermost first."""
    rerun: int = 0
    """How many passes over the same shards had ended when this one began."""
    version: int = VERSION
    """A run that was resumed from a state of version 1 keeps that version's order."""

    # Which lane gets what.
    deal: int = 0
    """An epoch on which all ranks agree. Which rank gets which samples follows it alone."""
    turn: int = 0
    """By how many ranks the deal is moved on."""
    in_group: Rank | None = None
    """The rank in the loader's `group=`."""
    may_split: bool = False
    """A dataset may split by rank though it was given no `nodesplitter`."""
    split_later: frozenset[str] = frozenset()
    """The levels, "rank" and "worker", by which an enclosing pipeline splits."""
    ranks_alike: bool = False
    """All ranks read everything, in one order."""
    is_unsplit: bool = False
    """This lane's share was empty, so that it reads everything in this pass."""
    share: float = 1.0
    """Of the worker's memory for reading ahead."""

    tally: Tally = field(default_factory=Tally)
    chosen: dict[str, int] = field(default_factory=dict)
    """What was left to chance because there is no epoch. A state keeps it."""
    _begun: WeakKeyDictionary[object, int] = field(default_factory=WeakKeyDictionary)
    _ended: Counter[Hashable] = field(default_factory=Counter)
    _pid: int = field(default_factory=os.getpid)

    @property
    def is_repeatable(self) -> bool:
        return self.epoch is not None or self.seed is not None

    def key(self, *salt: object, seed: int | None = None) -> int:
        """A random key for this pass, alike in a rank's workers. Nesting does not change it."""
        seed = self.seed or 0 if seed is None else seed
        return make_key(seed, self.epoch or 0, self._later_passes(), *salt)

    def deal_key(self, *salt: object, seed: int | None = None) -> int:
        """Alike in all ranks, whatever their seeds, and however often each has iterated."""
        if self.version == 1:
            return self.key(*salt, seed=seed)
        return make_key(0, self.deal, self._later_passes(), *salt)

    def lane_key(self, *salt: object, seed: int | None = None) -> int:
        """Also differs in each further pass under a stock loader. Lanes may not agree."""
        return self.renewed(self.key(*salt, seed=seed))

    def renewed(self, key: int) -> int:
        return make_key(key, self.further) if self.further else key

    def own_key(self, *salt: object) -> int:
        """Also differs for a pipeline that is built anew for each pass."""
        return self.lane_key(*salt, self.rerun)

    def _later_passes(self) -> tuple[tuple[int, int], ...]:
        return tuple((i, n) for i, n in enumerate(reversed(self.passes)) if n)

    def random_key(self, *salt: object) -> int:
        """Differs in each run and each lane."""
        self.settle()
        return self.own_key(*salt, self.chosen["entropy"])

    def workers_key(self, *salt: object) -> int:
        """Differs in each epoch, but not between the workers of one loader."""
        self.settle()
        return self.key(*salt, self.chosen["workers"])

    def settle(self) -> None:
        """Draw what is left to chance, unless that is done."""
        self.chosen.setdefault("entropy", int(os.urandom(6).hex(), 16))
        # A DataLoader draws one base seed for all its workers whenever it starts them.
        worker = get_worker_info()
        self.chosen.setdefault("workers", worker.seed - worker.id if worker else 0)

    def choose(self, name: str, number: int) -> int:
        """`number`, or what this pass had in its place before it was resumed."""
        return self.chosen.setdefault(f"{name} {self.passes} {self.rerun}", number)

    def inner(self, number: int, seed: int | None = None) -> Scope:
        """The scope of a pass. `seed` is its pipeline's own."""
        return replace(
            self,
            seed=self.seed if seed is None else seed,
            passes=(*self.passes, number),
            rerun=number,
            _begun=WeakKeyDictionary(),
            _ended=Counter(),
        )

    def begin_pass(self, owner: object, corpus: Hashable, seed: int | None = None) -> Scope:
        """The scope of an object's next pass."""
        number = self._begun.get(owner, 0)
        self._begun[owner] = number + 1
        scope = self.inner(number, seed)
        scope.rerun = self._ended[corpus]
        return scope

    def end_pass(self, corpus: Hashable) -> None:
        self._ended[corpus] += 1

    def skip_passes(self, owner: object, corpus: Hashable, count: int) -> None:
        self._begun[owner] = self._ended[corpus] = count

    def handle(self, handler: Callable[[Exception], object], error: Exception) -> bool:
        """Put an error to a handler, and count it, once, unless the handler raises."""
        goes_on = bool(handler(error))
        if not vars(error).get(_COUNTED):
            vars(error)[_COUNTED] = True
            self.tally.skip(error, goes_on)
        return goes_on

    def iterate(self, start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """Iterate with this scope current, but only while a value is being made."""
        iterator = None
        while True:
            token = CURRENT.set(self)
            try:
                if iterator is None:
                    iterator = iter(start())
                value = next(iterator, END)
            finally:
                CURRENT.reset(token)
            if value is END:
                return
            yield value


def current_scope() -> Scope | None:
    scope = CURRENT.get()
    return scope if scope is not None and scope._pid == os.getpid() else None


def enclosing_scope() -> Scope:
    return current_scope() or Scope(None)
