"""The part of its recording that a row states: a span of time, some channels, or both."""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._wording import spell
from ..errors import LabelError
from ..storage._redact import without_queries
from ._columns import is_time, plain

Roles: TypeAlias = tuple[tuple[str, str | None], ...]
"""The `segments` argument: each role that it names, with its column or None."""

NO_SEGMENTS: Roles = (("start", None), ("channel", None))
ROUNDING_SECONDS = 0.05
"""How far a row's times may miss each other, or the end of their recording."""

_ROLES = {"start": "start", "offset": "start", "end": "end", "stop": "end"} | {
    role: role for role in ("duration", "channel", "unit")
}
_UNITS = ("s", "ms", "samples")
_TIME = re.compile(
    r"(?:seg|segment|clip|utt|audio|t|time)?"
    r"(offset|onset|start|begin|beg|from|end|stop|finish|to|duration|dur|length|len|num|n)"
    r"(?:time|offset)?"
)
_PAIRS = (("start", "end"), ("start", "stop"), ("begin", "end"))
_WHOLE_PAIRS = {
    "t0": "t1",
    "ts": "te",
    "st": "et",
    "stime": "etime",
    "tmin": "tmax",
    "xmin": "xmax",
}
_BARE_UNITS = ("seconds", "secs", "sec", "ms", "milliseconds", "samples", "frames")
_UNIT = re.compile(r"(.*?)(?:in)?(s|secs?|seconds|ms|msec|milliseconds|samples?|frames?)?")
_CHANNEL_COLUMNS = ("channelselector", "channel", "channelid", "channelindex", "channelidx", "chan")
_SIDES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}
_CLOCK = re.compile(r"(?:(\d+):)?(\d\d?):(\d\d(?:[.,]\d+)?)")


def segments_advice() -> str:
    return (
        f"Name the segment's columns with {spell('segments=', '--segments')}, or pass "
        f"{spell('segments=False', '--no-segments')} to keep them as labels."
    )


def channel_advice() -> str:
    option = spell("segments={'channel': None}", "--segments channel=")
    return f"pass {option} to keep it as a label."


class Certainty(enum.Enum):
    """How sure it is that a row's times ask for a segment."""

    SURE = enum.auto()
    """An `offset`, a `start` beside a `recording_id`, or what the user has named."""
    LIKELY = enum.auto()
    """A `start` and an end. Many corpora also use these for where a finished clip came from."""
    DOUBTFUL = enum.auto()
    """An `onset` and `offset`, which may mark an event, frames, which may be a video's, or any
    other pair such as `speech_start` and `speech_end`."""


class Cut(NamedTuple):
    """In the row's own terms: seconds, or samples if `in_samples`."""

    start: float | None = None
    """None if the row states no span."""
    end: float | None = None
    duration: float | None = None
    in_samples: bool = False
    kind: Certainty = Certainty.SURE
    channels: tuple[int, ...] | None = None
    """Empty for their average, and None for all."""
    fault: str = ""
    """Why the row cannot be followed. It costs the recording's other rows nothing."""

    @property
    def is_sure(self) -> bool:
        return self.start is not None and self.kind is Certainty.SURE

    def without_doubt(self) -> Cut | None:
        """Without a span that may be only a label."""
        if self.kind is not Certainty.DOUBTFUL:
            return self
        return None if self.channels is None else Cut(channels=self.channels)

    def after(self, made: Cut) -> Cut | None:
        """What remains to be cut from audio that has had an equal span, or channels, cut out."""
        channels = self.channels if made.channels is None else None
        if self.start is not None and made.start is None:
            return self._replace(channels=channels)
        return None if channels is None else Cut(channels=channels)

    def and_then(self, rest: Cut) -> Cut:
        channels = rest.channels if self.channels is None else self.channels
        return (rest if self.start is None else self)._replace(channels=channels)

    def seconds(self, rate: int) -> tuple[float, float | None]:
        """The offset, and the duration unless the span runs to the recording's end."""
        if self.fault:
            raise LabelError(self.fault)
        unit = rate if self.in_samples else 1
        start, duration = self.start or 0, self.duration
        if self.end is None:
            return start / unit, None if duration is None else duration / unit
        if duration is None:
            return start / unit, (self.end - start) / unit
        # SpeechBrain gives a start and a stop in samples, and a duration in seconds.
        for unit in (rate,) if self.in_samples else (1, rate):
            if abs((self.end - start) / unit - duration) <= min(ROUNDING_SECONDS, duration / 2):
                is_stated = self.kind is Certainty.SURE and unit == 1
                return start / unit, duration if is_stated else (self.end - start) / unit
        raise LabelError(
            f"its start {start:g} and end {self.end:g} disagree with its duration {duration:g}. "
            + segments_advice()
        )


class _Time(NamedTuple):
    column: str
    unit: str
    key: str | None = None
    """Where the column holds an object, the time's name in that."""

    def read(self, values: Mapping[str, Any], may_be_open: bool = False) -> float | None:
        """Seconds or samples. An end of -1, as in Kaldi, leaves the span open."""
        value = values[self.column] if self.key is None else values[self.column][self.key]
        if value is None or value == "" or (may_be_open and value in (-1, "-1")):
            return None
        if isinstance(value, str) and (clock := _CLOCK.fullmatch(value)):
            hours, minutes, seconds = clock.groups("0")
            return int(hours) * 3600 + int(minutes) * 60 + float(seconds.replace(",", "."))
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise LabelError(
                f"its {self.column} is {without_queries(repr(value))}, which is no time. Write a "
                "number from 0 on, such as 1.25, or pass "
                f"{spell('segments=False', '--no-segments')} to keep it as a label."
            )
        return number / 1000 if self.unit == "ms" else number

    @property
    def in_samples(self) -> bool:
        return self.unit in ("samples", "frames")


class CutColumns(NamedTuple):
    start: _Time | None
    end: _Time | None
    duration: _Time | None
    kind: Certainty
    channel: str | None
    fault: str = ""
    is_channel_sure: bool = False
    """The column is a `channel_selector`, or the user has named it, so it holds no mere label."""

    def cut(self, values: Mapping[str, Any]) -> Cut | None:
        """None if the row stands for its whole recording."""
        if not (self.start or self.channel or self.fault):
            return None
        value = values[self.channel] if self.channel else None
        channels = _channels(value)
        if self.is_channel_sure and channels is None and value not in (None, ""):
            fault = (
                f"its {self.channel} is {without_queries(repr(value))}, which is no channel. Write "
                f"a number from 0 on, or {channel_advice()}"
            )
            return Cut(0, fault=fault)
        try:
            if self.fault:
                raise LabelError(self.fault)
            cut = self._span(values)
        except LabelError as error:
            if self.kind is not Certainty.DOUBTFUL:
                return Cut(0, kind=self.kind, fault=error.args[0])
            cut = None  # Dates, or a list with a time for each word.
        return cut if channels is None else (cut or Cut())._replace(channels=channels)

    def within(self, column: str) -> CutColumns:
        """SpeechBrain writes a file as {"file": ..., "start": ..., "stop": ...}, in samples."""
        start, stop = (_Time(column, "samples", key) for key in ("start", "stop"))
        return self._replace(start=start, end=stop, duration=None, kind=Certainty.LIKELY)

    def beginning(self, values: Mapping[str, Any]) -> Cut:
        """For a row with no offset among rows that have one: NeMo leaves out an offset of 0."""
        channels = _channels(values[self.channel]) if self.channel else None
        try:
            return Cut(0, duration=self.duration and self.duration.read(values), channels=channels)
        except LabelError as error:
            return Cut(0, fault=error.args[0])

    def _span(self, values: Mapping[str, Any]) -> Cut | None:
        if self.start is None:
            return None
        times = [time for time in (self.start, self.end, self.duration) if time]
        if self.kind is not Certainty.SURE and not any(
            re.search(r"\d", str(values[time.column])) for time in times[:2]
        ):
            return None  # A "from" and a "to" may be speakers.
        start = self.start.read(values)
        end = self.end and self.end.read(values, may_be_open=True)
        duration = self.duration and self.duration.read(values)
        if start is None and end is None and duration is None:
            return None
        kind = Certainty.LIKELY if start is None and self.kind is Certainty.SURE else self.kind
        return Cut(start or 0, end, duration, self.start.in_samples, kind)


def _channels(value: object) -> tuple[int, ...] | None:
    """None for a value that names no channel, such as the name of a broadcaster."""
    if type(value) is int:
        return (value,) if value >= 0 else None
    text = str(value).strip().lower()
    if text == "average":
        return ()
    if text in _SIDES:
        return (_SIDES[text],)
    if re.fullmatch(r"\d{1,9}(\.0)?|\[?\d{1,9}(, ?\d{1,9})*\]?", text):
        return tuple(map(int, re.findall(r"\d+", text.removesuffix(".0"))))
    return None


def roles_named(segments: object) -> Roles:
    if segments is None:
        return ()
    if segments is False:
        return NO_SEGMENTS
    named = segments
    if isinstance(segments, list | tuple) and 1 <= len(segments) <= 3:
        is_duration = len(segments) > 1 and re.search("dur|len", str(segments[1]).lower())
        roles = "start", "duration" if is_duration else "end", "channel"
        named = dict(zip(roles, segments, strict=False))
    if isinstance(named, Mapping) and named and set(named) <= set(_ROLES):
        columns = {_ROLES[role]: column for role, column in named.items()}
        has_times = columns.keys() & {"end", "duration", "unit"}
        if (
            all(column is None or isinstance(column, str) for column in columns.values())
            and (columns.get("start") or not has_times)
            and columns.get("unit", "s") in _UNITS
        ):
            return tuple(sorted(columns.items()))
    raise ValueError(
        "segments must be False, two columns such as ('start', 'end'), or a dict with a 'start' "
        f"and any of 'end', 'duration', 'channel' and a 'unit' from {_UNITS}, not {segments!r}"
    )


@functools.lru_cache(256)
def cut_columns(header: tuple[str, ...], roles: Roles, names_recording: bool) -> CutColumns:
    """`names_recording`: the row has a `recording_id` and no file, as Lhotse's supervisions do."""
    named = dict(roles)
    unit = named.pop("unit", None)
    spellings = {plain(column): column for column in reversed(header)}
    found = {role: name and spellings.get(plain(name)) for role, name in named.items()}
    evident = next((spellings[name] for name in _CHANNEL_COLUMNS if name in spellings), None)
    channel = found.get("channel", evident)
    if missing := [name for role, name in named.items() if name and not found[role]]:
        option = spell("segments=", "--segments")
        fault = f"it has no column {missing[0]!r}. Pass some of its columns as {option}: {header}."
        return CutColumns(None, None, None, Certainty.SURE, None, without_queries(fault))
    if "start" in named:
        start, end, duration = (
            _Time(column, unit or _split_unit(column)[1]) if (column := found.get(role)) else None
            for role in ("start", "end", "duration")
        )
        kind = Certainty.SURE
    else:
        start, end, duration, kind = _evident_times(header, names_recording)
    length = end or duration
    if start and length and start.in_samples != length.in_samples:
        fault = f"of its {start.column} and {length.column}, only one is in samples. "
        fault += segments_advice()
        return CutColumns(None, None, None, kind, None, fault)
    is_channel_sure = "channel" in named or plain(channel or "") == "channelselector"
    return CutColumns(start, end, duration, kind, channel, is_channel_sure=is_channel_sure)


def _split_unit(column: str) -> tuple[str, str]:
    spelling = re.sub("^(frames?)(offset|start|end)$", r"\2\1", plain(column))
    name, unit = _UNIT.fullmatch(spelling).groups("s")  # type: ignore[union-attr]
    if unit.startswith(("sample", "frame")):
        return name, unit.removesuffix("s") + "s"
    return name, "ms" if unit.startswith("m") else "s"


def _evident_times(
    header: Sequence[str], names_recording: bool
) -> tuple[_Time | None, _Time | None, _Time | None, Certainty]:
    times: dict[str, _Time] = {}
    for column in sorted(header, key=lambda column: not is_time(column)):
        name, unit = _split_unit(column)
        if match := _TIME.fullmatch(name):
            times.setdefault(match[1], _Time(column, unit))

    def first(*names: str) -> _Time | None:
        return next((times[name] for name in names if name in times), None)

    start, end = (
        first("offset", "start", "begin", "beg", "from"),
        first("end", "stop", "finish", "to"),
    )
    kind = (
        Certainty.SURE
        if "offset" in times or (names_recording and "start" in times)
        else Certainty.LIKELY
    )
    if "onset" in times:  # Beside an onset, an offset is where an event ends.
        start, end, kind = times["onset"], first("offset", "end", "stop"), Certainty.DOUBTFUL
        if names_recording and "start" in times:
            start, end, kind = times["start"], first("end", "stop"), Certainty.SURE
    duration = first("duration") or (None if end else first("dur", "length", "len"))
    if kind is Certainty.SURE and start and end and duration:
        has_other_start = "offset" in times and first("start", "begin", "beg", "from")
        if has_other_start or end.in_samples != start.in_samples:
            end = None  # It belongs to another span, such as the recording's in its source.
    count = first("num", "n")  # as in num_samples
    if start and count and count.in_samples and (kind is Certainty.SURE or start.in_samples):
        duration = duration or (None if end else count)
    if kind is Certainty.SURE and not (end or duration):  # as in `offset,seconds`
        lengths = (column for column in header if plain(column) in _BARE_UNITS)
        duration = next((_Time(column, _split_unit(column)[1]) for column in lengths), None)
    if start and start.unit == "frames":
        kind = Certainty.DOUBTFUL
    is_span = (
        kind is Certainty.SURE or end or duration
    )  # A start alone says where a clip came from.
    if start and is_span:
        return start, end, duration, kind
    if pair := _any_pair(header):
        return *pair, None, Certainty.DOUBTFUL
    return None, end, duration, kind


def _any_pair(header: Sequence[str]) -> tuple[_Time, _Time] | None:
    """Two columns that are named as a start and its end are, whatever they belong to."""
    spellings = {plain(column): column for column in header}
    for name, column in spellings.items():
        ends = [name.replace(start, end) for start, end in _PAIRS if start in name]
        for end in [_WHOLE_PAIRS[name]] if name in _WHOLE_PAIRS else ends:
            if end in spellings:
                unit = _split_unit(column)[1]
                return _Time(column, unit), _Time(spellings[end], unit)
    return None
