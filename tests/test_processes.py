"""The process pool, with forked workers and with fresh ones, and the rank finder."""

import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import CancelledError

import pytest
from support.command import wait_for
from support.shards import keys_of, tar_bytes, write

import shardaudio as sa
from shardaudio import _progress, _wording
from shardaudio._processes import ProcessPool, WorkerDiedError


@pytest.fixture(params=[True, False], ids=["forked", "fresh"])
def pool(request):
    with ProcessPool(2, may_fork=request.param) as pool:
        yield pool


def test_results_errors_warnings_and_counts_come_back(pool, monkeypatch):
    counts, data = [], os.urandom(1 << 20)
    monkeypatch.setattr(_progress, "_byte_listener", counts.append)
    assert pool.submit(os.getpid).result() != os.getpid()
    assert pool.submit(bytes, data).result() == data
    with pytest.raises(ValueError, match="'x'"):
        pool.submit(int, "x").result()
    with pytest.warns(UserWarning, match="mind this"):
        pool.submit(warnings.warn, "mind this").result()
    pool.submit(_progress.count_bytes, 7).result()
    assert counts == [7]


def test_what_a_job_prints_does_not_reach_its_reply(pool):
    assert pool.submit(os.system, "echo text").result() == 0


def test_a_worker_words_its_messages_as_its_parent_does(pool, monkeypatch):
    assert pool.submit(_wording.spell, "on=", "--on").result() == "on="
    monkeypatch.setattr(_wording, "_is_for_command", True)
    assert pool.submit(_wording.spell, "on=", "--on").result() == "--on"


def test_a_worker_that_dies_is_an_error(pool):
    with pytest.raises(WorkerDiedError):
        pool.submit(os._exit, 9).result()


def test_shutdown_ends_a_running_job(pool):
    job = pool.submit(time.sleep, 1000)
    wait_for(job.running)
    pool.shutdown()
    assert isinstance(job.exception(), CancelledError)


@pytest.mark.parametrize("may_fork", [True, False])
def test_busy_workers_end_with_a_parent_that_is_killed(may_fork):
    """They hold its standard error, so `run` returns only once they have ended."""
    code = (
        "import os, time; from shardaudio._processes import ProcessPool\n"
        f"pool = ProcessPool(2, may_fork={may_fork})\n"
        "jobs = [pool.submit(time.sleep, 100) for _ in range(2)]\n"
        "time.sleep(0.3); os.kill(os.getpid(), 9)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (-9, b"")


@pytest.fixture
def shards(tmp_path):
    return [write(tmp_path / f"{key}.tar", tar_bytes([(f"{key}.txt", b"")])) for key in "ab"]


def test_the_library_ignores_slurms_variables(shards, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert sorted(keys_of(sa.WebDataset(shards))) == ["a", "b"]


@pytest.mark.parametrize("rank", ["2", "-1", "first"])
def test_a_rank_outside_the_world_is_an_error(rank, shards, monkeypatch):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sa.RankError, match=f"RANK is '{rank}'"):
        list(sa.WebDataset(shards))
