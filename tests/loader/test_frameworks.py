"""Accelerate, Trainer, Lightning and torch.distributed.checkpoint, on one real rank and on two."""

import json
import shutil
from pathlib import Path

import pytest
from support.outside import ROOT
from support.ranks import torchrun
from support.shards import write_corpus

CLIPS = list(range(41))
pytestmark = [pytest.mark.timeout(600), pytest.mark.xdist_group("frameworks")]


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def results(request, tmp_path_factory):
    """For each scenario of the job, what each rank saw."""
    for name in ("accelerate", "lightning", "transformers"):
        pytest.importorskip(name)
    folder = tmp_path_factory.mktemp("frameworks")
    write_corpus(folder, [9, 5, 12, 8, 7])
    shutil.copytree(ROOT / "shards", folder / "shards")
    script = Path(__file__).with_name("frameworks_job.py")
    job = torchrun(folder, request.param, script, folder, folder / "shard-*.tar")
    job.communicate()
    assert job.returncode == 0
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(request.param)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def flat(lists):
    return [each for inner in lists for each in inner]


def test_accelerate_prepare_gives_every_clip_or_an_error(results):
    ranks = results["accelerate_prepare"]
    if len(ranks) > 1:
        assert all("nodesplitter=None, seed=0" in rank["refusal"] for rank in ranks)
    for outcome in flat(rank["split twice"] for rank in ranks):
        assert ("TrainerMixin" in str(outcome)) == (len(ranks) > 1)
    for way in ("dispatched", "sliced"):
        first, second = (flat(flat(rank[way][epoch] for rank in ranks)) for epoch in (0, 1))
        assert sorted(set(first)) == sorted(set(second)) == CLIPS
        assert len(first) <= 48  # Accelerate fills the last step with repeats.
        assert first != second


@pytest.mark.parametrize("scenario", ["accelerate_checkpoint", "distributed_checkpoint"])
def test_one_saved_state_resumes_every_rank(scenario, results):
    for rank in results[scenario]:
        assert len(rank["unbroken"]) == 13
        assert rank["resumed"] == rank["unbroken"]
    first = flat(flat(rank["first"] for rank in results[scenario]))
    assert len(first) == len(set(first))


LIGHTNING = ["steps", "drop", "end of epoch", "limit", "limit, end of epoch", "reload"]


@pytest.mark.parametrize(
    ("scenario", "option"),
    [("trainer_resume", "steps"), ("trainer_resume", "drop")]
    + [("lightning_resume", option) for option in LIGHTNING],
)
def test_a_checkpoint_resumes_with_the_same_batches(scenario, option, results):
    for rank in results[scenario]:
        runs = dict(rank[option])
        unbroken = runs.pop("None")
        lengths = [len(run["batches"]) for run in (unbroken, *runs.values())]
        assert lengths == sorted(set(lengths), reverse=True)
        assert unbroken["batches"][:3] != unbroken["batches"][3:6]
        for step, run in runs.items():
            assert run["batches"] == unbroken["batches"][-len(run["batches"]) :], step
            assert run["weight"] == unbroken["weight"], step
    first = flat(flat(rank[option]["None"]["batches"][:3] for rank in results[scenario]))
    assert len(first) == len(set(first))


def test_trainer_evaluates_and_predicts_each_clip_once(results):
    for rank in results["trainer_evaluation"]:
        assert rank["metrics"]["eval_clips"] == 41
        assert rank["metrics"]["eval_loss"] == pytest.approx(20)
        assert sorted(rank["predictions"]) == CLIPS
        assert rank["predictions"] == [int(key[1:]) for key in rank["keys"]]


def test_seq2seq_trainer_generates_for_each_clip_once(results):
    for rank in results["seq2seq_generation"]:
        assert sorted(rank["labels"]) == CLIPS
        assert rank["rows"] == 41


def test_lightning_validates_each_clip_once(results):
    assert sorted(flat(results["lightning_validation"])) == CLIPS


def test_the_recipes_of_the_manual(results):
    ranks = len(results["manual"])
    for rank in results["manual"]:
        assert len(rank["predicted"]) == 8
        assert rank["total"] == 60 // ranks
        assert rank["before"] == 4 * ranks - 1
        assert sorted(rank["after"]) == [f"utt-{number:04}" for number in range(24)]
