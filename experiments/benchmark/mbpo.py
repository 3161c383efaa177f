"""mbrl-lib's MBPO, with its settings for small tasks. It is given the true termination rule."""

import math
import tempfile
from typing import Any
from unittest import mock

import gymnasium as gym
import torch
from mbrl.algorithms import mbpo
from mbrl.env import termination_fns
from omegaconf import OmegaConf

from experiments.benchmark.race import Race

_WARM_UP = _EPOCH = 200


class _Over(Exception):
    pass


def run_mbpo(race: Race, seed: int) -> None:
    env, epochs = gym.make(race.name), []
    env.reset(seed=seed)
    torch.manual_seed(seed)

    def evaluate(_env: gym.Env, agent: Any, *_: Any) -> float:
        epochs.append(agent)
        if race.over(
            _WARM_UP + _EPOCH * len(epochs), lambda obs, *_: (agent.act(obs, batched=True), None)
        ):
            raise _Over
        return -math.inf  # never a new best, which it would save

    ends = "Inverted" in race.name
    rule = termination_fns.inverted_pendulum if ends else termination_fns.no_termination
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(mbpo, "evaluate", evaluate):
        try:
            mbpo.train(env, env, rule, _config(seed), silent=True, work_dir=folder)
        except _Over:
            return


def _config(seed: int) -> Any:
    # fmt: off
    sac = {
        "gamma": 0.99, "tau": 0.005, "alpha": 0.2, "policy": "Gaussian", "lr": 3e-4,
        "target_update_interval": 1, "automatic_entropy_tuning": True, "target_entropy": -1,
        "hidden_size": 256, "device": "cpu",
    }
    agent = {
        "_target_": "mbrl.third_party.pytorch_sac_pranz24.sac.SAC", "_recursive_": False,
        "num_inputs": "???", "args": sac,
        "action_space": {"_target_": "gym.env.Box", "low": "???", "high": "???", "shape": "???"},
    }
    algorithm = {
        "normalize": True, "normalize_double_precision": True, "target_is_delta": True,
        "learned_rewards": True, "freq_train_model": _EPOCH, "real_data_ratio": 0.0,
        "sac_samples_action": True, "initial_exploration_steps": _WARM_UP,
        "random_initial_explore": False, "num_eval_episodes": 1, "agent": agent,
    }
    overrides = {
        "num_steps": 20_000, "epoch_length": _EPOCH, "num_elites": 5, "patience": 5,
        "model_lr": 1e-3, "model_wd": 1e-5, "model_batch_size": 256, "validation_ratio": 0.2,
        "freq_train_model": _EPOCH, "effective_model_rollouts_per_step": 400,
        "rollout_schedule": [1, 15, 1, 1], "num_sac_updates_per_step": 10,
        "sac_updates_every_steps": 1, "num_epochs_to_retain_sac_buffer": 1, "sac_batch_size": 256,
    }
    model = {
        "_target_": "mbrl.models.GaussianMLP", "_recursive_": False, "device": "cpu",
        "num_layers": 4, "in_size": "???", "out_size": "???", "ensemble_size": 7, "hid_size": 200,
        "propagation_method": "random_model", "activation_fn_cfg": {"_target_": "torch.nn.SiLU"},
    }
    # fmt: on
    parts = {"algorithm": algorithm, "overrides": overrides, "dynamics_model": model}
    return OmegaConf.create({"seed": seed, "device": "cpu", **parts})
