"""The model that planners and explorers see, in which a masked action does nothing new."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mbrl_il.core import Model, Outcomes, Step
from mbrl_il.masking.learning import LearnedMasks
from mbrl_il.masking.ranking import Ranking
from mbrl_il.masks import best_legal, first_legal, of_action
from mbrl_il.randomness import Rng, uniform


class MaskedModel(Model):
    """A masked action gives way to a legal one by `ranking`, as it would on the system. So any
    planner finds the best legal policy, and nothing that it could exploit.

    `sample` draws that action from the softmax of the ranking. Were it always the best one, an
    actor could lean on it, and would stop learning which legal action is best.

    With no ranking, it gives way to the first legal one and pays `cost`, so that the planner's own
    choice is legal. Other attributes are those of `model`.
    """

    immutable = True  # so it is tabulated only once

    def __init__(
        self, model: Model, masks: LearnedMasks, ranking: Ranking | None, cost: float = 0.0
    ) -> None:
        self.model, self.masks, self.ranking, self.cost = model, masks, ranking, cost

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "model":  # it is being copied or restored
            raise AttributeError(name)
        return getattr(self.model, name)

    def predict(self, obs: Tensor, action: Tensor, rng: Rng) -> Outcomes:
        chance = self.masks.chance(obs.detach())
        taken = self._taken(obs, action, self.masks.sure(chance))
        outcomes, replaced = self.model.predict(obs, taken, rng), _differ(taken, action)[:, None]
        outcomes = replace(outcomes, reward=outcomes.reward - self.cost * replaced)
        legal = replaced * of_action(chance, action, self.masks.problem.actions).prod(1, True)
        if not legal.any():
            return outcomes
        # An action that is legal only now and then has both sets of outcomes.
        wished = self.model.predict(obs, torch.where(legal > 0, action, taken), rng)
        both = (
            vars(replace(each, prob=share * each.prob)).values()
            for each, share in ((outcomes, 1 - legal), (wished, legal))
        )
        return Outcomes(*(torch.cat(parts, 1) for parts in zip(*both, strict=True)))

    def sample(self, obs: Tensor, action: Tensor, rng: Rng) -> Step:
        chance = self.masks.chance(obs.detach())
        drawn = (uniform(chance.shape, rng) < chance) | self.masks.sure(chance)
        taken = self._taken(obs, action, drawn, rng)
        step = self.model.sample(obs, taken, rng)
        return replace(step, reward=step.reward - self.cost * _differ(taken, action))

    def disagreement(self, obs: Tensor, action: Tensor) -> Tensor:
        sure = self.masks.sure(self.masks.chance(obs.detach()))
        return self.model.disagreement(obs, self._taken(obs, action, sure))

    @torch.no_grad()
    def _taken(self, obs: Tensor, action: Tensor, mask: Tensor, rng: Rng | None = None) -> Tensor:
        actions = self.masks.problem.actions
        if self.ranking is None:
            return first_legal(action, mask, actions)
        scores = self.ranking.preferences(obs)
        if rng is not None:  # Gumbel noise
            scores = scores - (-uniform(scores.shape, rng).log()).log()
        return best_legal(action, mask, scores, actions)


def _differ(taken: Tensor, wished: Tensor) -> Tensor:
    return (taken != wished).any(1)
