"""From noisy deviations to a score, an interval and ties.

The absolute value of a noisy estimate is too large, most of all for a good simulator. So each
simulator gets three estimates: the score, one whose mean is at most the truth, and one whose
mean is at least the truth. The interval runs from below the second to above the third.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

BLOCKS = 20  # of consecutive rows, since steps of one episode are not independent
MIN_ROWS = 2 * BLOCKS
_DOWNWEIGHT = 0.5  # leaving a block out altogether could leave a pair with no data
_QUANTILE = float(stdtrit(BLOCKS - 1, 0.975))
_ROUNDING = 2e-6  # of float32 returns


@dataclass(frozen=True)
class Measured:
    """One simulator's figures, in units of return.

    Attributes:
        estimates: [3, 1 + BLOCKS]: the score, the low and the high estimate; on all the data,
            and then on each replicate of `replicate_weights`.
        noise: The standard error from sampling the simulator, where replicates do not show it.
        rounding: The score that rounding alone can give.
        imitation: The score that the error of a model of the simulator can add or hide.
    """

    estimates: np.ndarray
    noise: float
    rounding: float
    signed: float
    prediction_error: float
    method: str
    coverage: float
    imitation: float = 0.0
    regret: float | None = None

    @property
    def slack(self) -> float:
        """Error that more real data would not remove."""
        return self.rounding + self.imitation

    def interval(self) -> tuple[float, float, float]:
        """The score, and its 95% interval."""
        (score, low, high), errors = self.estimates[:, 0], standard_error(self.estimates)
        _, below, above = _QUANTILE * np.hypot(errors, self.noise) + self.slack
        return float(score), float(np.clip(low - below, 0, score)), float(max(high + above, score))


def replicate_weights(n: int, replicate: int) -> np.ndarray:
    """Row weights [n]. Replicate 0 is the data; each other one halves the weight of a block."""
    return np.where(np.arange(n) * BLOCKS // n == replicate - 1, _DOWNWEIGHT, 1.0)


def standard_error(replicates: np.ndarray) -> np.ndarray:
    """The jackknife's, over the last axis [..., 1 + BLOCKS]."""
    return math.sqrt(BLOCKS) * replicates[..., 1:].std(-1, ddof=1) / (1 - _DOWNWEIGHT)


def rounding(returns: np.ndarray, horizon: float) -> float:
    """How large a score rounding alone can give."""
    return _ROUNDING * horizon * float(np.sqrt(np.mean(np.square(returns))))


def absolute(deviation: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """|D| from an estimate of D with this noise, less the noise's share of its square."""
    return np.sqrt((deviation**2 - variance).clip(min=0))


def excess(deviation: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """On average at least E|D + noise| − |D| for Gaussian noise, and equal to it where D = 0."""
    closeness = np.exp(-(deviation**2) / (2 * variance + 1e-100))
    return 2 * np.sqrt(variance / math.pi) * closeness


def ties(measured: list[Measured]) -> np.ndarray:
    """[K, K]: whether the 95% interval of the paired difference of two scores holds 0."""
    scores = np.array([each.estimates[0] for each in measured])
    noise, slack = np.array([(each.noise, each.slack) for each in measured]).T
    tied = []
    for own, own_noise, own_slack in zip(scores, noise, slack, strict=True):
        error = np.hypot(standard_error(scores - own), np.hypot(noise, own_noise))
        tied.append(np.abs(scores[:, 0] - own[0]) <= _QUANTILE * error + slack + own_slack)
    return np.array(tied)
