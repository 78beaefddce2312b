"""Sources that can say where they stand: pipelines, mixes, and a loader's workers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ._deal import Deal, OldLanes
from ._ids import Id
from ._scope import Scope
from ._snapshot import Snapshot


class Source(Iterator[Any]):
    @property
    @abstractmethod
    def current(self) -> Id:
        """The id of the last value."""

    @abstractmethod
    def snapshot(self, as_patch: bool) -> Snapshot: ...

    def recall(self, ids: Sequence[Id]) -> Iterator[tuple[Id, Any]]:
        """Only if its outline says that it can."""
        raise NotImplementedError


class CountsEpochs:
    """A stage that counts its own starts, where no loader or `set_epoch` tells it the epoch."""

    @property
    def _times_started(self) -> int:
        raise NotImplementedError

    def _count_from(self, times_started: int) -> None:
        raise NotImplementedError


class Corpus(NamedTuple):
    urls: Sequence[str]
    storage_options: Mapping[str, Any] | None


@dataclass
class Outline:
    """What a state has to fit."""

    stages: list[tuple[str, bool]] = field(default_factory=list)
    """Descriptions, each with whether its settings may change when the layout does."""
    corpora: list[Corpus] = field(default_factory=list)
    replayed: list[str] = field(default_factory=list)
    """The stages for whose sake a resume replays."""
    can_recall: bool = True
    drops_rest: bool = False
    """A lane may end with inputs left over."""
    counting: list[CountsEpochs] = field(default_factory=list)

    def include(self, other: Outline) -> None:
        self.stages += other.stages
        self.corpora += other.corpora
        self.replayed += other.replayed
        self.counting += other.counting
        self.can_recall &= other.can_recall
        self.drops_rest |= other.drops_rest


class Resumable:
    def _is_resumable(self) -> bool:
        """False for a user's subclass that iterates in a way of its own."""
        return True

    def _start(self, scope: Scope, saved: Snapshot) -> Source:
        raise NotImplementedError

    def _redeal(self, scope: Scope, olds: OldLanes, deal: Deal) -> list[Snapshot]:
        """Pool what the old lanes have left, and return a snapshot for each of the deal's hands."""
        raise NotImplementedError

    def _outline(self) -> Outline:
        raise NotImplementedError


def is_resumable(source: object) -> bool:
    return isinstance(source, Resumable) and source._is_resumable()
