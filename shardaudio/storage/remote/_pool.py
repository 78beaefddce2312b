"""Lends blocking filesystems, such as SFTP's, to one transfer at a time.

fsspec keeps one for each thread. Our threads are short-lived, so each shard would log in anew, and
never log out.
"""

from __future__ import annotations

import weakref
from typing import Any

from .._access import Access
from ._clients import protocol_of, settings_token, stock_filesystem
from ._loop import event_loop

_idle: dict[object, list[Any]] = {}


class Loan:
    """A URL's filesystem and path. The filesystem goes back when this is dropped."""

    def __init__(self, url: str, access: Access, is_fresh: bool) -> None:
        import fsspec
        from fsspec.utils import tokenize

        self._return: weakref.finalize[[Any], Loan] | None = None
        kind = fsspec.get_filesystem_class(protocol_of(url)) if protocol_of(url) else None
        if kind is None or kind.async_impl or not kind.cachable:
            self.filesystem, self.path = stock_filesystem(url, access)
            return
        key = event_loop(), kind, tokenize(kind._get_kwargs_from_urls(url)), settings_token(access)
        idle = _idle.setdefault(key, [])
        try:
            self.filesystem = ([] if is_fresh else idle).pop()
        except IndexError:
            self.filesystem, _ = stock_filesystem(url, access, skip_instance_cache=True)
        self.path = self.filesystem._strip_protocol(url)
        self._return = weakref.finalize(self, idle.append, self.filesystem)

    def end(self, is_sound: bool) -> None:
        """Unless it is sound, nobody else gets the filesystem."""
        if self._return is None:
            return
        if is_sound:
            self._return()
        self._return.detach()
