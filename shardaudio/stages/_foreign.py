"""Stages that are not ours: webdataset's filters, and whatever a user wrote."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from webdataset.filters import FilterFunction

from ..engine._stage import Context, Run, Stage

Invoke: TypeAlias = Callable[..., Iterable[Any]]
"""webdataset's `DataPipeline.invoke`, which runs a source or a stage of any kind."""


def name_of(stage: object) -> str:
    """Never its repr, which may hold arguments, and so credentials."""
    inner = stage.f if isinstance(stage, FilterFunction) else getattr(stage, "func", stage)
    name = getattr(inner, "__name__", None)
    return (name if isinstance(name, str) else type(inner).__name__).lstrip("_")


class Foreign(Stage):
    """As it stands, a stage that maps one input to at most one output."""

    def __init__(self, stage: Any, invoke: Invoke) -> None:
        self._stage = stage
        self._invoke = invoke

    def describe(self) -> str:
        return name_of(self._stage)

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        return iter(self._invoke(_counting_skips(self._stage, context.run), source))


class Opaque(Foreign):
    is_opaque = True

    def apply(self, source: Iterator[Any], context: Context) -> Iterator[Any]:
        return _follow_ids(super().apply(source, context), context.run)


def _counting_skips(stage: Any, run: Run) -> Any:
    """The same stage, with its error handler, if it was given one, made to count."""
    if not isinstance(stage, FilterFunction):
        return stage
    try:
        call = inspect.signature(stage.f).bind(None, *stage.args, **stage.kw)
    except (TypeError, ValueError):
        return stage
    if not callable(call.arguments.get("handler")):
        return stage
    call.arguments["handler"] = functools.partial(run.handle, call.arguments["handler"])
    return FilterFunction(stage.f, *call.args[1:], **call.kwargs)


def _follow_ids(outputs: Iterable[Any], run: Run) -> Iterator[Any]:
    """An output belongs to the last input pulled.

    Such ids keep random draws apart. Nothing can be recalled by them.
    """
    given, parent, number = None, run.current, 0
    for value in outputs:
        parent, number = (parent, number + 1) if run.current is given else (run.current, 0)
        given = run.current = parent, number
        yield value
        run.current = given
