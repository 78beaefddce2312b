"""The command as a process: its start, its end, its terminal, and its surroundings."""

import _thread
import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
from support.ceph import KEY, SECRET, new_bucket
from support.command import (
    COMMAND,
    clip,
    files_in,
    findings,
    make_files,
    report,
    run,
    spawn,
    start,
    wait_for,
)
from support.shards import tar_bytes, write

import shardaudio as sa
from shardaudio._processes import result_of

FILES = {f"c{i}.wav": clip(i) for i in range(5)}


@pytest.fixture
def shards(tmp_path):
    tars = {f"{i}.tar": tar_bytes([member]) for i, member in enumerate(FILES.items())}
    return make_files(tmp_path / "shards", tars)


def test_no_subcommand_imports_torch_or_webdataset(tmp_path):
    make_files(tmp_path / "in", FILES)
    code = (
        "import sys; from shardaudio.cli import main\n"
        "assert main(['--help']) == 0 and 'numpy' not in sys.modules\n"
        "for line in sys.argv[1:]: assert main(line.split()) == 0, line\n"
        "assert not {'torch', 'webdataset', 'fsspec'} & set(sys.modules)"
    )
    lines = ["pack in 0.tar --format mp3", "bench 0.tar --seconds 0.01"]
    lines += [f"{name} 0.tar" for name in ("ls", "stats", "verify", "index")]
    lines = [f"{line} --workers 1" for line in lines] + ["extract 0.tar x"]
    subprocess.run([sys.executable, "-c", code, *lines], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("words", "status"),
    [(["ls", "0.tar"], 0), (["ls", "none.tar"], 1), (["ls", "--no-such-flag"], 2), ([], 2)],
)
def test_exit_statuses(words, status, shards):
    result = spawn(*words, cwd=shards)
    assert (result.status, bool(result.err)) == (status, bool(status))


@pytest.mark.parametrize("command", ["pack", "ls", "stats", "verify", "index", "extract", "bench"])
def test_each_subcommand_has_help_and_fails_as_json(command, tmp_path):
    assert "--json" in run(command, "--help").out
    target = {"extract": [tmp_path / "x"], "pack": [tmp_path / "x/%d.tar"]}.get(command, [])
    for url in ("none.tar", "none-*.tar"):
        assert findings(report(command, tmp_path / url, *target, status=1))[0] == ("storage", None)
    assert findings(report(command, "{0..1", *target, status=2)) == [("usage", None)]
    bad = run(command, "a.tar", *target, "--storage-options", "secret=hunter2")
    assert (bad.status, "hunter2" in bad.err) == (2, False)


@pytest.mark.parametrize(
    "words",
    [
        ("ls", "a.tar", "--storage-option", '{"secret": "hunter2"}'),
        ("ls", "a.tar", '--storage-option={"secret": "hunter2"}'),
        ("memory://me:hunter2@host/a.tar?sig=hunter2",),
        ("ls", "--workers", "memory://me:hunter2@host/a.tar"),
    ],
)
def test_bad_usage_repeats_no_secret(words):
    result = run(*words)
    assert (result.status, "hunter2" in result.err) == (2, False)


def test_standard_input_and_a_terminal_without_unicode(tmp_path, shards):
    variables = {"PYTHONIOENCODING": "ascii"}
    with open(write(tmp_path / "s.tar", tar_bytes([("語.txt", b"")]))) as file:
        result = spawn("ls", shards / "0.tar", "-", stdin=file, variables=variables)
    assert result == (0, "c0\t0.100\twav\n\\u8a9e\t-\ttxt\n", "")


def test_a_closed_pipe_ends_it_quietly(tmp_path, shards):
    members = [(f"{i:090}.txt", b"") for i in range(2000)]
    with start("ls", write(tmp_path / "s.tar", tar_bytes(members)), shards / "*") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_it_works_with_its_output_closed(shards):
    subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "-", *COMMAND, "index", shards / "*"], check=True)
    assert len(list(shards.glob("*.saidx"))) == 5


@pytest.mark.parametrize("command", ["verify", "pack"])
def test_a_terminal_gets_a_progress_bar(command, shards):
    ours, theirs = pty.openpty()
    words = [shards / "out/%d.tar"] * (command == "pack")
    process = start(command, shards / "*.tar", *words, "--json", stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:
        while data := terminal.read(4096):
            shown += data
    assert json.loads(process.communicate()[0])["samples"] == 5
    assert (b"Packing" if words else b"0/5") in shown


def children_of(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_pack_carries_on_after_a_signal(number, status, tmp_path):
    """The last input is a named pipe that nobody writes to, so the run is sure to be unfinished."""
    source = tmp_path / "in"
    members = [(f"{i:03}.wav", clip(i, 99)) for i in range(250)]
    make_files(source, {"0.tar": tar_bytes(members)})
    os.mkfifo(source / "1.tar")
    words = "pack", source / "{0,1}.tar", "--max-count", 20, "--workers", 2
    # A test run in the background would pass on its ignoring of Ctrl-C.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start(*words, tmp_path / "out/%02d.tar", start_new_session=True)
    signal.signal(signal.SIGINT, earlier)
    try:
        wait_for((tmp_path / "out/01.tar.saidx").exists)
        workers = children_of(process)
        assert "another pack" in run(*words, tmp_path / "out/%02d.tar").err
    finally:
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, len(workers)) == (status, 2)
    wait_for(lambda: all(map(has_ended, workers)))
    report("verify", tmp_path / "out/*.tar")

    (source / "1.tar").unlink()
    make_files(source, {"1.tar": tar_bytes(FILES.items())})
    assert not report(*words, tmp_path / "out/%02d.tar")["shards"][1]["written"]
    report(*words, tmp_path / "whole/%02d.tar")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")


def test_an_interrupt_that_wakes_no_wait_is_noticed():
    """`interrupt_main` leaves the state that a signal does just before a wait begins."""
    future, earlier = Future(), signal.signal(signal.SIGINT, signal.default_int_handler)
    give_up = threading.Timer(20, future.set_result, [None])
    give_up.start()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012  # It may come before the wait does.
        threading.Timer(0.3, _thread.interrupt_main).start()
        result_of(future)
    give_up.cancel()
    signal.signal(signal.SIGINT, earlier)
    assert not future.done()


def test_a_worker_that_dies_is_an_error(shards, monkeypatch):
    monkeypatch.setattr("shardaudio.cli._verify.check_member", lambda *_: os._exit(9))
    result = report("verify", shards / "*", "--workers", 2, status=1)
    assert "worker process died" in result["problems"][0]["message"]


@pytest.mark.parametrize("command", ["index", "verify"])
@pytest.mark.parametrize(
    ("variables", "words", "taken"),
    [
        ("RANK=1 WORLD_SIZE=2 SLURM_PROCID=0 SLURM_NTASKS=1", "", "13"),
        ("SLURM_PROCID=0 SLURM_NTASKS=3", "", "03"),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0 ENVIRONMENT=BATCH", "", "13"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH", "", "01234"),
        ("RANK=7 WORLD_SIZE=8", "", ""),
        ("RANK=1 WORLD_SIZE=2", "--world-size 1", "01234"),
        ("", "--rank 2 --world-size 4", "2"),
    ],
)
def test_ranks_split_the_shards(command, variables, words, taken, shards, monkeypatch):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    result = report(command, shards / "*", "--workers", 1, *words.split())
    assert "".join(shard["url"][-5] for shard in result["shards"]) == taken
    assert len(list(shards.glob("*.saidx"))) == len(taken) * (command == "index")
    report(command, shards / "*", "--rank", 2, "--world-size", 2, status=2)


def test_ranks_that_run_together_index_each_shard_once(shards):
    torchrun = [{"RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"} for rank in "01"]
    ranks = [start("index", shards / "*", "--json", variables=own) for own in torchrun]
    results = [json.loads(process.communicate()[0]) for process in ranks]
    assert ["".join(s["url"][-5] for s in r["shards"]) for r in results] == ["024", "13"]


def test_s3_by_the_usual_settings(tmp_path):
    bucket, source = new_bucket(), make_files(tmp_path / "in", FILES)
    (tmp_path / "tmp").mkdir()
    variables = {
        "AWS_ENDPOINT_URL": bucket.endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "TMPDIR": str(tmp_path / "tmp"),
    }
    words = "pack", source, bucket.url("a/%d.tar"), "--max-count", 3
    assert spawn(*words, variables=variables).status == 0
    assert os.listdir(tmp_path / "tmp") == []
    report("pack", source, tmp_path / "a/%d.tar", "--max-count", 3)
    assert {key[2:]: bucket.get(key) for key in bucket.keys()} == files_in(tmp_path / "a")  # noqa: SIM118

    options, url = ("--storage-options", json.dumps(bucket.options)), bucket.url("a/*")
    assert not any(shard["written"] for shard in report(*words, *options)["shards"])
    report(*words[:3], *options, status=2)
    assert report("stats", url, *options)["samples"] == 5
    assert len(sa.Shards(url, storage_options=bucket.options)) == 5
    damaged = bucket.get("a/1.tar").replace(FILES["c4.wav"], clip(9))
    bucket.put("a/1.tar", damaged)
    assert findings(report("verify", url, *options, status=1)) == [("shard", "c4.wav")]
    report(*words[:3], *options, "--overwrite")
    assert bucket.keys() == ["a/0.tar", "a/0.tar.saidx"]

    signed = run("ls", "-l", bucket.signed_url("a/0.tar"))
    assert (signed.out.count("0.tar\n"), "Signature" in signed.out + signed.err) == (5, False)
    result = run("pack", source, "s3://no-such-bucket/%d.tar", *options)
    assert (result.status, "no-such-bucket" in result.err, SECRET in result.err) == (1, True, False)
