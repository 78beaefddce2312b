"""From a user's list of stages to stages that say what they are."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import webdataset
from webdataset import filters

from ._batched import _unbatched
from ._expand import Expand, Stateless
from ._foreign import Foreign, Invoke, Opaque
from ._nesting import parts_of
from ._read import ReadShards, tarfile_samples
from ._slice import Slice
from ._split import Split, has_splitter, own_splitter
from ._stage import Stage

_ONE_TO_ONE = [
    getattr(filters, name).f
    for name in """associate decode extract_keys info log_keys map map_dict map_tuple rename
    rename_keys select to_tuple xdecode""".split()  # noqa: SIM905
]
_ONE_TO_MANY = [_unbatched, filters.unbatched.f, filters.unlisted.f]


def plan(pipeline: Sequence[Any], invoke: Invoke) -> list[Any]:
    """The source as it is, and then a `Stage` for each of the rest. Nothing is split twice."""
    stages: list[Any] = [pipeline[0]]
    for given in pipeline[1:]:
        splitter = own_splitter(given)
        if splitter is None:
            stages.append(_as_stage(given, invoke))
        elif not _splits(pipeline[0], splitter.splits) and not any(
            isinstance(stage, Split) and stage.splits == splitter.splits for stage in stages
        ):
            stages.append(splitter)
    return stages


def _splits(source: Any, level: str) -> bool:
    """Whether the source, or each dataset that it reads from, has such a splitter."""
    if isinstance(source, webdataset.DataPipeline) and has_splitter(source.pipeline, level):
        return True
    return {_splits(part, level) for part in parts_of(source)} == {True}


def _as_stage(given: Any, invoke: Invoke) -> Stage:
    if given is tarfile_samples:
        return ReadShards()
    if isinstance(given, Stage):
        return Expand(given) if given.expands else given
    if isinstance(given, Stateless):
        stage = _as_stage(given.stage, invoke)
        return Expand(Foreign(given.stage, invoke)) if stage.is_opaque else stage
    function = given.f if isinstance(given, filters.FilterFunction) else None
    if function is itertools.islice:
        return Slice(*given.args)
    if function in _ONE_TO_MANY:
        return Expand(Foreign(given, invoke))
    return (Foreign if function in _ONE_TO_ONE else Opaque)(given, invoke)
