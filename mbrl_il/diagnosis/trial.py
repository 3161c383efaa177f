"""Tries a policy in the model: against plain play, against a search, and against real steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mbrl_il.core import Model, Policy
from mbrl_il.data import Transitions
from mbrl_il.diagnosis.rival import Act, Played, Search, play, solved
from mbrl_il.policies import UniformPolicy
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.regret.coverage import recent
from mbrl_il.shielding.replay import episode_steps

_LONGEST, _SHORT = 200, 48  # steps of an imagined episode, and of a search or a real stretch
_EPISODES, _STARTS, _REPEATS, _STRETCHES = 16, 12, 4, 32
_TABLE_FACTOR = 16  # times as many, since a table's steps are cheap and often noisy
_WHOLE = 0.9  # of an episode's most steps
_MOST = 0.75  # of the episodes
_LEEWAY = 0.05  # of a column's range


class Pair(NamedTuple):
    """The mean returns of two ways to act, from the same starts."""

    policy: float
    other: float
    error: float  # the standard error of their difference
    steps: int  # that each return is over, at most

    @property
    def lead(self) -> float:
        return self.policy - self.other


@dataclass
class Trial:
    """Returns are undiscounted, as users count them. Each part is computed when first asked for.

    Args:
        rows: The run's steps in order, as states.
        limit: The env's time limit, if it declares one.
        baseline: Takes the place of random and idle play.
    """

    problem: Problem
    model: Model
    policy: Policy
    rows: Transitions
    limit: int | None
    rng: Rng
    baseline: Policy | None = None

    @cached_property
    def plain(self) -> Pair:
        """Against the better of random and idle play, from the starts of real episodes."""
        returns = self._episodes.reward.sum(0).view(-1, 3).T
        return _pair(returns[0], returns[1 + returns[1:].mean(1).argmax()], self._length)

    @cached_property
    def lasts(self) -> Pair:
        """As `plain`, in steps until the episode ends."""
        lengths = self._episodes.reached.sum(0).view(-1, 3).T
        return _pair(lengths[0], lengths[1 + lengths[1:].mean(1).argmax()], self._length)

    @cached_property
    def must_last(self) -> bool:
        """Whether episodes can end and steps pay, and the policy does not hurry to an end."""
        ended = self.rows.terminated
        pays = bool(ended.any() and (self.rows.reward[~ended] > 0).float().mean() > 0.5)
        return pays and self.lasts.policy > _WHOLE * min(self.lasts.other, _WHOLE * self._length)

    @property
    def ends_early(self) -> bool:
        """Whether many of the policy's episodes end before their last step."""
        return float(self._episodes.reached[-1, ::3].mean()) < _MOST

    @cached_property
    def strays(self) -> float:
        """The share of the policy's imagined steps that lie beyond the range of the real ones."""
        columns, played = self.problem.plain.observations.continuous, self._episodes
        seen = torch.cat([self.rows.obs, self.rows.next_obs])[:, columns]
        low, high = seen.aminmax(dim=0)
        obs = torch.stack(played.obs)[:, ::3, columns]
        beyond = ((obs - (low + high) / 2).abs() > (0.5 + _LEEWAY) * (high - low)) & (low < high)
        reached = played.reached[: len(obs), ::3]
        return float((beyond.any(-1) * reached).sum() / reached.sum())

    @cached_property
    def searched(self) -> tuple[Pair, Pair]:
        """Against the best that a search finds, and against plain play, from real states."""
        steps, later = min(_SHORT, self._length), self.rows.obs[len(self.rows) // 3 :]
        # Where episodes end, the policy takes over until they do, or its slower way would not pay.
        whole = min(steps + self.ends_early * int(1.5 * self.lasts.policy), self._length)
        count = _STARTS * self._factor // 2
        starts = torch.cat([_spread(self._resets, count), _spread(later, count)])
        if not (rival := self._solved):
            search = Search(self.problem, self.rows.obs, steps)
            weights = search.best(self.model, starts, self.rng)
            found = search.controller(weights.repeat(_REPEATS, 1, 1))

            def rival(obs: Tensor, time: int) -> Tensor:
                return found(obs, time) if time < steps else self.policy.act(obs)

        def returns(act: Act) -> Tensor:
            """Under the same noise for all, but not the search's, or luck would count as skill."""
            obs, rng = starts.repeat(_REPEATS, 1), self.rng.clone_state()
            return play(self.model, act, obs, whole, rng).reward.sum(0).view(_REPEATS, -1).mean(0)

        own, best = returns(lambda obs, _: self.policy.act(obs)), returns(rival)
        plain = max(map(returns, self._plain), key=lambda each: float(each.mean()))
        # Where the search does worse, it would be better to leave the policy alone.
        best = best if self._solved else best.maximum(own)
        return _pair(own, best, whole), _pair(own, plain, whole)

    @cached_property
    def real(self) -> Pair | None:
        """Against the recent on-policy stretches, from their starts. The returns are totals."""
        if not len(places := recent(self.rows)[-_STRETCHES * _SHORT * self._factor :]):
            return None
        rows = self.rows[int(places[0]) :]
        turns = torch.cat([rows.exploratory[:1], rows.exploratory[1:] != rows.exploratory[:-1]])
        begins = (rows.ages() == 0) | turns
        index = torch.arange(len(rows), device=begins.device)
        begins = (index - (index * begins).cummax(0).values) % _SHORT == 0
        first, stretch = begins.nonzero()[:, 0], begins.cumsum(0) - 1

        def total(column: Tensor) -> Tensor:
            return rows.reward.new_zeros(len(first)).index_add_(0, stretch, column.float())

        lengths = stretch.bincount()
        kept = (~rows.exploratory[first]).nonzero()[-_STRETCHES * self._factor :, 0]
        # The policy may last longer than a real stretch that terminated.
        left = (self._length - rows.step[first].clamp(min=0) % self._length).clamp(max=_SHORT)
        spans = torch.where(total(rows.terminated) > 0, left.maximum(lengths), lengths)[kept]
        starts, rng = rows.obs[first[kept]].repeat(_REPEATS, 1), self.rng
        played = play(self.model, lambda obs, _: self.policy.act(obs, rng), starts, _SHORT, rng)
        imagined = played.reward.view(_SHORT, _REPEATS, -1).mean(1).cumsum(0)
        imagined = imagined.gather(0, spans[None] - 1)[0]
        earned, count = total(rows.reward)[kept], len(kept)
        return _pair(imagined * count, earned * count, int(lengths[kept].sum()))

    @cached_property
    def _episodes(self) -> Played:
        """The policy and the two plain ways to act take every third row."""
        acts = [lambda obs, _: self.policy.act(obs), *self._plain]

        def act(obs: Tensor, time: int) -> Tensor:
            chosen = [each(obs[at::3], time) for at, each in enumerate(acts)]
            return torch.stack(chosen, 1).flatten(0, 1)

        starts = _spread(self._resets, _EPISODES * self._factor).repeat_interleave(3, 0)
        return play(self.model, act, starts, self._length, self.rng)

    @cached_property
    def _plain(self) -> list[Act]:
        uniform, rng = UniformPolicy(self.problem.actions), self.rng
        if baseline := self.baseline:
            return [lambda obs, _: baseline.act(obs)] * 2
        return [lambda obs, _: uniform.act(obs, rng), lambda obs, _: uniform.act(obs)]

    @cached_property
    def _length(self) -> int:
        return min(episode_steps(self.rows, self.limit), _LONGEST)

    @cached_property
    def _resets(self) -> Tensor:
        resets = self.rows.obs[self.rows.step == 0]
        return resets if len(resets) else self.rows.obs

    @cached_property
    def _solved(self) -> Act | None:
        return solved(self.model, self.problem, _spread(self.rows.obs, _STRETCHES), self.rng)

    @property
    def _factor(self) -> int:
        return _TABLE_FACTOR if self._solved else 1


def _spread(rows: Tensor, count: int) -> Tensor:
    """`count` of them, evenly spaced."""
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


def _pair(policy: Tensor, other: Tensor, steps: int) -> Pair:
    error = (policy - other).std() / len(policy) ** 0.5 if len(policy) > 1 else 0
    return Pair(float(policy.mean()), float(other.mean()), float(error), steps)
