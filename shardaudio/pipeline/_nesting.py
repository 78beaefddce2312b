"""Datasets within datasets.

One is seen where torch's and webdataset's own classes keep theirs: at the start of a `pipeline`, in
`datasets`, or as `dataset`. One that is kept elsewhere still gets its scope when it is iterated.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import webdataset
from torch.utils.data import DataLoader, IterableDataset


def parts_of(source: Any) -> Sequence[Any]:
    if isinstance(source, webdataset.DataPipeline):
        return list(source.pipeline[:1])
    if not isinstance(source, IterableDataset | DataLoader):
        return ()
    if isinstance(several := getattr(source, "datasets", None), list | tuple):
        return several
    return [] if (one := getattr(source, "dataset", None)) is None else [one]


def within(source: Any) -> Iterator[Any]:
    """The source, and all that it reads from."""
    yield source
    for part in parts_of(source):
        yield from within(part)
