"""Inference over long recordings: overlapping windows in, one timeline for each recording out."""

import tempfile
from collections import defaultdict

import demo_data
import torch

import shardaudio as sa

SECONDS, HOP, SCORES_A_SECOND = 10, 8, 50


@torch.inference_mode()
def infer(shards, model):
    windows = sa.WebDataset(shards, nodesplitter=sa.split_by_node).windows(SECONDS, HOP)
    batches = windows.audio_batches(8, sample_rate=16000, mono=True, pad_seconds=SECONDS)
    timelines = defaultdict(list)
    for batch in sa.WebLoader(batches):
        for row, scores in enumerate(model(batch["audio"])):
            recording = batch["__url__"][row], batch["__key__"][row].rpartition("-win")[0]
            start = round(batch["__offset__"][row] * SCORES_A_SECOND)
            stop = int(batch["lengths"][row]) * SCORES_A_SECOND // batch["sample_rate"]
            # Of an overlap, each window gives the half that is nearer its own middle.
            skip = (SECONDS - HOP) * SCORES_A_SECOND // 2 if start else 0
            timelines[recording][start + skip :] = scores[skip:stop].tolist()
    return timelines


def loudness(audio):
    """Stands in for a model, such as a detector of speech."""
    return audio.unflatten(1, (SECONDS * SCORES_A_SECOND, -1)).std(2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for (_, key), scores in infer(demo_data.recordings(folder), loudness).items():
            loud = sum(score > 0.01 for score in scores)
            print(f"{key}: {loud / SCORES_A_SECOND} of {len(scores) / SCORES_A_SECOND} s are loud")
