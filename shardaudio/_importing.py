"""Hold `importing` around an import on first use.

A process that is forked while another thread imports a module waits for that module for ever. With
this lock, the fork waits for the import instead.
"""

from __future__ import annotations

# Imports need logging's lock, which a fork also takes. Later hooks run first, so ours comes later.
import logging  # noqa: F401
import os
import threading

at_fork = getattr(os, "register_at_fork", lambda **hooks: None)  # Windows has no fork.
importing = threading.RLock()
at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)
