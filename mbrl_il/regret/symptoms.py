"""What holds a run back, judged from its data and its model alone."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mbrl_il.advantage import observed_return, outcome_returns
from mbrl_il.core import Model, Plan, Value
from mbrl_il.data import Cursor, Dataset, Transitions
from mbrl_il.masking.learning import MaskTable
from mbrl_il.masking.rounds import imagined
from mbrl_il.metrics import Row, finite
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, integers
from mbrl_il.regret.estimates import imagined_return
from mbrl_il.regret.tracker import Tracker
from mbrl_il.trainer import Round

_SERIOUS = 0.25  # the share above which a symptom names the bottleneck
_ROWS, _MIN_ROWS, _NEIGHBOURS = 384, 16, 4
# The random-shooting search for better actions than the policy's:
_FEW_STARTS, _STARTS, _CANDIDATES, _STEPS, _HOLD = 8, 32, 16, 12, 4
_MAX_SOLVED_PAIRS = 50_000
_GROWTH = 1.05  # of the data between measurements, which matters where rounds are short and cheap
_FIRST_PLANNER_CHECK = 100  # steps; then at each doubling, since a policy that searches is slow
_SMOOTHING = 0.25  # the newest measurement's weight, so that one odd round names no bottleneck


class Symptoms(Tracker):
    """Three shares from 0 to 1, one for each suspect. They are evidence, not bounds."""

    transient = ("_solvable", "_cursor", "_tried", "_reached")

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.misfit, self.shortfall, self.novelty, self.untried = 0.0, 0.0, 0.0, 0.0
        self.measured_at, self.planner_due = 0, _FIRST_PLANNER_CHECK  # sizes of the data
        self.lowest_reward, self.highest_reward, self.ended = 0.0, 0.0, False
        self._solvable, self._cursor = 0 < problem.pairs <= _MAX_SOLVED_PAIRS, Cursor()
        self._tried: set[int] = set()  # pairs
        self._reached: set[int] = set()  # states

    @torch.no_grad()
    def observe(self, round: Round, data: Dataset, rng: Rng) -> Row:
        blind = self._no_reward_signal(round.batch, len(round.batch) == len(data))
        if len(data) >= _GROWTH * self.measured_at:
            self._measure(round, data, rng)
        # In this order, because a wrong model also misleads the other two measures.
        shares = {
            "model": self.misfit,
            "planner": self.shortfall,
            "exploration": max(float(blind), self.untried, self.novelty),
        }
        serious = (name for name, share in shares.items() if share > _SERIOUS)
        return {
            "bottleneck": "exploration" if blind else next(serious, "none"),
            "estimate/model_misfit": finite(shares["model"]),
            "estimate/planner_shortfall": finite(shares["planner"]),
            "estimate/unexplored": finite(shares["exploration"]),
        }

    def _measure(self, round: Round, data: Dataset, rng: Rng) -> None:
        rows, size = _distinct_rows(data.all(), rng), len(data)
        weight = _SMOOTHING if self.measured_at else 1.0
        self.misfit += weight * (self._model_misfit(round, rows, rng) - self.misfit)
        self.novelty += _SMOOTHING * (self._novelty(round, rng) - self.novelty)
        self.untried, self.measured_at = self._untried(data), size
        if size >= self.planner_due or self.shortfall > _SERIOUS:
            model = imagined(round.plan.policy, round.model, data)  # no masked action may win
            self.shortfall = self._planner_shortfall(model, round.plan, rows, rng)
            self.planner_due = 2 * size

    def _model_misfit(self, round: Round, rows: Transitions, rng: Rng) -> float:
        """The largest share of what is predictable that the model misses on its own data.

        Noise is independent between steps and misfit is not, so the product of the errors of
        neighbouring steps measures misfit alone.
        """
        if len(rows) < _MIN_ROWS:
            return 0.0
        observed, signal = self._targets(rows, round.plan.value)
        error = observed - self._predicted(round.model, rows, round.plan.value, rng)
        neighbours = self._distances(rows).topk(_NEIGHBOURS, largest=False).indices
        missed, predictable = (part * part[:, neighbours].mean(-1) for part in (error, signal))
        # Where a target never varies, even a harmless error would be all of it.
        shares = (
            _share(_at_least(part), float(whole.mean()), _negligible(scale) ** 2)
            for part, whole, scale in zip(missed, predictable, observed, strict=True)
            if scale.min() < scale.max()
        )
        return max(shares, default=0.0)

    def _novelty(self, round: Round, rng: Rng) -> float:
        """The share of the new batch's change in value that the model learned only from it."""
        rows, value = _distinct_rows(round.batch, rng), round.plan.value
        if len(rows) < _MIN_ROWS:
            return 0.0
        observed, signal = (targets[0] for targets in self._targets(rows, value))
        before, after = (
            (observed - self._predicted(model, rows, value, rng)[0]).square()
            for model in (round.played_model, round.model)
        )
        gained = _at_least(before - after)
        return _share(gained, float(signal.square().mean()), _negligible(observed) ** 2)

    def _targets(self, rows: Transitions, value: Value) -> tuple[Tensor, Tensor]:
        """r + γV(s′), r and termination [3, B]; and what V(s) and their means leave of them.

        The last two show a model so wrong that its V is flat, and ignore irrelevant columns too.
        """
        backup = observed_return(rows, value, self.problem.gamma)
        signal = torch.stack([backup - value(rows.obs), rows.reward, rows.terminated])
        return torch.cat([backup[None], signal[1:]]), signal - signal.mean(1, keepdim=True)

    def _predicted(self, model: Model, rows: Transitions, value: Value, rng: Rng) -> Tensor:
        outcomes = model.predict(rows.obs, rows.action, rng)
        backup = outcome_returns(outcomes, value, self.problem.gamma)
        parts = backup, outcomes.reward, 1 - outcomes.continues
        return torch.stack([(outcomes.prob * part).sum(1) for part in parts])

    def _distances(self, rows: Transitions) -> Tensor:
        """Between pairs, squared and in standard units; infinite from a row to itself."""
        distances = torch.diag(rows.reward.new_full((len(rows),), math.inf))
        codecs = self.problem.observations, self.problem.actions
        for codec, part in zip(codecs, (rows.obs, rows.action), strict=True):
            for column in codec.categorical:
                distances += 2 * (part[:, column, None] != part[:, column])
            if codec.continuous:
                deviation, mean = torch.std_mean(part[:, codec.continuous], dim=0)
                standard = (part[:, codec.continuous] - mean) / deviation.clamp(min=1e-30)
                distances += torch.cdist(standard, standard).square()
        return distances

    def _planner_shortfall(self, model: Model, plan: Plan, rows: Transitions, rng: Rng) -> float:
        """Where the policy's return in the model lies between the best found (0) and random (1)."""
        if self._solvable:
            once, again = (model.predict(rows.obs, rows.action, rng) for _ in range(2))
            if torch.equal(once.next_obs, again.next_obs):  # a table, not a few draws
                return self._solved_shortfall(model, plan, rows.obs)
        # A few starts are enough to clear a good policy, which may be slow to ask.
        for count in (_FEW_STARTS, _STARTS):
            starts = rows.obs[integers(len(rows), (count,), rng)]
            best, own, random = self._search(model, plan, starts, rng)
            if (best - own).mean() <= 0:
                return 0.0
        share = _share(float((best - own).mean()), float((best - random).mean()), _negligible(best))
        return share if _at_least(best - own) > 0 else 0.0

    def _search(self, model: Model, plan: Plan, starts: Tensor, rng: Rng) -> tuple[Tensor, ...]:
        """From each start: the best of some random plans, the policy, and those plans' mean."""

        def score(act: Callable[[Tensor], Tensor], obs: Tensor) -> Tensor:
            gamma = self.problem.gamma
            return imagined_return(model, act, obs, gamma, rng, steps=_STEPS, value=plan.value)

        def follow(actions: Tensor, obs: Tensor) -> Tensor:
            held = iter(actions.repeat_interleave(_HOLD, 0))
            return score(lambda _: next(held), obs)

        actions = self.problem.actions.sample((_STEPS // _HOLD, _CANDIDATES, len(starts)), rng)
        tried = follow(actions.flatten(1, 2), starts.repeat(_CANDIDATES, 1))
        tried = tried.reshape(_CANDIDATES, -1)
        # The winners run again, or luck in a noisy model would count as skill.
        best = follow(actions[:, tried.argmax(0), torch.arange(len(starts))], starts)
        return best, score(plan.policy.act, starts), tried.mean(0)

    def _solved_shortfall(self, model: Model, plan: Plan, obs: Tensor) -> float:
        from mbrl_il.tabular import FiniteMDP  # SciPy loads only for finite problems
        from mbrl_il.tabular.tabulate import chosen_actions

        mdp = FiniteMDP.from_model(model, self.problem)
        visited = self.problem.observations.index(obs).numpy(force=True)
        uniform = np.full(mdp.rewards.shape, 1 / mdp.actions)
        best, own, random = (
            torch.from_numpy(mdp.values(policy)[visited])
            for policy in (mdp.optimal_policy(), chosen_actions(plan.policy, self.problem), uniform)
        )
        return _share(float((best - own).mean()), float((best - random).mean()), _negligible(best))

    def _no_reward_signal(self, batch: Transitions, first: bool) -> bool:
        """Whether every policy would have earned the same, for all that the data shows."""
        low, high = map(float, batch.reward.aminmax())
        self.lowest_reward = low if first else min(low, self.lowest_reward)
        self.highest_reward = high if first else max(high, self.highest_reward)
        self.ended = self.ended or bool(batch.terminated.any())
        return self.lowest_reward == self.highest_reward and (high == 0 or not self.ended)

    def _untried(self, data: Dataset) -> float:
        """The share of legal actions never tried, in the states reached so far."""
        if not self._solvable:
            return 0.0
        if not (first := self._cursor.advance(data)):
            self._tried, self._reached = set(), set()
        problem, new = self.problem, data.all()[first:]
        reached = problem.observations.index(torch.cat([new.obs, new.next_obs[~new.terminated]]))
        self._reached.update(reached.unique().tolist())
        self._tried.update(problem.pair_index(new.obs, new.action).unique().tolist())
        if data.masked:
            shares = MaskTable.count(problem, data.all()).of_pairs()
            legal = (shares > 0) | ~shares.any(1, keepdim=True)
            tried = legal.flatten()[list(self._tried)].sum()
            return 1 - float(tried / legal[list(self._reached)].sum())
        return 1 - len(self._tried) / (len(self._reached) * problem.actions.count)


def _distinct_rows(rows: Transitions, rng: Rng) -> Transitions:
    return rows if len(rows) <= _ROWS else rows[integers(len(rows), (_ROWS,), rng).unique()]


def _at_least(samples: Tensor) -> float:
    """Their mean less two standard errors, so that noise is not taken for a symptom."""
    deviation, mean = torch.std_mean(samples.double())
    return float(mean - 2 * deviation / len(samples) ** 0.5)


def _negligible(returns: Tensor) -> float:
    return 1e-4 * float(returns.abs().max())


def _share(part: float, whole: float, negligible: float) -> float:
    """part / whole, kept within 0 to 1."""
    return part / max(whole, part) if part > negligible else 0.0
