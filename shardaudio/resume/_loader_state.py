"""A loader's state, and what `load_state_dict` takes from the states that it is given.

A state has the same few keys at every step, since torch.distributed.checkpoint loads into the keys
of a fresh one. Under "ranks" it holds JSON text: a *record* of one rank, or of each.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

from ..engine._ids import as_text, to_json
from ..engine._lane import Lane
from ..errors import StateError
from ..runner._states import PipelineState
from ._envelope import seal, unseal
from ._position import SAVED_FIELDS, Position
from ._reshard import NoState, OldLanes

FORMAT = "shardaudio.loader"
LoaderState = dict[str, Any]


class Record(TypedDict):
    """One rank's `Position`, and what it was made for."""

    epoch: int
    stream_epoch: int
    split_epoch: int
    order_version: int
    chosen_epoch: int | None
    step: int
    stream: PipelineState | None
    is_over: bool
    is_exact: bool | None
    """None in a state of version 1, which does not say."""
    rank: int
    world_size: int
    workers: int
    is_endless: bool
    stages: list[str]
    shards: list[dict[str, Any]]


_COMMON = {
    "epoch": "epoch",
    "stream_epoch": "epoch",
    "split_epoch": "epoch",
    "order_version": "version",
    "is_endless": "use of steps=",
    "stages": "stages or seeds",
}


def record_of(position: Position, lane: Lane, **fit: Any) -> Record:
    """`fit` says what the position was made for."""
    fields = {name: getattr(position, name) for name in SAVED_FIELDS}
    layout = {"rank": lane.rank, "world_size": lane.world_size, "workers": lane.num_workers}
    return cast(Record, {**fields, "stream": to_json(position.stream), **layout, **fit})


def state_of(records: Sequence[Record]) -> LoaderState:
    first = records[0]
    return seal(FORMAT, {"epoch": first["epoch"], "step": first["step"], "ranks": as_text(records)})


def position_of(record: Record) -> Position:
    fields: Mapping[str, Any] = record
    return Position(**{name: fields[name] for name in SAVED_FIELDS})


def lane_of(record: Record) -> Lane:
    return Lane(record["rank"], record["world_size"], 0, record["workers"])


def old_lanes(records: list[Record]) -> OldLanes[PipelineState]:
    return {
        lane_of(each): NoState.FINISHED if each["is_over"] else each["stream"] or NoState.NOT_BEGUN
        for each in records
    }


def _records_in(given: object) -> list[Record]:
    state = unseal(FORMAT, given)
    if state["version"] > 1:
        records: list[Record] = json.loads(state["ranks"])
        return records
    added = {"split_epoch": 0, "order_version": 1, "chosen_epoch": state["epoch"], "is_exact": None}
    return [cast(Record, {**state, **added, "stream": state["position"]})]


def select_records(given: object, lane: Lane) -> tuple[list[Record], list[Record]]:
    """This rank's own record if the layout is unchanged, or else every old rank's, in order.

    With them come all ranks' records, if they are given, and are of one epoch of one corpus.
    """
    states = given if isinstance(given, list | tuple) and given else [given]
    # Ranks that share their data, as under tensor parallelism, save equal records.
    distinct = {as_text(record): record for state in states for record in _records_in(state)}
    records = _in_one_epoch(sorted(distinct.values(), key=lambda record: record["rank"]))
    first = lane_of(records[0])
    is_whole = list(map(lane_of, records)) == [
        first._replace(rank=n) for n in range(first.world_size)
    ]
    own = [record for record in records if lane_of(record) == lane]
    if len(own) == 1 and (is_whole or len(records) == 1):
        names = "epoch", "is_endless", "shards"
        is_alike = all(record.get(name) == own[0].get(name) for record in records for name in names)
        return own, records if is_whole and is_alike else []
    if not is_whole:
        raise StateError(_mismatch(records, lane))
    if difference := what_differs(records):
        raise StateError(
            f"The ranks' states differ in their {difference}, so they are not from one checkpoint "
            "of ranks that read alike. Only such states resume on another number of ranks or "
            "workers. Save them together, with state_dict(gather=True)."
        )
    return records, records


def what_differs(records: list[Record]) -> str | None:
    for name, meaning in _COMMON.items():
        if any(record.get(name) != records[0].get(name) for record in records):
            return meaning
    return None


def _in_one_epoch(records: list[Record]) -> list[Record]:
    """Under `steps`, a rank that has peeked at a batch counts an epoch more, in the same stream."""
    places = {(each["is_endless"], each["stream_epoch"], each["step"]) for each in records}
    if len(places) > 1 or not records[0]["is_endless"]:
        return records
    return [{**record, "epoch": records[0]["epoch"]} for record in records]


def _mismatch(records: list[Record], lane: Lane) -> str:
    first = lane_of(records[0])
    if len(records) > 1:
        return (
            f"These are states of the ranks {[record['rank'] for record in records]}, of "
            f"{first.world_size}. Give one state of every rank, all from one checkpoint."
        )
    return (
        f"The state is that of rank {first.rank} of {first.world_size}, with {first.num_workers} "
        f"workers, but this is rank {lane.rank} of {lane.world_size}, with {lane.num_workers}. "
        "Give each rank its own state, or every rank's, which resumes on any number of ranks and "
        "workers. state_dict(gather=True) returns that, and so does a plain state_dict() of a "
        "WebLoader with gather_state=True, which frameworks that keep only one state need."
    )
