"""Confidence bounds on means, valid at every sample size at once. docs/theory.md has the proofs.

For samples y ≤ η, the mean is at most η - exp(mean log(η - y) - slack). With a slack of
log(1/risk)/n this holds for one η and one function y that are fixed in advance. With the radius of
a KL ball as the slack, it holds for every η and y together.
"""

import numpy as np
from scipy.special import gammaln

# How far η lies above the top of the range, as a share of the range. Small samples and rare
# outcomes are best served by a small offset, and large samples by a large one.
OFFSETS = 3.0 ** np.arange(-8, 8)
_NOVELTY = 0.1  # the weight that the Dirichlet mixture spreads over all outcomes


class Samples:
    """Several samples, each a run of weighted outcomes.

    Args:
        group: Sorted; the sample that each outcome belongs to.
        count: How often it occurred.
    """

    def __init__(self, group: np.ndarray, count: np.ndarray) -> None:
        self.groups, self.first, self.member = np.unique(
            group, return_index=True, return_inverse=True
        )
        self.count, self.size = count, np.add.reduceat(count, self.first)
        self.share = count / self.size[self.member]

    def fixed_slack(self, risk: float) -> np.ndarray:
        """For one function of the outcome that does not depend on the data."""
        return np.log(len(OFFSETS) / risk) / self.size

    def ball_slack(self, risk: float, outcomes: int) -> np.ndarray:
        """The radius of a KL ball around each sample, over `outcomes` possible ones."""
        prior = _NOVELTY / outcomes
        fit = self.count * np.log(self.share) - gammaln(prior + self.count) + gammaln(prior)
        overfit = np.add.reduceat(fit, self.first) + gammaln(_NOVELTY + self.size)
        return (overfit - gammaln(_NOVELTY) - np.log(risk)) / self.size

    def best_offsets(self, y: np.ndarray, top: float, span: float, slack: np.ndarray) -> np.ndarray:
        """The offset that gives each sample its lowest bound."""
        offsets = span * OFFSETS
        logs = self.share * np.log(offsets[:, None] + (top - y).clip(min=0))
        bounds = offsets[:, None] - np.exp(np.add.reduceat(logs, self.first, axis=1) - slack)
        return offsets[bounds.argmin(0)]

    def mean_high(
        self, y: np.ndarray, top: float, offsets: np.ndarray, slack: np.ndarray
    ) -> np.ndarray:
        """An upper bound on each mean, where no outcome, seen or not, exceeds `top`."""
        logs = self.share * np.log(offsets[self.member] + (top - y).clip(min=0))
        return top + (offsets - np.exp(np.add.reduceat(logs, self.first) - slack)).clip(max=0)

    def tightest_high(
        self, y: np.ndarray, top: float, span: float, slack: np.ndarray
    ) -> np.ndarray:
        return self.mean_high(y, top, self.best_offsets(y, top, span, slack), slack)
