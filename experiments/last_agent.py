"""Score the agent that `train` returns with evaluation off, after a fixed number of real steps.

That is what the user of a real system gets. Earlier policies are scored too, outside the run, to
show whether the last one is near the best. Finished runs are kept in --out.
"""

import argparse
import json
import multiprocessing
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import gymnasium as gym
import numpy as np

import mbrl_il
from envs.control_suite import control_suite
from experiments.benchmark.race import FIRST_RESET_SEED, TASKS, mean_return
from experiments.stored import stored

# fmt: off
CONTROL_SUITE = (
    "acrobot-swingup", "cartpole-swingup_sparse", "cheetah-run", "ball_in_cup-catch", "finger-spin",
    "finger-turn_hard", "hopper-stand", "quadruped-walk", "reacher-hard", "walker-walk",
)
STEPS = dict.fromkeys(CONTROL_SUITE, 25_000) | {
    "HalfCheetah-v5": 10_000, "Hopper-v5": 10_000, "Walker2d-v5": 17_500, "Ant-v5": 20_000,
    "Reacher-v5": 5000, "Pusher-v5": 10_000, "inventory": 3000, "motor": 5000,
}
# fmt: on
_LOOKS = 5


def maker(task: str) -> Callable[[], gym.Env]:
    if task in TASKS and (own := TASKS[task].make):
        return own
    return partial(control_suite if task in CONTROL_SUITE else gym.make, task)


def last_agent(task: str, seed: int, whole: bool, device: str) -> dict[str, Any]:
    options = {"device": device, "collector.short_episodes": not whole}
    run = watched(maker(task), STEPS[task], seed, options)
    return {"task": task, "whole": whole, "device": device} | run


def watched(
    make: Callable[[], gym.Env], steps: int, seed: int, options: dict, episodes: int = 10
) -> dict[str, Any]:
    """One run, with the mean return of its policy after each fifth of the steps."""
    envs = [make() for _ in range(episodes)]
    score = partial(mean_return, envs, seeds=range(FIRST_RESET_SEED, FIRST_RESET_SEED + episodes))
    space = envs[0].action_space
    space.seed(seed)
    random = score(lambda *_: (np.array([space.sample() for _ in envs]), 0))
    curve: list[tuple[int, float]] = []
    idle = time.process_time()
    run = mbrl_il.Run(make, steps=steps, seed=seed, eval_episodes=0, out=False, **options)
    for _, row in run:
        if row["real_steps"] >= steps * (len(curve) + 1) / _LOOKS:
            seconds = time.process_time() - idle
            curve.append((row["real_steps"], score(run.agent.predict)))
            idle = time.process_time() - seconds
    return {
        "random": random,
        "curve": curve,
        "resets": row["resets"],
        "seconds": seconds,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "memory": row.get("memory/actions", 0),
    }


def is_steady(run: dict[str, Any]) -> bool:
    """Whether the last policy is within a tenth of the way from random play to the run's best."""
    returns = [score for _, score in run["curve"]]
    return returns[-1] >= max(returns) - 0.1 * (max(returns) - run["random"])


def table(runs: list[dict[str, Any]]) -> str:
    lines = [
        "| Task | Steps | Return of each seed | Best on the way | Steady | Resets | Seconds | MB |"
    ]
    lines.append("|---" * 8 + "|")
    for task, steps in STEPS.items():
        if own := [run for run in runs if run["task"] == task]:
            cells = [task, f"{steps:,}", "; ".join(f"{run['curve'][-1][1]:,.4g}" for run in own)]
            cells.append(f"{mean(max(score for _, score in run['curve']) for run in own):,.4g}")
            cells.append(f"{sum(map(is_steady, own))}/{len(own)}")
            cells += [
                f"{mean(r[key] for r in own):.0f}" for key in ("resets", "seconds", "megabytes")
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, help="these tasks")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--whole", action="store_true", help="never cut an episode")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("results/last_agent"))
    args = parser.parse_args(arguments)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    setting = args.whole, args.device
    jobs = [(args.out, last_agent, task, seed, *setting) for seed in seeds for task in args.only]
    # A fresh process a run, so that its peak memory is its own.
    with multiprocessing.get_context("spawn").Pool(args.workers, maxtasksperchild=1) as pool:
        pool.starmap(stored, jobs, 1)
    runs = [json.loads(path.read_text()) for path in sorted(args.out.glob("last_agent-*.json"))]
    print(table([run for run in runs if (run["whole"], run["device"]) == setting]))


if __name__ == "__main__":
    main()
