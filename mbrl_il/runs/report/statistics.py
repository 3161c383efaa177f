"""The interquartile mean over seeds, with a bootstrap interval (Agarwal and others, 2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000


class Estimate(NamedTuple):
    mean: np.ndarray
    low: np.ndarray  # NaN where one run is all there is
    high: np.ndarray


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis, without its lowest and highest quarters."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap(strata: Sequence[np.ndarray]) -> Estimate:
    """The pooled mean and its 95% interval. Each stratum [..., runs] is resampled on its own."""
    rng, sizes = np.random.default_rng(0), [stratum.shape[-1] for stratum in strata]
    resampled = [
        stratum[..., rng.integers(size, size=(_RESAMPLES, size))]
        for stratum, size in zip(strata, sizes, strict=True)
    ]
    means = interquartile_mean(np.concatenate(resampled, axis=-1))
    low, high = np.percentile(means, [2.5, 97.5], axis=-1) * (1 if max(sizes) > 1 else np.nan)
    return Estimate(interquartile_mean(np.concatenate(strata, axis=-1)), low, high)
