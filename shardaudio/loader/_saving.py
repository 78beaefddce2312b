"""Saves a loader's position as a state, and loads one. resume/ says what a state holds."""

from __future__ import annotations

import json
from typing import Any

from ..engine._ids import as_text
from ..errors import StateError
from ..resume import _loader_state
from ..resume._envelope import check_fit, refuse_inexact, warn_of_replay
from ..resume._fingerprint import fingerprints
from ..resume._loader_state import LoaderState, Record
from ..resume._position import Position
from ..resume._reshard import NewLanes
from ._epochs import EpochReader
from ._peers import peers_of


def state_at(loader: EpochReader, position: Position, gathers: bool) -> LoaderState:
    return _loader_state.state_of(records_at(loader, position, gathers))


def records_at(loader: EpochReader, position: Position, gathers: bool) -> list[Record]:
    lane = loader._lane()
    record = _loader_state.record_of(
        position,
        lane,
        is_endless=bool(loader._steps),
        stages=[stage.text for stage in loader._signature().stages],
        shards=_shards(loader),
    )
    if gathers and (peers := peers_of(loader._group, lane.world_size, "gathering states")):
        return list(map(json.loads, peers.gather(as_text(record).encode())))
    return [record]


def position_to_save(loader: EpochReader) -> Position:
    """Another thread may be starting the first epoch, so the position is read last."""
    was_read = loader._was_read.is_set
    first = loader._position or loader._first_position()
    position, choice = loader._position, loader._epoch_choice()
    if position is None and was_read and not choice.time:
        raise StateError(
            "Batches were read from a loader that shares this one's workers, by way of a "
            "method such as map(), and has a position of its own. Call state_dict on the "
            "loader that you iterate."
        )
    if position is None:
        return first
    if position.is_next or choice.time > position.reached_at:
        return position.upcoming(choice, loader._steps)
    return position


def load(loader: EpochReader, state: LoaderState | list[LoaderState]) -> None:
    """Make the next epoch go on from a state, if that fits."""
    lane, signature = loader._lane(), loader._signature()
    records, all_ranks = _loader_state.select_records(state, lane)
    is_elastic = _loader_state.lane_of(records[0]) != lane
    if records[0]["is_endless"] != bool(loader._steps):
        raise StateError(
            f"The state was made {'without' if loader._steps else 'with'} steps=. Give this "
            "loader the same, or start without the state."
        )
    check_fit(records[0], signature, _shards(loader), may_adjust=is_elastic)
    position = _loader_state.position_of(records[0])._replace(
        step=max(each["step"] for each in records),
        is_over=all(each["is_over"] for each in records),
        is_exact=all(_is_exact(loader, record) for record in records),
    )
    if not position.is_exact:
        raise refuse_inexact()
    if is_elastic:
        new = NewLanes(lane, [lane.rank], lane.world_size)
        share = None if position.is_over else loader._reshard(records, new)
        position = position._replace(stream=share)
    if position.stream is not None and not position.is_over:
        warn_of_replay(signature)
    # Of an earlier set_epoch, only one that names the state's own epoch still holds.
    choice, upcoming = loader._epoch_choice(), loader._upcoming()
    still_holds = upcoming.is_chosen and choice.epoch == position.epoch
    loader._position = position._replace(chosen_at=0 if still_holds else choice.time)
    loader._paused = None
    loader._loaded_ranks = [] if loader._steps or loader._even else all_ranks


def _is_exact(loader: EpochReader, record: Record) -> bool:
    """A state of version 1 does not say."""
    if record["is_exact"] is not None:
        return bool(record["is_exact"])
    inner = (each for each in loader._pipelines()[1:] if isinstance(each, EpochReader))
    return not (record["epoch"] and any(each._steps for each in inner))


def _shards(loader: EpochReader) -> list[dict[str, Any]]:
    if loader._fingerprints is None:
        loader._fingerprints = fingerprints(loader._signature().corpora)
    return loader._fingerprints
