"""The paper's Figure 1: the expected model-advantage against ε_P, for experts of every quality.

python -m experiments.figure1 [--out results/figure1] [--seed 10]
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from mbrl_il import Dataset, FiniteMDP, Problem
from mbrl_il.collectors.generative import TableSampler
from mbrl_il.nn.networks import MLP, Adam
from mbrl_il.policies import TablePolicy
from mbrl_il.process import borrowed_globals
from mbrl_il.randomness import derive_rng
from mbrl_il.simulators import with_transition_noise
from mbrl_il.systems.system import System
from mbrl_il.tabular import deviation

GAMMA = 0.99
EPSILONS = np.linspace(0, 0.1, 11)  # beyond this, few episodes on the large lake avoid a leak
SIMULATORS = 20  # at each ε_P
STAGES = {  # real steps at which the DQN is stopped
    "FrozenLake-v1": (2_000, 5_000, 15_000, 50_000),
    "FrozenLake8x8-v1": (50_000, 100_000, 200_000, 500_000),
}
STEPS_AN_UPDATE, UPDATES_A_TARGET = 50, 20


def dqn_stages(env: gym.Env, stages: tuple[int, ...], seed: int) -> Iterator[np.ndarray]:
    """Q [S, A] of a one-hidden-layer DQN after each number of real steps."""
    problem, rng = Problem(env.observation_space, env.action_space, GAMMA), derive_rng(seed)
    states, actions = problem.observations.count, problem.actions.count
    with borrowed_globals(rng):
        network = MLP([states, 64, actions], output_gain=0.01)
    one_hot, optimiser = torch.eye(states), Adam(network.parameters())
    sampler, replay, state = TableSampler(System(env, problem)), Dataset(), -1
    for update in range(stages[-1] // STEPS_AN_UPDATE):
        q = network(one_hot)
        if update % UPDATES_A_TARGET == 0:
            target = q.detach().amax(1)
        epsilon = max(0.1, 1 - 2 * len(replay) / stages[-1])
        behaviour = epsilon / actions + (1 - epsilon) * torch.eye(actions)[q.argmax(1)]
        steps, state = sampler.walk(
            TablePolicy(problem, behaviour), state, STEPS_AN_UPDATE, False, rng
        )
        replay.append(steps)
        batch = replay.sample(2048, rng)
        obs, action, after = (
            part[:, 0].long() for part in (batch.obs, batch.action, batch.next_obs)
        )
        wanted = batch.reward + GAMMA * ~batch.terminated * target[after]
        optimiser.minimise((q[obs, action] - wanted).square().mean(), 3e-3)
        if len(replay) in stages:
            yield network(one_hot).numpy(force=True).astype(float)


def expected_advantage(real: FiniteMDP, model: FiniteMDP, q: np.ndarray) -> float:
    """H·E[r̂ − r + A(s, s′)] over the greedy policy's occupancy in `model`, with V = max Q."""
    return -real.horizon * np.sum(model.occupancy(q.argmax(1)) * deviation(real, model, q.max(1)))


def study(name: str, stages: tuple[int, ...], seed: int, simulators: int) -> dict[str, Any]:
    """For each expert: its real return, its curve, and the curve's correlation with ε_P."""
    real = FiniteMDP.from_env(name, GAMMA)
    seeds = range(seed * simulators, (seed + 1) * simulators)
    models = [[with_transition_noise(real, epsilon, s) for s in seeds] for epsilon in EPSILONS]
    labels = [f"DQN, {steps:,} steps" for steps in stages]
    experts = dict(zip(labels, dqn_stages(gym.make(name), stages, seed), strict=True))
    experts["optimal Q"] = real.backup(real.solve(1e-10).values)
    results = {}
    for label, q in experts.items():
        sizes = np.abs([[expected_advantage(real, model, q) for model in row] for row in models])
        results[label] = {
            "return": real.expected_return(q.argmax(1)),
            "mean": sizes.mean(1).tolist(),
            "standard_error": (sizes.std(1, ddof=1) / np.sqrt(simulators)).tolist(),
            "spearman": spearmanr(EPSILONS, sizes.mean(1)).statistic,
            "spearman_by_simulator": spearmanr(
                EPSILONS.repeat(simulators), sizes.ravel()
            ).statistic,
        }
    return results


def plot(results: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    for axes, (name, experts) in zip(
        figure.subplots(1, len(results)), results.items(), strict=True
    ):
        for label, curve in experts.items():
            style = {"color": "black", "linestyle": "--"} if label == "optimal Q" else {}
            legend = f"{label} (return {max(curve['return'], 0):.2f})"
            axes.errorbar(EPSILONS, curve["mean"], curve["standard_error"], label=legend, **style)
        axes.set(title=name, xlabel=r"$\epsilon_P$", ylabel="|expected model-advantage|")
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/figure1"))
    parser.add_argument("--seed", type=int, default=10)
    args = parser.parse_args()
    results = {name: study(name, stages, args.seed, SIMULATORS) for name, stages in STAGES.items()}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "figure1.json").write_text(json.dumps(results, indent=2))
    plot(results, args.out / "figure1.png")
    for name, experts in results.items():
        for label, curve in experts.items():
            print(
                f"{name:17} {label:20} return {curve['return']:.3f}  Spearman "
                f"{curve['spearman']:.2f} (by simulator {curve['spearman_by_simulator']:.2f})"
            )


if __name__ == "__main__":
    main()
