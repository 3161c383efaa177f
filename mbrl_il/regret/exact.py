"""Theorem C.1 where the true MDP is known: one round's chain of bounds, and its tracker."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mbrl_il.core import Model, Policy
from mbrl_il.data import Cursor, Dataset
from mbrl_il.errors import InputError
from mbrl_il.intervals import span_of
from mbrl_il.masking.policy import MaskedPolicy
from mbrl_il.masking.rounds import explorer_of, wishing
from mbrl_il.masks import joint
from mbrl_il.metrics import Row, finite, labelled
from mbrl_il.models.learned_table import FullTable
from mbrl_il.models.table import CountTable
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng
from mbrl_il.regret.tracker import Tracker
from mbrl_il.tabular import FiniteMDP
from mbrl_il.tabular.tabulate import chosen_actions
from mbrl_il.trainer import Round

LOSSES = ("absolute", "squared", "l1", "kl")
_NEGLIGIBLE = 1e-14  # an occupancy below this is the rounding error of a linear solve
_TOLERANCE = 1e-12  # of a return, as a share of the rewards collected
_ROUNDING = 1e-13  # of a figure, as a share of the range of returns
_SOLVED = 0.05  # a regret within this share of |J*| counts as solved
_OPTIMAL = 1e-5  # a policy that no action improves by this share of its return needs no solver
_HINDSIGHT_ROUNDS = 16
_DENSE_STATES = 128
# Larger tables follow an episode only so far. The theorem holds for any ν.
_MAX_STEPS, _MAX_PRODUCTS = 5000, 200_000_000
_STEPS_PER_CHECK = 50


@dataclass(frozen=True)
class Chain:
    """Each link, plus `planner`, bounds `regret`, and is at least the link before it."""

    regret: float
    planner: float  # H·E_{d*}[Q_model - V]
    links: dict[str, float]
    coverage: float  # c
    factor: float  # 2c, when half the samples are exploratory
    value_scale: float  # C
    reward_error: float  # e_r
    losses: dict[str, float]  # each of LOSSES, under `sampled`
    sampled: np.ndarray  # ρ: [S, A]
    values: np.ndarray  # V, the policy's in the model: [S]


def regret_chain(
    real: FiniteMDP,
    model: FiniteMDP,
    policy: np.ndarray,
    exploratory: np.ndarray | None,
    *,
    share: float = 0.5,
    known_rewards: bool = False,
    optimal_occupancy: np.ndarray | None = None,
) -> Chain:
    """Score `model` and its `policy` against the real MDP.

    Args:
        exploratory: ν, probabilities [S, A]; None if every sample is on-policy.
        share: The weight of ν in ρ; the policy's real occupancy has the rest.
        known_rewards: The model was given the reward of each transition, so the last two links
            charge wrong rewards to its dynamics.
        optimal_occupancy: d*, if it is at hand.
    """
    if not 0 <= share <= 1:
        raise InputError(f"share must be between 0 and 1, not {share}.")
    horizon, values, own = real.horizon, model.values(policy), real.occupancy(policy)
    best = optimal_occupancy
    if best is None:
        best = real.occupancy(real.solve(1e-10).policy)
    if exploratory is None or share == 0:
        exploratory, share = own, 1.0
    sampled = share * exploratory + (1 - share) * own
    coverage = max(1.0, _density_ratio(best, exploratory))
    # c·ν + d is at most factor·ρ, pair by pair.
    if share < 1:
        factor = max(coverage / share, 1 / (1 - share))
    else:
        factor = coverage + _density_ratio(own, exploratory)

    imagined = model.backup(values)
    deviation = real.backup(values) - imagined
    size = np.abs(deviation)
    reward_errors, l1, kl, value_scale = _distances(real, model, values, known_rewards)
    reward_error = _mean(sampled, reward_errors)
    per_pair = size, size**2, l1, np.where(sampled > 0, kl, 0)  # KL may be infinite
    losses = {name: _mean(sampled, loss) for name, loss in zip(LOSSES, per_pair, strict=True)}
    at_best, at_own = _mean(best, deviation), _mean(own, deviation)

    def through(loss: str) -> float:
        return _times(factor, _deviation_bound(loss, losses[loss], reward_error, value_scale))

    links = {
        "exact": at_best - at_own,
        "signed": abs(at_best) + abs(at_own),
        "absolute": _mean(best, size) + _mean(own, size),
        "coverage": _times(coverage, _mean(exploratory, size)) + _mean(own, size),
        "advantage": through("absolute"),
        "l1": through("l1"),
        "kl": through("kl"),
    }
    return Chain(
        regret=horizon * _mean(best - own, real.rewards),
        planner=horizon * _mean(best, imagined - values[:, None]),
        links={name: horizon * link for name, link in links.items()},
        coverage=coverage,
        factor=factor,
        value_scale=value_scale,
        reward_error=reward_error,
        losses=losses,
        sampled=sampled,
        values=values,
    )


def theorem_c1(
    loss: str,
    *,
    planner: float,
    factor: float,
    horizon: float,
    epsilon: float,
    reward_error: float,
    value_scale: float,
) -> float:
    """The right side of Theorem C.1, which bounds the mean regret of the rounds so far.

    `planner`, `epsilon` (the loss) and `reward_error` are means over the rounds' chains; `factor`
    and `value_scale` are their maxima.
    """
    deviation = _deviation_bound(loss, epsilon, reward_error, value_scale)
    return planner + horizon * _times(factor, deviation)


def _deviation_bound(loss: str, epsilon: float, reward_error: float, value_scale: float) -> float:
    """B: what a mean loss of `epsilon` implies for the mean size of the deviation."""
    if loss not in LOSSES:
        raise InputError(f"Unknown loss {loss!r}. Choose from {', '.join(LOSSES)}.")
    if loss in ("absolute", "squared"):
        return epsilon if loss == "absolute" else epsilon**0.5
    return reward_error + _times(value_scale, epsilon if loss == "l1" else (2 * epsilon) ** 0.5)


def _times(first: float, second: float) -> float:
    """Infinity times 0 is infinite here: no loss is small enough where ν never looks."""
    return np.inf if np.inf in (first, second) else first * second


def _mean(weights: np.ndarray, per_pair: np.ndarray) -> float:
    return float(np.vdot(weights, per_pair))


def _density_ratio(target: np.ndarray, source: np.ndarray) -> float:
    reached = target > _NEGLIGIBLE
    with np.errstate(divide="ignore", over="ignore"):
        return float((target[reached] / source[reached]).max(initial=0))


def _distances(
    real: FiniteMDP, model: FiniteMDP, values: np.ndarray, known_rewards: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Each pair's reward error, ‖P - P̂‖₁ and KL(P‖P̂); and C, which turns L1 into value."""
    states, shape = real.states, real.rewards.shape
    keys = []
    for table in (real.outcomes, model.outcomes):
        # Where rewards sit on transitions, it matters in which state an episode ends.
        end = states + known_rewards * table.next_state
        keys.append(table.pair * 2 * states + np.where(table.terminated, end, table.next_state))
    cells, cell = np.unique(np.concatenate(keys), return_inverse=True)
    pair, successor = np.divmod(cells, 2 * states)
    first = np.flatnonzero(np.diff(pair, prepend=-1))
    sides = list(zip((real.outcomes, model.outcomes), np.split(cell, [len(keys[0])]), strict=True))
    true, predicted = (np.bincount(at, table.prob, len(cells)) for table, at in sides)

    def by_pair(per_cell: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_cell, first).reshape(shape)

    with np.errstate(all="ignore"):
        # Each term is at least 0, so rounding cannot cancel a small divergence.
        excess = predicted / true - 1
        kl = by_pair(np.where(true > 0, true * (excess - np.log1p(excess)), predicted))
    l1 = by_pair(np.abs(true - predicted))
    if not known_rewards:
        return np.abs(real.rewards - model.rewards), l1, kl, real.gamma * span_of(values) / 2
    paid, promised = (np.bincount(at, table.prob * table.reward, len(cells)) for table, at in sides)
    reward = np.where(true > 0, paid, promised) / np.where(true > 0, true, predicted)
    returns = reward + real.gamma * np.append(values, np.zeros(states))[successor]
    spans = np.maximum.reduceat(returns, first) - np.minimum.reduceat(returns, first)
    # This error is 0 unless the function that the user gave is wrong.
    return np.abs(by_pair(predicted * reward - promised)), l1, kl, float(spans.max() / 2)


class ExactTracker(Tracker):
    """Scores what each round played, and splits the regret of the policy that it learned.

    Args:
        real: The true MDP, numbered as `Codec.index` numbers the problem's states and actions.
        masks: The action mask of every state, if the env has any. J* is then the best legal return.
    """

    transient = (
        *("_real", "_masks", "_counts", "_cursor", "_tabulated"),
        *("_optimal_occupancy", "_return_range"),
    )

    def __init__(self, problem: Problem, real: FiniteMDP, *, masks: Tensor | None = None) -> None:
        expected = problem.observations.count, problem.actions.count, problem.gamma
        if (real.states, real.actions, real.gamma) != expected:
            raise InputError(
                f"{real} does not match the problem's states, actions and γ {expected}."
            )
        self.problem, self._masks = problem, masks
        self._real = self._legal_part(real)
        self.rounds = 0
        self.sums = np.zeros(3 + len(LOSSES))  # regret, planner term, e_r, then each loss
        self.maxima = np.zeros(3)  # c, the factor that it implies, and C
        self.stride = 1  # ρ and V are kept for evenly spaced rounds, to score models in hindsight
        self.past_sampled: list[np.ndarray] = []
        self.past_values: list[np.ndarray] = []
        self._counts, self._cursor = CountTable(problem), Cursor()
        self._tabulated: tuple[Model, FiniteMDP] | None = None

    @torch.no_grad()
    def observe(self, round: Round, data: Dataset, rng: Rng) -> Row:
        self._check_masks(round)
        sent = self._sent(round)
        exploratory, share = exploratory_distribution(round, self._real, self.problem, sent)
        chain = regret_chain(
            self._real,
            self._table(round.played_model),
            _action_probabilities(round.played_plan.policy, self.problem, sent),
            exploratory,
            share=share,
            known_rewards=self.problem.reward is not None,
            optimal_occupancy=self._optimal_occupancy,
        )
        row = self._learned(round, data) | self._theorem(chain, round.model)
        for name, link in chain.links.items():
            row |= labelled(f"chain/{name}", chain.planner + link, self._return_range)
        row |= {
            "chain/planner": chain.planner,
            "chain/loss": chain.losses["absolute"],
            "chain/c": finite(chain.coverage),
            "chain/C": chain.value_scale,
        }
        # An optimal policy's regret should read 0, not -1e-16.
        noise = _ROUNDING * self._return_range
        return row | {k: 0.0 for k, x in row.items() if isinstance(x, float) and abs(x) < noise}

    def _check_masks(self, round: Round) -> None:
        seen, known = round.batch.action_mask, self._masks
        if seen is None:
            agree = known is None or round.exploration is None  # logs need not hold masks
        else:
            told = (
                True if known is None else known[self.problem.observations.index(round.batch.obs)]
            )
            agree = bool(((seen == told).all(1) | ~seen.any(1)).all())
        if not agree:
            raise InputError(
                "Exact regret needs the action mask of every state. Give the env action_mask(obs), "
                "which agrees with its info. For estimates, set metadata['exact_table'] to False."
            )

    def _sent(self, round: Round) -> Callable[[Policy], Tensor] | None:
        """From a policy of the round to the probabilities [S, A] that the true masks leave it."""
        if (masks := self._masks) is None:
            return None
        acting = MaskedPolicy.of(self.problem, round.played_plan, round.played_model)
        states = self.problem.observations.all_rows()
        return lambda policy: acting.redrawn(wishing(policy), states, masks)

    def _chosen(self, round: Round) -> np.ndarray:
        if self._masks is None:
            return chosen_actions(round.plan.policy, self.problem)
        policy = MaskedPolicy.of(self.problem, round.plan, round.model)
        chosen = policy.act(self.problem.observations.all_rows(), mask=self._masks)
        return self.problem.actions.index(chosen).numpy(force=True)

    def _legal_part(self, mdp: FiniteMDP) -> FiniteMDP:
        """`mdp`, in which a masked action is a copy of a legal one, so that no value uses it."""
        return mdp if self._masks is None else mdp.with_actions(self._twins())

    def _twins(self) -> np.ndarray:
        """[S, A]: each action if it is legal, and otherwise the first that is."""
        assert self._masks is not None
        legal = joint(self._masks, self.problem.actions).numpy(force=True)
        return np.where(legal, np.arange(legal.shape[1]), legal.argmax(1)[:, None])

    def _theorem(self, chain: Chain, newest: Model) -> Row:
        self.rounds += 1
        self.sums += [chain.regret, chain.planner, chain.reward_error, *chain.losses.values()]
        self.maxima = np.maximum(self.maxima, [chain.coverage, chain.factor, chain.value_scale])
        regret, planner, reward_error, *losses = (self.sums / self.rounds).tolist()
        coverage, factor, value_scale = self.maxima.tolist()
        full = isinstance(newest, CountTable | FullTable)
        best_loss = 0.0 if full else self._hindsight_loss(chain, self._table(newest))
        row: Row = {
            "regret/instant": chain.regret,
            "regret/mean": regret,
            "regret/cumulative": float(self.sums[0]),
            "regret/planner": planner,
            "regret/c": finite(coverage),
            "regret/c_status": "finite" if np.isfinite(coverage) else "infinite",
            "regret/C": value_scale,
            "regret/eps_model": best_loss,
            "regret/eps_model_status": "exact" if full else "estimated",
            "regret/eps_regret": losses[0] - best_loss,
        }
        for loss, epsilon in zip(LOSSES, losses, strict=True):
            bound = theorem_c1(
                loss,
                planner=planner,
                factor=factor,
                horizon=self._real.horizon,
                epsilon=epsilon,
                reward_error=reward_error,
                value_scale=value_scale,
            )
            key = "regret/bound" if loss == "absolute" else f"regret/bound_{loss}"
            row |= labelled(key, bound, self._return_range)
        return row

    def _hindsight_loss(self, chain: Chain, newest: FiniteMDP) -> float:
        """The newest model has seen all the data, so it stands in for the best fixed one."""
        if (self.rounds - 1) % self.stride == 0:
            self.past_sampled.append(chain.sampled.astype(np.float32))
            self.past_values.append(chain.values)
        if len(self.past_values) > _HINDSIGHT_ROUNDS:
            self.past_sampled, self.past_values = self.past_sampled[::2], self.past_values[::2]
            self.stride *= 2
        losses = [
            (sampled * np.abs(self._real.backup(values) - newest.backup(values))).sum()
            for sampled, values in zip(self.past_sampled, self.past_values, strict=True)
        ]
        return float(np.mean(losses))

    def _learned(self, round: Round, data: Dataset) -> Row:
        """Replace the planner by an exact one, then the model by the data's own frequencies.

        What each change gains is that part's fault. Only more or other data can gain the rest.
        """
        real, model, problem = self._real, self._table(round.model), self.problem
        policy = self._chosen(round)
        values, visits = model.values(policy), real.horizon * real.occupancy(policy)
        achieved, imagined = float((visits * real.rewards).sum()), float(real.start @ values)
        reward_gap = float((visits * (real.rewards - model.rewards)).sum())

        planned = achieved
        if (model.backup(values).max(1) - values).max() > _OPTIMAL * abs(imagined):
            planned = real.expected_return(model.optimal_policy())
        counted, misfit = planned, 0.0
        first = self._cursor.advance(data)
        self._counts = (self._counts if first else CountTable(problem)).added(data.all()[first:])
        if not _same_counts(round.model, self._counts):
            counts = self._legal_part(FiniteMDP.from_model(self._counts, problem))
            counted = real.expected_return(counts.optimal_policy())
            misfit = self._misfit(model, data)

        optimal = self._optimal_return
        parts = {
            "planner": planned - achieved,
            "model": counted - planned,
            "exploration": optimal - counted,
        }
        rounding = _TOLERANCE * real.horizon * float((visits * np.abs(real.rewards)).sum())
        solved = optimal - achieved <= _SOLVED * min(abs(optimal), self._return_range) + rounding
        return {
            **{f"regret/from_{name}": part for name, part in parts.items()},
            "regret/misfit": misfit,
            "regret/solved": bool(solved),
            "regret/learned": optimal - achieved,
            "return/optimal": optimal,
            "return/real": achieved,
            "return/imagined": imagined,
            "return/reward_gap": reward_gap,
            "return/dynamics_gap": achieved - imagined - reward_gap,
        }

    def _misfit(self, model: FiniteMDP, data: Dataset) -> float:
        """How much less often than the true MDP the model foretells the data's next states."""
        rows, real = data.all(), self._real.transitions
        pairs = self.problem.pair_index(rows.obs, rows.action).numpy(force=True)
        its, best = (real.multiply(each).sum(1)[pairs].sum() for each in (model.transitions, real))
        return max(1 - float(its / best), 0.0) if best else 0.0

    def _table(self, model: Model) -> FiniteMDP:
        """One round's learned model is the next round's played one, so it is tabulated once."""
        if self._tabulated is None or self._tabulated[0] is not model:
            self._tabulated = model, self._legal_part(FiniteMDP.from_model(model, self.problem))
        return self._tabulated[1]

    @cached_property
    def _optimal_occupancy(self) -> np.ndarray:
        policy = self._real.optimal_policy()
        if self._masks is not None:  # ν never covers a masked copy
            policy = self._twins()[np.arange(len(policy)), policy]
        return self._real.occupancy(policy)

    @property
    def _optimal_return(self) -> float:
        return self._real.horizon * float((self._optimal_occupancy * self._real.rewards).sum())

    @cached_property
    def _return_range(self) -> float:
        """The regret of the worst policy: a bound that reaches it says nothing."""
        real = self._real
        costs = replace(real.outcomes, reward=-real.outcomes.reward)
        worst = real.expected_return(FiniteMDP.from_outcomes(costs, real.gamma).optimal_policy())
        return self._optimal_return - worst


def _same_counts(model: Model, counts: CountTable) -> bool:
    return type(model) is CountTable and all(
        torch.equal(getattr(model, name), getattr(counts, name))
        for name in ("keys", "counts", "reward_sums")
    )


def exploratory_distribution(
    round: Round, real: FiniteMDP, problem: Problem, sent: Callable[[Policy], Tensor] | None = None
) -> tuple[np.ndarray | None, float]:
    """ν [S, A], which is None if nothing was exploratory, and its share of the samples.

    `sent` gives the action probabilities that masks leave a policy.
    """
    exploration, batch = round.exploration, round.batch
    if exploration is not None and exploration.share == 0:
        return None, 0.0
    if exploration is None or (exploration.policy is None and exploration.pairs is None):
        # Of logs, or a collector that does not describe itself, we know what it sampled.
        pairs = problem.pair_index(batch.obs, batch.action).numpy(force=True)
        return np.bincount(pairs, None, problem.pairs).reshape(real.states, -1) / len(pairs), 0.5
    if exploration.policy is None:
        assert exploration.pairs is not None
        weights = exploration.pairs.double().numpy(force=True)
        if sent:
            table = _action_probabilities(explorer_of(exploration, problem), problem, sent)
            weights = weights.sum(1, keepdims=True) * table
    elif exploration.episode_limit is None:
        weights = real.occupancy(_action_probabilities(exploration.policy, problem, sent))
    else:
        table = _action_probabilities(exploration.policy, problem, sent)
        weights = episode_visits(real, table, exploration.episode_limit)
    return weights / weights.sum(), exploration.share


def _action_probabilities(
    policy: Policy, problem: Problem, sent: Callable[[Policy], Tensor] | None = None
) -> np.ndarray:
    """[S, A]."""
    states = problem.observations.all_rows()
    table = (sent(policy) if sent else policy.probabilities(states, problem.actions)).double()
    return (table / table.sum(1, keepdim=True)).numpy(force=True)


def episode_visits(real: FiniteMDP, table: np.ndarray, limit: int) -> np.ndarray:
    """The expected visits to each pair in an episode of at most `limit` steps: [S, A]."""
    step, visits, present = real.chain(table).T, np.zeros(real.states), real.start
    if real.states <= _DENSE_STATES:
        power, partial = step.toarray(), real.start  # a stride of steps, and the visits within it
        for bit in f"{limit:b}"[::-1]:
            if bit == "1":
                visits = partial + power @ visits
            partial, power = partial + power @ partial, power @ power
        return visits[:, None] * table
    step = step.tocsr()
    for taken in range(min(limit, _MAX_STEPS, 1 + _MAX_PRODUCTS // (step.nnz + 1))):
        visits += present
        present = step @ present
        if taken % _STEPS_PER_CHECK == 0 and present.sum() < 1e-30:
            break
    return visits[:, None] * table
