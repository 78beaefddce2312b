"""Each pipeline at its fastest: shards in, padded batches with their decoded labels out."""

import gzip
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import lhotse
import numpy as np
import torch
import webdataset

import shardaudio as sa

from .corpora import RATE, SHARDS, Corpus, write_tar
from .decoders import Decoder, with_miniaudio

BATCH_SIZE = 32
CROP_SECONDS = 2
Batch = dict[str, Any]


def ours(urls: list[str], **options: Any) -> Any:
    return sa.WebDataset(urls, shardshuffle=False).audio_batches(BATCH_SIZE, mono=True, **options)


def pad(pairs: list[tuple[np.ndarray, Any]]) -> Batch:
    """Faster than `pad_sequence`: NumPy asks for huge pages, and each value is written once."""
    lengths = [len(clip) for clip, _ in pairs]
    audio = np.empty((len(pairs), max(lengths)), np.float32)
    for row, (clip, _) in zip(audio, pairs, strict=True):
        row[: len(clip)] = clip
        row[len(clip) :] = 0
    labels = [label for _, label in pairs]
    return {"audio": torch.from_numpy(audio), "lengths": torch.tensor(lengths), "json": labels}


def cropped(decode: Decoder) -> Decoder:
    def crop(data: Any) -> np.ndarray:
        clip, length = decode(data), CROP_SECONDS * RATE
        start = random.randint(0, max(len(clip) - length, 0))
        return clip[start : start + length]

    return crop


def with_webdataset(urls: list[str], extension: str, decode: Decoder) -> Any:
    """One `map` is faster than `decode` and its chain of handlers."""
    samples = webdataset.WebDataset(urls, shardshuffle=False)
    pairs = samples.map(lambda sample: (decode(sample[extension]), json.loads(sample["json"])))
    return pairs.batched(BATCH_SIZE, collation_fn=pad)


class _Batches(torch.utils.data.IterableDataset):
    def pairs(self) -> Iterable[tuple[np.ndarray, Any]]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Batch]:
        pairs = iter(self.pairs())
        while batch := list(itertools.islice(pairs, BATCH_SIZE)):
            yield pad(batch)


class WithDatasets(_Batches):
    """Hugging Face streaming. miniaudio is faster than the torchcodec that it would call itself."""

    def __init__(self, urls: list[str], extension: str) -> None:
        stream = datasets.load_dataset("webdataset", data_files=urls, split="train", streaming=True)
        self._stream = stream.cast_column(extension, datasets.Audio(decode=False))
        self._extension = extension

    def pairs(self) -> Iterable[tuple[np.ndarray, Any]]:
        for row in self._stream:
            yield with_miniaudio(row[self._extension]["bytes"]), row["json"]


class WithShar(_Batches):
    def __init__(self, corpus: Corpus, repeats: int) -> None:
        self._fields = shar_fields(corpus, repeats)

    def pairs(self) -> Iterable[tuple[np.ndarray, Any]]:
        lhotse.set_current_audio_backend("LibsndfileBackend")
        for cut in lhotse.CutSet.from_shar(self._fields, split_for_dataloading=True):
            yield cut.load_audio()[0], cut.label


def shar_fields(corpus: Corpus, repeats: int) -> dict[str, list[str]]:
    cuts, recordings = zip(*(_write_shar(corpus, n) for n in range(SHARDS)), strict=True)
    return {"cuts": list(cuts) * repeats, "recording": list(recordings) * repeats}


def _write_shar(corpus: Corpus, shard: int) -> tuple[str, str]:
    """Lhotse's own writer would encode the audio again. This keeps the same bytes."""
    members, path = [], corpus.folder / f"cuts.{shard:06}.jsonl.gz"
    with gzip.open(path, "wt") as lines:
        for key in corpus.keys_of(shard):
            header, source = corpus.headers[key], lhotse.AudioSource("shar", [0], "")
            recording = lhotse.Recording(
                f"{key:06}", [source], RATE, header.frames, header.duration
            )
            cut = lhotse.MonoCut(recording.id, 0, header.duration, 0, recording=recording)
            cut.label = corpus.label(key)
            print(json.dumps(cut.to_dict()), file=lines)
            members.append((f"{cut.id}.{corpus.extension}", corpus.files[key]))
            members.append((f"{cut.id}.json", json.dumps(recording.to_dict()).encode()))
    return str(path), write_tar(corpus.folder / f"recording.{shard:06}.tar", members)
