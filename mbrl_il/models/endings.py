"""What the data shows about terminations without a network: their limits, and what they pay."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_CHANCE = 0.02  # that terminations at random show any limit
_SURVIVORS = 2000  # rows that the reward of an ending is measured against
_RIDGE = 1e-3


@dataclass(frozen=True)
class Limits:
    """Edges in single columns that no step has crossed and survived, such as a largest tilt.

    A network needs many terminations to place such an edge, and knows it only near them.
    """

    columns: Tensor
    edges: Tensor
    slopes: Tensor  # 1 / the width over which the edge is blurred; negative at an upper limit

    @classmethod
    def find(cls, reached: Tensor, ended: Tensor) -> "Limits | None":
        """From the continuous columns of next states. A fall is extreme in many columns, so each
        limit must explain more of the remaining terminations than any other, and than chance.
        """
        if ended.all() or not ended.any() or not reached.shape[1]:
            return None
        low, high = reached[~ended].aminmax(dim=0)
        overshoot = torch.cat([low - reached[ended], reached[ended] - high], -1)
        span = (high - low).repeat(2)
        # A column that jumps at the end is its effect, and a Gaussian step would not follow it.
        beyond = (overshoot > 0) & (overshoot.relu().sum(0) < span * (overshoot > 0).sum(0))
        needed = math.log(_CHANCE / len(span)) / math.log(ended.sum() / len(ended))
        sides, unexplained = [], beyond
        while (counts := unexplained.sum(0)).max() >= needed:
            sides.append(int(counts.argmax()))
            unexplained = unexplained[~unexplained[:, sides[-1]]]
        if not sides:
            return None
        side = torch.tensor(sides, device=reached.device)
        inward = torch.where(side < len(low), 1.0, -1.0)
        past = overshoot.where(beyond, math.nan)[:, side]
        edges = torch.cat([low, high])[side] - inward * past.nanquantile(0, dim=0) / 2
        blur = (past.nanmean(0) / 4).minimum(span[side] / 40)
        return cls(side % len(low), edges, inward / blur)

    def within(self, reached: Tensor) -> Tensor:
        """Near 1 inside every limit and near 0 past any, with a gradient at the edges."""
        margins = (reached.index_select(-1, self.columns) - self.edges) * self.slopes
        return margins.sigmoid().prod(-1)

    def crossed(self, reached: Tensor) -> Tensor:
        return ((reached[..., self.columns] - self.edges) * self.slopes < 0).any(-1)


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
