"""What resume costs: ids and states, their size, large blends, and splitting at scale.

./run bench resume FOLDER     (a folder of FLAC speech)
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import webdataset

import shardaudio as sa
from shardaudio.formats._keys import Naming
from shardaudio.index._reading import read_shard
from shardaudio.runner._pass import PipelineIterator
from shardaudio.storage._open import open_url

REPEATS = 10
CLIPS_A_TURN, WARM_UP_TURNS = 50, 100


def pack(folder: Path, target: Path) -> list[str]:
    clips = [path.read_bytes() for path in sorted(folder.rglob("*.flac"))]
    if not clips:
        raise SystemExit(f"There is no FLAC file in {folder}.")
    urls = [str(target / f"speech-{number}.tar") for number in range(REPEATS)]
    for number, url in enumerate(urls):
        with sa.TarWriter(url, index=False) as writer:  # The peers check no checksums.
            for index, clip in enumerate(clips):
                writer.write({"__key__": f"{number}-{index}", "flac": clip, "json": {"n": index}})
    return urls


def job(urls: list[str], **lane: int) -> Any:
    samples = sa.WebDataset(urls, shardshuffle=100, **lane).shuffle(2000)
    return samples.audio_batches(max_seconds=200, sample_rate=16000, mono=True)


def seconds_a_clip(contenders: dict[str, Iterable[Any]], rounds: int) -> dict[str, float]:
    """Many short turns, once the buffers are full, so that all meet the same machine and heap."""
    iterators = {name: iter(values) for name, values in contenders.items()}
    seconds, clips = dict.fromkeys(iterators, 0.0), dict.fromkeys(iterators, 0)
    order = random.Random(0)
    for turn in range(-WARM_UP_TURNS, rounds):
        for name in order.sample(list(iterators), len(iterators)):
            began, count = time.process_time(), 0
            while count < CLIPS_A_TURN:
                keys = next(iterators[name])["__key__"]
                count += len(keys) if isinstance(keys, list) else 1
            if turn >= 0:
                seconds[name] += time.process_time() - began
                clips[name] += count
    return {name: seconds[name] / clips[name] for name in iterators}


def cost_of_ids_and_states(urls: list[str], rounds: int) -> None:
    """Ids cannot be turned off, so the same reading is put together without them."""
    urls = urls * (rounds + WARM_UP_TURNS)  # Far more than is read.
    cost = seconds_a_clip(
        {
            "with states": sa.WebLoader(job(urls)),
            "without": without_states(sa.WebLoader(job(urls))),
            "samples with ids": sa.WebDataset(urls, seed=0).shuffle(2000),
            "samples without": without_ids(urls),
        },
        rounds,
    )
    whole = cost["with states"]
    states = (whole - cost["without"]) / whole
    ids = (cost["samples with ids"] - cost["samples without"]) / whole
    print(f"of {whole * 1e6:.0f} us a clip: states {states:.1%}, ids {ids:.1%}")


def without_states(loader: sa.WebLoader) -> Iterator[Any]:
    """Until one is taken, the buffers also keep no note of what changes."""
    batches, get_state = iter(loader), PipelineIterator.get_state
    while True:
        PipelineIterator.get_state = lambda *_, **__: None
        batch = next(batches)
        PipelineIterator.get_state = get_state
        yield batch


def without_ids(urls: list[str]) -> Iterator[Any]:
    """Our tar reader, and webdataset's shuffle buffer."""

    def samples() -> Iterator[Any]:
        for url in urls:
            with open_url(url) as stream:
                yield from (sample for _, sample in read_shard(stream, Naming(), {}))

    return webdataset.shuffle(2000)(samples())


def size_of_state(urls: list[str]) -> None:
    loader = sa.WebLoader(job(urls * 4))
    sizes = [len(json.dumps(loader.state_dict())) for _ in itertools.islice(loader, 200)]
    print(f"a lane's state: at most {max(sizes) / 1000:.0f} kB")


def cost_of_blending(urls: list[str], rounds: int) -> None:
    def blend(corpora: int) -> sa.WebLoader:
        parts = [sa.WebDataset(urls, shardshuffle=100, seed=number) for number in range(corpora)]
        samples = sa.mix(parts, [1] * corpora)
        return sa.WebLoader(samples.audio_batches(32, sample_rate=16000, mono=True), steps=10**9)

    few, many = blend(2), blend(200)
    cost = seconds_a_clip({"few": few, "many": many}, rounds)
    seconds = []
    for _ in range(2):  # The first also looks at each corpus's shards.
        began = time.perf_counter()
        many.state_dict()
        seconds.append(time.perf_counter() - began)
    print(f"a batch from 200 corpora: {cost['many'] / cost['few']:.2f} times one from 2")
    print(f"their state_dict(): {seconds[0]:.3f} s at first, then {seconds[1]:.3f} s")


def cost_of_splitting(shards: int, ranks: int, workers: int) -> None:
    """One process's part, with webdataset's variables standing in for the cluster."""
    lane = {"RANK": ranks - 1, "WORLD_SIZE": ranks, "WORKER": workers - 1, "NUM_WORKERS": workers}
    dataset = sa.WebDataset(
        f"s3://corpus/train-{{000000..{shards - 1:06}}}.tar",
        shardshuffle=100,
        nodesplitter=sa.split_by_node,
    )
    before_the_reader = sa.DataPipeline(*dataset.pipeline[:-1])
    with mock.patch.dict(os.environ, {name: str(value) for name, value in lane.items()}):
        began = time.process_time()
        share = list(before_the_reader)
        seconds = time.process_time() - began
    print(f"{len(share)} of {shards:,} shards for one of {ranks:,} x {workers}: {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=600)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as target:
        urls = pack(options.folder, Path(target))
        cost_of_ids_and_states(urls, options.rounds)
        size_of_state(urls)
        cost_of_blending(urls, options.rounds)
    cost_of_splitting(100_000, 1024, 8)


if __name__ == "__main__":
    main()
