"""What a model reads about terminations straight from the data, as they are too rare to fit."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.recipe import RECIPE

_SURVIVORS = 2000  # rows that the reward of an ending is measured against
_RIDGE = 1e-3


class Limits(nn.Module):
    """Edges in single columns that no step has crossed and survived, such as a largest tilt.

    A network needs many terminations to place such an edge, and knows it only near them.
    """

    edges: Tensor  # [2, columns]: the lower limits, then the upper; infinite where there is none
    slopes: Tensor  # 1 / the width over which each edge is blurred; negative at an upper limit

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("edges", torch.empty(2, columns))
        self.register_buffer("slopes", torch.empty(2, columns))
        self._clear()

    def fit(self, reached: Tensor, ended: Tensor) -> None:
        """From the continuous columns of next states. A fall is extreme in many columns, so each
        limit must explain more of the remaining terminations than any other, and than chance.
        """
        self._clear()
        if ended.all() or not ended.any() or not reached.shape[1]:
            return
        low, high = reached[~ended].aminmax(dim=0)
        overshoot = torch.cat([low - reached[ended], reached[ended] - high], -1)
        span, survived = (high - low).repeat(2), torch.cat([low, high])
        # A column that jumps at the end is its effect, and a Gaussian step would not follow it.
        beyond = (overshoot > 0) & (overshoot.relu().sum(0) < span * (overshoot > 0).sum(0))
        needed = math.log(RECIPE.limit_chance / len(span)) / math.log(ended.sum() / len(ended))
        unexplained = beyond
        while (counts := unexplained.sum(0)).max() >= needed:
            side = int(counts.argmax())
            unexplained = unexplained[~unexplained[:, side]]
            past, inward = overshoot[beyond[:, side], side], 1 if side < len(low) else -1
            self.edges.view(-1)[side] = survived[side] - inward * past.min() / 2
            self.slopes.view(-1)[side] = inward / (past.mean() / 4).minimum(span[side] / 40)
            self.found = True

    def within(self, reached: Tensor) -> Tensor:
        """Near 1 inside every limit and near 0 past any, with a gradient at the edges."""
        # A sum of logarithms, since the gradient of `prod` reads back to the host.
        return functional.logsigmoid(self._margins(reached)).sum(-1).exp()

    def crossed(self, reached: Tensor) -> Tensor:
        return (self._margins(reached) < 0).any(-1)

    def _margins(self, reached: Tensor) -> Tensor:
        return ((reached.unsqueeze(-2) - self.edges) * self.slopes).flatten(-2)

    def _clear(self) -> None:
        self.found = False
        self.slopes[0], self.slopes[1] = 1, -1
        self.edges.copy_(-math.inf * self.slopes)


def end_reward(features: Tensor, reward: Tensor, ended: Tensor) -> float:
    """What ending adds to the reward, by least squares beside the `features` of each step.

    A crash's penalty is a spike that a network would smear over the steps around it.
    """
    if ended.all() or not ended.any():
        return 0.0
    ends, others = ended.nonzero()[:, 0], (~ended).nonzero()[:, 0]
    rows = torch.cat([each[:: 1 + len(each) // _SURVIVORS] for each in (ends, others)])
    design = torch.column_stack([features[rows], torch.ones_like(rows), ended[rows]]).double()
    ridge = functional.pad(design.new_full(features.shape[1:], _RIDGE * len(rows)), (0, 2))
    weights = torch.linalg.solve(design.T @ design + ridge.diag(), design.T @ reward[rows].double())
    return weights[-1].float().item()
