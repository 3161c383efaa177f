"""Signs of a poor model and of too little data, from each round's data and models alone."""

import torch
from torch import Tensor

from mbrl_il.advantage import expected_return, observed_return, outcome_returns
from mbrl_il.core import Model, Value
from mbrl_il.data import Dataset, Transitions
from mbrl_il.metrics import Row, finite
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, integers
from mbrl_il.regret.coverage import ROWS, distances, lacks_signal, recent, untried
from mbrl_il.regret.tracker import Tracker
from mbrl_il.trainer import Round

_MIN_ROWS, _NEIGHBOURS, _MOST_GAPS = 16, 4, 4096
_GROWTH = 1.05  # of the data between measurements, which matters where rounds are short and cheap
_RIDGE = 0.05
_SMOOTHING = 0.25  # the newest batch's weight in the novelty


class Symptoms(Tracker):
    """Evidence for the verdict, and no bounds. docs/regret.md describes the keys."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.measured_at, self.novelty = problem, 0, 0.0
        self.found: Row = {}
        self.gaps = torch.empty(0, device=problem.device)  # of the recent on-policy steps

    @torch.no_grad()
    def observe(self, round: Round, data: Dataset, rng: Rng) -> Row:
        if len(data) >= _GROWTH * self.measured_at:
            self._measure(round, data, rng)
        return self.found | self._step_gap(round, data, rng)

    def _measure(self, round: Round, data: Dataset, rng: Rng) -> None:
        rows, self.measured_at = data.all(), len(data)
        self.novelty += _SMOOTHING * (self._novelty(round, rng) - self.novelty)
        misfits, (missing, pairs) = self._misfits(round, rows, rng), untried(rows, self.problem)
        unexplored = lacks_signal(rows, self.problem), missing / max(pairs, 1), self.novelty
        shares = {
            "model_misfit": max(misfits[:3], default=0.0),
            "dynamics_misfit": max(misfits[3:], default=0.0),
            "novelty": self.novelty,
            "unexplored": max(unexplored),
        }
        self.found = {f"estimate/{name}": finite(share) for name, share in shares.items()}

    def _step_gap(self, round: Round, data: Dataset, rng: Rng) -> Row:
        """The paper's identity: real less imagined return is the sum of these along the way."""
        told = round.exploration is None and round.real_steps > 0  # all such count as exploring
        own = ~round.batch.exploratory | (told and bool(round.batch.exploratory.all()))
        steps = round.batch[own.nonzero()[-_MOST_GAPS:, 0]]
        if len(steps):
            parts = round.played_plan.value, self.problem.gamma
            outcomes = round.played_model.predict(steps.obs, steps.action, rng)
            gaps = observed_return(steps, *parts) - expected_return(outcomes, *parts)
            self.gaps = torch.cat([self.gaps, gaps])
        kept = min(len(recent(data.all())) or len(data) // 3, _MOST_GAPS)
        self.gaps = self.gaps[max(len(self.gaps) - kept, 0) :]
        mean = error = None
        if len(self.gaps) >= _MIN_ROWS:
            mean, error = map(finite, _mean_and_error(self.gaps))
        return {"estimate/step_gap": mean, "estimate/step_gap_error": error}

    def _misfits(self, round: Round, rows: Transitions, rng: Rng) -> list[float]:
        """For each target, the share of what is predictable that the model misses on its own data.

        Noise is independent between steps and misfit is not, so the product of the errors of
        neighbouring steps measures misfit alone. Among many columns neighbours are far apart, so a
        line through the other steps' errors is tried too. Noise that the model makes up counts.
        """
        rows, value, problem = _distinct_rows(rows, rng), round.plan.value, self.problem
        if len(rows) < _MIN_ROWS:
            return []
        observed, signal = self._targets(rows, value)
        mean, variance = self._predicted(round.model, rows, value, rng)
        error = observed - mean
        apart = distances(rows.obs, problem.observations) + distances(rows.action, problem.actions)
        neighbours = apart.topk(_NEIGHBOURS, largest=False).indices
        linear = _leave_one_out(rows, problem)
        near, lined = (
            [part * guess(part) for part in (error, signal)]
            for guess in (lambda part: part[:, neighbours].mean(-1), lambda part: part @ linear.T)
        )
        predictable = torch.maximum(near[1].mean(1), lined[1].mean(1))
        made_up = variance - 2 * error.square()
        # Where a target never varies, even a harmless error would be all of it.
        return [
            _share(max(map(_at_least, parts)), float(whole), _negligible(scale) ** 2)
            if scale.min() < scale.max()
            else 0.0
            for *parts, whole, scale in zip(
                near[0], lined[0], made_up, predictable, observed, strict=True
            )
        ]

    def _novelty(self, round: Round, rng: Rng) -> float:
        """The share of the new batch's change in value that the model learned only from it."""
        rows, value = _distinct_rows(round.batch, rng), round.plan.value
        if len(rows) < _MIN_ROWS:
            return 0.0
        observed, signal = (targets[0] for targets in self._targets(rows, value))
        before, after = (
            (observed - self._predicted(model, rows, value, rng)[0][0]).square()
            for model in (round.played_model, round.model)
        )
        gained = _at_least(before - after)
        return _share(gained, float(signal.square().mean()), _negligible(observed) ** 2)

    def _targets(self, rows: Transitions, value: Value) -> tuple[Tensor, Tensor]:
        """r + γV(s′), r, termination and the change of each continuous column: [targets, B]; and
        what V(s) and their means leave of them.

        r and termination show a model so wrong that its V is flat.
        """
        backup = observed_return(rows, value, self.problem.gamma)
        change = (rows.next_obs - rows.obs)[:, self.problem.plain.observations.continuous]
        observed = torch.vstack([backup, rows.reward, rows.terminated, change.T])
        signal = torch.vstack([backup - value(rows.obs), observed[1:]])
        return observed, signal - signal.mean(1, keepdim=True)

    def _predicted(
        self, model: Model, rows: Transitions, value: Value, rng: Rng
    ) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each target."""
        outcomes = model.predict(rows.obs, rows.action, rng)
        backup = outcome_returns(outcomes, value, self.problem.gamma)
        columns = self.problem.plain.observations.continuous
        change = (outcomes.next_obs - rows.obs[:, None])[..., columns].unbind(-1)
        parts = backup, outcomes.reward, 1 - outcomes.continues, *change
        targets = torch.stack(torch.broadcast_tensors(*parts))
        mean = (outcomes.prob * targets).sum(-1)
        return mean, (outcomes.prob * (targets - mean[..., None]).square()).sum(-1)


def _distinct_rows(rows: Transitions, rng: Rng) -> Transitions:
    return rows if len(rows) <= ROWS else rows[integers(len(rows), (ROWS,), rng).unique()]


def _leave_one_out(rows: Transitions, problem: Problem) -> Tensor:
    """[B, B]: the weight of each other row in a ridge regression's guess for a row."""
    parts = rows.obs[:, problem.observations.continuous], problem.actions.features(rows.action)
    inputs = torch.cat(parts, 1).double()
    inputs = (inputs - inputs.mean(0)) / inputs.std(0).clamp(min=1e-30)
    ridge = _RIDGE * len(rows) * torch.eye(inputs.shape[1]).to(inputs)
    hat = inputs @ torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T)
    return hat.fill_diagonal_(0).float()


def _mean_and_error(samples: Tensor) -> tuple[float, float]:
    deviation, mean = torch.std_mean(samples.double())
    return float(mean), float(deviation) / len(samples) ** 0.5


def _at_least(samples: Tensor) -> float:
    """Their mean less two standard errors, so that noise is not taken for a symptom."""
    mean, error = _mean_and_error(samples)
    return mean - 2 * error


def _negligible(returns: Tensor) -> float:
    return 1e-4 * float(returns.abs().max())


def _share(part: float, whole: float, negligible: float) -> float:
    """part / whole, kept within 0 to 1."""
    return part / max(whole, part) if part > negligible else 0.0
