"""All that the command prints. Text from shards reaches the terminal escaped."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from .._problems import Problem
from .._progress import ProgressBar

_SHOWN_OF_A_KIND = {"warning": 10, "error": 100}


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
        self.progress = ProgressBar()
        self.problems_are_output = False
        """Then every error is shown. Otherwise problems go to standard error."""
        self._counts: Counter[tuple[str, str]] = Counter()
        self._is_listing = self._has_items = False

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
            group = problem.severity, problem.kind
            if problem.severity == "warning" or not self.problems_are_output:
                self._counts[group] += 1
            if self._counts[group] <= _SHOWN_OF_A_KIND[problem.severity]:
                self._say(str(problem))

    def start_list(self, name: str) -> None:
        """For a list that may be too long to hold. Its items are printed as they come."""
        if self.as_json:
            sys.stdout.write(f"{{{json.dumps(name)}: [")
            self._is_listing = True

    def item(self, value: object) -> None:
        separator = ", " if self._has_items else ""
        sys.stdout.write(separator + json.dumps(value))
        self._has_items = True

    def finish(self, fields: dict[str, Any], lines: Iterable[str] = ()) -> None:
        """Print the result: `fields` and all problems as JSON, or else `lines`."""
        self.progress.close()
        for (severity, kind), count in self._counts.items():
            if (more := count - _SHOWN_OF_A_KIND[severity]) > 0:
                self._say(f"{severity}: {more:,} more {kind!r}; --json lists all.")
        for line in lines:
            self.line(line)
        if self.as_json:
            problems = [problem._asdict() for problem in self.problems]
            text = json.dumps({"ok": not self.has_errors, **fields, "problems": problems})
            if self._is_listing:  # `start_list` has opened the object, and a list in it.
                text = "], " + text.removeprefix("{")
            sys.stdout.write(f"{text}\n")

    def fail(self, problem: Problem) -> None:
        """Finish with the problem that has ended the command."""
        self.problems_are_output = False
        self.problems.append(problem)
        self._say(str(problem))
        self.finish({})

    def _say(self, text: str) -> None:
        stream = sys.stdout if self.problems_are_output and not self.as_json else sys.stderr
        with self.progress.paused():
            stream.write(f"{printable(text)}\n")
