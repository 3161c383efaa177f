"""The real system's expected return at pairs that were each seen only once.

One real step gives r + γV(s′) with the system's noise in it, and the absolute value of a single
noisy difference favours simulators that predict the median. So the noise is first averaged out.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import nnls

_FOLDS = 4
_NEIGHBOURS = 32
_QUIET = 0.3  # of the closest simulator's squared error; below it, there is no noise to speak of


@dataclass(frozen=True)
class Denoised:
    """Estimates of each row's expected return: [n].

    Attributes:
        predicted: Made without the row's own outcome.
        mixture: [K, n], the weight of each simulator in `predicted`.
        quiet: Whether the outcomes are so predictable that they serve better themselves.
    """

    predicted: np.ndarray
    mixture: np.ndarray
    quiet: bool


def denoise(features: torch.Tensor, observed: np.ndarray, backups: np.ndarray) -> Denoised:
    """The best blend of the simulators' `backups` [K, n], corrected by nearby rows' residuals."""
    n, errors = len(observed), observed - backups
    mixture, fold = np.empty(backups.shape), np.arange(n) % _FOLDS
    for held_out in range(_FOLDS):
        mixture[:, fold == held_out] = _blend(errors[:, fold != held_out])[:, None]
    residual = (mixture * errors).sum(0)

    distances = torch.cdist(features, features).fill_diagonal_(torch.inf)
    nearest = distances.topk(_NEIGHBOURS, largest=False).indices.numpy(force=True)
    means = residual[nearest].cumsum(1) / np.arange(1, _NEIGHBOURS + 1)
    shrunk = means * (residual @ means / ((means**2).sum(0) + 1e-300)).clip(0, 1)
    left = residual[:, None] - shrunk
    left = left[:, (left**2).sum(0).argmin()]
    return Denoised(observed - left, mixture, left @ left <= _QUIET * (errors**2).sum(1).min())


def _blend(errors: np.ndarray) -> np.ndarray:
    """Weights of at least 0 that sum to 1, and minimise the blended squared error."""
    scale = np.sqrt((errors**2).sum(1).min()) or 1.0
    system = np.vstack([errors.T / scale, np.ones(len(errors))])
    weights = nnls(system, np.append(np.zeros(errors.shape[1]), 1), maxiter=50 * len(errors))[0]
    return weights / weights.sum()
