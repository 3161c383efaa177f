"""How far a run is from optimal, and why. docs/regret.md lists the keys of the rows."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from mbrl_il.errors import InputError
from mbrl_il.problem import MAX_TABLE_PAIRS, Problem
from mbrl_il.process import as_user
from mbrl_il.regret.estimates import OnlineLoss, ReturnGapTracker
from mbrl_il.regret.estimates import estimate_model_advantage as estimate_model_advantage
from mbrl_il.regret.estimates import (
    estimate_performance_difference as estimate_performance_difference,
)
from mbrl_il.regret.symptoms import Symptoms
from mbrl_il.regret.tracker import Harmless
from mbrl_il.regret.tracker import Tracker as Tracker
from mbrl_il.systems.masking import MaskReader

if TYPE_CHECKING:
    from mbrl_il.regret.certificate import Certificate as Certificate
    from mbrl_il.regret.exact import ExactTracker as ExactTracker
    from mbrl_il.regret.exact import regret_chain as regret_chain
    from mbrl_il.regret.exact import theorem_c1 as theorem_c1


def default_trackers(env: gym.Env, problem: Problem) -> list[Tracker]:
    """Exact tracking where a table describes `env`, and estimates elsewhere."""
    masks = MaskReader(env, problem.actions, as_user)
    # `action_masks()` tells only of the current state, and J* depends on the masks of all.
    if 0 < problem.pairs <= MAX_TABLE_PAIRS and not problem.window and masks.holder is None:
        from mbrl_il.regret.exact import ExactTracker
        from mbrl_il.tabular import FiniteMDP

        with suppress(InputError):  # no table, one that a wrapper departs from, or not an MDP
            real = FiniteMDP.from_known_env(env, problem.gamma)
            return [Harmless(ExactTracker(problem, real, masks=masks.table(problem.observations)))]
    return [Harmless(tracker(problem)) for tracker in (OnlineLoss, ReturnGapTracker, Symptoms)]


def __getattr__(name: str) -> Any:
    """The names for finite problems load SciPy, which a continuous run should not wait for."""
    if name not in ("Certificate", "ExactTracker", "regret_chain", "theorem_c1"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "certificate" if name == "Certificate" else "exact"
    return getattr(import_module(f"{__name__}.{module}"), name)
