"""What a stage keeps from one output to the next: counters, and the ids of the values it holds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ._ids import Id
from ._saved_ids import Snapshot, patch, unpack, whole


class Held:
    """Values beside their ids. It notes which places change between snapshots."""

    def __init__(self, ids: Iterable[Id] = ()) -> None:
        self.ids = list(ids)
        self.values: list[Any] = [None] * len(self.ids)
        self.changed: set[int] | None = None  # None until a snapshot has them all

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, id: Id, value: Any = None) -> None:
        if self.changed is not None:
            self.changed.add(len(self.ids))
        self.ids.append(id)
        self.values.append(value)

    def take(self, index: int = -1) -> tuple[Id, Any]:
        """The last value moves into the gap."""
        ids, values = self.ids, self.values
        taken = ids[index], values[index]
        ids[index], values[index] = ids[-1], values[-1]
        del ids[-1], values[-1]
        if self.changed is not None and index >= 0:
            self.changed.add(index)
        return taken

    def take_first(self) -> tuple[Id, Any]:
        self.changed = None
        return self.ids.pop(0), self.values.pop(0)

    def replace(self, pairs: Iterable[tuple[Id, Any]] = ()) -> None:
        new = list(pairs)
        self.ids[:], self.values[:] = [id for id, _ in new], [value for _, value in new]
        self.changed = None

    def snapshot(self, as_patch: bool) -> Snapshot:
        changed, self.changed = self.changed, set()
        return patch(self.ids, changed) if as_patch and changed is not None else whole(self.ids)


class Memory:
    """A stage keeps all its state here, and has it in order whenever it yields."""

    def __init__(self, saved: Snapshot = None) -> None:
        saved = saved or {}
        self.notes: dict[str, Any] = dict(saved.get("notes", {}))
        """Small, and fit for JSON."""
        self.held = Held(unpack(saved.get("held")))
        """Inputs."""
        self.groups = Held(unpack(saved.get("groups")))
        """Lists of inputs, each under the tuple of their ids."""
        self.ahead = Held(unpack(saved.get("ahead")))
        """Inputs that were taken early, in their order."""
        self.backlog = Held(unpack(saved.get("backlog")))
        """Inputs that other lanes held, to be taken before any new one, from the end."""
        self.is_drained: bool = saved.get("is_drained", False)
        """Its input has ended. Earlier stages may not know: a handler can have stopped them."""

    def stop(self) -> None:
        """Take no more input, after a resume either."""
        self.is_drained = True
        self.backlog.replace()
        self.ahead.replace()

    def snapshot(self, as_patch: bool) -> Snapshot:
        snapshot: Snapshot = {"notes": dict(self.notes), "is_drained": self.is_drained}
        for name in "held", "groups", "ahead", "backlog":
            held: Held = getattr(self, name)
            if held.ids:
                snapshot[name] = held.snapshot(as_patch)
            else:
                held.changed = None  # The next snapshot has nothing to patch.
        return snapshot
