"""`DataPipeline`: a list of stages, as a dataset."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from typing import Any, SupportsIndex, TypeVar

from ..engine._closures import PicklesClosures
from ..engine._epoch import ChosenEpoch
from ..engine._scope import Scope, current_scope
from ..resume._dataset_iterator import DatasetIterator
from ..runner._pass import PipelineIterator
from ..runner._pipeline import Pipeline
from ..stages._foreign import name_of

Self = TypeVar("Self", bound="DataPipeline")


class DataPipeline(Pipeline):
    """An iterable dataset that is a source followed by stages, as in webdataset.

    It is split among ranks and workers only where `split_by_node` or `split_by_worker` stands.

    Args:
        *args: The source, such as a `SimpleShardList`, and then the stages. A stage is one of ours,
            one of webdataset's, or any function from an iterator to an iterator.
        **kwargs: Accepted as in webdataset, which ignores them too.
    """

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the crops of the next pass, in any loader's workers too.

        Args:
            epoch: A number from 0 on. The same number gives the same pass again.
        """
        self._chosen_epoch.set(epoch)

    def compose(self: Self, *args: Any) -> Self:
        """Add stages to a copy of the pipeline.

        Args:
            *args: The stages. Wrap a generator in `stateless` where that is true of it, or else
                a resume has to replay the epoch.

        Returns:
            The copy. It follows this pipeline's `set_epoch`, but not the reverse.
        """
        longer: Self = super().compose(*args)
        longer._chosen_epoch = ChosenEpoch(self._chosen_epoch)
        longer._next_epoch = self._next_epoch.derived(" ".join(map(name_of, args)))
        return longer

    def with_length(self: Self, n: int, silent: bool = False) -> Self:
        """Set what `len()` says. It does not change what an epoch holds.

        Args:
            n: The length.
            silent: Leave out the warning that says so.

        Returns:
            This pipeline.
        """
        if not silent:
            warnings.warn(
                "with_length() sets only what len() says, not how many samples an epoch has. "
                "Pass silent=True to hide this.",
                stacklevel=2,
            )
        self.size = n
        if not isinstance(self, _Sized):
            base: type = type(self)
            self.__class__ = _sized(base)
        return self

    @property
    def stats(self) -> dict[str, Any]:
        """What has been read, skipped and decoded since `iter()`, and where the time went.

        The keys are listed in docs/training.md.
        """
        return self._stats.summary()

    def __iter__(self) -> Iterator[Any]:
        if type(self).iterator is not DataPipeline.iterator:  # A user's subclass has its own.
            values: Iterator[Any] = super().__iter__()
            return values
        return self._iterate(obeys_with_epoch=True)

    def iterator(self) -> Iterator[Any]:
        """Iterate all passes, without the limit that `with_epoch` sets."""
        return self._iterate(obeys_with_epoch=False)

    def _iterate(self, obeys_with_epoch: bool) -> PipelineIterator:
        enclosing = current_scope()
        scope, count_pass = self._in_epoch(enclosing or Scope(None, self._seed()))
        self._stats = scope.stats
        repeat = self._repeat(scope)
        if not obeys_with_epoch:
            repeat = repeat._replace(max_values=None)
        if enclosing:
            count_pass()
            return PipelineIterator(self, self._stages(), repeat, scope)
        return DatasetIterator(self, repeat, scope, count_pass)

    def _is_resumable(self) -> bool:
        kind = type(self)
        return kind.__iter__ is DataPipeline.__iter__ and kind.iterator is DataPipeline.iterator


class _Sized(PicklesClosures):
    """Only a pipeline with a length may have `__len__`: training frameworks look for it."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _new_sized, (type(self).__bases__[0],), self.__getstate__()


@functools.cache
def _sized(base: type) -> type[Any]:
    return type(base.__name__, (base, _Sized), {})


def _new_sized(base: type) -> object:
    return object.__new__(_sized(base))
