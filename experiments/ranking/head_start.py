"""Real steps to the mark, from nothing and from a simulator that is 20% off in one parameter.

python -m experiments.ranking.head_start [--seeds 10]
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

from experiments.stored import stored
from mbrl_il import Run

TASKS: dict[str, tuple[float, dict[str, float]]] = {
    "Pendulum-v1": (-200, {"m": 1.2}),
    "CartPole-v1": (475, {"length": 1.2}),
}
BUDGET = 2000


def steps_to_mark(task: str, start: str, seed: int) -> float:
    mark, scale = TASKS[task]
    options: dict[str, Any] = {"simulator": {"scale": scale}} if start == "simulator" else {}
    run = Run(task, steps=BUDGET, seed=seed, eval_episodes=20, track_regret=False, **options)
    return next((row["real_steps"] for _, row in run if row["eval/return"] >= mark), math.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="Pendulum-v1")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("results/head_start"))
    args = parser.parse_args()
    for start in ("nothing", "simulator"):
        seeds = range(args.first_seed, args.first_seed + args.seeds)
        steps = [stored(args.out, steps_to_mark, args.task, start, seed) for seed in seeds]
        print(f"{args.task} from {start}: median {np.median(steps):.0f} real steps, of {steps}")


if __name__ == "__main__":
    main()
