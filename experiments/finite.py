"""Real steps, from resets, until the exact regret of the default run is within 5% of |J*|.

OMP_NUM_THREADS=1 python -m experiments.finite [ENV ...] [--explorer uniform]
"""

import argparse
import math
import statistics

from mbrl_il import FiniteMDP
from mbrl_il.runs.run import Run

TARGETS = {
    "FrozenLake-v1": 1_500,
    "FrozenLake8x8-v1": 10_000,
    "CliffWalking-v1": 1_500,
    "Taxi-v4": 20_000,
}
SHARE = 0.05


def steps_to_mark(env_id: str, seed: int, budget: int, explorer: str | None = None) -> float:
    """Infinite if the deterministic policy is not good enough after any round of the budget."""
    run = Run(
        env_id, steps=budget, seed=seed, eval_episodes=0, explorer=explorer, track_regret=False
    )
    real, problem = FiniteMDP.from_env(run.env, run.problem.gamma), run.problem
    best, states = real.solve().optimal_return, problem.observations.all_rows()
    for round, _ in run:
        policy = problem.actions.index(round.plan.policy.act(states))
        if best - real.expected_return(policy) <= SHARE * abs(best):
            return round.real_steps
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(TARGETS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--explorer", help="in place of the default")
    args = parser.parse_args()
    for env_id in args.envs:
        budget = 2 * TARGETS.get(env_id, max(TARGETS.values()))
        seeds = range(args.first_seed, args.first_seed + args.seeds)
        steps = sorted(steps_to_mark(env_id, seed, budget, args.explorer) for seed in seeds)
        median, target = statistics.median(steps), TARGETS.get(env_id)
        print(f"{env_id}: median {median:,.0f}, target {target}; each: {steps}", flush=True)


if __name__ == "__main__":
    main()
