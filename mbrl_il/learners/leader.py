"""The default learner, which refits the model to all the data in every round, and the paper's
first-order oracle, through which any gradient learner sees its loss.

Refitting to the aggregated data is DAgger for system identification (Ross and Bagnell, 2012).
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mbrl_il.core import Loss, Metrics, Model, ModelLearner, Value
from mbrl_il.data import Dataset, Transitions
from mbrl_il.defaults import capacity, supplied
from mbrl_il.errors import InputError
from mbrl_il.losses import AdvantageSurrogate, ModelLoss
from mbrl_il.models.ensemble import Ensemble
from mbrl_il.models.learned_table import MAX_ENTRIES, FullTable
from mbrl_il.models.trainable import TrainableModel
from mbrl_il.nn.graphs import Replayed, suits_graphs
from mbrl_il.nn.networks import Adam, exact, skipped_updates
from mbrl_il.problem import Problem
from mbrl_il.randomness import Rng, derive_rng, late_integers
from mbrl_il.recipe import RECIPE

_POOL = 50_000  # rows that one round samples from, at most
_MOST_UPDATES = 1200


class OracleLearner(ModelLearner):
    """Trains any model on any loss. A subclass writes `learn`.

    Args:
        model: By default a `FullTable` on a small finite problem, and otherwise an `Ensemble`.
        loss: By default the likelihood plus the advantage surrogate.
        frozen_values: Score each round's rows with the value that was played in that round, as
            Theorem C.1 has it. By default the latest value scores all the rows.
    """

    advantage_weight: float | None = None  # in the default loss

    def __init__(
        self,
        problem: Problem,
        *,
        model: TrainableModel | None = None,
        loss: Loss | None = None,
        frozen_values: bool = False,
    ) -> None:
        self.problem, self.frozen_values = problem, frozen_values
        self.network = self.default_model(problem)(problem) if model is None else model
        self.loss = (
            AdvantageSurrogate(problem, weight=self.advantage_weight) if loss is None else loss
        )
        self.values: list[Value] = []
        self.parameters = _trainable_parameters(self.network)
        _rehearse(self.loss, self.network, problem)

    @staticmethod
    def default_model(problem: Problem) -> type[TrainableModel]:
        small = 2 * problem.pairs * problem.observations.count <= MAX_ENTRIES
        return FullTable if small and problem.suits_table() else Ensemble

    @abstractmethod
    def learn(self, oracle: "Oracle") -> Metrics:
        """Change `self.parameters`, in the light of `oracle`."""

    def update(self, data: Dataset, value: Value, rng: Rng) -> Metrics:
        if self.frozen_values:
            self.values += [value] * (data.rounds - len(self.values))
        return self.learn(Oracle(self.network, self.loss, data, self.values or [value], rng))

    def model(self) -> TrainableModel:
        return self.network.snapshot()


class FollowTheLeader(OracleLearner):
    """Minimises the loss on the aggregated data with Adam, warm-started from the last round.

    Args:
        model: By default a `FullTable` on a small finite problem, and otherwise an `Ensemble`.
        loss: By default the likelihood plus the advantage surrogate.
        frozen_values: Score each round's rows with that round's value, not with the latest.
        updates: Gradient steps a round. By default, one for each new row and `extra_updates` more,
            up to 1,200 in all. The extra ones double with much data.
        batch_size: Rows a gradient step. By default 64, and up to 128 as the data grows.
        rate: The learning rate at the start of each round. It follows a cosine within the round.
        decay: Weight decay, the regulariser.
        recency: Row i of the data is drawn as often as i to this power, so 0 is uniform. It
            needs rows that number their steps.
    """

    tuned_as = "leader"

    @supplied
    def __init__(
        self,
        problem: Problem,
        *,
        model: TrainableModel | None = None,
        loss: Loss | None = None,
        frozen_values: bool = False,
        updates: int | None = None,
        extra_updates: int,
        batch_size: int | None = None,
        rate: float,
        decay: float,
        recency: float,
    ) -> None:
        super().__init__(problem, model=model, loss=loss, frozen_values=frozen_values)
        require_positive(updates=updates, batch_size=batch_size, rate=rate)
        if not 0 <= recency < math.inf:
            raise InputError(f"recency must be at least 0 and finite, not {recency}.")
        if not 0 <= decay * rate < 1:
            raise InputError(f"decay must be at least 0 and below 1 / rate, not {decay}.")
        self.updates, self.extra_updates = updates, extra_updates
        self.batch_size, self.rate, self.recency = batch_size, rate, recency
        self.optimiser = Adam(self.parameters, decay=decay)

    def update(self, data: Dataset, value: Value, rng: Rng) -> Metrics:
        if self.network.grow(len(data)):
            self.parameters = _trainable_parameters(self.network)
            self.optimiser.start(self.parameters)
        return super().update(data, value, rng)

    def learn(self, oracle: "Oracle") -> Metrics:
        updates = self.updates or self._scheduled_updates(oracle)
        cosine = (1 + math.cos(math.pi * done / updates) for done in range(updates))
        replays = suits_graphs(self.problem, self.network) and not self.frozen_values
        step = Replayed(partial(self.gradient_step, oracle), oracle.rng, lambda: replays)
        for rate in exact([self.rate * each / 2 for each in cosine], self.problem.device):
            loss = step(rate)
        return {"loss": loss.item()} | skipped_updates(self.optimiser.skipped)

    def gradient_step(self, oracle: "Oracle", rate: Tensor) -> Tensor:
        """Update the model on one minibatch, and return its loss."""
        size = self.batch_size or capacity(0, oracle.pooled)
        loss = oracle(oracle.sample(size, self.recency if oracle.timed else 0.0))
        self.optimiser.minimise(loss, rate)
        return loss.detach()

    def _scheduled_updates(self, oracle: "Oracle") -> int:
        extra = round(self.extra_updates * capacity(0, oracle.pooled) / RECIPE.narrowest)
        return min(max(oracle.fresh + extra, 1), _MOST_UPDATES)


class Oracle:
    """One round's loss on rows of the data, as a number that can be differentiated.

    `values` holds one value for all rows, or one for each round of `data`.
    """

    def __init__(
        self, model: TrainableModel, loss: Loss, data: Dataset, values: Sequence[Value], rng: Rng
    ) -> None:
        self.model, self.loss, self.values, self.rng = model, loss, values, rng
        index = data.pool_index(_POOL, rng)
        self.pooled, self.fresh = len(index), len(data.latest())
        if len(data) > _POOL:
            index = torch.cat([index, torch.arange(*data.offsets[-2:], device=rng.device)])
        rows = data.all()[index]
        self.timed = bool((rows.step >= 0).any())  # or else their order may mean anything
        if len(values) > 1:
            ends = index.new_tensor(data.offsets[1:])
            rows = rows.noted(round=torch.bucketize(index, ends, right=True))
        model.validate(data.latest()[-_POOL:])
        model.calibrate(rows[: self.pooled])
        self.rows = loss.annotate(rows, self._value(rows)) if isinstance(loss, ModelLoss) else rows

    def __call__(self, batch: Transitions) -> Tensor:
        """The weighted mean loss of `batch`, which comes from `sample` or `newest`."""
        loss = (self.loss(self.model, batch, self._value(batch), self.rng) * batch.weight).mean()
        if loss.requires_grad:
            return loss
        # A flat value can leave a loss with no gradient, which then counts as 0.
        return loss + 0 * sum(tensor.sum() for tensor in self.model.parameters())

    def sample(self, n: int, recency: float = 0.0) -> Transitions:
        """`n` rows from all the rounds so far. Row i is as likely as i ** `recency`."""
        index = late_integers(self.pooled, n, recency, self.rng)
        return self.rows.map(lambda column: column.index_select(0, index))  # faster than [index]

    def newest(self, size: int | None = None) -> list[Transitions]:
        """The latest round's rows, in batches of `size` or all in one.

        They are shuffled, since successive steps are alike and would pull a model one way.
        """
        order = torch.randperm(self.fresh, generator=self.rng, device=self.rng.device)
        rows, size = self.rows[order - self.fresh], size or self.fresh
        return [rows[first : first + size] for first in range(0, self.fresh, size)]

    def one_pass(
        self, size: int | None, parameters: list[Tensor], step: Callable[[list[Tensor]], None]
    ) -> Metrics:
        """Call `step` with the gradients of each of the `newest` batches in turn.

        An entry that is not finite becomes 0, and its batch counts as a skipped update.
        """
        batches, losses, sums = self.newest(size), [], []
        for batch in batches:
            loss = self(batch)
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            with torch.no_grad():
                sums += [gradient.sum() for gradient in gradients]
                step([gradient.nan_to_num(0, 0, 0) for gradient in gradients])
            losses.append(loss.detach())
        total = sum(loss.item() * len(batch) for loss, batch in zip(losses, batches, strict=True))
        finite = torch.stack(sums).view(len(batches), -1).isfinite().all(-1)
        return {"online_loss": total / self.fresh} | skipped_updates((~finite).sum())

    def _value(self, rows: Transitions) -> Value:
        if len(self.values) == 1:
            return self.values[0]
        return _ValueOfRound(self.values, rows.notes["round"])


class _ValueOfRound:
    """Scores `obs[b]` with the value under which row b was played."""

    def __init__(self, values: Sequence[Value], rounds: Tensor) -> None:
        self.values, self.rounds = values, rounds

    def __call__(self, obs: Tensor) -> Tensor:
        rounds, order = self.rounds.sort(stable=True)
        present, sizes = rounds.unique_consecutive(return_counts=True)
        groups = zip(present.tolist(), obs[order].split(sizes.tolist()), strict=True)
        return torch.cat([self.values[index](group) for index, group in groups])[order.argsort()]


def require_positive(**options: float | None) -> None:
    """Raise unless each option is None or a finite number above 0."""
    for name, number in options.items():
        if number is not None and not 0 < number < float("inf"):
            raise InputError(f"{name} must be above 0 and finite, not {number}.")


def _trainable_parameters(model: Model) -> list[Tensor]:
    if not isinstance(model, TrainableModel):
        raise InputError(
            f"This learner follows gradients, so {type(model).__name__} must subclass "
            "mbrl_il.TrainableModel."
        )
    parameters: list[Tensor] = [tensor for tensor in model.parameters() if tensor.requires_grad]
    if not parameters:
        raise InputError(f"The model {type(model).__name__} has no torch.nn.Parameter to train.")
    return parameters


def _rehearse(loss: Loss, model: TrainableModel, problem: Problem) -> None:
    """Score made-up rows, so that a loss that cannot train this model costs no real step."""
    rng = derive_rng(0, device=problem.device)
    obs, action = problem.observations.example(7), problem.actions.sample((7,), rng)
    ones = action.new_ones(len(action))
    rows = Transitions(obs, action, ones.cumsum(0), obs, ones == 0, ones)
    with torch.enable_grad():
        losses = loss(model, rows, lambda obs: obs.sum(-1), rng)
    if not isinstance(losses, Tensor) or losses.shape != ones.shape:
        got = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise InputError(
            f"The loss must return one number a row: shape (7,) for 7 rows, not {got}."
        )
    if not losses.requires_grad:
        raise InputError(
            f"The loss has no gradient in the parameters of {type(model).__name__}. Compute both "
            "with torch operations, and do not detach."
        )
