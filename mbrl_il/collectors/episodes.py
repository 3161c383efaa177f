"""Collection from resets, the only access that most real systems give, and its explorers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mbrl_il.collectors.cutting import cut_length
from mbrl_il.core import Collector, Exploration, Explorer, Model, Plan, Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import InputError
from mbrl_il.nn.networks import Normaliser
from mbrl_il.nn.rollouts import open_loop
from mbrl_il.policies import ExternalPolicy, UniformPolicy
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, draw_seed, normal, uniform
from mbrl_il.recipe import RECIPE
from mbrl_il.spaces import Codec


def slack(taken: int) -> float:
    """How many steps a policy may run ahead of its share."""
    return max(RECIPE.least_slack, RECIPE.relative_slack * taken)


class MixedCollector(Collector):
    """Base of the collectors that mix the current policy with an explorer's.

    Args:
        explorer: Chooses the exploratory policy of each round.
        explore_share: The share of real steps that are exploratory.
    """

    transient: tuple[str, ...] = ("_exploratory",)

    def __init__(
        self, problem: Problem, *, explorer: Explorer | None = None, explore_share: float = 0.5
    ) -> None:
        if not 0 <= explore_share <= 1:
            raise InputError(f"explore_share must be between 0 and 1, not {explore_share}.")
        self.problem, self.explore_share = problem, explore_share
        self.explorer = explorer or Uniform(problem)
        self._exploratory: Policy = UniformPolicy(problem.actions)  # chosen anew each round

    def prepare(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Exploration:
        if self.explore_share:
            self._exploratory = self.explorer.policy(plan, model, data, rng)
        limit = self.system.episode_limit
        return Exploration(self.explore_share, self._exploratory, episode_limit=limit)


class EpisodeCollector(MixedCollector):
    """Plays each episode with whichever policy is behind on its share of the steps.

    Episodes carry across rounds, or short rounds would never see late states. A long episode
    passes to the other policy once its own is well ahead of its share.

    Args:
        short_episodes: Cut episodes once whole ones have shown that nothing new comes late.
    """

    transient = (*MixedCollector.transient, "_cut")
    taken = 0
    lead = 0.0  # exploratory steps beyond their share
    exploring = False
    _cut: int | None = None

    def __init__(
        self,
        problem: Problem,
        *,
        explorer: Explorer | None = None,
        explore_share: float = 0.5,
        short_episodes: bool = True,
    ) -> None:
        super().__init__(problem, explorer=explorer, explore_share=explore_share)
        self.short_episodes = short_episodes

    def prepare(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Exploration:
        # A table's exact regret assumes whole episodes.
        self._cut = cut_length(data) if self.short_episodes and not self.problem.pairs else None
        return super().prepare(plan, model, data, rng)

    def collect(self, policy: Policy, n: int, rng: Rng) -> Transitions:
        system = self.system
        cut = None if system.guard else self._cut  # a baseline is compared by whole episodes
        for _ in range(n):
            if system.obs is None or abs(self.lead) >= slack(self.taken):
                self.exploring = self.lead <= 0 < self.explore_share
            obs = system.reset(draw_seed(rng)) if system.obs is None else system.obs
            acting = self._exploratory if self.exploring else policy
            # An episode that has passed the cut is one of the whole ones.
            limit = cut if cut and system.episode_step < cut else math.inf
            system.step(acting.act(obs, rng), exploratory=self.exploring, limit=limit)
            self.taken += 1
            self.lead += self.exploring - self.explore_share
        return system.take()


class Curious(Explorer):
    """Imagines many action sequences, and starts on the one that gets furthest from the data.

    Where the reward tells good states from bad, it chooses among the sequences that pay best, and
    more and more rounds go to `Noisy` as the data grows. They do too once an episode has ended,
    since what is left to find is then mostly more ways to fail.

    Args:
        candidates: Sequences imagined at each decision.
        horizon: Their length.
        commit: Real steps between decisions.
    """

    def __init__(
        self, problem: Problem, *, candidates: int = 64, horizon: int = 24, commit: int = 12
    ) -> None:
        self.problem = problem
        self.candidates, self.horizon, self.commit = candidates, horizon, min(commit, horizon)

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        if not len(data):
            return UniformPolicy(self.problem.actions)
        guidance = _guidance(model, data, rng)
        if (chance := _curiosity(data, guidance)) < 1 and uniform((), rng) > chance:
            return Noisy(self.problem).policy(plan, model, data, rng)
        seen = data.pool(RECIPE.remembered, rng).next_obs
        forceful = not (self.problem.actions.finite or data.all().terminated.any())
        return CuriousPolicy(self, plan, model, seen, RECIPE.dropped * guidance, forceful)


def _guidance(model: Model, data: Dataset, rng: Rng) -> float:
    """How far the reward tells good states from bad ones, from 0 to 1.

    One that is constant, or only the action's cost, stays the same in another state.
    """
    rewards = data.all().reward
    poor = rewards.kthvalue(math.ceil(RECIPE.poor * len(data))).values  # not one rare penalty
    pittance = poor.lerp(rewards.max(), RECIPE.pittance)
    unpaid = float((data.latest().reward <= pittance).float().mean())
    rows = data.sample(RECIPE.remembered, rng)
    here = model.sample(rows.obs, rows.action, rng.clone_state()).reward
    elsewhere = model.sample(rows.obs.roll(1, 0), rows.action, rng).reward
    by_state = float((here - elsewhere).var() / (2 * here.var()).clamp(min=1e-30))
    return min(1 - unpaid**4, by_state / RECIPE.blind)


def _curiosity(data: Dataset, guidance: float) -> float:
    """The chance that a round is curious."""
    fading = RECIPE.few_rows / len(data)
    return fading if data.all().terminated.any() else max(fading, 1 - guidance)


class CuriousPolicy(Policy):
    def __init__(
        self,
        settings: Curious,
        plan: Plan,
        model: Model,
        seen: Tensor,
        dropped: float,
        forceful: bool,
    ) -> None:
        """`dropped` is the share of the candidates that are passed over for paying the least. With
        `forceful`, they are stretched toward the actions' limits, each by its own factor.
        """
        self.forceful = forceful
        self.settings, self.plan, self.model, self.dropped = settings, plan, model, dropped
        self.inputs = Normaliser(settings.problem.observations).to(seen.device)
        self.inputs.fit(seen)
        self.seen = self.inputs(seen)
        self.queue: list[Tensor] = []
        self.when_masked = UniformPolicy(settings.problem.actions)  # the plan's choice is no news

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        if rng is None:
            return self.plan.policy.act(obs)
        self.seen = torch.cat([self.seen, self.inputs(obs)])
        if not self.queue:
            self.queue = list(self._best_sequence(obs, rng)[: self.settings.commit, None])
        return self.queue.pop(0)

    def _best_sequence(self, obs: Tensor, rng: Rng) -> Tensor:
        n, horizon = self.settings.candidates, self.settings.horizon
        codec = self.settings.problem.actions
        # Each candidate holds its actions for its own typical time, from one step to all.
        drawn = codec.sample((horizon, n), rng)
        if self.forceful:  # uniform actions of many actuators seldom add up to much
            middle = (codec.low + codec.high) / 2
            drawn = middle + (drawn - middle) / (1 - uniform((n, 1), rng)) ** 2
            drawn = drawn.clamp(codec.low, codec.high)
        changes = uniform((horizon, n), rng) < horizon ** -uniform((n,), rng)
        latest = (changes * torch.arange(horizon, device=obs.device)[:, None]).cummax(0).values
        actions = drawn[latest, torch.arange(n, device=obs.device)]
        rollout = open_loop(self.model, actions, obs.expand(n, -1), rng)
        features = self.inputs(rollout.obs[2::2])
        distance = torch.cdist(features.flatten(0, 1), self.seen).amin(-1).view(-1, n)
        alive = rollout.alive()
        paid, novelty = (rollout.reward * alive[:-1]).sum(0), (distance * alive[2::2]).sum(0)
        return actions[:, novelty.where(paid >= paid.quantile(self.dropped), -1).argmax()]


class Noisy(Explorer):
    """The current policy with noise; uniform actions until there is data.

    Args:
        scale: For a Box, the noise's deviation as a share of half the range. For discrete
            actions, the probability of a uniform action.
        correlation: Between the noise of successive steps, for a Box.
    """

    def __init__(self, problem: Problem, *, scale: float = 0.3, correlation: float = 0.7) -> None:
        if not (0 <= scale <= 1 and 0 <= correlation < 1):
            raise InputError(f"scale ({scale}) and correlation ({correlation}) must be in [0, 1].")
        self.problem, self.scale, self.correlation = problem, scale, correlation

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        if not len(data):
            return UniformPolicy(self.problem.actions)
        return NoisyPolicy(plan.policy, self.problem.actions, self.scale, self.correlation)


class NoisyPolicy(Policy):
    def __init__(self, base: Policy, actions: Codec, scale: float, correlation: float) -> None:
        self.base, self.actions, self.scale, self.correlation = base, actions, scale, correlation
        self.noise = torch.zeros((), device=actions.device)

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        action, actions = self.base.act(obs, rng), self.actions
        if rng is None:
            return action
        if actions.finite:
            swap = uniform((obs.shape[0], 1), rng) < self.scale
            return torch.where(swap, actions.sample((obs.shape[0],), rng), action)
        fresh = math.sqrt(1 - self.correlation**2) * normal(action.shape, rng)
        self.noise = self.correlation * self.noise + fresh
        spread = self.scale * (actions.high - actions.low) / 2
        return (action + spread * self.noise).clamp(actions.low, actions.high)

    def probabilities(self, obs: Tensor, actions: Codec) -> Tensor:
        return (1 - self.scale) * self.base.probabilities(obs, actions) + self.scale / actions.count


class Uniform(Explorer):
    """Uniform actions."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        return UniformPolicy(self.problem.actions)


class Given(Explorer):
    """The user's own: a `Policy`, a function from an observation to an action, or an SB3 model."""

    def __init__(self, problem: Problem, policy: Policy | Callable[[Any], Any]) -> None:
        if getattr(getattr(policy, "view", None), "window", None):
            raise InputError(
                "An agent with memory cannot be the explorer, which acts only in part of an "
                "episode. To start from it, give it as the baseline."
            )
        self.given = policy if isinstance(policy, Policy) else ExternalPolicy(problem, policy)

    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        return self.given
