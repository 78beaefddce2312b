"""Where a shard's index is kept, and whether it can still be trusted."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._importing import importing
from .._wording import spell
from ..errors import ShardAudioError, ShardError, StorageError
from ..formats._keys import ColumnChoice, KeyRule, Naming
from ..storage._address import Address, Version
from ..storage._checked import BadCopyError
from ..storage._redact import redact
from ..storage._urls import INDEX_SUFFIX
from ._beside import DAMAGED_INDEX, describes, read_beside, version_beside, warn_of_lost_checksums
from ._build import InBlocks, build_index, fingerprint
from ._format import Origin, ShardIndex, rule_of
from ._outdated import is_outdated

_REPLACED = (
    "its index was made for other contents. The new one has the checksums of the shard as it is "
    "now."
)


class StoredIndex(NamedTuple):
    """A verified index, as an address."""

    path: str
    digest: bytes
    samples: int
    origin: Origin
    version: Version
    """Of the shard."""
    is_new: bool = False


def default_folder() -> str:
    if folder := os.environ.get("SHARDAUDIO_INDEX_DIR"):
        return folder
    with importing:
        import platformdirs

    return os.path.join(platformdirs.user_cache_dir("shardaudio", appauthor=False), "index")


@contextlib.contextmanager
def naming_errors(shard: Address) -> Iterator[None]:
    try:
        yield
    except ShardAudioError as error:
        error.url = error.url or redact(shard.url)
        raise


def store(target: Address, data: bytes) -> None:
    try:
        target.write(data)
    except OSError as error:
        option = spell("index_dir= or SHARDAUDIO_INDEX_DIR, without index_beside=", "--index-dir")
        raise StorageError(
            f"an index cannot be written here ({error.strerror or error}). Give a writable "
            f"folder as {option}.",
            url=redact(target.url),
        ) from None


@dataclass(frozen=True)
class IndexStore:
    """Only a local file can be mapped, so an index beside a remote shard is copied to `folder`."""

    folder: str
    keys: KeyRule = "first-dot"
    writes_beside: bool = False
    checksums: bool = False
    """Whether an index needs a checksum of every member. Making those reads the whole shard."""
    choice: ColumnChoice = ColumnChoice()  # noqa: RUF009

    @property
    def naming(self) -> Naming:
        return Naming(self.keys, choice=self.choice)

    def find(self, shard: Address) -> StoredIndex | None:
        """A sound and current index that suits these settings."""
        with naming_errors(shard):
            version, beside = shard.version(), version_beside(shard)
            if beside is not None and shard.path is not None:
                stored = self._accept(shard.path + INDEX_SUFFIX, shard, version)
                if stored is not None:
                    return stored
            if not self.writes_beside:
                stored = self._accept(self._cached(shard), shard, version)
                # An index that has come to lie beside the shard since may bring checksums.
                if stored is not None and stored.origin.beside == _label(beside):
                    return stored
            if beside is None or shard.path is not None:
                return None
            try:
                index = read_beside(shard, beside)
                if not self._suits(index, shard, version):
                    return None
            except BadCopyError:
                return None
            return self._keep_copy(index, shard, version, beside)

    def build(self, shard: Address, afresh: bool = False) -> StoredIndex:
        """The checksums of the shard's earlier index are kept, unless it is built `afresh`."""
        with naming_errors(shard):
            version, beside = shard.version(), version_beside(shard)
            ranges = shard.open(version)
            if shard.path is None:
                ranges = InBlocks(ranges, version.size)
            label = "" if self.writes_beside else _label(beside)
            ends = fingerprint(ranges, version.size)
            origin = Origin(*version, shard.location, ends, rule_of(self.naming), label)
            build = functools.partial(
                build_index, ranges, origin, self.naming, self.checksums, url=redact(shard.url)
            )
            try:
                data, has_dropped = build(None if afresh else self._earlier(shard, beside))
                is_damaged = False
            except BadCopyError:
                if self.checksums:
                    raise ShardError(DAMAGED_INDEX) from None
                data, has_dropped, is_damaged = build(None)[0], True, True
            if has_dropped and self.checksums:
                warnings.warn(f"{redact(shard.url)}: {_REPLACED}", stacklevel=2)
            elif has_dropped:
                warn_of_lost_checksums(shard, is_damaged)
            if shard.version() != version:
                raise ShardError(
                    "it changed while it was being indexed. Wait until it is complete."
                )
            cached = Address.of(self._cached(shard))
            # A reader leaves such an index where it is: it is the only sign that all is not well.
            may_replace = self.checksums or not has_dropped
            target = shard.beside(INDEX_SUFFIX) if self.writes_beside and may_replace else cached
            store(target, data)
            if target.path is not None:
                return _stored(target.path, ShardIndex(data), version)._replace(is_new=True)
            stored = self._keep_copy(ShardIndex(data), shard, version, target.version())
            return stored._replace(is_new=True)

    def _cached(self, shard: Address) -> str:
        return os.path.join(self.folder, f"{shard.location}-{rule_of(self.naming)}{INDEX_SUFFIX}")

    def _suits(self, index: ShardIndex, shard: Address, version: Version) -> bool:
        lacks_checksums = self.checksums and index.checksums < index.members
        return (
            index.origin.keys == rule_of(self.naming)
            and not lacks_checksums
            and describes(index, shard, version)
            and self._is_up_to_date(index, shard, version)
        )

    def _is_up_to_date(self, index: ShardIndex, shard: Address, version: Version) -> bool:
        """An empty file records that an older index proved right, so that it is checked once."""
        if index.is_listed_right and index.is_measured_right:
            return True
        record = Address.of(os.path.join(self.folder, f"{index.file.digest.hex()}.checked3"))
        if os.path.exists(record.url):
            return True
        if is_outdated(index, shard.open(version), is_remote=shard.path is None):
            return False
        with contextlib.suppress(OSError):
            record.write(b"")
        return True

    def _accept(self, path: str, shard: Address, version: Version) -> StoredIndex | None:
        with contextlib.suppress(BadCopyError):
            index = ShardIndex(path)
            if self._suits(index, shard, version):
                index.file.verify()
                return _stored(path, index, version)
        return None

    def _keep_copy(
        self, index: ShardIndex, shard: Address, version: Version, beside: Version
    ) -> StoredIndex:
        here = index.origin._replace(stamp=version.stamp, location=shard.location)
        data = index.encode_for(here._replace(beside=_label(beside)))
        store(Address.of(self._cached(shard)), data)
        return _stored(self._cached(shard), ShardIndex(data), version)

    def _earlier(self, shard: Address, beside: Version | None) -> ShardIndex | None:
        """Checksums that came from beside the shard go when the file there is deleted."""
        if beside is not None and (index := read_beside(shard, beside)).checksums:
            return index
        try:
            index = ShardIndex(self._cached(shard))
            index.file.verify()
        except BadCopyError:
            # A copy that `Shards` keeps is lost with no harm. One that is to hold checksums is not.
            if self.checksums and not self.writes_beside and os.path.exists(self._cached(shard)):
                raise
            return None
        if index.checksums and index.origin.beside == _label(beside):
            return index
        return None


def portable_index(shard: Address, keys: KeyRule = "first-dot") -> bytes:
    """An index with checksums for a new shard. It depends on the content alone, not the place."""
    with naming_errors(shard):
        ranges, size = shard.open(), shard.version().size
        origin = Origin(size, "", "", fingerprint(ranges, size), keys, "")
        return build_index(ranges, origin, Naming(keys), checksums=True, old=None)[0]


def _label(version: Version | None) -> str:
    return "" if version is None else f"{version.size} {version.stamp}"


def _stored(path: str, index: ShardIndex, version: Version) -> StoredIndex:
    return StoredIndex(path, index.file.digest, index.samples, index.origin, version)
