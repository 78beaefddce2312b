"""The arguments that several subcommands share."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from typing import Any

from .._problems import UsageError
from .._processes import usable_cores
from ..errors import ShardAudioError
from ..formats._keys import ColumnChoice, Naming
from ..storage._access import Options
from ..storage._open import local_path
from ..storage._urls import INDEX_SUFFIX, expand_urls
from ..writing._names import SHARD_NUMBER

KEY_RULES = ("first-dot", "last-dot")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):  # The text may hold a secret, so it is not repeated.
        raise argparse.ArgumentTypeError("""give a JSON object, as in '{"anon": true}'""")
    return value


def add_urls(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls", nargs="+", metavar="URL", help="shards: paths, patterns, fsspec URLs, pipe: or -"
    )


def add_keys(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keys",
        choices=KEY_RULES,
        default="first-dot",
        help="the dot of a file's name that ends its key (default: first-dot)",
    )
    parser.add_argument(
        "--key-column", metavar="NAME", help="in Parquet and Arrow, the column that holds the keys"
    )


def naming_of(args: argparse.Namespace) -> Naming:
    return Naming(args.keys, choice=ColumnChoice(args.key_column))


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=positive, metavar="N", help="how many cores to use (default: all)"
    )


def add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-options",
        type=_json_object,
        metavar="JSON",
        help="fsspec's options; S3 also follows the usual AWS settings",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def cores() -> int:
    """Those that we may use, less the share of torchrun's other ranks on this machine."""
    count = usable_cores()
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(count // max(int(neighbours), 1), 1) if neighbours.isdecimal() else count


def shard_urls(patterns: Sequence[str], options: Options) -> list[str]:
    """Each shard once. A shell's `*` also gives the indexes, which are left out."""
    for pattern in patterns:
        if SHARD_NUMBER.search(path := local_path(pattern) or "") and not os.path.exists(path):
            wildcard = SHARD_NUMBER.sub("*", pattern)
            raise UsageError(f"{pattern!r} is a pattern for writing. To read, give {wildcard!r}.")
    try:
        urls = expand_urls(patterns, options)
    except ShardAudioError:
        raise
    except ValueError as error:
        raise UsageError(str(error)) from None
    shards = [url for url in dict.fromkeys(urls) if not url.endswith(INDEX_SUFFIX)]
    if not shards:
        raise UsageError(f"a {INDEX_SUFFIX} file is an index. Name its shard.")
    return shards
