"""`even=`: before each batch, the ranks tell each other whether they have one."""

from __future__ import annotations

import copy
import functools
import pickle
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from ..errors import RankError, SampleError
from ..pipeline._scope import END
from ..pipeline._tally import Tally
from ._peers import Peers

PADDING = "__padding__"
_START = -1


def agree_on_epoch(peers: Peers, epoch: int) -> int:
    """The latest epoch that any rank is about to read."""
    return _exchange(peers, _START, epoch, 0)[0]


def _exchange(peers: Peers, step: int, first: int, second: int, fails: bool = False) -> list[int]:
    """The largest that any rank has of two numbers. It raises unless all ranks are in step."""
    failed, latest, earliest, *numbers = peers.largest(
        peers.rank if fails else -1, step, -step, first, second
    )
    if failed >= 0 and not fails:
        raise RankError(f"The loader of rank {failed} has failed. Its own error gives the cause.")
    if latest != -earliest and not fails:
        raise RankError(
            "The ranks are at different steps of a loader with even=. They must start, leave and "
            "resume it together. To look at a batch on one rank alone, make another loader."
        )
    return numbers


def _next(batches: Iterator[Any], peers: Peers, step: int) -> Any:
    """An error here would leave the others waiting."""
    try:
        return next(batches, END)
    except Exception:
        _exchange(peers, step, 0, 0, fails=True)
        raise


def until_one_ends(batches: Iterator[Any], peers: Peers, step: int, tally: Tally) -> Iterator[Any]:
    while True:
        batch = _next(batches, peers, step)
        one_has_ended, one_has_more = _exchange(peers, step, batch is END, batch is not END)
        if one_has_ended:
            tally.sums["stopped_early"] = one_has_more
            if one_has_more and not step:
                raise SampleError(
                    "A rank has no batch at all, so even='drop' would leave the epoch empty. Use "
                    "even='pad', or fewer ranks."
                )
            return
        step += 1
        yield batch


def require_dict(batch: Any) -> Any:
    if not isinstance(batch, MutableMapping):
        raise TypeError(
            f"even='pad' marks its repeats with {PADDING!r}, so it needs batches that are "
            f"dicts, not {type(batch).__name__}. Use audio_batches, or even='drop'."
        )
    return batch


def until_all_end(
    batches: Iterator[Any], peers: Peers, step: int, first_again: Callable[[], Any]
) -> Iterator[Any]:
    """A rank that has run out repeats its first batch, or borrows one if it had none.

    `first_again` makes that batch in a resumed epoch.
    """
    spare, is_resumed = END, step > 0
    while True:
        batch = _next(batches, peers, step)
        if step == 0 and batch is not END:
            spare = copy.deepcopy(batch)
        has_run_out = batch is END
        lender, one_lacks = _exchange(
            peers, step, -1 if has_run_out else peers.rank, has_run_out and spare is END
        )
        if lender < 0:
            return
        if one_lacks:
            loan = peers.broadcast(functools.partial(pickle.dumps, batch), lender)
            if has_run_out and spare is END:
                own = first_again() if is_resumed else END
                spare = pickle.loads(loan) if own is END else own
        if has_run_out:
            batch = copy.deepcopy(spare)
            batch[PADDING] = True
        step += 1
        yield batch
