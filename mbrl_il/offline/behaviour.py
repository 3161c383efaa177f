"""Finds the controller that wrote some logs, and how much its actions varied given the state."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mbrl_il.data import Transitions
from mbrl_il.nn.networks import MLP, Adam, inverse, moments
from mbrl_il.offline.linear import fit_outputs
from mbrl_il.offline.policies import FIRST, FULL, RUNNING, SATURATED, Copy, FittedCopy, TableCopy
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.shielding.surrogate import saturating_error
from mbrl_il.view import View
from mbrl_il.window import Window

NO_SPREAD = 0.01  # of an action's range, or of the steps for a discrete one
_EXACT = 0.001  # of the range: a mean error that is as good as none
_PROBES, _NEIGHBOURS, _BLOCK = 400, 24, 10  # rows
_HELD_OUT = 4  # one block in so many
_RADII, _RESTING = (0.25, 0.5, 1.0, 2.0), 0.1  # deviations; the least share of the rows within
_ALIKE = 0.2  # deviations between two observations
_WORSE = 1.1  # a factor on an error
_HIDDEN, _BATCH, _RATE, _UPDATES = (64, 64), 128, 0.01, 1000
_SURE = 20  # tries of a pair, at which its support is one half
_CHECKED = 500  # rows


@dataclass(frozen=True)
class Behaviour:
    """What logs show of the controller that wrote them.

    Attributes:
        copies: From the simplest on. One that errs less in the logs may still drift when it acts
            by itself, so only playing them tells which is best.
        spreads: How far the actions lie from each copy's in a typical state: [copies, actions].
            It is a deviation as a share of the range, or a share of the steps if they are discrete.
        spread: What no function of the observations and the last steps explains: [actions].
    """

    copies: Sequence[Copy]
    spreads: Tensor
    spread: Tensor

    @property
    def varied(self) -> Tensor:
        return self.spread >= NO_SPREAD

    def columns(self, rows: Transitions) -> set[int]:
        """Those of the observation that a copy reads, in the plain `rows`."""
        rows, read = rows[:_CHECKED], set()
        for found in self.copies:
            view = View(found.problem)
            usual = found.act(view.states(rows).obs)
            for column, typical in enumerate(rows.obs.median(0).values.tolist()):
                held = found.act(View(found.problem, {column: typical}).states(rows).obs)
                change = _errors(found.problem, held, usual).abs().mean(0)
                read |= {column} if (change > _EXACT + self.spread / 4).any() else set()
        return read


@torch.no_grad()
def find_behaviour(problem: Problem, rows: Transitions, rng: Rng, *, memory: bool) -> Behaviour:
    """From plain `rows`, in the order in which they were taken."""
    if problem.suits_table(len(rows)):
        return _counted(problem, rows)
    return _Search(problem, rows, rng).behaviour(memory and bool(rows.follows().any()))


def _counted(problem: Problem, rows: Transitions) -> Behaviour:
    state, taken = problem.observations.index(rows.obs), problem.actions.features(rows.action)
    counts = taken.new_zeros(problem.observations.count, taken.shape[1]).index_add_(0, state, taken)
    # A state that the logs lack gets the action that is most frequent over all.
    found = TableCopy(problem, counts / (counts + _SURE) + 1e-4 * taken.mean(0))
    differ = _errors(problem, found.act(rows.obs), rows.action)
    repeats = len(rows) - len(state.unique())
    spread = differ.sum(0) / repeats if repeats else torch.ones_like(differ[0])
    return Behaviour([found], spread[None], spread)


def _errors(problem: Problem, chosen: Tensor, taken: Tensor) -> Tensor:
    actions = problem.actions
    if actions.finite:
        return (chosen != taken).float()
    return (taken - chosen) * inverse(actions.high - actions.low)


@dataclass(eq=False)
class _Candidate:
    copy: FittedCopy
    states: Tensor
    errors: Tensor  # [rows, actions], as `_errors` gives them


class _Search:
    """Tries ever richer copies. Networks are judged on held-out rows."""

    def __init__(self, problem: Problem, rows: Transitions, rng: Rng) -> None:
        self.problem, self.rows, self.rng, actions = problem, rows, rng, problem.actions
        index = torch.arange(len(rows), device=rng.device)
        self.held = index // min(_BLOCK, 1 + len(rows) // 20) % _HELD_OUT == 0
        self.targets = actions.features(rows.action)
        if not actions.finite:
            scaled = 2 * (rows.action - actions.low) * inverse(actions.high - actions.low) - 1
            self.targets = scaled.where(scaled.abs() < FULL, scaled.sign())

    def behaviour(self, memory: bool) -> Behaviour:
        """Richer copies are tried until one is exact."""
        finite, plain = self.problem.actions.finite, self._linear(0)
        recalling = curved = plain
        if memory and not self._is_exact(plain):
            recalling = min(map(self._linear, (1,) if finite else (1, 2)), key=self._information)
        recalls = finite or self._helps(recalling, plain)
        if finite or not self._is_exact(recalling):
            curved = self._trained(plain, ~self.held)
        found = [curved] if finite else [plain, curved, recalling if recalls else plain]
        found, tried = list(dict.fromkeys(found)), [*found, recalling]
        if memory and recalls and not any(map(self._is_exact, found)):
            tried.append(both := self._trained(recalling, ~self.held))
            # It gives the likeliest action, which for an operator is always to hold.
            if self._is_steady(both) and self._helps(both, curved):
                found.append(both)
        found = [*filter(self._is_exact, found)][:1] or found
        copies = [(self._finished(each) if each.copy.network else each).copy for each in found]
        spreads, least = (torch.stack([*map(self._spread, each)]) for each in (found, tried))
        return Behaviour(copies, spreads, least.amin(0))

    def _linear(self, lags: int, radius: float = math.inf) -> _Candidate:
        """Fitted to the rows within `radius` of where the plant rests."""
        plain, rows = self.problem, self.rows
        window = Window(plain.observations, plain.actions, lags, lags) if lags else None
        states = window.states(rows) if window else rows.obs
        found = FittedCopy(plain.through(window), states)
        if plain.actions.finite:
            return _Candidate(found, states, _errors(plain, found.act(states), rows.action))
        inputs, errors = found.inputs(states).double().numpy(force=True), []
        modes = found.modes(states) if window else torch.full_like(rows.action, FIRST)
        within = modes.where(found.distance(states) <= radius, -1).numpy(force=True)
        for column, outputs in enumerate(self.targets.double().numpy(force=True).T):
            maps, wrong = self._by_mode(inputs, outputs, within[:, column])
            found.weights[..., column] = torch.from_numpy(maps[:, : found.weights.shape[1]])
            errors.append(states.new_tensor(wrong / 2))
        return _Candidate(found, states, torch.stack(errors, -1))

    def _finished(self, curved: _Candidate) -> _Candidate:
        """Trained on all the rows. A controller at rest shows its gains only faintly, and a network
        that gets them wrong may not stay there. So a linear map acts as far out as it is as good
        as the network, and as the maps of smaller regions are in theirs.
        """
        found, window = copy.deepcopy(curved.copy), curved.copy.problem.window
        distance, inner = found.distance(curved.states)[:, 0], list[tuple[_Candidate, Tensor]]()
        for radius in () if self.problem.actions.finite else _RADII:
            if (near := distance <= radius).float().mean() < _RESTING:
                continue
            local = self._linear(window.length if window else 0, radius)
            if any(
                self._error(local, rows) > _WORSE * self._error(rival, rows) + _EXACT
                for rival, rows in [(curved, near), *inner]
            ):
                break
            found.weights, found.radius = local.copy.weights, radius
            inner.append((local, near))
        return self._trained(replace(curved, copy=found), torch.ones_like(self.held))

    def _by_mode(
        self, inputs: np.ndarray, outputs: np.ndarray, modes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where a mode has few rows, a first step follows the observation alone, and a loop that
        was saturated runs on. Rows of no mode are left out.
        """
        present = np.arange(inputs.shape[1]) < self.problem.observations.feature_width
        present[-1], maps, errors = True, np.zeros((inputs.shape[1], 3)), np.zeros(len(outputs))
        alone = fit_outputs((inputs * present)[modes >= 0], outputs[modes >= 0], maps[:, 0])[0]
        for mode in (FIRST, RUNNING, SATURATED):
            its = modes == mode
            x, usual = (inputs * present, alone) if mode == FIRST else (inputs, maps[:, RUNNING])
            linked = np.roll(its, 1)[its] if mode == RUNNING else None
            maps[:, mode], errors[its] = fit_outputs(x[its], outputs[its], usual, linked)
        return maps, errors

    def _trained(self, start: _Candidate, train: Tensor) -> _Candidate:
        """With a network, trained on those rows."""
        found, states, actions = copy.deepcopy(start.copy), start.states, self.problem.actions
        inputs, updates = found.inputs(states), min(len(states) // 4 + 50, _UPDATES // 2)
        if found.network is None:
            sizes = [inputs.shape[1], *_HIDDEN, actions.feature_width]
            found.network = MLP(sizes, output_gain=0.1).to(inputs.device)
        elif self._is_steady(start):  # a longer fit to any other would learn the dither by heart
            updates = _UPDATES
        chances = self._rarity * (train | ~train.any())
        linear, share = found.linear(states), found.share(states)
        drawn = torch.multinomial(chances, updates * _BATCH, True, generator=self.rng)
        optimiser = Adam(found.network.requires_grad_(True).parameters())
        with torch.enable_grad():
            for done, rows in enumerate(drawn.view(updates, _BATCH)):
                outputs = linear[rows].lerp(found.network.forward(inputs[rows]), share[rows])
                rate = _RATE * (1 + math.cos(math.pi * done / updates)) / 2
                optimiser.minimise(self._loss(outputs, self.targets[rows]), rate)
        found.network.requires_grad_(False)
        return _Candidate(found, states, _errors(self.problem, found.act(states), self.rows.action))

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self.problem.actions.finite:
            return saturating_error(outputs, targets)
        each = outputs.split_with_sizes(self.problem.actions.sizes, -1)
        return -(torch.cat([part.log_softmax(-1) for part in each], -1) * targets).mean()

    def _error(self, candidate: _Candidate, among: Tensor | bool = True) -> float:
        weights = self._rarity * (self.held & among)
        return float(weights @ candidate.errors.abs().mean(-1) / weights.sum())

    def _is_exact(self, candidate: _Candidate) -> bool:
        return self._error(candidate) < _EXACT

    def _helps(self, richer: _Candidate, simpler: _Candidate) -> bool:
        """Whether it errs less on the held-out rows, by two standard errors."""
        saved = (simpler.errors.abs() - richer.errors.abs()).mean(-1)[self.held]
        return bool(saved.sum() > 2 * saved.square().sum().sqrt())

    def _information(self, candidate: _Candidate) -> float:
        """Schwarz's criterion, with rounding taken for no error."""
        n, variances = len(self.rows), candidate.errors.square().mean(0) + (_EXACT / 10) ** 2
        weights = candidate.copy.weights
        return float(n * variances.log().sum() + np.log(n) * weights.numel())

    def _spread(self, candidate: _Candidate) -> Tensor:
        """A copy misses a switch in a few places, whereas dither is everywhere."""
        around = candidate.errors[self._neighbours].square().mean(1).median(0).values
        return around if self.problem.actions.finite else around.sqrt()

    def _is_steady(self, candidate: _Candidate) -> bool:
        return bool((self._spread(candidate) < NO_SPREAD).all())

    @cached_property
    def _distances(self) -> Tensor:
        """Squared and for a typical column, from some of the rows to every one."""
        features = self.problem.observations.features(self.rows.obs)
        centre, deviation = moments(features)
        scaled = (features - centre) * inverse(deviation)
        return torch.cdist(scaled[:: 1 + len(scaled) // _PROBES], scaled).square() / len(centre)

    @cached_property
    def _neighbours(self) -> Tensor:
        """For each of those, the nearest held-out rows."""
        held = self.held.nonzero()[:, 0]
        return held[self._distances[:, held].topk(min(_NEIGHBOURS, len(held)), 1, False).indices]

    @cached_property
    def _rarity(self) -> Tensor:
        """A plant mostly rests, but a copy is tested by what it does on the way there."""
        alike = (-self._distances / _ALIKE**2).exp().sum(0)
        return 1 / (1 + alike * len(self.rows) / len(self._distances))
