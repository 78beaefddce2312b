"""One pass of a pipeline in one lane: the chain of its stages, and what they remember."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import GeneratorType
from typing import Any

from ._deal import FINISHED, Deal, OldLanes, cannot_redeal
from ._foreign import Invoke, name_of
from ._head import Head, head_length, redeal_head
from ._ids import Id
from ._memory import Memory
from ._read import ReadShards, open_work
from ._resumable import Corpus, CountsEpochs, Outline, Source, is_resumable
from ._scope import Scope
from ._snapshot import Snapshot
from ._stage import Context, Recall, Run


def outline(stages: Sequence[Any]) -> Outline:
    source, length = stages[0], head_length(stages)
    result = source._outline() if is_resumable(source) else Outline([(name_of(source), False)])
    if length:
        result.replayed, result.can_recall = [], True
    elif not is_resumable(source):
        result.replayed, result.can_recall = [name_of(source)], False
    if isinstance(getattr(source, "urls", None), list):
        reader = next((stage for stage in stages if isinstance(stage, ReadShards)), None)
        result.corpora.append(Corpus(source.urls, reader and reader._access.storage_options))
    result.counting += [stage for stage in stages if isinstance(stage, CountsEpochs)]
    for index, stage in enumerate(stages[1:], 1):
        in_body = index >= length
        result.stages.append((stage.describe(), in_body and stage.is_adjustable))
        result.drops_rest |= bool(stage.drops_rest)
        if in_body and (stage.is_opaque or (stage.holds and not result.can_recall)):
            result.replayed = result.replayed or [stage.describe()]
            result.can_recall = False
    return result


def _is_replayed(stages: Sequence[Any]) -> bool:
    """Whether the pass as a whole is. An inner pipeline may be, without costing the outer."""
    length = head_length(stages)
    body = stages[max(length, 1) :]
    if any(stage.is_opaque for stage in body) or not (length or is_resumable(stages[0])):
        return True
    return not length and any(stage.holds for stage in body) and not stages[0]._outline().can_recall


def _bears_reading(source: Any, run: Run) -> bool:
    """Where no epoch is set, an inner pipeline may count each pass that it begins."""
    inner: Outline = source._outline()
    return inner.can_recall and not (inner.counting and run.scope.epoch is None)


class Pass:
    def __init__(self, stages: Sequence[Any], run: Run, invoke: Invoke, saved: Snapshot) -> None:
        self.run = run
        self._is_replayed = _is_replayed(stages)
        self._given = [0]
        if self._is_replayed:
            self._given[0], saved = saved["given"] if saved else 0, None
        length = head_length(stages)
        self._source, values, self.recall = _open_source(stages, run, invoke, saved)
        self._memories: dict[str, Memory] = {}
        self._chain = [values]
        may_read_ahead = not self._is_replayed and (length > 0 or _bears_reading(stages[0], run))
        for index, stage in list(enumerate(stages))[max(length, 1) :]:
            memory = Memory(saved and saved["stages"].get(str(index)))
            before, after = stages[:index], stages[index + 1 :]
            context = Context(run, before, after, memory, self.recall, may_read_ahead)
            if stage.remembers:
                self._memories[str(index)] = memory
                values = _inputs(values, context)
            values = stage.apply(values, context)
            self._chain.append(values)
            self.recall = functools.partial(stage.recall, context)
        self.values = _replay(values, self._given) if self._is_replayed else values

    def close(self) -> None:
        """An error's traceback may hold the stages for long. They let go of their shards now."""
        for values in reversed(self._chain):
            if isinstance(values, GeneratorType):
                with contextlib.suppress(ValueError):  # A user's thread is running it.
                    values.close()

    def settle(self) -> None:
        if isinstance(self._source, Head):
            self._source.settle()

    def snapshot(self, as_patch: bool) -> Snapshot:
        if self._is_replayed or self._source is None:
            return {"given": self._given[0]}
        stages = {name: memory.snapshot(as_patch) for name, memory in self._memories.items()}
        return {"source": self._source.snapshot(as_patch), "stages": stages}


def _open_source(
    stages: Sequence[Any], run: Run, invoke: Invoke, saved: Snapshot
) -> tuple[Head | Source | None, Iterator[Any], Recall]:
    saved = saved and saved["source"]
    if head_length(stages):
        head = Head(stages, run, invoke, saved)
        return head, head.values(), head.recall
    scope = replace(run.scope, split_later=Context(run, (), stages[1:]).splits_later())
    if not is_resumable(stages[0]):
        return None, run.feed(enumerate(scope.iterate(lambda: invoke(stages[0])))), iter
    source = stages[0]._start(scope, saved)
    values = run.feed((source.current, value) for value in source)
    return source, values, lambda ids: run.feed(source.recall(ids))


def _inputs(values: Iterator[Any], context: Context) -> Iterator[Any]:
    memory = context.memory
    if memory.is_drained:
        return iter(())
    backlog = _backlog(context) if memory.backlog else ()
    return itertools.chain(backlog, values, _note_end(memory))


def _backlog(context: Context) -> Iterator[Any]:
    backlog = context.memory.backlog
    for value in context.recall_inputs(backlog.ids[::-1]):
        while backlog.take()[0] != context.run.current:
            pass  # One that could not be made again.
        yield value
    backlog.replace()


def _note_end(memory: Memory) -> Iterator[Any]:
    memory.is_drained = True
    yield from ()


def _replay(values: Iterator[Any], given: list[int]) -> Iterator[Any]:
    for given[0], value in itertools.islice(enumerate(values, 1), given[0], None):  # noqa: B020
        yield value


def redeal_pass(stages: Sequence[Any], scope: Scope, olds: OldLanes, deal: Deal) -> list[Snapshot]:
    """Each stage's held inputs are pooled and dealt to the same stage of the new lanes."""
    if all(old is None for old in olds.values()):
        return [None for _ in deal.hands]
    if _is_replayed(stages):
        raise cannot_redeal(
            f"what {outline(stages).replayed[0]} holds is not known. If it keeps nothing from "
            "one input to the next, wrap it in shardaudio.stateless, before the loader"
        )
    olds, length = dict(olds), head_length(stages)
    news: list[dict[str, Snapshot]] = [{} for _ in deal.hands]
    begun: list[Id] = []
    for index, stage in reversed(list(enumerate(stages))[max(length, 1) :]):
        if not stage.remembers:
            continue
        memories = {
            lane: old["stages"].get(str(index)) or {}
            for lane, old in olds.items()
            if isinstance(old, dict)
        }
        olds.update({lane: FINISHED for lane, it in memories.items() if it.get("is_drained")})
        if index == length and isinstance(stage, ReadShards):
            begun = [work for it in memories.values() for work in open_work(it.get("notes", {}))]
        for new, memory in zip(news, stage.redeal(list(memories.values()), deal), strict=True):
            new[str(index)] = memory
    sources = {lane: old["source"] if isinstance(old, dict) else old for lane, old in olds.items()}
    if length:
        dealt = redeal_head(stages, scope, sources, begun, deal)
    else:
        dealt = stages[0]._redeal(scope, sources, deal)
    return [{"source": source, "stages": new} for source, new in zip(dealt, news, strict=True)]
