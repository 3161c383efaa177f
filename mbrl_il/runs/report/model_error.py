"""How a model's error grows when it runs on its own along real actions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mbrl_il.core import Model, Problem
from mbrl_il.data import Transitions
from mbrl_il.randomness import derive_rng, integers

_STARTS, _FEWEST, _HORIZON = 256, 8, 20


class Errors(NamedTuple):
    """After 1, 2, ... steps. A continuous column counts in deviations, a discrete one as 0 or 1."""

    model: np.ndarray
    standing_still: np.ndarray  # of the guess that nothing changes


@torch.no_grad()
def rollout_errors(model: Model, rows: Transitions, problem: Problem) -> Errors:
    """Root mean square errors, for as many steps as the episodes in `rows` allow."""
    rng = derive_rng(0, device=problem.device)
    follows = (rows.next_obs[:-1] == rows.obs[1:]).all(1) & ~(rows.terminated | rows.truncated)[:-1]
    follows = torch.cat([follows, follows.new_zeros(1)])
    scale = rows.next_obs.std(0, correction=0)
    discrete = torch.tensor(problem.observations.sizes, device=scale.device) > 0

    def error(once: Tensor, again: Tensor, real: Tensor) -> float:
        """Two independent guesses give the error of their mean, without their own noise."""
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
        goes_on = follows[row]
        row, first, once, again = row[goes_on] + 1, first[goes_on], once[goes_on], again[goes_on]
    return Errors(*np.array(errors).T)
