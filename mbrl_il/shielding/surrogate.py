"""Stands in for a function of the user's, as tensor code that can be saved and exported."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from mbrl_il.nn.networks import MLP, Adam, inverse, moments
from mbrl_il.randomness import Rng, integers

EXACT = 2e-4  # of an output's range: an error that is only rounding
_HIDDEN, _BATCH, _RATE = [64, 64], 256, 0.01
_REWEIGHTINGS = 20


class Surrogate(nn.Module):
    """A linear map, and a network for whatever that leaves. The user's are often just linear.

    `inputs` are rows like those that it will be fitted on.
    """

    centre: Tensor
    gain: Tensor
    fine_gain: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, inputs: Tensor, outputs: int) -> None:
        super().__init__()
        centre, gain = inputs.median(0).values, inverse(moments(inputs)[1])
        typical = (inputs - centre).abs().median(0).values
        self.register_buffer("centre", centre)
        self.register_buffer("gain", gain)
        self.register_buffer("fine_gain", inverse(typical).where(typical > 0, gain))
        self.register_buffer("weight", inputs.new_zeros(len(centre), outputs))
        self.register_buffer("bias", inputs.new_zeros(outputs))
        self.network: MLP | None = None

    def forward(self, inputs: Tensor, share: Tensor | None = None) -> Tensor:
        """[B, outputs]. `share` [B, 1] weighs the network."""
        centred = inputs - self.centre
        linear = torch.addmm(self.bias, centred, self.weight)
        if self.network is None:
            return linear
        rest = self.network.forward(self._features(centred))
        return linear + (rest if share is None else share * rest)

    def fit_linear(self, inputs: Tensor, targets: Tensor, usable: Tensor) -> None:
        """Least absolute error on each output's `usable` rows, which a few odd ones do not move."""
        scaled = ((inputs - self.centre) * self.gain).double()
        design = torch.column_stack([scaled, torch.ones_like(scaled[:, 0])])
        ridge = 1e-9 * torch.eye(design.shape[1], dtype=design.dtype, device=design.device)
        for output, (target, rows) in enumerate(zip(targets.T.double(), usable.T, strict=True)):
            if not rows.any():
                self.bias[output] = target.median()
                continue
            x, y = design[rows], target[rows]
            weighted = x.T
            for _ in range(_REWEIGHTINGS):
                solution = torch.linalg.solve(weighted @ x + ridge * len(y), weighted @ y)
                error = (x @ solution - y).abs()
                if error.max() < EXACT / 10:
                    break
                weighted = x.T / error.clamp(min=EXACT / 10, max=1)
            self.weight[:, output], self.bias[output] = solution[:-1] * self.gain, solution[-1]

    def fit_network(
        self,
        inputs: Tensor,
        targets: Tensor,
        loss: Callable[[Tensor, Tensor], Tensor],
        updates: int,
        rng: Rng,
    ) -> None:
        """Minimise `loss(outputs, targets)`, from the network that it has or a new one."""
        centred = inputs - self.centre
        linear, features = torch.addmm(self.bias, centred, self.weight), self._features(centred)
        if self.network is None:
            sizes = [features.shape[1], *_HIDDEN, len(self.bias)]
            self.network = MLP(sizes, output_gain=0.1).to(inputs.device)
        optimiser = Adam(self.network.requires_grad_(True).parameters())
        with torch.enable_grad():
            for done, rows in enumerate(integers(len(inputs), (updates, _BATCH), rng)):
                outputs = linear[rows] + self.network.forward(features[rows])
                rate = _RATE * (1 + math.cos(math.pi * done / updates)) / 2
                optimiser.minimise(loss(outputs, targets[rows]), rate)
        self.network.requires_grad_(False)

    def _features(self, centred: Tensor) -> Tensor:
        """Each column twice, to resolve both where most rows are and where the far ones are."""
        fine = centred * self.fine_gain
        return torch.cat([centred * self.gain, 3 * fine / (2 + fine.abs())], -1)


def saturating_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean absolute error of outputs that will be clamped to ±1, as the targets were."""
    error = outputs - targets
    return error.abs().where((targets.abs() < 1) | (error * targets < 0), 0).mean()
