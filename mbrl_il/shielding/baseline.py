"""The user's controller, and a copy of it that can be imagined, saved and exported."""

import inspect
import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mbrl_il.core import Policy
from mbrl_il.data import Transitions
from mbrl_il.errors import InputError
from mbrl_il.nn.networks import moments
from mbrl_il.problem import Problem
from mbrl_il.process import as_user
from mbrl_il.randomness import Rng, derive_rng, integers, normal, uniform
from mbrl_il.shielding.borrowed import Borrowed, BorrowedWithMemory
from mbrl_il.shielding.pid import EARLY_STEPS, PID, Carrier
from mbrl_il.shielding.surrogate import EXACT, Surrogate, saturating_error
from mbrl_il.window import Window

_QUERIES, _CHECKS, _LENGTH = 8000, 400, 32  # the last is of an imagined episode
_UPDATES, _ROUGH = 2500, 0.2  # the share of the effort for a copy that will hardly act
_POOR = 0.03
_MOST_TABLE_STATES = 20_000
_TELLING_ROWS = 200  # fewer say little of where the system will go
_BOUNDLESS = 1e6
_CLAMPED = 0.2  # of the early steps of a linear loop, whose integrator may be at a limit


class Controller:
    """A function of one observation, an object with `reset()`, or one with SB3's `predict`.

    Attributes:
        memory: How many past steps its copy needs.
        borrowed: The same as tensor code, if it is that already.
    """

    def __init__(self, problem: Problem, source: Any) -> None:
        self.problem, self.source, self._state = problem, source, None
        self.borrowed: Borrowed | None = None
        self.recurrent = hasattr(source, "predict") and _takes_state(source.predict)
        if not (callable(source) or hasattr(source, "predict") or isinstance(source, Policy)):
            raise InputError(
                "baseline must be a function from one observation to one action, an object that "
                f"can be called so, an SB3 model or an agent, not {source!r}."
            )
        self.memory = self._find_memory(derive_rng(0, device=problem.device))

    def reset(self) -> None:
        as_user(self._reset)

    def act(self, obs: np.ndarray) -> np.ndarray:
        """The next action of a real episode, from one plain row."""
        try:
            action = as_user(self._act, obs)
        except Exception as error:
            raise InputError(
                f"The baseline failed on the observation {obs}. {type(error).__name__}: {error}"
            ) from error
        if not np.isfinite(action).all():
            raise InputError(f"The baseline chose {action} for {obs}, which was not sent.")
        return action

    def play(self, episodes: list[Tensor]) -> Transitions:
        """Its own actions on each sequence of plain observations, as far as it has an answer."""
        parts, codec = as_user(self._answers, episodes), self.problem.actions
        obs = torch.cat([seen for seen, _ in parts])
        action = obs.new_tensor(np.array([each for _, actions in parts for each in actions]))
        step = obs.new_tensor([n for _, actions in parts for n in range(len(actions))]).long()
        action, ones = action.clamp(codec.low, codec.high), torch.ones_like(obs[:, 0])
        return Transitions(obs, action, ones, obs.roll(-1, 0), ones == 0, ones, step=step)

    def columns(self, rows: Transitions) -> set[int]:
        """Those of the observation that it reads, in the newest plain `rows`, or else all."""
        obs = rows.obs[-_LENGTH:]
        usual, read, codec = self.play([obs]).action, set(), self.problem.observations
        extremes = torch.stack(rows.obs.aminmax(dim=0))
        for column, value in itertools.product(range(codec.width), extremes):
            changed = obs.clone()
            changed[:, column] = value[column]
            if column not in read and not self.play([obs[:1], changed]).action[1:].equal(usual):
                read.add(column)
        return read or set(range(codec.width))

    def _reset(self) -> None:
        self._state = None
        if hasattr(self.source, "reset"):
            self.source.reset()

    def _act(self, obs: np.ndarray) -> np.ndarray:
        """For one plain row. Agents and SB3 models take a batch too."""
        source, problem = self.source, self.problem
        if isinstance(source, Policy):
            chosen = source.act(torch.from_numpy(obs[None]).to(problem.device))
        elif self.recurrent:
            starts = np.full(obs.shape[:-1] or 1, self._state is None)
            chosen, self._state = source.predict(
                problem.observations.decode(obs),
                state=self._state,
                episode_start=starts,
                deterministic=True,
            )
        elif hasattr(source, "predict"):
            chosen = source.predict(problem.observations.decode(obs), deterministic=True)[0]
        else:
            chosen = source(problem.observations.decode(obs))
        action = chosen.numpy(force=True) if isinstance(chosen, Tensor) else chosen
        return np.array(action, np.float32).reshape(*obs.shape[:-1], problem.actions.width)

    @np.errstate(all="ignore")
    def _answers(self, episodes: list[Tensor]) -> list[tuple[Tensor, list[np.ndarray]]]:
        parts, failure = [], "It returned NaN or infinity."
        together = self.recurrent and any(hasattr(self.source, n) for n in ("view", "policy"))
        for _, alike in itertools.groupby(episodes, len if together else id):
            group, actions = torch.stack(list(alike), 1), []
            try:
                self._reset()
                for obs in group.numpy(force=True):
                    action = self._act(obs) if together else self._act(obs[0])[None]
                    if not np.isfinite(action).all():
                        break
                    actions.append(action)
            except Exception as error:  # an imagined observation may be one that cannot happen
                failure = f"{type(error).__name__}: {error}"
            for index, episode in enumerate(group[: len(actions)].unbind(1)):
                parts.append((episode, [action[index] for action in actions]))
        if not any(actions for _, actions in parts):
            raise InputError(
                f"The baseline must turn one observation of {self.problem.observation_space} into "
                f"one action of {self.problem.action_space}. {failure}"
            )
        return parts

    def _find_memory(self, rng: Rng) -> int:
        """None if it acts alike from a reset. One step if that makes it linear, as a PI loop is."""
        problem = self.problem
        rows = self.play(_imagined(problem, None, _CHECKS * 2, _LENGTH, rng))
        again = self.play(list(rows.obs.flip(0)[:, None])).action.flip(0)
        span = problem.actions.high - problem.actions.low
        alike = len(again) == len(rows) and ((again - rows.action).abs() <= EXACT * span).all()
        inside = (rows.action > problem.actions.low) & (rows.action < problem.actions.high)
        resets = hasattr(self.source, "reset")
        if alike and (inside.any() or problem.actions.finite or not resets):
            return 0
        if not (resets or self._state is not None):
            raise InputError(
                "The baseline gave two different actions for one observation. If it has a memory, "
                "such as an integrator, make it an object with a reset() method. If it is random, "
                "give its usual action."
            )
        if window := getattr(getattr(self.source, "view", None), "window", None):
            return max(window.past_observations, window.past_actions, 1)
        short = problem.through(Window(problem.observations, problem.actions, 1, 1))
        return 1 if BaselineCopy(short, 1, rows).linear else 2


class BaselineCopy(Policy, nn.Module):
    """Acts on states as the controller did in `rows`, which are plain.

    A controller with a memory is copied as a function of the last steps. So the copy of a PI loop
    is its velocity form, which takes over from any action with no bump and no wind-up.
    """

    def __init__(self, problem: Problem, memory: int, rows: Transitions) -> None:
        super().__init__()
        self.problem, self.memory, self.linear = problem, memory, False
        actions, states = problem.actions, self._states(rows)
        self.middle = (actions.low + actions.high) / 2
        self.radius = (actions.high - actions.low) / 2
        self.ends = torch.full_like(states[0], math.inf)
        self.past, self.ages = torch.zeros(0), torch.zeros(0)
        if memory and (window := problem.window) and not window.finite:
            changes, sent = window.places(memory)
            self.past = torch.tensor([*changes, *sent], device=problem.device)
            self.ages = (torch.arange(memory, device=problem.device) + 0.5) / window.length
            if not actions.finite:
                self.ends[sent] = (1 - 1e-5) * self.radius.repeat(memory)
        inputs = self._inputs(states)
        self.surrogate = Surrogate(inputs, actions.feature_width)
        if not actions.finite:
            targets = self._targets(rows)
            free = ~self._saturated(states) & (rows.step[:, None] < EARLY_STEPS + memory)
            usable = free & (targets.abs() < 1) if memory else targets.abs() < 1
            self.surrogate.fit_linear(inputs, targets, usable)
            wrong = (self.surrogate(inputs).clamp(-1, 1) - targets).abs() > EXACT
            odd = wrong[usable].float().mean() > _CLAMPED if memory else wrong.any()
            self.linear = bool(usable.any()) and not odd

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        actions, surrogate = self.problem.actions, self.surrogate
        share = self._saturated(obs) if self.memory and self.linear and surrogate.network else None
        outputs = surrogate.forward(self._inputs(obs), share)
        if actions.finite:
            each = outputs.split_with_sizes(actions.sizes, -1)
            return torch.stack([scores.argmax(-1) for scores in each], -1) + actions.low
        return torch.addcmul(self.middle, outputs, self.radius).clamp(actions.low, actions.high)

    def error(self, rows: Transitions) -> float:
        """The mean error as a share of the range, or the share of discrete actions that differ."""
        error = (self.act(self._states(rows)) - rows.action).abs()
        if self.problem.actions.finite:
            return float(error.any(-1).float().mean())
        return float((error / (2 * self.radius).clamp(min=1e-30)).mean())

    def refine(self, rows: Transitions, updates: int, rng: Rng) -> None:
        """Fit a network to what the linear map misses, if anything."""
        states, actions = self._states(rows), self.problem.actions
        if actions.finite:
            inputs, targets = self._inputs(states), actions.features(rows.action)
            self.surrogate.fit_network(inputs, targets, self._surprise, updates, rng)
        elif not self.linear or (self.memory and self.error(rows) > EXACT / 10):
            # What a linear controller does after it saturates depends on its anti-windup.
            used = self._saturated(states)[:, 0] | (not self.linear)
            if used.any():
                inputs, targets = self._inputs(states)[used], self._targets(rows)[used]
                updates = updates // 4 if self.linear else updates
                self.surrogate.fit_network(inputs, targets, saturating_error, updates, rng)

    def _surprise(self, outputs: Tensor, targets: Tensor) -> Tensor:
        each = outputs.split_with_sizes(self.problem.actions.sizes, -1)
        return -(torch.cat([part.log_softmax(-1) for part in each], -1) * targets).sum(-1).mean()

    def _states(self, rows: Transitions) -> Tensor:
        return self.problem.window.states(rows) if self.memory and self.problem.window else rows.obs

    def _targets(self, rows: Transitions) -> Tensor:
        targets = (rows.action - self.middle) / self.radius.clamp(min=1e-30)
        return targets.where(targets.abs() < 1 - 1e-5, targets.sign())

    def _inputs(self, state: Tensor) -> Tensor:
        codec, window = self.problem.plain.observations, self.problem.window
        if self.memory and window and window.finite:
            return self.problem.observations.features(state)
        obs = state[:, : codec.width] if window else state
        if codec.categorical:  # an imagined one may lie between two
            obs = codec.features(obs.round().where(codec.low.new_tensor(codec.sizes) > 0, obs))
        if not self.memory:
            return obs
        # Until the window has filled, each step has a map of its own.
        young = (state[:, -1:] < self.ages).to(state.dtype)
        inputs = torch.cat([obs, state.index_select(1, self.past)], -1)
        return torch.cat([inputs, young, (young[:, :, None] * inputs[:, None]).flatten(1)], -1)

    def _saturated(self, state: Tensor) -> Tensor:
        """Whether a remembered action was at an end of its range: [B, 1]."""
        return (state.abs() > self.ends).any(-1, keepdim=True)


class BaselineTable(Policy):
    """The controller's action in every state of a finite problem."""

    def __init__(self, problem: Problem, table: Tensor) -> None:
        self.observations, self.table = problem.plain.observations, table

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        return self.table[self.observations.index(obs[:, : self.observations.width])]


BASELINES = BaselineCopy, BaselineTable, Borrowed, Carrier


class Copier:
    """Keeps a copy of the controller true, around the real states so far.

    Attributes:
        copy: It can take over in any state.
        alone: The truest copy for whole episodes.
        error: That one's, as a share of the action's range or of the discrete actions.

    Args:
        acts_first: Whether the copy may act before there is any data, in the controller's place.
    """

    transient = ("controller",)  # the user keeps it

    def __init__(self, problem: Problem, controller: Controller, acts_first: bool) -> None:
        self.problem, self.controller = problem, controller
        self.rows, self.error, self.copy_error, codec = 0, 0.0, 0.0, problem.plain.observations
        borrowed = controller.borrowed
        if borrowed and not controller.memory and isinstance(borrowed.policy, nn.Module):
            self.copy: Policy = borrowed  # one network, so fast enough to imagine
            self.alone: Policy = borrowed
        elif not controller.memory and 0 < codec.count <= _MOST_TABLE_STATES:
            played = controller.play(list(codec.all_rows()[:, None]))
            table = problem.actions.low.repeat(codec.count, 1)
            table[codec.index(played.obs)] = played.action
            self.copy = self.alone = BaselineTable(problem, table)
        else:
            self._fit(None, 1 if acts_first else _ROUGH, derive_rng(0, device=problem.device))

    def update(self, real: Transitions, rng: Rng) -> None:
        """Fit it anew if it errs more than it did, or errs at all and the data has doubled."""
        if not isinstance(self.copy, BaselineCopy):
            return
        error = self.copy.error(self._played(real[-_CHECKS:], _CHECKS, rng))
        outgrown = len(real) >= 2 * self.rows
        if not self.rows or (
            error > EXACT / 10 and (outgrown or error > 3 * self.copy_error + EXACT)
        ):
            self.rows = len(real)
            self._fit(real, 1, rng)

    def require_trusted(self) -> None:
        """Refuse to send out a copy that no real state has guided, unless it is sure to be true."""
        codec, copy = self.problem.plain.observations, self.copy
        if (
            self.rows
            or self.controller.borrowed
            or not isinstance(copy, BaselineCopy)
            or copy.linear
        ):
            return
        if self.copy_error > _POOR or not ((codec.high - codec.low) < _BOUNDLESS).all():
            raise InputError(
                "The baseline is not linear, so copying it needs real observations, or tight "
                "bounds on them. Run the controller itself for a first batch, best with a small "
                "dither, and `tell` that log before the first `ask`."
            )

    def _fit(self, real: Transitions | None, effort: float, rng: Rng) -> None:
        rows = self._played(real, int(effort * _QUERIES), rng)
        self.copy = copy = BaselineCopy(self.problem, self.controller.memory, rows)
        copy.refine(rows, int(effort * _UPDATES), rng)
        self.error = self.copy_error = copy.error(self._played(real, _CHECKS, rng))
        self.alone, actions = copy, self.problem.actions
        if borrowed := self.controller.borrowed:
            self.alone = BorrowedWithMemory(borrowed, copy) if borrowed.view.window else borrowed
            self.error = 0.0
        elif self.controller.memory and not actions.finite:
            loop = PID(actions, rows[rows.step < 2 * _LENGTH], copy)
            if loop.error <= max(copy.error(rows), EXACT / 10):
                self.alone, self.error = loop, loop.error

    def _played(self, real: Transitions | None, n: int, rng: Rng) -> Transitions:
        plain, memory = self.problem.plain, self.controller.memory
        if real is not None:
            width = plain.observations.width
            real = replace(real, obs=real.obs[:, :width], next_obs=real.next_obs[:, :width])
        episodes = _imagined(plain, real, n, _LENGTH if memory else 1, rng)
        if real is not None:
            latest = real[-n // 4 :]
            episodes += latest.obs.tensor_split((~latest.follows()).nonzero()[1:, 0].cpu())
        return self.controller.play(episodes)


def _imagined(
    problem: Problem, real: Transitions | None, n: int, length: int, rng: Rng
) -> list[Tensor]:
    """About `n` observations, in random walks: near the `real` ones, and all over the space."""
    codec, count = problem.observations, n // length
    bounded = (codec.high - codec.low) < _BOUNDLESS
    scales = 10 ** (5 * uniform((count, 1), rng) - 2)
    starts = codec.sample((count,), rng).where(bounded, scales * normal((count, codec.width), rng))
    pace = 0.01 * (codec.high - codec.low).where(bounded, scales)
    if real is not None:
        seen = real.obs[integers(len(real), (count,), rng)]
        spread = moments(torch.cat([real.obs, real.next_obs]))[1]
        spread = spread.where(spread > 0, 0.01 * seen.abs().amax(0).clamp(min=1))
        if len(first := real.obs[real.step == 0]):  # every episode passes through these
            seen[: count // 5] = first[integers(len(first), (count // 5,), rng)]
        # Some columns keep their real value, since it may lie exactly on a switch, as 0 often does.
        moved = normal(seen.shape, rng) * (uniform(seen.shape, rng) < 0.75)
        near = seen + spread * 10 ** (2 * uniform((count, 1), rng) - 1) * moved
        anywhere = max(0.4, 1 - len(real) / _TELLING_ROWS)
        starts = starts.where(bounded & (uniform((count, 1), rng) < anywhere), near)
        pace = moments(real.next_obs - real.obs)[1].maximum(0.05 * spread)
    moves = normal((length, *starts.shape), rng) + normal(starts.shape, rng)
    moves[0] = 0
    walks = starts + (pace * moves * uniform((count, 1), rng) ** 2).cumsum(0)
    walks[..., codec.categorical] = codec.sample((length, count), rng)[..., codec.categorical]
    return list(walks.clamp(codec.low, codec.high).unbind(1))


def _takes_state(predict: Any) -> bool:
    return {"state", "episode_start"} <= inspect.signature(predict).parameters.keys()
