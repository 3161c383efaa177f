"""Online gradient descent (Zinkevich, 2003), with the step sizes of AdaGrad (Duchi, 2011)."""

import torch
from torch import Tensor

from mbrl_il.core import Loss, Metrics, Problem
from mbrl_il.learners.oracle import Oracle, OracleLearner, require_positive
from mbrl_il.models.simplex import only_distributions
from mbrl_il.models.trainable import TrainableModel


class OnlineGradientDescent(OracleLearner):
    """Steps down the gradient of each new batch once, and never returns to old data.

    The step is `rate` / √(Σ squared gradients so far), so the loss's scale does not matter.

    Args:
        model: By default a `FullTable` on a small finite problem, and otherwise an `Ensemble`.
        loss: By default the likelihood plus the advantage surrogate, with equal weights.
        batch_size: Rows a step. With None, a round is one step, as in the paper.
        rate: The size of the first step. By default 0.1 for a table or a mixture, else 0.02.
        radius: How far each parameter may move from where it began.
        per_coordinate: Sum the squares for each parameter apart, which suits rare table rows.
    """

    advantage_weight = 1.0  # one pass cannot average out the noise of a larger one

    def __init__(
        self,
        problem: Problem,
        *,
        model: TrainableModel | None = None,
        loss: Loss | None = None,
        batch_size: int | None = 2,
        rate: float | None = None,
        radius: float = 10.0,
        per_coordinate: bool = True,
    ) -> None:
        super().__init__(problem, model=model, loss=loss)
        require_positive(batch_size=batch_size, rate=rate, radius=radius)
        self.batch_size, self.radius = batch_size, radius
        self.rate = rate or (0.1 if only_distributions(self.network) else 0.02)
        self.per_coordinate = per_coordinate
        self.centres = [tensor.detach().clone() for tensor in self.parameters]
        self.norms = [torch.zeros_like(tensor) for tensor in self.centres]

    def learn(self, oracle: Oracle) -> Metrics:
        return oracle.one_pass(self.batch_size, self.parameters, self._step)

    def _step(self, gradients: list[Tensor]) -> None:
        sizes = gradients
        if not self.per_coordinate:
            sizes = [torch.stack([each.norm() for each in gradients]).norm()] * len(gradients)
        parts = self.parameters, gradients, sizes, self.norms, self.centres
        for tensor, gradient, size, norm, centre in zip(*parts, strict=True):
            norm.hypot_(size)
            tensor.addcdiv_(gradient, norm.clamp(min=1e-30), value=-self.rate)
            tensor.clamp_(centre - self.radius, centre + self.radius)
