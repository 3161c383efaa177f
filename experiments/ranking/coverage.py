"""How often the 95% intervals hold the true score.

python -m experiments.ranking.coverage lake [--trials 20]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from scipy.special import ndtri

import mbrl_il
from experiments.stored import stored
from mbrl_il import FiniteMDP
from mbrl_il.simulators import perturbed, with_transition_noise
from mbrl_il.tabular.identities import deviation

LAKE, GAMMA = "FrozenLake-v1", 0.95
_WALKS, _LENGTH, _NOISE = 100, 200, 0.3


def lake(seed: int) -> list[tuple[float, float, float]]:
    """The truth uses the exact value and occupancy of the learned expert, and uniform pairs."""
    real = FiniteMDP.from_env(LAKE, GAMMA)
    simulators = [with_transition_noise(real, epsilon, seed) for epsilon in (0, 0.03, 0.1, 0.5)]
    simulators.append(FiniteMDP.from_env(gym.make(LAKE, success_rate=0.5), GAMMA))
    collector = {"class_path": "generative", "init_args": {"distribution": "uniform"}}
    options: dict[str, Any] = {
        "gamma": GAMMA,
        "collector": collector,
        "round_steps": 1000,
        "progress": False,
    }
    ranking = mbrl_il.rank(LAKE, simulators, steps=10_000, seed=seed, **options)
    problem = ranking.expert.problem
    policy = ranking.expert.policy.probabilities(problem.observations.all_rows(), problem.actions)
    values, visits = real.values(policy.numpy()), real.occupancy(policy.numpy())
    weights = real.horizon * (visits / visits.sum() + 1 / visits.size) / 2
    truths = [np.sum(weights * abs(deviation(real, model, values))) for model in simulators]
    return [(ranking[f"#{i}"].low, truth, ranking[f"#{i}"].high) for i, truth in enumerate(truths)]


def pendulum(seed: int, noise: float = 0.0) -> list[tuple[float, float, float]]:
    """The truth uses the fitted value, on 40,000 fresh pairs from Pendulum's equations."""
    masses, task = (1, 1.05, 0.8, 1.5), "Pendulum-v1"
    simulators = [{"env": task, "parameters": {"m": m}, "action_noise": noise} for m in masses]
    options: dict[str, Any] = {
        "gamma": GAMMA,
        "explorer": "uniform",
        "round_steps": 500,
        "progress": False,
    }
    real = perturbed(task, action_noise=noise)
    ranking = mbrl_il.rank(real, simulators, steps=2000, seed=seed, expert=_swing_up, **options)
    rng, count = np.random.default_rng(seed), 8 if noise else 1
    draws = noise * 2 * ndtri((np.arange(count) + 0.5) / count)[:, None, None]
    truths = np.zeros(len(masses))
    for explores in (False, True):
        angle, speed, torque = np.array(list(_walks(explores, noise, rng))).transpose(1, 0, 2)
        weights = (1 if explores else GAMMA) ** np.arange(_LENGTH)
        after = [_observe(*_advance(angle, speed, torque + draws, m)) for m in masses]
        values = [ranking.expert.value(torch.tensor(obs).float()).mean(0).numpy() for obs in after]
        errors = GAMMA * np.abs(np.array(values) - values[0]).mean(-1)
        truths += errors @ weights / weights.sum() / 2 / (1 - GAMMA)
    return [(ranking[f"#{i}"].low, truth, ranking[f"#{i}"].high) for i, truth in enumerate(truths)]


def noisy_pendulum(seed: int) -> list[tuple[float, float, float]]:
    return pendulum(seed, _NOISE)


def _swing_up(obs: np.ndarray) -> np.ndarray:
    cos, sin, speed = obs
    pumping = -speed * (speed**2 / 2 + 15 * (cos - 1))
    return np.where(cos > 0.85, -10 * sin - 2 * speed, pumping).clip(-2, 2)[None]


def _walks(explores: bool, noise: float, rng: np.random.Generator) -> Iterator[tuple]:
    angle, speed = rng.uniform(-np.pi, np.pi, _WALKS), rng.uniform(-1, 1, _WALKS)
    for _ in range(_LENGTH):
        torque = rng.uniform(-2, 2, _WALKS) if explores else _swing_up(_observe(angle, speed).T)[0]
        yield angle, speed, torque
        angle, speed = _advance(angle, speed, torque + noise * 2 * rng.standard_normal(_WALKS), 1)


def _advance(angle: np.ndarray, speed: np.ndarray, torque: np.ndarray, mass: float) -> tuple:
    speed = (speed + 0.05 * (15 * np.sin(angle) + 3 * torque.clip(-2, 2) / mass)).clip(-8, 8)
    return angle + 0.05 * speed, speed


def _observe(angle: np.ndarray, speed: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angle), np.sin(angle), speed], -1)


def main() -> None:
    studies = {study.__name__: study for study in (lake, pendulum, noisy_pendulum)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("results/coverage"))
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.trials)
    low, truth, high = np.array([stored(args.out, studies[args.study], s) for s in seeds]).T
    covered = (low <= truth) & (truth <= high)
    print(f"{covered.sum()} of {covered.size} intervals cover. By simulator: {covered.mean(1)}")
    print("Median low, truth and high:", np.median([low, truth, high], -1).T.round(3).tolist())


if __name__ == "__main__":
    main()
