"""The one door to the real env: it checks, counts and records every step."""

import math
import operator
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from mbrl_il.data import Transitions
from mbrl_il.errors import EnvError, InputError
from mbrl_il.masks import any_legal, offers_choice
from mbrl_il.problem import Problem
from mbrl_il.process import as_user
from mbrl_il.randomness import derive_rng
from mbrl_il.states import is_bare, layers
from mbrl_il.systems.making import make_env
from mbrl_il.systems.masking import MaskReader
from mbrl_il.systems.signals import uninterrupted
from mbrl_il.view import View

_LARGEST = float(np.finfo(np.float32).max)
EPISODE_CAP = 1000  # for envs with no time limit of their own


def time_limit(env: gym.Env) -> int | None:
    """The limit on an episode's length that the env declares, if it does."""
    clocks = (layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit))
    return min((clock._max_episode_steps for clock in clocks), default=None)


def episode_limit(env: gym.Env) -> int:
    """The env's own time limit, or `EPISODE_CAP`."""
    return time_limit(env) or EPISODE_CAP


def is_simulator(env: gym.Env) -> bool:
    """Whether we know that no system is behind `env`: no layer of it is the user's."""
    *wrappers, core = (type(layer).__module__ for layer in layers(env))
    known = ("gymnasium.wrappers.", "stable_baselines3.", "mbrl_il.")
    return core.startswith(("gymnasium.envs.", "mbrl_il.")) and all(
        wrapper.startswith(known) for wrapper in wrappers
    )


def caller(env: gym.Env) -> Callable[..., Any]:
    """How to call the methods of `env`. Only what holds none of the user's code goes faster."""
    return operator.call if is_simulator(env) and is_bare(env) else as_user


class Guard(Protocol):
    """Has the last word on each action, and hears of each step."""

    def choose(self, state: Tensor, wish: Tensor) -> tuple[Tensor, bool]: ...

    def note(self, row: np.ndarray) -> dict[str, np.ndarray]: ...

    def review(self) -> None: ...


class System:
    """An env that speaks in rows. It takes no step past `budget`, and cuts episodes at `limit`.

    Attributes:
        obs: The state that `view` makes, as a row [1, width]; None between episodes.
        shown: The observation as the env gave it. The rows that are kept are plain too.
        mask: The flags of the legal actions now, or None if the env shows none.
        instead: Chooses for a masked action, which is never sent. It takes the arguments of
            `substitute`. By default any legal action is sent.
        keeps: Whether steps become rows. Without that, only `shown` is kept up, which is faster.
        recorder: Receives rows in the layout of `Transitions.to_matrix` as soon as they exist.
        cuts: The count of steps at each episode that a collector cut short.
        idle_resets: Those after which the state was set, so that no row shows them.
        guard: If set, it chooses what is sent in place of each action.
        before_reset: Is called with each reset's seed, while no episode is open.
    """

    def __init__(
        self,
        env: gym.Env,
        problem: Problem,
        *,
        budget: float = math.inf,
        limit: int | None = None,
        keeps: bool = True,
        recorder: Callable[..., None] | None = None,
    ) -> None:
        self.env, self.problem, self.budget, self.keeps = env, problem.plain, budget, keeps
        self.view = View(problem)
        self.episode_limit = limit or episode_limit(env)
        self.steps, self.episode_step, self._caller = 0, 0, caller(env)
        self.obs: Tensor | None = None
        self.idle_resets, self.cuts = 0, set[int]()
        self.shown: Any = None
        self.recorder = recorder
        self.guard: Guard | None = None
        self.before_reset: Callable[[int], None] = lambda seed: None
        self._obs_row = np.empty(0)
        self._rows: list[np.ndarray] = []
        self.mask: np.ndarray | None = None
        self.instead: Callable[[Tensor, Tensor, Tensor, bool], Tensor] | None = None
        self.mask_reader = MaskReader(env, problem.actions, self._caller)
        self._masks: dict[int, np.ndarray] = {}  # of the entries of `_rows` that have any
        codec = self.problem.observations
        self._discrete_ranges = [
            (column, float(codec.low[column]), float(codec.high[column]))
            for column in codec.categorical
        ]

    def reset(self, seed: int) -> Tensor:
        """Start an episode, and return its first observation."""
        self.before_reset(seed)
        obs, info = self._call("reset", 2, seed=seed)
        self._read_mask(self.mask_reader.after_reset, obs, info)
        return self._begin(obs, 0)

    def place(self, obs: Any, step: int = -1, *, mask: np.ndarray | None = None) -> Tensor:
        """Note that the env's state was set, and now shows `obs`. Without `mask`, it is asked."""
        self.mask = mask
        if mask is None:
            self._read_mask(self.mask_reader.after_setting, obs)
        return self._begin(obs, step)

    def _begin(self, obs: Any, step: int) -> Tensor:
        self.idle_resets += self.obs is not None and self.episode_step == 0
        self.obs = self.view.begin(self._observe(obs, step))
        return self.obs

    def look_through(self, view: View, taken: Transitions | None = None) -> None:
        """Make states by `view` from now on. `taken` ends with the open episode's last steps."""
        self.view = view
        if self.obs is not None and taken:
            self.obs = view.states(taken).next_obs[-1:]

    def step(self, action: Tensor, *, exploratory: bool = False, limit: float = math.inf) -> None:
        """Take one action [1, width]. The episode is also cut once it is `limit` steps long."""
        row = action.numpy(force=True).reshape(-1)
        if len(row) != self.problem.actions.width or not np.isfinite(row).all():
            raise InputError(f"The policy chose the action {row}, which was not sent to the env.")
        self.send(self.problem.actions.decode(row), exploratory=exploratory, limit=limit)

    def send(self, action: Any, *, exploratory: bool = False, limit: float = math.inf) -> float:
        """`step`, for an action in the env's own terms. Returns the reward."""
        if self.obs is None:
            raise InputError("The collector stepped between episodes: call system.reset first.")
        self._spend(1)
        if masked := self.mask is not None or self.mask_reader.last:
            action = self._legal(action, exploratory)
        if self.guard:
            wish = self.obs.new_tensor(self.problem.actions.encode(action)[None])
            chosen, overruled = self.guard.choose(self.obs, wish)
            action = self.problem.actions.decode(chosen[0].numpy(force=True))
            action = self._legal(action, exploratory) if masked else action
            exploratory |= overruled
        with uninterrupted:  # or an action would be sent, and its step neither kept nor counted
            reward = self._send(action, exploratory, limit)
        if self.guard:
            self.guard.review()
        return reward

    def substitute(self, obs: Tensor, wished: Tensor, mask: Tensor, exploratory: bool) -> Tensor:
        """`wished`, with a legal action in each row where `mask` forbids it."""
        if self.instead:
            return self.instead(obs, wished, mask, exploratory)
        rng = derive_rng(self.steps, device=self.problem.device)
        return any_legal(wished, mask, self.problem.actions, rng) if mask.any() else wished

    def legal_flags(self) -> np.ndarray | None:
        """`mask`, once it is known to leave an action."""
        if self.mask is not None and not offers_choice(self.mask, self.problem.actions):
            raise self._fault(
                f"masked every action for the observation {self.shown}, where the episode goes "
                "on. End the episode there, or leave one action legal"
            )
        return self.mask

    def _legal(self, action: Any, exploratory: bool) -> Any:
        actions, mask = self.problem.actions, self.mask
        wished = actions.encode(action)
        if mask is not None and self.mask_reader.allows(mask, wished):
            return action
        if self.legal_flags() is None:  # only this reset gave none, so the learned one applies
            mask = np.zeros(sum(actions.sizes), bool)
        assert self.obs is not None and mask is not None
        rows = (torch.from_numpy(row[None]).to(self.obs.device) for row in (wished, mask))
        chosen = self.substitute(self.obs, next(rows), next(rows), exploratory)
        return actions.decode(chosen[0].numpy(force=True))

    def _read_mask(self, read: Callable[..., np.ndarray | None], *shown: Any) -> None:
        try:
            self.mask = read(*shown)
        except InputError as error:
            self.obs = None  # no step may follow
            raise self._fault(f"gave no usable action mask. {str(error).rstrip('.')}") from error

    def _send(self, action: Any, exploratory: bool, limit: float) -> float:
        sent = np.array(action, np.float32).reshape(-1) if self.keeps else None
        obs, reward, terminated, truncated, info = self._call("step", 5, action)
        self.steps += 1
        reward, before, step = self._reward(reward), self._obs_row, self.episode_step
        truncated = not terminated and (truncated or step + 1 >= self.episode_limit)
        if step + 1 >= limit and not (terminated or truncated):
            truncated = True
            self.cuts.add(self.steps)
        if sent is None:
            self.shown, self.episode_step = obs, step + 1
        else:
            state, self.obs = self.obs, self._observe(obs, step + (step >= 0))
            if state is not None and not self.view.is_plain:
                self.obs = self.view.advance(state, state.new_tensor(sent[None]), self.obs)
            scalars = (reward, bool(terminated), 1, bool(truncated), step, exploratory)
            row = np.concatenate([before, sent, self._obs_row, scalars], dtype=np.float32)
            self._keep(row[None], None if self.mask is None else self.mask[None])
        if terminated or truncated:
            self.obs = self.mask = None
        else:
            self._read_mask(self.mask_reader.after_step, obs, info)
        return reward

    def record(self, batch: Transitions) -> None:
        """Count and keep steps that a generative model took in one batch."""
        self._spend(len(batch))
        self.steps += len(batch)
        masks = None if batch.action_mask is None else batch.action_mask.numpy(force=True)
        self._keep(batch.to_matrix().numpy(force=True), masks)

    @property
    def untaken(self) -> bool:
        return bool(self._rows)

    def take(self) -> Transitions:
        """The steps since the last call."""
        rows, masks, self._rows, self._masks = self._rows, self._masks, [], {}
        problem, matrix = self.problem, torch.from_numpy(np.concatenate(rows))
        batch = Transitions.from_matrix(matrix.to(problem.device), problem.observations.width)
        if not masks:
            return batch
        width = sum(problem.actions.sizes)
        parts = [masks.get(i, np.zeros((len(part), width), bool)) for i, part in enumerate(rows)]
        flags = torch.from_numpy(np.concatenate(parts)).to(problem.device)
        return replace(batch, action_mask=flags)

    def _observe(self, obs: Any, step: int) -> Tensor:
        self.shown, self._obs_row, self.episode_step = obs, self._encode(obs), step
        return torch.from_numpy(self._obs_row[None]).to(self.problem.device)

    def _spend(self, n: int) -> None:
        if self.steps + n > self.budget:
            raise InputError(f"The collector asked for more than the {self.budget} steps allowed.")

    def _keep(self, rows: np.ndarray, masks: np.ndarray | None) -> None:
        fields = self.guard.note(rows) if self.guard else {}
        if masks is not None:
            self._masks[len(self._rows)] = fields["action_mask"] = masks
        self._rows.append(rows)
        if self.recorder:
            self.recorder(rows, **fields)

    def _call(self, method: str, results: int, *args: Any, **kwargs: Any) -> tuple:
        try:
            result = self._caller(getattr(self.env, method), *args, **kwargs)
        except Exception as error:
            raise self._fault(f"raised {type(error).__name__} in {method}(): {error}") from error
        if not isinstance(result, tuple) or len(result) != results:
            raise self._fault(f"did not return {results} values from {method}(), as Gymnasium asks")
        return result

    def _encode(self, obs: Any) -> np.ndarray:
        try:
            row = self.problem.observations.encode(obs)
        except (ValueError, TypeError, LookupError) as error:
            raise self._fault(
                f"returned an observation that is not in its space: {error}"
            ) from None
        if not np.isfinite(row).all():
            raise self._fault(f"returned NaN or infinity in the observation {obs}")
        if row.ndim > 1 or any(
            not low <= row[column] <= high or row[column] % 1
            for column, low, high in self._discrete_ranges
        ):
            raise self._fault(f"returned {obs}, which is not in {self.problem.observation_space}")
        return row

    def _reward(self, reward: Any) -> float:
        try:
            number = reward if type(reward) is float else np.asarray(reward, dtype=float).item()
        except (TypeError, ValueError):
            raise self._fault(f"returned the reward {reward!r}, which is not one number") from None
        if not math.isfinite(number):
            raise self._fault(f"returned NaN or infinity as the reward ({reward})")
        return max(-_LARGEST, min(number, _LARGEST))

    def _fault(self, what: str) -> EnvError:
        return EnvError(f"After {self.steps} steps, the env {what}.")


class HeldEnv:
    """The env of a run, which it closes however the run ends.

    The user's own instance stays open for them, unless a real system was cut short.
    """

    def __init__(self, source: Any, kwargs: dict | None, real: bool | None) -> None:
        self.env = make_env(source, kwargs)
        self.real = not is_simulator(self.env) if real is None else real
        self._made, self._closed = self.env is not source, False
        if self._made:  # also if the run is dropped, or the program ends
            self._finalise = weakref.finalize(self, _close, self.env)

    def release(self) -> gym.Env:
        """Hand an env that was made here to another holder, which then closes it."""
        self._finalise.detach()
        return self.env

    def close(self, *, cut_short: bool = False) -> None:
        if self._made:
            self._finalise()
        elif self.real and not self._closed and (cut_short or uninterrupted.raised):
            self._closed = True
            _close(self.env)


def _close(env: gym.Env) -> None:
    with uninterrupted.patiently():  # it may be ramping the rig down
        as_user(env.close)
