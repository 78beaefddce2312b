"""Opens a path, a `pipe:` command or an fsspec URL. Callers add the URL to its errors."""

from __future__ import annotations

import io
import sys
from collections.abc import Mapping
from typing import Any

from .._importing import importing
from . import _fsspec_instances  # noqa: F401  # Its hook must be in place before workers are forked.
from ._access import ReadPlan
from ._local import local_path, open_path
from ._local_file import open_local
from ._pipe import Pipe
from ._stream import BUFFER_BYTES, adapt

__all__ = ["is_remote", "local_path", "open_path", "open_url"]


def is_remote(url: str) -> bool:
    return local_path(url) is None and url != "-" and not url.startswith("pipe:")


def open_url(
    url: str,
    options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    plan: ReadPlan = ReadPlan.WHOLE,
) -> io.BufferedReader:
    if is_remote(url):
        with importing:
            from ._remote import open_remote

        return open_remote(url, options, timeout, plan)
    if (path := local_path(url)) is not None:
        return open_local(path)
    if url == "-":
        return adapt(sys.stdin.buffer, seekable=False)
    return io.BufferedReader(Pipe(url[5:], timeout), BUFFER_BYTES)
