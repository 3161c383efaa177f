"""A model as a batched Stable-Baselines3 env."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn
from torch import Tensor

from mbrl_il.core import Model, Problem
from mbrl_il.networks import Inputs
from mbrl_il.randomness import Rng, integers, uniform


class Adapter:
    """The spaces that SB3 sees: scaled features, and actions from 0 or within ±1."""

    def __init__(self, problem: Problem, *, factored: bool) -> None:
        self.inputs = Inputs(problem.observations).to(problem.device)
        self.actions = actions = problem.actions
        width = problem.observations.feature_width
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,))
        self.action_space: spaces.Space = spaces.Box(-1, 1, (actions.width,))
        if actions.finite and factored and actions.width > 1:
            self.action_space = spaces.MultiDiscrete(list(actions.sizes))
        elif actions.finite:
            self.action_space = spaces.Discrete(actions.count)

    def real_actions(self, action: Tensor) -> Tensor:
        if isinstance(self.action_space, spaces.Discrete):
            return self.actions.rows(action.reshape(-1))
        if self.actions.finite:
            return action + self.actions.low
        return torch.lerp(self.actions.low, self.actions.high, (action.clamp(-1, 1) + 1) / 2)


class ModelVecEnv(VecEnv):
    """Imagined episodes that start at real states and are cut after `horizon` steps."""

    def __init__(
        self,
        model: Model,
        adapter: Adapter,
        starts: Tensor,
        rng: Rng,
        *,
        n_envs: int,
        horizon: float,
        reward_gain: float = 1.0,
    ) -> None:
        self.model, self.adapter, self.starts, self.rng = model, adapter, starts, rng
        self.horizon, self.reward_gain = horizon, reward_gain
        self.render_mode = None
        super().__init__(n_envs, adapter.observation_space, adapter.action_space)

    def reset(self) -> np.ndarray:
        self.obs = self._fresh()
        self.age = torch.zeros(self.num_envs, device=self.obs.device)
        return self._shown(self.obs)

    def step_async(self, actions: np.ndarray) -> None:
        self.action = self.adapter.real_actions(torch.as_tensor(actions, device=self.obs.device))

    @torch.no_grad()
    def step_wait(self) -> VecEnvStepReturn:
        step = self.model.sample(self.obs, self.action, self.rng)
        terminated = uniform((self.num_envs,), self.rng) >= step.continues
        done = terminated | (self.age + 1 >= self.horizon)
        self.obs = torch.where(done[:, None], self._fresh(), step.next_obs)
        self.age = (self.age + 1) * ~done
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        ended = done.nonzero().flatten()
        last = zip(self._shown(step.next_obs[ended]), terminated[ended].tolist(), strict=True)
        for index, (obs, for_good) in zip(ended.tolist(), last, strict=True):
            infos[index] = {"terminal_observation": obs, "TimeLimit.truncated": not for_good}
        reward = (step.reward * self.reward_gain).float().numpy(force=True)
        return self._shown(self.obs), reward, done.numpy(force=True), infos

    def close(self) -> None:
        """There is nothing to release."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        methods: list[Callable] = self.get_attr(method_name, indices)
        return [method(*args, **kwargs) for method in methods]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _fresh(self) -> Tensor:
        return self.starts[integers(len(self.starts), (self.num_envs,), self.rng)]

    def _shown(self, obs: Tensor) -> np.ndarray:
        return self.adapter.inputs(obs).numpy(force=True)
