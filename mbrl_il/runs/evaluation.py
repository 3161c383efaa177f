"""Scores the deterministic policy on the real system, apart from the training data."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from mbrl_il.core import Metrics, Policy, Problem
from mbrl_il.errors import EnvError, InputError, MbrlError
from mbrl_il.randomness import borrowed_globals, derive_rng

FIRST_SEED = 10_000
_FIRST_EPISODES, _MOST_EPISODES, _MOST_FINITE_EPISODES = 10, 20, 320
_MOST_COPIES = 20
_STANDARD_ERRORS = 2


class Evaluator:
    """Plays episode i from reset seed 10000 + i, for at most `limit` steps.

    With `copies`, episodes run side by side on copies of `env`, which itself is left alone.
    """

    def __init__(self, env: gym.Env, problem: Problem, limit: int, *, copies: bool = False) -> None:
        self.problem, self.limit, self.copies = problem, limit, copies
        self.envs = [copy.deepcopy(env) if copies else env]
        self.steps = 0
        self.last: dict[str, Any] = {}  # the last score, and the states and actions behind it

    @torch.no_grad()
    def score(self, policy: Policy, episodes: int | None, best: float = -math.inf) -> Metrics:
        """The mean return. With `episodes` None, play only while more episodes could matter."""
        act = _Actor(policy, self.problem)
        if not episodes and self.last and act(self.last["states"]).tolist() == self.last["actions"]:
            return self.last["score"]  # the same episodes would be played again
        played = self._play(act, range(episodes or _FIRST_EPISODES))
        most = episodes or (_MOST_FINITE_EPISODES if self.problem.pairs else _MOST_EPISODES)
        while len(played) < most and _undecided(played, best):
            played += self._play(act, range(len(played), 2 * len(played)))
        returns, lengths = np.array(played).T
        score = {
            "eval/return": float(returns.mean()),
            "eval/return_std": float(returns.std()),
            "eval/length": float(lengths.mean()),
            "eval/episodes": len(played),
        }
        if act.memory:
            actions = np.array([action for (action,) in act.memory.values()]).tolist()
            self.last = {"states": list(act.memory), "actions": actions, "score": score}
        return score

    def _play(self, act: "_Actor", episodes: range) -> list[tuple[float, int]]:
        """The return and the length of each episode."""
        # A remembered action costs nothing, so numbered states gain nothing from copies.
        remember = isinstance(self.problem.observation_space, gym.spaces.Discrete)
        width = min(len(episodes), _MOST_COPIES) if self.copies and not remember else 1
        self.envs += [copy.deepcopy(self.envs[0]) for _ in range(width - len(self.envs))]
        played = []
        with borrowed_globals(derive_rng(FIRST_SEED, episodes.start)):
            for first in range(0, len(episodes), width):
                group = episodes[first : first + width]
                played += self._play_together(act.remembered if remember else act, group)
        return played

    def _play_together(self, act: Callable, episodes: range) -> list[tuple[float, int]]:
        live = list(range(len(episodes)))
        returns, lengths = [0.0] * len(live), [0] * len(live)
        try:
            obs = [self.envs[i].reset(seed=FIRST_SEED + episodes[i])[0] for i in live]
            while live:
                stepping, live, obs = zip(live, act(obs), strict=True), [], []
                for i, action in stepping:
                    seen, reward, terminated, truncated, _ = self.envs[i].step(action)
                    self.steps += 1
                    returns[i] += reward if type(reward) in (int, float) else _number(reward)
                    lengths[i] += 1
                    if not (terminated or truncated or lengths[i] >= self.limit):
                        live.append(i)
                        obs.append(seen)
        except MbrlError:
            raise
        except Exception as error:
            raise EnvError(f"Evaluation stopped on {type(error).__name__}: {error}") from error
        if not math.isfinite(sum(returns)):
            raise EnvError("In evaluation, the env returned NaN or infinity as the reward.")
        return list(zip(returns, lengths, strict=True))


def can_copy(source: Any, env: gym.Env) -> bool:
    """Only Gymnasium's own simulators, made by us, are known to have no system behind them."""
    entry_point = env.spec.entry_point if isinstance(source, str) and env.spec else None
    return str(entry_point).startswith("gymnasium.envs.") and env.render_mode is None


class _Actor:
    """A policy in the env's own terms, from a list of observations to their actions."""

    def __init__(self, policy: Policy, problem: Problem) -> None:
        self.policy, self.problem = policy, problem
        self.memory: dict[int, Sequence] = {}

    def __call__(self, observations: list) -> np.ndarray:
        rows = np.array([self.problem.observations.encode(obs) for obs in observations])
        if not np.isfinite(rows).all():
            raise EnvError("In evaluation, the env returned NaN or infinity in an observation.")
        actions = self.policy.act(torch.from_numpy(rows).to(self.problem.device)).numpy(force=True)
        if not np.isfinite(actions).all():
            raise InputError("The policy chose NaN or infinity, which was not sent to the env.")
        return self.problem.actions.decode(actions)

    def remembered(self, observations: list) -> Sequence:
        state = int(observations[0])
        if state not in self.memory:
            self.memory[state] = list(self(observations))
        return self.memory[state]


def _number(reward: Any) -> float:
    return np.asarray(reward, dtype=float).item()


def _undecided(played: list[tuple[float, int]], best: float) -> bool:
    """Whether the episodes differ from each other, and their mean could reach `best`."""
    returns = np.array(played)[:, 0]
    error = returns.std(ddof=1) / math.sqrt(len(returns))
    return len(set(played)) > 1 and returns.mean() + _STANDARD_ERRORS * error >= best
