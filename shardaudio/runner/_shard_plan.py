"""The head of a pipeline: its source, and the stages that shards pass before they are read.

A head does no I/O, so it is resumed by running it again and passing over what was taken. Its state
is then a count, however many shards there are, and may hide any stage of a user's.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import webdataset

from ..engine._ids import Id, from_json
from ..engine._lane import Lane
from ..engine._saved_ids import Snapshot, pack, unpack
from ..engine._scope import Scope
from ..engine._stage import Context, Recall, Run
from ..engine._stage_state import Held
from ..errors import StateError
from ..resume._fingerprint import stable_name
from ..resume._reshard import FINISHED, SPAN, Deal, OldLanes, Span, cannot_redeal, hand_of
from ..stages._foreign import Invoke
from ..stages._read import ReadShards
from ..stages._shard_lists import ResampledShards
from ..stages._shuffle import Shuffle
from ..stages._slice import Slice
from ..stages._split import Split

Work = tuple[Id, Span]
_LISTS: tuple[Any, ...] = (list, webdataset.SimpleShardList, ResampledShards)


def is_listed(source: object) -> bool:
    return isinstance(source, _LISTS)


def head_length(stages: Sequence[Any]) -> int:
    """0 if the source gives no shards that we know of."""
    for index, stage in enumerate(stages[1:], 1):
        if isinstance(stage, ReadShards):
            return index
    if not is_listed(stages[0]):
        return 0
    return 1 + len(list(itertools.takewhile(lambda s: isinstance(s, Shuffle | Split), stages[1:])))


class Head:
    def __init__(self, stages: Sequence[Any], run: Run, invoke: Invoke, saved: Snapshot) -> None:
        """`stages` is the whole pipeline."""
        saved = saved or {}
        self._stages, self._run, self._invoke = stages, run, invoke
        self._length = head_length(stages)
        self._taken: int = saved.get("taken", 0)
        self._digest: int = saved.get("digest", 0)
        self._dealt = Held(unpack(saved.get("dealt")))
        self._has_own_hand: bool = saved.get("has_own_hand", True)
        self._is_ours = _is_ours(stages[: self._length])
        self._seen: dict[Id, Any] = {}

    def snapshot(self, as_patch: bool) -> Snapshot:
        return {
            "taken": self._taken,
            "digest": self._digest,
            "dealt": self._dealt.snapshot(as_patch),
            "has_own_hand": self._has_own_hand,
        }

    def settle(self) -> None:
        """Make its stages draw their keys now."""
        _ = self._rest

    def values(self) -> Iterator[Any]:
        run, scope = self._run, self._run.scope
        while self._dealt:
            (id, span), _ = self._dealt.take()
            for shard in self.recall([id]):
                yield shard if Span(*span) == Span() else {**_as_dict(shard), SPAN: Span(*span)}
        if not self._has_own_hand:
            return
        is_drawn = isinstance(self._stages[0], ResampledShards)
        may_be_endless = is_drawn or not is_listed(self._stages[0]) or any(scope.passes)
        for run.current, shard in self._rest:
            self._taken += 1
            if not self._is_ours:
                self._digest = _digest(shard, self._digest)
            if may_be_endless:
                scope.tally.endless_input(is_shard=is_drawn)
            yield shard

    def recall(self, ids: Sequence[Id]) -> Iterator[Any]:
        if self._is_ours:
            recall: Recall = functools.partial(_pick, self._run, self._listed)
            for index in range(1, self._length):
                context = _context(self._stages, index, self._run, recall)
                recall = functools.partial(self._stages[index].recall, context)
            return recall(ids)
        rest = self._rest
        while any(id not in self._seen for id in ids) and (pair := next(rest, None)):
            self._seen[pair[0]] = pair[1]  # An earlier pass, whose head runs for this alone.
        return self._run.feed((id, self._seen[id]) for id in ids if id in self._seen)

    @functools.cached_property
    def _listed(self) -> Sequence[Any]:
        source = self._stages[0]
        if isinstance(source, ResampledShards):
            return [{"url": url} for url in source.urls]
        return list(source)

    @functools.cached_property
    def _rest(self) -> Iterator[tuple[Id, Any]]:
        """What has not been taken."""
        run, stages = self._run, self._stages
        if isinstance(stages[0], ResampledShards) and self._is_ours:
            values = run.feed(stages[0]._draw(run.scope))
        else:
            values = run.feed(
                enumerate(run.scope.iterate(functools.partial(self._invoke, stages[0])))
            )
        for index in range(1, self._length):
            values = stages[index].apply(values, _context(stages, index, run))
        pairs, digest = run.pair(values), 0
        for id, shard in itertools.islice(pairs, self._taken):
            if not self._is_ours:
                self._seen[id], digest = shard, _digest(shard, digest)
        if digest != self._digest:
            raise StateError(
                "The stages before the reader give other shards than when the state was saved. "
                "Make their order follow from a seed and the epoch, or use shardaudio's own."
            )
        return pairs


def _is_ours(head: Sequence[Any]) -> bool:
    """Whether any lane's shards can be worked out here, and each from its id."""
    iterates = getattr(type(head[0]), "__iter__", None)
    is_known = any(iterates is kind.__iter__ for kind in _LISTS)
    return is_known and not any(stage.is_opaque for stage in head[1:])


def _context(stages: Sequence[Any], index: int, run: Run, recall: Recall = iter) -> Context:
    return Context(run, stages[:index], stages[index + 1 :], recall_inputs=recall)


def _pick(run: Run, listed: Sequence[Any], ids: Sequence[Id]) -> Iterator[Any]:
    return run.feed((id, listed[id % len(listed)]) for id in ids)


def _as_dict(shard: Any) -> Mapping[str, Any]:
    return shard if isinstance(shard, Mapping) else {"url": shard}


def _digest(shard: Any, earlier: int) -> int:
    return zlib.crc32(stable_name(str(_as_dict(shard).get("url"))), earlier)


def redeal_head(
    stages: Sequence[Any], scope: Scope, olds: OldLanes, begun: Sequence[Any], deal: Deal
) -> list[Snapshot]:
    """`begun` is the work that the old lanes' readers had open."""
    head = stages[: head_length(stages)]
    is_drawn = isinstance(head[0], ResampledShards)
    _check_dealable(head, next(iter(olds)), deal.lane, is_drawn)
    work: list[Work] = [(id, Span(*span)) for id, span in from_json(begun)]
    hands = _Hands(stages, scope)
    for lane, old in olds.items():
        if old == FINISHED:
            continue
        old = old or {"taken": 0, "dealt": None, "has_own_hand": True}
        work += [(id, Span(*span)) for id, span in reversed(unpack(old["dealt"]))]
        if old["has_own_hand"] and not is_drawn:
            rest = hands.of(lane, len(head) - 1)[old["taken"] :]
            work += [(id, _as_dict(shard).get(SPAN, Span())) for id, shard in rest]
    # Draws go on from beyond any lane's last, so that no lane repeats an earlier one's.
    taken = max((old["taken"] for old in olds.values() if isinstance(old, dict)), default=0)
    share = _share if any(isinstance(stage, ReadShards) for stage in stages) else None
    return [
        {
            "taken": taken * is_drawn,
            "digest": 0,
            "dealt": pack(list(reversed(hand_of(work, hand, deal.count, share)))),
            "has_own_hand": is_drawn,
        }
        for hand in deal.hands
    ]


def _share(work: Work, number: int, shares: int) -> Work:
    return work[0], work[1].share(number, shares)


def _check_dealable(head: Sequence[Any], old: Lane, new: Lane, is_drawn: bool) -> None:
    after_split = itertools.dropwhile(lambda stage: not isinstance(stage, Split), head)
    if not _is_ours(head) or any(isinstance(stage, Slice) for stage in after_split):
        raise cannot_redeal(
            "the shards pass through a source or a stage that is not ours, so other lanes' "
            "shards are not known. Use SimpleShardList, shuffle, split_by_node and split_by_worker"
        )
    levels = {stage.splits for stage in head[1:]}
    counts = {
        "rank": (old.world_size, new.world_size),
        "worker": (old.num_workers, new.num_workers),
    }
    for level, count in counts.items():
        if level not in levels and max(count) > 1 and not is_drawn:
            raise cannot_redeal(f"the shards are not split by {level}. Add that splitter")


class _Hands:
    """Any lane's shards. Lanes that agree up to some stage share the work up to there."""

    def __init__(self, stages: Sequence[Any], scope: Scope) -> None:
        self._stages, self._scope = stages, scope
        self._known: dict[tuple[int, tuple[int, int]], Sequence[tuple[Id, Any]]] = {}

    def of(self, lane: Lane, index: int) -> Sequence[tuple[Id, Any]]:
        """The outputs of the stage at `index`."""
        stage, run = self._stages[index], Run(self._scope, lane)
        context = _context(self._stages, index, run)
        key = index, context.own_lane()
        if key not in self._known:
            if index == 0:
                self._known[key] = list(enumerate(stage))
            elif isinstance(stage, Split):
                self._known[key] = stage.deal(self.of(lane, index - 1), context)
            else:
                inputs = run.feed(self.of(lane, index - 1))
                self._known[key] = list(run.pair(stage.apply(inputs, context)))
        return self._known[key]
