"""From a user's list of stages to `Stage`s, and what their kinds mean for a saved state."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import webdataset
from webdataset import filters

from ..engine._epoch import CountsEpochs
from ..engine._lane import Level
from ..engine._stage import Stage, StatefulStage, split_levels
from ..stages._batched import _unbatched
from ..stages._flat_map import FlatMap
from ..stages._foreign import Foreign, ForeignFlatMap, Invoke, Opaque, name_of
from ..stages._read import ReadShards, tarfile_samples
from ..stages._slice import Slice
from ..stages._split import has_splitter, own_splitter
from ..stages._stateless import Stateless
from ._shard_plan import plan_length
from ._source import Corpus, PipelineSignature, StageSignature, is_resumable, parts_of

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


def signature_of(stages: Sequence[Any]) -> PipelineSignature:
    """`stages[0]` is the source."""
    source, length = stages[0], plan_length(stages)
    if is_resumable(source):
        result: PipelineSignature = source._signature()
    else:
        name = name_of(source)
        result = PipelineSignature([StageSignature(name)], replayed=[name], can_recall=False)
    if length:  # A shard plan is simply run again, whatever it consists of.
        result.replayed, result.can_recall = [], True
    if isinstance(getattr(source, "urls", None), list):
        reader = next((stage for stage in stages if isinstance(stage, ReadShards)), None)
        result.corpora.append(Corpus(source.urls, reader and reader.access.storage_options))
    result.epoch_counters += [stage for stage in stages if isinstance(stage, CountsEpochs)]
    for index, stage in enumerate(stages[1:], 1):
        is_after_plan = index >= length
        text = stage.describe()
        result.stages.append(StageSignature(text, is_after_plan and _is_adjustable(stage)))
        if isinstance(stage, StatefulStage) and stage.drop_last:
            result.drops_last = True
        lacks_inputs = stage.new_state().needs_recall() and not result.can_recall
        if is_after_plan and (isinstance(stage, Opaque) or lacks_inputs):
            result.replayed = result.replayed or [text]
            result.can_recall = False
    return result


def _is_adjustable(stage: Stage) -> bool:
    """New lanes keep only a stage's held inputs, unless it is one whose settings define ids."""
    return isinstance(stage, StatefulStage) and not isinstance(stage, ReadShards | FlatMap)


def is_replayed(stages: Sequence[Any]) -> bool:
    """Whether the pass as a whole is. An inner pipeline may be, without costing the outer."""
    source, length = stages[0], plan_length(stages)
    after_plan = stages[max(length, 1) :]
    if any(isinstance(stage, Opaque) for stage in after_plan):
        return True
    if length:
        return False
    if not is_resumable(source):
        return True
    needs_recall = any(stage.new_state().needs_recall() for stage in after_plan)
    return needs_recall and not source._signature().can_recall
