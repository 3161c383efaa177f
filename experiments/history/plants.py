"""The study's plants, the logs that their controllers write, and each one's true return."""

from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import torch

from envs.plants import Cascade, Oven, Reactor
from envs.rigs import Carriage
from experiments import limits
from mbrl_il import Transitions

ROWS, EPISODES = 2000, 50  # of a log, and of the test of a policy
STYLES = ("deterministic", "dithered", "hand")
_DITHER = 0.1  # a deviation, as a share of the action's range
_ATTENTION, _SLOPPINESS, _NOTCH = 0.25, 0.05, 0.05


def creep(obs: np.ndarray) -> np.ndarray:
    """A sluggish P loop that parks the carriage short of its best place."""
    return np.clip([0.6 * (0.35 - obs[0])], -1, 1)


# Each env, and what makes its controller. The last three were kept out of tuning.
PLANTS: dict[str, tuple[Callable[[], gym.Env], Callable[[], Callable]]] = {
    "Reactor": (Reactor, Reactor.baseline),
    "Cascade": (Cascade, Cascade.baseline),
    "Pendulum": limits.TASKS["Pendulum"],
    "Oven": (Oven, Oven.baseline),
    "Heater": limits.TASKS["Heater"],
    "Carriage": (Carriage, lambda: creep),
}


class Writer:
    """The controller of one episode, as it is run in each style.

    An operator looks up on one step in four, sets the notch nearest to about what the controller
    would send, and holds it.
    """

    def __init__(self, plant: str, style: str, space: gym.Space, rng: np.random.Generator) -> None:
        assert isinstance(space, gym.spaces.Box)
        self.controller, self.style, self.rng = PLANTS[plant][1](), style, rng
        self.low, self.span = space.low, space.high - space.low
        self.held: np.ndarray | None = None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        share = (self.controller(obs) - self.low) / self.span
        if self.style == "dithered":
            share = share + self.rng.normal(0, _DITHER, share.shape)
        elif self.style == "hand":
            if self.held is None or self.rng.random() < _ATTENTION:
                rough = share + self.rng.normal(0, _SLOPPINESS, share.shape)
                self.held = (rough / _NOTCH).round() * _NOTCH
            share = self.held
        return (self.low + self.span * share.clip(0, 1)).astype(np.float32)


def log(plant: str, style: str, seed: int) -> Transitions:
    """Steps in order. As in plant history, no row is marked as a reset."""
    env, rng, obs = PLANTS[plant][0](), np.random.default_rng(seed), None
    steps: list[tuple] = []
    while len(steps) < ROWS:
        if obs is None:
            obs = env.reset(seed=int(rng.integers(10**6)))[0]
            writer = Writer(plant, style, env.action_space, rng)
        after, reward, ended, cut, _ = env.step(action := writer(obs))
        steps.append((obs, action, np.float32(reward), after, bool(ended), np.float32(1), cut))
        obs = None if ended or cut else after
    columns = [torch.from_numpy(np.array(column)) for column in zip(*steps, strict=True)]
    return Transitions(*columns)  # type: ignore[arg-type]


def true_return(plant: str, act: Callable) -> float:
    """On the same fresh starts for every policy. `act` is as `limits.play` takes it."""
    return float(np.mean(limits.play(PLANTS[plant][0], act, EPISODES)["returns"]))


def logged_return(plant: str, style: str) -> float:
    """That of the controller as it wrote the logs, with its dither or its operator."""
    make, rng = PLANTS[plant][0], np.random.default_rng(0)
    writer = partial(Writer, plant, style, make().action_space, rng)
    return float(np.mean(limits.play_baseline(make, writer, EPISODES)["returns"]))
