"""Checks of the arguments that several layers take. None passes, unless one is required."""

from __future__ import annotations

import math
import numbers


def check_seconds(name: str, value: float | None, is_required: bool = False) -> None:
    is_checked = is_required or value is not None
    if is_checked and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
        or_none = "" if is_required else " or None"
        raise ValueError(f"{name} must be a positive number of seconds{or_none}, not {value!r}")


def check_count(name: str, value: int | None, is_required: bool = False) -> None:
    is_checked = is_required or value is not None
    if is_checked and not (isinstance(value, numbers.Integral) and value > 0):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
