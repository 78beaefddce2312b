"""Sources that can be resumed (pipelines, mixes and a loader's workers), and the datasets in them.

A dataset within another is seen where torch's and webdataset's own classes keep theirs: at the
start of a `pipeline`, in `datasets`, or as `dataset`. One that is kept elsewhere still gets its
scope when it is iterated.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import webdataset
from torch.utils.data import DataLoader, IterableDataset

from ..engine._epoch import CountsEpochs
from ..engine._ids import Id
from ..engine._scope import Scope

State = TypeVar("State")


class StatefulIterator(Iterator[Any], Generic[State]):
    """An iterator that can say where it stands."""

    @property
    @abstractmethod
    def current_id(self) -> Id:
        """The id of the last value."""

    @abstractmethod
    def get_state(self, as_patch: bool) -> State:
        """With `as_patch`, parts may hold only what has changed since the last call."""

    def recall(self, ids: Sequence[Id]) -> Iterator[tuple[Id, Any]]:
        """Make these values again. It is called only if the source's signature says it can be."""
        raise NotImplementedError


class Corpus(NamedTuple):
    urls: Sequence[str]
    storage_options: Mapping[str, Any] | None


class StageSignature(NamedTuple):
    text: str
    """The stage's name, and in brackets its settings."""
    is_adjustable: bool = False
    """Its settings, such as a batch size, may change when the number of lanes does."""


@dataclass
class PipelineSignature:
    """What a saved state has to fit, and how far the pipeline can be resumed."""

    stages: list[StageSignature] = field(default_factory=list)
    corpora: list[Corpus] = field(default_factory=list)
    replayed: list[str] = field(default_factory=list)
    """The stages for whose sake a resume runs the pass again from its start."""
    can_recall: bool = True
    drops_last: bool = False
    """A lane may end with inputs left over."""
    epoch_counters: list[CountsEpochs] = field(default_factory=list)

    def include(self, other: PipelineSignature) -> None:
        self.stages += other.stages
        self.corpora += other.corpora
        self.replayed += other.replayed
        self.epoch_counters += other.epoch_counters
        self.can_recall &= other.can_recall
        self.drops_last |= other.drops_last


class Resumable:
    """A dataset whose iterator can start from a saved state."""

    def _is_resumable(self) -> bool:
        """False for a user's subclass that iterates in a way of its own."""
        return True

    def _start(self, scope: Scope, saved: Any) -> StatefulIterator[Any]:
        """`saved` is what such an iterator's `get_state` gave, or None to start afresh."""
        raise NotImplementedError

    def _signature(self) -> PipelineSignature:
        raise NotImplementedError


def is_resumable(source: object) -> bool:
    return isinstance(source, Resumable) and source._is_resumable()


def parts_of(source: Any) -> Sequence[Any]:
    if isinstance(source, webdataset.DataPipeline):
        return list(source.pipeline[:1])
    if not isinstance(source, IterableDataset | DataLoader):
        return ()
    if isinstance(several := getattr(source, "datasets", None), list | tuple):
        return several
    return [] if (one := getattr(source, "dataset", None)) is None else [one]


def within(source: Any) -> Iterator[Any]:
    """The source, and all that it reads from."""
    yield source
    for part in parts_of(source):
        yield from within(part)
