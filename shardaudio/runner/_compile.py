"""From a user's list of stages to `Stage`s, whose kind says how each is resumed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import webdataset
from webdataset import filters

from ..engine._lane import Level
from ..engine._nesting import parts_of
from ..engine._stage import Stage, split_levels
from ..stages._batched import _unbatched
from ..stages._foreign import Foreign, ForeignFlatMap, Invoke, Opaque
from ..stages._read import ReadShards, tarfile_samples
from ..stages._slice import Slice
from ..stages._split import has_splitter, own_splitter
from ..stages._stateless import Stateless

_ONE_TO_ONE = [
    stage.f
    for stage in (
        filters.associate,
        filters.decode,
        filters.extract_keys,
        filters.info,
        filters.log_keys,
        filters.map,
        filters.map_dict,
        filters.map_tuple,
        filters.rename,
        filters.rename_keys,
        filters.select,
        filters.to_tuple,
        filters.xdecode,
    )
]
_ONE_TO_MANY = [_unbatched, filters.unbatched.f, filters.unlisted.f]


def compile_stages(pipeline: Sequence[Any], invoke: Invoke) -> list[Any]:
    """The source as it is, and then a `Stage` for each of the rest. Nothing is split twice."""
    stages: list[Any] = [pipeline[0]]
    for given in pipeline[1:]:
        splitter = own_splitter(given)
        if splitter is None:
            stages.append(_as_stage(given, invoke))
        elif splitter.level not in split_levels(stages) and not _splits(stages[0], splitter.level):
            stages.append(splitter)
    return stages


def _splits(source: Any, level: Level) -> bool:
    """Whether the source, or each dataset that it reads from, has such a splitter."""
    if isinstance(source, webdataset.DataPipeline) and has_splitter(source.pipeline, level):
        return True
    return {_splits(part, level) for part in parts_of(source)} == {True}


def _as_stage(given: Any, invoke: Invoke) -> Stage:
    if given is tarfile_samples:
        return ReadShards()
    if isinstance(given, Stage):
        return given
    if isinstance(given, Stateless):
        stage = _as_stage(given.stage, invoke)
        return ForeignFlatMap(given.stage, invoke) if isinstance(stage, Opaque) else stage
    function = given.f if isinstance(given, filters.FilterFunction) else None
    if function is itertools.islice:
        return Slice(*given.args)
    if function in _ONE_TO_MANY:
        return ForeignFlatMap(given, invoke)
    return (Foreign if function in _ONE_TO_ONE else Opaque)(given, invoke)
