"""Ranks actions, so that the best legal one can take the place of a masked one."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mbrl_il.advantage import expected_return
from mbrl_il.core import Model, Plan, Policy, Value
from mbrl_il.errors import InputError
from mbrl_il.masks import best_legal, first_legal
from mbrl_il.policies import TablePolicy
from mbrl_il.problem import Problem


class Ranking(Protocol):
    def preferences(self, obs: Tensor) -> Tensor:
        """Higher is better: [B, actions.count], or [B, columns, largest size] column by column."""


@dataclass(frozen=True)
class TableRanking:
    """The rank of each pair: [S, A]."""

    problem: Problem
    ranks: Tensor

    def preferences(self, obs: Tensor) -> Tensor:
        return self.ranks[self.problem.observations.index(obs)]


@dataclass(frozen=True)
class Lookahead:
    """For a policy that ranks nothing: tries each value of each masked column in the model."""

    problem: Problem
    model: Model
    value: Value

    def choose(self, obs: Tensor, wished: Tensor, mask: Tensor) -> Tensor:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise InputError(
                "No file can hold the search that replaces this policy's masked actions. Give the "
                "policy a method preferences(obs) that scores the actions."
            )
        actions = self.problem.actions
        chosen = first_legal(wished, mask, actions)
        for row in (chosen != wished).any(1).nonzero():
            scores = self._scores(obs[row], chosen[row], wished[row], mask[row])
            chosen[row] = best_legal(wished[row], mask[row], scores, actions)
        return chosen

    def _scores(self, obs: Tensor, legal: Tensor, wished: Tensor, mask: Tensor) -> Tensor:
        actions, rng = self.problem.actions, torch.Generator(obs.device)
        scores = obs.new_zeros(1, actions.width, max(actions.sizes))
        for column in (legal != wished)[0].nonzero()[:, 0].tolist():
            for digit in mask[0].split(actions.sizes)[column].nonzero()[:, 0].tolist():
                tried = legal.clone()
                tried[:, column] = actions.low[column] + digit
                outcomes = self.model.predict(obs, tried, rng.manual_seed(0))  # common noise
                scores[:, column, digit] = expected_return(outcomes, self.value, self.problem.gamma)
        return scores


def rank(problem: Problem, plan: Plan, model: Model) -> Ranking | Lookahead:
    """The policy's own `preferences` if it has any, and otherwise the model's backups."""
    if own := getattr(plan.policy, "preferences", None):
        return own.__self__  # which may be a small part of the policy, such as mpc's guide
    # A user's model is not asked about every state, which it may not expect.
    counted = problem.suits_table() and vars(type(model)).get("immutable")
    if counted or isinstance(plan.policy, TablePolicy):
        return _rank_table(problem, plan, model)
    return Lookahead(problem, model, plan.value)


def is_random(policy: Policy) -> bool:
    """Whether it says what it samples from."""
    return type(policy).probabilities is not Policy.probabilities


def _rank_table(problem: Problem, plan: Plan, model: Model) -> TableRanking:
    """By the policy's probabilities if it is a table, and among equal ones by Q."""
    from mbrl_il.tabular import FiniteMDP  # SciPy loads only for finite problems

    values = plan.value(problem.observations.all_rows()).numpy(force=True)
    q = FiniteMDP.from_model(model, problem).backup(values)
    tabled = [plan.policy.table.numpy(force=True)] if isinstance(plan.policy, TablePolicy) else []
    ranks = np.lexsort((q, *tabled)).argsort(1)
    return TableRanking(problem, torch.tensor(ranks, dtype=torch.float32, device=problem.device))
