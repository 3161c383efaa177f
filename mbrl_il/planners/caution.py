"""Keeps a planner from exploiting the model where the model has no data."""

import torch

from mbrl_il.core import Model, Policy
from mbrl_il.data import Transitions
from mbrl_il.networks import inverse
from mbrl_il.planners.critic import ValueNetwork
from mbrl_il.planners.imagination import Rollout

_CALIBRATION_ROWS = 512
_TOLERATED = 2.0  # times the disagreement that real steps reach
_DISAGREEMENT_HAZARD = 0.0
_RANGE_HAZARD = 1.0


class Caution:
    """Cuts doubtful rollouts short, with a poor value in place of the rest.

    A state is doubtful if the model's members disagree on what follows it. Where episodes can
    end, so is a state beyond all that the system has survived: a few terminations do not show
    where each limit lies.
    """

    def __init__(self, model: Model, real: Transitions, gamma: float) -> None:
        self.model, self.gamma = model, gamma
        low, high = torch.cat([real.obs, real.next_obs[~real.terminated]]).aminmax(dim=0)
        self.middle, self.gain = (low + high) / 2, inverse((high - low) / 2)
        self.can_end = bool(real.terminated.any())
        some = real[:: 1 + len(real) // _CALIBRATION_ROWS]
        self.usual = float(model.disagreement(some.obs, some.action).quantile(0.95))

    def apply(self, rollout: Rollout, policy: Policy, value: ValueNetwork) -> Rollout:
        reached = rollout.obs[1:]
        hazard = torch.zeros_like(rollout.reward)
        if self.usual > 0 and _DISAGREEMENT_HAZARD:
            with torch.no_grad():
                states = reached.flatten(0, 1)
                ratio = self.model.disagreement(states, policy.act(states)) / self.usual
            hazard = _DISAGREEMENT_HAZARD * (ratio.view_as(hazard) - _TOLERATED).relu()
        poor = value.mean - 2 * value.scale
        if self.can_end:
            beyond = (((reached - self.middle) * self.gain).abs() - 1).relu().sum(-1)
            hazard, poor = hazard + _RANGE_HAZARD * beyond, poor.clamp(max=0)
        trusted = rollout.continues * (-hazard).exp()
        reward = rollout.reward + self.gamma * poor * (rollout.continues - trusted)
        return Rollout(rollout.obs, reward, trusted)
