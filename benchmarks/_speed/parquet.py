"""A corpus as Parquet shards, and Hugging Face streaming from them."""

from collections.abc import Callable, Iterable
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .corpora import SHARDS, Corpus
from .decoders import with_miniaudio
from .pipelines import _Batches

Writer = Callable[[pa.Table, str], object]


def as_datasets(table: pa.Table, path: str) -> None:
    """It leaves audio uncompressed."""
    datasets.Dataset(table).cast_column("audio", datasets.Audio(decode=False)).to_parquet(path)


def as_pyarrow(table: pa.Table, path: str) -> None:
    """Snappy and a dictionary page, as in the files of earlier releases of datasets too."""
    pq.write_table(table, path)


def shards_of(corpus: Corpus, write: Writer) -> list[str]:
    """Each holds the clips of the tar with its number."""
    datasets.disable_progress_bars()
    paths = [str(corpus.folder / f"{write.__name__}-{n}.parquet") for n in range(SHARDS)]
    for number, path in enumerate(paths):
        rows = [
            {"audio": {"bytes": corpus.files[key], "path": f"{key}.flac"}, **corpus.label(key)}
            for key in corpus.keys_of(number)
        ]
        write(pa.Table.from_pylist(rows), path)
    return paths


class WithDatasetsParquet(_Batches):
    """miniaudio is faster than the torchcodec that it would call itself."""

    def __init__(self, urls: list[str]) -> None:
        self._urls, self._stream = urls, None

    def pairs(self) -> Iterable[tuple[np.ndarray, Any]]:
        if self._stream is None:  # In the process that is measured, and before its first round.
            rows = datasets.load_dataset("parquet", data_files=self._urls, streaming=True)["train"]
            self._stream = rows.cast_column("audio", datasets.Audio(decode=False))
        for row in self._stream:
            yield with_miniaudio(row.pop("audio")["bytes"]), row
