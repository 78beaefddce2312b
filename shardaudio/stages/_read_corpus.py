"""The reader of the fluent `WebDataset`."""

from __future__ import annotations

from typing import Any

from ..engine._stage import Context
from ..errors import ShardError
from ..reading._shard_reader import origin_of
from ..reading._span import Span
from ..storage._redact import name_in_errors
from ._read import ReadShards


class ReadCorpus(ReadShards):
    """It adds `__local_path__`, and refuses an empty corpus."""

    def __init__(self, *args: Any, empty_check: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._empty_check = empty_check

    def _origin(self, url: str) -> dict[str, str]:
        return origin_of(url)

    def _found_nothing(self, context: Context, shards_read: int | None) -> None:
        """An empty lane is no fault, so the first worker looks at the other lanes' shards too."""
        urls = getattr(context.before[0], "urls", None)
        is_resampled = not hasattr(context.before[0], "__len__")
        if not (self._empty_check and urls) or context.lane.worker:
            return
        if shards_read != (len(urls) if is_resampled else None):
            return
        with self._reader(context) as reader:
            for url in urls:
                if any(isinstance(result, dict) for _, result in reader.read(0, url, Span())):
                    return
        others = f" or in the {len(urls) - 1:,} other shards" if len(urls) > 1 else ""
        raise ShardError(
            f"no samples were found here{others}: all was empty, skipped or unreadable. Members "
            "need names such as key.flac. Pass empty_check=False if that is expected.",
            url=name_in_errors(urls[0], 0),
        )
