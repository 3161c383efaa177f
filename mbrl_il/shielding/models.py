"""What a planner gets in place of the learner's model, so that any planner keeps the limits."""

import copy
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.core import Model, Outcomes, Policy, Step
from mbrl_il.data import Transitions
from mbrl_il.randomness import Rng, integers, late_integers, normal, uniform
from mbrl_il.shielding.limits import Excess
from mbrl_il.shielding.posterior import DRAWS
from mbrl_il.shielding.shield import Shield
from mbrl_il.shielding.surrogate import Surrogate, saturating_error

Predicted = TypeVar("Predicted", Outcomes, Step)
_PAIRS, _UPDATES, _DRIFT_STEPS = 1024, 250, 8
# These are shares of the room that the baseline usually has.
_BLUR, _BUFFER = 0.02, 0.03
_PENALTY = 1.5  # times the spread of the rewards, for asking for all that room more than there is


class ShieldedModel(Model):
    """`model` with the shield on. A refused action becomes the baseline's, and costs a penalty.

    Args:
        margin: Predicts the look-ahead's, at a small part of its cost.
    """

    def __init__(
        self, model: Model, shield: Shield, margin: Surrogate | None, spread: float
    ) -> None:
        self.model, self.shield, self.margin = model, shield, margin
        self.penalty = _PENALTY * spread

    def predict(self, obs: Tensor, action: Tensor, rng: Rng) -> Outcomes:
        sent, penalty = self.send(obs, action)
        found = self.model.predict(obs, sent, rng)
        return replace(found, reward=found.reward - penalty)

    def sample(self, obs: Tensor, action: Tensor, rng: Rng) -> Step:
        sent, penalty = self.send(obs, action)
        found = self.model.sample(obs, sent, rng)
        return replace(found, reward=found.reward - penalty[:, 0])

    def disagreement(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.model.disagreement(obs, self.send(obs, action)[0])

    def send(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """What the shield would send for the planner's `action`, and the penalty: [B, 1]."""
        base = self.shield.backup.act(obs)
        wish = self.shield.within_reach(base, action)
        if self.margin is None:
            return wish, torch.zeros_like(wish[:, :1])
        margin = self.margin.forward(torch.cat([obs, wish], -1))
        penalty = self.penalty * functional.softplus(_BUFFER - margin, 1 / _BLUR)
        if self.shield.actions.finite:
            return wish.where(margin >= 0, base), penalty
        return base.lerp(wish, torch.sigmoid(margin.detach() / _BLUR + 3)), penalty


def fit_margin(
    shield: Shield, policy: Policy, rows: Transitions, earlier: Surrogate | None, rng: Rng
) -> Surrogate:
    """Learn the look-ahead's margin, where the data is and where `policy` would lead from there."""
    ahead, actions = shield.look_ahead, shield.actions
    assert ahead

    def tried(state: Tensor) -> Tensor:
        if actions.finite:
            return actions.sample((len(state),), rng)
        noise = uniform((len(state), 1), rng) * normal((len(state), actions.width), rng)
        wish = policy.act(state) + noise * (actions.high - actions.low) / 2
        return shield.within_reach(shield.backup.act(state), wish.clamp(actions.low, actions.high))

    real = rows.obs[late_integers(len(rows), _PAIRS // 2, 1.0, rng)]
    shocks = ahead.posterior.shocks(_DRIFT_STEPS, rng)
    starts = real[: _PAIRS // DRAWS // 2]
    paths = ahead.posterior.roll_out(tried, starts, None, shocks)[0][1:].flatten(0, 2)
    paths = paths[
        paths.isfinite().all(-1) & ((paths - real.mean(0)).abs() <= 10 * real.std(0)).all(-1)
    ]
    state = (
        torch.cat([real, paths[integers(len(paths), (_PAIRS // 2,), rng)]]) if len(paths) else real
    )
    inputs = torch.cat([state, action := tried(state)], -1)
    targets = ahead.margin(state, action).nan_to_num(-1).clamp(-1, 1)[:, None]
    margin = Surrogate(inputs, 1)
    if earlier is not None:
        margin.network = copy.deepcopy(earlier.network)
    margin.fit_network(inputs, targets, saturating_error, _UPDATES, rng)
    return margin


class LimitedModel(Model):
    """`model`, in which crossing a limit ends the episode at a worse value than any other end.

    Args:
        excess: Positive past a limit.
        room: How far from each limit the steps usually are.
        cost: What a crossing takes off the reward.
    """

    def __init__(self, model: Model, width: int, excess: Excess, room: Tensor, cost: float) -> None:
        self.model, self.width, self.excess, self.room, self.cost = model, width, excess, room, cost

    def predict(self, obs: Tensor, action: Tensor, rng: Rng) -> Outcomes:
        return self._limited(obs[:, None], action[:, None], self.model.predict(obs, action, rng))

    def sample(self, obs: Tensor, action: Tensor, rng: Rng) -> Step:
        return self._limited(obs, action, self.model.sample(obs, action, rng))

    def disagreement(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.model.disagreement(obs, action)

    def _limited(self, obs: Tensor, action: Tensor, found: Predicted) -> Predicted:
        after = found.next_obs[..., : self.width]
        step = obs[..., : self.width].expand_as(after), action.expand(*after.shape[:-1], -1), after
        margin = -self.excess(*step) / self.room
        within = functional.logsigmoid(2 * margin / _BLUR).sum(-1).exp()
        reward = found.reward - self.cost * (1 - within)
        return replace(found, reward=reward, continues=found.continues * within)
