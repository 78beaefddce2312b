"""Works out from a list of stages what its state has to fit, and whether resume must replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..engine._epoch import CountsEpochs
from ..engine._stage import Stage, StatefulStage
from ..stages._flat_map import FlatMap
from ..stages._foreign import Opaque, name_of
from ..stages._read import ReadShards
from ._shard_plan import plan_length
from ._source import Corpus, PipelineSignature, StageSignature, is_resumable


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
