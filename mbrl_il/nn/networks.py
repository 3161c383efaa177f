"""Small networks, their input normaliser and their optimiser."""

import copy
import math
from collections.abc import Iterable, Sequence, Sized
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.core import Metrics
from mbrl_il.data import Dataset
from mbrl_il.errors import InputError
from mbrl_il.process import initial_normal
from mbrl_il.recipe import RECIPE
from mbrl_il.spaces import Codec

AnyModule = TypeVar("AnyModule", bound=nn.Module)
_RESTING_ROWS = 1000


class MLP(nn.Module):
    """SiLU layers. With `members`, that many networks in one batched product: [members, B, ...].

    `normed` adds layer normalisation, which bounds the outputs far from the data.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        members: int | None = None,
        output_gain: float = 1.0,
        normed: bool = False,
    ) -> None:
        super().__init__()
        if min(sizes) < 1 or (members is not None and members < 1):
            raise InputError(f"Layer sizes {list(sizes)} and members ({members}) must be positive.")
        self.depth, self.normed = len(sizes) - 1, normed
        for layer, (fan_in, fan_out) in enumerate(pairwise(sizes)):
            gain = output_gain if layer == self.depth - 1 else 1.0
            weight_shape = (members, fan_in, fan_out) if members else (fan_in, fan_out)
            bias_shape = (members, 1, fan_out) if members else (fan_out,)
            weight = initial_normal(*weight_shape) * gain / math.sqrt(fan_in)
            bias = initial_normal(*bias_shape) * (0.5 if layer == 0 < self.depth - 1 else 0.0)
            # Not a ParameterList, whose indexing costs more than these small products.
            self.register_parameter(f"weight{layer}", nn.Parameter(weight))
            self.register_parameter(f"bias{layer}", nn.Parameter(bias))

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        tensors: list = list(self._parameters.values())
        return list(zip(tensors[::2], tensors[1::2], strict=True))

    @property
    def width(self) -> int:
        """Of the widest hidden layer."""
        return max((weight.shape[-2] for weight, _ in self.layers()[1:]), default=0)

    @torch.no_grad()
    def widen(self, width: int) -> None:
        """Give each hidden layer `width` units, and keep the function (Net2Net: Chen and others,
        2016). A new unit copies an old one, and the two share its outgoing weights unevenly.
        """
        for layer in range(self.depth - 1):
            while (added := min(width - (had := self.layers()[layer][1].shape[-1]), had)) > 0:
                incoming, (outgoing, _) = self.layers()[layer : layer + 2]
                for name, tensor in zip(("weight", "bias"), incoming, strict=True):
                    self._replace(f"{name}{layer}", [tensor, tensor[..., :added]], -1)
                shared, others = outgoing.split([added, had - added], -2)
                moved = shared * (1 + initial_normal(*shared.shape).to(shared)) / 2
                self._replace(f"weight{layer + 1}", [shared - moved, others, moved], -2)

    def _replace(self, name: str, parts: list[Tensor], dim: int) -> None:
        self.register_parameter(name, nn.Parameter(torch.cat(parts, dim)))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, (weight, bias) = self.layers()
        product = torch.addmm if weight.dim() == 2 else torch.baddbmm
        for hidden_weight, hidden_bias in hidden:
            x = product(hidden_bias, x, hidden_weight)
            x = functional.silu(functional.layer_norm(x, x.shape[-1:]) if self.normed else x)
        return product(bias, x, weight)


class Normaliser(nn.Module):
    """Turns rows into features near unit scale, whatever their units."""

    gain: Tensor
    offset: Tensor

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self.codec, self.limit = codec, RECIPE.input_limit
        self.register_buffer("gain", torch.ones(codec.feature_width))
        self.register_buffer("offset", torch.zeros(codec.feature_width))

    def fit(self, rows: Tensor, pace: float = 1.0) -> None:
        """Standardise the continuous columns. One that has never changed is ignored.

        With a `pace` below 1, each scale moves only that share of the way.
        """
        if self.codec.continuous:
            columns = rows[:, self.codec.continuous]
            mean, deviation = moments(columns)
            spikes = (columns - mean).abs().amax(0) * (resting(columns) & (deviation > 0))
            emphasis = self.codec.emphasis / crowding(columns)
            deviation = deviation.maximum(spikes / RECIPE.spike) / emphasis
            if pace < 1:
                before = inverse(self.gain[: len(mean)])
                share = torch.where(before > 0, pace, 1.0)
                mean = torch.lerp(-self.offset[: len(mean)] * before, mean, share)
                deviation = before ** (1 - share) * deviation**share
            self._set(mean, deviation)

    def fit_bounds(self) -> "Normaliser":
        """Scale the continuous columns of a bounded space as if they were uniform."""
        low, high = (bound[self.codec.continuous] for bound in (self.codec.low, self.codec.high))
        self._set((low + high) / 2, (high - low) / math.sqrt(12))
        return self

    def forward(self, rows: Tensor) -> Tensor:
        if not self.codec.continuous:
            return self.codec.features(rows)
        scaled = torch.addcmul(self.offset, self.codec.features(rows), self.gain)
        return functional.hardtanh(scaled, -self.limit, self.limit)

    def _set(self, mean: Tensor, deviation: Tensor) -> None:
        gain = inverse(deviation)
        self.gain[: len(gain)], self.offset[: len(gain)] = gain, -mean * gain


def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and deviation, where a change as small as rounding counts as none."""
    deviation, mean = torch.std_mean(rows.double(), dim=0, correction=0)
    return mean.float(), torch.where(deviation > 2e-7 * mean.abs(), deviation, 0).float()


def resting(rows: Tensor) -> Tensor:
    """Whether each column has one value in most rows, as a contact's force has."""
    return _restlessness(rows) < 0.5


def crowding(rows: Tensor) -> Tensor:
    """What each column is scaled down by: for those that rest, how many spike in an average row.

    Many spikes at once give each row a mark, by which a network would learn it by heart. A one-hot
    code or a rare event keeps its size.
    """
    rests = resting(rows)
    return (rests * _restlessness(rows)[rests].sum() / RECIPE.spikes_at_once).clamp(min=1)


def _restlessness(rows: Tensor) -> Tensor:
    """The share of the rows in which each column is not at its median."""
    some = rows[:: 1 + len(rows) // _RESTING_ROWS]
    return (some != some.median(0).values).float().mean(0)


def inverse(scale: Tensor) -> Tensor:
    """1 / scale, and 0 where the scale is 0."""
    return torch.where(scale > 1e-30, 1 / scale, 0)


class Adam:
    """AdamW (Loshchilov and Hutter, 2019) with gradient clipping, and no read back to the host.

    It calls the fused kernel itself. `torch.optim.AdamW` would import the compiler on first use,
    which takes longer than many runs, and its checks cost more than a small network's step.
    """

    def __init__(self, parameters: Iterable[Tensor], *, decay: float = 0.0) -> None:
        self.decay = decay
        self.start(parameters)

    def start(self, parameters: Iterable[Tensor]) -> None:
        """Optimise `parameters` from now on, with no memory of earlier steps."""
        self.parameters = list(parameters)
        self.means = [torch.zeros_like(tensor) for tensor in self.parameters]
        self.squares = [torch.zeros_like(tensor) for tensor in self.parameters]
        device = self.parameters[0].device
        self.steps = torch.zeros((), device=device)
        self.skipped = torch.zeros((), dtype=torch.long, device=device)
        self.typical_norm = exact(math.inf, device)

    def minimise(self, loss: Tensor, rate: float | Tensor) -> None:
        """Take one step down `loss`. A gradient far above the recent ones is scaled back, and
        one that is 0 or not finite changes nothing.
        """
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        gradients = tuple(gradient.contiguous() for gradient in gradients)
        flat = torch.cat([gradient.view(-1) for gradient in gradients])
        norm, typical = torch.linalg.vector_norm(flat).double(), self.typical_norm
        finite = norm < math.inf
        usable = finite.logical_and(norm)
        clipped = norm.minimum(3 * typical)
        moved = 0.9 * typical.minimum(100 * norm) + 0.1 * clipped
        torch.where(usable, moved, typical, out=typical)
        self.steps.add_(usable)
        self.skipped.add_(~finite)
        rate = exact(rate, norm.device)
        with torch.no_grad():
            torch._fused_adamw_(
                self.parameters,
                gradients,
                self.means,
                self.squares,
                [],
                [self.steps] * len(gradients),
                lr=rate if rate.is_cpu else rate.float(),  # CUDA's kernel takes only float32
                beta1=0.9,
                beta2=0.99,
                weight_decay=self.decay,
                eps=1e-12,
                amsgrad=False,
                maximize=False,
                grad_scale=(norm / clipped).float(),
                found_inf=(~usable).float(),
            )


def skipped_updates(*counters: Tensor) -> Metrics:
    """The metric for gradients that were not finite, if any were. It sets the counters to 0."""
    total = sum(int(counter) for counter in counters)
    for counter in counters:
        counter.zero_()
    return {"skipped_updates": total} if total else {}


def exact(numbers: float | Sequence[float] | Tensor, device: str | torch.device) -> Tensor:
    """Python's numbers on the device, unrounded. What changes between updates must be a tensor."""
    return torch.as_tensor(numbers, dtype=torch.float64, device=device)


def annealing(data: Sized) -> float:
    """A factor on learning rates: large steps learn fast, but fit a large dataset badly."""
    return min(1.0, math.sqrt(RECIPE.few_rows / len(data)))


def freshness(data: Dataset) -> float:
    """1 while the latest round is much of the data, and near 0 once it is little."""
    return min(1.0, RECIPE.fresh_rounds * len(data.latest()) / len(data)) ** 2


def frozen_copy(module: AnyModule) -> AnyModule:
    """A snapshot that later training does not change. Gradients still flow to its inputs."""
    return copy.deepcopy(module).requires_grad_(False)
