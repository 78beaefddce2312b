"""The iterator that a user or another library's loader holds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..engine._ids import to_json
from ..engine._lane import Lane
from ..engine._scope import Scope
from ..engine._stats import INEXACT
from ..errors import StateError
from ..runner._pass import PipelineIterator, Repeat
from ..runner._pipeline import Pipeline
from ..runner._source import PipelineSignature
from ._envelope import check_fit, refuse_inexact, seal, unseal, warn_of_replay
from ._fingerprint import fingerprints

_FORMAT = "shardaudio.iterator"
# Below this it is a trial on a few bad samples, where webdataset programs expect to get nothing.
_MANY_SKIPS = 10
# More values than a look at the first batch takes from one worker, with what that prefetches.
_MORE_THAN_A_PEEK = 1000


class DatasetIterator(PipelineIterator):
    """Its `state_dict` and `load_state_dict` are what torchdata's StatefulDataLoader calls."""

    _pipeline: Pipeline

    def __init__(
        self, pipeline: Pipeline, repeat: Repeat, scope: Scope, count_pass: Callable[[], None]
    ) -> None:
        super().__init__(pipeline, pipeline._stages(), repeat, scope)
        self._count_pass: Callable[[], None] | None = count_pass
        # Ranks that must keep one order count a pass only once it proves more than one's peek.
        if pipeline._lanes.find().world_size == 1 or not pipeline._ranks_read_alike():
            self._count_once()

    def __next__(self) -> Any:
        stats = self._scope.stats
        try:
            value = PipelineIterator.__next__(self)
        except StopIteration:
            self._count_once()
            lane = self._pipeline._lanes.find()
            is_alone = lane.world_size == lane.num_workers == 1
            is_suspect = is_alone and not self._given and not self._pipeline._may_be_empty
            if is_suspect and stats.sums["continued"] >= _MANY_SKIPS:
                raise stats.all_dropped() from None
            raise
        if self._given == _MORE_THAN_A_PEEK:
            self._count_once()
        stats.sums["samples"] += stats.output(self._pass and self._pass.scope.current_id, value)
        return value

    def _count_once(self) -> None:
        if self._count_pass is not None:
            self._count_pass()
            self._count_pass = None

    @functools.cached_property
    def _signature(self) -> PipelineSignature:
        return self._pipeline._signature()

    @functools.cached_property
    def _made_for(self) -> dict[str, Any]:
        return {
            "stages": [stage.text for stage in self._signature.stages],
            "shards": fingerprints(self._signature.corpora),
            "lane": list(self._pipeline._lanes.find()),
        }

    def state_dict(self) -> dict[str, Any]:
        """The place after the last value, as JSON-safe data."""
        # A worker that has given nothing yet must still agree with the others after a resume.
        scope = self._scope
        scope.draw_entropy()
        if not self._given and (current := self._pass or self._begin_pass()):
            current.draw_keys()
        place = {
            "epoch": scope.epoch,
            "chosen": scope.by_chance,
            "position": self.get_state(as_patch=False),
            "further": scope.extra_passes,
            "order_version": scope.version,
            "is_exact": INEXACT not in scope.stats.sums,
            "starts": [stage._times_started for stage in self._signature.epoch_counters],
        }
        return seal(_FORMAT, to_json(self._made_for | place))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a state that the same worker of the same rank has saved."""
        state, signature = unseal(_FORMAT, state), self._signature
        check_fit(state, signature, self._made_for["shards"], may_adjust=False)
        saved_lane, lane = Lane(*state["lane"]), Lane(*self._made_for["lane"])
        if saved_lane != lane:
            raise StateError(
                f"The state is that of {_describe(saved_lane)}, but this is {_describe(lane)}. "
                "Load each rank's own state, with as many workers as before. Only "
                "shardaudio.WebLoader resumes on another layout."
            )
        if not state.get("is_exact", True):
            raise refuse_inexact()
        warn_of_replay(signature)
        scope = self._scope
        scope.epoch = state["epoch"]
        scope.split_epoch = state["epoch"] or 0
        scope.by_chance = state["chosen"]
        scope.extra_passes = state.get("further", 0)
        scope.version = state.get("order_version", 1)
        self._count_pass = None
        self._pipeline._count_pass(scope, self._pipeline._epoch_choice())
        for stage, count in zip(signature.epoch_counters, state.get("starts", ()), strict=False):
            stage._count_from(count)
        self._go_to(state["position"])


def _describe(lane: Lane) -> str:
    return f"rank {lane.rank} of {lane.world_size}, worker {lane.worker} of {lane.num_workers}"
