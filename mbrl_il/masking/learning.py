"""Learns which actions are legal in any state, since an imagined state comes with no mask."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.data import Dataset, Transitions
from mbrl_il.masks import joint
from mbrl_il.nn.networks import MLP, Adam, Normaliser, frozen_copy
from mbrl_il.nn.rollouts import POOL
from mbrl_il.problem import MAX_TABLE_PAIRS, Problem
from mbrl_il.randomness import Rng

_SURE = 0.9  # of the chance that a column's likeliest value is legal
_HIDDEN = (64, 64)
_GAIN = 4.0  # of the logits: most masks switch at a threshold
_PASSES, _UPDATES, _BATCH, _RATE = 4, 20, 128, 0.01  # updates a pass, and rows an update


@dataclass(frozen=True)
class MaskTable:
    """The share of each state's masks that set each flag: [S, width]; 0 if it has shown none."""

    problem: Problem
    shares: Tensor

    @staticmethod
    def count(problem: Problem, rows: Transitions) -> "MaskTable":
        assert rows.action_mask is not None
        state, flags = problem.observations.index(rows.obs), rows.action_mask.float()
        sums = flags.new_zeros(problem.observations.count, flags.shape[1])
        shown = sums[:, :1].index_add(0, state, flags.amax(1, keepdim=True))
        return MaskTable(problem, sums.index_add_(0, state, flags) / shown.clamp(min=1))

    def __call__(self, obs: Tensor) -> Tensor:
        return self.shares[self.problem.observations.index(obs)]

    def of_pairs(self) -> Tensor:
        """[S, A]."""
        return joint(self.shares, self.problem.actions)


class MaskNetwork(nn.Module):
    """From states to the logit of each flag."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.inputs, self.gain = Normaliser(problem.observations), _GAIN
        sizes = problem.observations.feature_width, *_HIDDEN, sum(problem.actions.sizes)
        self.network = MLP(sizes, output_gain=0.01)

    def forward(self, obs: Tensor) -> Tensor:
        return self.gain * self.network.forward(self.inputs.forward(obs))


@dataclass(frozen=True)
class LearnedMasks:
    """A snapshot. `table` answers for the states that have shown a mask, and `network` for the
    others. With neither, every action is legal."""

    problem: Problem
    table: MaskTable | None = None
    network: MaskNetwork | None = None

    def chance(self, obs: Tensor) -> Tensor:
        """The probability that each flag is set: [B, width]."""
        if self.network is None:
            guess = torch.ones_like(obs[:, :1]).expand(-1, sum(self.problem.actions.sizes))
        else:
            guess = self.network.forward(obs).sigmoid()
        if self.table is None:
            return guess
        seen = self.table(obs)
        return torch.where(seen.amax(1, keepdim=True) > 0, seen, guess)

    def sure(self, chance: Tensor) -> Tensor:
        """The flags to rely on where no mask is given. Every column keeps at least one."""
        parts = chance.split(self.problem.actions.sizes, 1)
        return torch.cat([part >= _SURE * part.amax(1, keepdim=True) for part in parts], 1)


class MaskLearner:
    """Counts the masks of a finite problem, and fits a network where states must be generalised."""

    network: MaskNetwork | None = None  # made with the first mask, as most envs show none
    optimiser: Adam | None = None

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def update(self, data: Dataset, rng: Rng) -> None:
        if not data.masked or self.problem.suits_table():
            return
        rows = data.pool(POOL, rng)
        assert rows.action_mask is not None
        known = rows.action_mask.any(1)
        if known.any():
            self._fit(rows.obs[known], rows.action_mask[known].float(), rng)

    def masks(self, data: Dataset) -> LearnedMasks | None:
        """None until `data` holds a mask."""
        if not data.masked:
            return None
        listed = 0 < self.problem.pairs <= MAX_TABLE_PAIRS
        table = MaskTable.count(self.problem, data.all()) if listed else None
        return LearnedMasks(self.problem, table, self.network and frozen_copy(self.network))

    def _fit(self, obs: Tensor, flags: Tensor, rng: Rng) -> None:
        if self.network is None or self.optimiser is None:
            self.network = MaskNetwork(self.problem).to(obs.device)
            self.optimiser = Adam(self.network.parameters())
        network = self.network
        network.inputs.fit(obs)

        def losses(rows: Tensor | slice) -> Tensor:
            logits = network.forward(obs[rows])
            each = functional.binary_cross_entropy_with_logits(
                logits, flags[rows], reduction="none"
            )
            return each.mean(1)

        for done in range(_PASSES):
            # Importance sampling: the few rows beside a threshold hold nearly all the gradient.
            with torch.no_grad():
                loss = losses(slice(None))
                priority = 0.5 + 0.5 * (loss + 1e-12) / (loss.mean() + 1e-12)
            drawn = torch.multinomial(priority, _UPDATES * _BATCH, replacement=True, generator=rng)
            for rows in drawn.split(_BATCH):
                rate = _RATE * (1 - done / _PASSES) ** 2
                self.optimiser.minimise((losses(rows) / priority[rows]).mean(), rate)
