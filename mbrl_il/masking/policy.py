"""Policies that keep to the legal actions."""

import torch
from torch import Tensor

from mbrl_il.core import Model, Plan, Policy
from mbrl_il.data import Dataset
from mbrl_il.masking.learning import LearnedMasks
from mbrl_il.masking.model import MaskedModel
from mbrl_il.masking.ranking import Lookahead, Ranking, is_random, rank
from mbrl_il.masks import any_legal, best_legal, joint, of_action
from mbrl_il.policies import TablePolicy
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, categorical
from mbrl_il.spaces import Codec

_MOST_LISTED = 4096  # actions whose probabilities are asked for


class MaskedPolicy(Policy):
    """`policy`, with the best legal action in place of a masked one. A policy that samples does so
    among the legal actions (Huang and Ontañón, 2022).

    Each method takes the system's own `mask` [B, width]. Without one, or in a row with no flag
    set, the learned masks apply.
    """

    def __init__(self, policy: Policy, masks: LearnedMasks, ranking: Ranking | Lookahead) -> None:
        self.policy, self.masks, self.ranking = policy, masks, ranking
        self.greedy: Tensor | None = None  # on a table, each state's action under the learned masks
        if isinstance(policy, TablePolicy):
            self.greedy = self.act(policy.observations.all_rows())

    @staticmethod
    def of(
        problem: Problem, plan: Plan, model: Model, masks: LearnedMasks | None = None
    ) -> "MaskedPolicy":
        """The plan's policy if it is one already."""
        if isinstance(plan.policy, MaskedPolicy):
            return plan.policy
        with torch.no_grad():
            ranking = rank(problem, plan, model)
            return MaskedPolicy(plan.policy, masks or LearnedMasks(problem), ranking)

    def act(self, obs: Tensor, rng: Rng | None = None, mask: Tensor | None = None) -> Tensor:
        if self.greedy is not None and rng is None and mask is None:
            return self.greedy[self.masks.problem.observations.index(obs)]
        if rng is None:
            return self._best(obs, self.policy.act(obs), self._completed(obs, mask))
        return self.redraw(self.policy, obs, self.policy.act(obs, rng), mask, rng)

    def probabilities(self, obs: Tensor, actions: Codec, mask: Tensor | None = None) -> Tensor:
        return self.redrawn(self.policy, obs, self._completed(obs, mask))

    def redraw(
        self, actor: Policy, obs: Tensor, wished: Tensor, mask: Tensor | None, rng: Rng
    ) -> Tensor:
        """What to take when `actor`, which may be an explorer, has drawn `wished`."""
        actions, mask = self.masks.problem.actions, self._completed(obs, mask)
        if actions.count > _MOST_LISTED and is_random(actor) and actor is not self.policy:
            return any_legal(wished, mask, actions, rng)
        if actions.count > _MOST_LISTED or not is_random(actor):
            return self._best(obs, wished, mask)
        drawn = actions.rows(categorical(self.redrawn(actor, obs, mask), rng))
        return torch.where(
            of_action(mask.float(), wished, actions).amin(1, keepdim=True) > 0, wished, drawn
        )

    def redrawn(self, actor: Policy, obs: Tensor, mask: Tensor) -> Tensor:
        """The probabilities that `redraw` leaves `actor` with: [B, actions.count]."""
        actions = self.masks.problem.actions
        wishes = actor.probabilities(obs, actions)
        legal = wishes * joint(mask, actions)
        total = legal.sum(1, keepdim=True)
        best = actions.index(self._best(obs, actions.rows(wishes.argmax(1)), mask))
        otherwise = (best[:, None] == torch.arange(actions.count, device=obs.device)).float()
        return torch.where(total > 0, legal / total, otherwise)

    def imagined(
        self, model: Model, data: Dataset, masks: LearnedMasks | None = None
    ) -> MaskedModel:
        """`model`, in which masked actions are replaced as this policy would replace them."""
        masks = masks or self.masks
        if not isinstance(self.ranking, Lookahead):
            return MaskedModel(model, masks, self.ranking)
        # Looking ahead at every imagined step would be slow, and the value may itself imagine.
        return MaskedModel(model, masks, None, float(data.all().reward.abs().mean()) or 1.0)

    def _completed(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        learned = self.masks.sure(self.masks.chance(obs))
        if mask is None:
            return learned
        parts = mask.float().split(self.masks.problem.actions.sizes, 1)
        given = torch.stack([part.amax(1) for part in parts], 1).amin(1, keepdim=True)
        return torch.where(given > 0, mask.float(), learned.float()) > 0

    def _best(self, obs: Tensor, wished: Tensor, mask: Tensor) -> Tensor:
        if isinstance(self.ranking, Lookahead):
            return self.ranking.choose(obs, wished, mask)
        return best_legal(wished, mask, self.ranking.preferences(obs), self.masks.problem.actions)
