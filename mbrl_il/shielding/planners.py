"""Wrappers that give any planner the user's limits, and the baseline to start from."""

import math

import torch
from torch import Tensor

from mbrl_il.core import Metrics, Model, Plan, Planner, Policy
from mbrl_il.data import Dataset, Transitions
from mbrl_il.gain import Gain
from mbrl_il.masking.rounds import wishing
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, late_integers
from mbrl_il.shielding.baseline import Copier
from mbrl_il.shielding.comparison import real_gain, replayed_gain
from mbrl_il.shielding.limits import Excess, Limits, usual_room
from mbrl_il.shielding.models import LimitedModel, ShieldedModel, fit_margin
from mbrl_il.shielding.posterior import Posterior
from mbrl_il.shielding.replay import Replay, episode_steps
from mbrl_il.shielding.shield import DITHER, LookAhead, Shield, ShieldedPolicy
from mbrl_il.shielding.surrogate import Surrogate
from mbrl_il.view import plain_rows

_POOL = 5000  # the newest rows, which the shield learns from
_GROWTH, _TRIALS = 2.0, 5  # the reach is this many times what has been tried that many times
_SHORTEST, _LONGEST = 12, 48  # steps of the look-ahead
_SETTLED = 0.1  # of the largest change still to come


def quick(policy: Policy) -> Policy:
    """`policy`, or for one that searches at every step, that which guides it."""
    guide = getattr(wishing(policy), "guide", None)
    return guide.policy if isinstance(guide, Plan) else policy


class LimitedPlanner(Planner):
    """Has `planner` plan in a model in which crossing a limit is the worst that can happen."""

    transient = ("limits",)  # the run's options hold them

    def __init__(self, problem: Problem, planner: Planner, limits: Limits | None) -> None:
        self.problem, self.planner, self.limits = problem, planner, limits
        self.excess: Excess | None = None
        self.excess_rows = 0  # in the data when `excess` was fitted

    def plan(self) -> Plan:
        return self.planner.plan()

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        self._fit_excess(data, rng)
        return self.planner.update(self.limited(model, data), data, rng)

    def quick(self) -> Policy:
        return quick(self.planner.plan().policy)

    def limited(self, model: Model, data: Dataset) -> Model:
        if not (self.limits and len(data)):
            return model
        rows, excess = (
            plain_rows(self.problem, data.all()[-_POOL:]),
            self.excess or self.limits.side,
        )
        least, most = map(float, rows.reward.aminmax())
        cost = max((most - least or 1.0) - least, 0) / (1 - self.problem.gamma)
        room = usual_room(excess(rows.obs, rows.action, rows.next_obs))
        return LimitedModel(model, rows.obs.shape[1], excess, room, cost)

    @torch.no_grad()
    def _fit_excess(self, data: Dataset, rng: Rng) -> None:
        finite = self.problem.plain.observations.finite
        if self.limits and not finite and len(data) >= 2 * self.excess_rows:
            self.excess = self.limits.excess(plain_rows(self.problem, data.all()[-_POOL:]), rng)
            self.excess_rows = len(data)


class ShieldedPlanner(LimitedPlanner):
    """Builds each round's shield, has `planner` plan with it on, and compares with the baseline.

    Attributes:
        found: Of the last round, for its row.
    """

    def __init__(
        self, problem: Problem, planner: Planner, limits: Limits | None, copier: Copier
    ) -> None:
        super().__init__(problem, planner, limits)
        self.copier = copier
        self.shield = Shield(problem.actions, self.copier.copy)
        self.margin: Surrogate | None = None
        self.found: Metrics = {}

    @property
    def better(self) -> bool:
        """Whether the data shows the policy to be better than the baseline."""
        return bool(self.found.get("baseline/beaten"))

    def gain(self, data: Dataset) -> Gain:
        """Of the last round's policy."""
        unknown = {"": 0.0, "_low": -math.inf, "_high": math.inf}
        mean, low, high = (self.found.get(f"baseline/gain{end}", x) for end, x in unknown.items())
        return Gain(mean, low, high, self.steps(data))

    def plan(self) -> Plan:
        plan = self.planner.plan()
        return Plan(ShieldedPolicy(plan.policy, self.shield), plan.value)

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        rows = data.all()[-_POOL:]
        self._fit_excess(data, rng)
        with torch.no_grad():
            self.copier.update(rows, rng)
            ahead = self._look_ahead(rows, rng) if self.limits else None
            self.shield = Shield(self.problem.actions, self.copier.copy, self._reach(rows), ahead)
            if ahead:
                self.margin = fit_margin(self.shield, self.quick(), rows, self.margin, rng)
        spread = float(rows.reward.max() - rows.reward.min()) or 1.0
        shielded = ShieldedModel(model, self.shield, self.margin, spread)
        planned = self.planner.update(shielded, data, rng)
        self._compare(shielded, data, rng)
        return planned

    def _reach(self, rows: Transitions) -> Tensor:
        """The model knows only actions near those tried, so the reach grows with them."""
        actions, base = self.problem.actions, self.copier.copy.act(rows.obs)
        if actions.finite:  # half the wishes may happen to be the baseline's
            least, tried = 5 * DITHER, 2 * (rows.action != base)[-100:].any(-1).float().mean()
        else:
            way = (actions.high.where(rows.action > base, actions.low) - base).abs()
            shares = (rows.action - base).abs() / way.maximum((actions.high - actions.low) / 2)
            least, count = 2 * DITHER, min(_TRIALS, len(rows))
            tried = shares.nan_to_num(0).topk(count, 0).values[-1]
        # Where staying alive is all that pays and nothing has failed, risk can gain nothing.
        content = 0 < rows.reward.min() == rows.reward.max() and not rows.terminated.any()
        reach = (_GROWTH * tried * (not content)).clamp(least, 1)
        return reach if self.shield.reach is None else reach.maximum(self.shield.reach)

    def _look_ahead(self, rows: Transitions, rng: Rng) -> LookAhead:
        """It looks as far as the baseline needs to come to rest, above all from recent states."""
        assert self.excess
        posterior = Posterior(self.problem, rows, rng)
        plain, shocks = plain_rows(self.problem, rows), posterior.shocks(_LONGEST, rng)
        seen = self.excess(plain.obs, plain.action, plain.next_obs)
        ahead = LookAhead(posterior, self.copier.copy, self.excess, seen, shocks)
        some = rows[late_integers(len(rows), 64, 2.0, rng)]
        path = ahead.paths(some.obs, some.action).mean(1) / ahead.unit
        left = (path - path[-1]).abs().amax(-1).quantile(0.9, dim=1)
        moving = int((~(left <= _SETTLED * left.max())).sum())
        ahead.steps = min(max(moving + 4, _SHORTEST), _LONGEST)
        return ahead

    def replay(self, model: Model, data: Dataset, rng: Rng) -> Replay:
        return Replay(self.problem, model, data.all()[-_POOL:], self.steps(data), rng)

    def steps(self, data: Dataset) -> int:
        """Of the episodes that gains are for."""
        return episode_steps(plain_rows(self.problem, data.all()[-_POOL:]))

    @torch.no_grad()
    def _compare(self, shielded: ShieldedModel, data: Dataset, rng: Rng) -> None:
        shield, policy = self.shield, self.quick()
        gains = [real := real_gain(data.all(), shield, self.steps(data))]

        def act(state: Tensor) -> Tensor:
            return shielded.send(state, policy.act(state))[0]

        if not self.problem.plain.observations.finite:  # a table's rounds are too many
            gains.insert(0, replayed_gain(self.replay(shielded.model, data, rng), act, self.copier))
        gain = max(gains, key=lambda each: each.low)
        # An imagined gain must outlast a round on the system, which shows what was exploited.
        beaten = real.low > 0 or min(gain.low, self.found.get("baseline/gain_low", 0)) > 0
        assert shield.reach is not None
        found = {"gain": gain.mean, "gain_low": gain.low, "gain_high": gain.high}
        found |= {"copy_error": self.copier.error, "reach": float(shield.reach.mean())}
        self.found = {f"baseline/{name}": x for name, x in found.items() if math.isfinite(x)}
        self.found["baseline/beaten"] = beaten
        if shield.look_ahead:
            self.found["limits/look_ahead"] = shield.look_ahead.steps
