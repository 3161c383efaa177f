"""The table and the learning curves of a benchmark."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from experiments.benchmark.race import TASKS

OURS, KEPT = "mbrl-il", "kept"
Results = dict[str, dict[str, list[dict[str, Any]]]]  # task, method, seed
_COLOURS = {OURS: "C3", "PPO": "C0", "DQN": "C2", "SAC": "C1", "CrossQ": "C4", "MBPO": "C5"}
_COLOURS |= {"RecurrentPPO": "C6"}


def read_results(folder: Path, tasks: Iterable[str]) -> Results:
    """Every stored run of `tasks`. Of two with one seed, the one that was given more time."""
    results: Results = {}
    for task in tasks:
        for method in (OURS, KEPT, *list(_COLOURS)[1:]):
            paths = folder.glob(f"race-{task}-{method}-*.json")
            by_limit = sorted(paths, key=lambda path: float(path.stem.split("-")[-1]))
            if by_seed := {path.stem.split("-")[-2]: path for path in by_limit}:
                runs = [json.loads(path.read_text()) for path in by_seed.values()]
                results.setdefault(task, {})[method] = runs
    return results


def table(results: Results) -> str:
    """Medians, misses included. Where the median run missed, `>` marks where it was stopped."""
    lines = [
        "| Task, mark | Method | Solved | Real steps | Resets | Seconds | × our time "
        "| Best return | MB |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for task, methods in results.items():
        label = f"{task}, {TASKS[task].mark:g}"
        for method, runs in methods.items():
            solved = f"{sum(run['solved'] for run in runs)}/{len(runs)}"
            above, steps, seconds = _at_the_mark(runs)
            best = median(max(point[2] for point in run["curve"]) for run in runs)
            ratio = (
                f"{above}{seconds / _at_the_mark(methods[OURS])[2]:.1f}" if OURS in methods else ""
            )
            if method == KEPT:
                method, above, ratio = f"{OURS}, run to the end", "", ""
            resets = [run["resets"] for run in runs if "resets" in run]
            cells = [label, method, solved, f"{above}{steps:,.0f}"]
            cells += [f"{median(resets):,.0f}" if resets else "", f"{above}{seconds:.1f}", ratio]
            cells += [f"{best:,.4g}", f"{max(run['megabytes'] for run in runs):.0f}"]
            lines.append(f"| {' | '.join(cells)} |")
            label = ""
    return "\n".join(lines)


def _at_the_mark(runs: list[dict[str, Any]]) -> tuple[str, float, float]:
    steps, seconds = (
        median(run["curve"][-1][i] if run["solved"] else math.inf for run in runs) for i in (0, 1)
    )
    if steps < math.inf:
        return "", steps, seconds
    steps, seconds = (median(run["curve"][-1][i] for run in runs) for i in (0, 1))
    return "> ", steps, seconds


def plot(results: Results, path: Path) -> None:
    """The median and the quartiles of the return. A run keeps its last score once it stops."""
    figure = Figure(figsize=(3.3 * len(results), 5.4), layout="constrained")
    panels = figure.subplots(2, len(results), squeeze=False, sharey="col")
    legend = {}
    for column, (task, methods) in zip(panels.T, results.items(), strict=True):
        column[0].set_title(task)
        for axis, (panel, label) in enumerate(zip(column, ("real steps", "seconds"), strict=True)):
            panel.axhline(TASKS[task].mark, color="grey", linestyle=":")
            panel.set(xscale="log", xlabel=label)
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 3) if axis else (1,)))
            panel.xaxis.set_major_formatter("{x:,g}")
            panel.tick_params(which="minor", labelbottom=False)
            panel.spines[["top", "right"]].set_visible(False)
            for method in (name for name in _COLOURS if name in methods):
                curves = [np.array(run["curve"]) for run in methods[method]]
                end = max(curve[-1, axis] for curve in curves)
                grid = np.geomspace(min(curve[0, axis] for curve in curves), end, 100)
                scores = [np.interp(grid, curve[:, axis], curve[:, 2]) for curve in curves]
                low, middle, high = np.percentile(scores, [25, 50, 75], axis=0)
                (legend[method],) = panel.plot(grid, middle, color=_COLOURS[method])
                panel.fill_between(grid, low, high, color=_COLOURS[method], alpha=0.15, linewidth=0)
    for panel in panels[:, 0]:
        panel.set_ylabel("return")
    names = [name for name in _COLOURS if name in legend]
    figure.legend([legend[n] for n in names], names, loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=110)
