"""Keeps a planner from exploiting the model where the model has no data."""

import torch

from mbrl_il.core import Model, Policy, Value
from mbrl_il.data import Transitions
from mbrl_il.networks import inverse
from mbrl_il.planners.imagination import Rollout

# With fewer real steps nearly every state is doubtful, and doubt would only slow learning.
_CALIBRATION_ROWS = 1000
_TOLERATED = 3.0  # times the disagreement that real steps reach
_DISAGREEMENT_HAZARD = 0.05
_ASKED_EVERY = 4  # steps, since asking every member costs as much as that many steps
_POOR = 0.05  # a quantile
_RANGE_HAZARD = 1.0
_MOST_RANGED_COLUMNS = 6  # with more, nearly every new state is beyond the range in one of them


class Caution:
    """Cuts doubtful rollouts short, with a poor value in place of the rest.

    A state is doubtful if the model's members disagree on what follows it. Where episodes can
    end, so is a state beyond all that the system has survived: a few terminations do not show
    where each limit lies. A system that must leave that range to improve turns `ranges` off.
    """

    def __init__(
        self, model: Model, real: Transitions, value: Value, gamma: float, ranges: bool = True
    ) -> None:
        self.model, self.gamma = model, gamma
        low, high = torch.cat([real.obs, real.next_obs[~real.terminated]]).aminmax(dim=0)
        self.middle, self.gain = (low + high) / 2, inverse((high - low) / 2)
        self.can_end = bool(real.terminated.any())
        self.ranges = ranges and self.can_end and len(low) <= _MOST_RANGED_COLUMNS
        self.poor = float(real.reward.quantile(_POOR)) / (1 - gamma)
        some = real[:: max(len(real) // _CALIBRATION_ROWS, 1)]
        if self.can_end:  # poor rewards lead to an end, so they cannot go on for ever
            self.poor = min(max(self.poor, float(value(some.obs).detach().quantile(_POOR))), 0)
        self.usual = 0.0
        if len(real) >= _CALIBRATION_ROWS:
            self.usual = float(model.disagreement(some.obs, some.action).quantile(0.95))

    def apply(self, rollout: Rollout, policy: Policy) -> Rollout:
        reached = rollout.obs[1:]
        hazard = torch.zeros_like(rollout.reward)
        if self.usual > 0:
            with torch.no_grad():
                states = reached[::_ASKED_EVERY].flatten(0, 1)
                ratio = self.model.disagreement(states, policy.act(states)) / self.usual
            ratio = ratio.view(-1, hazard.shape[1]).repeat_interleave(_ASKED_EVERY, 0)
            hazard = _DISAGREEMENT_HAZARD * (ratio[: len(hazard)] - _TOLERATED).relu()
        if self.ranges:
            beyond = (((reached - self.middle) * self.gain).abs() - 1).relu().sum(-1)
            hazard = hazard + _RANGE_HAZARD * beyond
        trusted = rollout.continues * (-hazard).exp()
        reward = rollout.reward + self.gamma * self.poor * (rollout.continues - trusted)
        return Rollout(rollout.obs, reward, trusted)
