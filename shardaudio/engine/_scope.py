"""The scope of a pass: what all stages of one pipeline share while they run in one lane.

The runner makes it, and each stage finds all of it on its `Context`.

It says which epoch and which pass is being read, makes the random keys, counts the statistics, and
holds the id of the value that is moving between the stages.

A pipeline within another gets a scope that is derived from the outer one's. That travels in a
context variable, and so also through code that knows nothing of us, such as webdataset's RandomMix
or a user's own IterableDataset.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary

from torch.utils.data import get_worker_info

from .._ranks import Rank
from ._ids import Id
from ._lane import Lane, Level
from ._random import make_key
from ._stats import Stats

Handler: TypeAlias = Callable[[Exception], bool | None]
"""Raises, or returns True to skip what failed, or False to stop."""
SharedBy: TypeAlias = Literal["ranks", "workers", "lane"]
"""Who must get the same random key: all ranks, the workers of one rank, or nobody else."""

VERSION = 2
"""Of saved states, and of the order that follows from a seed."""

CURRENT: ContextVar[Scope | None] = ContextVar("shardaudio_scope", default=None)
END: Any = object()
"""What `next(iterator, END)` gives at the end. None will not do, since it may be a value."""
_COUNTED = "_shardaudio_counted"


@dataclass
class Scope:
    # What the order follows.
    epoch: int | None
    """None under another library's loader, until `set_epoch` is called."""
    seed: int | None = None
    extra_passes: int = 0
    """Under another library's loader, how many passes this lane has begun since `set_epoch`."""
    set_epoch_time: int = 0
    """The time of the latest `set_epoch` that `epoch` takes into account."""
    passes: tuple[int, ...] = ()
    """The number of the current pass in each enclosing pipeline, outermost first."""
    is_endless: bool = False
    """Pass follows pass without end, here or in an enclosing pipeline."""
    earlier_passes: int = 0
    """How many passes over the same shards had ended when this one began."""
    version: int = VERSION
    """A run that was resumed from a state of version 1 keeps that version's order."""

    # Which lane gets what.
    lane: Lane = Lane(0, 1, 0, 1)  # noqa: RUF009
    split_epoch: int = 0
    """An epoch on which all ranks agree. Which rank gets which samples follows it alone."""
    rank_shift: int = 0
    """Each rank takes the share of the rank that is so many places after it."""
    in_group: Rank | None = None
    """The rank in the loader's `group=`."""
    may_split: bool = False
    """A dataset may split by rank though it was given no `nodesplitter`."""
    split_later: frozenset[Level] = frozenset()
    """The levels by which an enclosing pipeline splits."""
    ranks_alike: bool = False
    """All ranks read everything, in one order."""
    is_unsplit: bool = False
    """This lane's share was empty, so that it reads everything in this pass."""
    memory_share: float = 1.0
    """This pipeline's part of the worker's memory for reading ahead."""

    # What changes as the pass runs.
    current_id: Id = 0
    """The id of the value that a stage has just been given, or is about to yield."""
    stats: Stats = field(default_factory=Stats)
    by_chance: dict[str, int] = field(default_factory=dict)
    """The numbers that were left to chance because there is no epoch. A state keeps them."""
    _begun: WeakKeyDictionary[object, int] = field(default_factory=WeakKeyDictionary)
    _ended: Counter[Hashable] = field(default_factory=Counter)
    _pid: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        # Each stage's `Context` shares this dict, and reads a plain one three times as fast.
        self.__dict__ = dict(vars(self).items())

    # Ids

    def with_ids(self, values: Iterable[Any]) -> Iterator[tuple[Id, Any]]:
        """Pair each value with its id."""
        return ((self.current_id, value) for value in values)

    def without_ids(self, pairs: Iterable[tuple[Id, Any]]) -> Iterator[Any]:
        """Yield the value of each pair, with its id as the current one."""
        for value_id, value in pairs:
            self.current_id = value_id
            yield value

    # Randomness

    def pass_key(self, *salt: object, shared_by: SharedBy, seed: int | None = None) -> int:
        """A random key for this pass. Wrapping a pipeline in another does not change it.

        Args:
            salt: Tells this use of randomness from all others.
            shared_by: A key that is shared follows only what its sharers agree on. Ranks may
                differ in their seeds, and lanes in how many passes they have counted.
            seed: Takes the place of the scope's own.
        """
        later_passes = tuple((depth, n) for depth, n in enumerate(reversed(self.passes)) if n)
        if shared_by == "ranks" and self.version > 1:
            return make_key(0, self.split_epoch, later_passes, *salt)
        if seed is None:
            seed = self.seed or 0
        key = make_key(seed, self.epoch or 0, later_passes, *salt)
        return self.for_this_pass(key) if shared_by == "lane" else key

    def for_this_pass(self, key: int) -> int:
        """Vary a key with the passes that this lane has counted by itself."""
        return make_key(key, self.extra_passes) if self.extra_passes else key

    def fresh_salt(self, shared_by: SharedBy) -> tuple[int, ...]:
        """Salt that makes a key new in each pass, even where nobody gave a seed or an epoch."""
        if shared_by == "ranks":
            return (0,)
        if self.epoch is not None or self.seed is not None:
            return (0,) if shared_by == "workers" else (self.earlier_passes,)
        self.draw_entropy()
        if shared_by == "workers":
            return (self.by_chance["workers"],)
        return self.by_chance["entropy"], self.earlier_passes

    def draw_entropy(self) -> None:
        """Draw what is left to chance, unless that is done."""
        self.by_chance.setdefault("entropy", int(os.urandom(6).hex(), 16))
        # A DataLoader draws one base seed for all its workers whenever it starts them.
        worker = get_worker_info()
        self.by_chance.setdefault("workers", worker.seed - worker.id if worker else 0)

    def remember(self, name: str, number: int) -> int:
        """Keep `number` in the state. After a resume, return the one that was kept instead."""
        return self.by_chance.setdefault(f"{name} {self.passes} {self.earlier_passes}", number)

    # Passes within this one

    def inner(self, number: int) -> Scope:
        """The scope of pass `number` of a pipeline, or of dataset `number` of a mix."""
        return replace(
            self,
            passes=(*self.passes, number),
            earlier_passes=number,
            current_id=0,
            _begun=WeakKeyDictionary(),
            _ended=Counter(),
        )

    def begin_pass(self, owner: object, corpus: Hashable) -> Scope:
        """The scope of the next pass of `owner`, which reads the shards named by `corpus`."""
        number = self._begun.get(owner, 0)
        self._begun[owner] = number + 1
        scope = self.inner(number)
        scope.earlier_passes = self._ended[corpus]
        return scope

    def end_pass(self, corpus: Hashable) -> None:
        self._ended[corpus] += 1

    def skip_passes(self, owner: object, corpus: Hashable, count: int) -> None:
        self._begun[owner] = self._ended[corpus] = count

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

    # Errors

    def handle(self, handler: Handler, error: Exception) -> bool:
        """Put an error to a handler, and count it once. Returns whether to go on."""
        goes_on = bool(handler(error))
        if not vars(error).get(_COUNTED):
            vars(error)[_COUNTED] = True
            self.stats.skip(error, goes_on)
        return goes_on


def current_scope() -> Scope | None:
    """That of the pipeline which is asking for a value. A forked worker does not inherit it."""
    scope = CURRENT.get()
    return scope if scope is not None and scope._pid == os.getpid() else None


def enclosing_scope() -> Scope:
    return current_scope() or Scope(None)
