"""The page that compares runs. Runs that differ only in their seed form one group."""

import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import product

import numpy as np

from mbrl_il.intervals import interquartile_mean
from mbrl_il.reports.page import Html, Line, document, line_chart, number, section, table, tag
from mbrl_il.reports.paired import paired_differences
from mbrl_il.reports.record import Record
from mbrl_il.verdict import Verdict

Groups = dict[str, list[Record]]
_INCIDENTAL = {"env", "kwargs", "seed", "group", "wandb", "threads"}
# Each return that runs can be compared by, the most telling first.
_RETURNS = {
    "final/return": "Return on fresh starts",
    "eval/return": "Score on the selection starts",
    "train/return": "On-policy training return",
    "train/exploring_return": "Training return with exploration",
}
_CURVES = list(_RETURNS)[1:]
_POINTS, _MOST_LISTED = 60, 4
_METHOD = "Interquartile mean over seeds, with a 95% interval from ten runs up."


def comparison_page(runs: list[Record]) -> str:
    by_env: Groups = defaultdict(list)
    for run in runs:
        by_env[run.env].append(run)
    varied = {name for each in by_env.values() for names in _varied(each) for name in names}
    listed = _listed(["env"] * (len(by_env) > 1) + sorted(varied))
    tasks = {env: _groups(its_runs) for env, its_runs in by_env.items()}
    return document(
        f"{len(runs)} runs compared",
        f"They differ in {listed}." if listed else "They have the same settings.",
        *(_task(env, groups) for env, groups in tasks.items()),
        _overall(tasks),
        _each_run(runs),
    )


def _varied(runs: list[Record]) -> list[list[str]]:
    """For each run, the options that tell it from another.

    A component's options count only among the runs that have the same component.
    """

    def owned(run: Record, name: str) -> tuple[str | None, ...]:
        return name, *(run.options.get(name[:i]) for i, mark in enumerate(name) if mark == ".")

    names = sorted({name for run in runs for name in run.options} - _INCIDENTAL)
    values = defaultdict(set)
    for run, name in product(runs, names):
        values[owned(run, name)].add(run.options.get(name))
    return [[name for name in names if len(values[owned(run, name)]) > 1] for run in runs]


def _groups(runs: list[Record]) -> Groups:
    groups: Groups = defaultdict(list)
    repeats: Counter = Counter()
    for run, varied in zip(runs, _varied(runs), strict=True):
        parts = [f"{name} {run.options.get(name, 'default')}" for name in varied]
        # The checksum tells apart the labels that differ only in what is left out.
        rest = f" ({zlib.crc32(ascii(parts).encode()):08x})" if len(parts) > _MOST_LISTED else ""
        label = run.options.get("group") or _listed(parts) + rest or "all runs"
        # A seed met twice is no new sample: it is a copy, or differs in what a config cannot hold.
        repeats[key := (label, run.config.get("seed"))] += 1
        groups[label if repeats[key] == 1 else f"{label} (repeat {repeats[key]})"].append(run)
    return groups


def _listed(parts: list[str]) -> str:
    more = len(parts) - _MOST_LISTED
    return ", ".join(parts[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _task(env: str, groups: Groups) -> Html:
    def chart(title: str, x_key: str, y_key: str, x_label: str) -> Html:
        lines = [_curve(label, runs, x_key, y_key) for label, runs in groups.items()]
        return line_chart(title, _RETURNS.get(y_key, "Of the policy just learned"), lines, x_label)

    final, curve = (_key(sum(groups.values(), []), keys) for keys in (_RETURNS, _CURVES))
    rows = []
    for label, runs in groups.items():
        returns, steps = _scores(runs, final), _scores(runs, "real_steps")
        seeds = str(len(runs)) if len(returns) == len(runs) else f"{len(returns)} of {len(runs)}"
        costs = number(np.median(steps) if len(steps) else None)
        rows.append([label, seeds, _cell(returns), costs, _cell(_scores(runs, "train_seconds"))])
    caveat = "" if final == "final/return" else " Each run gives its last value, not a final test."
    return section(
        env,
        chart("Return against real steps", "real_steps", curve, "real steps"),
        chart("Return against training time", "train_seconds", curve, "seconds"),
        chart("Exact regret", "real_steps", "regret/learned", "real steps"),
        lead=(
            tag("p", _METHOD, caveat),
            table(["Settings", "Seeds", _RETURNS[final], "Real steps", "Training seconds"], rows),
            *paired_differences(groups, final),
        ),
    )


def _key(runs: list[Record], keys: Iterable[str]) -> str:
    """The first of `keys` that the most runs have, so that like is compared with like."""
    return max(keys, key=lambda key: sum(len(run.known(key)) > 0 for run in runs))


def _curve(label: str, runs: list[Record], x_key: str, y_key: str) -> Line:
    """Each run holds its latest value, over the span that all of them cover."""
    points = [np.stack([run.column(x_key), run.column(y_key)]) for run in runs]
    points = [pairs[:, np.isfinite(pairs[1])] for pairs in points if np.isfinite(pairs[1]).any()]
    if not points:
        return Line(label, np.empty(0), np.empty(0))
    grid = np.unique(np.concatenate([x for x, _ in points]))
    grid = grid[(grid >= max(x[0] for x, _ in points)) & (grid <= min(x[-1] for x, _ in points))]
    grid = grid[np.linspace(0, len(grid) - 1, min(len(grid), _POINTS)).astype(int)]
    held = [y[np.searchsorted(x, grid, side="right") - 1] for x, y in points]
    found = [interquartile_mean(scores) for scores in np.transpose(held)]
    mean, low, high = np.reshape([(each.mean, each.low, each.high) for each in found], (-1, 3)).T
    return Line(label, grid, mean, (low, high))


def _scores(runs: list[Record], key: str) -> np.ndarray:
    """The last value of each run that has one."""
    return np.array([column[-1] for run in runs if len(column := run.known(key))])


def _cell(*strata: np.ndarray) -> str:
    if not all(map(len, strata)):
        return number(None)
    found = interquartile_mean(*strata)
    interval = f" [{number(found.low)}, {number(found.high)}]" if np.isfinite(found.low) else ""
    return number(found.mean) + interval


def _overall(tasks: dict[str, Groups]) -> Html:
    """Pools the envs, for the settings that ran on every one."""
    shared = [
        label for label in next(iter(tasks.values())) if all(label in g for g in tasks.values())
    ]
    if len(tasks) < 2 or len(shared) < 2:
        return Html()
    strata = defaultdict(list)
    for groups in tasks.values():
        key = _key(runs := sum(groups.values(), []), _RETURNS)
        seen = np.concatenate([run.known(each) for run in runs for each in (key, *_CURVES)])
        low, spread = (seen.min(), np.ptp(seen) or 1) if len(seen) else (0, 1)
        for label in shared:
            strata[label].append((_scores(groups[label], key) - low) / spread)
    scale = "In each env, 0 is the worst return seen in these runs and 1 the best."
    rows = [[label, _cell(*strata[label])] for label in shared]
    body = tag("p", f"{_METHOD} {scale}"), table(["Settings", "Return, scaled"], rows)
    return section("All envs", lead=body)


def _each_run(runs: list[Record]) -> Html:
    root, rows = os.path.commonpath([run.folder.resolve() for run in runs]), []
    for run in runs:
        final = _key([run], _RETURNS)
        cells = (_cell(_scores([run], key)) for key in ("real_steps", final))
        measure = _RETURNS[final] if len(run.known(final)) else "None"
        rows.append([run.name(root), *cells, measure, Verdict.of(run.rows).headline])
    head = ["Folder", "Real steps", "Return", "Measure", "Verdict"]
    return section("Each run", lead=[table(head, rows)])
