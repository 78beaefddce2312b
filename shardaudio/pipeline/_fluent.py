"""The fluent methods that differ from webdataset's, or that it lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import webdataset
from webdataset import reraise_exception
from webdataset.filters import default_collation_fn

from ..labels._options import ColumnsArgument, SegmentsArgument
from ..storage._urls import Urls
from ._audio_batches import DEFAULT_BUFFER_SIZE, AudioBatches
from ._batched import Batched, unbatched
from ._data_pipeline import DataPipeline
from ._decode import Decode
from ._decoder import MemberHandler, xdecode
from ._join import Join
from ._random_map import RandomMap
from ._rsample import RandomSample
from ._select_duration import SelectDuration
from ._shuffle import Shuffle
from ._stage import Handler

Fluent = TypeVar("Fluent", bound="FluidInterface")


class FluidInterface(webdataset.FluidInterface):
    """Each method returns a copy of the pipeline with one more stage."""

    def _then(self: Fluent, stage: object) -> Fluent:
        longer: Fluent = self.compose(stage)
        return longer

    def shuffle(self: Fluent, size: int, **kw: Any) -> Fluent:
        return self if size < 1 else self._then(Shuffle(size, **kw))

    def random_map(
        self: Fluent,
        f: Callable[[Any, np.random.Generator], Any],
        handler: Handler = reraise_exception,
    ) -> Fluent:
        """Like `map`, but calls `f(value, generator)`, whose draws are the same after a resume."""
        return self._then(RandomMap(f, handler))

    def rsample(self: Fluent, p: float = 0.5) -> Fluent:
        return self._then(RandomSample(p))

    def batched(
        self: Fluent,
        batchsize: int,
        collation_fn: Callable[[list[Any]], Any] | None = default_collation_fn,
        partial: bool = True,
    ) -> Fluent:
        return self._then(Batched(batchsize, collation_fn, partial))

    def listed(self: Fluent, batchsize: int, partial: bool = True) -> Fluent:
        return self._then(Batched(batchsize, None, partial))

    def unbatched(self: Fluent) -> Fluent:
        return self._then(unbatched())

    def decode(
        self: Fluent,
        *args: MemberHandler | str,
        pre: Sequence[MemberHandler] | None = None,
        post: Sequence[MemberHandler] | None = None,
        only: Iterable[str] | None = None,
        partial: bool = False,
        handler: Handler = reraise_exception,
        allow_pickle: bool = False,
    ) -> Fluent:
        """Decode members by extension. Audio needs "audio" or `Audio(...)` among the arguments."""
        options = {"pre": pre, "post": post, "only": only, "partial": partial}
        return self._then(Decode(*args, handler=handler, allow_pickle=allow_pickle, **options))

    def xdecode(self: Fluent, *args: Any, **kw: Any) -> Fluent:
        return self._then(xdecode(*args, **kw))

    def join(
        self: Fluent,
        manifest: Urls,
        on: str | None = None,
        handler: Handler = reraise_exception,
        *,
        match: Literal["path", "name"] = "path",
        many: bool = False,
        segments: SegmentsArgument = None,
        delimiter: str | None = None,
        columns: ColumnsArgument = None,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Fluent:
        """Add each sample's row of a label file as `sample["meta"]`.

        `on` is the column that names the clips, where that is not evident. `match="name"` lets a
        row fit whatever its folders, and `many` gives all of a clip's rows as a list. A row that
        states a span or a channel yields just that: `segments` names those columns, or is False.
        `delimiter` and `columns` say how a table is laid out. `storage_options` and `timeout`
        default to those of the shards.
        """
        accesses = (stage._access for stage in self.pipeline if hasattr(stage, "_access"))
        if shards := next(accesses, None):
            storage_options = shards.storage_options if storage_options is None else storage_options
            timeout = shards.timeout if timeout is None else timeout
        return self._then(
            Join(
                manifest,
                on,
                handler,
                match=match,
                many=many,
                segments=segments,
                delimiter=delimiter,
                columns=columns,
                storage_options=storage_options,
                timeout=timeout,
            )
        )

    def select_duration(
        self: Fluent,
        min_seconds: float | None = None,
        max_seconds: float | None = None,
        *,
        field: str | None = None,
        handler: Handler = reraise_exception,
    ) -> Fluent:
        """Keep clips within these bounds, both included, going by their headers."""
        return self._then(SelectDuration(min_seconds, max_seconds, field=field, handler=handler))

    def audio_batches(
        self: Fluent,
        batch_size: int | None = None,
        *,
        max_seconds: float | None = None,
        sample_rate: int | None = None,
        mono: bool = False,
        crop_seconds: float | None = None,
        field: str | None = None,
        buffer_size: int = DEFAULT_BUFFER_SIZE,
        drop_last: bool = False,
        threads: int | None = None,
        handler: Handler = reraise_exception,
    ) -> Fluent:
        """Yield `{"audio", "lengths", "sample_rate", "__key__"}`, and other members as lists.

        `audio` is float32 and zero-padded: [B, T] if `mono`, else [B, C, T]. `batch_size` alone
        keeps the order. `max_seconds` caps B times T, and groups clips of like duration.
        """
        return self._then(
            AudioBatches(
                batch_size,
                max_seconds=max_seconds,
                sample_rate=sample_rate,
                mono=mono,
                crop_seconds=crop_seconds,
                field=field,
                buffer_size=buffer_size,
                drop_last=drop_last,
                threads=threads,
                handler=handler,
            )
        )


class FluidWrapper(DataPipeline, FluidInterface):
    """Gives any iterable dataset the fluent methods."""

    def __init__(self, initial: Any) -> None:
        super().__init__()
        self.append(initial)
