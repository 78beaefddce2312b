"""Runs a subcommand's job on each shard, with a progress bar."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .._processes import ProcessPool, Result, in_order
from .._progress import ProgressBar


def each_shard(
    function: Callable[[str], Result], urls: list[str], cores: int, progress: ProgressBar, task: str
) -> Iterator[tuple[str, Result]]:
    """Yield each URL with `function`'s result for it, in order."""
    count = 1 if "-" in urls else max(min(cores, len(urls)), 1)  # Workers have no standard input.
    with ProcessPool(count, may_fork=True) as pool:
        progress.start(task, len(urls), "shard")
        for url, result in in_order(pool, function, urls, 4 * count):
            progress.advance()
            yield url, result
