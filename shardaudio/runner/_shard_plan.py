"""The shard plan: a pipeline's source, and the stages that shards pass before they are read.

A plan does no I/O, so it is resumed by running it again and passing over what was taken. Its state
is then a count, however many shards there are, and it may hold any stage of a user's.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import webdataset

from ..engine._ids import Id, unpack
from ..engine._scope import Scope
from ..engine._stage import Recall, context_at
from ..engine._stage_state import Buffer
from ..errors import StateError
from ..reading._span import SPAN, Span
from ..stages._foreign import Invoke, Opaque
from ..stages._read import ReadShards
from ..stages._shard_lists import ResampledShards, as_shard, stable_name
from ..stages._shuffle import Shuffle
from ..stages._split import Split
from ._states import ShardPlanState

_LISTS: tuple[Any, ...] = (list, webdataset.SimpleShardList, ResampledShards)
FRESH_PLAN = ShardPlanState(taken=0, digest=0, dealt=None, has_own_hand=True)


def is_shard_list(source: object) -> bool:
    return isinstance(source, _LISTS)


def plan_length(stages: Sequence[Any]) -> int:
    """How many of a pipeline's stages, its source included, make the plan. 0 if it has none."""
    for index, stage in enumerate(stages[1:], 1):
        if isinstance(stage, ReadShards):
            return index
    if not is_shard_list(stages[0]):
        return 0
    length = 1
    while length < len(stages) and isinstance(stages[length], Shuffle | Split):
        length += 1
    return length


def is_predictable(plan: Sequence[Any]) -> bool:
    """Whether any lane's shards can be worked out here, and each from its id."""
    iterates = getattr(type(plan[0]), "__iter__", None)
    is_known_list = any(iterates is kind.__iter__ for kind in _LISTS)
    return is_known_list and not any(isinstance(stage, Opaque) for stage in plan[1:])


class ShardPlan:
    """Gives one lane its shards, for one pass."""

    def __init__(
        self, stages: Sequence[Any], scope: Scope, invoke: Invoke, saved: ShardPlanState | None
    ) -> None:
        """`stages` is the whole pipeline."""
        saved = saved or FRESH_PLAN
        self._stages, self._scope, self._invoke = stages, scope, invoke
        self._length = plan_length(stages)
        self._taken = saved["taken"]
        self._digest = saved["digest"]
        self._inherited = Buffer(unpack(saved["dealt"]))
        self._has_own_share = saved["has_own_hand"]
        self._is_predictable = is_predictable(stages[: self._length])
        self._seen: dict[Id, Any] = {}

    def get_state(self, as_patch: bool) -> ShardPlanState:
        return {
            "taken": self._taken,
            "digest": self._digest,
            "dealt": self._inherited.save(as_patch),
            "has_own_hand": self._has_own_share,
        }

    def draw_keys(self) -> None:
        """Make its stages draw their random keys now."""
        _ = self._rest

    def shards(self) -> Iterator[Any]:
        scope, source = self._scope, self._stages[0]
        while self._inherited:
            (shard_id, saved_span), _ = self._inherited.take()
            span = Span(*saved_span)
            for shard in self.recall([shard_id]):
                yield shard if span == Span() else {**as_shard(shard), SPAN: span}
        if not self._has_own_share:
            return
        is_resampled = isinstance(source, ResampledShards)
        may_be_endless = is_resampled or not is_shard_list(source) or any(scope.passes)
        for shard in scope.without_ids(self._rest):
            self._taken += 1
            if not self._is_predictable:
                self._digest = _add_to_digest(self._digest, shard)
            if may_be_endless:
                scope.stats.endless_input(is_shard=is_resampled)
            yield shard

    def recall(self, ids: Sequence[Id]) -> Iterator[Any]:
        if self._is_predictable:
            recall: Recall = self._look_up
            for index in range(1, self._length):
                context = context_at(self._stages, index, self._scope, recall)
                recall = functools.partial(self._stages[index].recall, context)
            return recall(ids)
        # The shards may be those of an earlier pass, whose plan then runs for this alone.
        seen, rest = self._seen, self._rest
        while not all(shard_id in seen for shard_id in ids) and (pair := next(rest, None)):
            seen[pair[0]] = pair[1]
        return self._scope.without_ids((each, seen[each]) for each in ids if each in seen)

    def _look_up(self, ids: Sequence[Id]) -> Iterator[Any]:
        listed = self._listed
        return self._scope.without_ids((each, listed[each % len(listed)]) for each in ids)

    @functools.cached_property
    def _listed(self) -> Sequence[Any]:
        source = self._stages[0]
        if isinstance(source, ResampledShards):
            return [{"url": url} for url in source.urls]
        return list(source)

    @functools.cached_property
    def _rest(self) -> Iterator[tuple[Id, Any]]:
        """The shards that have not been taken, with their ids."""
        scope, stages = self._scope, self._stages
        if isinstance(stages[0], ResampledShards) and self._is_predictable:
            shards = scope.without_ids(stages[0]._draw(scope))
        else:
            start = functools.partial(self._invoke, stages[0])
            shards = scope.without_ids(enumerate(scope.iterate(start)))
        for index in range(1, self._length):
            shards = stages[index].apply(shards, context_at(stages, index, scope))
        pairs, digest = scope.with_ids(shards), 0
        for shard_id, shard in itertools.islice(pairs, self._taken):
            if not self._is_predictable:
                self._seen[shard_id] = shard
                digest = _add_to_digest(digest, shard)
        if digest != self._digest:
            raise StateError(
                "The stages before the reader give other shards than when the state was saved. "
                "Make their order follow from a seed and the epoch, or use shardaudio's own."
            )
        return pairs


def _add_to_digest(digest: int, shard: Any) -> int:
    return zlib.crc32(stable_name(str(as_shard(shard).get("url"))), digest)
