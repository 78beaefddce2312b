"""Shards of random bytes, and the ways to serve them."""

import random
import time
import traceback

import pytest

import shardaudio as sa

from .ceph import new_bucket, options_for
from .server import Server


def random_members(count, size=50_000, seed=0):
    draw = random.Random(seed)
    return [(f"s{number:04}.bin", draw.randbytes(size)) for number in range(count)]


class Remote:
    """Objects behind a `Server`: its own over HTTP, or Ceph's over S3."""

    def __init__(self, protocol, objects, **behaviour):
        self.bucket = new_bucket() if protocol == "s3" else None
        self.server = Server({}, upstream=self.bucket and self.bucket.endpoint, **behaviour)
        self.options = options_for(self.server.url) if self.bucket else None
        for key, data in objects.items():
            self.put(key, data)

    def put(self, key, data):
        if self.bucket:
            self.bucket.put(key, data)
        else:
            self.server.files[f"/{key}"] = data

    def url(self, key):
        return self.bucket.url(key) if self.bucket else f"{self.server.url}/{key}"

    def dataset(self, key, **arguments):
        return sa.WebDataset(self.url(key), storage_options=self.options, **arguments)

    def __enter__(self):
        return self

    def __exit__(self, *args):
        self.server.stop()


def report(work, error=sa.StorageError):
    """All that a traceback would print of the failure of a function, or of an iteration."""
    with pytest.raises(error) as caught:
        work() if callable(work) else list(work)
    return "".join(traceback.format_exception(caught.value, limit=0))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_until_hung_up(server):
    """Sooner than the 15 s after which a client drops an idle connection by itself."""
    eventually(lambda: not server.connections, 13)


def at_rest(measure):
    """A count, once it has paused. On a busy machine it may go on, so use it for upper bounds."""
    while True:
        before = measure()
        time.sleep(0.15)
        if measure() == before:
            return before
