"""Follow the regularised leader, which is DAgger: refit the model to all the data each round."""

import math

from mbrl_il.core import Loss, Metrics, Problem
from mbrl_il.defaults import tuning
from mbrl_il.errors import InputError
from mbrl_il.learners.oracle import Oracle, OracleLearner, require_positive
from mbrl_il.models.trainable import TrainableModel
from mbrl_il.networks import Adam


class FollowTheLeader(OracleLearner):
    """Minimises the loss on the aggregated data with Adam, warm-started from the last round.

    Args:
        model: By default a `FullTable` on a small finite problem, and otherwise an `Ensemble`.
        loss: By default the likelihood plus the advantage surrogate.
        frozen_values: Score each round's rows with that round's value, not with the latest.
        updates: Gradient steps a round. By default they follow the round's size.
        batch_size: Rows a gradient step: by default 64, or 128 with many actuators.
        rate: The learning rate at the start of each round; it decays within the round. By default
            0.01, or 0.008 with many actuators.
        decay: Weight decay, the regulariser: by default 0.01, or 0.05 with many actuators.
        recency: Row i of the data is drawn as often as i to this power. By default 0, which is
            uniform, or 2/3 with many actuators.
    """

    def __init__(
        self,
        problem: Problem,
        *,
        model: TrainableModel | None = None,
        loss: Loss | None = None,
        frozen_values: bool = False,
        updates: int | None = None,
        batch_size: int | None = None,
        rate: float | None = None,
        decay: float | None = None,
        recency: float | None = None,
    ) -> None:
        super().__init__(problem, model=model, loss=loss, frozen_values=frozen_values)
        require_positive(updates=updates, batch_size=batch_size, rate=rate)
        usual = tuning(problem)
        batch_size, rate = batch_size or usual.batch_size, rate or usual.rate
        decay = usual.decay if decay is None else decay
        self.recency = usual.recency if recency is None else recency
        if not 0 <= self.recency < math.inf:
            raise InputError(f"recency must be at least 0 and finite, not {recency}.")
        if not 0 <= decay * rate < 1:
            raise InputError(f"decay must be at least 0 and below 1 / rate, not {decay}.")
        self.updates, self.batch_size, self.rate = updates, batch_size, rate
        self.optimiser = Adam(self.parameters, decay=decay)

    def learn(self, oracle: Oracle) -> Metrics:
        updates = self.updates or tuning(self.problem).updates(oracle.fresh, oracle.pooled)
        for update in range(updates):
            loss = oracle(oracle.sample(self.batch_size, self.recency))
            self.optimiser.minimise(
                loss, self.rate * (1 + math.cos(math.pi * update / updates)) / 2
            )
        return {"loss": loss.item()}
