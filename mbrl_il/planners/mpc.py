"""Model-predictive control by the cross-entropy method, as in PETS (Chua and others, 2018), with
a learned first guess and terminal value, as in TD-MPC (Hansen and others, 2022).
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.core import Metrics, Model, Plan, Planner, Policy
from mbrl_il.data import Dataset
from mbrl_il.defaults import supplied
from mbrl_il.errors import InputError
from mbrl_il.nn.rollouts import imagine, open_loop
from mbrl_il.planners.gradient import GradientPlanner
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, categorical, normal, uniform

_ELITE_SHARE = 0.125
_PARTICLES = 4  # rollouts that score one candidate
_LEAST_DISTANCE = 0.1  # of a first candidate from the guess, where a uniform one has 1


class ModelPredictive(Planner):
    """Searches for the best action sequence at every step. `GradientPlanner` supplies the first
    guess and the terminal value, which is also the value of the plan.

    Args:
        horizon: The length of a sequence.
        candidates: Sequences a refinement.
        refinements: Times that the search distribution is refitted to the best candidates.
        iterations: Updates of the first guess and the terminal value, a round.
        guide: Further options of the `GradientPlanner`.
    """

    tuned_as = "mpc"

    @supplied
    def __init__(
        self,
        problem: Problem,
        *,
        horizon: int = 6,
        candidates: int = 48,
        refinements: int = 2,
        iterations: int | None = None,
        guide: dict,
    ) -> None:
        if min(horizon, candidates, refinements) < 1:
            raise InputError("horizon, candidates and refinements must each be at least 1.")
        self.problem, self.search = problem, (horizon, candidates, refinements)
        self.guide = GradientPlanner(problem, iterations=iterations, **guide)
        self.model: Model | None = None

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        self.model = model
        return self.guide.update(model, data, rng)

    def plan(self) -> Plan:
        guide = self.guide.plan()
        if self.model is None:
            return guide
        return Plan(SearchPolicy(self.problem, self.model, guide, *self.search), guide.value)


class SearchPolicy(Policy):
    """Deterministic: the search at each observation starts from the same seed."""

    def __init__(
        self,
        problem: Problem,
        model: Model,
        guide: Plan,
        horizon: int,
        candidates: int,
        refinements: int,
    ) -> None:
        self.actions, self.gamma = problem.actions, problem.gamma
        self.model, self.guide = model, guide
        self.particles, self.elite_share = _PARTICLES, _ELITE_SHARE
        self.least_distance = _LEAST_DISTANCE
        self.horizon, self.candidates, self.refinements = horizon, candidates, refinements

    @torch.no_grad()
    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        fixed = torch.Generator(obs.device)
        return torch.stack([self._search(row[None], fixed.manual_seed(0)) for row in obs])

    @property
    def preferences(self) -> Callable[[Tensor], Tensor] | None:
        return getattr(self.guide.policy, "preferences", None)

    def _search(self, obs: Tensor, rng: Rng) -> Tensor:
        guided = imagine(self.model, self.guide.policy.act, obs, self.horizon, rng)
        guessed = torch.stack(guided.actions)
        drawn, best = self._scatter(guessed, rng), guessed
        for _ in range(self.refinements):
            sequences = torch.cat([best, drawn], dim=1)  # [horizon, candidates, width]
            order = self._returns(obs, sequences, rng).argsort(descending=True, stable=True)
            elites = sequences[:, order[: max(2, round(self.elite_share * self.candidates))]]
            drawn, best = self._refit(elites, rng), elites[:, :1]
        return best[0, 0]

    def _scatter(self, guessed: Tensor, rng: Rng) -> Tensor:
        """Candidates from next to the guess to uniform."""
        anything = self.actions.sample((self.horizon, self.candidates), rng)
        distance = torch.linspace(self.least_distance, 1, self.candidates, device=rng.device)
        distance = distance[:, None]
        if self.actions.finite:
            return torch.where(uniform(anything.shape, rng) < distance, anything, guessed)
        return guessed.lerp(anything, distance)

    def _refit(self, elites: Tensor, rng: Rng) -> Tensor:
        """Draws from the Gaussian, or the categorical distribution, that fits the elites."""
        actions, shape = self.actions, (self.horizon, self.candidates, self.actions.width)
        if actions.finite:
            counts = functional.one_hot((elites - actions.low).long()).sum(1, keepdim=True)
            return categorical(counts.float().expand(*shape, -1), rng) + actions.low
        deviation, mean = torch.std_mean(elites, dim=1, keepdim=True)
        return (mean + deviation * normal(shape, rng)).clamp(actions.low, actions.high)

    def _returns(self, obs: Tensor, sequences: Tensor, rng: Rng) -> Tensor:
        # Tiled, so that each candidate meets every member of an ensemble.
        actions = sequences.repeat(1, self.particles, 1)
        rollout = open_loop(self.model, actions, obs.expand(actions.shape[1], -1), rng)
        last = self.guide.value(rollout.obs[-1]).expand(self.horizon, -1)
        return rollout.returns(last, self.gamma, trace=1.0)[0].view(self.particles, -1).mean(0)
