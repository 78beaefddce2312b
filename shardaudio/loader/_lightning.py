"""What Lightning knows and does not tell a loader: its epoch, its prefetching, an unloaded state.

It has no public way to ask, so this reads its loops. tests/loader/test_frameworks.py guards that.
"""

from __future__ import annotations

from typing import Any

from ..engine._lane import calling_object


def is_prefetched_by_lightning() -> bool:
    """Lightning reads one batch ahead of its model from a loader that has no length."""
    fetcher = calling_object("_PrefetchDataFetcher", package="lightning")
    return fetcher is not None and fetcher.length is None and bool(fetcher.prefetch_batches)


class LightningFit:
    """The running `fit`, as one of its training loaders sees it."""

    def __init__(self, loop: Any, loader: object) -> None:
        self._loop, self._loader = loop, loader
        self._loaders = loop._combined_loader.flattened

    @classmethod
    def of(cls, loader: object) -> LightningFit | None:
        """None unless Lightning is reading this loader to train."""
        loop = calling_object("_FitLoop", package="lightning")
        loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
        return cls(loop, loader) if any(each is loader for each in loaders) else None

    def epoch(self, has_loaded_state: bool) -> int | None:
        """The epoch that the loader should read, or None if it has to go by its own count."""
        if len(self._loaders) > 1:  # The shorter ones are read several times in an epoch.
            return None
        if has_loaded_state and self._loop.restarting and is_prefetched_by_lightning():
            return None  # This is before Lightning has worked out which epoch it resumes in.
        return int(self._loop.epoch_progress.current.processed)

    def take_unloaded_state(self) -> Any:
        """Lightning loads no loader's state from a checkpoint made at the end of an epoch."""
        states = getattr(self._loop, "_combined_loader_states_to_load", None)
        if not states or self._loop.trainer.reload_dataloaders_every_n_epochs:
            return None  # A loader that is made anew for an epoch may well have other data.
        stateful = [each for each in self._loaders if hasattr(each, "load_state_dict")]
        if len(stateful) != len(states):
            return None
        index = next(n for n, each in enumerate(stateful) if each is self._loader)
        state, states[index] = states[index], None
        return state
