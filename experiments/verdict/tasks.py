"""The tasks, the half that is held out, and the marks. All were fixed before the first run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np

from envs.rigs import Carriage, Heater, Tanks
from envs.sensors import LoadedPlant, Market, Sensors
from envs.workshop import Damper, Puck
from mbrl_il import Agent
from mbrl_il.simulators import ActionDelay

SOLVED, FAR = 0.9, 0.5  # shares of the way from `poor` to `good`
_FIRST_START = 10**6


@dataclass(frozen=True)
class Task:
    make: Callable[[], gym.Env]
    steps: int
    few_steps: int
    poor: float  # the return of random or idle play, whichever is higher
    good: float  # of a controller written from the true equations, or the task's usual mark
    hide: Callable[[gym.Env], gym.Env] | None = None  # makes part of the state hidden
    episodes: int = 20

    def progress(self, agent: Agent, env: Callable[[], gym.Env]) -> float:
        """The share of the way from `poor` to `good`, on starts that no run has seen."""
        envs = [env() for _ in range(self.episodes)]
        obs = [each.reset(seed=_FIRST_START + i)[0] for i, each in enumerate(envs)]
        total, state, going = 0.0, None, set(range(self.episodes))
        while going:
            actions, state = agent.predict(np.array(obs), state, episode_start=state is None)
            for i in sorted(going):
                obs[i], reward, ended, cut, _ = envs[i].step(actions[i])
                total += float(reward)
                going -= {i} if ended or cut else set()
        return (total / self.episodes - self.poor) / (self.good - self.poor)


def _gym(name: str, **options: int) -> Callable[[], gym.Env]:
    return partial(gym.make, name, disable_env_checker=True, **options)


def _lake() -> gym.Env:
    """The wrapper hides the table, so the verdict has only estimates."""
    return gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), float)


def _only(*columns: int) -> Callable[[gym.Env], gym.Env]:
    return partial(Sensors, columns=columns)


def _late(steps: int) -> Callable[[gym.Env], gym.Env]:
    return partial(ActionDelay, steps=steps)


TUNING = {
    "Pendulum": Task(_gym("Pendulum-v1"), 700, 100, -1161, -150, _only(0, 1)),
    "CartPole": Task(_gym("CartPole-v1"), 700, 50, 22, 500, _only(0, 2), 10),
    "MountainCar": Task(_gym("MountainCarContinuous-v0"), 1200, 100, 0, 90, None, 5),
    "Heater": Task(Heater, 400, 10, -403, -98.8, _late(5)),
    "Tanks": Task(Tanks, 500, 30, -4.54, -2.24, _late(6)),
    "Carriage": Task(Carriage, 500, 30, -38, -4.47, _late(8)),
    "FrozenLake": Task(_lake, 8000, 500, 0.014, 0.74, None, 300),
}
HELD_OUT = {
    "InvertedPendulum": Task(_gym("InvertedPendulum-v5"), 500, 40, 24, 1000, _only(0, 1), 5),
    "Acrobot": Task(_gym("Acrobot-v1"), 1200, 250, -500, -85, _only(0, 1, 2, 3), 5),
    "Puck": Task(Puck, 500, 40, -29.7, -2.49, _only(0, 1)),
    "Damper": Task(Damper, 600, 40, -9.8, -1.08, _late(4)),
    "LoadedPlant": Task(LoadedPlant, 700, 50, -24.6, -0.17, _late(4)),
    "Market": Task(Market, 400, 10, 0, 24.3),
    "CliffWalking": Task(_gym("CliffWalking-v1", max_episode_steps=100), 3000, 200, -100, -13),
}
TASKS = TUNING | HELD_OUT
