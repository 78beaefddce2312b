"""The samples in existing shards.

A shard's members are first copied to a local file, its spool. From there they can be taken in any
order, which is what an unsorted tar.gz and a shuffle need.
"""

from __future__ import annotations

import zlib

from ..._problems import Problem, warning
from ...corpus._file_kinds import is_audio, is_clutter
from ...corpus._items import Item, Part
from ...errors import ShardAudioError
from ...formats._keys import ColumnChoice, KeyRule, MemberName, Naming
from ...index._beside import DAMAGED_INDEX, examine_beside
from ...index._members import address_of, group, naming_errors, read_against, read_members
from ...storage._access import Options
from ...storage._put import writing
from ...storage._redact import redact


def spool_shard(
    job: tuple[str, str], options: Options, keys: KeyRule, key_column: str | None
) -> tuple[list[Item], list[Problem]]:
    """Copy a shard's members to a spool. `job` is the shard's URL and the spool's path.

    Samples with a bad member are left out, and so is one that a cut may have split.
    """
    url, spool = job
    shard = redact(url)
    naming = Naming(keys, keep_keyless=True, skip_meta=None, choice=ColumnChoice(key_column))
    names: list[MemberName] = []
    parts: list[Part | None] = []
    problems: list[Problem] = []
    with writing(spool), open(spool, "wb") as file:
        try:
            if _has_damaged_index(url, options):
                problems.append(Problem("index", DAMAGED_INDEX, shard))
                members = read_against(None, url, options, naming)
            else:
                members = read_members(url, options, naming)
            for name, data, problem in members:
                if name.key is None or Naming(keys).parse(name.path) is None:
                    problems += _left_out(shard, name.path, data)
                    continue
                part = Part(name.field, spool, len(data), zlib.crc32(data), file.tell())
                names.append(name)
                parts.append(None if problem else part)
                if problem:
                    problems.append(problem)
                file.write(data)
        except ShardAudioError as error:
            problems.append(Problem.of(error))
            if parts:
                parts[-1] = None
    items = []
    for places in group(url, names, naming, problems):
        sound = tuple(filter(None, (parts[i] for i in places)))
        if len(sound) == len(places):
            items.append(Item((names[places[0]].key or "").lstrip("/"), sound, shard=shard))
    return items, problems


def _has_damaged_index(url: str, options: Options) -> bool:
    with naming_errors(url):
        address = address_of(url, options)
        return address is not None and examine_beside(address) == "damaged"


def _left_out(shard: str, path: str, data: bytes) -> list[Problem]:
    """Hidden files and side files go without a word, unless they are audio."""
    if is_clutter(path, data):
        return []
    if is_audio(path, data):
        message = (
            "it is audio, but readers pass over its name. Get it with `shardaudio extract`, give "
            "it an ordinary name, and pack the folder."
        )
        return [Problem("left-out", message, shard, path)]
    if "." in path.rpartition("/")[2]:
        return []
    message = "left out: it has no extension, so it is in no sample. `shardaudio extract` gets it."
    return [warning("left-out", message, shard, path)]
