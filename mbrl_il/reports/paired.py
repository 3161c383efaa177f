"""The difference between two settings, over the seeds that both ran."""

import math

import numpy as np

from mbrl_il.intervals import sample_mean
from mbrl_il.reports.page import Html, number, table, tag
from mbrl_il.reports.record import Record

_FEWEST = 6  # with fewer seeds, chance alone gives one setting all of them more than 5% of the time


def paired_differences(groups: dict[str, list[Record]], key: str) -> list[Html]:
    """Each group's last `key`, minus that of the group named default, or else of the first."""
    if len(groups) < 2:
        return []
    scores = {
        label: {
            str(run.config.get("seed")): known[-1] for run in runs if len(known := run.known(key))
        }
        for label, runs in groups.items()
    }
    base = "default" if "default" in scores else next(iter(scores))
    theirs, rows = scores.pop(base), []
    for label, ours in scores.items():
        differences = np.array([ours[seed] - theirs[seed] for seed in ours if seed in theirs])
        rows.append([label, *_cells(differences)])
    about = f"Each setting's return minus that of “{base}” on the same seed, with a 95% interval."
    head = ["Settings", "Shared seeds", "Higher on", "Mean difference", "Conclusion"]
    return [tag("p", about), table(head, rows)]


def _cells(differences: np.ndarray) -> list[str]:
    count, found = len(differences), sample_mean(differences)
    cells = [str(count), str((differences > 0).sum()), number(found.mean)]
    if count < _FEWEST:
        return [*cells, f"Too few seeds to tell. It takes at least {_FEWEST} that both ran."]
    low, high = found.mean, found.mean  # if every seed gave the same difference
    if math.isfinite(found.low):
        low, high = found.low, found.high
        cells[-1] += f" [{number(low)}, {number(high)}]"
    if low > 0 or high < 0:
        return [*cells, "Better." if low > 0 else "Worse."]
    return [*cells, "No clear difference." if differences.any() else "The same on every seed."]
