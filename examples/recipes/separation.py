"""Source separation: a mixture and its sources, changed and cropped alike."""

import tempfile

import demo_data
import torch

import shardaudio as sa

SOURCES = ["s1.wav", "s2.wav"]


def add_targets(batch):
    batch["targets"] = torch.stack([batch.pop(name) for name in SOURCES], dim=1)
    return batch


def make_batches(shards):
    clips = sa.WebDataset(shards, shardshuffle=100).shuffle(500)
    crops = clips.speed([0.95, 1.0, 1.05]).crops(1, 2.0)
    batches = crops.audio_batches(4, field=["mix.wav", *SOURCES], sample_rate=8000, mono=True)
    return batches.map(add_targets)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for batch in sa.WebLoader(make_batches(demo_data.mixtures(folder)), steps=2):
            error = (batch["targets"].sum(1) - batch["audio"]).abs().max()
            print(f"{list(batch['targets'].shape)}, which add up to the mixture within {error:.0e}")
