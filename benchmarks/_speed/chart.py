"""Results as a chart: one panel of bars for each row that has a speed target."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .rows import FLOOR, OURS
from .tables import Outcome

_OURS, _SLOWER_PATH, _PEER = "#1f5fa8", "#8db4e2", "#b0b0b0"


def _draw_panel(axes: Axes, outcome: Outcome, most_bars: int) -> None:
    names = [name for name in outcome.results if name != FLOOR]
    for place, name in enumerate(names):
        speeds = outcome.hours_per(outcome.results[name].cpu_seconds)
        speed = statistics.median(speeds)
        color = _OURS if name == OURS else _SLOWER_PATH if name.startswith(OURS) else _PEER
        axes.barh(place, speed, color=color)
        axes.plot([min(speeds), max(speeds)], [place, place], color="black", linewidth=0.8)
        axes.text(max(speeds), place, f" {speed:.3g}", va="center", fontsize=9)
    axes.set_yticks(range(len(names)), [name.replace("`", "") for name in names], fontsize=9)
    axes.set(xticks=[], ylim=(most_bars - 0.5, -0.5))
    axes.margins(x=0.15)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(outcome.row.title.replace("`", ""), loc="left", fontsize=10, fontweight="bold")


def draw(outcomes: list[Outcome], path: Path) -> None:
    outcomes = [outcome for outcome in outcomes if outcome.row.targets]
    pairs = [outcomes[start : start + 2] for start in range(0, len(outcomes), 2)]
    bars = [max(len(outcome.results) - 1 for outcome in pair) for pair in pairs]
    figure = Figure(figsize=(13, 0.22 * sum(bars) + 0.45 * len(pairs) + 0.5), layout="constrained")
    figure.suptitle("Hours of audio per CPU second: median and range, each panel to its own scale")
    grid = figure.add_gridspec(len(pairs), 2, height_ratios=bars)
    for number, outcome in enumerate(outcomes):
        _draw_panel(figure.add_subplot(grid[divmod(number, 2)]), outcome, bars[number // 2])
    figure.savefig(path, dpi=100)
