"""Where a loader stands. A position never changes, so a state can be taken of it at any moment.

An *epoch* is what one `iter()` reads. A *stream* is what one start of the workers gives. They are
the same, except under `steps`, where each epoch is the next part of one endless stream.
"""

from __future__ import annotations

from typing import NamedTuple

from ..pipeline._epoch import Choice
from ..pipeline._snapshot import VERSION, Snapshot


class Position(NamedTuple):
    epoch: int
    stream_epoch: int
    """The epoch that the stream's order follows."""
    deal: int
    """The epoch that says which rank gets which samples. Only `set_epoch` and `even` change it."""
    order_version: int = VERSION
    chosen_epoch: int | None = None
    """The last that `set_epoch` chose."""
    step: int = 0
    """Batches delivered in this epoch."""
    snapshot: Snapshot = None
    """The stream's, after the last of them."""
    is_over: bool = False
    is_exact: bool = True
    """False once a loader within has read on from where no resume can put it."""

    # A state leaves these out.
    is_next: bool = True
    """The next `iter()` reads on from here, and does not start the following epoch."""
    is_chosen: bool = False
    """`set_epoch` asked for this epoch, so it is read even if nothing of it is left."""
    chosen_at: int = 0
    """The time of the last `set_epoch` that has had its effect."""
    reached_at: int = 0

    def upcoming(self, choice: Choice, steps: int | None) -> Position:
        """What the next `iter()` reads, given the latest `set_epoch`."""
        # Frameworks that prefetch call set_epoch for the epoch that they are already reading.
        was_for_this = not self.is_next and choice.epoch == self.epoch
        if choice.time > self.chosen_at and not (was_for_this and choice.time <= self.reached_at):
            return self._choose(choice, steps)
        position = self if self.is_next else self._following(steps)
        return position._replace(chosen_at=max(choice.time, self.chosen_at))

    def _following(self, steps: int | None) -> Position:
        following = self._replace(epoch=self.epoch + 1, step=0, is_next=True, is_chosen=False)
        if steps and self.snapshot is not None:
            return following
        return following._replace(
            stream_epoch=self.stream_epoch + 1, snapshot=None, is_over=False, is_exact=True
        )

    def _choose(self, choice: Choice, steps: int | None) -> Position:
        epoch = choice.epoch
        if self.is_next and epoch == self.epoch:
            chosen = self
        elif steps and self._carries_on_into(epoch, steps):
            chosen = self._replace(epoch=epoch, step=0, is_next=True)
        else:
            chosen = Position(epoch, epoch, epoch, self.order_version)
        return chosen._replace(chosen_epoch=epoch, chosen_at=choice.time, is_chosen=True)

    def _carries_on_into(self, epoch: int, steps: int) -> bool:
        """Ranks must decide alike, though one that has peeked at a batch counts an epoch more."""
        if self.snapshot is None or epoch > self.epoch + 1:
            return False
        if self.chosen_epoch is not None:
            return epoch > self.chosen_epoch
        return epoch > 0 and self.snapshot["given"] >= steps


SAVED_FIELDS = Position._fields[: Position._fields.index("is_next")]
