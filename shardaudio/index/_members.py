"""A shard's members one by one, so that each bad one shows, and any order can be regrouped."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._problems import Problem
from .._progress import count_bytes
from ..errors import ShardAudioError, ShardError
from ..formats._archive import MemberError
from ..formats._detect import open_archive
from ..formats._groups import bring_together, samples_among
from ..formats._keys import MemberName, Naming
from ..storage._access import Options
from ..storage._address import Address
from ..storage._open import local_path, open_url
from ..storage._redact import redact
from ..storage._stream import read_failure
from ._beside import Beside, index_beside
from ._reading import use_checksums


class Member(NamedTuple):
    name: MemberName
    data: bytes
    problem: Problem | None


def address_of(url: str, options: Options) -> Address | None:
    """None for a command's output and standard input."""
    is_one_way = local_path(url) is None and (url == "-" or url.startswith("pipe:"))
    return None if is_one_way else Address.of(url, options)


@contextlib.contextmanager
def naming_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (ShardAudioError, OSError) as error:
        failure = error if isinstance(error, ShardAudioError) else read_failure(error)
        failure.url = failure.url or redact(url)
        raise failure from None


def read_members(url: str, options: Options, naming: Naming) -> Iterator[Member]:
    """Checked against any index beside the shard. A fault that ends the shard is raised."""
    with naming_errors(url):
        address = address_of(url, options)
        beside = index_beside(address) if address else None
    return read_against(beside, url, options, naming)


def read_against(
    beside: Beside | None, url: str, options: Options, naming: Naming
) -> Iterator[Member]:
    with (
        naming_errors(url),
        open_url(url, options) as stream,
        open_archive(stream, redact(url)) as archive,
    ):
        use_checksums(archive, beside)
        for name in archive.members(naming):
            try:
                data = archive.read_checked()
            except MemberError as error:
                yield Member(name, b"", Problem.of(error, redact(url), name.path))
            else:
                count_bytes(len(data))
                yield Member(name, data, None)


def group(
    url: str, names: Sequence[MemberName], naming: Naming, problems: list[Problem]
) -> list[list[int]]:
    """The members of each sample, by their positions in `names`.

    If a member could belong to two samples, that is a problem, and keys that repeat are left out.
    """
    try:
        return samples_among(names, naming)
    except ShardError as error:
        uses = Counter((name.key, name.field) for name in names)
        repeated = {key for (key, _), count in uses.items() if count > 1}
        example = next(name.path for name in names if name.key in repeated)
        problems.append(Problem.of(error, redact(url), example))
        return bring_together(["" if n.key in repeated else n.path for n in names], naming)
