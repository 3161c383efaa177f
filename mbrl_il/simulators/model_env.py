"""A model as a simulator that can be stepped, or asked about states with a window."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
from torch import Tensor

from mbrl_il.core import Model, Outcomes
from mbrl_il.randomness import Rng, derive_rng, draw_seed, uniform
from mbrl_il.view import View
from mbrl_il.window import Window


class ModelEnv(gym.Env):
    """A model of the states of `view`, as an env whose episodes begin at the plain `starts`."""

    def __init__(self, model: Model, view: View, starts: Tensor) -> None:
        self.model, self.view, self.problem, self.starts = model, view, view.problem.plain, starts
        self.observation_space = self.problem.observation_space
        self.action_space = self.problem.action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self.rng = derive_rng(seed or 0, device=self.problem.device)
        self.obs = self.view.begin(self.starts[draw_seed(self.rng) % len(self.starts)][None])
        return self._shown(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        chosen = self.obs.new_tensor(self.problem.actions.encode(action))[None]
        step = self.model.sample(self.obs, chosen, self.rng)
        self.obs, ended = step.next_obs, bool(uniform((1,), self.rng) >= step.continues)
        return self._shown(), float(step.reward), ended, False, {}

    def _shown(self) -> Any:
        codec = self.problem.observations
        return codec.decode(self.obs[0, : codec.width].numpy(force=True))


class Windowed(Model):
    """A model of plain observations, as one of the states of `window`."""

    def __init__(self, model: Model, window: Window) -> None:
        self.model, self.window = model, window

    def predict(self, obs: Tensor, action: Tensor, rng: Rng, **options: Any) -> Outcomes:
        plain = obs[:, : self.window.observations.width]
        outcomes = self.model.predict(plain, action, rng, **options)
        reached = self.window.advance(obs[:, None], action[:, None], outcomes.next_obs)
        return replace(outcomes, next_obs=reached)
