"""What real episodes would have returned under other policies, and the gain that follows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.core import Model, Policy
from mbrl_il.data import Transitions
from mbrl_il.gain import Gain
from mbrl_il.intervals import sample_mean, student_t
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, integers
from mbrl_il.rules import ruled
from mbrl_il.shielding.limits import Limits
from mbrl_il.shielding.pid import Carrier
from mbrl_il.shielding.worlds import BridgedWorlds, CountedWorlds, Worlds
from mbrl_il.view import plain_rows

SPAN, LONGEST = 200, 1000  # steps of an episode: where the rows show none, and at most
# A gain that any model could get wrong: a share of the return, or of the spread of the rewards.
_OF_RETURN, _OF_SPREAD = 0.01, 0.05
_OF_GAIN = 0.1  # for errors that all the worlds share
Act = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Returns:
    """Of one policy: [worlds, starts]."""

    likely: Tensor
    least: Tensor  # if every step that the data does not cover is as bad as any that it holds
    most: Tensor  # or as good


def player(policy: Policy) -> Act:
    """For one batch of whole episodes."""
    return policy.player() if isinstance(policy, Carrier) else policy.act


def episode_steps(rows: Transitions, limit: int | None = None) -> int:
    """How long the episodes of `rows` last if they do not terminate. `limit` says so, if known."""
    last, lengths = ~rows.follows().roll(-1), rows.ages() + 1
    unended = lengths[last & ~rows.terminated]
    longest, repeats = int(lengths.max()), int((unended == lengths.max()).sum())
    if limit is None and (cut := rows.truncated & (rows.step >= 0)).any():
        limit = int(rows.step[cut].max()) + 1
    elif limit is None and rows.terminated.any():
        limit = longest if repeats and longest > 1 else max(longest, SPAN)
    elif limit is None:  # the gaps in a plant's history are at random, unlike a time limit
        limit = longest if longest > 1 and (repeats > 1 or longest < SPAN) else SPAN
    return min(limit, LONGEST)


class Replay:
    """Plays policies from the real starts of `rows`, which are states, for `steps` or to a horizon.

    Args:
        logged: If given, only this many rows, from the first, give starts.
        fewest: With fewer starts, other rows make up the number. No gain counts those.
        limits: A step that crosses one counts as a step that the data does not cover.

    Attributes:
        real: Of the first starts, whose episodes the rows hold whole.
    """

    def __init__(
        self,
        problem: Problem,
        model: Model,
        rows: Transitions,
        steps: int,
        rng: Rng,
        *,
        logged: int | None = None,
        fewest: int = 0,
        limits: Limits | None = None,
    ) -> None:
        self.steps = steps = min((problem.window and problem.window.horizon) or steps, LONGEST)
        self.problem, self.rows = problem, (rows := ruled(problem, rows))
        self.rng, self.limits = rng, limits
        self.worlds: Worlds = (
            CountedWorlds(problem, rows, rng)
            if problem.suits_table(len(rows))
            else BridgedWorlds(problem, model, rows, rng)
        )
        self._choose_starts(plain_rows(problem, rows[:logged]), fewest)
        self.worst, self.best = map(float, rows.reward.aminmax())
        if rows.terminated.any():
            self.worst, self.best = min(self.worst, 0), max(self.best, 0)
        spread = float(rows.reward.std(correction=0)) or abs(self.best)
        self.trifle = steps * min(_OF_RETURN * float(rows.reward.abs().mean()), _OF_SPREAD * spread)

    def play(self, acts: Sequence[Act]) -> list[Returns]:
        """All at once, since a step is mostly overhead."""
        worlds, starts, count = self.worlds, self.starts.repeat(len(acts)), len(self.starts)
        state = self.rows.obs[starts].expand(sum(worlds.families), -1, -1)
        alive, totals = torch.ones_like(state[..., 0]), state.new_zeros(3, *state.shape[:2])
        worlds.begin(starts)
        for time in range(self.steps):
            parts = zip(acts, state.split(count, 1), strict=True)
            chosen = [act(own.flatten(0, 1)).unflatten(0, (-1, count)) for act, own in parts]
            action = torch.cat(chosen, 1).clamp(self.problem.actions.low, self.problem.actions.high)
            step, doubt = worlds.step(state, action, (starts + time) % len(self.rows), self.rng)
            if self.limits:
                width = self.problem.plain.observations.width
                ends = [each.flatten(0, 1)[:, :width] for each in (state, step.next_obs)]
                crossed = self.limits.crossed(ends[0], action.flatten(0, 1), ends[1])
                doubt = doubt.maximum(crossed.any(-1).view_as(doubt))
            reward = step.reward
            worst = torch.where(doubt < 1, self.worst, min(self.worst, 0))  # far out, it may trip
            extremes = reward, reward.minimum(worst), reward.clamp(min=self.best)
            # A learned reward that rises past the best real one may have peaked there instead.
            peaked = reward if self.problem.reward else reward.minimum(2 * self.best - reward)
            totals += alive * torch.stack([reward, peaked, reward]).lerp(
                torch.stack(extremes), doubt
            )
            state, alive = step.next_obs, alive * step.continues
            if time % 10 == 9 and alive.max() < 1e-3:
                break
        return [Returns(*each) for each in totals.double().split(count, 2)]

    def gain(self, own: Returns, rivals: Sequence[Returns], *, over_real: bool = False) -> Gain:
        """Over the real episodes or else the first rival. The interval holds for every one."""
        usuals = [rival.likely[:, : self.counted] for rival in rivals]
        if over_real and len(self.real):
            usuals.insert(0, self.real[None])

        def gains(returns: Tensor, usual: Tensor) -> Tensor:
            return returns[:, : usual.shape[1]] - usual

        mean = float(gains(own.likely, usuals[0]).mean())

        def end(returns: Tensor, side: int) -> float:
            each = (side * gains(returns, usual) for usual in usuals)
            families = (part for whole in each for part in whole.split(self.worlds.families))
            return side * (max(map(_highest, families)) + self.trifle + _OF_GAIN * abs(mean))

        if over_real and not len(self.real):
            return Gain(mean, steps=self.steps)
        return Gain(mean, min(end(own.least, -1), mean), max(end(own.most, 1), mean), self.steps)

    def _choose_starts(self, rows: Transitions, fewest: int) -> None:
        ages, most = rows.ages(), self.worlds.most_starts
        firsts = (ages % self.steps == 0).nonzero()[:, 0]
        ends = torch.cat([firsts[1:], firsts.new_tensor([len(rows)])])
        whole = (ends - firsts == self.steps) | rows.terminated[ends - 1]
        whole &= rows.step[firsts].clamp(min=0) % self.steps == 0
        order = torch.randperm(len(firsts), generator=self.rng, device=self.rng.device)
        order = order[whole[order].argsort(descending=True, stable=True)][:most]
        summed = functional.pad(rows.reward.double().cumsum(0), (1, 0))
        self.real = (summed[ends] - summed[firsts])[order[whole[order]]]
        self.counted = len(self.real) if len(self.real) > 1 else len(order)
        others = integers(len(rows), (max(fewest - len(order), 0),), self.rng)
        self.starts = torch.cat([firsts[order], others])


def _highest(gains: Tensor) -> float:
    """The upper end for [worlds, starts]. Both which world it is and which start comes are open.

    A world that diverges is far off on one side, and says nothing of the other.
    """
    (worlds, starts), (by_world, order) = gains.shape, gains.mean(1).sort()
    if starts < 2:
        return math.inf
    by_start = gains[order[worlds // 4 : -(worlds // 4)]].mean(0).numpy(force=True)
    mean = float(by_start.mean())
    doubt = student_t(worlds - 1) * float((2 * (by_world - mean).relu().square().mean()).sqrt())
    sampling = student_t(starts - 1) * by_start.std(ddof=1) / math.sqrt(starts)
    skewed = sample_mean(by_start - mean).high  # which allows for a start worse than any seen
    return mean + math.hypot(max(sampling, skewed) if math.isfinite(skewed) else sampling, doubt)
