"""Lightning reads one batch ahead of its model from a loader with no length, and tells nobody."""

from __future__ import annotations

import inspect


def is_prefetched_by_lightning() -> bool:
    """Whether Lightning's fetcher is among the callers, and keeps a batch in hand."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if "lightning" in module and module.endswith(".loops.fetchers"):
            fetcher = frame.f_locals.get("self")
            is_unsized = getattr(fetcher, "length", None) is None
            return is_unsized and bool(getattr(fetcher, "prefetch_batches", 0))
        frame = frame.f_back
    return False
