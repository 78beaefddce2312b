"""What tells one list of shards from another, and stays the same when the shards move."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import os
import re
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from ..errors import ShardAudioError
from ..storage._address import Address
from ..storage._redact import redact
from ._resumable import Corpus

_PROBES, _FEW_CORPORA, _THREADS = 4, 8, 8
_PROBE_BYTES = 4096
_PROBE_TIMEOUT = 5
_FILE_IN_COMMAND = re.compile(r"[^\s/'\"=]+\.(?:tar|tgz|tbz2?|txz|zip)[.\w]*")


def stable_name(url: str) -> bytes:
    """A shard's base name, without a signature or a command around it."""
    if url.startswith("pipe:"):
        name = "".join(_FILE_IN_COMMAND.findall(redact(url))[-1:])
    else:
        path = url.partition("?")[0] if "://" in url else url
        name = path.replace("\\", "/").rpartition("/")[2]
    return name.encode("utf-8", "surrogatepass")


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _probe(url: str, corpus: Corpus) -> str | None:
    try:
        address = Address.of(url, corpus.storage_options, _PROBE_TIMEOUT)
        if address.path is not None and not os.path.isfile(address.path):
            return None  # Reading a named pipe would take its data.
        return _digest(b"%d " % address.version().size + address.open().read_at(0, _PROBE_BYTES))
    except (ShardAudioError, OSError):
        return None


def fingerprints(corpora: Sequence[Corpus]) -> list[dict[str, Any]]:
    """Names alone would take train/0.tar for dev/0.tar, so a few shards of each are looked into.

    That happens in threads, and what has not answered in time stays unknown. A signal handler may
    have interrupted the very code that a remote read waits for.
    """
    results: list[dict[str, Any]] = []
    jobs: deque[tuple[list[str | None], int, str, Corpus]] = deque()
    for corpus in corpora:
        urls = [str(url) for url in corpus.urls]
        probed = urls[:: max(-(-len(urls) // _PROBES), 1)]
        probes: list[str | None] = [None] * len(probed)
        names = _digest(b"\n".join(map(stable_name, urls)))
        results.append({"count": len(urls), "names": names, "probes": probes})
        chosen = probed if len(corpora) <= _FEW_CORPORA else probed[:1]
        jobs += [(probes, number, url, corpus) for number, url in enumerate(chosen)]
    deadline = time.monotonic() + _PROBE_TIMEOUT

    def work() -> None:
        with contextlib.suppress(IndexError):
            while time.monotonic() < deadline:
                probes, number, url, corpus = jobs.popleft()
                probes[number] = _probe(url, corpus)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(len(jobs), _THREADS))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return copy.deepcopy(results)


def difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    if saved["count"] != ours["count"]:
        return f"it had {saved['count']:,} shards, and this dataset has {ours['count']:,}"
    if saved["names"] != ours["names"]:
        return "its shards had other file names, or another order"
    # One shard that differs is damage, which shows if and when that shard is read.
    same = [a == b for a, b in zip(saved["probes"], ours["probes"], strict=True) if a and b]
    return "its shards had the same names, but other contents" if same and not any(same) else None
