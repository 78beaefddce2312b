"""`WebLoader`: a DataLoader that counts epochs, evens out steps, and can be resumed."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, Literal, overload

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe
from webdataset import split_by_node

from .._arguments import check_count
from ..dataset._fluent import FluidInterface
from ..engine._lane import refuse_second_split
from ..engine._scope import current_scope
from ..errors import RankError, StateError
from ..resume import _loader_state
from ..resume._loader_state import LoaderState
from ..stages._split import has_splitter
from . import _map_style, _saving
from ._epochs import EpochReader
from ._lightning import LightningFit
from ._nested import count_epochs_of, yields_audio_batches
from ._peers import Group
from ._workers import WorkerLoader


class WebLoader(EpochReader, FluidInterface):
    """A DataLoader that counts epochs, gives all ranks equal steps, and can be resumed.

    Each `iter()` starts the next epoch. It has the fluent methods, which run after the workers.

    Args:
        dataset: An iterable or a map-style dataset.
        *args: As DataLoader takes them.
        steps: Cut an endless stream into epochs of so many batches, on every rank.
        even: Give all ranks equally many batches of one pass: "pad" it, or "drop" its end.
        group: The process group of the ranks that have this loader, if not all do.
        gather_state: A plain `state_dict()` holds every rank's state. All ranks must call it.
        **kw: As DataLoader takes them. After `audio_batches`, `batch_size` defaults to None.
    """

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        steps: int | None = None,
        even: Literal["pad", "drop"] | None = None,
        group: Group = None,
        gather_state: bool = False,
        **kw: Any,
    ) -> None:
        check_count("steps", steps)
        if even not in (None, "pad", "drop"):
            raise ValueError(f"even must be 'pad', 'drop' or None, not {even!r}")
        if steps and even:
            raise ValueError("Give steps or even, not both: steps alone makes ranks equal.")
        if group is not None and dist.get_rank(group) < 0:
            raise RankError("This rank is not in group=. Make the loader on its members alone.")
        if not args and yields_audio_batches(dataset):
            kw.setdefault("batch_size", None)
        source: DataLoader[Any]
        if isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe):
            source = WorkerLoader(steps is not None, dataset, *args, **kw)
        else:
            source = _map_style.DataLoader(dataset, *args, **kw)
        super().__init__(source, steps and int(steps), even, group)
        count_epochs_of(dataset)
        self._gathers_state = gather_state
        self._has_warned = False
        self._lightning_choice_time = 0
        if self._steps:
            self.with_length(self._steps, silent=True)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` reads. A loaded position in it is kept.

        Args:
            epoch: A number from 0 on. All ranks must give the same.
        """
        super().set_epoch(epoch)

    def compose(self, *args: Any) -> WebLoader:
        """Return a copy with the stages `args`, which run after the workers, at its end."""
        position = self._position
        if position and position.is_next and position.stream is not None:
            raise StateError(
                "A loader's position is that of its stages. Add them all, then load it."
            )
        longer: WebLoader = super().compose(*args)
        longer._position = position if position and position.is_next else None
        return longer

    def __iter__(self) -> Iterator[Any]:
        self._warn_if_uneven()
        return self._deliver()

    def iterator(self) -> Iterator[Any]:
        """Iterate the next epoch, as `iter()` does."""
        return WebLoader.__iter__(self)

    def _deliver(self) -> Iterator[Any]:
        """An epoch begins with the first `next()`: frameworks call `iter()` just to check it."""
        is_split = any(has_splitter(each.pipeline, "rank") for each in self._pipelines())
        if self._even or (self._steps and is_split):
            refuse_second_split()
        if current_scope() is None and (fit := LightningFit.of(self)):
            self._follow_lightning(fit)
        yield from self._read_epoch()

    def _follow_lightning(self, fit: LightningFit) -> None:
        """Read Lightning's epoch, unless the program calls `set_epoch` itself."""
        has_loaded_state = self._position is not None and self._position.is_next
        is_left_to_us = self._epoch_choice().time == self._lightning_choice_time
        epoch = fit.epoch(has_loaded_state) if is_left_to_us else None
        # Under steps the stream goes on into the next epoch, so its number is not enough.
        if (self._steps or epoch is None) and (state := fit.take_unloaded_state()):
            self.load_state_dict(state)
        if epoch is not None:
            self.set_epoch(epoch)
            self._lightning_choice_time = self._epoch_choice().time

    def _warn_if_uneven(self) -> None:
        pipelines, world_size = self._pipelines(), self._lane().world_size
        if self._steps or self._even or self._has_warned or world_size == 1:
            return
        is_counted = any(each.nsamples > 0 for each in pipelines) or current_scope()
        is_split = any(stage is split_by_node for each in pipelines for stage in each.pipeline)
        if not is_counted and is_split:
            self._has_warned = True
            warnings.warn(
                f"The {world_size} ranks may take different numbers of steps, which makes DDP "
                "hang. Give WebLoader steps=N to train, or even='pad' to evaluate.",
                stacklevel=3,
            )

    @overload
    def state_dict(self, gather: Literal[False] | None = None) -> LoaderState: ...
    @overload
    def state_dict(self, gather: Literal[True]) -> list[LoaderState]: ...
    def state_dict(self, gather: bool | None = None) -> LoaderState | list[LoaderState]:
        """The place after the last batch delivered, as JSON-safe data.

        Args:
            gather: True gives the list of every rank's state, and all ranks must call it together.
                False gives this rank's, and may be called from any thread or signal handler. By
                default, one state holds every rank's if the loader has `gather_state=True`.

        Returns:
            A dict that tells its "epoch" and "step", or with `gather=True` a list of such.
        """
        position = _saving.position_to_save(self)
        if gather:
            records = _saving.records_at(self, position, gathers=True)
            return [_loader_state.state_of([record]) for record in records]
        return _saving.state_at(self, position, gather is None and self._gathers_state)

    def load_state_dict(self, state: LoaderState | list[LoaderState]) -> None:
        """Make the next `iter()` go on from a state, or from the list of every rank's state.

        On the same numbers of ranks and workers, the batches are those of a run that never stopped.
        On others, which needs every rank's state, each sample that remained arrives once.

        Args:
            state: What `state_dict` returned.

        Raises:
            StateError: It is damaged, or was made for other shards, stages or ranks.
        """
        _saving.load(self, state)
