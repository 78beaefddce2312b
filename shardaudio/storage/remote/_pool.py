"""Lends blocking filesystems, such as SFTP's, to one transfer at a time.

fsspec keeps one for each thread. Our threads are short-lived, so each shard would log in anew, and
never log out.
"""

from __future__ import annotations

import weakref
from typing import Any

from .._access import Access
from ._clients import fsspec_filesystem, protocol_of, settings_token
from ._loop import event_loop

_idle: dict[object, list[Any]] = {}


class FilesystemLease:
    """A URL's filesystem and path. The filesystem goes back to the pool when this is dropped.

    With `is_fresh`, it is a new one and not one from the pool.
    """

    def __init__(self, url: str, access: Access, is_fresh: bool) -> None:
        import fsspec

        self._return: weakref.finalize[[Any], FilesystemLease] | None = None
        kind = fsspec.get_filesystem_class(protocol_of(url)) if protocol_of(url) else None
        if kind is None or kind.async_impl or not kind.cachable:
            self.filesystem, self.path = fsspec_filesystem(url, access)
            return
        self.path = fsspec.core.strip_protocol(url)
        # The rest of the URL names the server and the login.
        before_path, _, after_path = url.rpartition(self.path or url)
        key = event_loop(), kind, before_path, after_path, settings_token(access)
        idle = _idle.setdefault(key, [])
        try:
            self.filesystem = ([] if is_fresh else idle).pop()
        except IndexError:  # Another thread may take the last one at any time.
            self.filesystem, _ = fsspec_filesystem(url, access, skip_instance_cache=True)
        self._return = weakref.finalize(self, idle.append, self.filesystem)

    def end(self, is_sound: bool) -> None:
        """Unless it is sound, nobody else gets the filesystem."""
        if self._return is None:
            return
        if is_sound:
            self._return()
        self._return.detach()
