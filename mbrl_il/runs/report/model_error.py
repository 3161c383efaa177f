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

    def error(guess: Tensor, real: Tensor) -> float:
        continuous = torch.where(scale > 0, (guess - real) / scale, 0).square()
        return float(torch.where(discrete, (guess != real).float(), continuous).mean().sqrt())

    row = integers(len(rows), (_STARTS,), rng)
    first = imagined = rows.obs[row]
    errors = []
    while len(errors) < _HORIZON and (not errors or len(row.unique()) >= _FEWEST):
        imagined = model.sample(imagined, rows.action[row], rng).next_obs
        errors.append([error(guess, rows.next_obs[row]) for guess in (imagined, first)])
        goes_on = follows[row]
        row, imagined, first = row[goes_on] + 1, imagined[goes_on], first[goes_on]
    return Errors(*np.array(errors).T)
