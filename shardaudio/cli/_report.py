"""All that the command prints. Text from shards reaches the terminal escaped."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import AudioError, SampleError, ShardAudioError, ShardError, StorageError
from ._progress import Progress

_SHOWN_OF_A_KIND = {"warning": 10, "error": 100}
_KINDS = {StorageError: "storage", ShardError: "shard", AudioError: "audio", SampleError: "sample"}
# The library's errors name Python arguments.
_FLAGS = {
    r"keys=['\"]last-dot['\"]": "--keys last-dot",
    r"index_dir= or SHARDAUDIO_INDEX_DIR, without index_beside=": "--index-dir",
    r"\bstorage_options\b=?": "--storage-options",
    r"\boverwrite=True": "--overwrite",
    r"shardaudio\.limits\(\w+=\.\.\.\) or ": "the variable ",
    r", or give decode\(\) a handler for it": "",
}


class UsageError(Exception):
    pass


class Problem(NamedTuple):
    kind: str
    message: str
    """The cause, and then the fix."""
    shard: str | None = None
    member: str | None = None
    severity: str = "error"

    @classmethod
    def of(cls, error: Exception, shard: str | None = None, member: str | None = None) -> Problem:
        if not isinstance(error, ShardAudioError):
            from ..storage._redact import redact_text

            cause = redact_text(f"{type(error).__name__}: {error}")
            advice = (
                "If that does not explain it, set SHARDAUDIO_TRACEBACK=1 and report the output."
            )
            return cls("other", f"{cause.rstrip('.')}. {advice}", shard, member)
        kind = next((name for known, name in _KINDS.items() if isinstance(error, known)), "other")
        message = " ".join(map(str, error.args))
        for argument, flag in _FLAGS.items():
            message = re.sub(argument, flag, message)
        return cls(kind, message, error.url or shard, error.member or member)

    def __str__(self) -> str:
        member = None if self.member is None else f"member {self.member!r}"
        place = ", ".join(part for part in (self.shard, member) if part)
        return f"{self.severity}: {place}{': ' * bool(place)}{self.message}"


def warning(kind: str, message: str, shard: str | None, member: str | None = None) -> Problem:
    return Problem(kind, message, shard, member, "warning")


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:,.0f} {unit}"


class Report:
    """Standard output gets text, or else one JSON object on one line."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.problems: list[Problem] = []
        self.progress = Progress()
        self.problems_are_output = False
        """Then every error is shown. Otherwise problems go to standard error."""
        self._counts: Counter[tuple[str, str]] = Counter()
        self._items: int | None = None

    @property
    def has_errors(self) -> bool:
        return any(problem.severity == "error" for problem in self.problems)

    def line(self, *cells: str) -> None:
        if not self.as_json:
            sys.stdout.write("\t".join(map(printable, cells)) + "\n")

    def add(self, problems: Iterable[Problem]) -> None:
        """Printed at once, so that they outlast a job that is ended."""
        for problem in problems:
            self.problems.append(problem)
            sort = problem.severity, problem.kind
            self._counts[sort] += problem.severity == "warning" or not self.problems_are_output
            if self._counts[sort] <= _SHOWN_OF_A_KIND[problem.severity]:
                self._say(str(problem))

    def start_list(self, name: str) -> None:
        """For a list that may be too long to hold. Its items are printed as they come."""
        if self.as_json:
            sys.stdout.write(f"{{{json.dumps(name)}: [")
            self._items = 0

    def item(self, value: object) -> None:
        sys.stdout.write(", " * bool(self._items) + json.dumps(value))
        self._items = 1

    def finish(self, fields: dict[str, Any], lines: Iterable[str] = ()) -> None:
        self.progress.close()
        for (severity, kind), count in self._counts.items():
            if (more := count - _SHOWN_OF_A_KIND[severity]) > 0:
                self._say(f"{severity}: {more:,} more {kind!r}; --json lists all.")
        for line in lines:
            self.line(line)
        if self.as_json:
            problems = [problem._asdict() for problem in self.problems]
            text = json.dumps({"ok": not self.has_errors, **fields, "problems": problems})
            sys.stdout.write(f"{text}\n" if self._items is None else f"], {text[1:]}\n")

    def fail(self, problem: Problem) -> None:
        self.problems_are_output = False
        self.problems.append(problem)
        self._say(str(problem))
        self.finish({})

    def _say(self, text: str) -> None:
        stream = sys.stdout if self.problems_are_output and not self.as_json else sys.stderr
        with self.progress.paused():
            stream.write(f"{printable(text)}\n")
