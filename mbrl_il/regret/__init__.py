"""How far a run is from optimal, and why. docs/regret.md lists the keys of the rows."""

from collections.abc import Callable

import gymnasium as gym

from mbrl_il.core import Problem
from mbrl_il.regret.rows import Row, Tracker

__all__ = ["Row", "Tracker", "default_trackers"]


def default_trackers(
    env: gym.Env, problem: Problem, *, certificate: Callable[[Problem], Tracker] | None = None
) -> list[Tracker]:
    """The trackers of a run. A row in which `certificate/met` is true ends the run."""
    return [certificate(problem)] if certificate else []
