"""Whether memory rejects an unmeasured load, and what looking for it costs where it is not needed.

python -m experiments.sensors load | harm [--only TASK ...] [--seeds N]
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import mbrl_il
from envs.rigs import Carriage, Tanks
from envs.sensors import LoadedPlant
from experiments.stored import stored

_STARTS, _SETTLED = 100, 10  # the last is an episode's final steps
_LOAD_STEPS = 3000
_OWN = {"Tanks": Tanks, "Carriage": Carriage}
# Fully observed tasks, with their steps. The large ones get a tenth of the seeds.
_SMALL = {"Pendulum-v1": 400, "CartPole-v1": 400, "Acrobot-v1": 600, "InvertedPendulum-v5": 250}
_SMALL |= {"Tanks": 300, "Carriage": 300, "FrozenLake-v1": 5000, "Taxi-v4": 3000}
_LARGE = dict.fromkeys(("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5", "BipedalWalker-v3"), 2500)
_LARGE |= dict.fromkeys(("LunarLander-v3", "Reacher-v5", "Swimmer-v5", "Pusher-v5"), 2000)
_LARGE |= {"Ant-v5": 1500, "MountainCar-v0": 2000}


def settle(predict: Callable, first_seed: int) -> tuple[float, float]:
    """The mean return on the loaded plant, and the mean error once it has settled."""
    plants = [LoadedPlant() for _ in range(_STARTS)]
    obs = np.array([plant.reset(seed=first_seed + i)[0] for i, plant in enumerate(plants)])
    state, rewards, ended = None, [], False
    while not ended:
        actions, state = predict(obs, state, state is None)
        steps = [plant.step(action) for plant, action in zip(plants, actions, strict=True)]
        obs, ended = np.array([step[0] for step in steps]), steps[0][3]
        rewards.append(np.mean([step[1] for step in steps]))
    return float(np.sum(rewards)), -float(np.mean(rewards[-_SETTLED:]))


def load(memory: str | int, seed: int) -> tuple[float, float]:
    options = {"memory": memory, "seed": seed, "track_regret": False}
    agent = mbrl_il.train(LoadedPlant, steps=_LOAD_STEPS, out=False, progress=None, **options)
    return settle(agent.predict, 1000 * seed)


def tuned_pi() -> tuple[float, float]:
    """The best of 96 pairs of gains on the true plant, then scored on other starts."""

    def loop(proportional: float, integral: float) -> Callable:
        def predict(obs: np.ndarray, total: Any, start: bool) -> tuple[np.ndarray, np.ndarray]:
            error = obs[:, 1:] - obs[:, :1]
            total = 0 * error if start else total
            wish = proportional * error + total + integral * error
            return wish.clip(-2, 2), total + integral * error * (abs(wish) <= 2)

        return predict

    gains = itertools.product(np.arange(0.5, 6.5, 0.5), np.arange(0.5, 4.5, 0.5))
    return settle(loop(*max(gains, key=lambda pair: settle(loop(*pair), 0)[0])), 10**6)


def harm(task: str, seed: int) -> dict[str, Any]:
    """A run that never has memory and ignores nothing is, step for step, one with both off."""
    env, steps = _OWN.get(task, task), (_SMALL | _LARGE)[task]
    rows = mbrl_il.train(env, steps=steps, seed=seed, out=False, eval_episodes=0).metrics
    looking = sum(row.get("time/identify_seconds", 0) for row in rows)
    return {
        "memory": any(row.get("memory/actions") for row in rows),
        "ignored": any(row.get("memory/ignored") for row in rows),
        "time": looking / (rows[-1]["train_seconds"] - looking),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["load", "harm"])
    parser.add_argument("--only", nargs="+", default=[*_SMALL, *_LARGE])
    parser.add_argument("--seeds", type=int, help="10 for load, and 20 for harm")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("results/sensors"))
    args = parser.parse_args()
    count = args.seeds or (10 if args.study == "load" else 20)
    seeds = range(args.first_seed, args.first_seed + count)
    if args.study == "load":
        for memory in ("auto", 0):
            returns, errors = np.array([stored(args.out, load, memory, s) for s in seeds]).T
            spread = f"{np.median(errors):.4f} ({errors.min():.4f} to {errors.max():.4f})"
            print(f"memory={memory}: return {np.median(returns):.2f}, steady-state error {spread}")
        print("PI: return {:.2f}, steady-state error {:.2g}".format(*stored(args.out, tuned_pi)))
        return
    print(
        "| Task | Runs | With memory | That ignored a channel | Added time |\n|---|---|---|---|---|"
    )
    for task in args.only:
        some = seeds if task in _SMALL else seeds[: max(len(seeds) // 10, 1)]
        runs = [stored(args.out, harm, task, seed) for seed in some]
        counts = (sum(run[key] for run in runs) for key in ("memory", "ignored"))
        cells = task, len(runs), *counts, f"{median(run['time'] for run in runs):.0%}"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
