"""Medians with intervals, as a table and a plot."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from experiments.loss_study.cells import CELLS

Results = dict[str, dict[str, list[dict[str, Any]]]]  # by cell, then loss: a trial for each seed
_COLOURS = {"likelihood": "tab:blue", "advantage": "tab:orange", "control": "tab:grey"}
_PANELS = {
    "Corridor: shared rows": {str(rank): f"corridor-rank-{rank}" for rank in (8, 16, 40)},
    "Pendulum, 20 distractors: width": {"16": "pendulum", "32": "width-32"},
    "Pendulum, width 16: distractors": {
        "0": "distractors-0",
        "20": "pendulum",
    },
    "20 distractors, width 16: variants": {
        "discrete\nactions": "discrete",
        "noisy\nactions": "stochastic",
        "linear\npath": "linear-path",
    },
}


@dataclass(frozen=True)
class Median:
    """With the order statistics that hold the true median with probability 0.95 or more.

    Fewer than six numbers have no such interval, and get their range.
    """

    middle: float
    low: float
    high: float

    @staticmethod
    def of(numbers: list[float]) -> "Median":
        ordered = np.sort(numbers)
        outside = max(int(stats.binom.ppf(0.025, len(ordered), 0.5)) - 1, 0)
        return Median(float(np.median(ordered)), ordered[outside], ordered[-1 - outside])

    def __format__(self, spec: str) -> str:
        shown = [format(x, spec) if x < np.inf else "miss" for x in vars(self).values()]
        return "{} ({} to {})".format(*shown).replace("-", "−")


def steps(trials: list[dict[str, Any]]) -> Median:
    return Median.of([trial["steps"] or np.inf for trial in trials])


def table(results: Results) -> str:
    lines = [
        "| Cell | Loss | Passes | Real steps | Best score | Seconds | ms a step |",
        "|---" * 7 + "|",
    ]
    for name, by_loss in results.items():
        for loss, trials in by_loss.items():
            passes = sum(trial["steps"] is not None for trial in trials)
            best = Median.of([trial["best"] for trial in trials])
            seconds = np.median([trial["seconds"] for trial in trials])
            pace = np.median([1000 * trial["seconds"] / trial["taken"] for trial in trials])
            lines.append(
                f"| {name} | {loss} | {passes}/{len(trials)} | {steps(trials):,.0f} | "
                f"{best:{'.2f' if name.startswith('corridor') else ',.0f'}} | {seconds:.2f} | "
                f"{pace:.2f} |"
            )
    return "\n".join(lines)


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for axes, (title, cells) in zip(panels, _PANELS.items(), strict=True):
        cap = max(CELLS[name].steps for name in cells.values())
        for position, name in enumerate(cells.values()):
            for loss, trials in results.get(name, {}).items():
                shift = 0.22 * list(_COLOURS).index(loss) - 0.11
                _mark(axes, position + shift, loss, trials, miss=1.15 * cap)
        ticks = np.linspace(0, cap, 5)
        axes.set_yticks([*ticks, 1.15 * cap], [*(f"{tick:,.0f}" for tick in ticks), "miss"])
        axes.set_xticks(range(len(cells)), list(cells))
        axes.set(title=title, xlim=(-0.5, len(cells) - 0.5), ylim=(0, 1.3 * cap))
        axes.axhline(cap, color="0.8", linewidth=1, zorder=0)
    panels[0].set_ylabel("real steps to the mark")
    handles = {
        label: handle
        for axes in panels
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    title = "median, its 95% interval, and the seeds that pass"
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, title=title)
    figure.savefig(path, dpi=80)


def _mark(axes: Axes, x: float, loss: str, trials: list[dict[str, Any]], miss: float) -> None:
    middle, low, high = np.minimum(list(vars(steps(trials)).values()), miss)
    colour, passes = _COLOURS[loss], sum(trial["steps"] is not None for trial in trials)
    axes.errorbar(x, middle, [[middle - low], [high - middle]], fmt="o", color=colour, label=loss)
    axes.annotate(
        str(passes), (x, high), (0, 6), textcoords="offset points", ha="center", color=colour
    )
