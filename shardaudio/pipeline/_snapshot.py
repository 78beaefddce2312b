"""Snapshots: trees of dicts, lists and numbers that say where a pipeline stands.

A worker sends one with each batch. Buffers make up nearly all of it and change little, so a list
of ids may come as a patch against the previous snapshot. In a saved state such a list is packed,
so that a lane which takes a share of other lanes' ids need unpack only that share.
"""

from __future__ import annotations

import base64
import json
import operator
import zlib
from typing import Any, TypeAlias

import orjson

from ._ids import Id, from_json

Snapshot: TypeAlias = Any
Packed: TypeAlias = dict[str, Any]

VERSION = 2
"""Of saved states."""

_WHOLE, _PATCH, _ITEMS = "<ids>", "<patch>", "<items>"

as_text = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, default=operator.index
).encode


def for_sending(snapshot: Snapshot) -> bytes:
    """JSON. This runs for each batch, and orjson takes a third of the time of json or pickle."""
    try:
        return orjson.dumps(snapshot, default=tuple)
    except orjson.JSONEncodeError:  # An integer of NumPy's, or one beyond 64 bits.
        return as_text(snapshot).encode()


def whole(ids: list[Id]) -> Snapshot:
    return {_WHOLE: ids.copy()}


def patch(ids: list[Id], changed: set[int]) -> Snapshot:
    places = [index for index in changed if index < len(ids)]
    return {_PATCH: (len(ids), places, [ids[index] for index in places])}


def changed_items(items: list[tuple[int, Snapshot]]) -> Snapshot:
    """A patch to a list of snapshots, of which the others are as they were."""
    return {_ITEMS: items}


class Deferred:
    """A part that costs something to work out, so that it is left until a state is asked for."""

    __slots__ = ()

    def resolve(self) -> Snapshot:
        raise NotImplementedError


def merge(old: Snapshot, new: Snapshot) -> Snapshot:
    """`new` with its patches applied to `old`, which is used up."""
    kind = type(new)
    if kind is dict and _WHOLE in new:
        return new
    if kind is dict and _PATCH in new:
        ids, (length, places, changes) = old[_WHOLE], new[_PATCH]
        ids[length:] = [None] * (length - len(ids))
        for index, id in zip(places, changes, strict=True):
            ids[index] = id
        return old
    if kind is dict and _ITEMS in new:
        for index, item in new[_ITEMS]:
            old[index] = merge(old[index], item)
        return old
    if kind is dict and type(old) is dict:
        return {name: merge(old.get(name), value) for name, value in new.items()}
    if kind is list and type(old) is list:
        return [*map(merge, old, new), *new[len(old) :]]
    return new


def to_json(snapshot: Snapshot) -> Any:
    if isinstance(snapshot, Deferred):
        return to_json(snapshot.resolve())
    if isinstance(snapshot, dict) and _WHOLE in snapshot:
        return pack(snapshot[_WHOLE])
    if isinstance(snapshot, dict):
        return {name: to_json(value) for name, value in snapshot.items()}
    return list(map(to_json, snapshot)) if isinstance(snapshot, list | tuple) else snapshot


def pack(ids: list[Id]) -> Packed:
    text = as_text(ids).encode()
    return {"count": len(ids), "ids": base64.b64encode(zlib.compress(text, 1)).decode()}


def unpack(packed: Packed | None) -> list[Id]:
    if not packed:
        return []
    return list(map(from_json, json.loads(zlib.decompress(base64.b64decode(packed["ids"])))))
