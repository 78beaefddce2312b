"""What a row's columns mean: above all, which of them name its clip."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..audio._probe import has_audio_extension


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Spelled as `plain` gives them, and the best first.
_FILES = _words(
    """audiofilepath audiopath audiofile audiofilename wavpath wavfile wavfilename filepath
    filename fname path file audio wav flac mp3"""
)
_RECORDINGS = ("recordingid",)
_IDS = _words("key id uttid utteranceid utt sid segmentid cutid clipid audioid fileid sampleid")
_LAST_RESORTS = _words("clip clipname recording name utterance uid trackid songid soundid")
NAMING = frozenset(_FILES + _RECORDINGS + _IDS + _LAST_RESORTS)
WORDING = frozenset(
    _words(
        """text sentence transcript transcription caption label labels speaker speakerid clientid
        language"""
    )
)
_TIME = re.compile(
    r"(offset|onset|duration|start|end|stop|begin)(?:time)?(s|secs?|seconds|ms|milliseconds)?"
)


def plain(column: str) -> str:
    """Without case, spaces and punctuation: `Audio file-path` is `audio_filepath`."""
    return re.sub(r"[\W_]", "", column.casefold())


def is_time(column: str) -> bool:
    return bool(_TIME.fullmatch(plain(column)))


def is_audio_file(value: object) -> bool:
    return isinstance(value, str) and "." in value and has_audio_extension(value.strip())


def name_in(value: object) -> str:
    """A cell as the name of a clip, or "" if it is none."""
    if isinstance(value, dict):  # as Hugging Face's datasets and SpeechBrain write audio
        value = value.get("path") or value.get("file")
    if isinstance(value, str):
        return value.strip()
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return str(int(value)) if is_whole else ""  # type: ignore[call-overload]


class Columns(NamedTuple):
    names: tuple[str, ...]
    """All that name the clip: files, recordings, ids, then a last resort."""
    files: tuple[str, ...]
    sources: tuple[str, ...]
    """The files and the recordings."""
    ids: tuple[str, ...]
    times: tuple[str, ...]
    names_recording: bool
    """It has a `recording_id` and no file, as Lhotse's supervisions do."""
    is_chosen: bool
    """The user has said which column names the clip."""

    def convert_times(self, values: dict[str, Any]) -> None:
        """JSON may hold numbers as text."""
        for column in self.times:
            if isinstance(values[column], str):
                with contextlib.suppress(ValueError):
                    values[column] = float(values[column])


def columns_of(values: Mapping[str, Any], on: str | None = None) -> Columns:
    columns = _by_name(tuple(values), on)
    if columns.files or on is not None:
        return columns
    evident = [column for column, value in values.items() if is_audio_file(value)]
    if len(evident) != 1 or evident[0] in columns.names:
        return columns
    (file,) = evident
    names, sources = (file, *columns.names), (file, *columns.sources)
    return columns._replace(names=names, files=(file,), sources=sources)


@functools.lru_cache(256)
def _by_name(header: tuple[str, ...], on: str | None) -> Columns:
    def among(known: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(column for name in known for column in header if plain(column) == name)

    files, recordings, ids = among(_FILES), among(_RECORDINGS), among(_IDS)
    names = files + recordings + ids
    if not names or [plain(column) for column in names] == ["id"]:  # It may only count the rows.
        names += among(_LAST_RESORTS)[:1]
    if on is not None:
        same = (column for column in header if plain(column) == plain(on))
        names = (on,) if on in header else tuple(same)[:1]
    sources = tuple(column for column in files + recordings if column in names)
    times = tuple(filter(is_time, header))
    names_recording = bool(sources) and not files
    return Columns(names, files, sources, ids, times, names_recording, on is not None)


class AnyCase(dict[str, Any]):
    """A row whose header had capitals or spaces. Its columns answer to any spelling."""

    def __getitem__(self, column: str) -> Any:
        return super().__getitem__(self._spelling(column))

    def __contains__(self, column: object) -> bool:
        return super().__contains__(self._spelling(column))

    def get(self, column: str, default: Any = None) -> Any:
        return super().get(self._spelling(column), default)

    def _spelling(self, column: Any) -> Any:
        if not isinstance(column, str) or super().__contains__(column):
            return column
        same = [name for name in self if isinstance(name, str) and plain(name) == plain(column)]
        return same[0] if len(same) == 1 else column.lower()


class Unheaded(dict[str, Any]):
    """A row of a table without a header, whose `id` and `text` may stand in any place."""

    def with_positions(self) -> dict[str, Any]:
        """From the third on, each column also goes by its position."""
        return self | {f"column{n}": value for n, value in enumerate(self.values(), 1) if n > 2}
