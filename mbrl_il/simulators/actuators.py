"""Imperfect actuators: noise and delay."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

from mbrl_il.errors import InputError
from mbrl_il.policies import UniformPolicy
from mbrl_il.spaces import action_codec
from mbrl_il.states import StateAccess

MAX_DELAY = 100


class ActionNoise(gym.ActionWrapper):
    """Disturbs each action, with noise from the env's own generator, which `reset` seeds.

    Args:
        scale: For a Box, the noise's deviation as a share of half the range. For discrete
            actions, the probability that a uniform action takes the chosen one's place.
    """

    def __init__(self, env: gym.Env, scale: float) -> None:
        super().__init__(env)
        if not 0 <= scale <= 1:
            raise InputError(f"action_noise must be between 0 and 1, not {scale}.")
        self.scale, self.codec = scale, action_codec(env.action_space)
        self.low, self.high = self.codec.low.numpy(), self.codec.high.numpy()

    def action(self, action: Any) -> Any:
        rng, codec = self.np_random, self.codec
        if codec.finite:
            swapped = rng.random() < self.scale
            return codec.decode(self.low + rng.integers(codec.sizes)) if swapped else action
        noise = self.scale * (self.high - self.low) / 2 * rng.standard_normal(codec.width)
        return codec.decode((codec.encode(action) + noise).clip(self.low, self.high))


class ActionDelay(gym.Wrapper):
    """Applies each action `steps` steps late. Until then it applies `idle`.

    Args:
        idle: By default the middle of the action space.
    """

    def __init__(self, env: gym.Env, steps: int, idle: Any = None) -> None:
        super().__init__(env)
        if steps not in range(MAX_DELAY + 1):
            raise InputError(f"action_delay must be 0 to {MAX_DELAY} whole steps, not {steps}.")
        codec = action_codec(env.action_space)
        middle = codec.decode(UniformPolicy(codec).act(codec.low[None])[0].numpy())
        self.steps, self.idle = int(steps), middle if idle is None else idle
        self.recall([])

    def recall(self, actions: list) -> None:
        """Act as if `actions`, oldest first, were all that the episode has seen so far."""
        padded = [self.idle] * self.steps + actions
        self.memory = deque(padded[len(padded) - self.steps :])

    def save_state(self) -> Any:
        return list(self.memory), StateAccess(self.env).save()

    def restore_state(self, state: Any) -> None:
        self.recall(state[0])
        StateAccess(self.env).restore(state[1])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.recall([])
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple:
        self.memory.append(np.array(action)[()])  # a copy, as callers may reuse their array
        return self.env.step(self.memory.popleft())
