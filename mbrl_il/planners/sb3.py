"""Any Stable-Baselines3 algorithm, trained inside the model."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional

from mbrl_il.core import Metrics, Model, Plan, Planner, Policy
from mbrl_il.data import Dataset
from mbrl_il.defaults import supplied
from mbrl_il.errors import InputError
from mbrl_il.nn.actor_critic import Critic
from mbrl_il.nn.networks import Normaliser, frozen_copy, inverse
from mbrl_il.nn.rollouts import POOL, Starts, effort, imagine
from mbrl_il.problem import Problem
from mbrl_il.process import borrowed_globals
from mbrl_il.randomness import Rng, derive_rng, draw_seed, integers, uniform
from mbrl_il.recipe import RECIPE

_LARGEST_VALUE = 10.0  # rewards are scaled so that no value exceeds this
_VALUE_FITS, _VALUE_ROLLOUTS = 20, 64  # a round, and for each fit
_COUNTERS = ("_n_updates", "_n_calls")  # they time delayed and target updates


class SB3Planner(Planner):
    """Trains an SB3 algorithm on short imagined episodes.

    Each round builds the algorithm anew from the last round's parameters and optimisers, so its
    replay buffer never holds steps of an old model. A schedule in `options` runs once a round.

    Args:
        algorithm: ppo, dqn, sac, a2c, td3, or any SB3 algorithm class.
        options: Passed to the algorithm.
        imagined_steps: A round. By default they follow the round's size.
        n_envs: Imagined envs that step as one batch.
        horizon: Imagined steps before an episode is cut.
        hidden: Hidden layers of the algorithm's networks and of the value.
        normed_critic: Give the value layer normalisation.
        on_policy_options, off_policy_options: Beneath `options`, for an algorithm that takes them.
    """

    tuned_as = "sb3"

    @supplied
    def __init__(
        self,
        problem: Problem,
        *,
        algorithm: str | type[BaseAlgorithm] = "ppo",
        options: dict[str, Any] | None = None,
        imagined_steps: int | None = None,
        n_envs: int = 256,
        horizon: int = 16,
        hidden: Sequence[int],
        normed_critic: bool,
        on_policy_options: dict,
        off_policy_options: dict,
    ) -> None:
        if isinstance(algorithm, str):
            algorithm = getattr(stable_baselines3, algorithm.upper(), algorithm)
        if not (isinstance(algorithm, type) and issubclass(algorithm, BaseAlgorithm)):
            raise InputError(f"{algorithm!r} is not a Stable-Baselines3 algorithm.")
        self.problem, self.algorithm, self.options = problem, algorithm, options or {}
        self.imagined_steps, self.n_envs, self.horizon = imagined_steps, n_envs, horizon
        self.on_policy = issubclass(algorithm, OnPolicyAlgorithm)
        self.usual_options = on_policy_options if self.on_policy else off_policy_options
        self.hidden = list(hidden)
        self.adapter = Adapter(problem, factored=self.on_policy)
        # SAC's critic includes entropy and DQN's is not its policy's, so V is fitted apart.
        self.critic = Critic(self.adapter.inputs, hidden, problem.device, normed=normed_critic)
        self.parameters: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}
        rng = derive_rng(0, device=problem.device)
        try:
            self._keep(self._build(self._env(None, torch.empty(0), rng), 1))
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(
                f"{algorithm.__name__} cannot plan for the actions {problem.action_space} with "
                f"the options {self.options}. {error}"
            ) from error

    def update(self, model: Model, data: Dataset, rng: Rng) -> Metrics:
        pool = data.pool(POOL, rng)
        self.adapter.inputs.fit(pool.obs)
        gain = _LARGEST_VALUE * (1 - self.problem.gamma) * inverse(pool.reward.abs().max())
        env = self._env(model, pool.obs, rng, float(gain))
        episodes = self.n_envs * self.horizon
        steps = self.imagined_steps or effort(data, 8 if self.on_policy else 4) * episodes
        with borrowed_globals(rng):
            env.action_space.seed(draw_seed(rng))
            algorithm = self._build(env, steps)
            # One rollout a call: SB3 then bootstraps the cut in one batch, not env by env.
            chunk = algorithm.n_steps * self.n_envs if self.on_policy else steps
            for _ in range(math.ceil(steps / chunk)):
                algorithm.learn(chunk, log_interval=None)
        self._keep(algorithm)
        return self._evaluate(model, Starts(pool.obs, _VALUE_ROLLOUTS, rng), rng)

    def plan(self) -> Plan:
        return Plan(self.policy, frozen_copy(self.critic.value))

    def _env(self, model: Any, starts: Tensor, rng: Rng, gain: float = 1.0) -> "ModelVecEnv":
        horizon = math.inf if self.on_policy else self.horizon
        return ModelVecEnv(
            model, self.adapter, starts, rng, n_envs=self.n_envs, horizon=horizon, reward_gain=gain
        )

    def _build(self, env: "ModelVecEnv", steps: int) -> Any:
        ours: dict[str, Any] = {"gamma": self.problem.gamma, "device": self.problem.device}
        if self.on_policy:
            ours |= self.usual_options | {"n_steps": self.horizon}
        else:
            ours |= self.usual_options | {"buffer_size": steps + self.n_envs}
            if issubclass(self.algorithm, stable_baselines3.DQN):
                # It counts env steps where the others count gradient steps.
                ours |= {"target_update_interval": self.n_envs, "tau": 0.5}
        aliases = self.algorithm.policy_aliases
        ours["policy"] = "MlpPolicy" if "MlpPolicy" in aliases else next(iter(aliases), None)
        ours["policy_kwargs"] = {"net_arch": self.hidden, "activation_fn": nn.SiLU}
        accepted = _parameters(self.algorithm)
        ours = {name: option for name, option in ours.items() if name in accepted}
        algorithm = self.algorithm(env=env, **ours | copy.deepcopy(self.options))
        algorithm.set_logger(Logger(None, []))  # or each `learn` leaves a temporary folder
        if self.parameters:
            algorithm.set_parameters(copy.deepcopy(self.parameters))
        for name, saved in self.variables.items():
            if isinstance(saved, Tensor):
                attrgetter(name)(algorithm).data.copy_(saved)
            else:
                setattr(algorithm, name, saved)
        return algorithm

    def _keep(self, algorithm: BaseAlgorithm) -> None:
        self.parameters = algorithm.get_parameters()
        names = [*algorithm._get_torch_save_params()[1], *vars(algorithm).keys() & {*_COUNTERS}]
        self.variables = {name: attrgetter(name)(algorithm) for name in sorted(names)}
        self.policy = SB3Policy(algorithm.policy, self.adapter)

    def _evaluate(self, model: Model, starts: Starts, rng: Rng) -> Metrics:
        """Fit V to the policy's returns in the model."""
        for _ in range(_VALUE_FITS):
            with torch.no_grad():
                rollout = imagine(model, self.policy.act, starts.obs, self.horizon, rng)
                returns = self.critic.returns(rollout, self.problem.gamma)
            self.critic.fit(rollout, returns, rng, 1.0, RECIPE.critic_minibatches)
            starts.advance(rollout, rng)
        return self.critic.metrics()


def _parameters(algorithm: type) -> set[str]:
    """The constructor's keywords, with those that a subclass passes on to its base."""
    own = inspect.signature(algorithm).parameters
    passes_on = any(each.kind is each.VAR_KEYWORD for each in own.values())
    return set(own) | (_parameters(algorithm.__mro__[1]) if passes_on else set())


class SB3Policy(Policy, nn.Module):
    """The deterministic policy of an SB3 algorithm."""

    def __init__(self, policy: BasePolicy, adapter: "Adapter") -> None:
        super().__init__()
        self.adapter = copy.deepcopy(adapter)
        # Copy the networks without the optimisers, or the distributions of the last batch.
        held = [part for module in policy.modules() for part in vars(module).values()]
        held += [getattr(part, "distribution", None) for part in held]
        memo: dict[int, Any] = {id(part): None for part in held if _only_for_training(part)}
        self.network = copy.deepcopy(policy, memo).requires_grad_(False).eval()

    def act(self, obs: Tensor, rng: Rng | None = None) -> Tensor:
        action = self.network._predict(self.adapter.inputs(obs), deterministic=True)
        return self.adapter.real_actions(action)

    @property
    def preferences(self) -> Callable[[Tensor], Tensor] | None:
        known = any(hasattr(self.network, n) for n in ("q_net", "quantile_net", "mlp_extractor"))
        return self._scores if known else None

    def _scores(self, obs: Tensor) -> Tensor:
        """For discrete actions: Q, or the policy's logits."""
        network: Any = self.network
        inputs = self.adapter.inputs(obs)
        if hasattr(network, "q_net"):
            return network.q_net(inputs)
        if hasattr(network, "quantile_net"):
            return network.quantile_net(inputs).mean(1)
        features = BasePolicy.extract_features(network, inputs, network.pi_features_extractor)
        logits = network.action_net(network.mlp_extractor.forward_actor(features))
        if isinstance(self.adapter.action_space, spaces.Discrete):
            return logits
        sizes = self.adapter.actions.sizes
        parts = zip(logits.split(sizes, 1), sizes, strict=True)
        return torch.stack([functional.pad(part, (0, max(sizes) - n)) for part, n in parts], 1)


def _only_for_training(part: Any) -> bool:
    parts = part if isinstance(part, list) else [part]
    return any(isinstance(each, Distribution | torch.optim.Optimizer) for each in parts)


class Adapter:
    """The spaces that SB3 sees: scaled features, and actions from 0 or within ±1."""

    def __init__(self, problem: Problem, *, factored: bool) -> None:
        self.inputs = Normaliser(problem.observations).to(problem.device)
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
