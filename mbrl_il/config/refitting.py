"""A run's settings, once some of its discrete columns have turned out to be quantities."""

import sys
from dataclasses import replace
from typing import Any

from mbrl_il.config.settings import Settings
from mbrl_il.config.wiring import fill_defaults
from mbrl_il.problem import Problem

_REFITTED = "learner", "planner", "explorer", "round_steps"


def refitted(settings: Settings, problem: Problem) -> Settings:
    """`settings` were filled in for the spaces as they are declared. What was a default there
    becomes the default for `problem`, and what the user chose is kept.
    """
    if not any(problem.quantities):
        return settings
    declared = problem.counting()
    budget = sys.maxsize if settings.learner == "counts" else 0
    blank: dict[str, Any] = dict.fromkeys(_REFITTED)
    usual = fill_defaults(replace(settings, **blank), declared, budget)
    chosen = {name: _beyond(getattr(settings, name), getattr(usual, name)) for name in _REFITTED}
    return fill_defaults(replace(settings, **chosen), problem.plain, 0)


def _beyond(given: Any, usual: Any) -> Any:
    """What `given` sets otherwise than `usual`, or None."""
    if given == usual:
        return None
    mappings = isinstance(given, dict) and isinstance(usual, dict)
    if not mappings or given.get("class_path") != usual.get("class_path"):
        return given
    return {
        key: _beyond(part, usual.get(key)) for key, part in given.items() if part != usual.get(key)
    }
