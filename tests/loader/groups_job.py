"""Run by torchrun on three ranks, of which the first two have loaders."""

import json
import os
import sys

import torch.distributed as dist

import shardaudio as sa


def make(urls, group=None, **options):
    return sa.WebLoader(sa.WebDataset(urls, **options), even="pad", group=group)


def keys_in(loader):
    return [key for batch in loader if not batch.get("__padding__") for key in batch["__key__"]]


def error_of(call):
    try:
        call()
    except sa.RankError as error:
        return str(error)


def scenarios(urls, rank):
    group = dist.new_group([0, 1])
    os.environ.update(RANK="0", WORLD_SIZE="1")  # One pod, as Kubeflow counts.
    yield "world", keys_in(make(urls))
    if rank == 2:
        yield "outsider", error_of(lambda: make(urls, group=group))
        return
    loader = make(urls, group=group)
    yield "group", keys_in(loader)
    yield "gathered", len(loader.state_dict(gather=True))
    yield "no group", error_of(lambda: list(make(urls, rank=rank, world_size=2)))


if __name__ == "__main__":
    *urls, _, meeting = sys.argv[1:]
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", meeting, rank=rank, world_size=world_size)
    print(json.dumps({"rank": rank, **dict(scenarios(urls, rank))}) + "\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
