"""Each test fails if a private name of fsspec, s3fs or aiohttp that we rely on changes."""

import asyncio
import gc
import multiprocessing
import sys
import weakref

import aiohttp
import fsspec
import pytest
from support.remote import Remote, random_members, wait_until_hung_up
from support.server import Fault
from support.shards import members_of, tar_bytes

from shardaudio.storage._fsspec_instances import forget_all
from shardaudio.storage.remote._reply import Response

MEMBERS = random_members(2)
TAR = tar_bytes(MEMBERS)


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_finished_pass_leaves_no_connection(protocol):
    with Remote(protocol, {"a.tar": TAR}) as remote:
        assert members_of(remote.dataset("a.tar")) == MEMBERS
        wait_until_hung_up(remote.server)


def test_bytes_that_arrived_before_a_failure_are_kept():
    async def read_after_the_drop(url):
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            while response.content.exception() is None:
                await asyncio.sleep(0.001)
            body = Response(response, 0)
            data = await body.read()
            with pytest.raises(aiohttp.ClientError):
                await body.read()
            return data

    with Remote("http", {"a.tar": TAR}, faults=[Fault("drop", 1000)]) as remote:
        assert asyncio.run(read_after_the_drop(remote.url("a.tar"))) == TAR[:1000]


def test_a_spent_filesystem_is_made_anew_and_others_are_kept():
    spent, other = (fsspec.filesystem("http", block_size=size) for size in (11, 12))
    forget_all(lambda filesystem: filesystem is spent)
    assert fsspec.filesystem("http", block_size=11) is not spent
    assert fsspec.filesystem("http", block_size=12) is other


def test_a_forked_child_does_not_finalise_its_parents_filesystem():
    parents = weakref.ref(fsspec.filesystem("http", block_size=13))

    def use_fsspec():
        fsspec.filesystem("http", block_size=13)
        gc.collect()
        sys.exit(parents() is None)

    child = multiprocessing.get_context("fork").Process(target=use_fsspec)
    child.start()
    child.join()
    assert child.exitcode == 0
