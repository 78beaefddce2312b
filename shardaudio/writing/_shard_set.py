"""Puts the numbered shards of one run in place, so that they never blend with an earlier run's.

A shard appears at once if no *old* shard is left: one that was there before, and that this run has
not written again with the same bytes. Otherwise it is *held* in a hidden folder until `commit`.
So the old shards stay whole, and can be read, until all the new ones are complete.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ShardNotFoundError, StorageError
from ..formats._impostors import REPLACEMENT_NOTE
from ..storage._address import Address
from ..storage._open import local_path
from ..storage._put import Draft, move, names_in, remove
from ..storage._redact import redact
from ..storage._urls import INDEX_SUFFIX
from ._publish import (
    compare,
    exists_error,
    missing_is_fine,
    publish_shard,
    remove_index,
    write_index,
)

_EXAMPLE = 987654321  # A shard's number that shows where the number stands in a URL.

Fingerprint = list[Any]
"""It changes when a shard or its index does."""


class ShardSet:
    def __init__(
        self,
        url_of: Callable[[int], str],
        options: Mapping[str, Any] | None,
        overwrite: bool,
        start: int | None = None,
    ) -> None:
        """With a `start`, other writers may have other ranges of the numbers.

        A shard then counts as old only if it follows one of this run's without a gap.
        """
        self._url_of, self._options, self._overwrite = url_of, options, overwrite
        example = local_path(url_of(_EXAMPLE)) or url_of(_EXAMPLE)
        before, has_number, after = example.partition(str(_EXAMPLE))
        self._folder = before[: max(before.rfind("/"), before.rfind(os.sep)) + 1]
        name = f"{example[len(self._folder) :]} {start}"
        digest = hashlib.blake2b(os.fsencode(name), digest_size=8).hexdigest()
        self._held_folder = f"{self._folder}.shardaudio-new-{digest}"
        self._held: dict[int, Fingerprint] = {}
        # HTTP can neither list nor rename, so each shard is checked and replaced on its own.
        self._can_hold = not re.search(r"(^|::)https?://", example, re.IGNORECASE)
        self._found: set[int] = set()
        if self._can_hold and has_number:
            with missing_is_fine(url_of(start or 0), overwrite):
                self._found = self._list(before[len(self._folder) :], after)
        self._old = set(self._found) if start is None else set()

    @property
    def has_old(self) -> bool:
        return bool(self._old)

    def is_held(self, number: int) -> bool:
        return number in self._held

    def add(self, number: int, draft: Draft, index: bytes | None) -> bool:
        """Returns whether the shard is new, rather than found to be there."""
        follower = number
        while follower in self._found:
            self._found.remove(follower)
            self._old.add(follower)
            follower += 1
        shard = self._shard(number)
        found = compare(draft, shard, self._overwrite)
        if found != "other":
            self._old.discard(number)
        elif self._can_hold:
            self._old.add(number)
        is_refused = found == "other" and not self._overwrite
        if not self._old or found == "same" or is_refused:
            publish_shard(draft, shard, index, self._overwrite, found)
            return found != "same"
        held = self._held_shard(number)
        self._held[number] = []
        remove_index(held)
        draft.publish_as(held.url)
        if index is not None:
            write_index(held, index)
        self._held[number] = _fingerprint(held)
        return True

    def fingerprint(self, number: int) -> Fingerprint:
        return self._held.get(number) or _fingerprint(self._shard(number))

    def take_over(self, number: int, fingerprint: Fingerprint) -> bool:
        """Count a shard that an interrupted run added as added, if it is still as it was then."""
        if fingerprint and fingerprint == _fingerprint(self._shard(number)):
            self._old.discard(number)
            self._found.discard(number)
            return True
        if fingerprint and fingerprint == _fingerprint(self._held_shard(number)):
            self._held[number] = fingerprint
            return True
        return False

    def commit(self) -> None:
        """Remove the old shards, and put the held ones in their places.

        No file system does that in one step. Meanwhile a note stands in the first new shard's
        place, so that readers fail, and the last old shard goes before the first new one comes.
        """
        if self._old and not self._overwrite:
            raise exists_error(self._url_of(min(self._old)))
        for number, fingerprint in self._held.items():
            if _fingerprint(self._held_shard(number)) != fingerprint:
                raise StorageError(
                    "its replacement was changed before it was put in place, so the old shards "
                    "stay. Let one writer at a time write them.",
                    url=redact(self._url_of(number)),
                )
        # From here on, the held shards may be the only copy, so `abort` must leave them.
        numbers, self._held = sorted(self._held), {}
        first, old = min(numbers, default=None), sorted(self._old, reverse=True)
        if first is not None and old and len({*numbers, *old}) > 1:
            remove_index(self._shard(first))
            self._shard(first).write(self._note())
        for number in old:
            if number != first:
                remove_index(self._shard(number))
                remove(self._url_of(number), self._options)
        for number in numbers[1:] + numbers[:1]:  # The note is replaced last.
            self._release(number)
        self._old.clear()
        with contextlib.suppress(StorageError):  # What a killed run left.
            for name in names_in(self._held_folder, self._options) if self._can_hold else ():
                remove(f"{self._held_folder}/{name}", self._options)
        self._remove_folder()

    def abort(self) -> None:
        """Drop the held shards. The old ones stay, whatever is added later."""
        numbers, self._held, self._overwrite = list(self._held), {}, False
        for held in map(self._held_shard, numbers):
            with contextlib.suppress(StorageError):  # It would hide the cause of the abort.
                remove(held.url, self._options)
                remove_index(held)
        self._remove_folder()

    def _list(self, before: str, after: str) -> set[int]:
        """The numbers in use. The number may be in the name of a shard's folder."""
        after, *subpath = re.split(r"[/\\]" if os.sep == "\\" else "/", after)
        numbers = set()
        for name in names_in(self._folder or ".", self._options):
            digits = name.removeprefix(before).removesuffix(after).strip()
            if not digits.isdecimal():
                continue
            shard = self._shard(int(digits))
            if name not in re.split(r"[/\\]", local_path(shard.url) or shard.url):
                continue  # It is padded in another way.
            if shard.path:
                exists = os.path.isfile(shard.path)
            else:  # A listed name is the shard's own, unless it is that of its folder.
                exists = not subpath or bool(_fingerprint(shard))
            if exists:
                numbers.add(int(digits))
        return numbers

    def _shard(self, number: int) -> Address:
        return Address.of(self._url_of(number), self._options)

    def _held_shard(self, number: int) -> Address:
        return Address.of(f"{self._held_folder}/{number}.new", self._options)

    def _release(self, number: int) -> None:
        held, shard = self._held_shard(number), self._shard(number)
        remove_index(shard)
        move(held.url, shard.url, self._options)
        with contextlib.suppress(ShardNotFoundError):
            index = held.beside(INDEX_SUFFIX)
            index.version()
            move(index.url, shard.beside(INDEX_SUFFIX).url, self._options)

    def _note(self) -> bytes:
        return REPLACEMENT_NOTE + os.fsencode(
            "\nIf the writer was stopped, run it again. If it read the old shards, finish by hand. "
            f"The new shards that are not yet in place lie in {redact(self._held_folder)}, under "
            "their numbers. Move each to its name, and remove any old shard beyond the last.\n"
        )

    def _remove_folder(self) -> None:
        if path := local_path(self._held_folder):
            with contextlib.suppress(OSError):
                os.rmdir(path)


def _fingerprint(shard: Address) -> Fingerprint:
    """Empty if the shard is missing."""
    fingerprint: Fingerprint = []
    with missing_is_fine(shard.url, overwrite=True):
        fingerprint += shard.version()
        fingerprint += shard.beside(INDEX_SUFFIX).version()
    return fingerprint
