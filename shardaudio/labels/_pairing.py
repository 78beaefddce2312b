"""Which of several label files is a shard's own. Nothing here reads a file."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

_NO_COUNTERS = re.compile(r"-of-\d+|(\.[A-Za-z]\w*)+$")


def base_name(url: str) -> str:
    return url.rpartition("/")[2].rpartition("\\")[2]


def _number(url: str) -> str | None:
    numbers = re.findall(r"\d+", _NO_COUNTERS.sub("", base_name(url)))
    return numbers[-1].lstrip("0") if numbers else None


def _words(url: str) -> frozenset[str]:
    """Whole folder names count as well as their words, so `bucket1` beats a stray 1."""
    url = _NO_COUNTERS.sub("", url.lower())
    *folders, base = re.split(r"[/\\]", url)
    words = re.findall(r"[^\W_]+", url)
    return frozenset([*(folder + "/" for folder in folders), "/" + base, *words])


def _letters(url: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W\d_]+", _NO_COUNTERS.sub("", url.lower())))


class Pairing:
    """By the number in the names, then by the words of the paths. Their order says nothing."""

    def __init__(self, files: Sequence[str], shards: Sequence[str]) -> None:
        self._words = [_words(file) for file in files]
        self._letters = [_letters(file) for file in files]
        self._kinds = set(self._letters)
        self._by_number: dict[str | None, list[int]] = defaultdict(list)
        for index, file in enumerate(files):
            self._by_number[_number(file)].append(index)
        self._known: dict[str, int | None] = {}
        self.has_failed = False
        """There is one file for each shard, but their names do not say which."""
        if len(set(shards)) == len(files):
            paired = {self.file_of(shard) for shard in shards}
            self.has_failed = None in paired or len(paired) < len(files)

    def file_of(self, shard: str) -> int | None:
        if shard not in self._known:
            self._known[shard] = self._by_name(shard)
        return self._known[shard]

    def _by_name(self, shard: str) -> int | None:
        if len(self._by_number) == 1:
            (candidates,) = self._by_number.values()
        else:
            candidates = self._by_number.get(_number(shard), [])
        words = _words(shard)
        shared = [len(words & self._words[index]) for index in candidates]
        most = max(shared, default=0)
        if shared.count(most) != 1:
            return None
        file, letters = candidates[shared.index(most)], _letters(shard)
        # Its number gives de-0.tar the file en-0.csv, but its words speak for de-1.csv.
        in_common = letters & self._letters[file]
        return None if any(in_common < letters & kind for kind in self._kinds) else file
