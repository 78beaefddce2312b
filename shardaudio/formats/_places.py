"""Which sample each member belongs to, where a sample's members need not be neighbours.

A run is a row of members with one key. It joins the latest sample of that key if they have no field
in common. Otherwise the key simply repeats, and the run starts a new sample.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..errors import ShardError
from ._keys import MemberName


def places_of(names: Iterable[MemberName]) -> NDArray[np.int64]:
    """Samples are numbered in the order of their first members. No name is kept."""
    hashes, lengths, kinds = array("q"), array("I"), array("I")
    kind_of: dict[frozenset[str], int] = {}
    latest: str | None = None

    def key_of(name: MemberName) -> str | None:
        """A file without a key stays with the member before it."""
        nonlocal latest
        latest = latest if name.key is None else name.key
        return latest

    for key, members in itertools.groupby(names, key_of):
        run = list(members)
        fields = frozenset(name.field for name in run if name.key is not None)
        hashes.append(hash(key))
        lengths.append(len(run))
        kinds.append(kind_of.setdefault(fields, len(kind_of)))
    firsts = _first_runs(hashes, kinds, list(kind_of))
    place_of_run = np.cumsum(firsts == np.arange(len(firsts))) - 1
    places: NDArray[np.int64] = np.repeat(place_of_run[firsts], lengths)
    return places


def _first_runs(
    hashes: array[int], kinds: array[int], field_sets: list[frozenset[str]]
) -> NDArray[np.int64]:
    """For each run, the one that starts its sample."""
    firsts = np.arange(len(hashes))
    by_key = np.argsort(np.frombuffer(hashes, np.int64), kind="stable")
    for _, runs in itertools.groupby(by_key.data, hashes.__getitem__):
        first, held, held_before = -1, set[str](), None
        for run in runs:
            fields = field_sets[kinds[run]]
            if first < 0:
                first, held = run, set(fields)
            elif not held.isdisjoint(fields):
                first, held_before, held = run, held, set(fields)
            elif held_before is not None and held_before.isdisjoint(fields):
                raise ShardError(
                    f"two samples share a key, and a {min(fields)!r} member that lies apart from "
                    "both could belong to either. Pack the shard again with unique names, in "
                    "sorted order: tar --sort=name."
                )
            else:
                firsts[run] = first
                held |= fields
    return firsts
