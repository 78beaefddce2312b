"""A user's script: 48 kHz MP3, filtered by duration, resampled, and tokenised by a closure.

    python closures_job.py SHARD START_METHOD ...

It prints what each kind of dataset yields from a worker.
"""

import json
import multiprocessing
import sys

import torch
import webdataset
from torch.utils.data import DataLoader, IterableDataset

import shardaudio as sa


def datasets(url):
    vocabulary = {letter: number for number, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    gain = torch.ones(1)
    to_16k = sa.Audio(sample_rate=16000, mono=True)

    def row(key, audio, rate, text):
        samples = audio * gain
        tokens = [vocabulary[letter] for letter in text]
        return [key[-2:], samples.numel(), rate, round(samples.abs().sum().item(), 1), tokens]

    def is_kept(source):
        meta = sa.info(source)
        return 0.2 <= meta.num_frames / meta.sample_rate <= 0.45

    def tokenise(sample):
        return row(sample["__key__"], *sample["mp3"], sample["txt"])

    def of_batch(batch):
        return row(batch["__key__"][0], batch["audio"], batch["sample_rate"], batch["txt"][0])

    def passes(source):
        yield from source

    def fluent():
        options = {"select_files": lambda name: True, "rename_files": lambda name: name}
        return sa.WebDataset(url, shardshuffle=False, handler=lambda error: False, **options)

    def stages():
        return [
            sa.SimpleShardList(url),
            sa.tarfile_to_samples(handler=lambda error: False),
            sa.select(lambda sample: is_kept(sample["mp3"])),
            sa.decode(lambda key, data: to_16k(key, data), handler=lambda error: False),
            sa.map(tokenise),
        ]

    kept = fluent().select_duration(0.2, 0.45, handler=lambda error: False)
    batches = kept.audio_batches(1, sample_rate=16000, mono=True, handler=lambda error: False)
    shards = sa.Shards(url, decode=lambda key, data: to_16k(key, data))
    chosen = [n for n, seconds in enumerate(shards.durations) if 0.2 <= seconds <= 0.45]
    members = sa.datapipes.FileOpener([url], "b").load_from_tar()
    samples = members.webdataset().filter(lambda sample: is_kept(sample[".mp3"]))
    decoded = samples.decode_samples(lambda k, data: to_16k(k, data), handler=lambda error: False)
    renamed = decoded.map(lambda sample: {k.lstrip("."): value for k, value in sample.items()})
    return {
        "fluent": (
            kept.shuffle(4)
            .decode(to_16k)
            .map_dict(txt=lambda text: text)
            .compose(passes)
            .batched(1, collation_fn=lambda batch: tokenise(batch[0]))
        ),
        "with_length": kept.decode(to_16k).map(tokenise).with_length(3, silent=True),
        "audio_batches": batches.map(of_batch),
        "DataPipeline": sa.DataPipeline(*stages()),
        "FluidWrapper": sa.FluidWrapper(sa.DataPipeline(*stages())).map(lambda value: value),
        "Shards": sa.DataPipeline(lambda: (shards[n] for n in chosen), sa.map(tokenise)),
        "datapipes": sa.datapipes.Mapper(renamed, tokenise),
    }


class Together(IterableDataset):
    """Lets one worker serve every dataset. It does nothing to help them pickle."""

    def __init__(self, named):
        self.named = named

    def __iter__(self):
        return ((name, sorted(dataset)) for name, dataset in self.named.items())


def main(url, *methods):
    multiprocessing.set_forkserver_preload(["__main__", "shardaudio.datapipes"])
    named, results = datasets(url), {}
    shards = sa.Shards(url, decode=lambda key, data: len(data))
    for method in methods:
        options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": method}
        results[method] = dict(iter(DataLoader(Together(named), **options)))
        if method != "spawn":  # Its workers pickle as forkserver's do, and start far slower.
            options |= {"collate_fn": lambda value: value, "worker_init_fn": lambda worker: None}
            results[method]["WebLoader"] = sorted(sa.WebLoader(named["fluent"], **options))
            results[method]["loaded pipes"] = sorted(sa.WebLoader(named["datapipes"], **options))
            results[method]["loaded Shards"] = [s["txt"] for s in sa.WebLoader(shards, **options)]
    usual = webdataset.WebDataset(url, shardshuffle=False).map(lambda sample: sample)
    try:
        list(DataLoader(usual, num_workers=1, multiprocessing_context="spawn"))
    except Exception as error:
        results["webdataset"] = str(error)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
