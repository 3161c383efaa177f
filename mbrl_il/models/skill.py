"""Which of a model's predictions come true on rows that it has not trained on.

A network also fits the noise in a column that drifts on its own, such as a set-point or a price. A
policy that followed the gradient of that fit would spend its actions on steering the drift.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbrl_il.recipe import RECIPE


class Skill(nn.Module):
    """For each column, the slope of the real change on the predicted one. Noise has 0."""

    sums: Tensor  # [2, columns]: of predicted × real, and of predicted²
    trust: Tensor  # from 0 to 1 for each column, then 1 for the reward

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(2, columns))
        self.register_buffer("trust", torch.ones(columns + 1))
        self.doubts = False

    def record(self, predicted: Tensor, real: Tensor, weight: Tensor) -> None:
        """Add one round's standardised changes, each [B, columns]."""
        clip = RECIPE.skill_clip
        predicted, real = (each.nan_to_num().clamp(-clip, clip) for each in (predicted, real))
        evidence = weight @ (predicted * torch.stack([real, predicted]))
        self.sums.mul_(RECIPE.skill_kept).add_(evidence)
        slope = torch.div(*(self.sums + RECIPE.skill_prior))
        # Below a slope of ½, the prediction is worse than none at all.
        self.trust.copy_(functional.pad((4 * slope - 1).clamp(0, 1), (0, 1), value=1))
        self.doubts = bool((self.trust < 1).any())

    def trusted(self, mean: Tensor) -> Tensor:
        """`mean`, with a gradient only as far as it is trusted."""
        return mean.detach().lerp(mean, self.trust) if self.doubts else mean
