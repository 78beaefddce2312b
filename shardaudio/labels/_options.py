"""What the user has said about a label file, where the file itself does not say it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ._cuts import Roles, roles_named

ColumnsArgument: TypeAlias = Sequence[str] | Mapping[str, str] | None
SegmentsArgument: TypeAlias = Sequence[str] | Mapping[str, str | None] | Literal[False] | None


class Reading(NamedTuple):
    on: str | None = None
    delimiter: str | None = None
    columns: tuple[str, ...] = ()
    """The names of all columns, for a table without a header."""
    renames: tuple[tuple[str, str], ...] = ()
    segments: Roles = ()

    @classmethod
    def of(
        cls,
        on: str | None = None,
        delimiter: str | None = None,
        columns: ColumnsArgument = None,
        segments: SegmentsArgument = None,
    ) -> Reading:
        if on is not None and not isinstance(on, str):
            raise TypeError(f"on must be the name of a column, or None, not {on!r}")
        is_character = isinstance(delimiter, str) and len(delimiter) == 1
        if delimiter is not None and (not is_character or delimiter in '"\r\n'):
            raise ValueError(f"delimiter must be one character, such as ',', not {delimiter!r}")
        roles = roles_named(segments)
        if isinstance(columns, Mapping):
            _check_names(list(columns))
            _check_names(list(columns.values()))
            return cls(on, delimiter, (), tuple(columns.items()), roles)
        if columns is not None:
            _check_names(columns)
        return cls(on, delimiter, tuple(columns or ()), (), roles)


def _check_names(names: object) -> None:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            "columns must be a list of names, such as ['id', 'text'], or a dict from old names "
            f"to new ones, not {names!r}"
        )
    if not names or len({name.lower() for name in names}) < len(names):
        raise ValueError(f"columns must name each column once, not {names!r}")
