"""The envelope of a saved state: its format, its checksum, and what it was made for."""

from __future__ import annotations

import hashlib
import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ..engine._ids import as_text
from ..engine._scope import VERSION
from ..errors import StateError
from ..runner._source import PipelineSignature, StageSignature
from ._fingerprint import difference


def _checksum(state: Mapping[str, Any]) -> str:
    body = {name: value for name, value in state.items() if name != "checksum"}
    return hashlib.blake2b(json.dumps(body, sort_keys=True).encode(), digest_size=16).hexdigest()


def seal(format: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that shares nothing with the running pipeline, and is the same after JSON."""
    state: dict[str, Any] = json.loads(as_text({"format": format, "version": VERSION, **fields}))
    return state | {"checksum": _checksum(state)}


def unseal(format: str, state: object) -> dict[str, Any]:
    if not isinstance(state, Mapping) or not _is(state.get("format"), format):
        raise StateError(
            f"This {type(state).__name__} is damaged, or no state of the format {format!r}. Pass "
            "what state_dict() returned, unchanged."
        )
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise StateError(
            f"The state has version {version}, and this shardaudio reads up to {VERSION}. "
            "Upgrade shardaudio."
        )
    try:
        is_sound = _is(state.get("checksum"), _checksum(state))
    except (TypeError, ValueError, RecursionError):
        is_sound = False
    if not is_sound:
        raise StateError(
            "The state is damaged: its checksum does not match. Load an earlier checkpoint, and "
            "store states unchanged, as JSON or with torch.save. On several ranks, "
            "torch.distributed.checkpoint mixes their states unless the loader has "
            "gather_state=True."
        )
    copy: dict[str, Any] = json.loads(json.dumps(dict(state)))
    return copy


def _is(value: object, text: str) -> bool:
    return isinstance(value, str) and value == text


def check_fit(
    state: Mapping[str, Any],
    signature: PipelineSignature,
    shards: Sequence[dict[str, Any]],
    may_adjust: bool,
) -> None:
    nothing = StageSignature("nothing")
    for saved, ours in itertools.zip_longest(state["stages"], signature.stages):
        text, is_adjustable = ours or nothing
        is_alike = saved is not None and saved.partition("(")[0] == text.partition("(")[0]
        if saved != text and not (is_alike and is_adjustable and may_adjust):
            raise StateError(
                f"The state was made for other stages or settings: it had {saved or 'nothing'} "
                f"where this pipeline has {text}. Build the pipeline as it was, or start without "
                "the state."
            )
    for saved, own in zip(state["shards"], shards, strict=False):
        if problem := difference(saved, own):
            raise StateError(
                f"The state was made for other shards: {problem}. Give the shards that it was "
                "made for, wherever they now lie, or start without the state."
            )


def refuse_inexact() -> StateError:
    return StateError(
        "The state cannot be resumed exactly: a loader within this one had a position or an order "
        "of its own, which no state holds. Read the inner loaders' datasets directly, or use "
        "shardaudio.WebLoader for all of them and give steps= only to the outermost."
    )


def warn_of_replay(signature: PipelineSignature) -> None:
    if signature.replayed:
        warnings.warn(
            f"What the stage {signature.replayed[0]} holds cannot be saved, so resume replays the "
            "epoch up to the saved step. That is slow, and exact only if the stage is "
            "deterministic. If it keeps nothing from one input to the next, wrap it in "
            "shardaudio.stateless, before the loader.",
            stacklevel=3,
        )
