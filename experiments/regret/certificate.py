"""How often the certificate holds, and how many samples it needs, on FrozenLake-v1 at γ = 0.95.

python -m experiments.regret.certificate [--runs 200]
"""

import argparse
import statistics
from typing import Any

import mbrl_il
from mbrl_il.runs.metrics import Row

ENV, GAMMA = "FrozenLake-v1", 0.95
FIRST_SEED = 1000
REWARDS_ONLY = {"reward_range": [0, 1]}
WITH_RETURNS = {"reward_range": [0, 1], "return_range": [0, 1]}


def rows_of(seed: int, **options: Any) -> list[Row]:
    options |= {"eval_episodes": 0, "progress": False}
    return mbrl_il.train(ENV, gamma=GAMMA, collector="generative", seed=seed, **options).metrics


def holds(row: Row) -> bool:
    """Stricter than the promise: each side must hold alone."""
    return (
        row["regret/learned"] <= row["certificate/regret"]
        and row["return/optimal"] <= row["certificate/optimal_high"]
        and row["return/real"] >= row["certificate/return_low"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="for the share that holds")
    runs = parser.parse_args().runs
    half = mbrl_il.FiniteMDP.from_env(ENV, GAMMA).solve().optimal_return / 2

    for known in (REWARDS_ONLY, WITH_RETURNS):
        options = {"certificate": known | {"tolerance": half}, "track_regret": False}
        last = [rows_of(FIRST_SEED + seed, steps=10**7, **options)[-1] for seed in range(5)]
        counts = sorted(row["real_steps"] for row in last if row["certificate/met"])
        print(
            f"{known}: below J*/2 = {half:.4f} in {len(counts)} of 5 runs, after {counts} samples"
        )

    # With the tightest assumptions and enough data to be informative, or the test would be empty.
    options = {"certificate": WITH_RETURNS | {"start": 0}, "steps": 200_000, "round_steps": 10_000}
    found = [rows_of(FIRST_SEED + seed, **options) for seed in range(runs)]
    held = sum(all(map(holds, rows)) for rows in found)
    final = statistics.median(rows[-1]["certificate/regret"] for rows in found)
    print(f"Held in every round of {held} of {runs} runs; the median final bound is {final:.3f}")


if __name__ == "__main__":
    main()
