"""Lets lambdas and closures reach workers that are spawned, where pickle alone refuses them."""

from __future__ import annotations

import copy
import ctypes
import io
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from typing import Any

import cloudpickle
import torch

from .._limits import limits
from ._epoch import SharedNumbers

# Shared memory, locks and the like. Only the outer pickler, multiprocessing's, can pass them on.
_SHARED = (torch.Tensor, SharedNumbers, ctypes.Array, ctypes._SimpleCData, ctypes.Structure)

# The ids of the objects whose state is being pickled. A stage may refer back to its pipeline.
_owners: ContextVar[frozenset[int]] = ContextVar("shardaudio_owners", default=frozenset())


def _dump(base: type[Any], value: object, outside: list[object]) -> bytes:
    owners = _owners.get()

    class Pickler(base):
        def persistent_id(self, item: object) -> int | None:
            is_shared = isinstance(item, _SHARED) or str(type(item).__module__).startswith(
                "multiprocessing."
            )
            if not is_shared and id(item) not in owners:
                return None
            outside.append(item)
            return len(outside) - 1

    buffer = io.BytesIO()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _load(payloads: list[bytes], outside: list[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return outside[index]

    try:
        return Unpickler(io.BytesIO(payloads[0])).load()
    except AttributeError:
        if len(payloads) == 1:
            raise
        return _load(payloads[1:], outside)


def _arrive(parents_limits: dict[str, int], payloads: list[bytes], outside: list[object]) -> Any:
    limits(**parents_limits)
    return _load(payloads, outside)


class _Packed:
    """Unpickles as the value itself."""

    def __init__(self, value: Any, owner: object) -> None:
        self.value = value
        self._owner = owner

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.value, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain pickle comes first, so that a worker uses its own module's functions and globals.

        A name in `__main__` may be missing there, as in a notebook, so a copy then goes along.
        """
        payloads: list[bytes] = []
        outside: list[object] = []
        token = _owners.set(_owners.get() | {id(self._owner)})
        try:
            for pickler in (pickle.Pickler, cloudpickle.Pickler):
                try:
                    payloads.append(_dump(pickler, self.value, outside))
                except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
                    if pickler is cloudpickle.Pickler and not payloads:
                        raise
                if payloads and b"__main__" not in payloads[0]:
                    break
        finally:
            _owners.reset(token)
        return _arrive, (limits() if get_spawning_popen() else {}, payloads, outside)


class PicklesClosures:
    """A base for objects that hold users' functions."""

    def __getstate__(self) -> Any:
        return _Packed(self._pickled_state(), self)

    def __setstate__(self, state: Any) -> None:
        # copy.copy hands the state over without pickling it.
        self.__dict__.update(state.value if isinstance(state, _Packed) else state)

    def _pickled_state(self) -> dict[str, Any]:
        return dict(self.__dict__)


class PortableFunction(PicklesClosures):
    """For a function that another library's object will hold."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kw: Any) -> Any:
        return self.__wrapped__(*args, **kw)


def portable(value: Any) -> Any:
    return PortableFunction(value) if callable(value) else value
