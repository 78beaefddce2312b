"""Speaker verification: balanced classes, and two views of each clip."""

import csv
import tempfile

import demo_data
import numpy as np
import torch

import shardaudio as sa


def make_batches(shards, labels):
    corpus = sa.Shards(shards)
    with open(labels, newline="", encoding="utf-8") as file:
        speaker_of = {row["id"]: row["speaker"] for row in csv.DictReader(file)}
    speakers = [speaker_of[key] for key in corpus.keys()]  # noqa: SIM118
    names, classes, counts = np.unique(speakers, return_inverse=True, return_counts=True)

    def add_classes(batch):
        found = names.searchsorted([row["speaker"] for row in batch["meta"]])
        return {**batch, "classes": torch.from_numpy(found)}

    views = corpus.stream(weights=1 / counts[classes]).join(labels).crops(2, 2.0)
    batches = views.audio_batches(
        64, sample_rate=16000, mono=True, pad_seconds=2, pad_mode="repeat"
    )
    return batches.map(add_classes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        batches = make_batches(demo_data.SPEECH, demo_data.speakers(folder))
        for batch in sa.WebLoader(batches, steps=2):
            first_views, second_views = batch["audio"][::2], batch["audio"][1::2]
            print(f"2 x {list(first_views.shape)}, {batch['classes'].bincount()} by speaker")
