"""Shows the real steps under other goals, so that a model learns a reward that is seldom paid.

It follows hindsight experience replay (Andrychowicz and others, 2017), but no goal is taken from a
step's own future: a model would learn from such goals that wishing moves the system.
"""

import warnings
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from mbrl_il.core import Model, Outcomes, Step
from mbrl_il.data import Dataset, Transitions
from mbrl_il.goals import Goal
from mbrl_il.nn.networks import annealing
from mbrl_il.randomness import Rng, integers, uniform
from mbrl_il.recipe import RECIPE

Predicted = TypeVar("Predicted", Outcomes, Step)


@dataclass(frozen=True)
class Pull:
    """The slope of a sparse reward, smoothed at every scale from its radius up."""

    achieved: list[int]
    desired: list[int]
    radius: float
    strength: float  # in units of the reward

    def added(self, found: Predicted) -> Predicted:
        """`found` with the same rewards, and this in their gradient."""
        gap = found.next_obs[..., self.achieved] - found.next_obs[..., self.desired].detach()
        smooth = (gap.square().sum(-1) / self.radius**2).log1p() * (-self.strength / 2)
        return replace(found, reward=found.reward + (smooth - smooth.detach()))


class PulledModel(Model):
    """`model`, in which a gradient leads to the goal from where the reward is flat."""

    def __init__(self, model: Model, pull: Pull) -> None:
        self.model, self.pull = model, pull

    def predict(self, obs: Tensor, action: Tensor, rng: Rng) -> Outcomes:
        return self.pull.added(self.model.predict(obs, action, rng))

    def sample(self, obs: Tensor, action: Tensor, rng: Rng) -> Step:
        return self.pull.added(self.model.sample(obs, action, rng))

    def disagreement(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.model.disagreement(obs, action)


def relabelled(data: Dataset, goal: Goal, rng: Rng) -> tuple[Dataset, Pull | None]:
    """`data` with goals that are drawn anew, and the pull if their reward is sparse.

    The data stays as it is if the env's functions cannot be used.
    """
    rows = data.all()
    steady = (rows.obs[:, goal.desired] == rows.next_obs[:, goal.desired]).all(-1)
    free = steady & ~rows.terminated  # an end may have a cause of its own, such as a crash
    chosen = (free & (uniform((len(rows),), rng) > RECIPE.kept_goals)).nonzero()[:, 0]
    if not len(chosen):
        return data, None
    achieved, desired = rows.next_obs[:, goal.achieved], rows.obs[:, goal.desired]
    new = _draw(rows, chosen, goal, rng)
    try:
        paid, would_pay = goal.reward(achieved, desired), goal.reward(achieved[chosen], new)
        gain = _gain(rows[free], paid[free])
        if not would_pay.isfinite().all():
            raise ValueError("it returned NaN or infinity")
        ends = would_pay >= _winning(rows.terminated[steady], paid[steady])
        if goal.can_end and not goal.terminated(achieved[chosen], desired[chosen]).any():
            ends |= goal.terminated(achieved[chosen], new)
    except Exception as error:
        warnings.warn(
            "The env's compute_reward is not used, so the reward is learned from the real goals "
            f"alone. {type(error).__name__}: {error}. Pass relabel_goals=False to silence this.",
            stacklevel=2,
        )
        return data, None
    parts = {name: getattr(rows, name).clone() for name in ("obs", "next_obs")}
    for obs in parts.values():
        obs[chosen[:, None], goal.desired] = new
    reward = rows.reward.index_add(0, chosen, gain * (would_pay - paid[chosen]))
    terminated = rows.terminated.index_put((chosen,), ends)
    shown = data.showing(replace(rows, **parts, reward=reward, terminated=terminated))
    # It fades, since the value knows better where the straight way is blocked.
    return shown, _pull(
        goal, (achieved[chosen] - new).norm(dim=-1), gain * annealing(data) * would_pay
    )


def _pull(goal: Goal, distance: Tensor, paid: Tensor) -> Pull | None:
    """None unless the farthest goals all pay the least, and some others pay more."""
    wins = paid > paid.min()
    if not wins.any():
        return None
    far = distance.sort().values[int(RECIPE.far_goal * len(distance))]
    if wins[distance >= far].any():
        return None
    radius = float(distance[wins].max() + distance[~wins].min()) / 2
    return Pull(goal.achieved, goal.desired, radius, float(paid.max() - paid.min()))


def _draw(rows: Transitions, chosen: Tensor, goal: Goal, rng: Rng) -> Tensor:
    """Goals on the way from what each chosen row has achieved, to any that was set or achieved."""
    own, codec = rows.obs[chosen][:, goal.achieved], goal.codec
    known = torch.cat([rows.obs[:, goal.desired], rows.obs[:, goal.achieved]])
    other = known[integers(len(known), (len(own),), rng)]
    share = (RECIPE.goal_reach * uniform((len(own), 1), rng)).clamp(max=1).repeat(1, codec.width)
    swapped = uniform((len(own), len(codec.categorical)), rng) < share[:, codec.categorical]
    share[:, codec.categorical] = swapped.float()
    between = own.lerp(other, share).numpy(force=True)
    return own.new_tensor(codec.encode(codec.decode(between)))  # which rounds whole numbers


def _gain(rows: Transitions, paid: Tensor) -> float:
    """The factor on `paid` in the real rewards. A wrapper may scale it, or charge for actions."""
    columns = torch.column_stack([paid, rows.action.abs(), rows.action.square(), rows.reward])
    columns = (columns.double() - columns.double().mean(0)).cpu()
    terms, excess = columns[:, :-1], columns[:, -1] - columns[:, 0]
    weights = torch.linalg.pinv(terms, rtol=1e-9) @ excess  # 0 for a term that has never varied
    unexplained = (excess - terms @ weights).square().sum()
    if not unexplained <= RECIPE.unexplained_reward * columns[:, -1].square().sum():
        raise ValueError("it does not give the rewards that step() returned")
    return 1 + float(weights[0])


def _winning(ended: Tensor, paid: Tensor) -> float:
    """The least reward that has always ended an episode, for envs with no `compute_terminated`."""
    wins = paid[paid > paid[~ended].max()]
    return float(wins.min()) if len(wins) else torch.inf
