"""Where a simulator's score comes from."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from mbrl_il.spaces import Codec

SHOWN = 5
_RANGES = 5


@dataclass(frozen=True)
class Fault:
    where: str
    share: float  # of the simulator's error
    visits: float | None = None  # the share of ν that lies there


def largest(names: list[str], errors: np.ndarray, weights: np.ndarray | None = None) -> list[Fault]:
    """The parts with most of the error."""
    order = [part for part in np.argsort(-errors, kind="stable")[:SHOWN] if errors[part] > 0]
    visits = [None] * len(errors) if weights is None else (weights / weights.sum()).tolist()
    return [Fault(names[i], float(errors[i] / errors.sum()), visits[i]) for i in order]


def by_region(codec: Codec, rows: Tensor, weights: np.ndarray, errors: np.ndarray) -> list[Fault]:
    """Values or ranges of single columns, by how much of the weighted error they hold."""
    faults = []
    for name, size, column in zip(codec.names, codec.sizes, rows.numpy(force=True).T, strict=True):
        if size:
            values, cell = np.unique(column, return_inverse=True)
            labels = [f"{name} = {value:.0f}" for value in values]
        else:
            order = column.argsort()
            mass = weights[order].cumsum() / weights.sum()
            cuts = mass.searchsorted(np.linspace(0, 1, _RANGES + 1)).clip(max=len(order) - 1)
            edges = column[order][cuts]
            cell = edges[1:-1].searchsorted(column)
            labels = [f"{name} in [{edges[i]:.3g}, {edges[i + 1]:.3g}]" for i in range(_RANGES)]
        if cell.any():
            sums = (np.bincount(cell, part, len(labels)) for part in (weights * errors, weights))
            faults += largest(labels, *sums)
    return sorted(faults, key=lambda fault: -fault.share)[:SHOWN]
