"""The `shardaudio` command. Nothing here imports torch or webdataset, which take a second.

Each subcommand is a module with `add_arguments(parser)` and `run(args, report)`. Only the one
that is asked for is imported.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._problems import Problem, UsageError
from .._wording import set_for_command
from ..storage._redact import redact_text
from ._report import Report, printable

__all__ = ["main"]

_COMMANDS = {
    "pack": "make shards from a folder, a manifest or other shards",
    "ls": "list keys, fields and durations",
    "stats": "sum up samples, hours, formats and shard balance, from headers",
    "verify": "decode everything, and list what is damaged or odd",
    "index": "write an index with checksums beside each shard",
    "extract": "copy members into a folder",
    "bench": "measure what limits loading, and how many workers to use",
}
# As a shell reports SIGINT and SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):  # A mistyped option's value may be a secret.
            flags = re.findall(r"(?<!\S)--?[\w-]+", message.partition("{")[0])
            message = f"unrecognized arguments: {' '.join(flags)}".removesuffix(": ")
        raise UsageError(f"{redact_text(message)}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command.

    Args:
        argv: The words after the command's name. By default, those of this process.

    Returns:
        The exit status: 0 when all is well, 1 for bad data and 2 for bad usage.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, as some job runners do.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    set_for_command(True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = _run(words)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nshardaudio: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except OSError as error:
        with contextlib.suppress(OSError):  # Python would try to flush again at its exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _PIPE_CLOSED
        print(f"error: the output cannot be written ({error.strerror}).", file=sys.stderr)
        return 1
    finally:
        set_for_command(False)
    return status


def _run(words: list[str]) -> int:
    report = Report(as_json="--json" in words)
    try:
        _dispatch(words, report)
    except SystemExit:  # after --help or --version
        return 0
    except BrokenPipeError:
        raise
    except UsageError as error:
        report.fail(Problem("usage", str(error)))
        return 2
    except Exception as error:
        if os.environ.get("SHARDAUDIO_TRACEBACK"):
            raise
        report.fail(Problem.of(error))
    return 1 if report.has_errors else 0


def _dispatch(words: list[str], report: Report) -> None:
    # Any abbreviation that worked once would have to work for ever.
    parser = _Parser(
        "shardaudio",
        description="Make, inspect and check shards of audio.",
        epilog="Exit status: 0 when all is well, 1 for bad data, 2 for bad usage.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"shardaudio {__version__}")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"._{name}", __name__)
            command.description = module.__doc__
            module.add_arguments(command)
    if not words:
        parser.print_help(sys.stderr)
    # argparse takes an unknown --option=JSON with a space in it for a URL, which errors repeat.
    args = parser.parse_args([part for word in words for part in _split_json(word)])
    module.run(args, report)


def _split_json(word: str) -> list[str]:
    return word.split("=", 1) if re.match(r"--[\w-]+=\{", word) else [word]


def _show_warning(message: object, *details: object, **named: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)
