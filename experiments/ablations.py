"""Change each number of `mbrl_il/recipe.py` alone, and compare with the recipe as it is.

A run scores its mean return over the five looks of `last_agent`, so speed counts as well as the
end. Finished runs are kept in --out.
"""

import argparse
import multiprocessing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

from scipy.stats import sem

from experiments.last_agent import STEPS, maker, watched
from experiments.stored import stored
from mbrl_il.recipe import DISCRETE_ACTIONS, OPTIONS, RECIPE

_SMALL = {"Pendulum-v1": 400, "InvertedPendulum-v5": 250, "CartPole-v1": 300, "Acrobot-v1": 1000}
_SMALL |= {"reach": 300}
_EPISODES = 5
_NEVER = 10**9
NONE = "none"

# For each task, the numbers that act on it. A value takes the mechanism out wherever one can.
# fmt: off
_DISCRETE: dict[str, Any] = {
    f"discrete.{part}.{name}": OPTIONS[part].get(name)
    for part, special in DISCRETE_ACTIONS.items() for name in special
} | {"sharp_gain": 1, "discrete_minibatches": 1}
ABLATIONS: dict[str, dict[str, Any]] = {
    "CartPole-v1": _DISCRETE | {"gradient.range_penalty": False, "poor": 0.5},
    "Acrobot-v1": _DISCRETE,
    "InvertedPendulum-v5": {"gradient.range_penalty": False, "limit_chance": 1e-300},
    "Pendulum-v1": {
        "advantage.weight": 0.0, "leader.rate": 0.003, "leader.extra_updates": 0,
        "gradient.base_iterations": 8, "gradient.horizon": 6, "gradient.rollouts": 16,
        "gradient.rate": 0.008, "gradient.carried": 0.0,
        "gradient.target_entropy": -3.0, "narrowest": 32, "model_layers": 2, "least_log_std": -3,
        "first_margin": 0, "unclipped": 1.0, "output_gain": 1, "row_limit": _NEVER,
        "first_temperature": 1.0, "temperature_rate": 0, "trace": 0.0, "critic_rate": 0.008,
        "critic_minibatches": 1, "popart_rate": 0, "least_slack": _NEVER, "dropped": 0.0,
        "early_steps": _NEVER, "most_log_std": 3, "spread_offset": 0, "remembered": 32,
    },
    "Reacher-v5": {"gradient.entropy_decay": 0.0, "gradient.growth": 0.0, "few_rows": _NEVER},
    "motor": {"skill_prior": _NEVER, "skill_kept": 0, "skill_clip": _NEVER, "same_course": 1.1},
    "Hopper-v5": {
        "first_horizon": _NEVER, "steps_per_horizon": _NEVER, "most_ranged_columns": _NEVER,
        "units_per_feature": 0, "tolerated": 0, "disagreement_hazard": 0,
        "calibration_rows": 50, "asked_every": 1, "witnesses": 2,
    },
    "HalfCheetah-v5": {
        "leader.decay": 0.0, "leader.recency": 0.0, "gradient.start_recency": 0.0,
        "gradient.ema": 0.0, "least_margin": 0.5, "input_limit": _NEVER, "relative_slack": 0,
        "shortest_cut": _NEVER, "steps_per_cut_step": _NEVER, "least_late": 0, "late_share": 0,
        "near": 0, "early_steps": _NEVER,
    },
    "Ant-v5": {"spikes_at_once": _NEVER, "lightly_decayed": _NEVER, "most_decay": _NEVER},
    "reach": {"kept_goals": 1.0, "goal_reach": 1.0, "far_goal": 0.0, "unexplained_reward": 0.0},
    "cheetah-run": {"fresh_rounds": _NEVER, "most_entropy_decay": _NEVER},
    "reacher-hard": {"units_per_root_row": 0, "critic_refits": 0},
    "hopper-stand": {"spike": _NEVER, "resting_spread_weight": 1.0},
    "cartpole-swingup_sparse": {"blind": 1e-9},
    "acrobot-swingup": {"pittance": 0.0},
}
# fmt: on


def ablated(task: str, name: str, seed: int) -> dict[str, float]:
    """`name` is a field of `RECIPE`, a path into the options, or `NONE`."""
    *path, key = name.split(".")
    change: Any = patch.dict({})
    if name in asdict(RECIPE):
        change = patch.object(RECIPE, name, ABLATIONS[task][name])
    elif path:
        table = DISCRETE_ACTIONS if len(path) > 1 else OPTIONS
        change = patch.dict(table[path[-1]], {key: ABLATIONS[task][name]})
    with change:
        run = watched(maker(task), (STEPS | _SMALL)[task], seed, {}, _EPISODES)
    return {"score": mean(score for _, score in run["curve"]), "seconds": run["seconds"]}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=ABLATIONS, default=ABLATIONS)
    parser.add_argument("--only", nargs="+", help="these numbers")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("results/ablations"))
    args = parser.parse_args(arguments)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    print("| Task | Changed | To | Score | Seconds |\n" + "|---" * 5 + "|")
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        for task in args.tasks:
            for name in (NONE, *(n for n in ABLATIONS[task] if n in (args.only or [n]))):
                runs = pool.map(partial(stored, args.out, ablated, task, name), seeds)
                scores, value = [run["score"] for run in runs], ABLATIONS[task].get(name, "")
                cells = task, name, value, f"{mean(scores):.4g} ± {sem(scores):.2g}"
                seconds = mean(run["seconds"] for run in runs)
                print(f"| {' | '.join(map(str, cells))} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
