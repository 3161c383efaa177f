"""Follow the regularised leader, which is DAgger: refit the model to all the data each round."""

import math

from mbrl_il.core import Loss, Metrics, Problem
from mbrl_il.defaults import many_actuators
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
            0.01, or 0.004 with many actuators.
        decay: Weight decay, the regulariser.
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
        decay: float = 0.01,
    ) -> None:
        super().__init__(problem, model=model, loss=loss, frozen_values=frozen_values)
        require_positive(updates=updates, batch_size=batch_size, rate=rate)
        usual = (128, 4e-3) if many_actuators(problem) else (64, 1e-2)
        batch_size, rate = batch_size or usual[0], rate or usual[1]
        if not 0 <= decay * rate < 1:
            raise InputError(f"decay must be at least 0 and below 1 / rate, not {decay}.")
        self.updates, self.batch_size, self.rate = updates, batch_size, rate
        self.optimiser = Adam(self.parameters, decay=decay)

    def learn(self, oracle: Oracle) -> Metrics:
        updates = self.updates or _default_updates(self.problem, oracle.fresh)
        for update in range(updates):
            loss = oracle(oracle.sample(self.batch_size))
            self.optimiser.minimise(
                loss, self.rate * (1 + math.cos(math.pi * update / updates)) / 2
            )
        return {"loss": loss.item()}


def _default_updates(problem: Problem, fresh: int) -> int:
    if many_actuators(problem):  # whose batches are twice as large
        return min(100 + fresh // 2, 600)
    # A choice among a few actions needs less precision than a continuous one.
    return min((25 if problem.actions.finite else 100) + fresh, 1000)
