"""Pendulum-v1 behind other wiring, which should not change how fast it is learned."""

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformAction, TransformObservation

_ENV = "Pendulum-v1"


def spare_actuator() -> gym.Env:
    """A second actuator is connected to nothing."""
    return TransformAction(gym.make(_ENV), lambda both: both[:1], gym.spaces.Box(-2, 2, (2,)))


def constant_column() -> gym.Env:
    """A fourth sensor always reads 5."""
    space = gym.spaces.Box(-8, 8, (4,))
    return TransformObservation(gym.make(_ENV), lambda obs: np.append(obs, np.float32(5)), space)


def encoder() -> gym.Env:
    """It shows the angle itself, which jumps from π to −π at the bottom, and the speed."""
    return TransformObservation(
        gym.make(_ENV),
        lambda obs: np.array([np.arctan2(obs[1], obs[0]), obs[2]]),
        gym.spaces.Box(-np.inf, np.inf, (2,)),
    )
