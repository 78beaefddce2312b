"""`Shards`: random access to the samples in unmodified shards."""

from __future__ import annotations

import contextlib
import functools
import io
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch.utils.data
from numpy.typing import ArrayLike, NDArray
from webdataset import reraise_exception, split_by_node, split_by_worker

from .._arguments import check_count
from .._load import info
from ..audio._clip import AudioMetaData
from ..audio._probe import clip_names, has_video_extension, open_clip
from ..audio._render import Rendering
from ..audio._source import StreamSource
from ..decoding._audio import Audio
from ..decoding._decoder import Decoder, MemberHandler
from ..decoding._errors import undecodable
from ..decoding._lazy import LazyAudio
from ..decoding._stems import Draw, Stems
from ..engine._closures import PicklesClosures
from ..engine._lane import LaneFinder
from ..engine._scope import Handler
from ..errors import AudioError, SampleError, ShardAudioError
from ..formats._extent import check_together, open_bytes, open_member, read_member
from ..formats._keys import ColumnChoice, KeyRule, Naming
from ..index._catalog import Catalog, CatalogEntry, EncodedValue
from ..index._format import IndexedMember
from ..index._store import IndexStore, default_folder
from ..reading._shard_reader import locate, origin_of
from ..stages._shard_lists import SimpleShardList
from ..stages._split import split_if_steps_are_equal
from ..storage._address import Address
from ..storage._ranges import Ranges
from ..storage._redact import redact
from ..storage._urls import Urls, expand_urls
from ._fluent import FluidWrapper
from ._stream import Permute, ReadPositions

_LONG_MEMBER_BYTES = 1 << 20
_AUDIO_HEADER_BYTES = 4096


class Shards(PicklesClosures, torch.utils.data.Dataset[dict[str, Any]]):
    """A map-style dataset: `[position]` and `[key]` give the samples that `WebDataset` gives.

    Shards that have no sound and current index are indexed when this is created.

    Args:
        urls: The shards, as for `WebDataset`: plain tars, zips, Parquet or Arrow, local or remote.
        decode: What `.decode()` takes, or a list of such. None leaves members as bytes.
        storage_options: For fsspec, such as credentials and an endpoint.
        timeout: Seconds to wait for a silent server before asking again.
        keys: A key is the path up to the "first-dot" of the base name, or the "last-dot".
        allow_pickle: Decode pickled members, which can run any code.
        index_dir: The folder for new indexes. The default is `SHARDAUDIO_INDEX_DIR`, or else one
            in the user's cache.
        index_beside: Write each new index next to its shard, where it is always looked for.
        workers: So many shards are indexed at once. The default depends on the cores.
        progress: Whether to show a bar while indexing. By default, a terminal gets one.
        key_column: In Parquet and Arrow, the column that holds the keys.
        columns: In Parquet and Arrow, the columns to read, if not all.
    """

    def __init__(
        self,
        urls: Urls,
        decode: MemberHandler | str | Sequence[MemberHandler | str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        keys: KeyRule = "first-dot",
        allow_pickle: bool = False,
        index_dir: str | os.PathLike[str] | None = None,
        index_beside: bool = False,
        workers: int | None = None,
        progress: bool | None = None,
        key_column: str | None = None,
        columns: Iterable[str] | None = None,
    ) -> None:
        check_count("workers", workers)
        handlers = [decode] if isinstance(decode, str) or callable(decode) else decode
        self._decoder = None if handlers is None else Decoder(handlers, allow_pickle=allow_pickle)
        self._cropping = _cropping_of(handlers or ())
        self._urls = urls = expand_urls(urls, storage_options)
        shards = [Address.of(url, storage_options, timeout) for url in urls]
        if not shards:
            raise ValueError("The list of shards is empty. Check the listing that made it.")
        folder = os.path.abspath(os.path.expanduser(index_dir or default_folder()))
        choice = ColumnChoice.of(key_column, columns)
        store = IndexStore(folder, Naming(keys).keys, index_beside, choice=choice)
        self._catalog = Catalog(shards, store, workers, progress)

    def __len__(self) -> int:
        return len(self._catalog)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(self._catalog.positions(key))

    def __getitem__(self, which: SupportsIndex | str) -> dict[str, Any]:
        return self._fetch(which, _draw_from_torch)()

    def _fetch(self, which: SupportsIndex | str, draw: Draw) -> Callable[[], dict[str, Any]]:
        """Does all the reading, and returns the function that decodes the sample."""
        entry = self._find(which)
        number = entry.shard
        shard = self._catalog.shards[number]
        sample: dict[str, Any] = {"__key__": entry.key, **origin_of(shard.url)}
        needs = [(m, _first_bytes(m, in_part=self._crops(m))) for m in entry.members]
        with self._naming_errors(number, f"{entry.key}.{entry.members[0].field}"):
            check_together([member.extent for member in entry.members])
            ranges = self._catalog.open(entry, needs)
        for member in entry.members:
            with self._naming_errors(number, f"{entry.key}.{member.field}"):
                self._catalog.check_member(number, ranges, member)
                sample[member.field] = self._read(ranges, member, sample)
        if self._decoder is None:
            return lambda: sample
        stems = Stems(sample, draw)
        for member in filter(self._crops, entry.members):
            with self._naming_errors(number, f"{entry.key}.{member.field}"):
                sample[member.field] = self._crop(sample, member.field, stems)
        return functools.partial(self._decoder._decode_among, sample, stems)

    def stream(
        self,
        weights: ArrayLike | None = None,
        seed: int = 0,
        *,
        handler: Handler = reraise_exception,
        nodesplitter: Callable[..., Any] | None = split_if_steps_are_equal,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> FluidWrapper:
        """Read the samples in a random order. Remote ones are fetched ahead.

        Args:
            weights: One for each sample, by position, to draw with replacement and without end.
                They need not add up to 1. Without them, a pass is one shuffle of all samples.
            seed: With the epoch, it decides the order and the crops.
            handler: Gets the error for a sample that cannot be read or decoded.
            nodesplitter: As for `WebDataset`: `split_by_node` divides a pass among the ranks under
                any loader, and None gives every rank all of it.
            rank: This process's rank, in place of torch.distributed's.
            world_size: The number of ranks that goes with `rank`.

        Returns:
            A dataset with the fluent methods, which `WebLoader` can resume.
        """
        if nodesplitter not in (None, split_by_node, split_if_steps_are_equal):
            raise ValueError("A stream's nodesplitter is shardaudio.split_by_node or None.")
        if nodesplitter and (rank is not None or weights is not None):
            nodesplitter = split_by_node
        dataset = FluidWrapper(SimpleShardList(self._urls))
        for splitter in filter(None, (nodesplitter, split_by_worker)):
            dataset.pipeline += [Permute(), splitter]
        dataset.pipeline += [Permute(), ReadPositions(self._catalog, self._fetch, weights, handler)]
        dataset._given_seed, dataset._lanes = seed, LaneFinder(rank, world_size)
        return dataset

    def keys(self) -> Iterator[str]:
        """List the keys, without reading any shard.

        Yields:
            Each sample's key, in order of position.
        """
        return (self._catalog.entry(position).key for position in range(len(self)))

    @functools.cached_property
    def durations(self) -> NDArray[np.float64]:
        """The seconds of each sample's first clip, from the index. NaN where there is none."""
        return self._catalog.durations()

    def info(self, key: SupportsIndex | str, ext: str | None = None) -> AudioMetaData:
        """Look a clip's metadata up in the index.

        Args:
            key: The sample's key, or its position.
            ext: The clip's field, such as "flac". It may be left out if the sample has one clip.

        Returns:
            What `shardaudio.info` gives for that clip.
        """
        member = self._member(self._find(key), ext)
        if member.audio is not None:
            return member.audio
        with self.open(key, ext) as stream:
            return info(stream)

    def open(self, key: SupportsIndex | str, ext: str | None = None) -> io.RawIOBase:
        """Open one member, for example for `load` or `info`.

        Args:
            key: The sample's key, or its position.
            ext: The member's field, such as "flac". Without it, the sample's one clip is opened.

        Returns:
            A stream that can seek. Of a long member, only the parts asked for are read.
        """
        entry = self._find(key)
        number, member = entry.shard, self._member(entry, ext)
        name = f"{entry.key}.{member.field}"
        path = f"{self._url_of(entry)}/{name}"
        is_long = _is_long(member)
        with self._naming_errors(number, name):
            ranges = self._catalog.open(entry, [(member, _first_bytes(member, in_part=is_long))])
            self._catalog.check_member(number, ranges, member)
            if is_long:
                return open_member(ranges, member.extent, path)
            return open_bytes(read_member(ranges, member.extent), path)

    def _pickled_state(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "durations"}

    def _find(self, which: SupportsIndex | str) -> CatalogEntry:
        if not isinstance(which, str):
            if not -len(self) <= operator.index(which) < len(self):
                raise IndexError(f"position {which} is outside these {len(self):,} samples")
            return self._catalog.entry(operator.index(which) % len(self))
        positions = self._catalog.positions(which)
        if not positions:
            raise KeyError(which)
        entry = self._catalog.entry(positions[0])
        if len(positions) > 1:
            raise SampleError(
                f"the key {which!r} names {len(positions)} samples, at the positions "
                f"{positions[:5]}. Look them up by position.",
                url=self._url_of(entry),
            )
        return entry

    def _url_of(self, entry: CatalogEntry) -> str:
        return redact(self._catalog.shards[entry.shard].url)

    def _member(self, entry: CatalogEntry, ext: str | None) -> IndexedMember:
        if ext is None:
            clips = clip_names(member.field for member in entry.members)
            found = [member for member in entry.members if member.field in clips]
        else:
            found = [m for m in entry.members if m.field.lower() == ext.lower().lstrip(".")]
        if len(found) != 1:
            raise KeyError(
                f"{self._url_of(entry)}: sample {entry.key!r} has no "
                f"{ext or 'single audio member'}. Name one of {[m.field for m in entry.members]}."
            )
        return found[0]

    def _crops(self, member: IndexedMember) -> bool:
        """A long recording that will only be cropped is not read whole."""
        if has_video_extension(member.field):  # The decoder tells whether it is a clip.
            return False
        return self._cropping is not None and member.audio is not None and _is_long(member)

    def _read(self, ranges: Ranges, member: IndexedMember, sample: dict[str, Any]) -> Any:
        if not self._crops(member):
            data = read_member(ranges, member.extent)
            return data.value if isinstance(data, EncodedValue) else data
        source = StreamSource(open_member(ranges, member.extent), member.extent.size)
        with _as_undecodable(sample, member.field):
            return LazyAudio(open_clip(source, member.field))

    def _crop(self, sample: dict[str, Any], field: str, stems: Stems) -> tuple[torch.Tensor, int]:
        """The decoder would take a failure to read the shard for a fault of the clip."""
        clip, rendering = sample[field].open(), self._cropping or Rendering()
        with _as_undecodable(sample, field):
            samples = rendering.render(clip, stems.crop(rendering, clip.meta))
        return torch.from_numpy(samples), rendering.rate(clip.meta)

    @contextlib.contextmanager
    def _naming_errors(self, number: int, member: str | None) -> Iterator[None]:
        try:
            yield
        except (ShardAudioError, OSError) as error:
            located = locate(error, self._catalog.shards[number].url)
            if isinstance(located, ShardAudioError):
                located.member = member
            raise located from located.__cause__


def _is_long(member: IndexedMember) -> bool:
    """Whether to read it in parts. A short member costs little, and only a whole has a CRC."""
    return member.extent.size > _LONG_MEMBER_BYTES and not member.extent.method


def _first_bytes(member: IndexedMember, in_part: bool) -> int:
    return _AUDIO_HEADER_BYTES if in_part else member.extent.stored_size


def _cropping_of(handlers: Sequence[object]) -> Rendering | None:
    first = handlers[0] if handlers else None
    return first._rendering if type(first) is Audio and first._rendering.crop_seconds else None


def _draw_from_torch() -> float:
    """Checkpoints and a DataLoader's workers restore torch's generator, and not always Python's."""
    return torch.rand((), dtype=torch.float64, device="cpu").item()


@contextlib.contextmanager
def _as_undecodable(sample: dict[str, Any], field: str) -> Iterator[None]:
    try:
        yield
    except AudioError as error:
        raise undecodable(sample, field, error) from error
