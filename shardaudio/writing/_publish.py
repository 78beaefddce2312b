"""Puts one finished shard, and its index, in place. Other bytes there are not replaced unasked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Literal

from .._wording import spell
from ..errors import ShardNotFoundError, StorageError
from ..index._beside import Beside, examine_beside
from ..storage._address import Address
from ..storage._open import open_url
from ..storage._put import Draft, remove
from ..storage._redact import redact
from ..storage._urls import INDEX_SUFFIX

_STEP_BYTES = 1 << 20
_REFUSALS = (400, 401, 403, 405, 501)

Found = Literal["nothing", "empty", "same", "other"]
"""What lies in a draft's place. An empty file, as `mkstemp` leaves one, is no shard."""


class ShardExistsError(StorageError, FileExistsError):
    """A writer would have to replace or remove a shard."""


def exists_error(url: str) -> ShardExistsError:
    return ShardExistsError(
        "it exists, and is not what this run writes. Choose another name, or pass "
        f"{spell('overwrite=True', '--overwrite')} to replace the shards that are there.",
        url=redact(url),
    )


@contextlib.contextmanager
def missing_is_fine(url: str, overwrite: bool) -> Iterator[None]:
    """End the block quietly if nothing is at `url`, or, with `overwrite`, if we may not look."""
    try:
        yield
    except ShardNotFoundError:
        pass
    except StorageError as error:
        error.url = error.url or redact(url)
        if error.status not in _REFUSALS:
            raise
        if not overwrite:
            option = spell("overwrite=True", "--overwrite")
            advice = f"If you may write there but not read, pass {option} to write unchecked."
            error.args = (f"{error.args[0]} {advice}",)
            raise


def compare(draft: Draft, shard: Address, overwrite: bool) -> Found:
    with missing_is_fine(shard.url, overwrite):
        size = shard.version().size
        if size != draft.size:
            return "other" if size else "empty"
        with open(draft.path, "rb") as new, open_url(shard.url, shard.options) as old:
            while (block := new.read(_STEP_BYTES)) == old.read(_STEP_BYTES):
                if not block:
                    return "same"
        return "other"
    return "nothing"


def publish_shard(
    draft: Draft, shard: Address, index: bytes | None, overwrite: bool, found: Found | None = None
) -> None:
    """`found` spares a second comparison."""
    found = found or compare(draft, shard, overwrite)
    if found == "other" and not overwrite:
        raise exists_error(shard.url)
    if found == "same":
        draft.discard()
    else:
        remove_index(shard)
        draft.publish(may_replace=overwrite or found == "empty")
    if index is not None and not (found == "same" and _has_checksums(shard)):
        write_index(shard, index)


def write_index(shard: Address, index: bytes) -> None:
    draft = Draft(shard.beside(INDEX_SUFFIX).url, shard.options)
    draft.write(index)
    draft.publish()


def remove_index(shard: Address) -> None:
    """Before the shard is replaced: the old checksums would fail the new one."""
    with contextlib.suppress(StorageError):  # A right to upload is no right to look or delete.
        remove(shard.beside(INDEX_SUFFIX).url, shard.options)


def _has_checksums(shard: Address) -> bool:
    found = examine_beside(shard)
    if not isinstance(found, Beside):
        return False
    return found.is_current and found.index.checksums == found.index.members
