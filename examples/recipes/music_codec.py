"""A music codec: batches of one shape, from tracks of any rate, length and channels."""

import tempfile

import demo_data

import shardaudio as sa


def make_batches(shards):
    tracks = sa.WebDataset(shards, shardshuffle=100)
    crops = tracks.channels(2, handler=sa.warn_and_continue).crops(16, 1.0).shuffle(1000)
    return crops.audio_batches(12, sample_rate=44100, pad_seconds=1.0, drop_last=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for batch in sa.WebLoader(make_batches(demo_data.recordings(folder)), steps=3):
            print(list(batch["audio"].shape), batch["__key__"][0], batch["__offset__"][0])
