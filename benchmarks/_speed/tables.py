"""Results as Markdown: the ratios, their targets, and everything that was measured."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from .measure import Result
from .rows import FASTEST, FLOOR, OURS, TWO_PROCESSES, TWO_THREADS, Row

PATHS = {"AVX2": f"{OURS}, avx2", "Portable": f"{OURS}, portable"}
LEAST_THREAD_SHARE = 0.9


def _ratios(slow: list[float], fast: list[float]) -> list[float]:
    return [a / b for a, b in zip(slow, fast, strict=True)]


def _figure(value: float) -> str:
    return f"{value:.2f}" if value < 2 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _spread(values: list[float]) -> str:
    return (
        f"{_figure(statistics.median(values))} ({_figure(min(values))} to {_figure(max(values))})"
    )


@dataclass
class Outcome:
    row: Row
    results: dict[str, Result]

    def hours_per(self, seconds: list[float]) -> list[float]:
        return [self.row.audio_seconds / 3600 / each for each in seconds]

    def ratios(self, peer: str, ours: str = OURS) -> list[float]:
        return _ratios(self.results[peer].cpu_seconds, self.results[ours].cpu_seconds)

    def fastest_peer(self) -> str:
        peers = [name for name in self.results if not name.startswith((OURS, FLOOR))]
        return min(peers, key=lambda name: statistics.median(self.results[name].cpu_seconds))

    def verdicts(self) -> Iterator[tuple[list[str], bool]]:
        """Each target's cells, and whether it is met."""
        for peer, target in self.row.targets.items():
            peer = self.fastest_peer() if peer == FASTEST else peer
            ratios = self.ratios(peer)
            paths = [
                _figure(statistics.median(self.ratios(peer, name))) if name in self.results else ""
                for name in PATHS.values()
            ]
            floor = _figure(1 / statistics.median(self.ratios(FLOOR)))
            cells = [peer, _spread(ratios), f"{target:g}", *paths, floor]
            yield cells, statistics.median(ratios) >= target
        if TWO_THREADS in self.results:
            walls = (self.results[name].wall_seconds for name in (TWO_PROCESSES, TWO_THREADS))
            shares = _ratios(*walls)
            against = "`threads=2` against two processes, per wall second"
            cells = [against, _spread(shares), f"{LEAST_THREAD_SHARE}", "", "", ""]
            yield cells, statistics.median(shares) >= LEAST_THREAD_SHARE
        for peer, least in self.row.memory_targets.items():
            ratio = round(self.results[peer].peak_bytes / self.results[OURS].peak_bytes, 2)
            cells = [f"{peer}'s memory over ours", _figure(ratio), f"{least:g}", "", "", ""]
            yield cells, ratio >= least


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]
    )


def summary(outcomes: list[Outcome]) -> str:
    lines = [
        [outcome.row.title, peer, ratio, *rest]
        for outcome in outcomes
        for (peer, ratio, _, *rest), _ in outcome.verdicts()
    ]
    header = ["Work", "Against", "Ratio (range)", *PATHS, "Our time over the floor"]
    # Without AVX-512, the ratio itself is that of AVX2, whose own column stays empty.
    used = [index for index in range(len(header)) if any(line[index] for line in lines)]
    header, *lines = ([line[index] for index in used] for line in (header, *lines))
    return _table(header, lines)


def targets(outcomes: list[Outcome]) -> str:
    lines = [
        [outcome.row.title, peer, ratio, target, "met" if is_met else "**missed**"]
        for outcome in outcomes
        for (peer, ratio, target, *_), is_met in outcome.verdicts()
    ]
    return _table(["Work", "Against", "Ratio (range)", "Target", "Verdict"], lines)


def details(outcomes: list[Outcome]) -> str:
    lines = [
        [
            "" if number else outcome.row.title,
            name,
            _spread(outcome.hours_per(result.cpu_seconds)),
            _spread(outcome.hours_per(result.wall_seconds)),
            f"{result.peak_bytes / 1e6:.0f}",
        ]
        for outcome in outcomes
        for number, (name, result) in enumerate(outcome.results.items())
    ]
    header = ["Work", "Contender", "Hours per CPU second", "Hours per wall second", "Peak MB"]
    return _table(header, lines)
