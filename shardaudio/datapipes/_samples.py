"""Pipes that group members into samples, and decode them."""

from __future__ import annotations

import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe
from webdataset import reraise_exception

from .._sources import open_source
from ..decoding._audio import Audio
from ..decoding._decoder import Decoder, MemberHandler
from ..decoding._errors import DecodingError
from ..decoding._stems import Stems
from ..engine._closures import portable
from ..engine._scope import Handler
from ..formats._groups import Group
from ..formats._keys import MemberName, Naming
from ..formats._samples import refuse_returning_keys, samples_of

_NAMING = Naming(skip_meta=None)


class WebDatasetIterDataPipe(IterDataPipe[dict[str, Any]]):
    """Groups neighbouring files into samples.

    Args:
        source_datapipe: Gives (path, value).

    Yields:
        `{"__key__": path up to the extension, ".ext": value, ...}`.
    """

    def __init__(self, source_datapipe: Any) -> None:
        self.source_datapipe = source_datapipe

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Keys that return are looked for within one folder, which bounds what is remembered.
        by_folder = itertools.groupby(self._groups(), lambda it: posixpath.dirname(it.key or ""))
        for _, groups in by_folder:
            for _, result in samples_of(refuse_returning_keys(groups), {}):
                if isinstance(result, Exception):
                    raise result
                yield result

    def _groups(self) -> Iterator[Group]:
        for key, members in itertools.groupby(self._members(), lambda member: member[0].key):
            names, values = zip(*members, strict=True)
            yield Group(0, key, list(names), list(values))

    def _members(self) -> Iterator[tuple[MemberName, Any]]:
        for path, value in self.source_datapipe:
            name = _NAMING.parse(os.fsdecode(path).replace("\\", "/"))
            if name is not None and name.key is not None:
                yield name._replace(field=name.path[len(name.key) :]), value


def _contents(value: Any) -> Any:
    if not hasattr(value, "read"):
        return value
    with open_source(value) as source:
        return source.read(0, source.size)


class SampleDecoder(IterDataPipe[Any]):
    """Decodes by extension. Audio becomes (tensor, rate), unless a handler takes it first.

    Args:
        datapipe: Gives sample dicts, or (path, stream).
        *handlers: What `WebDataset.decode` takes.
        allow_pickle: Decode pickled members, which can run any code.
        handler: Gets each error. It returns True to go on, or False to stop, or it raises.

    Yields:
        Each item, with decoded values in place of bytes and streams.
    """

    def __init__(
        self,
        datapipe: Any,
        *handlers: MemberHandler | str,
        allow_pickle: bool = False,
        handler: Handler = reraise_exception,
    ) -> None:
        self.datapipe = datapipe
        decoder = Decoder([*handlers, Audio()], allow_pickle=allow_pickle)
        self._decode = portable(decoder._decode_among)
        self._crops = any(isinstance(h, Audio) and h._rendering.crop_seconds for h in handlers)
        self._handler = portable(handler)

    def __iter__(self) -> Iterator[Any]:
        for items in _by_sample(self.datapipe) if self._crops else zip(self.datapipe):
            samples = [_as_sample(item) for item in items]
            stems = Stems({field: value for sample in samples for field, value in sample.items()})
            for item, sample in zip(items, samples, strict=True):
                try:
                    decoded = self._decode(sample, stems)
                except DecodingError as error:
                    if self._handler(error):
                        continue
                    return
                if isinstance(item, dict):
                    yield {name: decoded[_field_of(name)] for name in item}
                else:
                    yield item[0], decoded[_field_of(_split(item[0])[1])]


def _by_sample(items: Iterable[Any]) -> Iterator[list[Any]]:
    """Each dict alone, and together the neighbouring (path, value) that share a key."""
    files: dict[str, Any] = {}
    for item in items:
        is_file = not isinstance(item, dict)
        joins = is_file and files and _split(item[0])[0] == _split(next(iter(files)))[0]
        if files and (not joins or item[0] in files):
            yield list(files.items())
            files = {}
        if is_file:
            files[item[0]] = _contents(item[1])  # A stream may not outlive the next item.
        else:
            yield [item]
    if files:
        yield list(files.items())


def _split(path: str) -> tuple[str, str]:
    extension = "." + os.path.basename(path).partition(".")[2]
    return path.removesuffix(extension), extension


def _field_of(name: str) -> str:
    return name[1:].lower() if name.startswith(".") else name


def _as_sample(item: Any) -> dict[str, Any]:
    """With its members as bytes, under the names that `WebDataset.decode` knows."""
    if not isinstance(item, dict):
        path, value = item
        key, extension = _split(path)
        item = {"__key__": key, extension: value}
    return {_field_of(name): _contents(value) for name, value in item.items()}
