"""The shape of a saved state. It nests as the iterators do:

    PipelineState
      passes: PassState
        source: ShardPlanState, or another source's state:
                  PipelineState | MixState | WorkersState, which hold PipelineStates in turn
        stages: a StageState for each stage that has one

None in place of a state means that its iterator has not begun. The keys are a stored format.
"""

from __future__ import annotations

from typing import TypeAlias, TypedDict

from ..engine._ids import SavedIds
from ..engine._stage_state import SavedStageState


class ShardPlanState(TypedDict):
    taken: int
    """How many shards the plan has given."""
    digest: int
    """A checksum of their names, where a user's code has a say in which they are."""
    dealt: SavedIds | None
    """The (id, span) of shards that other lanes left to this one. The last comes first."""
    has_own_hand: bool
    """Whether the lane's own share follows those. False if it was pooled with them."""


class PassState(TypedDict, total=False):
    source: ShardPlanState | SourceState | None
    stages: dict[str, SavedStageState]
    """By the stage's place in the pipeline."""
    given: int
    """All that a pass has which is resumed by running it again: the outputs to pass over."""


class _PipelineExtras(TypedDict, total=False):
    then: int
    """The pass that follows the saved ones, if some between them are left out."""
    is_unsplit: bool
    """The current pass reads the other lanes' shares too."""


class PipelineState(_PipelineExtras):
    given: int
    """Values, in all passes so far."""
    number: int
    """Of the current pass."""
    empty: int
    """How many passes in a row have given nothing, or NOT_EMPTY."""
    passes: list[PassState | None]
    """The current pass. After a change of lanes, there may be more that others had begun."""


NOT_EMPTY = -1
"""The current pass does not count as empty. Adding 1 at its end starts the count at 0 again."""


class MixState(TypedDict):
    draws: int
    live: list[int]
    """The numbers of the datasets that are still drawn from."""
    parts: list[PipelineState | None]


class WorkersState(TypedDict):
    given: int
    turn: int
    """The worker whose batch comes next."""
    lanes: list[PipelineState | None]


SourceState: TypeAlias = PipelineState | MixState | WorkersState
