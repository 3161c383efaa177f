"""The shield's own model: a Gaussian process, by random features (Rahimi and Recht, 2007).

The learner's model can be anything, and the planner exploits its errors. The default one also
clamps its predictions near the data, which would read as safety. This one is fitted in closed form,
is less sure the further it is from the data, and gives draws that are cheap to roll out.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.data import Transitions
from mbrl_il.nn.networks import inverse, moments
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, normal, uniform

DRAWS = 16
_FEATURES = 64
_LENGTHS = (1.0, 2.0, 4.0, 8.0)  # in deviations of the data
# Priors, in deviations of a target. Steps that look linear do not show that those beyond them are.
_AMPLITUDES = (0.1, 0.3, 1.0, 3.0, 10.0)
_LINEAR_PRIOR = 5.0
_RECENT, _LAGS, _WORST = 200, 8, 4.5


class Process:
    """`DRAWS` draws of the function from `inputs` to `targets`.

    Args:
        features: The number of waves.
        curved: The function is linear in all but this many inputs, from the first.
        worst: The noise is widened until no row's error exceeds this many deviations.
        least_noise: In deviations of a target. A closer fit is wilder between the rows.
    """

    def __init__(
        self,
        inputs: Tensor,
        targets: Tensor,
        rng: Rng,
        *,
        features: int = _FEATURES,
        curved: int | None = None,
        worst: float = math.inf,
        least_noise: float = 1e-3,
    ) -> None:
        (self.centre, deviation), (middle, scale) = moments(inputs), moments(targets)
        gain, standard = inverse(deviation), ((targets - middle) * inverse(scale)).double()
        scaled, curved = ((inputs - self.centre) * gain).double(), curved or len(gain)
        directions = normal((curved, features), rng) / math.sqrt(curved)
        directions = functional.pad(directions, (0, 0, 0, len(gain) - curved))
        self.phases = 2 * math.pi * uniform((features,), rng)

        def design(length: float) -> Tensor:
            waves = (scaled @ directions.double() / length + self.phases).cos()
            return torch.column_stack([torch.ones_like(standard[:, 0]), scaled, waves])

        fits = {each: _Fit(design(each), standard, features, least_noise) for each in _LENGTHS}
        length = max(fits, key=lambda each: float(fits[each].evidence.sum()))
        self.frequencies = gain[:, None] * directions / length
        fit = fits[length]
        noise, persistence = _noise(fit.errors, fit.noise, worst)
        weights = fit.draw(persistence * noise / fit.noise, rng).float() * scale
        self.noise = (persistence * noise).float() * scale
        offsets, linear, waves = weights.split([1, len(gain), features], 1)
        self.offsets, self.weights = offsets + middle, torch.cat([gain[:, None] * linear, waves], 1)

    def __call__(self, inputs: Tensor) -> Tensor:
        """[DRAWS, B, targets], from inputs that are each draw's own, or [B, ·] for all."""
        return self.offsets + _expanded(inputs, self) @ self.weights


def _expanded(inputs: Tensor, basis: "Process | Posterior") -> Tensor:
    centred = inputs - basis.centre
    return torch.cat([centred, (centred @ basis.frequencies + basis.phases).cos()], -1)


class Posterior(nn.Module):
    """`DRAWS` draws of the dynamics, given `rows` of states."""

    def __init__(self, problem: Problem, rows: Transitions, rng: Rng) -> None:
        super().__init__()
        self.problem, self.width = problem, problem.plain.observations.width
        inputs = torch.cat([rows.obs, problem.actions.features(rows.action)], -1)
        drawn = Process(inputs, (rows.next_obs - rows.obs)[:, : self.width], rng, worst=_WORST)
        self.centre, self.frequencies, self.phases = drawn.centre, drawn.frequencies, drawn.phases
        self.noise, offsets, weights = drawn.noise, drawn.offsets, drawn.weights
        # One product gives the whole next state, since the steps of a rollout are mostly overhead.
        shift, self.spread, start = _window_map(problem, inputs.shape[1], rng)
        self.weights = weights @ self.spread + functional.pad(shift, (0, 0, 0, _FEATURES))
        self.offsets = offsets @ self.spread + self.centre @ shift + start
        self.ceiling = torch.full_like(start, math.inf)
        self.ceiling[-1] = 1 if problem.window else math.inf  # how much of the window is filled

    def shocks(self, steps: int, rng: Rng, rows: int = 1) -> Tensor:
        """What each draw adds at each step, its noise included: [steps, DRAWS, rows, width].

        The noise has exactly the right mean and spread over the draws, however few they are.
        """
        count, shape = steps * rows * self.width, (steps, rows, self.width, DRAWS)
        blocks = normal((-(-count // (DRAWS - 1)), DRAWS, DRAWS - 1), rng)
        whitened = torch.linalg.qr(blocks - blocks.mean(1, keepdim=True)).Q * math.sqrt(DRAWS)
        unit = whitened.mT.reshape(-1, DRAWS)[:count].reshape(shape).permute(0, 3, 1, 2)
        return self.offsets + (self.noise * unit) @ self.spread

    def roll_out(
        self,
        act: Callable[[Tensor], Tensor],
        state: Tensor,
        first: Tensor | None,
        shocks: Tensor,
        bounds: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Take the actions `first` [B, ·], if given, in `state` [B, ·], and then follow `act`.

        Returns the states [steps + 1, DRAWS, B, ·] and the actions [steps, DRAWS, B, ·].
        """
        state = state.expand(DRAWS, -1, -1)
        states, actions = [state], list[Tensor]()
        for shock in shocks.unbind():
            if actions or first is None:
                action = act(state.flatten(0, 1)).reshape(DRAWS, -1, self.problem.actions.width)
            else:
                action = first.expand(DRAWS, -1, -1)
            state = torch.baddbmm(shock, self._features(state, action), self.weights)
            state = state.minimum(self.ceiling)
            state = state.clamp(*bounds) if bounds else state
            states.append(state)
            actions.append(action)
        return torch.stack(states), torch.stack(actions)

    def _features(self, state: Tensor, action: Tensor) -> Tensor:
        return _expanded(torch.cat([state, self.problem.actions.features(action)], -1), self)


def _window_map(problem: Problem, inputs: int, rng: Rng) -> tuple[Tensor, Tensor, Tensor]:
    """The next state, as a linear map of the inputs, of the observation's change, and of 1."""
    width, n = problem.plain.observations.width, 4 * (inputs + problem.observations.width)
    state, change = normal((n, problem.observations.width), rng), normal((n, width), rng)
    action, state, change = (
        problem.actions.sample((n,), rng).double(),
        state.double(),
        change.double(),
    )
    state[:, width:][:, -1:] -= 10  # far from where the window is full
    after = state[:, :width] + change
    after = problem.window.advance(state, action, after) if problem.window else after
    design = torch.column_stack(
        [state, problem.actions.features(action), change, state.new_ones(n)]
    )
    solved = (torch.linalg.pinv(design) @ after).float()
    return solved[:inputs], solved[inputs:-1], solved[-1]


class _Fit:
    """Bayesian linear regression, with the prior and noise that make each target likeliest."""

    def __init__(self, design: Tensor, targets: Tensor, features: int, least_noise: float) -> None:
        n, size = design.shape
        priors = design.new_full((len(_AMPLITUDES), size), _LINEAR_PRIOR)
        priors[:, -features:] = design.new_tensor(_AMPLITUDES)[:, None] * math.sqrt(2 / features)
        powers, axes = torch.linalg.eigh(priors[:, :, None] * (design.T @ design) * priors[:, None])
        axes = priors[:, :, None] * axes  # [amplitudes, size, size]
        projected = axes.mT @ (design.T @ targets)  # [amplitudes, size, targets]
        noises = torch.logspace(math.log10(least_noise), 0, 40, dtype=design.dtype).to(design)
        total = powers.clamp(min=0)[:, None] + noises[:, None] ** 2  # [amplitudes, noises, size]
        unexplained = targets.square().sum(0) - (1 / total) @ projected.square()
        volume = total.log().sum(-1) + 2 * (n - size) * noises.log()
        evidence = -(unexplained / noises[:, None] ** 2 + volume[..., None]) / 2
        self.evidence, best = evidence.flatten(0, 1).max(0)
        prior, level = best // len(noises), best % len(noises)
        self.noise, self.axes, self.total = noises[level], axes[prior], total[prior, level]
        along = projected[prior, :, torch.arange(len(best), device=best.device)] / self.total
        self.mean = (self.axes @ along[..., None])[..., 0].T  # [size, targets]
        # Each row's error as if it had been left out.
        leverage = [
            (design @ a).square() @ (1 / t) for a, t in zip(self.axes, self.total, strict=True)
        ]
        self.errors = (targets - design @ self.mean) / (1 - torch.stack(leverage, -1)).clamp(
            min=0.3
        )

    def draw(self, widening: Tensor, rng: Rng) -> Tensor:
        """Weights [DRAWS, size, targets], with their spread widened by a factor a target."""
        unit = normal((*self.total.shape, DRAWS), rng).double()
        unit = (unit - unit.mean(-1, keepdim=True)) / self.total.sqrt()[..., None]
        return self.mean + (self.axes @ unit).permute(2, 1, 0) * (self.noise * widening)


def _noise(errors: Tensor, fitted: Tensor, worst: float) -> tuple[Tensor, Tensor]:
    """The deviation to allow for, and by how much more errors add up than independent ones would.

    The newest steps are the nearest to the limits, and hidden state makes errors persist.
    """
    recent = errors[-_RECENT:]
    noise = fitted.maximum(recent.square().mean(0).sqrt()).maximum(errors.abs().amax(0) / worst)
    lags = min(_LAGS, len(recent))
    summed = recent.unfold(0, lags, 1).sum(-1).square().mean(0) / lags
    return noise, (summed / noise**2).sqrt().clamp(min=1)
