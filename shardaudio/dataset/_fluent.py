"""The fluent methods that differ from webdataset's, or that it lacks.

A line `name = _method_of(StageClass)` registers a stage. It is then a method of every dataset and
loader, and also `shardaudio.name` and `shardaudio.filters.name`, for `DataPipeline`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import webdataset

from ..batching._audio_batches import AudioBatches
from ..decoding._decoder import xdecode
from ..engine._stage import Stage
from ..stages._batched import Batched, unbatched
from ..stages._channels import Channels
from ..stages._crops import Crops
from ..stages._decode import Decode
from ..stages._join import Join
from ..stages._random_map import RandomMap
from ..stages._read import ReadShards
from ..stages._rsample import RandomSample
from ..stages._select_duration import SelectDuration
from ..stages._shuffle import Shuffle
from ..stages._speed import SpeedPerturbation
from ..stages._windows import Windows
from ._data_pipeline import DataPipeline

Fluent = TypeVar("Fluent", bound="FluidInterface")
Arguments = ParamSpec("Arguments")

_RETURNS = "\n\nReturns:\n    A copy of the pipeline, with this stage at its end."


class _Method:
    """Becomes a method that appends the stage, once the class body has given it a name."""

    def __init__(self, stage: Callable[..., Stage]) -> None:
        self._stage = stage

    def __set_name__(self, owner: type, name: str) -> None:
        stage, signature = self._stage, inspect.signature(self._stage)
        inherited = [
            each for each in ("storage_options", "timeout") if each in signature.parameters
        ]

        def method(self: FluidInterface, /, *args: Any, **kw: Any) -> Any:
            # A stage that opens files of its own does so as the shards are opened, by default.
            reader = next((each for each in self.pipeline if isinstance(each, ReadShards)), None)
            for option in inherited:
                if reader and kw.get(option) is None:
                    kw[option] = getattr(reader.access, option)
            return self.compose(stage(*args, **kw))

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(method)["__signature__"] = inspect.Signature([first, *signature.parameters.values()])
        method.__name__, method.__qualname__ = name, f"{owner.__name__}.{name}"
        method.__doc__ = f"{inspect.getdoc(stage)}{_RETURNS}"
        setattr(owner, name, method)
        STAGES[name] = stage


STAGES: dict[str, Callable[..., Stage]] = {}
"""Each registered stage, by its name."""


def _method_of(
    stage: Callable[Arguments, Stage],
) -> Callable[Concatenate[Fluent, Arguments], Fluent]:
    method: Any = _Method(stage)
    return method  # type: ignore[no-any-return]


class FluidInterface(webdataset.FluidInterface):
    """The methods that add a stage. Each returns a copy of the pipeline, which it leaves alone."""

    audio_batches = _method_of(AudioBatches)
    batched = _method_of(Batched)
    channels = _method_of(Channels)
    crops = _method_of(Crops)
    decode = _method_of(Decode)
    join = _method_of(Join)
    random_map = _method_of(RandomMap)
    rsample = _method_of(RandomSample)
    select_duration = _method_of(SelectDuration)
    speed = _method_of(SpeedPerturbation)
    windows = _method_of(Windows)

    # In webdataset, these take other arguments as methods than as functions.

    def shuffle(self: Fluent, size: int, **kw: Any) -> Fluent:
        """Shuffle through a buffer. The order follows the seed, the epoch and the lane.

        Args:
            size: How many values the buffer holds. 0 adds no stage.
            **kw: `initial`, `seed` or `rng`, as `shardaudio.shuffle` takes them.

        Returns:
            A copy of the pipeline, with this stage at its end.
        """
        return self if size < 1 else self._then(Shuffle(size, **kw))

    def listed(self: Fluent, batchsize: int, partial: bool = True) -> Fluent:
        """Gather values into lists.

        Args:
            batchsize: Values in a list.
            partial: Whether to keep a last list that is not full.

        Returns:
            A copy of the pipeline, with this stage at its end.
        """
        return self._then(Batched(batchsize, None, partial))

    def unbatched(self: Fluent) -> Fluent:
        """Return a copy of the pipeline that gives the rows of each batch, one by one."""
        return self._then(unbatched())

    def xdecode(self: Fluent, *args: Any, **kw: Any) -> Fluent:
        """Return a copy of the pipeline that ends in `shardaudio.xdecode` of `args` and `kw`."""
        return self._then(xdecode(*args, **kw))

    def _then(self: Fluent, stage: object) -> Fluent:
        longer: Fluent = self.compose(stage)
        return longer


class FluidWrapper(DataPipeline, FluidInterface):
    """Gives any iterable dataset the fluent methods.

    Args:
        initial: The dataset.
    """

    def __init__(self, initial: Any) -> None:
        super().__init__()
        self.append(initial)
