"""What a stage keeps from one output to the next: counters, and buffers of values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ._ids import Id, SavedIds, patch, unpack, whole

SavedStageState: TypeAlias = dict[str, Any]
"""A `StageState` as JSON: each buffer's ids under its name, and the other fields under "notes"."""


class Buffer:
    """Values beside their ids. It notes which places change, so that a patch can be saved."""

    def __init__(self, ids: Iterable[Id] = ()) -> None:
        self.ids = list(ids)
        self.values: list[Any] = [None] * len(self.ids)
        self._changed: set[int] | None = None  # None until all ids have been saved

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, value_id: Id, value: Any = None) -> None:
        if self._changed is not None:
            self._changed.add(len(self.ids))
        self.ids.append(value_id)
        self.values.append(value)

    def take(self, index: int = -1) -> tuple[Id, Any]:
        """Remove a value, and return it with its id. The last value moves into the gap."""
        ids, values = self.ids, self.values
        taken = ids[index], values[index]
        ids[index], values[index] = ids[-1], values[-1]
        del ids[-1], values[-1]
        if self._changed is not None and index >= 0:
            self._changed.add(index)
        return taken

    def take_first(self) -> tuple[Id, Any]:
        self._changed = None
        return self.ids.pop(0), self.values.pop(0)

    def replace(self, pairs: Iterable[tuple[Id, Any]] = ()) -> None:
        new = list(pairs)
        self.ids[:] = [value_id for value_id, _ in new]
        self.values[:] = [value for _, value in new]
        self._changed = None

    def save(self, as_patch: bool) -> SavedIds | None:
        """None if it is empty."""
        changed = self._changed
        if not self.ids:
            self._changed = None  # The next save has nothing to patch.
            return None
        self._changed = set()
        return patch(self.ids, changed) if as_patch and changed is not None else whole(self.ids)

    def input_ids(self) -> list[Id]:
        """The inputs that `refill` needs."""
        return self.ids

    def refill(self, found: Mapping[Id, tuple[Id, Any]]) -> None:
        """Give the ids of a loaded state their values. One that was not found is dropped."""
        self.replace(found[value_id] for value_id in self.ids if value_id in found)


class GroupBuffer(Buffer):
    """Each value is a list of inputs, and its id is the tuple of theirs."""

    def input_ids(self) -> list[Id]:
        return [value_id for group in self.ids for value_id in group]

    def refill(self, found: Mapping[Id, tuple[Id, Any]]) -> None:
        groups = [dict(found[each] for each in group if each in found) for group in self.ids]
        self.replace((tuple(group), list(group.values())) for group in groups if group)


@dataclass(kw_only=True)
class StageState:
    """A subclass adds fields, each a `Buffer` or a small value that JSON can hold.

    The names of the fields are part of the stored format. A field that a saved state lacks keeps
    its default.
    """

    is_drained: bool = False
    """Its input has ended. Earlier stages may not know: a handler can have stopped them."""
    ahead: Buffer = field(default_factory=Buffer)
    """Inputs that were taken early, in their order."""
    backlog: Buffer = field(default_factory=Buffer)
    """Inputs that other lanes held, to be taken before any new one, from the end."""

    def buffers(self) -> dict[str, Buffer]:
        """Those that the subclass adds, by name."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, Buffer) and name not in ("ahead", "backlog")
        }

    def needs_recall(self) -> bool:
        """Whether a resume may have to make some of the stage's inputs again."""
        return len(self.buffers()) > 0

    def stop(self) -> None:
        """Take no more input, after a resume either."""
        self.is_drained = True
        self.backlog.replace()
        self.ahead.replace()

    def save(self, as_patch: bool) -> SavedStageState:
        """With `as_patch`, a buffer may give only what has changed since the last call."""
        notes: dict[str, Any] = {}
        saved: SavedStageState = {"notes": notes}
        for name, value in vars(self).items():
            if isinstance(value, Buffer):
                if (ids := value.save(as_patch)) is not None:
                    saved[name] = ids
            elif name == "is_drained":
                saved[name] = value
            elif value is not None:
                notes[name] = value
        return saved

    def load(self, saved: SavedStageState) -> None:
        """The buffers get their ids, but not yet their values."""
        fields = {**saved.get("notes", {}), "is_drained": saved.get("is_drained", False)}
        for name, value in list(vars(self).items()):
            if isinstance(value, Buffer):
                setattr(self, name, type(value)(unpack(saved.get(name))))
            elif name in fields:
                setattr(self, name, fields[name])
