"""A run's `baseline` and `limits`, from the options to the wrappers that heed them."""

import sys
from pathlib import Path
from typing import Any

import torch

from mbrl_il.agent import Agent
from mbrl_il.config import layout
from mbrl_il.config.options import check_options
from mbrl_il.config.settings import Settings
from mbrl_il.core import Planner
from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.identification.held_out import Lags
from mbrl_il.imports import import_path
from mbrl_il.problem import Problem
from mbrl_il.process import as_user, seeded
from mbrl_il.randomness import derive_rng
from mbrl_il.shielding.baseline import Controller, Copier
from mbrl_il.shielding.borrowed import Borrowed, EnvTerms
from mbrl_il.shielding.limits import Limits
from mbrl_il.shielding.pid import Carrier
from mbrl_il.shielding.planners import LimitedPlanner, ShieldedPlanner
from mbrl_il.storage.saved_agent import load
from mbrl_il.view import View


class Safeguards:
    """The controller and the limits, each None if it is not given, and each tried once."""

    def __init__(self, settings: Settings, problem: Problem) -> None:
        self.limits = None if settings.limits is None else Limits(problem, settings.limits)
        self.controller, self.reported = None, set[str]()
        if settings.baseline is not None:
            self.controller = Controller(problem, _baseline(settings.baseline, problem))
            self.controller.borrowed = _borrowed(self.controller)
        self._has_no_steps = not settings.steps
        if self.limits and self.controller and problem.observations.finite:
            raise InputError(
                "A baseline with limits needs a continuous observation: on a finite problem, "
                "nothing tells where an untried action leads. Give only one of the two, or "
                "declare the observations as a Box."
            )

    @property
    def least_window(self) -> Lags:
        """The past observations and actions that the baseline's copy needs."""
        return Lags(self.controller.memory, self.controller.memory) if self.controller else Lags()

    def around(self, planner: Planner, problem: Problem) -> Planner:
        """`planner`, made to heed them on the states of `problem`."""
        window, least = problem.window, max(self.least_window)
        if (min(window.past_observations, window.past_actions) if window else 0) < least:
            raise InputError(
                f"The baseline has a memory, so the option memory must be at least {least}."
            )
        if self.controller:
            with seeded(derive_rng(0, device=problem.device)), torch.no_grad():
                copier = Copier(problem, self.controller, acts_first=self._has_no_steps)
            return ShieldedPlanner(problem, planner, self.limits, copier)
        return LimitedPlanner(problem, planner, self.limits) if self.limits else planner

    def columns(self, rows: Transitions) -> set[int]:
        """Those of the observation that either reads, and that must never be ignored."""
        return set().union(*(each.columns(rows) for each in (self.limits, self.controller) if each))


def _borrowed(controller: Controller) -> Borrowed | None:
    """The policy of an agent or of an SB3 model, which then needs no copy."""
    source, problem = controller.source, controller.problem
    if isinstance(source, Agent):
        usable = source.problem.device == problem.device and not isinstance(source.policy, Carrier)
        usable &= not source.view.problem.quantities.action  # only `predict` rounds those
        return Borrowed(source.policy, source.view) if usable else None
    base = sys.modules.get("stable_baselines3.common.base_class")  # loaded if it is theirs
    if not (base and isinstance(source, base.BaseAlgorithm)) or controller.memory:
        return None
    from mbrl_il.planners.sb3 import SB3Policy

    adapter: Any = EnvTerms(problem, squashed=source.policy.squash_output)
    return Borrowed(SB3Policy(source.policy, adapter).to(problem.device), View(problem))


def _baseline(given: Any, problem: Problem) -> Any:
    """From the thing itself, a saved agent, an import path, or a class with `init_args`."""
    options: dict[str, Any] = {}
    if isinstance(given, dict):
        if "class_path" not in given or given.keys() - {"class_path", "init_args"}:
            raise InputError(f"The baseline takes class_path and init_args, not {given}.")
        given, options = given["class_path"], given.get("init_args") or {}
    if isinstance(given, str | Path):
        path = Path(given)
        saved = (path / layout.AGENT).is_file() or path.suffix == Path(layout.AGENT).suffix
        named = isinstance(given, str) and not saved and len(path.parts) == 1
        given = import_path(str(given)) if named else load(path, device=problem.device)
    if isinstance(given, type) or options:
        options = check_options(given, options, "The baseline")
        try:
            given = as_user(given, **options)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"The baseline could not be built. {cause}") from error
    known = given.problem if isinstance(given, Agent) else given
    if hasattr(known, "observation_space") and hasattr(known, "action_space"):
        try:
            problem.require_spaces(known)
        except InputError as error:
            raise InputError(f"The baseline does not fit the env. {error}") from None
    return given
