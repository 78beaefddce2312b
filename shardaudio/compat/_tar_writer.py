"""webdataset's `TarWriter`, with audio, fsspec URLs, and a shard that appears whole or never."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import webdataset
from webdataset.gopen import rewrite_url

from ..errors import ShardAudioError, StorageError
from ..formats._keys import KeyRule, Naming
from ..reading._opener import hook_for
from ..storage._open import local_path
from ..storage._redact import redact
from ..writing._encoding import encode_values, members_of
from ..writing._shard_file import ShardFile
from ..writing._tar_stream import (
    COMPRESSIONS,
    DEFAULT_MTIME,
    Headers,
    compression_of_name,
)

Sample = Mapping[str, Any]
_Encoder = Callable[[Sample], Sample]
_EncoderSpec = bool | _Encoder | Mapping[str, Callable[[Any], Any]] | None


def make_encoder(spec: _EncoderSpec, *, audio_bits: int | None = None) -> _Encoder:
    """Make the function that turns the values of a sample into bytes.

    Args:
        spec: True encodes each field by its extension, and a dict by its own handlers for
            extensions. Both also encode audio that is given as `(tensor, rate)`. A function is
            used as it is. False and None leave the values alone.
        audio_bits: 16 or 24, for FLAC and WAV. By default, the fewest that lose nothing.

    Returns:
        A function that takes a sample, and returns the encoded one.
    """
    if audio_bits not in (None, 16, 24):
        raise ValueError(f"audio_bits must be 16, 24 or None, not {audio_bits!r}")
    if spec is None or spec is False:
        return dict
    if callable(spec):
        return spec
    if spec is not True and not isinstance(spec, Mapping):
        raise ValueError(f"encoder must be True, False, a function or a dict, not {spec!r}")
    handlers = webdataset.writer.default_handlers if spec is True else spec
    return functools.partial(encode_values, handlers=handlers, bits=audio_bits)


def _send_by_gopen(url: str, path: str) -> None:
    try:
        with open(path, "rb") as source, contextlib.closing(webdataset.gopen(url, "wb")) as target:
            shutil.copyfileobj(source, target)
    except OSError:  # Its message holds the whole command, with any secret in it.
        raise StorageError(
            "the command or opener that takes the shard failed. Run it by hand to see why.",
            url=redact(url),
        ) from None


def needs_gopen(url: str) -> bool:
    """Whether a command or a hook of webdataset's takes the shard, and not fsspec."""
    return local_path(url) is None and (url.startswith("pipe:") or hook_for(url) is not None)


_Self = TypeVar("_Self", bound="Writer")


class Writer(ABC):
    """A `with` block completes what it wrote, or drops it after an exception."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()


class TarWriter(Writer):
    """Writes samples to one shard: a path, an fsspec URL, a `pipe:` command or an open stream.

    The shard appears at `close`. After an exception in a `with` block it does not appear, and a
    stream is left without its end marker. A sample that is refused leaves the shard sound.

    Args:
        fileobj: Where the shard goes. "-" is standard output.
        user: The owner that each member's header names.
        group: The group that it names.
        mode: The members' permissions.
        compress: "gz" (or True), "bz2", "xz", "zst" or False. By default, the name's end decides.
        encoder: How values become bytes, as in `make_encoder`.
        keep_meta: Also write the fields that start with an underscore.
        mtime: The members' time. By default a fixed one, so the same samples give the same bytes.
        format: One of tarfile's formats, or its name. The default is `PAX_FORMAT`.
        storage_options: fsspec's options, such as credentials.
        keys: Which dot of a name ends its key. "last-dot" allows dots in keys.
        audio_bits: 16 or 24, for FLAC and WAV. By default, the fewest that lose nothing.
        overwrite: Replace a file that has other bytes. Otherwise that is an error.
        index: Write an index with checksums beside a plain tar that has a path or an fsspec URL.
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
        if format is None:
            format = tarfile.PAX_FORMAT
        self._format: Any = getattr(tarfile, format, None) if isinstance(format, str) else format
        if self._format not in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
            raise ValueError(f"format must be one of tarfile's, as 'GNU_FORMAT' is, not {format!r}")
        compression = self.tarmode(fileobj, compress).removeprefix("w|")
        target, send, self._name = fileobj, None, None
        if isinstance(fileobj, str | os.PathLike):
            url = os.fsdecode(fileobj)
            target, self._name = url if url == "-" else rewrite_url(url), redact(url)
            if needs_gopen(target):
                send = functools.partial(_send_by_gopen, target)
        self._file = ShardFile(
            target, compression, Naming(keys), storage_options, overwrite, index, send
        )
        self.stream = self._file.stream

    @property
    def own_fileobj(self) -> Any:
        """The device or named pipe that this writer has opened, if any."""
        return self._file.own_file

    @staticmethod
    def tarmode(fileobj: Any, compress: bool | str | None = None) -> str:
        """Work out a shard's compression.

        Args:
            fileobj: The shard's name, or a stream.
            compress: As for the writer.

        Returns:
            The mode that `tarfile.open` would take, such as "w|gz".
        """
        if compress is False:
            return "w|"
        if compress:
            if compress is not True and compress not in COMPRESSIONS:
                raise ValueError(f"compress must be one of {COMPRESSIONS}, not {compress!r}")
            return "w|gz" if compress is True else f"w|{compress}"
        name = os.fsdecode(fileobj) if isinstance(fileobj, str | os.PathLike) else ""
        return f"w|{compression_of_name(name) or ''}"

    def write(self, obj: Sample) -> int:
        """Add a sample to the shard.

        Args:
            obj: A dict with a `__key__`, and a value for each field.

        Returns:
            The number of bytes in the sample's members.
        """
        if not self._file.is_open:
            raise ValueError("This writer is closed, or a write has failed. Make a new one.")
        mtime = DEFAULT_MTIME if self.mtime is None else self.mtime
        headers = Headers(self.user, self.group, self.mode, mtime, self._format)
        try:
            key, members = members_of(self.encoder(obj), self.keep_meta)
            self._file.add(key, members, headers)
        except ShardAudioError as error:
            error.url = self._name
            raise
        return sum(map(len, members.values()))

    def close(self) -> None:
        """Complete the shard, and put it in its place."""
        self._file.close()

    def abort(self) -> None:
        """Drop a shard that has not been closed. An earlier file of its name stays."""
        self._file.abort()
