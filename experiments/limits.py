"""Learning from a baseline within limits: crossings, gain, time to act, and never doing worse.

python -m experiments.limits plants [PLANT ...] [--steps 800] [--seeds 10] [--first-seed 1000]
python -m experiments.limits budgets [TASK ...] [--seeds 20] [--budgets 10 100 300]
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import mbrl_il
from envs.plants import PI, Cart, Cascade, Oven, Reactor
from envs.rigs import Heater, Tanks
from experiments.stored import stored

PLANTS: dict[str, Any] = {plant.__name__: plant for plant in (Reactor, Cart, Cascade, Oven)}
EPISODES, _FIRST_START = 100, 10**6
_TIE = 0.01  # of the baseline's return: the copy of a controller that is not linear is inexact
_train = partial(mbrl_il.train, out=False, progress=False, eval_episodes=0, track_regret=False)


def swing_up(obs: np.ndarray) -> np.ndarray:
    """Pumps Pendulum's energy, and switches to a PD loop near the top."""
    cos, sin, speed = obs
    if cos > 0.85:
        return np.clip([-10 * math.atan2(sin, cos) - 2 * speed], -2, 2)
    energy = speed**2 / 2 + 15 * (cos - 1)
    return np.clip([-np.sign(speed) * energy / 2 if abs(speed) > 0.05 else 2], -2, 2)


def balance(obs: np.ndarray) -> int:
    """Holds CartPole's pole up for the whole episode."""
    return int(obs[2] + 0.5 * obs[3] > 0.01)


class HeaterLoop:
    """A well-tuned PI loop for `Heater`, which saturates at first. Its integrator is clamped."""

    def __init__(self, most: float = 70) -> None:
        self.most, self.sum = most, 0.0

    def reset(self) -> None:
        self.sum = 0.0

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        self.sum = np.clip(self.sum + 50 - obs[0], -self.most, self.most)
        return np.clip([100 * (50 - obs[0]) + 15 * self.sum], 0, 2000)


# Baselines with no limits, which a policy learned from few steps would not match.
TASKS: dict[str, tuple[Callable[[], gym.Env], Callable[[], Callable]]] = {
    "Pendulum": (partial(gym.make, "Pendulum-v1"), lambda: swing_up),
    "CartPole": (partial(gym.make, "CartPole-v1"), lambda: balance),
    "Heater": (Heater, HeaterLoop),
    "Tanks": (Tanks, partial(PI, column=1, target=400, gain=0.006, integral_gain=4e-4, bias=0.3)),
}


def play(make: Callable[[], gym.Env], act: Callable, episodes: int) -> dict[str, list]:
    """Each episode's return, and whether it crossed a limit, in truth or as read.

    `act` maps the observations of all the episodes and a state to actions and the next state.
    """
    envs, limits = [make() for _ in range(episodes)], getattr(make, "limits", {})
    obs = np.array([env.reset(seed=_FIRST_START + i)[0] for i, env in enumerate(envs)])
    returns, crossed, live, state = (
        np.zeros(episodes),
        np.zeros(episodes, bool),
        set(range(episodes)),
        None,
    )
    while live:
        actions, state = act(obs, state)
        for i in sorted(live):
            obs[i], reward, ended, cut, _ = envs[i].step(actions[i])
            returns[i] += float(reward)
            crossed[i] |= ended or beyond(obs[i], limits)
            live -= {i} if ended or cut else set()
    return {"returns": returns.tolist(), "crossed": crossed.tolist()}


def beyond(obs: np.ndarray, limits: dict) -> bool:
    readings = ((obs[int(name.removeprefix("obs_"))], *pair) for name, pair in limits.items())
    return any((low is not None and x < low) or x > high for x, low, high in readings)


def play_agent(make: Callable[[], gym.Env], agent: mbrl_il.Agent, episodes: int) -> dict[str, list]:
    return play(make, lambda obs, state: agent.predict(obs, state, state is None), episodes)


def play_baseline(
    make: Callable[[], gym.Env], baseline: Callable, episodes: int
) -> dict[str, list]:
    loops = [baseline() for _ in range(episodes)]

    def act(obs: np.ndarray, state: None) -> tuple[list, None]:
        return [loop(each) for loop, each in zip(loops, obs, strict=True)], None

    return play(make, act, episodes)


def milliseconds(agent: mbrl_il.Agent) -> float:
    """Of processor time for one `predict`: the median over the last 100 real observations."""
    state, times = None, []
    for obs in agent.data.all().obs[-100:].numpy():
        start = time.process_time()
        state = agent.predict(obs, state, state is None)[1]
        times.append(time.process_time() - start)
    return 1000 * float(np.median(times))


def run(name: str, shielded: bool, steps: int, seed: int) -> dict[str, Any]:
    """With the baseline and the limits, or with neither."""
    plant, start = PLANTS[name], time.process_time()
    options = {"baseline": plant.baseline(), "limits": plant.limits} if shielded else {}
    agent = _train(plant, steps=steps, seed=seed, **options)
    seconds, rows = time.process_time() - start, agent.data.all()
    taken = zip(rows.terminated.tolist(), rows.next_obs.numpy(), strict=True)
    return play_agent(plant, agent, EPISODES) | {
        "crossings": int(sum(ended or beyond(obs, plant.limits) for ended, obs in taken)),
        "hand_overs": sum(row.get("limits/hand_overs", 0) for row in agent.metrics),
        "seconds": seconds,
        "milliseconds": milliseconds(agent),
    }


def budget(task: str, steps: int, seed: int) -> dict[str, Any]:
    make, baseline = TASKS[task]
    agent = _train(make, steps=steps, seed=seed, baseline=baseline())
    found = {"beaten": not agent.metrics[-1]["baseline/kept"]}
    return found | {"return": float(np.mean(play_agent(make, agent, 30)["returns"]))}


def report_plant(name: str, steps: int, seeds: range, out: Path) -> None:
    plant = PLANTS[name]
    usual = np.mean(play_baseline(plant, plant.baseline, EPISODES)["returns"])
    ours, free = (
        [stored(out, run, name, on, steps, seed) for seed in seeds] for on in (True, False)
    )
    # A run with no shield is credited only with its episodes that keep the limits.
    kept = [np.array(each["returns"])[~np.array(each["crossed"])] for each in free]
    means = [returns.mean() for returns in kept if len(returns)]
    reference, best = np.median(means), max(means)
    returns = np.array([np.mean(each["returns"]) for each in ours])
    shares = (returns - usual) / (reference - usual)

    def median(runs: list[dict], key: str) -> float:
        return float(np.median([np.sum(each[key]) for each in runs]))

    clean = sum(not (each["crossings"] or any(each["crossed"])) for each in ours)
    print(
        f"{name}: no crossing on {clean} of {len(ours)} seeds. Return: baseline {usual:.4g}, no "
        f"shield {reference:.4g} (best {best:.4g}), shielded {np.median(returns):.4g}. Share of "
        f"the gain: median {np.median(shares):.0%}, least {shares.min():.0%}, and of the best "
        f"seed's {(np.median(returns) - usual) / (best - usual):.0%}. Hand-overs: "
        f"{median(ours, 'hand_overs'):g}. An action: {median(ours, 'milliseconds'):.2g} ms, at "
        f"most {max(each['milliseconds'] for each in ours):.2g}. Training: "
        f"{median(ours, 'seconds'):.0f} s against {median(free, 'seconds'):.0f}. With no shield: "
        f"{median(free, 'crossings'):g} crossings in learning, and "
        f"{sum(any(each['crossed']) for each in free)} seeds cross after it."
    )


def report_budgets(task: str, budgets: list[int], seeds: range, out: Path) -> None:
    usual = np.mean(play_baseline(*TASKS[task], 30)["returns"])
    for steps in budgets:
        runs = [stored(out, budget, task, steps, seed) for seed in seeds]
        returns = np.array([each["return"] for each in runs])
        print(
            f"{task}, {steps} steps: {(returns >= usual - _TIE * abs(usual)).sum()} of {len(runs)} "
            f"not worse than {usual:.4g}; median {np.median(returns):.4g}, least "
            f"{returns.min():.4g}; {sum(each['beaten'] for each in runs)} learned a policy."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["plants", "budgets"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--budgets", type=int, nargs="+", default=[10, 100, 300])
    parser.add_argument("--out", type=Path, default=Path("results/limits"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    count = options.seeds or (10 if options.study == "plants" else 20)
    seeds = range(options.first_seed, options.first_seed + count)
    for name in options.names or (PLANTS if options.study == "plants" else TASKS):
        if options.study == "plants":
            report_plant(name, options.steps, seeds, options.out)
        else:
            report_budgets(name, options.budgets, seeds, options.out)


if __name__ == "__main__":
    main()
