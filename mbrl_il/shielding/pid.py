"""A copy of a PID loop that keeps an integrator of its own, and so acts as it does from a reset.

After the output has saturated, the last few steps no longer tell what the integrator holds. That
matters only where the baseline plays whole episodes: as the agent, until a better one is found.
"""

import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mbrl_il.core import Policy
from mbrl_il.data import Transitions
from mbrl_il.randomness import Rng
from mbrl_il.shielding.surrogate import Surrogate
from mbrl_il.spaces import Codec

_FARTHEST = 1e3  # that the integrator goes, in half ranges, so that no reading ruins it for good
EARLY_STEPS = 4  # in which an integrator has seldom reached a limit of its own
_GRID, _REFINEMENTS = 17, 4


@dataclass(frozen=True)
class AntiWindup:
    """The usual forms, by numbers for each action. Outputs saturate at ±1."""

    late: Tensor  # 1 if the output is computed before the step is integrated
    freezes: Tensor  # 1 to stop integrating in saturation, or 2 to stop only if it would deepen
    tracks: Tensor  # the share of the excess that is taken back off the integrator
    low: Tensor  # limits of the integrator
    high: Tensor

    def step(self, direct: Tensor, added: Tensor, integral: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the next integral. `direct` is the output less the integral."""
        summed = (integral + added).maximum(self.low).minimum(self.high)
        wanted = direct + torch.where(self.late > 0, integral + added, summed)
        output = wanted.clamp(-1, 1)
        excess = wanted - output
        frozen = (self.freezes > 0) & (excess != 0) & ((self.freezes < 2) | (excess * added > 0))
        return output, torch.where(frozen, integral, summed - self.tracks * excess)


class Carrier(Policy):
    """A baseline with a memory of its own, for whole episodes. Without it, `windowed` acts."""

    windowed: Policy
    memory_width: int

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        return self.windowed.act(obs)

    @abstractmethod
    def step(self, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The action and the next memory. Zeros begin an episode."""

    def player(self) -> Callable[[Tensor], Tensor]:
        """A function that acts in a batch of episodes from their start, and keeps their memory."""
        kept: list[Tensor] = []

        def act(state: Tensor) -> Tensor:
            memory = kept.pop() if kept else state.new_zeros(len(state), self.memory_width)
            action, memory = self.step(state, memory)
            kept.append(memory)
            return action

        return act


class PID(Carrier):
    """Fitted to the controller's `rows`. It carries the integrals, the last observation and a 1.

    Attributes:
        error: Over those rows, as a share of the action's range.
    """

    def __init__(self, actions: Codec, rows: Transitions, windowed: Policy) -> None:
        self.actions, self.windowed, self.width = actions, windowed, rows.obs.shape[1]
        self.memory_width = actions.width + self.width + 1
        self.middle, self.half = (actions.low + actions.high) / 2, (actions.high - actions.low) / 2
        self.centre = rows.obs.median(0).values
        targets = (rows.action - self.middle) / self.half.clamp(min=1e-30)
        parts = rows.obs - self.centre, targets, torch.ones_like(targets[:, :1])
        obs, targets, present = (_by_episode(part, rows.step) for part in parts)
        begun = present * (torch.arange(len(obs), device=obs.device) > 0)[:, None, None]
        direct, summed = self._terms(obs, obs.roll(1, 0), begun)
        # Until it first saturates, the loop is linear in these terms and in the sums of the last.
        inputs, there = torch.cat([direct, summed.cumsum(0)], -1), present[..., 0] > 0
        linear = (targets.abs() < 1 - 1e-5).cumprod(0) > 0
        linear[EARLY_STEPS:] = False
        fit = Surrogate(inputs[there], actions.width)
        fit.fit_linear(inputs[there], targets[there], linear[there])
        self.direct, self.integral = fit.weight.split([direct.shape[-1], summed.shape[-1]])
        self.bias = fit.bias - fit.centre @ fit.weight
        terms = direct @ self.direct + self.bias, summed @ self.integral
        self.anti_windup, error = _identify(*terms, targets, present)
        self.error = float(error.mean()) / 2

    def step(self, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        integral, last, begun = memory.split_with_sizes([self.actions.width, self.width, 1], 1)
        obs = state[:, : self.width] - self.centre
        direct, summed = self._terms(obs, last, begun)
        output, integral = self.anti_windup.step(
            direct @ self.direct + self.bias, summed @ self.integral, integral
        )
        action = (self.middle + output * self.half).clamp(self.actions.low, self.actions.high)
        return action, torch.cat([integral, obs, torch.ones_like(begun)], 1)

    @staticmethod
    def _terms(obs: Tensor, last: Tensor, begun: Tensor) -> tuple[Tensor, Tensor]:
        """What the output follows at once, and what is integrated."""
        direct = [obs, begun * (obs - last), (1 - begun) * obs, 1 - begun]
        return torch.cat(direct, -1), torch.cat([obs, torch.ones_like(begun)], -1)


def _by_episode(column: Tensor, step: Tensor) -> Tensor:
    """[steps, episodes, ·], padded with 0."""
    episode = (step == 0).cumsum(0) - 1
    table = column.new_zeros(int(step.max()) + 1, int(episode[-1]) + 1, column.shape[1])
    table[step, episode] = column
    return table


def _identify(
    direct: Tensor, added: Tensor, targets: Tensor, present: Tensor
) -> tuple[AntiWindup, Tensor]:
    """The form that errs least for each action, and its mean error."""

    def best(each: AntiWindup) -> tuple[AntiWindup, Tensor]:
        """Of candidates whose numbers broadcast to [candidates, 1, actions]."""
        integral, total = torch.zeros_like(added[0]), added.new_zeros(())
        for step, there in enumerate(present):
            output, integral = each.step(direct[step], added[step], integral)
            total = total + ((output - targets[step]).abs() * there).sum(1, keepdim=True)
        error, chosen = total.min(0, keepdim=True)
        numbers = (part.expand_as(total).gather(0, chosen)[0, 0] for part in vars(each).values())
        return AntiWindup(*numbers), error[0, 0] / present.sum()

    far = torch.full_like(added[0, 0], _FARTHEST)
    forms = [(late, *rest) for late in (0, 1) for rest in ((0, 0), (1, 0), (2, 0), (0, 1))]
    columns = added.new_tensor(forms).T[:, :, None, None]
    grid = torch.linspace(-1, 1, _GRID, device=added.device)[:, None, None]
    found, error = best(AntiWindup(columns[0], columns[1], columns[2], -far, far))
    for _, name in itertools.product(range(2), ("high", "low", "tracks")):
        if error.max() < 1e-5:
            break
        tried, width = (0.5, 0.5) if name == "tracks" else (3.0 if name == "high" else -3.0, 3.0)
        for _ in range(_REFINEMENTS):
            values = tried + width * grid.expand(-1, 1, len(far))
            kept = getattr(found, name).expand_as(values[:1])
            found, error = best(replace(found, **{name: torch.cat([kept, values])}))
            tried, width = getattr(found, name), 2 * width / (_GRID - 1)
        forms_again = replace(found, late=columns[0], freezes=columns[1])
        found, error = best(forms_again)
    return found, error
