"""Section 3.3 of the paper: which simulator should a policy for the real system be trained in?"""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from mbrl_il.agent import Agent
from mbrl_il.config.settings import Settings
from mbrl_il.config.text import expanded
from mbrl_il.config.wiring import make_problem
from mbrl_il.core import Model
from mbrl_il.errors import EnvError, InputError, MbrlError
from mbrl_il.identification.perception import MEMORY_KEYS
from mbrl_il.logs import SpacesOnly, write_transitions
from mbrl_il.outliers import sound_rows
from mbrl_il.problem import Problem
from mbrl_il.process import borrowed_globals, computing
from mbrl_il.randomness import derive_rng
from mbrl_il.reports.wandb_logger import WandbLogger
from mbrl_il.runs.run import Run
from mbrl_il.runs.training import finish, progress_bar
from mbrl_il.simulators.candidates import MAX_CANDIDATES, blaming, checked_simulator, make_simulator
from mbrl_il.simulators.continuous import ContinuousScorer
from mbrl_il.simulators.expert import BroughtPolicy, resolved
from mbrl_il.simulators.finite import FiniteScorer
from mbrl_il.simulators.ranking import RankedSimulator, Ranking
from mbrl_il.simulators.uncertainty import MIN_ROWS, Measured, ties
from mbrl_il.systems.signals import sigterm_as_exit
from mbrl_il.systems.system import HeldEnv
from mbrl_il.view import View

_DEFAULT_STEPS, _DEFAULT_TABLE_STEPS = 2000, 20_000
_ROUNDS, _TABLE_ROUNDS = 8, 100  # an approximate expert is enough
_LOW_COVERAGE = 0.9


def rank(
    real: Any,
    simulators: Mapping[str, Any] | Sequence[Any],
    *,
    steps: int | None = None,
    seed: int = 0,
    logs: Any = None,
    expert: Any = None,
    out: str | Path | bool | None = None,
    wandb: str | bool | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Ranking:
    """Rank `simulators`, best first, by their error in what an expert's real value depends on.

    Args:
        real: The real system, as `train` takes it, or None if there are only logs.
        simulators: By name: envs, ids, factories, mappings of `perturbed`'s options, models,
            agents, run folders or `FiniteMDP`s.
        steps: The most real steps. By default 0 with logs, else 2,000 (20,000 for a table).
        logs: Real transitions: a file, or `Transitions`.
        expert: An agent, an SB3 model, or a function from an observation to an action, or a
            run folder or import path. By default one is learned from the real data.
        out: A new folder for the ranking and for the expert's run, which keeps the real steps.
            As in `train`, a real system gets one unless this is False.
        wandb: A project to log the ranking table to.
        options: Of `train`, for learning the expert, such as `gamma` or `log_columns`.
    """
    settings = Settings.checked(
        expanded(
            {"env": "logs" if real is None else real, "steps": steps or 0, "seed": seed}, options
        )
    )
    built = _build(simulators, settings)
    if real is None and (logs is None or steps):
        raise InputError("Without a real env, give logs and no steps.")
    with sigterm_as_exit(), ExitStack() as made:
        source = _like(built) if real is None else real
        held = made.enter_context(closing(HeldEnv(source, options.pop("kwargs", None), None)))
        problem = make_problem(settings, held.env)
        for name, simulator in built.items():
            with blaming(f"Simulator {name!r}"):
                checked_simulator(simulator, problem, held.env)
        options = _expert_options(settings, problem, steps, logs, expert) | options
        if isinstance(real, str | type):  # by its name, so that the run's config can make it again
            made.close()
            options["kwargs"] = settings.kwargs
        elif held.env is not source:
            source = held.release
        run = Run(source, seed=seed, logs=logs, out=out, **options)
        if run.folder:
            run.advice = f"mbrl_il.rank(..., logs=mbrl_il.load({str(run.folder.path)!r}).data)"
        agent = finish(run, progress)
    steps, folder = agent.metrics[-1]["real_steps"], agent.folder
    if len(agent.data) < MIN_ROWS:
        raise InputError(f"Ranking needs at least {MIN_ROWS} real steps, not {len(agent.data)}.")

    if folder and steps:
        write_transitions(folder / "real.csv", agent.data.all(), problem)
    try:
        with computing(settings.threads), torch.no_grad():
            ranking = _score(agent, built, seed, steps, progress)
    except BaseException as stop:
        stop.agent = agent  # type: ignore[attr-defined]
        kept = folder / "real.csv" if folder and steps else "this exception's `agent.data`"
        stop.add_note(f"The real data is kept in {kept}. Rank again with it as the logs.")
        raise
    if folder:
        ranking.save(folder)
    table_rows = [asdict(row) | {"ties": ", ".join(row.ties)} for row in ranking]
    WandbLogger(wandb).log_table("ranking", table_rows, {"real_steps": steps, "seed": seed})
    return ranking


def _expert_options(
    settings: Settings, problem: Problem, steps: int | None, logs: Any, expert: Any
) -> dict[str, Any]:
    if steps is None:
        table = problem.suits_table(_DEFAULT_TABLE_STEPS)
        steps = 0 if logs is not None else _DEFAULT_TABLE_STEPS if table else _DEFAULT_STEPS
    if logs is None and steps < MIN_ROWS:
        raise InputError(f"Ranking needs at least {MIN_ROWS} real steps, not {steps}.")
    rounds = _TABLE_ROUNDS if problem.suits_table(steps) else _ROUNDS
    chosen: dict[str, Any] = {
        "steps": steps,
        "eval_episodes": 0,
        "track_regret": False,
        "quantities": False,
        "round_steps": max(math.ceil(steps / rounds), 50),
    }
    if expert is not None:
        if settings.planner is not None:
            raise InputError("Give an expert, or a planner to learn one with, but not both.")
        chosen |= {"planner": partial(BroughtPolicy, expert=expert), "ignore_useless": False}
        if isinstance(agent := resolved(expert), Agent) and agent.view.window:
            chosen["memory"] = dict(zip(MEMORY_KEYS, agent.view.window.sizes, strict=False))
    return chosen


def _score(
    agent: Agent, simulators: dict[str, Any], seed: int, steps: int, progress: bool | None
) -> Ranking:
    problem = agent.view.problem  # with no channel ignored, since simulators are set from the rows
    rows = View(problem).states(sound_rows(agent.data.all(), agent.problem))
    with borrowed_globals(rng := derive_rng(seed, 0, "value", problem.device)):
        scorer: Any = (
            FiniteScorer(problem, rows, agent.policy)
            if agent.problem.suits_table(len(rows))
            else ContinuousScorer(problem, rows, agent.policy, agent.model, rng)
        )
    answers, failed = {}, []
    for name, simulator in progress_bar(simulators.items(), desc="simulators", shown=progress):
        # The same draws for each, so that noise cancels in their differences.
        with borrowed_globals(rng := derive_rng(seed, 0, "simulator", problem.device)):
            try:
                answers[name] = scorer.ask(simulator, rng)
            except MbrlError as error:  # the real steps are paid for, so the others go on
                failed.append(RankedSimulator(name, error=str(error)))
    notes = [f"{row.name} failed. {row.error}" for row in failed]
    if not answers:
        raise EnvError(" ".join(["No simulator could be scored.", *notes]))

    measured = dict(zip(answers, scorer.measure(list(answers.values())), strict=True))
    ranked = _rows(measured)
    if rows.reward.min() == rows.reward.max() and not (rows.reward.any() and rows.terminated.any()):
        notes.append(
            "Every real step paid the same, so the expert's value is flat and errors in the "
            "dynamics go unseen. Spend more real steps, or bring an expert."
        )
    if patchy := [row for row in ranked if row.coverage < _LOW_COVERAGE]:
        shares = ", ".join(f"{row.name} ({row.coverage:.0%})" for row in patchy)
        notes.append(f"Compared on only part of the real data: {shares}.")
    if scorer.ignored:
        notes.append(
            f"The expert's value hardly depends on {', '.join(scorer.ignored)}, so errors there "
            "count for nothing."
        )
    if finding := agent.metrics[-1].get("memory/finding"):
        notes.append(finding)
    best = ranked[0]
    faults = scorer.faults(answers[best.name]) if best.score > measured[best.name].rounding else {}
    expert = replace(agent, value=scorer.plan.value)
    return Ranking((*ranked, *failed), faults, expert, steps, tuple(notes))


def _rows(measured: dict[str, Measured]) -> list[RankedSimulator]:
    names = sorted(
        measured, key=lambda n: (measured[n].estimates[0, 0], measured[n].prediction_error)
    )
    ordered, rows = [measured[name] for name in names], []
    for name, each, tied in zip(names, ordered, ties(ordered), strict=True):
        others = tuple(
            other for other, tie in zip(names, tied, strict=True) if tie and other != name
        )
        figures = *each.interval(), each.signed, each.prediction_error, each.regret
        rows.append(RankedSimulator(name, *figures, others, each.method, each.coverage))
    return rows


def _build(simulators: Any, settings: Settings) -> dict[str, gym.Env | Model]:
    if isinstance(simulators, list | tuple):
        names = [each if isinstance(each, str) else f"#{i}" for i, each in enumerate(simulators)]
        given = list(zip(names, simulators, strict=True))
    elif isinstance(simulators, Mapping):
        given = [(str(name), spec) for name, spec in simulators.items()]
    else:
        raise InputError(
            f"Give the simulators as a mapping of names, or a list, not {simulators!r}."
        )
    if not 0 < len(given) <= MAX_CANDIDATES:
        raise InputError(f"Give 1 to {MAX_CANDIDATES} simulators, not {len(given)}.")
    built = {}
    for name, spec in given:
        if name in built:
            raise InputError(f"Two simulators are named {name!r}.")
        with blaming(f"Simulator {name!r}"):
            built[name] = make_simulator(spec, settings.env, settings.kwargs)
    return built


def _like(simulators: dict[str, Any]) -> gym.Env:
    for simulator in simulators.values():
        if hasattr(spaces := getattr(simulator, "problem", simulator), "observation_space"):
            return SpacesOnly(spaces.observation_space, spaces.action_space)
    raise InputError(
        "No simulator has spaces to read the logs by. Give the real env, with steps=0."
    )
