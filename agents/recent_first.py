"""A worked subclass: a learner for systems that drift, which favours the latest round."""

from typing import Any

import torch

from mbrl_il import Oracle, OracleLearner, Problem


class RecentFirst(OracleLearner):
    def __init__(self, problem: Problem, *, share: float = 0.25, **parts: Any) -> None:
        super().__init__(problem, **parts)  # takes the model and the loss
        self.share = share
        self.optimiser = torch.optim.Adam(self.parameters, lr=3e-3)

    def learn(self, oracle: Oracle) -> dict[str, float]:
        (latest,) = oracle.newest()
        for _ in range(100):
            loss = (1 - self.share) * oracle(oracle.sample(64)) + self.share * oracle(latest)
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
        return {"loss": loss.item()}
