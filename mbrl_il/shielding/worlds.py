"""Systems that the real steps could have come from.

By the paper's identity, a policy's real return is its return in a model plus the model's errors
along the policy's own steps, each weighed by the value. A world adds those errors as it goes: every
imagined step is a real one nearby, and the model bridges only the difference between the two. So
the actions that were really taken give the return that was really had, however poor the model.
"""

from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mbrl_il.core import Model, Step
from mbrl_il.data import Transitions
from mbrl_il.nn.networks import inverse, moments
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, integers, uniform
from mbrl_il.rules import apply_rules
from mbrl_il.shielding.posterior import DRAWS, Process
from mbrl_il.view import plain_rows
from mbrl_il.window import Window

_MODELLED = 8  # worlds that the learner's model bridges
_LAGS, _FITTED, _FEATURES = 4, 3000, (64, 192)  # of the Gaussian process: steps, rows and waves
_LEAST_NOISE = 0.03
_OFFERED, _BLOCK = 96, 25  # real steps that an imagined one chooses from; that are held out as one
_NOTABLE, _BETTER = 0.01, 1.05  # a share of a variance; a factor on one
_TELLING = 0.25  # the slope of an error on a nearby one
_UNFORESEEN, _SAME = 0.2, 0.01  # a share of a variance; deviations between two steps
_LEEWAY, _UNKNOWN = 0.1, 0.4  # beyond a column's range, as shares of it: doubt grows in between


class Worlds(ABC):
    """Tensors are [worlds, B, ·]. `rows` are states, in the order in which they were taken.

    Attributes:
        families: How many worlds come from each kind of model, in order.
        most_starts: As many as can be imagined in about a second.
    """

    families: list[int]
    most_starts: int

    def begin(self, starts: Tensor) -> None:  # noqa: B027
        """The next step leaves the rows at `starts` [B]."""

    @abstractmethod
    def step(self, state: Tensor, action: Tensor, due: Tensor, rng: Rng) -> tuple[Step, Tensor]:
        """The step, and the doubt that the data covers it, from 0 to 1.

        `due` [B] is the row that really came next.
        """


class CountedWorlds(Worlds):
    """Bayesian bootstraps of a finite problem's rows (Rubin, 1981).

    A planner favours the pairs that were lucky. So where outcomes are random, each pair also has
    one more outcome, from any action in its state.
    """

    families, most_starts = [DRAWS], 256  # noqa: RUF012

    def __init__(self, problem: Problem, rows: Transitions, rng: Rng) -> None:
        self.problem, self.rows = problem, rows
        self.pairs = problem.pair_index(rows.obs, rows.action)
        self.sorted, self.order = self.pairs.sort(stable=True)
        weights = -(1 - uniform((DRAWS, len(rows) + 1), rng)).double().log()
        self.totals = weights.cumsum(1)  # row i has the span from entry i to the next
        outcomes = torch.column_stack([rows.next_obs, rows.reward])[self.order]
        again = self.sorted.diff() == 0
        differ = outcomes.diff(dim=0).any(-1)[again]
        self.randomness = float(differ.float().mean()) if again.any() else 1.0

    def step(self, state: Tensor, action: Tensor, due: Tensor, rng: Rng) -> tuple[Step, Tensor]:
        pair, choices = self.problem.pair_index(state, action), self.problem.actions.count
        tried = torch.searchsorted(self.sorted, pair + 1) - torch.searchsorted(self.sorted, pair)
        pooled = uniform(pair.shape, rng) * (tried + 1) < self.randomness
        lowest = pair.where(~pooled, pair - pair % choices)
        first, last = (
            self.totals.gather(1, torch.searchsorted(self.sorted, key))
            for key in (lowest, lowest + torch.where(pooled, choices, 1))
        )
        drawn = torch.searchsorted(self.totals, first.lerp(last, uniform(pair.shape, rng).double()))
        index = self.order[(drawn - 1).clamp(0, len(self.order) - 1)]
        real, known = self.rows[due.where(self.pairs[due] == pair, index)], tried > 0
        reached = real.next_obs.where(known[..., None], state)
        return Step(reached, real.reward * known, 1.0 * ~(real.terminated & known)), 1.0 * ~known


class BridgedWorlds(Worlds):
    """Some are bridged by `model`. The planner has exploited its errors, so the others are draws of
    a Gaussian process, which remembers more and is less sure the further it is from the data.

    As far as like states have like errors, a step takes those of a real step nearby, from its
    world's half of the rows. The rest are disturbances, which come as they did in the episode.
    """

    most_starts = 24

    def __init__(self, problem: Problem, model: Model, rows: Transitions, rng: Rng) -> None:
        self.problem, self.model, self.rows = problem, model, rows
        self.codec = codec = problem.plain.observations
        self.families = [DRAWS] if codec.categorical else [_MODELLED, DRAWS]
        self.plain, self.ends = plain_rows(problem, rows), bool(rows.terminated.any())
        obs = self.plain.obs
        self.low, self.high = torch.cat([obs, self.plain.next_obs]).aminmax(dim=0)
        self.span = self.high - self.low + 1e-4 * self.high.abs() + 1e-5
        self.floor = (self.low - self.span / 2).maximum(codec.low.minimum(self.low))
        self.ceiling = (self.high + self.span / 2).minimum(codec.high.maximum(self.high))
        least, most = map(float, rows.reward.aminmax())
        self.rewards = least - (most - least) / 2, most + (most - least) / 2
        self.centre, deviation = moments(self._inputs(obs, rows.action))
        self.gain = inverse(deviation)
        self.places = self._place(obs, rows.action)
        blocks = torch.arange(len(rows), device=rng.device) // min(_BLOCK, 1 + len(rows) // 20)
        order = uniform((sum(self.families), len(rows)), rng)[:, blocks].argsort(stable=True)
        self.halves, self.probes = order[:, : (len(rows) + 1) // 2], order[0, len(rows) // 2 :]
        self._study_model(rng)
        if not codec.categorical:
            self._fit_process(rng)

    def begin(self, starts: Tensor) -> None:
        if not self.codec.categorical:
            self.past = self.pasts[starts].expand(DRAWS, -1, -1)

    def step(self, state: Tensor, action: Tensor, due: Tensor, rng: Rng) -> tuple[Step, Tensor]:
        own, window = self.families[0], self.problem.window
        place = self._place(state[..., : self.codec.width], action)
        near, due = self._nearby(place, rng), due.expand(len(state), -1)
        apart = [(self.places[rows] - place).square().mean(-1) for rows in (due, near)]
        near = due.where(apart[0] <= apart[1], near)
        asked = slice(len(state) if self.ends else own)  # only `model` knows what ends an episode
        step = self._modelled(state[asked], action[asked], near[asked], due[asked], rng)
        reached, reward = step.next_obs[:own], step.reward[:own]
        if not self.codec.categorical:
            drawn = self._drawn(action[own:], near[own:], due[own:])
            reached, reward = torch.cat([reached, drawn[0]]), torch.cat([reward, drawn[1]])
        # A model may be unstable in ways that the rows never excited, and would amplify rounding.
        reached = self.plain.next_obs[due].where(apart[0][..., None] < _SAME**2, reached)
        if not self.codec.categorical:
            self.past = self.window.advance(self.past, action[own:], reached[own:])
        goes_on = step.continues if self.ends else torch.ones_like(reward)
        reward = reward.clamp(*self.rewards)
        reward, goes_on = apply_rules(self.problem, state, action, reached, reward, goes_on)
        beyond = (reached - self.high).maximum(self.low - reached) / self.span
        doubt = (beyond.amax(-1) - _LEEWAY) / (_UNKNOWN - _LEEWAY)
        reached = window.advance(state, action, reached) if window else reached
        return Step(reached, reward, goes_on), doubt.clamp(0, 1)

    def _study_model(self, rng: Rng) -> None:
        """A column that mostly rests, and jumps unforeseen, is set from outside: a set-point."""
        change = self.plain.next_obs - self.plain.obs
        found = self.model.predict(self.rows.obs, self.rows.action, rng)
        expected = (found.prob[..., None] * found.next_obs[..., : self.codec.width]).sum(1)
        errors = self.plain.next_obs - expected
        self.model_bias = self._bias_share(errors, rng)
        unforeseen = errors.square().mean(0) >= _UNFORESEEN * change.square().mean(0)
        self.outside = (2 * (change == 0).sum(0) > len(change)) & unforeseen

    def _fit_process(self, rng: Rng) -> None:
        rows, actions = self.plain, self.problem.actions
        some, curved = slice(None, None, 1 + len(rows) // _FITTED), len(self.centre)
        self.window, change = Window(self.codec, actions, _LAGS, _LAGS), rows.next_obs - rows.obs
        self.pasts = self.window.states(rows)
        features = min(max(len(rows) // 8, _FEATURES[0]), _FEATURES[1])
        fit = partial(Process, rng=rng, features=features, least_noise=_LEAST_NOISE)
        inputs = self._remembered(self.pasts, rows.action)
        # A past that follows from the rest, or that only helps a rough fit, makes rollouts diverge.
        present = torch.arange(inputs.shape[1], device=rng.device) < curved
        novel = functional.pad(_novel(self.pasts[some])[self.codec.width :], (curved, 0), value=1)
        forgetful, mindful = (
            fit((inputs * used)[some], change[some], curved=curved) for used in (present, novel)
        )
        floor = _NOTABLE * change.var(0, correction=0)
        helps = forgetful.noise**2 + floor > _BETTER * (mindful.noise**2 + floor)
        self.change = mindful if (helps & ~self.outside).any() else forgetful
        self.change_errors = change - self.change(inputs)
        self.process_bias = self._bias_share(self.change_errors.mean(0), rng)
        self.reward: Process | None = None
        if not self.problem.reward:
            inputs = torch.cat([inputs[:, :curved], rows.next_obs], -1)
            self.reward = fit(inputs[some], rows.reward[some, None])
            self.reward_errors = rows.reward - self.reward(inputs)[..., 0]

    def _modelled(self, state: Tensor, action: Tensor, near: Tensor, due: Tensor, rng: Rng) -> Step:
        """All the model's steps get the same noise, which then cancels."""
        width, reals = self.codec.width, [self.rows[index.flatten()] for index in (near, due)]
        guesses = [self.model.sample(real.obs, real.action, rng.clone_state()) for real in reals]
        here = self.model.sample(state.flatten(0, 1), action.flatten(0, 1), rng)
        nearby, timely = (
            (real.next_obs - guess.next_obs)[:, :width]
            for real, guess in zip(reals, guesses, strict=True)
        )
        reached, real, there = here.next_obs[:, :width], reals[0], guesses[0]
        corrected = reached + timely.lerp(nearby, self.model_bias)
        if columns := self.codec.categorical:
            alike = reached == there.next_obs[:, :width]
            corrected[:, columns] = real.next_obs[:, :width].where(alike, reached)[:, columns]
        reward = real.reward + here.reward - there.reward
        goes_on = (~real.terminated + here.continues - there.continues).clamp(0, 1)
        corrected = self._settled(corrected.view(*near.shape, -1), due)
        return Step(corrected, reward.view_as(near), goes_on.view_as(near))

    def _drawn(self, action: Tensor, near: Tensor, due: Tensor) -> tuple[Tensor, Tensor]:
        obs, inputs = self.past[..., : self.codec.width], self._remembered(self.past, action)
        nearby, timely = (
            self.change_errors.gather(1, index[..., None].expand_as(obs)) for index in (near, due)
        )
        change = self.change(inputs) + timely.lerp(nearby, self.process_bias)
        reached = self._settled(obs + change, due)
        if not self.reward:
            return reached, torch.zeros_like(reached[..., 0])
        reward = self.reward(torch.cat([inputs[..., : len(self.centre)], reached], -1))[..., 0]
        return reached, reward + self.reward_errors.gather(1, near)

    def _bias_share(self, errors: Tensor, rng: Rng) -> Tensor:
        """For each column, how far to take a nearby row's error: wholly, if it foretells much of a
        row's own error, or of its size.
        """
        both = torch.stack([errors, errors.abs() - errors.abs().mean(0)])
        nearby = both[:, self._nearby(self.places[self.probes][None], rng)[0]]
        slopes = (both[:, self.probes] * nearby).mean(1) * inverse(nearby.square().mean(1))
        return (slopes.amax(0) / _TELLING).clamp(0, 1)

    def _nearby(self, place: Tensor, rng: Rng) -> Tensor:
        """The nearest of a few rows at random, so that no row's noise repeats."""
        picks = integers(self.halves.shape[1], (len(place), _OFFERED), rng)
        others = self.places[offered := self.halves.gather(1, picks)]
        apart = torch.baddbmm(others.square().sum(-1)[:, None], place, others.mT, alpha=-2)
        return offered.gather(1, apart.min(-1).indices)

    def _inputs(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self.codec.features(obs), self.problem.actions.features(action)], -1)

    def _place(self, obs: Tensor, action: Tensor) -> Tensor:
        return (self._inputs(obs, action) - self.centre) * self.gain

    def _remembered(self, past: Tensor, action: Tensor) -> Tensor:
        width = self.codec.width
        return torch.cat([self._inputs(past[..., :width], action), past[..., width:]], -1)

    def _settled(self, obs: Tensor, due: Tensor) -> Tensor:
        bounded = obs.nan_to_num(0).clamp(self.floor, self.ceiling)
        return self.plain.next_obs[due].where(self.outside, bounded)


def _novel(rows: Tensor) -> Tensor:
    """Whether each column is more than a linear function of those before it."""
    centre, deviation = moments(rows)
    scaled = ((rows - centre) * inverse(deviation)).double() / len(rows) ** 0.5
    left = torch.linalg.qr(functional.pad(scaled, (0, 0, 0, rows.shape[1])), "r").R.diagonal()
    return left.abs() > _NOTABLE
