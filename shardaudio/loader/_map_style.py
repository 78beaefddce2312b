"""The source of a `WebLoader` over a map-style dataset, such as `Shards`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, Sampler

from ..engine._closures import portable
from ..engine._lane import LaneFinder
from ..engine._random import shuffled
from ..engine._scope import END, Scope, current_scope
from ._in_worker import Send, generator_for_workers, receive, starting_workers


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Its order follows the epoch, so that epochs differ and a resume replays the same batches.

    Saved states hold the name of this class.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        *args: Any,
        **kw: Any,
    ) -> None:
        self.given_sampler = sampler
        if type(sampler) is DistributedSampler and sampler.shuffle:
            sampler = _ReshuffledShare(sampler)
        super().__init__(dataset, batch_size, shuffle, sampler, *args, **kw)
        self.worker_init_fn = portable(self.worker_init_fn)
        if self.num_workers:
            self.collate_fn = Send(self.collate_fn)
        self._seeds_sampler = bool(shuffle) and self.generator is None
        self._seeds_workers = self.generator is None
        self._epoch_given = 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        scope = current_scope()
        if scope is None:
            return map(receive, super().__iter__())
        rank = LaneFinder().find(scope.in_group).rank
        if self._seeds_sampler and isinstance(self.sampler, RandomSampler):
            self.sampler.generator = torch.Generator().manual_seed(
                scope.pass_key("sampler", rank, shared_by="workers")
            )
        else:
            self._tell_sampler(scope)
        seed = scope.pass_key("draws", torch.initial_seed(), rank, shared_by="workers")
        if self._seeds_workers:
            self.generator = generator_for_workers(seed)
        with starting_workers():
            batches = super().__iter__()
        return map(receive, batches) if self.num_workers else _with_own_generator(batches, seed)

    def _tell_sampler(self, scope: Scope) -> None:
        sampler, epoch = self.given_sampler, scope.epoch or 0
        # A sampler with another epoch has had it from the program, which is then left to do that.
        is_ours = (
            hasattr(sampler, "set_epoch") and getattr(sampler, "epoch", None) == self._epoch_given
        )
        if isinstance(self.sampler, _ReshuffledShare):
            keeps_share = is_ours and scope.version > 1 and epoch != scope.split_epoch
            self.sampler.key = scope.pass_key("share", shared_by="workers") if keeps_share else None
            epoch = scope.split_epoch if keeps_share else epoch
        if is_ours:
            if any(scope.passes):  # A further pass in one epoch needs an order of its own.
                epoch = scope.pass_key("sampler", shared_by="ranks") >> 33
            self._epoch_given = epoch
            sampler.set_epoch(self._epoch_given)


class _ReshuffledShare(Sampler[int]):
    """A DistributedSampler's share follows `Scope.split_epoch`; its order is new in each epoch."""

    def __init__(self, sampler: DistributedSampler[int]) -> None:
        self._sampler = sampler
        self.key: int | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sampler if self.key is None else shuffled(list(self._sampler), self.key))


def _with_own_generator(batches: Iterator[Any], seed: int) -> Iterator[Any]:
    """As in a worker, what the dataset draws from torch is apart from what the model draws."""
    state = torch.Generator().manual_seed(seed).get_state()
    while True:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            batch = next(batches, END)
            state = torch.get_rng_state()
        if batch is END:
            return
        yield batch
