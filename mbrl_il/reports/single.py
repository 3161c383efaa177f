"""The page of one run."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mbrl_il.config.settings import SLOTS
from mbrl_il.core import Model
from mbrl_il.data import Transitions
from mbrl_il.metrics import NOT_MARKOV, Row, last_test
from mbrl_il.outliers import Screen
from mbrl_il.problem import Problem
from mbrl_il.randomness import derive_rng, integers
from mbrl_il.reports.gain import describe_gain
from mbrl_il.reports.page import (
    Html,
    Line,
    bar_chart,
    document,
    line_chart,
    number,
    section,
    table,
    tag,
)
from mbrl_il.reports.record import Record
from mbrl_il.reports.safeguards import describe_safeguards
from mbrl_il.reports.trends import states_of, trends
from mbrl_il.storage.saved_agent import load
from mbrl_il.verdict import Verdict

_PHASES = {
    "collect": "Collecting",
    "learn": "Fitting",
    "plan": "Planning",
    "identify": "Choosing memory",
    "track": "Tracking regret",
    "verdict": "Judging",
    "eval": "Evaluating",
    "save": "Saving",
}
_CAUSES = {
    "Model": ("regret/from_model", "estimate/model_misfit"),
    "Model's readings": ("estimate/dynamics_misfit",),
    "Planner": ("regret/from_planner", "estimate/planner_shortfall"),
    "Exploration": ("regret/from_exploration", "estimate/unexplored"),
}
_FEWEST_UNSEEN, _MOST_ROWS = 50, 50_000
_STARTS, _FEWEST, _HORIZON = 256, 8, 20


def run_page(run: Record) -> str:
    options, plot = run.options, _Plotter(run)
    named = {name.rpartition(".")[2]: text for name, text in options.items()}
    parts = [f"{slot} {named[slot]}" for slot in SLOTS if slot in named]
    seed = [f"seed {options['seed']}"] if "seed" in options else []
    spent = {label: run.known(f"time/{phase}_seconds") for phase, label in _PHASES.items()}
    seconds = {label: times.sum() for label, times in spent.items() if len(times)}
    phases = bar_chart(
        "Time by phase",
        "Tracking, judging, evaluating and saving are not training.",
        seconds,
        unit=" s",
    )
    episode, rollout_error = _replayed(run, plot)
    return document(
        run.folder.resolve().name,
        " · ".join([run.env, *seed, *parts]),
        _verdict(run),
        _summary(run),
        section(
            "Baseline and limits", lead=[tag("p", each) for each in describe_safeguards(run.rows)]
        ),
        _sensors(run),
        episode,
        section("Return", *_returns(run, plot)),
        section("Regret", *_regret(plot)),
        section("Model and time", *_imagination(plot), rollout_error, phases),
        tag("details", tag("summary", "Settings"), table(["Option", "Value"], options.items())),
    )


class _Plotter:
    """Draws keys of the rows against the steps, real or logged, that the run had learned from."""

    def __init__(self, run: Record) -> None:
        logged = np.nan_to_num(run.column("logged_steps"))
        self.run, self.steps = run, run.column("real_steps") + logged
        self.x_label = "logged and real steps" if logged.any() else "real steps"

    def __call__(self, title: str, caption: str, keys: dict[str, str], log: bool = False) -> Html:
        lines = [self._line(key, label) for key, label in keys.items()]
        return line_chart(title, caption, lines, self.x_label, log=log)

    def _line(self, key: str, label: str) -> Line:
        run = self.run
        status = run.rows[-1].get(f"{key}_status") if run.rows else None
        useless = status in ("vacuous", "infinite")
        band = run.column(f"{key}_low"), run.column(f"{key}_high")
        label = f"{label} (ends {status})" if useless else label
        return Line(label, self.steps, run.column(key), band, useless or key == "return/optimal")


def _verdict(run: Record) -> Html:
    found, last = Verdict.of(run.rows), run.rows[-1] if run.rows else {}
    words = tag("strong", found.headline), tag("p", found.evidence), tag("p", found.advice)
    gain = [
        tag(name, text) for name, text in zip(("strong", "p"), describe_gain(last), strict=False)
    ]
    beside = tag("div", *gain) if gain else _causes(last)
    return tag("div", tag("div", *words), beside, class_=f"figures verdict {found.cause}")


def _causes(last: Row) -> Html:
    shares = {n: last[k] for n, keys in _CAUSES.items() for k in keys if last.get(k) is not None}
    if last.get("regret/learned") is not None:
        return bar_chart("Causes", "The last policy's regret, in three parts.", shares)
    return bar_chart("Signs of trouble", "In the last round, from 0 to 1.", shares, full=1)


def _sensors(run: Record) -> Html:
    last = run.rows[-1] if run.rows else {}
    if "memory/finding" not in last:
        return Html()
    figures = {
        "regret/learned_status": "Exact regret",
        "certificate/regret_status": "A certificate",
    }
    withheld = [
        tag("p", f"{name} cannot be given, because the observation is not Markov.")
        for key, name in figures.items()
        if last.get(key) == NOT_MARKOV
    ]
    return section("Sensors and delays", tag("div", tag("p", last["memory/finding"]), *withheld))


def _summary(run: Record) -> Html:
    last = run.rows[-1] if run.rows else {}
    facts = {
        "Real steps": last.get("real_steps"),
        **({"Resets": last["resets"]} if "resets" in last else {}),
        "Evaluation steps": last.get("eval_steps"),
        **({"Wild rows set aside": last["set_aside"]} if "set_aside" in last else {}),
        "Rounds": len(run.rows),
        "Training seconds": last.get("train_seconds"),
    }
    tiles = [tag("div", tag("dt", name), tag("dd", number(n))) for name, n in facts.items()]
    headline, basis = _honest_return(run)
    words = tag("div", tag("strong", headline), tag("p", basis))
    return tag("div", words, tag("dl", *tiles, class_="facts"), class_="figures summary")


def _honest_return(run: Record) -> tuple[str, str]:
    """The figure and what it rests on. Never the score that chose the agent, as that is lucky."""
    if test := last_test(run.rows):
        low, high = number(test["return_low"]), number(test["return_high"])
        interval = "too little evidence" if "–" in (low, high) else f"{low} to {high}"
        basis = f"Round {test['round']}'s agent, averaged over {test['episodes']} fresh starts"
        return f"Return {number(test['return'])}", f"{basis}. 95% interval: {interval}."
    advice = "The agent has not been tested on fresh starts. To test it, run mbrl-il eval."
    if not len(played := run.known("train/return")):
        return "Return not measured", advice
    basis = "From the latest on-policy training episodes, whose actions were sampled."
    return f"Training return {number(played[-1])}", f"{basis} {advice}"


def _returns(run: Record, plot: _Plotter) -> list[Html]:
    if len(run.known("eval/return")):
        keys = {"eval/return": "each round's score"}
        about = "The deterministic policy on the few fixed starts that choose the agent."
    elif len(run.known("train/return")) or len(run.known("train/exploring_return")):
        keys = {"train/return": "on-policy episodes", "train/exploring_return": "with exploration"}
        about = "Training episodes, undiscounted. Their actions are sampled, so a little noisy."
    else:
        keys = {"train/reward": "on-policy steps"}
        about = "The mean reward a step, since no training episode has ended."
    seconds, without = run.column("train_seconds"), "Evaluation and tracking are not counted."
    timed = [Line(label, seconds, run.column(key)) for key, label in keys.items()]
    return [
        plot("Against real steps", about, keys),
        line_chart("Against training time", without, timed, "seconds"),
    ]


def _regret(plot: _Plotter) -> list[Html]:
    exact = {"regret/learned": "policy just learned", "regret/mean": "mean of the policies played"}
    chain = {
        "regret/instant": "regret of the policy played",
        "chain/signed": "signed",
        "chain/absolute": "absolute",
        "chain/advantage": "advantage loss",
        "regret/bound": "Theorem C.1, on the mean",
    }
    return [
        plot("Exact regret", "The optimal discounted return minus the policy's.", exact),
        plot(
            "Its bounds", "Tightest first. A vacuous one exceeds the range of returns.", chain, True
        ),
        plot(
            "Regret of the model, estimated",
            "Online loss minus the newest model's on the same steps, with a 95% interval.",
            {"estimate/hindsight_regret": "against the best model in hindsight"},
        ),
        plot(
            "Certificate",
            "A high-probability bound on the regret, from the counts alone.",
            {"certificate/regret": "certified regret"},
        ),
    ]


def _imagination(plot: _Plotter) -> list[Html]:
    exact = {"return/real": "real", "return/imagined": "imagined", "return/optimal": "optimal"}
    sampled = {"estimate/real_return": "real", "estimate/imagined_return": "imagined"}
    title = "Imagined against real return"
    return [
        plot(title, "Discounted and exact.", exact)
        or plot(title, "Discounted, estimated from on-policy steps, with a 95% interval.", sampled),
        plot(
            "One-step error",
            "On each round's steps, before fitting to them. 1 is no better than the mean.",
            {"estimate/online_loss": "squared error, as a share of the variance"},
            True,
        )
        or plot(
            "One-step error",
            "Exact, in units of value, where each round sampled and before fitting to it.",
            {"chain/loss": "absolute model-advantage"},
        ),
    ]


def _replayed(run: Record, plot: _Plotter) -> tuple[Html, Html]:
    """The model along real steps: the section on one episode, and the chart of its errors."""
    title = "Multi-step error"
    if not run.rows:
        return Html(), Html()
    try:
        agent = load(run.folder)
        # Only observations are drawn, and a rule such as a lambda could not be saved.
        vars(getattr(agent.model, "problem", agent.problem)).update(reward=None, terminated=None)
        rows = Screen(agent.data, agent.problem).data.all()
        seen = int(plot.steps[min(agent.round, len(run.rows)) - 1])
        unseen = len(rows) - seen >= _FEWEST_UNSEEN
        first = max(seen * unseen, len(rows) - _MOST_ROWS)
        errors = rollout_errors(
            agent.model, states_of(agent, rows, first, len(rows)), agent.view.problem.plain
        )
        source = "steps it had not seen" if unseen else "its own training steps"
        episode = trends(agent, rows, first, run.config, source)
    except Exception as error:  # the model may be a user's, and the rest of the page stands
        return Html(), tag("figure", tag("h3", title), tag("figcaption", f"Not available. {error}"))
    steps = np.arange(1, len(errors.model) + 1)
    lines = [
        Line(f"model of round {agent.round}", steps, errors.model),
        Line("guessing no change", steps, errors.standing_still, dashed=True),
    ]
    caption = f"Of the mean prediction along real actions, on {source}."
    chart = line_chart(title, caption, lines, "imagined steps")
    return section("One real episode", lead=episode), chart


class Errors(NamedTuple):
    """After 1, 2, ... steps. A continuous column counts in deviations, a discrete one as 0 or 1."""

    model: np.ndarray
    standing_still: np.ndarray  # of the guess that nothing changes


@torch.no_grad()
def rollout_errors(model: Model, rows: Transitions, problem: Problem) -> Errors:
    """Root mean square errors, for as many steps as the episodes in `rows` allow."""
    rng = derive_rng(0, device=problem.device)
    has_next = rows.follows().roll(-1)
    width = problem.observations.width  # of a state with a window, only the observation counts
    scale = rows.next_obs[:, :width].std(0, correction=0)
    discrete = torch.tensor(problem.observations.sizes, device=scale.device) > 0

    def error(once: Tensor, again: Tensor, real: Tensor) -> float:
        """Two independent guesses give the error of their mean, without their own noise."""
        once, again, real = (each[:, :width] for each in (once, again, real))
        continuous = torch.where(scale > 0, (once - real) * (again - real) / scale**2, 0)
        brier = ((once != real).float() + (again != real).float() - (once != again).float()) / 2
        return float(torch.where(discrete, brier, continuous).mean().clamp(min=0).sqrt())

    row = integers(len(rows), (_STARTS,), rng)
    first = once = again = rows.obs[row]
    errors: list[list[float]] = []
    while len(errors) < _HORIZON and (not errors or len(row.unique()) >= _FEWEST):
        once, again = (model.sample(obs, rows.action[row], rng).next_obs for obs in (once, again))
        errors.append(
            [error(*pair, rows.next_obs[row]) for pair in ((once, again), (first, first))]
        )
        goes_on = has_next[row]
        row, first, once, again = row[goes_on] + 1, first[goes_on], once[goes_on], again[goes_on]
    return Errors(*np.array(errors).T)
