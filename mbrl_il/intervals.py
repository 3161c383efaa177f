"""Estimates with 95% intervals. docs/theory.md gives the method and what it assumes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

MIN_SAMPLES = 4
MIN_RUNS = 10  # fewer too often all miss a failure that is common enough to move the mean
_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval, which runs from -inf to inf while it is withheld."""

    mean: float
    low: float = -math.inf
    high: float = math.inf


def episode_mean(returns: Sequence[float]) -> Estimate:
    """The mean of independent returns. Too few of them, or equal ones, give no interval."""
    # Nothing else hints at what a failure would cost, so allow for more than has been seen.
    found = sample_mean(returns, span=2 * span_of(returns))
    return found if len(returns) >= MIN_SAMPLES else Estimate(found.mean)


def span_of(*samples: ArrayLike) -> float:
    """Their range with 0 included, since an episode that ends at once earns nothing."""
    return float(np.ptp(np.concatenate([[0.0], *map(np.ravel, samples)])))


def sample_mean(samples: ArrayLike, weights: ArrayLike = 1.0, *, span: float = 0.0) -> Estimate:
    """Σ samples / Σ weights, of independent samples.

    The interval allows for one more sample that lies as far from the mean as their span, or as
    `span` if that is wider. So it holds for skewed samples, and outcomes too rare to have shown.
    """
    samples, weights = np.broadcast_arrays(np.asarray(samples, float), np.asarray(weights, float))
    total = weights.sum()
    if not (total > 0 and np.isfinite(samples).all()):
        return Estimate(math.nan)
    mean, typical = float(samples.sum() / total), weights @ weights / total
    count, errors = total / typical, (samples - mean * weights) / typical
    if count < 2 or np.ptp(errors) <= 1e-12 * abs(mean):
        return Estimate(mean)
    reach = max(span, span_of(mean + errors) * (1 + 2 / count))  # a few span too little
    below, above = (_margin(side * errors, weights / typical, reach) for side in (-1, 1))
    return Estimate(mean, mean - below, mean + above)


def _margin(errors: np.ndarray, weights: np.ndarray, reach: float) -> float:
    """The 97.5% quantile of the Bayesian bootstrap's mean (Rubin, 1981), by Cornish-Fisher."""
    errors, weights = np.append(errors / reach, 1), np.append(weights, 1)
    n = weights.sum()
    errors -= weights / n
    variance = np.sum(errors**2) / (n * (n + 1))
    third = 2 * np.sum(errors**3) / (n * (n + 1) * (n + 2))
    return float(reach * (1 / n + 1.96 * variance**0.5 + (1.96**2 - 1) / 6 * third / variance))


def interquartile_mean(*strata: np.ndarray) -> Estimate:
    """The mean of the middle half of all runs, by the stratified bootstrap (Agarwal et al., 2021).

    Each stratum holds the scores of one task's runs. Resampling alone cannot go beyond the runs
    seen, so each end is found with one more run in each stratum, beyond the others by their span.
    """
    pooled = np.concatenate(strata)
    mean = float(_middle_mean(pooled))
    if len(pooled) < MIN_RUNS or not np.ptp(pooled) > 0:
        return Estimate(mean)
    return Estimate(mean, -_bootstrap_high([-runs for runs in strata]), _bootstrap_high(strata))


def _middle_mean(scores: np.ndarray) -> np.ndarray:
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def _bootstrap_high(strata: Sequence[np.ndarray]) -> float:
    rng = np.random.default_rng(0)
    widened = [np.append(runs, runs.max() + span_of(runs)) for runs in strata]
    resampled = [rng.choice(runs, (_RESAMPLES, len(runs))) for runs in widened]
    return float(np.percentile(_middle_mean(np.hstack(resampled)), 97.5))


def jackknife_margin(replicates: np.ndarray, removed: float, noise: ArrayLike) -> np.ndarray:
    """Half a 95% interval, by the block jackknife (Künsch, 1989).

    Args:
        replicates: [..., blocks]: the estimate with each block in turn down-weighted.
        removed: The share of its weight that the block lost.
        noise: A further standard error, which the replicates do not show.
    """
    blocks = replicates.shape[-1]
    if blocks < 2:
        return np.full(replicates.shape[:-1], math.inf)
    error = math.sqrt(blocks) * replicates.std(-1, ddof=1) / removed
    return student_t(blocks - 1) * np.hypot(error, noise)


def student_t(freedom: float) -> float:
    """The standard errors from a mean to either end of its 95% interval."""
    from scipy.special import stdtrit  # slow to load

    return float(stdtrit(freedom, 0.975))
