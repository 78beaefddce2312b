"""The iterator that a user or another library's loader holds."""

from __future__ import annotations

import functools
from typing import Any

from ..errors import StateError
from ._corpus import fingerprints
from ._cursor import Cursor
from ._resumable import Outline
from ._snapshot import to_json
from ._state import INEXACT, check_fit, refuse_inexact, seal, unseal, warn_of_replay

_FORMAT = "shardaudio.iterator"
# Below this it is a trial on a few bad samples, where webdataset programs expect to get nothing.
_MANY_SKIPS = 10


class OutermostCursor(Cursor):
    """Its `state_dict` and `load_state_dict` are what torchdata's StatefulDataLoader calls."""

    def __next__(self) -> Any:
        tally = self._scope.tally
        try:
            value = Cursor.__next__(self)
        except StopIteration:
            lane = self._pipeline._lanes.find()
            is_alone = lane.world_size == lane.num_workers == 1
            is_suspect = is_alone and not self._given and not self._pipeline._may_be_empty
            if is_suspect and tally.sums["continued"] >= _MANY_SKIPS:
                raise tally.all_dropped() from None
            raise
        tally.sums["samples"] += tally.output(self._pass and self._pass.run.current, value)
        return value

    @functools.cached_property
    def _outline(self) -> Outline:
        return self._pipeline._outline()

    @functools.cached_property
    def _fit(self) -> dict[str, Any]:
        outline = self._outline
        return {
            "stages": [text for text, _ in outline.stages],
            "shards": fingerprints(outline.corpora),
            "lane": list(self._pipeline._lanes.find()),
        }

    def state_dict(self) -> dict[str, Any]:
        # A worker that has given nothing yet must still agree with the others after a resume.
        scope = self._scope
        scope.settle()
        if not self._given and (current := self._pass or self._begin()):
            current.settle()
        place = {"epoch": scope.epoch, "chosen": scope.chosen, "position": self.snapshot(False)}
        place |= {"further": scope.further, "order_version": scope.version}
        place["is_exact"] = INEXACT not in scope.tally.sums
        place["starts"] = [stage._times_started for stage in self._outline.counting]
        return seal(_FORMAT, to_json(self._fit | place))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state, outline = unseal(_FORMAT, state), self._outline
        check_fit(state, outline, self._fit["shards"], may_adjust=False)
        if state["lane"] != self._fit["lane"]:
            raise StateError(
                "The state is that of rank {} of {}, worker {} of {}, but this is rank {} of {}, "
                "worker {} of {}. Load each rank's own state, with as many workers as before. Only "
                "shardaudio.WebLoader resumes on another layout.".format(
                    *state["lane"], *self._fit["lane"]
                )
            )
        if not state.get("is_exact", True):
            raise refuse_inexact()
        warn_of_replay(outline)
        scope = self._scope
        scope.epoch, scope.deal, scope.chosen = state["epoch"], state["epoch"] or 0, state["chosen"]
        scope.further, scope.version = state.get("further", 0), state.get("order_version", 1)
        self._pipeline._count_pass(scope)
        for stage, count in zip(self._outline.counting, state.get("starts", ()), strict=False):
            stage._count_from(count)
        self._go_to(state["position"])
