"""Lets a message name an option as its reader would type it: `overwrite=True`, or `--overwrite`."""

from __future__ import annotations

_is_for_command = False


def spell(in_python: str, in_command: str) -> str:
    """Choose the words that suit the reader. Call it as the message is made, not at import."""
    return in_command if _is_for_command else in_python


def is_for_command() -> bool:
    return _is_for_command


def set_for_command(is_for_command: bool) -> None:
    """Say whether the `shardaudio` command is running. It holds for every thread."""
    global _is_for_command
    _is_for_command = is_for_command
