"""The time to rank 20 Pendulum simulators, beside the time to train a policy in each.

python -m experiments.ranking.timing [--trained 20]
"""

import argparse
import time
from typing import Any

import mbrl_il
from mbrl_il.simulators import grid, perturbed

TASK, STEPS = "Pendulum-v1", 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trained", type=int, default=2, help="train in this many, and scale up")
    trained = parser.parse_args().trained
    simulators = grid(TASK, scale={"m": [0.6, 0.8, 1.1, 1.3, 1.6], "g": [0.7, 0.9, 1.05, 1.2]})
    quiet: dict[str, Any] = {"eval_episodes": 0, "track_regret": False, "progress": False}
    mbrl_il.train(TASK, steps=50, **quiet)  # imports are no part of either figure
    start = time.process_time()
    mbrl_il.rank(TASK, simulators, steps=STEPS, progress=False)
    ranked = time.process_time()
    for spec in list(simulators.values())[:trained]:
        mbrl_il.train(perturbed(**spec), steps=STEPS, **quiet)
    ranking, training = ranked - start, (time.process_time() - ranked) * len(simulators) / trained
    print(f"Ranking {len(simulators)}, the expert included: {ranking:.1f} s.")
    print(f"Training in all, from {trained} of them: {training:.0f} s.")
    print(f"Ratio: {ranking / training:.3f}")


if __name__ == "__main__":
    main()
