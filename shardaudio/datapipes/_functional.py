"""The functional forms, such as `.load_from_tar()`.

torch's registry takes a name only once, so using it would make torchdata 0.9 fail to import after
us. These are methods of `IterDataPipe` instead. A chain with none of our pipes in it still gets
what the registry has, so other libraries' programs do not change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes import iter as stock

from ..engine._closures import portable

# torch's own forms that take a user's function.
_TAKE_FUNCTIONS = ("collate", "demux", "filter", "groupby", "map")


class IterableWrapper(stock.IterableWrapper):  # type: ignore[type-arg]
    """Makes a pipe. It is torch's `IterableWrapper`, and the methods chained after it are ours.

    Args:
        iterable: The items.
        deepcopy: Give a copy of them in each pass.

    Yields:
        Each item.
    """


class Mapper(stock.Mapper):  # type: ignore[type-arg]
    """Applies a function. It is torch's `Mapper`, and takes a lambda or closure under spawn too.

    Args:
        datapipe: Gives the items.
        fn: The function.
        input_col: The index or key of the part of an item to pass, or several. None for all.
        output_col: Where to put the result. None puts it in the input's place.

    Yields:
        Each item, after the function.
    """

    def __init__(
        self, datapipe: Any, fn: Callable[..., Any], input_col: Any = None, output_col: Any = None
    ) -> None:
        super().__init__(datapipe, portable(fn), input_col, output_col)


def _has_pipe_of_ours(pipe: Any) -> bool:
    seen, waiting = set(), [pipe]
    while waiting:
        item = waiting.pop()
        if isinstance(item, IterDataPipe) and id(item) not in seen:
            if any(base.__module__.startswith(f"{__package__}.") for base in type(item).__mro__):
                return True
            seen.add(id(item))
            for value in vars(item).values():
                waiting.extend(value[:64] if isinstance(value, tuple | list) else [value])
    return False


def _method(name: str, ours: type | None) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kw: Any) -> Any:
        registered = IterDataPipe.functions.get(name)
        if registered is not None and not _has_pipe_of_ours(self):
            return registered(self, *args, **kw)
        if ours is not None:
            return ours(self, *args, **kw)
        wrapped = {key: portable(value) for key, value in kw.items()}
        return IterDataPipe.functions[name](self, *map(portable, args), **wrapped)

    description = (ours or IterDataPipe.functions[name]).__doc__ or ""
    method.__name__ = name
    method.__doc__ = f"{description}\n\n`args` and `kw` are the arguments after the pipe itself."
    return method


def install(**pipes: type) -> None:
    for name in (*pipes, *_TAKE_FUNCTIONS):
        setattr(IterDataPipe, name, _method(name, pipes.get(name)))
