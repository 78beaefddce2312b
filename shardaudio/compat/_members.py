"""webdataset's three steps of reading, for programs that group members themselves."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from webdataset import reraise_exception

from ..engine._scope import Handler, enclosing_scope
from ..formats._keys import METADATA_NAMES, Naming
from ..index._reading import whole_groups
from ..reading._opener import open_shard
from ..reading._shard_reader import locate
from ..storage._address import Address
from ..storage._local import local_file_of
from ..storage._ranges import from_here
from ..storage._redact import redact

Entry = dict[str, Any]
_END_OF_SHARD: Entry = {}
_opened_here: weakref.WeakSet[Any] = weakref.WeakSet()
"""A caller's own file may share its position with other processes. These do not."""


def url_opener(
    data: Iterable[Entry], handler: Handler = reraise_exception, **kw: Any
) -> Iterator[Entry]:
    """Open each shard.

    Args:
        data: Shards, each as `{"url": ...}`.
        handler: Gets each error. It returns True to go on, or False to stop, or it raises.
        **kw: Of these, only `storage_options` is used. It goes to fsspec.

    Yields:
        Each dict, with the open shard as its "stream".
    """
    for shard in data:
        url = os.fsdecode(shard["url"])
        try:
            stream = open_shard(url, kw.get("storage_options"))
        except Exception as error:
            if enclosing_scope().handle(handler, locate(error, url)):
                continue
            return
        _opened_here.add(stream)
        yield {**shard, "stream": stream}


def _read_members(stream: Any, naming: Naming) -> Iterator[Entry | Exception]:
    """Members come only from groups known to be whole, so no grouper can make a partial sample."""
    try:
        if local_file_of(stream) and stream in _opened_here and stream.tell() == 0:
            groups = whole_groups(stream, naming, Address.of(stream.name))
        else:
            groups = whole_groups(from_here(stream), naming)
        for group in groups:
            if group.error is not None:
                yield group.error
                continue
            for name, data in zip(group.names, group.data, strict=True):
                yield {"fname": name.path, "data": data}
    except Exception as error:
        yield error


def tar_file_iterator(
    fileobj: Any,
    skip_meta: str | None = METADATA_NAMES,
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
) -> Iterator[Entry]:
    """Read the files in an open shard, such as a tar or a zip.

    Args:
        fileobj: A binary stream.
        skip_meta: A regular expression for the names to pass over, or None.
        handler: Gets each error. It returns True to go on, or False to stop, or it raises.
        select_files: Says by a member's name whether to keep it.
        rename_files: Gives a member another name.

    Yields:
        `{"fname": ..., "data": ...}` for each file.
    """
    pattern = None if skip_meta is None else re.compile(skip_meta)
    naming = Naming("first-dot", select_files, rename_files, keep_keyless=True, skip_meta=pattern)
    for result in _read_members(fileobj, naming):
        if not isinstance(result, Exception):
            yield result
        elif not enclosing_scope().handle(
            handler, locate(result, str(getattr(fileobj, "name", "<stream>")))
        ):
            return


def tar_file_expander(
    data: Iterable[Entry],
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
    eof_value: Any = _END_OF_SHARD,
) -> Iterator[Entry]:
    """Read the files in each shard that `url_opener` has opened.

    Args:
        data: Dicts with a "url" and a "stream".
        handler: Gets each error. It returns True to go on, or False to stop, or it raises.
        select_files: Says by a member's name whether to keep it.
        rename_files: Gives a member another name.
        eof_value: What to yield after each shard, unless it is None.

    Yields:
        `{"fname": ..., "data": ..., "__url__": ...}` for each file.
    """
    naming = Naming("first-dot", select_files, rename_files, keep_keyless=True)
    for shard in data:
        url = os.fsdecode(shard["url"])
        origin = {"__url__": redact(url)}
        if shard.get("local_path") is not None:
            origin["__local_path__"] = shard["local_path"]
        for result in _read_members(shard["stream"], naming):
            if not isinstance(result, Exception):
                yield result | origin
            elif not enclosing_scope().handle(handler, locate(result, url)):
                return
        if eof_value is not None:
            yield eof_value
