"""Ids, and how a state holds them.

A value's id travels beside it, and says how to make that value again. Each kind of stage that does
not simply pass a value on wraps its input's id:

    a shard                          an int; modulo the number of shards, its number in the list
    a sample                         SampleId
    one of an input's outputs        (the input's id, the output's number)
    a batch                          BatchId, of its members' ids
    a value from an inner source     InnerId

Saved ids come back as plain tuples, which compare and hash alike.

Lists of ids make up nearly all of a state. A worker sends its state with each batch, and buffers
change little from one batch to the next. So a list has three forms:

    whole     {"<ids>": [...]}                      the first time, and now and then
    a patch   {"<patch>": (length, places, ids)}    what has changed since the last time
    packed    {"count": 3, "ids": "eJy..."}         compressed, in a state that a user holds

A lane that takes a share of other lanes' ids need unpack only the lists that its share lies in.
"""

from __future__ import annotations

import base64
import json
import operator
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, TypedDict

import orjson

Id: TypeAlias = Any

_WHOLE, _PATCH, _ITEMS = "<ids>", "<patch>", "<items>"

SavedIds: TypeAlias = Mapping[str, Any]
"""A list of ids, in any of the three forms."""


class SampleId(NamedTuple):
    shard: Id
    place: int
    offset: int
    """Lets a reader jump to the sample."""
    check: int
    """A hash of the key, which shows a shard that has changed."""

    def __repr__(self) -> str:
        # Random draws hash this. They must not depend on how the archive is laid out.
        return f"({self.shard!r}, {self.place})"


class BatchId(tuple[Id, ...]):
    __slots__ = ()


class InnerId(NamedTuple):
    part: int
    """The pass of an inner pipeline, or the dataset of a mix."""
    inner: Id


class DeliveredId(NamedTuple):
    """Of a batch that has left its worker."""

    number: int
    samples: int


def count_samples(id: Id) -> int:
    kind = type(id)
    if kind is InnerId:
        return count_samples(id.inner)
    if kind is BatchId:
        return sum(map(count_samples, id))
    samples: int = id.samples if kind is DeliveredId else 1
    return samples


def from_json(value: Any) -> Id:
    return tuple(map(from_json, value)) if isinstance(value, list | tuple) else value


class PackedIds(TypedDict):
    count: int
    ids: str


as_text = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, default=operator.index
).encode


def for_sending(state: object) -> bytes:
    """JSON. This runs for each batch, and orjson takes a third of the time of json or pickle."""
    try:
        return orjson.dumps(state, default=tuple)
    except orjson.JSONEncodeError:  # An integer of NumPy's, or one beyond 64 bits.
        return as_text(state).encode()


def whole(ids: list[Id]) -> SavedIds:
    return {_WHOLE: ids.copy()}


def patch(ids: list[Id], changed: set[int]) -> SavedIds:
    places = [index for index in changed if index < len(ids)]
    return {_PATCH: (len(ids), places, [ids[index] for index in places])}


def changed_items(items: list[tuple[int, Any]]) -> Any:
    """Stands in a patch for a list of states, of which only these have changed."""
    return {_ITEMS: items}


class Deferred:
    """A part of a state that costs something to work out, so that it is left until it is saved."""

    __slots__ = ()

    def resolve(self) -> Any:
        raise NotImplementedError


def apply_patches(old: Any, new: Any) -> Any:
    """The state `new`, with its patches filled in from the state `old`, which is used up."""
    kind = type(new)
    if kind is dict and _WHOLE in new:
        return new
    if kind is dict and _PATCH in new:
        ids = old[_WHOLE]
        length, places, changes = new[_PATCH]
        ids[length:] = [None] * (length - len(ids))
        for index, changed_id in zip(places, changes, strict=True):
            ids[index] = changed_id
        return old
    if kind is dict and _ITEMS in new:
        for index, item in new[_ITEMS]:
            old[index] = apply_patches(old[index], item)
        return old
    if kind is dict and type(old) is dict:
        return {name: apply_patches(old.get(name), value) for name, value in new.items()}
    if kind is list and type(old) is list:
        return [*map(apply_patches, old, new), *new[len(old) :]]
    return new


def to_json(state: Any) -> Any:
    """A copy of a state without patches, in which each list of ids is packed."""
    if isinstance(state, Deferred):
        return to_json(state.resolve())
    if isinstance(state, dict) and _WHOLE in state:
        return pack(state[_WHOLE])
    if isinstance(state, dict):
        return {name: to_json(value) for name, value in state.items()}
    if isinstance(state, list | tuple):
        return [to_json(item) for item in state]
    return state


def pack(ids: list[Id]) -> PackedIds:
    text = as_text(ids).encode()
    return {"count": len(ids), "ids": base64.b64encode(zlib.compress(text, 1)).decode()}


def unpack(packed: SavedIds | None) -> list[Id]:
    if not packed:
        return []
    text = zlib.decompress(base64.b64decode(packed["ids"]))
    return [from_json(each) for each in json.loads(text)]
