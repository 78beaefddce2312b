"""Stages that are not ours: webdataset's filters, and whatever a user wrote."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from webdataset.filters import FilterFunction

from ..engine._stage import Context, Stage
from ._flat_map import FlatMap

Invoke: TypeAlias = Callable[..., Iterable[Any]]
"""webdataset's `DataPipeline.invoke`, which runs a source or a stage of any kind."""


def name_of(stage: object) -> str:
    """Never its repr, which may hold arguments, and so credentials."""
    inner = stage.f if isinstance(stage, FilterFunction) else getattr(stage, "func", stage)
    name = getattr(inner, "__name__", None)
    return (name if isinstance(name, str) else type(inner).__name__).lstrip("_")


class Foreign(Stage):
    """One that maps each input to at most one output."""

    def __init__(self, stage: Any, invoke: Invoke) -> None:
        self._stage = stage
        self._invoke = invoke

    def describe(self) -> str:
        return name_of(self._stage)

    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        return iter(self._invoke(_counting_skips(self._stage, context), inputs))


class ForeignFlatMap(FlatMap):
    """One that makes any number of outputs of each input, from that input alone."""

    def __init__(self, stage: Any, invoke: Invoke) -> None:
        self._foreign = Foreign(stage, invoke)

    def describe(self) -> str:
        return self._foreign.describe()

    def outputs(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        return self._foreign.apply(inputs, context)


class Opaque(Foreign):
    """One of which nothing is known. It may hold values, so a resume replays the pass."""

    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        return _follow_ids(super().apply(inputs, context), context)


def _counting_skips(stage: Any, context: Context) -> Any:
    """The same stage, with its error handler, if it was given one, made to count."""
    if not isinstance(stage, FilterFunction):
        return stage
    try:
        call = inspect.signature(stage.f).bind(None, *stage.args, **stage.kw)
    except (TypeError, ValueError):
        return stage
    if not callable(call.arguments.get("handler")):
        return stage
    call.arguments["handler"] = functools.partial(context.handle, call.arguments["handler"])
    return FilterFunction(stage.f, *call.args[1:], **call.kwargs)


def _follow_ids(outputs: Iterable[Any], context: Context) -> Iterator[Any]:
    """An output belongs to the last input pulled.

    Such ids keep random draws apart. Nothing can be recalled by them.
    """
    last_id, input_id, number = None, context.current_id, 0
    for value in outputs:
        if context.current_id is last_id:  # No input was taken since the last output.
            number += 1
        else:
            input_id, number = context.current_id, 0
        last_id = context.current_id = input_id, number
        yield value
        context.current_id = last_id
