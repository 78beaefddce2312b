"""Reads part of one shard, and makes whatever goes wrong name that shard."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence

from ..engine._ids import Id, SampleId
from ..errors import ShardAudioError, ShardError
from ..formats._keys import Naming
from ..formats._samples import START, LanePart, Sample
from ..index._lookup import IndexLookup
from ..index._reading import pick_samples, read_shard
from ..storage._open import local_path
from ..storage._redact import name_in_errors, redact
from ..storage._stream import read_failure
from ._opener import ShardOpener
from ._span import Span

Reading = Iterator[tuple[SampleId | None, Sample | Exception]]
"""An error comes with an id if it costs one sample, and with None if it ends the shard."""
_new_tuple = tuple.__new__  # Twice as fast as calling a NamedTuple.


def locate(error: Exception, url: str, number: int | None = None) -> Exception:
    """Make an error met while reading a shard name that shard."""
    if isinstance(error, OSError) and not isinstance(error, ShardAudioError):
        error = read_failure(error)
    if isinstance(error, ShardAudioError):
        error.url = name_in_errors(url, number)
    return error


def origin_of(url: str) -> dict[str, str]:
    path = local_path(url)
    return {"__url__": redact(url)} | ({} if path is None else {"__local_path__": path})


class ShardReader:
    """Reads the shards of one lane during one pass, and gives each sample its id.

    `urls` serves to number `pipe:` shards in errors. Retries are added to `sums`.
    """

    def __init__(
        self,
        opener: ShardOpener,
        naming: Naming,
        origin: Callable[[str], Mapping[str, str]],
        urls: Sequence[str],
        sums: MutableMapping[str, float],
    ) -> None:
        self.opener = opener
        self._naming, self._origin, self._urls = naming, origin, urls
        self._sums, self._retries_counted = sums, 0

    def count_retries(self) -> None:
        retries = self.opener.retried.retries
        self._sums["retries"] += retries - self._retries_counted
        self._retries_counted = retries

    def close(self) -> None:
        self.opener.close()
        self.count_retries()

    def read(self, shard: Id, url: str, span: Span) -> Reading:
        """Fetching starts now, and reading at the first `next`."""
        if not self._will_seek(span):
            self.opener.expect(url)
        return self._read(shard, url, span, self.opener.look_for_index(url))

    def _will_seek(self, span: Span) -> bool:
        return bool(span.after or span.divisions) or self._naming.choice.columns is not None

    def _read(self, shard: Id, url: str, span: Span, index: IndexLookup | None) -> Reading:
        """After a resume, the sample `span.after` is read once more, to see that it is there."""
        first, step, after, divisions = span
        start = START if after is None else (after[0], after[1])

        def is_in_span(place: int) -> bool:
            is_anchor = after is not None and place == after[0]
            return is_anchor or (place >= first and (place - first) % step == 0)

        is_wanted = first.__le__ if step == 1 and after is None else is_in_span

        lane = LanePart(divisions, after[0] if after else None) if divisions else None
        try:
            with self.opener.open(url, will_seek=self._will_seek(span)) as stream:
                origin = self._origin(url)
                results = read_shard(
                    stream,
                    self._naming,
                    origin,
                    address=index,
                    start=start,
                    is_wanted=is_wanted,
                    lane=lane,
                )
                if after is not None:
                    anchor = next((it for _, it in results if isinstance(it, dict)), None)
                    _require_same(anchor, after[2])
                for (place, offset), result in results:
                    if isinstance(result, dict):
                        id = shard, place, offset, _check_of(result)
                        yield _new_tuple(SampleId, id), result
                    else:
                        yield SampleId(shard, place, offset, 0), self._locate(result, url)
        except Exception as error:
            yield None, self._locate(error, url)

    def pick(self, shard: Id, url: str, ids: Sequence[Id]) -> Reading:
        """Each keeps the id that it had, though another run may find it by another offset."""
        by_place = {id[1]: SampleId(shard, *id[1:]) for id in ids}
        marks = [(id.place, id.offset) for id in by_place.values()]
        index = self.opener.look_for_index(url)
        try:
            with self.opener.open(url, will_seek=True) as stream:
                origin = self._origin(url)
                for mark, result in pick_samples(
                    stream, self._naming, origin, marks, address=index
                ):
                    id = by_place[mark[0]]
                    if isinstance(result, dict):
                        _require_same(result, id.check)
                    yield id, result if isinstance(result, dict) else self._locate(result, url)
        except Exception as error:
            yield None, self._locate(error, url)

    def _locate(self, error: Exception, url: str) -> Exception:
        is_numbered = url.startswith("pipe:") and url in self._urls
        return locate(error, url, self._urls.index(url) if is_numbered else None)


def _check_of(sample: Sample) -> int:
    """A short hash of the key. Saved ids hold it."""
    return zlib.crc32(sample["__key__"].encode("utf-8", "surrogatepass")) & 0xFFFF


def _require_same(sample: Sample | None, check: int) -> None:
    if sample is None or _check_of(sample) != check:
        raise ShardError(
            "its samples are not where they were when the state was saved, so it has been changed "
            "or damaged since. Restore it, or start without the state."
        )
