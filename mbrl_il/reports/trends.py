"""One real episode against time: each action, and each observation beside its prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl_il.agent import Agent
from mbrl_il.data import Transitions
from mbrl_il.randomness import derive_rng
from mbrl_il.reports.page import Html, Line, line_chart, tag

_LONGEST, _FEWEST = 200, 3  # steps shown
_RECENT = 5  # episodes to choose from
_AHEAD, _DRAWS = 20, 40
_OPEN, _MOST = 8, 64  # charts in view, and in all
_HEIGHT = 150


def trends(
    agent: Agent, rows: Transitions, first: int, config: dict[str, Any], source: str
) -> list[Html]:
    """A caption and the charts of an episode among the plain `rows`, from row `first` on.

    `source` says whether the model has seen these rows.
    """
    begins = np.union1d(np.flatnonzero(~rows.follows().numpy(force=True)), [first, len(rows)])
    begins = begins[begins >= first][-_RECENT - 1 :]
    lengths = np.diff(begins).clip(max=_LONGEST)
    if lengths.max(initial=0) < _FEWEST:
        return []
    latest = len(lengths) - 1 - lengths[::-1].argmax()
    end, count = int(begins[latest + 1]), int(lengths[latest])
    states, rows = states_of(agent, rows, end - count, end), rows[end - count : end]
    ahead = min(_AHEAD, max(count // 3, 1))
    at, drawn = _predictions(agent, states, ahead)
    real, time = torch.cat([rows.obs, rows.next_obs[-1:]]).numpy(force=True), np.arange(count + 1)

    codec, limits = agent.problem.observations, config.get("limits")
    limits = limits if isinstance(limits, dict) else {}
    charts = []
    for column, name in enumerate(_titles(agent.problem.actions.names, "action", config)[:_MOST]):
        held = rows.action[:, column].numpy(force=True).repeat(2)
        charts.append(_chart(name, "Action", [Line("real", time.repeat(2)[1:-1], held)]))
    titles = _titles(codec.names, "obs", config)
    ignored = agent.view.ignored
    order = sorted(range(codec.width), key=lambda c: (codec.names[c] not in limits, c in ignored))
    for column in order[: _MOST - len(charts)]:
        guess = _predicted(at, drawn[..., column], codec.sizes[column] > 0)
        guess = Line("", time[:0], time[:0]) if column in ignored else guess
        pair = limits.get(codec.names[column])
        edges = [e for e in pair if isinstance(e, int | float)] if isinstance(pair, list) else []
        bounds = [Line("limit", time[[0, -1]], np.full(2, edge), limit=True) for edge in edges]
        note = "Ignored, so not predicted" if column in ignored else "Observation"
        charts.append(
            _chart(titles[column], note, [Line("real", time, real[:, column]), guess, *bounds])
        )

    keys = {"real": "c0", "predicted": "c1"}
    keys |= {"limit": "limit"} if limits.keys() & codec.names else {}
    about = (
        f"Steps {end - count:,} to {end:,} of the data. The model, on {source}, starts from the "
        f"real observation every {ahead} steps, and is then given only the actions. A band holds "
        "90% of its draws."
    )
    shown = [
        tag("p", about),
        tag("ul", *(tag("li", k, class_=c) for k, c in keys.items()), class_="legend"),
    ]
    shown.append(tag("div", *charts[:_OPEN], class_="figures trends"))
    if rest := charts[_OPEN:]:
        total = agent.problem.actions.width + codec.width - _OPEN
        more = f"{len(rest)} more" if total == len(rest) else f"{len(rest)} of the other {total}"
        shown.append(
            tag("details", tag("summary", more), tag("div", *rest, class_="figures trends"))
        )
    return shown


def states_of(agent: Agent, rows: Transitions, start: int, end: int) -> Transitions:
    """Some of the plain `rows` as the model takes them, without converting all."""
    before = min(agent.view.window.length if agent.view.window else 0, start)
    return agent.view.states(rows[start - before : end])[before:]


@torch.no_grad()
def _predictions(agent: Agent, states: Transitions, ahead: int) -> tuple[np.ndarray, np.ndarray]:
    """Each forecast's times [starts, ahead + 1], and draws [starts, ahead + 1, draws, width]."""
    rng, width = derive_rng(0, device=agent.problem.device), agent.problem.observations.width
    at = np.arange(0, len(states), ahead)[:, None] + np.arange(ahead + 1)

    def copies(column: Tensor, rows: np.ndarray) -> Tensor:
        return column[rows.clip(max=len(states) - 1).repeat(_DRAWS).tolist()]

    path = [copies(states.obs, at[:, 0])]
    for rows in at.T[:-1]:
        path.append(agent.model.sample(path[-1], copies(states.action, rows), rng).next_obs)
    drawn = torch.stack(path)[..., :width].unflatten(1, (-1, _DRAWS)).transpose(0, 1)
    return np.where(at <= len(states), at, np.nan), drawn.numpy(force=True)


def _predicted(at: np.ndarray, drawn: np.ndarray, categorical: bool) -> Line:
    """The median and a band, or the commonest category."""
    drawn = np.where(np.isnan(at)[..., None], np.nan, drawn).reshape(at.size, -1)
    low, middle, high = np.quantile(drawn, [0.05, 0.5, 0.95], axis=1)
    if categorical:
        middle = torch.from_numpy(drawn).mode().values.numpy()
    return Line("predicted", at.ravel(), middle, None if categorical else (low, high), pieces=True)


def _titles(names: Sequence[str], role: str, config: dict[str, Any]) -> list[str]:
    """With the log's own name for each column, where the run was given one."""
    tags = (config.get("log_columns") or {}).get(role)
    tags = [tags] if isinstance(tags, str) else tags or []
    if len(tags) != len(names):
        return list(names)
    return [f"{theirs} ({ours})" for theirs, ours in zip(tags, names, strict=True)]


def _chart(title: str, note: str, lines: list[Line]) -> Html:
    return line_chart(title, note, lines, "steps", height=_HEIGHT, legend=False)
