"""Is the policy trained in the first pick as good, on the real system, as the best candidate's?

python -m experiments.ranking.first_pick Pendulum-v1 [--seeds 10]
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import mbrl_il
from envs.gauge import Gauge
from experiments.stored import stored
from mbrl_il.runs.evaluation import Evaluator
from mbrl_il.simulators import perturbed
from mbrl_il.systems.system import episode_limit

REAL_STEPS, TRAINING_STEPS, TRAININGS, EPISODES = 2000, 1000, 3, 20
BROKEN = "broken gauge"  # 3% off in its physics, and wholly wrong in a reading that nothing uses
CANDIDATES: dict[str, dict[str, dict[str, Any]]] = {
    "Pendulum-v1": {
        BROKEN: {"scale": {"m": 1.03}},
        "light": {"scale": {"m": 0.5}},
        "heavy": {"scale": {"m": 1.8}},
        "low gravity": {"scale": {"g": 0.6}},
        "high gravity": {"scale": {"g": 1.5}},
        "short": {"scale": {"l": 0.6}},
        "late": {"action_delay": 2},
    },
    "InvertedPendulum-v5": {
        BROKEN: {"scale": {"mass.pole": 1.03}},
        "weak motor": {"scale": {"gear": 0.3}},
        "strong motor": {"scale": {"gear": 2.5}},
        "low gravity": {"scale": {"gravity": 0.2}},
        "stiff hinge": {"parameters": {"stiffness.hinge": 25}},
        "damped": {"scale": {"damping": 20}},
        "late": {"action_delay": 2},
    },
}


def simulator(task: str, name: str) -> gym.Env:
    options = CANDIDATES[task][name]
    physics = {key: options[key] for key in options if key != "action_delay"}
    gauged = Gauge(perturbed(task, **physics), broken=name == BROKEN)
    return perturbed(gauged, action_delay=options.get("action_delay", 0))


def transfer(task: str, name: str, seed: int) -> float:
    """The real return of a policy trained in the candidate."""
    options: dict[str, Any] = {"eval_episodes": 0, "track_regret": False, "progress": False}
    agent = mbrl_il.train(
        simulator(task, name), steps=TRAINING_STEPS, seed=seed, real_system=False, **options
    )
    real = Gauge(gym.make(task))
    evaluator = Evaluator(
        real, agent.problem, episode_limit(real), copy=lambda: Gauge(gym.make(task))
    )
    return evaluator.score(agent, EPISODES)["eval/return"]


def ranked(task: str, seed: int) -> list[dict[str, Any]]:
    simulators = {name: partial(simulator, task, name) for name in CANDIDATES[task]}
    real = Gauge(gym.make(task))
    ranking = mbrl_il.rank(real, simulators, steps=REAL_STEPS, seed=seed, out=False, progress=False)
    return [vars(row) for row in ranking]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=CANDIDATES)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("results/first_pick"))
    args = parser.parse_args()
    returns = {
        name: np.median([stored(args.out, transfer, args.task, name, s) for s in range(TRAININGS)])
        for name in CANDIDATES[args.task]
    }
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    rankings = [stored(args.out, ranked, args.task, seed) for seed in seeds]
    print(f"{'candidate':14}{'real return':>12}{'score':>10}{'prediction error':>18}  (medians)")
    for name, earned in returns.items():
        rows = [row for ranking in rankings for row in ranking if row["name"] == name]
        score, error = np.median([(row["score"], row["prediction_error"]) for row in rows], 0)
        print(f"{name:14}{earned:12.0f}{score:10.3g}{error:18.3g}")
    best = max(returns.values())
    for figure in ("score", "signed", "prediction_error"):
        picks = [min(rows, key=lambda row: abs(row[figure]))["name"] for rows in rankings]
        good = sum(returns[pick] >= best - 0.05 * abs(best) for pick in picks)
        print(f"By {figure}: within 5% on {good} of {len(picks)} seeds; picks {picks}")


if __name__ == "__main__":
    main()
