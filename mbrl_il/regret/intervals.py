"""Estimates with 95% intervals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mbrl_il.regret.rows import Row, finite

MIN_SAMPLES = 4
_BLOCKS = 8


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float


def independent_mean(samples: Tensor, weights: Tensor | None = None) -> Estimate:
    """Σ samples / Σ weights, with Student's interval, from at least `MIN_SAMPLES` of them."""
    samples = samples.double()
    weights = torch.ones_like(samples) if weights is None else weights.double()
    mean, freedom = samples.sum() / weights.sum(), len(samples) - 1
    error = (samples - mean * weights).std() / weights.mean() / len(samples) ** 0.5
    # The series for the 97.5% quantile spares a continuous run the import of SciPy.
    quantile = 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3 + 1.59 / freedom**4
    return Estimate(float(mean), float(mean - quantile * error), float(mean + quantile * error))


def serial_mean(samples: Tensor, weights: Tensor | None = None) -> Estimate | None:
    """The same for steps in order: neighbours are alike, so only long blocks count as samples."""
    if len(samples) < _BLOCKS:
        return None
    columns = torch.stack([samples, torch.ones_like(samples) if weights is None else weights])
    block = torch.arange(len(samples), device=samples.device) * _BLOCKS // len(samples)
    sums = columns.new_zeros(2, _BLOCKS, dtype=torch.float64).index_add_(1, block, columns.double())
    return independent_mean(*sums)


def estimate_row(name: str, estimate: Estimate | None) -> Row:
    keys = f"estimate/{name}", f"estimate/{name}_low", f"estimate/{name}_high"
    if estimate is None:
        return dict.fromkeys(keys)
    return dict(zip(keys, map(finite, (estimate.mean, estimate.low, estimate.high)), strict=True))
