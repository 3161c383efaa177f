"""Stops a run before it plans in a model that returns nonsense."""

import torch

from mbrl_il.core import Model, Problem
from mbrl_il.data import Dataset
from mbrl_il.errors import ModelError
from mbrl_il.randomness import Rng

_STARTS, _STEPS = 32, 10
_MAX_GROWTH = 1e6  # times the largest observed number


@torch.no_grad()
def check_model(model: Model, data: Dataset, problem: Problem, rng: Rng) -> None:
    """Roll the model out briefly from real states, and raise `ModelError` if it blows up."""
    name, batch = type(model).__name__, data.sample(_STARTS, rng)
    seen = torch.cat([data.latest().next_obs, batch.obs, batch.next_obs]).abs().max()
    obs = batch.obs
    for count in range(1, 2 if problem.observations.finite else _STEPS + 1):
        step = model.sample(obs, batch.action, rng)
        for part, numbers in vars(step).items():
            if not bool(numbers.isfinite().all()):
                raise ModelError(f"The model {name} predicted NaN or infinity as {part}.")
        obs = step.next_obs
        if not problem.observations.finite and obs.abs().max() > _MAX_GROWTH * seen > 0:
            raise ModelError(
                f"The model {name} diverges: after {count} imagined steps an observation reaches "
                f"{obs.abs().max():.3g}, where real ones are near {seen:.3g}."
            )
