"""The protocol: the tasks, their marks, and a clock that stops for evaluation."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from envs import rewired
from envs.sensors import imperfect
from experiments.benchmark import plants

FIRST_RESET_SEED = 10_000
EPISODES = 20
FRESH_STARTS = 100

Predict = Callable[[Any, Any, np.ndarray], tuple[Any, Any]]  # as SB3's recurrent policies


@dataclass(frozen=True)
class Task:
    mark: float  # the mean return that counts as solved
    target: int  # real steps that we aim to need, at most
    budget: int  # real steps that we are given
    every: int = 0  # real steps between evaluations, at least
    confirmed: bool = False  # whether the mark must hold on fresh starts too
    rig: dict[str, Any] | None = None  # options of `imperfect`, if the name is not an env's
    make: Callable[[], gym.Env] | None = None  # or else a function that makes the env
    score: str | None = None  # a key of an episode's last `info`, to count in its return's place


def _rig(mark: float, target: int, **rig: Any) -> Task:
    return Task(mark, target, 2 * target, target // 20, confirmed=True, rig=rig)


SUITES = {
    "control": {
        "Pendulum-v1": Task(-200, 400, 1200, confirmed=True),
        "CartPole-v1": Task(475, 400, 1200, confirmed=True),
        "Acrobot-v1": Task(-100, 1000, 3000, confirmed=True),
        "InvertedPendulum-v5": Task(950, 500, 1500, confirmed=True),
    },
    "rewired": {
        "spare-actuator": Task(-200, 400, 1200, confirmed=True, make=rewired.spare_actuator),
        "constant-column": Task(-200, 400, 1200, confirmed=True, make=rewired.constant_column),
        "encoder": Task(-200, 400, 1200, confirmed=True, make=rewired.encoder),
    },
    "sparse": {"MountainCar-v0": Task(-120, 10_000, 10_000)},
    "locomotion": {
        "HalfCheetah-v5": Task(5000, 20_000, 20_000, 2000),
        "Hopper-v5": Task(2500, 20_000, 20_000, 1000),
        "Walker2d-v5": Task(2500, 35_000, 35_000, 2000),
    },
    # Tune nothing on these.
    "unseen": {
        "MountainCarContinuous-v0": Task(90, 5000, 5000),
        "Pusher-v5": Task(-35, 10_000, 10_000, 500),
        "LunarLanderContinuous-v3": Task(200, 20_000, 20_000, 500),
        "Swimmer-v5": Task(100, 20_000, 20_000, 2000),
        "BipedalWalker-v3": Task(200, 20_000, 20_000, 2000),
    },
    # The marks are Gymnasium's own reward thresholds, but for Ant's.
    "other": {
        "LunarLander-v3": Task(200, 20_000, 20_000, 500),
        "Ant-v5": Task(2000, 20_000, 20_000, 2000),
        "InvertedDoublePendulum-v5": Task(9100, 5000, 5000, 250),
        "Reacher-v5": Task(-3.75, 5000, 5000, 250),
    },
    # The first two marks are the returns of classical controllers, which `plants` measures.
    "plants": {
        "inventory": Task(373, 3000, 3000, 500, make=plants.inventory),
        "motor": Task(-2.7, 5000, 5000, 500, make=plants.motor),
        "reach": Task(0.95, 1000, 1000, 100, make=plants.reach, score="is_success"),
    },
    "sensors": {
        "angle-only": _rig(-200, 800, columns=[0, 1]),
        "positions-only": _rig(475, 1000, env="CartPole-v1", columns=[0, 2]),
        "late-actions": _rig(-220, 1000, delay=3),
        "late-noisy-angle": _rig(-230, 1500, columns=[0, 1], delay=2, noise=0.02),
        "noise-channels": _rig(-200, 800, useless=40),
        "drift-channels": _rig(-200, 800, useless=40, drift=0.995),
        "hopper-positions": _rig(1500, 20_000, env="Hopper-v5", columns=range(5)),
    },
    # Tune nothing on these either.
    "other-sensors": {
        "slow-sensors": _rig(-220, 1000, lag=0.7),
        "lost-readings": _rig(-220, 1000, dropout=0.3),
        "very-late-actions": _rig(-300, 1500, delay=8),
        "angle-among-noise": _rig(-200, 1000, columns=[0, 1], useless=20),
        "noisy-cartpole": _rig(475, 1000, env="CartPole-v1", noise=0.05),
        "cartpole-among-drift": _rig(475, 1000, env="CartPole-v1", useless=40, drift=0.995),
        "acrobot-angles": _rig(-110, 1500, env="Acrobot-v1", columns=range(4)),
    },
}
TASKS = {name: task for suite in SUITES.values() for name, task in suite.items()}


class Race:
    """One method on one task. It is over at the mark, or after `seconds` of training.

    The clock is the process's CPU time, and every method runs on one thread. The first policy to
    pass on the usual starts was chosen by them, so fresh ones, drawn from `seed`, confirm it.
    """

    def __init__(
        self,
        name: str,
        seconds: float = math.inf,
        seed: int = 0,
        wrap: Callable[[gym.Env], gym.Env] = lambda env: env,
    ) -> None:
        self.name, self.task, self.limit, self.wrap = name, TASKS[name], seconds, wrap
        self.fresh = np.random.default_rng(seed)
        self.envs = [self.make() for _ in range(EPISODES)]
        self.curve: list[tuple[int, float, float]] = []  # real steps, seconds, mean return
        self._idle = time.process_time()

    def make(self) -> gym.Env:
        if self.task.make:
            return self.wrap(self.task.make())
        return self.wrap(imperfect(**self.task.rig) if self.task.rig else gym.make(self.name))

    @property
    def source(self) -> Any:
        """The env, as `train` takes it."""
        return self.make if self.task.rig or self.task.make else self.name

    @property
    def seconds(self) -> float:
        return time.process_time() - self._idle

    @property
    def solved(self) -> bool:
        return bool(self.curve) and self.curve[-1][2] >= self.task.mark

    def over(self, steps: int, predict: Predict, every: int = 0) -> bool:
        """Evaluate if it is due, and say whether to stop."""
        seconds, last = self.seconds, self.curve[-1][0] if self.curve else 0
        final = seconds >= self.limit or steps == self.task.budget
        if final or steps - last >= max(every, self.task.every):
            self.curve.append((steps, seconds, self.evaluate(predict)))
            self._idle = time.process_time() - seconds
        return self.solved or seconds >= self.limit

    def evaluate(self, predict: Predict) -> float:
        score = self._mean_return(predict, range(FIRST_RESET_SEED, FIRST_RESET_SEED + EPISODES))
        if score < self.task.mark or not self.task.confirmed:
            return score
        groups = self.fresh.integers(2**31, size=(FRESH_STARTS // EPISODES, EPISODES))
        return float(np.mean([self._mean_return(predict, seeds) for seeds in groups.tolist()]))

    def _mean_return(self, predict: Predict, seeds: Iterable[int]) -> float:
        return mean_return(self.envs, predict, seeds, self.task.score)


def mean_return(
    envs: list[gym.Env], predict: Predict, seeds: Iterable[int], score: str | None = None
) -> float:
    """Of one episode in each of `envs`. `score` is as in `Task`."""
    space, n = envs[0].observation_space, len(envs)
    obs = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    state, live, total = None, np.ones(n, bool), 0.0
    while live.any():
        batch: Any = create_empty_array(space, n)
        actions, state = predict(concatenate(space, obs, batch), state, np.full(n, state is None))
        for i in np.flatnonzero(live):
            obs[i], reward, terminated, truncated, info = envs[i].step(actions[i])
            live[i] = not (terminated or truncated)
            total += float(info[score]) * (not live[i]) if score else float(reward)
    return total / n
