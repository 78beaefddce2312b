"""Real jobs under torchrun."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support.outside import ROOT
from support.ranks import torchrun
from support.shards import write_corpus

import shardaudio as sa


def lines_of(job):
    output, _ = job.communicate()
    assert job.returncode == 0
    return list(map(json.loads, output.splitlines()))


def keys_in(batches):
    return [key for batch in batches if not batch.get("is_padding") for key in batch["keys"]]


def test_all_ranks_take_equal_steps_after_filters_skips_and_duration_batching(corpus, tmp_path):
    ranks = lines_of(torchrun(tmp_path, 3, Path(__file__).with_name("even_job.py"), *corpus[0]))
    sound = [key for key in corpus[1] if int(key[1:]) % 5]
    assert len(ranks) == 3

    padded = [rank["pad"]["batches"] for rank in ranks]
    real = [sum(not batch["is_padding"] for batch in batches) for batches in padded]
    assert min(real) < max(real)
    assert sorted(key for batches in padded for key in keys_in(batches)) == sound
    for rank, count in zip(ranks, real, strict=True):
        pad, drop = rank["pad"], rank["drop"]
        assert len(pad["batches"]) == max(real) == count + pad["stats"]["padding_batches"]
        assert pad["stats"]["samples"] == len(keys_in(pad["batches"]))
        assert drop["batches"] == pad["batches"][: min(real)]
        assert drop["stats"]["stopped_early"]
        for even in ("pad", "drop"):
            assert rank[f"{even}, resumed at 1"] == rank[even]["batches"]
            assert rank[f"{even}, resumed at 2"] == rank[even]["batches"]
        assert len(rank["steps"]) == 17

    borrowed = [rank["borrowed"] for rank in ranks]
    assert len({len(batches) for batches in borrowed}) == 1
    assert sorted(map(sorted, map(keys_in, borrowed))) == [[], [], sound[:7]]


def test_the_process_group_says_who_shares_the_data(corpus, tmp_path):
    lines = lines_of(torchrun(tmp_path, 3, Path(__file__).with_name("groups_job.py"), *corpus[0]))
    *members, outsider = ranks = sorted(lines, key=lambda line: line["rank"])
    assert sorted(key for rank in ranks for key in rank["world"]) == corpus[1]
    assert sorted(key for rank in members for key in rank["group"]) == corpus[1]
    assert "not in group=" in outsider["outsider"]
    for rank in members:
        assert rank["gathered"] == 2
        assert "group=" in rank["no group"]


def test_even_needs_dict_batches_and_a_process_group(corpus):
    tuples = sa.WebDataset(corpus[0]).to_tuple("__key__")
    with pytest.raises(TypeError, match="dicts"):
        list(sa.WebLoader(tuples, even="pad"))
    with pytest.raises(RuntimeError, match="init_process_group"):
        list(sa.WebLoader(sa.WebDataset(corpus[0], rank=0, world_size=2), even="drop"))


def kill_with_its_children(pid):
    children = [
        int(child)
        for listing in Path(f"/proc/{pid}/task").glob("*/children")
        for child in listing.read_text().split()
    ]
    os.kill(pid, signal.SIGKILL)
    for child in children:
        kill_with_its_children(child)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks through /proc")
def test_a_killed_ddp_job_carries_on_exactly_or_on_three_ranks(tmp_path):
    sizes = [60, 25, 45, 30, 50]
    _, keys = write_corpus(tmp_path, sizes)

    def train(ranks, name, steps=50, epochs=2, wrapper=()):
        options = ["--urls", tmp_path / "shard-*.tar", "--steps", steps, "--epochs", epochs]
        script = *wrapper, ROOT / "examples/train_ddp.py"
        return torchrun(tmp_path, ranks, *script, tmp_path / name, *options)

    unbroken = lines_of(train(2, "unbroken.pt"))

    with train(2, "killed.pt", wrapper=[Path(__file__).with_name("stuck_job.py")]) as job:
        for line in job.stdout:
            if json.loads(line)["step"] == 13:
                kill_with_its_children(job.pid)
                break
    state = torch.load(tmp_path / "killed.pt")["data"][0]
    assert (state["epoch"], state["step"]) == (0, 10)
    shutil.copy(tmp_path / "killed.pt", tmp_path / "three.pt")

    lines_of(train(2, "killed.pt"))
    weights = [torch.load(tmp_path / name)["model"] for name in ("killed.pt", "unbroken.pt")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    before = keys_in(it for it in unbroken if it["epoch"] == 0 and it["step"] <= state["step"])
    after = lines_of(train(3, "three.pt", steps=90, epochs=1))
    own = [keys_in(line for line in after if line["rank"] == rank) for rank in range(3)]
    # The stream goes on into the next pass, so each rank's share of this one is a prefix.
    assert splits_into_prefixes(set(keys) - set(before), own)


def splits_into_prefixes(wanted, lists):
    if not lists:
        return not wanted
    rest = set(wanted)
    for key in lists[0]:
        if key not in rest:
            break
        rest.remove(key)
        if splits_into_prefixes(rest, lists[1:]):
            return True
    return False
