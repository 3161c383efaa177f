"""The contracts between the parts of Algorithm 1.

Observations and actions are float32 rows [B, width] in the env's own units (see `Codec`).
Components keep their state in attributes, and draw randomness only from the `rng` they are given.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mbrl_il.data import Dataset, Transitions
from mbrl_il.problem import Problem as Problem
from mbrl_il.randomness import Rng, categorical
from mbrl_il.spaces import Codec
from mbrl_il.systems.system import System

Metrics = dict[str, float]
Value = Callable[[Tensor], Tensor]  # obs [..., width] -> return [...], in real reward units


@dataclass(frozen=True)
class Outcomes:
    """K weighted successors of each of B pairs. Padding has probability 0."""

    prob: Tensor  # [B, K]; each row sums to 1
    next_obs: Tensor  # [B, K, width]
    reward: Tensor  # [B, K]
    continues: Tensor  # [B, K]: the probability that the episode goes on


@dataclass(frozen=True)
class Step:
    """One imagined successor of each of B pairs."""

    next_obs: Tensor  # [B, width]
    reward: Tensor  # [B]
    continues: Tensor  # [B]: the probability that the episode goes on


class Model(ABC):
    """Dynamics, reward and termination."""

    @abstractmethod
    def predict(self, obs: Tensor, action: Tensor, rng: Rng) -> Outcomes:
        """A table's successors with their probabilities, or draws from a network."""

    def sample(self, obs: Tensor, action: Tensor, rng: Rng) -> Step:
        outcomes = self.predict(obs, action, rng)
        drawn = torch.arange(len(obs), device=obs.device), categorical(outcomes.prob, rng)
        return Step(outcomes.next_obs[drawn], outcomes.reward[drawn], outcomes.continues[drawn])

    def disagreement(self, obs: Tensor, action: Tensor) -> Tensor:
        """How unsure the model is of each pair, in any unit: [B]. Planners avoid large values."""
        return obs.new_zeros(len(obs))


class Policy(ABC):
    """A snapshot of a way to act. Later planning does not change it."""

    @abstractmethod
    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        """Actions [B, action width]: sampled with `rng`, and deterministic without."""

    def probabilities(self, obs: Tensor, actions: Codec) -> Tensor:
        """What `act(obs, rng)` samples from: [B, actions.count]. Override it if `act` is random."""
        return torch.nn.functional.one_hot(actions.index(self.act(obs)), actions.count).float()


@dataclass(frozen=True)
class Plan:
    policy: Policy
    value: Value  # the policy's discounted return in the model


Loss = Callable[[Model, Transitions, Value, Rng], Tensor]  # one loss per row, unweighted: [B]


class ModelLearner(ABC):
    """The paper's OLALGORITHM."""

    one_shot = False  # whether a single update learns all that the data can teach it

    @abstractmethod
    def update(self, data: Dataset, value: Value, rng: Rng) -> Metrics:
        """Learn from `data`, whose latest batch was played under `value`."""

    @abstractmethod
    def model(self) -> Model:
        """A snapshot, which later updates do not change. It works before the first update too."""


class Planner(ABC):
    """The paper's POLICYUPDATE. It takes no real step."""

    @abstractmethod
    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        """Improve the policy in `model`. `data` offers real states to start from."""

    @abstractmethod
    def plan(self) -> Plan:
        """A snapshot, which later updates do not change. It works before the first update too."""


class Explorer(ABC):
    """Chooses the paper's exploratory policy, μ, for each round."""

    @abstractmethod
    def policy(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Policy:
        """`data` is empty in the first round."""


@dataclass(frozen=True)
class Exploration:
    """How a round's exploratory samples were drawn. It defines ν of Theorem C.1."""

    share: float
    policy: Policy | None = None  # followed from resets, or else:
    pairs: Tensor | None = None  # [S, A] probabilities, sampled directly
    episode_limit: int | None = None  # None when episodes stop with probability 1 - γ a step


class Collector(ABC):
    """Spends real steps, through `self.system`, which is set before the first round."""

    system: System
    sets_states = False  # whether it puts the env in chosen states, whose past is then unknown

    def prepare(self, plan: Plan, model: Model, data: Dataset, rng: Rng) -> Exploration | None:
        """Choose the coming round's exploration and describe it, if it can be described."""
        return None

    @abstractmethod
    def collect(self, policy: Policy, n: int, rng: Rng) -> Transitions:
        """Take exactly `n` real steps and return them."""
