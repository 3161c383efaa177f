"""Follow the regularised leader, which is DAgger: refit the model to all the data each round."""

import math

from mbrl_il.core import Loss, Metrics, ModelLearner, Problem, Value
from mbrl_il.data import Dataset
from mbrl_il.losses import AdvantageSurrogate, ForecastLoss
from mbrl_il.models.ensemble import Ensemble
from mbrl_il.models.trainable import TrainableModel
from mbrl_il.networks import Adam, frozen_copy
from mbrl_il.randomness import Rng, integers

_POOL = 50_000  # rows that one round trains on, at most


class FollowTheLeader(ModelLearner):
    """Minimises the loss on the aggregated data with Adam, warm-started from the last round.

    Args:
        model: By default an `Ensemble`.
        loss: By default the likelihood plus the advantage surrogate.
        updates: Gradient steps a round. By default they follow the round's size.
        batch_size: Rows a gradient step.
        rate: The learning rate at the start of each round; it decays within the round.
        decay: Weight decay, the regulariser.
    """

    def __init__(
        self,
        problem: Problem,
        *,
        model: TrainableModel | None = None,
        loss: Loss | None = None,
        updates: int | None = None,
        batch_size: int = 64,
        rate: float = 1e-2,
        decay: float = 0.01,
    ) -> None:
        self.network = Ensemble(problem) if model is None else model
        self.loss = AdvantageSurrogate(problem) if loss is None else loss
        self.updates, self.batch_size, self.rate = updates, batch_size, rate
        self.optimiser = Adam(self.network.parameters(), decay=decay)

    def update(self, data: Dataset, value: Value, rng: Rng) -> Metrics:
        pool = data.pool(_POOL, rng)
        self.network.calibrate(pool)
        if isinstance(self.loss, ForecastLoss):
            pool = self.loss.annotate(self.network, pool, value)
        updates = self.updates or min(100 + len(data.latest()), 1000)
        for update in range(updates):
            batch = pool[integers(len(pool), (self.batch_size,), rng)]
            loss = (self.loss(self.network, batch, value, rng) * batch.weight).mean()
            self.optimiser.minimise(
                loss, self.rate * (1 + math.cos(math.pi * update / updates)) / 2
            )
        return {"loss": loss.item()}

    def model(self) -> TrainableModel:
        return frozen_copy(self.network)
