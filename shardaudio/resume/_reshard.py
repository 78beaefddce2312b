"""Resuming on another number of ranks or workers.

A state is the work that remains: unread spans of shards, and the ids of the values in buffers. The
work of all old lanes is pooled, and divided among the new ones. Each function here does that for
one level of the state (see runner/_states.py), and returns a state for each lane that is wanted.

    old lanes              pooled                    new lanes
    0: shards C D, [a b]   shards  C D F             0: shard C, backlog [a]
    1: shard  F,   [x]     buffer  [a b x]           1: shard D, backlog [b]
                                                     2: shard F, backlog [x]
"""

from __future__ import annotations

import enum
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias, TypeVar

from ..engine._ids import Id, PackedIds, from_json, pack, unpack
from ..engine._lane import Lane, Level
from ..engine._scope import Scope
from ..engine._stage import StatefulStage, context_at, split_levels
from ..engine._stage_state import GroupBuffer, SavedStageState
from ..errors import StateError
from ..reading._span import SPAN, Span
from ..runner._compile import is_replayed, signature_of
from ..runner._mix import Mix
from ..runner._pass import FRESH_PIPELINE
from ..runner._pipeline import Pipeline
from ..runner._shard_plan import FRESH_PLAN, is_predictable, plan_length
from ..runner._states import MixState, PassState, PipelineState, ShardPlanState, WorkersState
from ..stages._flat_map import FlatMap
from ..stages._read import ReadShards, unread_spans
from ..stages._shard_lists import ResampledShards, as_shard
from ..stages._slice import Slice
from ..stages._split import Split, own_splitter, share_of

State = TypeVar("State")
Work: TypeAlias = tuple[Id, Span]
"""A shard, and what is left to read of it."""
_PASSES_MADE_UP = 2


class NoState(enum.Enum):
    """Stands in for the state of an old lane that has none."""

    NOT_BEGUN = enum.auto()
    FINISHED = enum.auto()


OldLanes: TypeAlias = Mapping[Lane, State | NoState]


@dataclass(frozen=True)
class NewLanes:
    """The work is divided into `count` shares. This rank needs the states of those in `wanted`."""

    own: Lane
    """This rank, in the new layout."""
    wanted: Sequence[int]
    count: int

    def with_workers(self, workers: int) -> NewLanes:
        """Divide each rank's share further."""
        wanted = [n * self.count + share for share in self.wanted for n in range(workers)]
        return NewLanes(self.own._replace(num_workers=workers), wanted, self.count * workers)


class WorkerPool(Protocol):
    """The source of a loader: each worker runs `pipeline`."""

    pipeline: Pipeline
    lanes: int

    def scope_in_worker(self, scope: Scope) -> Scope: ...


def _begun(olds: OldLanes[State]) -> dict[Lane, State]:
    return {lane: old for lane, old in olds.items() if not isinstance(old, NoState)}


def _part_of(olds: OldLanes[State], pick: Callable[[State], Any]) -> dict[Lane, Any]:
    """The old lanes one level further in. `pick` gives None for a part that had not begun."""
    return {
        lane: old if isinstance(old, NoState) else pick(old) or NoState.NOT_BEGUN
        for lane, old in olds.items()
    }


def _refusal(reason: str) -> StateError:
    return StateError(
        f"These states cannot be resumed on another number of ranks or workers: {reason}. Or "
        "resume with the numbers that they were saved with."
    )


# Sources


def _reshard_source(source: Any, scope: Scope, olds: OldLanes[Any], new: NewLanes) -> Sequence[Any]:
    if isinstance(source, Pipeline):
        lane = source._lanes.find(scope.in_group)
        is_same_rank = (lane.rank, lane.world_size) == (new.own.rank, new.own.world_size)
        if any(map(own_splitter, source.pipeline)) and not is_same_rank:
            raise _refusal("the datasets differ in rank= or world_size=. Give them the same")
        return reshard_pipeline(source, scope, olds, new)
    if isinstance(source, Mix):
        return _reshard_mix(source, scope, olds, new)
    return _reshard_workers(source, scope, olds, new)


def _reshard_workers(
    pool: WorkerPool, scope: Scope, ranks: OldLanes[WorkersState], new: NewLanes
) -> list[WorkersState]:
    olds: dict[Lane, PipelineState | NoState] = {}
    for rank, old in ranks.items():
        for worker in range(rank.num_workers):
            state = old if isinstance(old, NoState) else old["lanes"][worker]
            olds[rank._replace(worker=worker)] = state or NoState.NOT_BEGUN
    inner = pool.scope_in_worker(scope)
    lanes = _reshard_source(pool.pipeline, inner, olds, new.with_workers(pool.lanes))
    given = max((old["given"] for old in _begun(ranks).values()), default=0)
    return [{"given": given, "turn": 0, "lanes": list(lanes)}]


def _reshard_mix(mix: Mix, scope: Scope, olds: OldLanes[MixState], new: NewLanes) -> list[MixState]:
    def of_dataset(number: int) -> OldLanes[PipelineState]:
        return _part_of(
            olds, lambda old: old["parts"][number] if number in old["live"] else NoState.FINISHED
        )

    by_dataset = [
        _reshard_source(part, scope.inner(number), of_dataset(number), new)
        for number, part in enumerate(mix.parts)
    ]
    return [mix.first_state(parts) for parts in zip(*by_dataset, strict=True)]


# Pipelines and their passes


def reshard_pipeline(
    pipeline: Pipeline, scope: Scope, olds: OldLanes[PipelineState], new: NewLanes
) -> list[PipelineState]:
    """Old lanes may stand in different passes. Each pass that any has begun is divided by itself.

    Where passes never end and lanes keep their shares, one with a small share may be hundreds of
    passes ahead. Only the slowest lane's are then made up: the rest would be its shards alone.
    """
    stages, repeat = pipeline._stages(), pipeline._repeat(scope)
    is_endless = repeat.passes == sys.maxsize
    running = {
        lane: FRESH_PIPELINE if isinstance(old, NoState) else old
        for lane, old in olds.items()
        if old is not NoState.FINISHED
    }
    first = min((old["number"] for old in running.values()), default=repeat.passes)
    stop = max(map(_first_pass_not_begun, running.values()), default=0)
    if len(running) < len(olds) and not is_endless:
        stop = max(stop, repeat.passes)
    numbers = range(first, stop)
    if is_endless and not repeat.shifts_ranks:
        numbers = numbers[:_PASSES_MADE_UP]
    by_pass = []
    for number in numbers:
        inner = scope.inner(number)
        if repeat.shifts_ranks:
            inner.rank_shift = number
        pipeline._enter_pass(inner)
        in_pass = {lane: _state_in_pass(running.get(lane), number) for lane in olds}
        by_pass.append(_reshard_pass(stages, inner, in_pass, new))
    given = sum(old["given"] for old in running.values()) // max(len(running), 1)
    return [
        PipelineState(
            given=given, number=first, empty=0, then=stop, passes=[each[n] for each in by_pass]
        )
        for n in range(len(new.wanted))
    ]


def _first_pass_not_begun(state: PipelineState) -> int:
    return max(state["number"] + len(state["passes"]), state.get("then", 0))


def _state_in_pass(state: PipelineState | None, number: int) -> PassState | NoState:
    if state is None or number < state["number"]:
        return NoState.FINISHED
    if number >= _first_pass_not_begun(state):
        return NoState.NOT_BEGUN
    from_there = state["passes"][number - state["number"] :]
    # What a lane had left of an unsplit pass is other lanes' work, and is divided as theirs.
    if not from_there or state.get("is_unsplit"):
        return NoState.FINISHED
    return from_there[0] or NoState.NOT_BEGUN


def _reshard_pass(
    stages: Sequence[Any], scope: Scope, olds: OldLanes[PassState], new: NewLanes
) -> Sequence[PassState | None]:
    if all(old is NoState.NOT_BEGUN for old in olds.values()):
        return [None] * len(new.wanted)
    if is_replayed(stages):
        raise _refusal(
            f"what {signature_of(stages).replayed[0]} holds is not known. If it keeps nothing from "
            "one input to the next, wrap it in shardaudio.stateless, before the loader"
        )
    olds, length = dict(olds), plan_length(stages)
    new_stages: list[dict[str, SavedStageState]] = [{} for _ in new.wanted]
    open_shards: list[Work] = []
    for index in reversed(range(max(length, 1), len(stages))):
        stage = stages[index]
        if not isinstance(stage, StatefulStage):
            continue
        states = {lane: old["stages"].get(str(index)) or {} for lane, old in _begun(olds).items()}
        for lane, state in states.items():
            if state.get("is_drained"):  # Nothing before this stage is still to come.
                olds[lane] = NoState.FINISHED
            if index == length and isinstance(stage, ReadShards):
                open_shards += unread_spans(state.get("notes", {}).get("open", ()))
        divided = _reshard_stage(stage, list(states.values()), new)
        for of_lane, state in zip(new_stages, divided, strict=True):
            of_lane[str(index)] = state
    old_sources = _part_of(olds, lambda old: old["source"])
    sources: Sequence[Any]
    if length:
        sources = _reshard_plan(stages, scope, old_sources, open_shards, new)
    else:
        sources = _reshard_source(stages[0], scope, old_sources, new)
    return [
        PassState(source=source, stages=of_lane)
        for source, of_lane in zip(sources, new_stages, strict=True)
    ]


# Stages


def _reshard_stage(
    stage: StatefulStage[Any], olds: Sequence[SavedStageState], new: NewLanes
) -> list[SavedStageState]:
    if isinstance(stage, Split):
        raise _refusal("a splitter divides samples. Put it before tarfile_to_samples")
    if isinstance(stage, Slice):
        raise _refusal("slice counts within each lane. Slice the list of shards instead")
    if isinstance(stage, ReadShards):  # Its open shards go back to the plan.
        return [{"notes": {"draws": 0}} for _ in new.wanted]
    if isinstance(stage, FlatMap):
        begun = [entry for old in olds for entry in old.get("notes", {}).get("begun", ())]
        return [{"notes": {"begun": begun[share :: new.count]}} for share in new.wanted]
    # The inputs in any buffer become a backlog. The members of a group stay together.
    fresh = stage.new_state()
    groups = [name for name, it in fresh.buffers().items() if isinstance(it, GroupBuffer)]
    singles = [name for name in (*fresh.buffers(), "ahead", "backlog") if name not in groups]
    single_shares = _shares_of_ids([old[n] for old in olds for n in singles if n in old], new)
    group_shares = _shares_of_ids([old[n] for old in olds for n in groups if n in old], new)
    return [
        {"backlog": pack(sorted({*ids, *itertools.chain(*grouped)}, reverse=True))}
        for ids, grouped in zip(single_shares, group_shares, strict=True)
    ]


def _shares_of_ids(lists: Sequence[PackedIds], new: NewLanes) -> Iterator[list[Id]]:
    """Cut all these ids into equal runs. A run lies in few lists, and so in few shards."""
    ends = list(itertools.accumulate(packed["count"] for packed in lists))
    total = ends[-1] if ends else 0
    for share in new.wanted:
        start, stop = total * share // new.count, total * (share + 1) // new.count
        ids: list[Id] = []
        for packed, end in zip(lists, ends, strict=True):
            begin = end - packed["count"]
            if start < end and begin < stop:
                ids += unpack(packed)[max(start - begin, 0) : stop - begin]
        yield ids


# Shard plans


def _reshard_plan(
    stages: Sequence[Any],
    scope: Scope,
    olds: OldLanes[ShardPlanState],
    open_shards: Sequence[Work],
    new: NewLanes,
) -> list[ShardPlanState]:
    plan = stages[: plan_length(stages)]
    is_resampled = isinstance(plan[0], ResampledShards)
    _check_plan(plan, next(iter(olds)), new.own)
    work = [(shard_id, Span(*span)) for shard_id, span in from_json(open_shards)]
    old_plans = _OldPlans(stages, scope)
    for lane, old in olds.items():
        if old is NoState.FINISHED:
            continue
        state = FRESH_PLAN if isinstance(old, NoState) else old
        work += [(shard_id, Span(*span)) for shard_id, span in reversed(unpack(state["dealt"]))]
        if state["has_own_hand"] and not is_resampled:
            rest = old_plans.outputs(lane, len(plan) - 1)[state["taken"] :]
            work += [(shard_id, as_shard(shard).get(SPAN, Span())) for shard_id, shard in rest]
    # Resampling goes on from beyond any lane's last draw, so that none repeats an earlier one's.
    most_taken = max((old["taken"] for old in _begun(olds).values()), default=0)
    has_reader = any(isinstance(stage, ReadShards) for stage in stages)
    divide = _divide_work if has_reader else None
    return [
        ShardPlanState(
            taken=most_taken if is_resampled else 0,
            digest=0,
            dealt=pack(list(reversed(share_of(work, share, new.count, divide)))),
            has_own_hand=is_resampled,
        )
        for share in new.wanted
    ]


def _divide_work(work: Work, number: int, parts: int) -> Work:
    shard_id, span = work
    return shard_id, span.divide(number, parts)


def _check_plan(plan: Sequence[Any], old: Lane, new: Lane) -> None:
    after_split = itertools.dropwhile(lambda stage: not isinstance(stage, Split), plan)
    if not is_predictable(plan) or any(isinstance(stage, Slice) for stage in after_split):
        raise _refusal(
            "the shards pass through a source or a stage that is not ours, so other lanes' "
            "shards are not known. Use SimpleShardList, shuffle, split_by_node and split_by_worker"
        )
    if isinstance(plan[0], ResampledShards):
        return
    most: dict[Level, int] = {
        "rank": max(old.world_size, new.world_size),
        "worker": max(old.num_workers, new.num_workers),
    }
    for level, count in most.items():
        if count > 1 and level not in split_levels(plan):
            raise _refusal(f"the shards are not split by {level}. Add that splitter")


class _OldPlans:
    """Works out any lane's shards. Lanes that agree up to some stage share the work up to there."""

    def __init__(self, stages: Sequence[Any], scope: Scope) -> None:
        self._stages, self._scope = stages, scope
        self._known: dict[tuple[int, tuple[int, int]], Sequence[tuple[Id, Any]]] = {}

    def outputs(self, lane: Lane, index: int) -> Sequence[tuple[Id, Any]]:
        """Those of the stage at `index`, with their ids."""
        stage, scope = self._stages[index], replace(self._scope, lane=lane)
        context = context_at(self._stages, index, scope)
        key = index, context.lane_salt()
        if key not in self._known:
            if index == 0:
                self._known[key] = list(enumerate(stage))
            elif isinstance(stage, Split):
                self._known[key] = stage.own_share(self.outputs(lane, index - 1), context)
            else:
                inputs = scope.without_ids(self.outputs(lane, index - 1))
                self._known[key] = list(scope.with_ids(stage.apply(inputs, context)))
        return self._known[key]
