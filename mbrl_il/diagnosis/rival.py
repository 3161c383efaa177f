"""A second opinion on the planner: other ways to act, found in the same model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mbrl_il.core import Model
from mbrl_il.nn.networks import Normaliser
from mbrl_il.problem import MAX_TABLE_PAIRS, Problem
from mbrl_il.randomness import Rng, normal

Act = Callable[[Tensor, int], Tensor]  # from states, and the steps since the start, to actions
_CANDIDATES, _ELITES, _REFINEMENTS = 48, 6, 4
_KNOTS, _FIRST_SPREAD = 8, 1.5
_ENDED = 0.004  # a chance of going on that is not worth following


class Played(NamedTuple):
    reward: Tensor  # [steps, B], times the chance that the step is reached
    reached: Tensor  # [steps, B]: that chance
    obs: list[Tensor]  # after each step, until it stopped


def play(model: Model, act: Act, obs: Tensor, steps: int, rng: Rng) -> Played:
    """Unlike a planner's rollout it may be long, so it stops once nearly all have ended."""
    played = Played(obs.new_zeros(steps, len(obs)), obs.new_zeros(steps, len(obs)), [])
    alive = obs.new_ones(len(obs))
    for time in range(steps):
        step = model.sample(obs, act(obs, time), rng)
        played.reward[time], played.reached[time] = alive * step.reward, alive
        alive = alive * step.continues
        obs = step.next_obs.where(alive[:, None] > _ENDED, obs)  # past its end, it may diverge
        played.obs.append(obs)
        if alive.mean() <= _ENDED:
            break
    return played


def solved(model: Model, problem: Problem, obs: Tensor, rng: Rng) -> Act | None:
    """The optimal policy of a model that lists its outcomes. None for one that draws them."""
    if not 0 < problem.pairs <= MAX_TABLE_PAIRS:
        return None
    action = problem.actions.sample((len(obs),), rng)
    once, again = (model.predict(obs, action, rng) for _ in range(2))
    if not (once.next_obs.equal(again.next_obs) and once.reward.equal(again.reward)):
        return None
    from mbrl_il.tabular import FiniteMDP  # SciPy loads only for finite problems

    best = torch.as_tensor(FiniteMDP.from_model(model, problem).optimal_policy(), device=obs.device)
    return lambda state, _: problem.actions.rows(best[problem.observations.index(state)])


class Search:
    """The cross-entropy method, over controllers that add linear feedback to a timetable.

    The timetable can swing a load up, and the feedback can balance it or answer noise. It needs
    neither the planner's value nor its policy, since either may be what is wrong.
    """

    def __init__(self, problem: Problem, seen: Tensor, steps: int) -> None:
        self.actions, self.steps = problem.actions, steps
        self.inputs = Normaliser(problem.observations).to(seen.device)
        self.inputs.fit(seen)
        self.features = problem.observations.feature_width

    def best(self, model: Model, starts: Tensor, rng: Rng) -> Tensor:
        """For each start, the weights of a controller: [starts, knots + features, outputs]."""
        n, shape = len(starts), (_KNOTS + self.features, self.actions.feature_width)
        # The first candidates range from all timetable to all feedback.
        weights = _FIRST_SPREAD * normal((_CANDIDATES, n, *shape), rng)
        blend = torch.linspace(0, 1, _CANDIDATES, device=rng.device)[:, None, None, None]
        weights[:, :, :_KNOTS] *= 1 - blend
        weights[:, :, _KNOTS:] *= blend * 2 / self.features**0.5
        for _ in range(_REFINEMENTS):
            obs = starts.repeat(_CANDIDATES, 1)
            paid = play(model, self.controller(weights.flatten(0, 1)), obs, self.steps, rng).reward
            order = paid.sum(0).nan_to_num(-torch.inf).view(_CANDIDATES, n).topk(_ELITES, 0).indices
            elites = weights[order, torch.arange(n, device=rng.device)]
            deviation, mean = torch.std_mean(elites, 0)
            weights = mean + deviation * normal(weights.shape, rng)
            weights[:2] = torch.stack([mean, elites[0]])
        return elites[0]

    def controller(self, weights: Tensor) -> Act:
        actions, feedback = self.actions, weights[:, _KNOTS:].contiguous()

        def act(obs: Tensor, time: int) -> Tensor:
            output = (self.inputs(obs)[..., None] * feedback).sum(1)
            output = output + weights[:, time * _KNOTS // self.steps]
            if actions.finite:
                scores = output.split(actions.sizes, -1)
                return torch.stack([each.argmax(-1) for each in scores], -1) + actions.low
            return actions.low + (actions.high - actions.low) * (output.clamp(-1, 1) + 1) / 2

        return act
