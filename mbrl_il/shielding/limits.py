"""What the user's `limits` forbid, and how far a step is from it."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.imports import import_path
from mbrl_il.nn.networks import moments
from mbrl_il.problem import Problem
from mbrl_il.process import as_user
from mbrl_il.randomness import Rng, derive_rng, integers, normal, uniform
from mbrl_il.shielding.surrogate import EXACT, Surrogate, saturating_error

Excess = Callable[[Tensor, Tensor, Tensor], Tensor]  # plain (s, a, s') -> [..., limits]
_SAMPLES, _PROBES, _UPDATES = 4096, 64, 1500
_FARTHEST = 3.0  # times the distance from the data to the limit
_BISECTIONS = 14


class Limits:
    """Bounds on named observations, or a function of (s, a, s') that is positive at a crossing.

    It works on the plain `problem`. `names` says what each limit forbids.
    """

    def __init__(self, problem: Problem, given: Any) -> None:
        self.problem, self.rule, self.bounds = problem, None, None
        given = import_path(given) if isinstance(given, str) else given
        if isinstance(given, Mapping) and given:
            self.names, self.bounds = _read_bounds(problem, given)
        elif callable(given):
            self.rule, rng = given, derive_rng(0, device=problem.device)
            obs, action = problem.observations.example(13), problem.actions.sample((13,), rng)
            count = self.crossed(obs, action, obs).shape[1]
            self.names = [f"limit {n}" for n in range(count)] if count > 1 else ["the limit"]
        else:
            example = {problem.observations.names[0]: (None, 335)}
            raise InputError(
                f"limits must be bounds such as {example}, or a function of (s, a, s'), "
                f"not {given!r}."
            )

    def crossed(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Whether each of B steps crosses each limit: [B, limits]."""
        if self.bounds:
            return self.bounds(obs, action, next_obs) > 0
        assert self.rule
        codecs = self.problem.observations, self.problem.actions, self.problem.observations
        parts = zip(codecs, (obs, action, next_obs), strict=True)
        try:
            found = as_user(self.rule, *(c.structure(rows.detach().clone()) for c, rows in parts))
            found = torch.as_tensor(found, dtype=torch.float32, device=obs.device)
            if found.dim() not in (1, 2) or len(found) != len(obs):
                raise ValueError(f"It gave the shape {tuple(found.shape)} for {len(obs)} rows.")
        except Exception as error:
            raise InputError(
                "The limits function must take batches of (s, a, s'), as torch tensors with the "
                "batch axis first, and return for each row True, or a positive number, if it "
                f"crosses a limit. {type(error).__name__}: {error}"
            ) from error
        return ~(found.reshape(len(obs), -1) <= 0)  # NaN counts as a crossing

    def excess(self, rows: Transitions, rng: Rng) -> Excess:
        """A smooth measure near these plain `rows`, which is positive past each limit."""
        if self.bounds:
            return self.bounds
        steps = torch.cat([rows.obs, rows.action, rows.next_obs], -1)
        return LearnedExcess([self._copy(steps, limit, rng) for limit in range(len(self.names))])

    def columns(self, rows: Transitions) -> set[int]:
        """Those of the observation that a limit reads, anywhere around the plain `rows`."""
        steps = torch.cat([rows.obs, rows.action, rows.next_obs], -1)
        some, width = steps[:: 1 + len(steps) // _PROBES], rows.obs.shape[1]
        read = torch.zeros_like(steps[0], dtype=torch.bool)
        for limit in range(len(self.names)):
            crossed = partial(self._crosses, limit)
            read |= _axis_distances(crossed, some, _spread(steps)).isfinite().any(0)
        read = read[:width] | read[-width:]
        return set((read | ~read.any()).nonzero()[:, 0].tolist())

    def _crosses(self, limit: int, steps: Tensor) -> Tensor:
        width = self.problem.observations.width
        return self.crossed(*steps.split([width, steps.shape[1] - 2 * width, width], -1))[:, limit]

    def side(self, *step: Tensor) -> Tensor:
        """An excess of ±1, for a finite problem, where there is nothing between the states."""
        crossed = self.crossed(*(part.reshape(-1, part.shape[-1]) for part in step))
        return 2.0 * crossed.reshape(*step[0].shape[:-1], -1) - 1

    def _copy(self, steps: Tensor, limit: int, rng: Rng) -> Surrogate:
        """Fit the signed distance to one limit. The function may tell only which side a step is."""
        crossed = partial(self._crosses, limit)

        def drawn(n: int) -> Tensor:
            return steps[integers(len(steps), (n,), rng)]

        spread = _spread(steps)
        room = _axis_distances(crossed, drawn(_PROBES), spread).median(0).values
        unit = (room * spread).where(room.isfinite(), 3 * spread).maximum(spread)
        shape = _SAMPLES, len(unit)
        points = drawn(_SAMPLES) + unit * normal(shape, rng) * uniform((_SAMPLES, 1), rng)
        # For a flat boundary, this is the exact distance.
        distance = _axis_distances(crossed, points, unit).pow(-2).sum(-1, keepdim=True).rsqrt()
        targets = (distance / _FARTHEST).clamp(max=1) * (2 * crossed(points)[:, None] - 1)
        copy = Surrogate(points, 1)
        copy.fit_linear(points, targets, targets.abs() < 1)
        if (copy(points).clamp(-1, 1) - targets).abs().max() > 10 * EXACT:
            copy.fit_network(points, targets, saturating_error, _UPDATES, rng)
        if (near := targets.abs() < 0.03).any():  # where the copy errs, let it be on the safe side
            copy.bias += (targets - copy(points))[near].quantile(0.95).clamp(min=0)
        return copy


def usual_room(seen: Tensor) -> Tensor:
    """How far the steps with the excesses `seen` [B, limits] often are from each limit."""
    return seen.abs().quantile(0.9, dim=0).clamp(min=1e-12)


class Bounds(nn.Module):
    """How far the next observation is past each bound."""

    def __init__(self, signs: Tensor, edges: Tensor) -> None:
        super().__init__()
        self.signs, self.edges = signs, edges  # [columns, limits]: -1 for a lower bound; [limits]

    def forward(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        return next_obs @ self.signs - self.edges


class LearnedExcess(nn.Module):
    """How far a step is past each limit of a function, by the copies of it."""

    def __init__(self, copies: list[Surrogate]) -> None:
        super().__init__()
        self.copies = copies

    def forward(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        steps = torch.cat([obs, action, next_obs], -1)
        each = [copy.forward(steps.reshape(-1, steps.shape[-1])) for copy in self.copies]
        return torch.cat(each, -1).reshape(*steps.shape[:-1], len(each))


def _read_bounds(problem: Problem, given: Mapping) -> tuple[list[str], Bounds]:
    codec, names, signs, edges = problem.observations, [], [], []
    for name, pair in given.items():
        if name not in codec.names:
            known = ", ".join(codec.names[:12]) + (", ..." if codec.width > 12 else "")
            raise InputError(f"limits names {name!r}, but the observations are {known}.")
        try:
            low, high = list[Any]() if isinstance(pair, str | Mapping) else pair
            low = -math.inf if low is None else float(low)
            high = math.inf if high is None else float(high)
        except (TypeError, ValueError):
            low = high = math.nan
        if not low < high or (math.isinf(low) and math.isinf(high)):
            raise InputError(
                f"The limits of {name} must be a pair (low, high) with low below high, and None "
                f"for at most one of them, not {pair!r}."
            )
        for sign, edge, side in ((-1, low, "below"), (1, high, "above")):
            if math.isfinite(edge):
                names.append(f"{name} {side} {edge:g}")
                signs.append([sign * float(each == name) for each in codec.names])
                edges.append(sign * edge)
    return names, Bounds(codec.low.new_tensor(signs).T.contiguous(), codec.low.new_tensor(edges))


def _spread(steps: Tensor) -> Tensor:
    return moments(steps)[1].maximum(1e-3 * steps.abs().amax(0)).clamp(min=1e-6)


def _axis_distances(crossed: Callable[[Tensor], Tensor], points: Tensor, unit: Tensor) -> Tensor:
    """How many `unit`s each point must move, along each axis, to change sides: [B, axes]."""
    side, found = crossed(points), torch.full_like(points, math.inf)
    for move in torch.cat([unit.diag(), -unit.diag()]):
        far = torch.full_like(points[:, 0], math.inf)
        for length in (4.0**power for power in range(6, -2, -1)):
            far = far.where(crossed(points + length * move) == side, length)
        if not (rows := far.isfinite()).any():
            continue
        start, before, far, axis = points[rows], side[rows], far[rows], move.abs().argmax()
        near = (far / 4).where(far > 0.25, 0)
        for _ in range(_BISECTIONS):
            middle = (near + far) / 2
            same = crossed(start + middle[:, None] * move) == before
            near, far = middle.where(same, near), far.where(same, middle)
        found[rows, axis] = found[rows, axis].minimum(far)
    return found
