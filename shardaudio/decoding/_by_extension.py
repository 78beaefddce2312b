"""Decoders by extension: webdataset's table, but it unpickles only when asked to."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import webdataset
from torch.torch_version import TorchVersion
from webdataset import autodecode

from .._limits import check_unpacked
from ..errors import ShardError
from ..formats._compression import gunzip
from ..formats._text import decode_text, parse_json

_STOCK = dict(autodecode.decoders)
_SAFE_TORCH = "2.10"
_NEEDS_PICKLE = (
    "it needs unpickling, which can run any code. If you trust the shard, pass allow_pickle=True "
    "to decode(); if not, leave the member out with select_files"
)


class PickleRefusedError(ValueError):
    pass


def _decode_json(data: bytes) -> Any:
    return parse_json(decode_text(data))


def _decode_integer(data: bytes) -> int:
    return int(decode_text(data))


def refuse_pickle(data: object) -> Any:
    raise PickleRefusedError(_NEEDS_PICKLE)


def torch_loads(data: bytes) -> Any:
    """Load a `.pth` member with `weights_only`, which runs no code from torch 2.10 on.

    Args:
        data: The bytes that `torch.save` wrote.

    Returns:
        The saved value, with its tensors on the CPU.
    """
    if webdataset.utils.enforce_security:
        return autodecode.torch_loads(data)  # which refuses, in webdataset's words
    if TorchVersion(torch.__version__) < _SAFE_TORCH:
        raise PickleRefusedError(
            f"torch {torch.__version__} has published flaws by which a .pth file runs code, even "
            f"with weights_only. Upgrade to torch {_SAFE_TORCH} or, if you trust the shard, pass "
            "allow_pickle=True to decode()"
        )
    try:
        return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
    except Exception as error:
        if "weights_only" in str(error):
            raise PickleRefusedError(f"it is damaged, or {_NEEDS_PICKLE}") from error
        raise


def _load_numpy(data: bytes, allow_pickle: bool = False) -> Any:
    loaded = np.load(io.BytesIO(data), allow_pickle=allow_pickle)
    if not isinstance(loaded, np.lib.npyio.NpzFile):
        return loaded
    with zipfile.ZipFile(io.BytesIO(data)) as arrays:
        check_unpacked(sum(array.file_size for array in arrays.infolist()), len(data), ShardError)
    return dict(loaded)


def _load_trusted_numpy(data: bytes) -> Any:
    return _load_numpy(data, allow_pickle=not webdataset.utils.enforce_security)


def _load_trusted_torch(data: bytes) -> Any:
    if webdataset.utils.enforce_security:
        return autodecode.torch_loads(data)
    return torch.load(io.BytesIO(data), weights_only=False, map_location="cpu")


_Table = dict[str, Callable[[bytes], Any]]
_TEXT: _Table = {
    **dict.fromkeys(("txt", "text", "transcript"), decode_text),
    **dict.fromkeys(("json", "jsn"), _decode_json),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), _decode_integer),
}
_SAFE: _Table = {
    **_TEXT,
    **dict.fromkeys(("pkl", "pickle", "pyd"), refuse_pickle),
    "npz": _load_numpy,
    "pth": torch_loads,
}
_TRUSTING: _Table = {
    **_TEXT,
    **dict.fromkeys(("npy", "npz"), _load_trusted_numpy),
    "pth": _load_trusted_torch,
}


def _decode(key: str, data: bytes, replacements: _Table) -> Any:
    extension = key.rpartition(".")[2]
    decoder = autodecode.decoders.get(extension)
    if decoder is None:
        return None
    is_stock = decoder is _STOCK.get(extension)  # Programs add to webdataset's table, and edit it.
    return (replacements.get(extension, decoder) if is_stock else decoder)(data)


def gzfilter(key: str, data: bytes) -> Any:
    return autodecode.Continue(key[:-3], gunzip(data)) if key.endswith(".gz") else None


def pre_handlers() -> list[Callable[[str, bytes], Any]]:
    """webdataset's, with a `.gz` filter that keeps within the limits."""
    stock = autodecode.default_pre_handlers
    return [gzfilter if handler is autodecode.gzfilter else handler for handler in stock]


def basichandlers(key: str, data: bytes) -> Any:
    """A decode handler for json, txt, cls, npy, npz, pth and the like. It refuses pickles.

    Args:
        key: The member's extension, such as ".json".
        data: Its bytes.

    Returns:
        The decoded value, or None for an extension that it does not know.
    """
    return _decode(key, data, _SAFE)


def trusting_handlers(key: str, data: bytes) -> Any:
    return _decode(key, data, _TRUSTING)
