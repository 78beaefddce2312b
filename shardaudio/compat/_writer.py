"""webdataset's writers, with audio, fsspec URLs, and shards that appear whole or not at all."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
import shutil
import sys
import tarfile
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
import webdataset
from webdataset.gopen import rewrite_url

from ..audio._encode import FORMATS, encode_audio
from ..errors import SampleError, ShardAudioError, StorageError
from ..formats._keys import KeyRule, Naming
from ..index._store import portable_index
from ..reading._opener import hook_for
from ..storage._address import Address
from ..storage._open import local_path
from ..storage._put import Draft, writing
from ..storage._redact import redact
from ..writing._names import ADDED_BY_READERS, KeysSeen, check_names
from ..writing._publish import ShardExistsError, publish_shard
from ..writing._shard_set import ShardSet
from ..writing._tar_stream import (
    COMPRESSIONS,
    DEFAULT_MTIME,
    Headers,
    TarStream,
    compression_of_name,
    compressor,
    encode_sample,
)

_Sample = Mapping[str, Any]
_Encoder = Callable[[_Sample], _Sample]
_EncoderSpec = bool | _Encoder | Mapping[str, Callable[[Any], Any]] | None
_BYTES = (bytes, bytearray, memoryview)


def make_encoder(spec: _EncoderSpec, *, audio_bits: int | None = None) -> _Encoder:
    """True encodes by extension, and a dict by its own handlers. Both encode `(tensor, rate)`."""
    if audio_bits not in (None, 16, 24):
        raise ValueError(f"audio_bits must be 16, 24 or None, not {audio_bits!r}")
    if spec is None or spec is False:
        return dict
    if callable(spec):
        return spec
    if spec is not True and not isinstance(spec, Mapping):
        raise ValueError(f"encoder must be True, False, a function or a dict, not {spec!r}")
    handlers = webdataset.writer.default_handlers if spec is True else spec
    return functools.partial(_encode_members, handlers=handlers, bits=audio_bits)


def _encode_members(sample: _Sample, handlers: Mapping[str, Any], bits: int | None) -> _Sample:
    encoded = dict(sample)
    for field, value in sample.items():
        if field.startswith("_"):
            continue
        member = f"{sample.get('__key__', '')}.{field}"
        extension = field.removesuffix(".gz").rpartition(".")[2].lower()
        if isinstance(value, str):
            data = value.encode()
        elif isinstance(value, _BYTES):
            data = bytes(value)
        elif extension in handlers:
            data = handlers[extension](value)
        elif extension in FORMATS:
            data = _encode_clip(value, extension, bits, member)
        else:
            raise SampleError(
                f"no handler found for {extension!r} to encode a {type(value).__name__}. Give "
                f"bytes, or end the field in one of {', '.join(FORMATS)}, json, npy or pth.",
                member=member,
            )
        if field.endswith(".gz"):
            gzip = compressor("gz")
            data = gzip.compress(data) + gzip.flush()
        encoded[field] = data
    return encoded


def _encode_clip(value: Any, format: str, bits: int | None, member: str) -> bytes:
    pair: Any = value if isinstance(value, tuple | list) and len(value) == 2 else (None, None)
    samples, rate = pair
    if isinstance(samples, torch.Tensor):
        tensor = samples.detach().cpu()
        samples = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if isinstance(rate, torch.Tensor | np.ndarray) and not rate.shape:
        rate = rate.item()
    is_rate = isinstance(rate, numbers.Real) and float(rate) > 0 and float(rate).is_integer()
    if not (isinstance(samples, np.ndarray) and is_rate):
        raise SampleError(
            "audio must be bytes, or a pair of a tensor or array and a whole, positive sample "
            "rate, as in (waveform, 16000).",
            member=member,
        )
    try:
        encoded = encode_audio(samples, int(rate), format, bits)
    except ShardAudioError as error:
        error.member = member
        raise
    if encoded.clipped:
        warnings.warn(
            f"{member!r}: {encoded.clipped:,} values beyond [-1, 1] were clipped. Scale the audio "
            "down, or write it as wav without audio_bits, which keeps floats.",
            stacklevel=4,
        )
    if encoded.rate != rate:
        message = f"{format} has no rate of {rate} Hz, so such clips become {encoded.rate} Hz."
        warnings.warn(message, stacklevel=4)
    return encoded.data


def _send_by_gopen(url: str, path: str) -> None:
    try:
        with open(path, "rb") as source, contextlib.closing(webdataset.gopen(url, "wb")) as target:
            shutil.copyfileobj(source, target)
    except OSError:  # Its message holds the whole command, with any secret in it.
        raise StorageError(
            "the command or opener that takes the shard failed. Run it by hand to see why.",
            url=redact(url),
        ) from None


def _needs_gopen(url: str) -> bool:
    return local_path(url) is None and (url.startswith("pipe:") or hook_for(url) is not None)


def _warn_unclosed(url: str, owner: int) -> None:
    if os.getpid() == owner:
        warnings.warn(
            f"{url} was not written, because its writer was never closed. Call close(), or use "
            "the writer in a with statement.",
            stacklevel=1,
        )


Writer = TypeVar("Writer", bound="_Writer")


class _Writer(ABC):
    """A `with` block completes what it wrote, or drops it after an exception."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    def __enter__(self: Writer) -> Writer:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()


class TarWriter(_Writer):
    """Writes samples to one shard: a path, an fsspec URL, a `pipe:` command or an open stream.

    The shard appears at `close`. After an exception in a `with` block it does not appear, and a
    stream is left without its end marker. A sample that is refused leaves the shard sound.

    A file with other bytes is replaced only with `overwrite`. Unless `index` is false, a plain tar
    with a path or an fsspec URL gets an index with checksums beside it.
    """

    def __init__(
        self,
        fileobj: Any,
        user: str = "bigdata",
        group: str = "bigdata",
        mode: int = 0o444,
        compress: bool | str | None = None,
        encoder: _EncoderSpec = True,
        keep_meta: bool = False,
        mtime: float | None = None,
        format: int | str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        keys: KeyRule = "first-dot",
        audio_bits: int | None = None,
        overwrite: bool = False,
        index: bool = True,
    ) -> None:
        self.user, self.group, self.mode, self.mtime = user, group, mode, mtime
        self.compress, self.keep_meta = compress, keep_meta
        self.encoder = make_encoder(encoder, audio_bits=audio_bits)
        self._format = getattr(tarfile, format, format) if isinstance(format, str) else format
        if self._format not in (None, tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
            raise ValueError(f"format must be one of tarfile's, as 'GNU_FORMAT' is, not {format!r}")
        self._naming, self._seen, self._options = Naming(keys), KeysSeen(), storage_options
        self._name = (
            redact(os.fsdecode(fileobj)) if isinstance(fileobj, str | os.PathLike) else None
        )
        compression = self.tarmode(fileobj, compress)[2:]
        self._overwrite, self._has_index = overwrite, index and not compression
        self._is_complete = False
        self._publish: Callable[[Draft, bytes | None], object] | None = None
        """How a `ShardWriter` puts the shard in its place."""
        self._draft: Draft | None = None
        self.own_fileobj: Any = None
        self.stream = fileobj if self._name is None else self._open(os.fsdecode(fileobj))
        self._tar: TarStream | None = TarStream(self.stream.write, compression)
        self._unclosed = weakref.finalize(self, _warn_unclosed, self._name or "", os.getpid())
        if self._draft is None:
            self._unclosed.detach()

    def _open(self, url: str) -> Any:
        if url == "-":
            return sys.stdout.buffer
        url = rewrite_url(url)
        path = local_path(url)
        if path is not None and os.path.exists(path) and not os.path.isfile(path):
            with writing(url):  # A device or a named pipe must not be replaced.
                self.own_fileobj = open(path, "wb")  # noqa: SIM115
            return self.own_fileobj
        send = functools.partial(_send_by_gopen, url) if _needs_gopen(url) else None
        self._draft = Draft(url, self._options, send)
        return self._draft

    @staticmethod
    def tarmode(fileobj: Any, compress: bool | str | None = None) -> str:
        """The mode that `tarfile.open` would take."""
        if compress is False:
            return "w|"
        if compress:
            if compress is not True and compress not in COMPRESSIONS:
                raise ValueError(f"compress must be one of {COMPRESSIONS}, not {compress!r}")
            return "w|gz" if compress is True else f"w|{compress}"
        name = os.fsdecode(fileobj) if isinstance(fileobj, str | os.PathLike) else ""
        return f"w|{compression_of_name(name) or ''}"

    def write(self, obj: _Sample) -> int:
        """Returns the bytes in the sample's members."""
        if self._tar is None:
            raise ValueError("This writer is closed, or a write has failed. Make a new one.")
        try:
            key, members = self._members(self.encoder(obj))
            check_names(key, members, self._naming)
            is_repeat = key in self._seen
            mtime = DEFAULT_MTIME if self.mtime is None else self.mtime
            format = tarfile.PAX_FORMAT if self._format is None else self._format
            headers = Headers(self.user, self.group, self.mode, mtime, format)  # type: ignore[arg-type]
            blocks = encode_sample(key, members, headers)
            if is_repeat and self._seen.allows(key, members):
                warnings.warn(
                    f"The key {key!r} is a duplicate in this shard. Both samples can be read, but "
                    "not looked up by key or extracted.",
                    stacklevel=2,
                )
            self._seen.add(key, members)
        except ShardAudioError as error:
            error.url = self._name
            raise
        try:
            self._tar.append(blocks)
        except BaseException:
            self.abort()
            raise
        return sum(map(len, members.values()))

    def _members(self, sample: _Sample) -> tuple[str, dict[str, bytes]]:
        if "__key__" not in sample:
            raise SampleError(f"a sample must contain a __key__. This one has {list(sample)}.")
        members = {}
        for field, value in sample.items():
            is_meta = field.startswith("_")
            if field in ADDED_BY_READERS or (is_meta and not self.keep_meta):
                continue
            if not isinstance(value, _BYTES) and not (is_meta and isinstance(value, str)):
                raise SampleError(
                    f"it is a {type(value).__name__} after encoding. Give bytes, or text for a "
                    "field that starts with '_'.",
                    member=f"{sample['__key__']}.{field}",
                )
            members[field] = value.encode() if isinstance(value, str) else bytes(value)
        return sample["__key__"], members

    def close(self) -> None:
        """Complete the shard, and put it in its place."""
        if self._tar is None:
            return
        try:
            self._tar.finish()
            if self._draft is None:
                getattr(self.stream, "flush", lambda: None)()
            elif _needs_gopen(self._draft.url):
                self._draft.publish()
            else:
                self._publish_with_index(self._draft)
            self._is_complete = True
        finally:
            self.abort()

    def _publish_with_index(self, draft: Draft) -> None:
        drafted = Address.of(draft.path)
        index = portable_index(drafted, self._naming.keys) if self._has_index else None
        if self._publish is not None:
            self._publish(draft, index)
        else:
            publish_shard(draft, Address.of(draft.url, self._options), index, self._overwrite)

    def abort(self) -> None:
        """Drop a shard that has not been closed. An earlier file of its name stays."""
        self._tar = None
        self._unclosed.detach()
        if self._draft is not None:
            self._draft.discard()
        if self.own_fileobj is not None:
            self.own_fileobj.close()
            self.own_fileobj = None


class ShardWriter(_Writer):
    """Writes to `pattern % number`, and starts the next shard once one has reached a limit.

    `post` is called with the name of each shard that has appeared. `kw` goes to `TarWriter`.

    Shards of an earlier run are replaced only with `overwrite`, and then all together at `close`.
    Without `start_shard`, those are all that the pattern names.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        maxcount: int = 100000,
        maxsize: float = 3e9,
        post: Callable[[str], Any] | None = None,
        start_shard: int | None = None,
        verbose: int = 1,
        opener: Callable[[str], Any] | None = None,
        *,
        overwrite: bool = False,
        **kw: Any,
    ) -> None:
        self.pattern = os.fspath(pattern)
        self.shard = start_shard or 0
        try:
            self.fname = self.pattern % self.shard
        except (TypeError, ValueError):
            raise ValueError(
                f"The pattern {redact(self.pattern)!r} needs one place for the shard's number, as "
                "in 'train-%06d.tar'. Write any other % as %%."
            ) from None
        self.maxcount, self.maxsize, self.post = maxcount, maxsize, post
        self.verbose, self.opener, self.kw = verbose, opener, kw
        self.total = self.count = self.size = 0
        self.tarstream: TarWriter | None = None
        self._is_open = False
        self._shards = self._find_shards(start_shard, overwrite)
        self._held: list[tuple[str, weakref.finalize[Any, Any]]] = []
        """The names of the shards that appear at `close`, each with its warning if none comes."""
        self.next_stream()

    def _find_shards(self, start: int | None, overwrite: bool) -> ShardSet | None:
        """None where a command or an opener takes the shards."""
        url_of = functools.partial(_numbered, self.pattern)
        first = url_of(self.shard)
        if _needs_gopen(first) or (self.opener and local_path(first) is None):
            return None
        shards = ShardSet(url_of, self.kw.get("storage_options"), overwrite, start)
        if self.opener and (shards.has_old or os.path.isfile(first)):
            raise ShardExistsError(
                "shards of this pattern exist, and an opener would write straight over them. "
                "Remove them first, or leave out opener= and pass overwrite=True.",
                url=self.pattern,
            )
        return None if self.opener else shards

    def next_stream(self) -> TarWriter:
        """Complete the current shard, and start the next."""
        self.finish()
        self.fname = self.pattern % self.shard
        if self.verbose:
            gigabytes = f"{self.size / 1e9:.1f} GB"
            print("# writing", redact(self.fname), self.count, gigabytes, self.total)
        self.tarstream = TarWriter(
            self.opener(self.fname) if self.opener else self.fname, **self.kw
        )
        if self._shards is not None:
            self.tarstream._publish = functools.partial(self._shards.add, self.shard)
        self._is_open = True
        self.shard += 1
        self.count = self.size = 0
        return self.tarstream

    def write(self, obj: _Sample) -> None:
        writer = self.tarstream
        if writer is None or self.count >= self.maxcount or self.size >= self.maxsize:
            writer = self.next_stream()
        self.size += writer.write(obj)
        self.count += 1
        self.total += 1

    def finish(self) -> None:
        """Complete the current shard. The next `write` starts another."""
        writer, self.tarstream = self.tarstream, None
        if writer is None:
            return
        if self.total and not self.count and not self.opener and writer._tar is not None:
            writer.abort()  # It was opened for a sample that was then refused.
            return
        try:
            writer.close()
        finally:
            if not (is_complete := writer._is_complete):
                self.abort()  # The new shards lack this one, so they must not replace the old.
        del writer  # An opener's file closes with its last reference.
        if self._shards is not None and self._shards.is_held(self.shard - 1):
            unclosed = weakref.finalize(self, _warn_unclosed, redact(self.fname), os.getpid())
            self._held.append((self.fname, unclosed))
        elif is_complete and callable(self.post):
            self.post(self.fname)

    def close(self) -> None:
        """Complete the current shard, and replace those of an earlier run."""
        try:
            self.finish()
            if self._is_open and self._shards is not None:
                self._commit(self._shards)
        except BaseException:
            self.abort()
            raise
        self._is_open = False
        for name in self._take_held():
            if callable(self.post):
                self.post(name)

    def _commit(self, shards: ShardSet) -> None:
        if shards.has_old and not self.total:
            raise ShardExistsError(
                "no sample was written, so the shards that are there stay. Check the input.",
                url=redact(self.pattern),
            )
        shards.commit()

    def abort(self) -> None:
        """Drop the current shard, and any that would replace old ones. Those that appeared stay."""
        self._is_open = False
        self._take_held()
        if self.tarstream is not None:
            self.tarstream.abort()
            self.tarstream = None
        if self._shards is not None:
            self._shards.abort()

    def _take_held(self) -> list[str]:
        held, self._held = self._held, []
        for _, unclosed in held:
            unclosed.detach()
        return [name for name, _ in held]


def _numbered(pattern: str, number: int) -> str:
    url: str = rewrite_url(pattern % number)
    return url
