"""Ids. A value's id travels beside it, and says how to make that value again.

Each kind of stage that does not simply pass a value on wraps its input's id:

    a shard                          an int; modulo the number of shards, its number in the list
    a sample                         SampleId
    one of an input's outputs        (the input's id, the output's number)
    a batch                          BatchId, of its members' ids
    a value from an inner source     InnerId

Saved ids come back as plain tuples, which compare and hash alike.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

Id: TypeAlias = Any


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
