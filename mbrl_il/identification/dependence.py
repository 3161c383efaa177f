"""What helps to predict each channel, the reward and termination: in the present, and the past."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.core import Model
from mbrl_il.data import Transitions
from mbrl_il.identification.held_out import Lags, Sample, by_block
from mbrl_il.identification.regression import Fit, Regression, gain, standardised
from mbrl_il.nn.networks import MLP, Adam
from mbrl_il.problem import Problem
from mbrl_il.process import seeded
from mbrl_il.randomness import Rng, derive_rng, draw_seed, integers
from mbrl_il.view import View

OUTCOME = -1  # in place of a column: the reward or termination
_ROWS, _MOST_FLAGS = 1200, 256
_DEEPEST = Lags(48, 200)
_PAST_VARIABLES, _MIXED_VARIABLES = 512, 16  # of each kind: in all, and that enter products
_SEVERAL = 8  # steps
_HIDDEN, _UPDATES, _BATCH, _RATE = (32, 32), 300, 128, 0.03


class Variable(NamedTuple):
    acts: bool  # whether it is of the action, and not of the observation
    column: int
    lag: int


class Finding(NamedTuple):
    errors: np.ndarray  # [blocks]: held out, as a share of the target's variance
    fits: list[Fit]  # to each half
    names: np.ndarray  # [variables, 3]: the fields of each `Variable`

    def worth(self, group_of: Callable[[Variable], Any]) -> list[dict[Any, float]]:
        """`Fit.worth` in each half."""

        def group(place: int) -> Any:
            return group_of(Variable(*self.names[place].tolist()))

        return [fit.worth(group) for fit in self.fits]


class Dependence:
    """Regressions on a sample of plain `rows`, which are in the order in which they were taken.

    The targets are the change of each feature of the observation, the reward and termination.
    Last come those that no model predicts: the reward's rank, in which a rare crash or payout does
    not drown the everyday differences, and the flags of any action mask. With `clocked`, the step's
    number in its episode is part of the present.

    Attributes:
        columns: The column of the observation behind each target, or `OUTCOME`.
        predicted: How many of the targets a model predicts.
        deepest: How far back it can look.
    """

    def __init__(self, rows: Transitions, problem: Problem, *, clocked: bool = False) -> None:
        self.problem, self.rows, self.sample = problem, rows, Sample(rows, _ROWS)
        self.columns = [*problem.observations.feature_columns, OUTCOME, OUTCOME]
        sampled = self.sample.of(rows)
        self._raw = self._targets(sampled.obs, sampled.next_obs, sampled.reward, sampled.terminated)
        masks = sampled.action_mask
        flags = self._raw[:0] if masks is None else masks.T[:_MOST_FLAGS].numpy(force=True)
        others = np.vstack([np.sort(self._raw[-2]).searchsorted(self._raw[-2]), flags])
        self.predicted, self.columns = len(self.columns), self.columns + [OUTCOME] * len(others)
        self._standard = standardised(np.r_[self._raw, others]).astype("f")
        self._widths = problem.observations.feature_width, problem.actions.feature_width
        self._names = [
            np.array([Variable(bool(acts), column, 0) for column in codec.feature_columns])
            for acts, codec in enumerate((problem.observations, problem.actions))
        ]
        clock = np.array([Variable(False, OUTCOME, 0)]), self.sample.ages[None].astype(float)
        self._clock = [clock] if clocked else []
        longest = int(self.sample.ages.max())
        self.deepest = Lags(
            *(
                min(most, max(_PAST_VARIABLES // width, 2), longest)
                for most, width in zip(_DEEPEST, self._widths, strict=True)
            )
        )
        self._findings: dict[tuple[int, Lags], Finding] = {}
        self._regressions: dict[Lags, tuple[np.ndarray, list[Regression]]] = {}

    def finding(self, target: int, lags: Lags) -> Finding:
        """Of a sparse polynomial in the present, and the past as far back as `lags`."""
        lags = Lags(*map(min, lags, self.deepest))
        if (target, lags) not in self._findings:
            if lags not in self._regressions:
                names, variables, mixed = self._variables(lags)
                sizes = mixed, sum(self._widths) + len(self._clock)
                made = [Regression(variables, half, *sizes) for half in self.sample.halves]
                self._regressions[lags] = names, made
            names, regressions = self._regressions[lags]
            fits = [regression.fit(self._standard[target]) for regression in regressions]
            self._findings[target, lags] = self._found(fits, names)
        return self._findings[target, lags]

    def companions(self, target: int) -> list[Finding]:
        """What goes with a channel's change, over one step and several.

        Here the changes of the others over the same steps may be used. That shows a link which a
        contact's complexity, or a sensor's noise, hides from a prediction one step ahead. So may
        their sizes, since a blow that can go either way still jolts its channels together.
        """
        found = []
        for names, changes, regressions in self._concurrent:
            own = range(len(names) - len(changes), len(names))
            barred = [at for at in own if names[at, 1] == self.columns[target]]
            fits = [regression.fit(changes[target], barred) for regression in regressions]
            found.append(self._found(fits, names))
        return found

    def _found(self, fits: list[Fit], names: np.ndarray) -> Finding:
        return Finding(by_block(self.sample.joined([fit.errors for fit in fits])), fits, names)

    @cached_property
    def _concurrent(self) -> list[tuple[np.ndarray, np.ndarray, list[Regression]]]:
        names, present, mixed = self._variables(Lags())
        names = np.r_[names, self._names[0]]
        ages, index = self.rows.ages().numpy(force=True), self.sample.index
        ends = np.flatnonzero(np.r_[ages[1:] == 0, True])
        reached = self.problem.observations.features(self.rows.next_obs).numpy(force=True)
        last = np.minimum(index + _SEVERAL - 1, ends[ends.searchsorted(index)])
        one, several = (
            (reached[at].astype(float) - self._series[0][index]).T for at in (index, last)
        )
        # From one step to the next, since unrelated channels can be lively in the same episodes.
        jolts = np.diff(np.sqrt(np.abs(standardised(one))), prepend=0)
        made = []
        for changes in map(standardised, (one, several, jolts)):
            variables = np.concatenate([present, changes], dtype="f")
            regressions = [Regression(variables, half, mixed, mixed) for half in self.sample.halves]
            made.append((names, variables[mixed:], regressions))
        return made

    @torch.enable_grad()
    def network_errors(self, target: int, lags: Lags, rng: Rng) -> np.ndarray:
        """Held out, of a small network. It is slower than a polynomial, but can fit a contact."""
        x = torch.from_numpy(
            self._variables(Lags(*map(min, lags, self.deepest)), False)[1].T.copy()
        )
        y, rng = torch.from_numpy(self._standard[target]), derive_rng(draw_seed(rng))
        places = [torch.from_numpy(np.flatnonzero(half)) for half in self.sample.halves]
        batches = [own[integers(len(own), (_UPDATES, _BATCH), rng)] for own in places]
        with seeded(rng):
            network = MLP([x.shape[1], *_HIDDEN, 1], members=2, output_gain=0.1)
        optimiser = Adam(network.parameters(), decay=0.01)
        for done, rows in enumerate(torch.stack(batches, 1)):
            loss = functional.smooth_l1_loss(network(x[rows])[..., 0], y[rows], beta=0.1)
            optimiser.minimise(loss, _RATE * (1 + math.cos(math.pi * done / _UPDATES)) / 2)
        predicted = network(x.expand(2, -1, -1))[..., 0].detach().clamp(y.min(), y.max())
        errors = zip((predicted - y).square().numpy(), self.sample.halves, strict=True)
        return by_block(self.sample.joined([each[~half] for each, half in errors]))

    @torch.no_grad()
    def model_errors(self, model: Model, view: View, rng: Rng, last: int = 0) -> np.ndarray:
        """Of the mean of a run's model, on the sample or on the `last` rows: [targets, blocks]."""
        index = np.arange(len(self.rows))[-min(last, _ROWS) :] if last else self.sample.index
        reach = view.window.length if view.window else 0
        near = np.unique((index[:, None] - np.arange(reach + 1)).clip(min=0))  # a log may be huge
        states = view.states(self.rows[torch.from_numpy(near)])
        rows = states[torch.from_numpy(near.searchsorted(index))]
        width, misses = self.problem.observations.width, []
        real = self._targets(
            rows.obs[:, :width], rows.next_obs[:, :width], rows.reward, rows.terminated
        )
        for _ in range(2):  # the product of two independent draws is free of their noise
            step = model.sample(rows.obs, rows.action, rng)
            parts = rows.obs[:, :width], step.next_obs[:, :width], step.reward, 1 - step.continues
            misses.append((self._targets(*parts) - real) * gain(self._raw))
        return by_block(misses[0] * misses[1]).clip(min=0)

    def _targets(self, obs: Tensor, next_obs: Tensor, reward: Tensor, ended: Tensor) -> np.ndarray:
        features = self.problem.observations.features
        parts = features(next_obs).double() - features(obs), reward, ended
        return torch.column_stack(parts).T.numpy(force=True)

    def _variables(self, lags: Lags, levels: bool = True) -> tuple[np.ndarray, np.ndarray, int]:
        """Their names, their values, and how many enter products: the present and the near past.

        A speed is one change, and a disturbance that acts late is one level, so both are offered.
        """
        near = [max(_MIXED_VARIABLES // width, 1) for width in self._widths]
        seen = [self._lagged(False, lag) for lag in range(lags.observations + 1)]
        taken = [self._lagged(True, lag) for lag in range(lags.actions + 1)]
        changes = [(old[0], new[1] - old[1]) for new, old in zip(seen, seen[1:], strict=False)]
        mixed = [*self._clock, taken[0], seen[0], *changes[: near[0]], *taken[1 : 1 + near[1]]]
        blocks = [*mixed, *changes[near[0] :], *taken[1 + near[1] :], *seen[1:] * levels]
        variables = standardised(np.concatenate([values for _, values in blocks])).astype("f")
        names = np.concatenate([block for block, _ in blocks])
        return names, variables, sum(len(block) for block, _ in mixed)

    def _lagged(self, acts: bool, lag: int) -> tuple[np.ndarray, np.ndarray]:
        """Before an episode's start, the observation stands still and the action idles."""
        ages = self.sample.ages
        values = self._series[acts][self.sample.index - np.minimum(lag, ages)].T.astype(float)
        return self._names[acts] + [0, 0, lag], values * (ages >= lag) if acts else values

    @cached_property
    def _series(self) -> tuple[np.ndarray, np.ndarray]:
        problem, rows = self.problem, self.rows
        obs, action = problem.observations.features(rows.obs), problem.actions.centred(rows.action)
        return obs.numpy(force=True), action.numpy(force=True)
