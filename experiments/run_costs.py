"""What a run's folder, a sweep and the small commands cost. Run it on an idle machine.

python -m experiments.run_costs {saving,sweep,calls,widths}
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import mbrl_il
from mbrl_il import Transitions
from mbrl_il.randomness import derive_rng
from mbrl_il.simulators import grid

_STAGES = ("collect", "learn", "plan", "track", "eval")


def saving(scratch: Path) -> None:
    """The time outside the stages of a default Pendulum run, with and without a folder."""
    mbrl_il.train("Pendulum-v1", steps=50)  # imports and first calls
    for out in (None, scratch / "run"):
        start = time.perf_counter()
        rows = mbrl_il.train("Pendulum-v1", out=out).metrics
        wall = time.perf_counter() - start
        outside = wall - sum(row[f"time/{stage}_seconds"] for row in rows for stage in _STAGES)
        print(f"{'folder' if out else 'memory'}: {wall:.2f} s, {outside / wall:.1%} outside stages")


def sweep(scratch: Path) -> None:
    """Four Pendulum runs in turn on one core, then as a sweep on two."""
    plan, cores, seconds = scratch / "plan.yaml", sorted(os.sched_getaffinity(0)), []
    plan.write_text("env: Pendulum-v1\nsteps: 700\nseeds: 4")
    for count in (1, 2):
        os.sched_setaffinity(0, cores[:count])
        seconds.append(_command("sweep", str(plan), "--out", str(scratch / str(count))))
    print(f"one core {seconds[0]:.1f} s, two {seconds[1]:.1f} s: {seconds[0] / seconds[1]:.2f}x")


def calls(scratch: Path) -> None:
    """`predict` beside SB3's, and the rest on a Taxi run and on one ten times as long."""
    from stable_baselines3 import PPO

    print(f"--help: {min(_command('train', '--help') for _ in range(5)):.3f} s")
    for env in ("Pendulum-v1", "CartPole-v1", "Taxi-v4"):
        agent = mbrl_il.train(env, steps=50, eval_episodes=0)
        peer, space = PPO("MlpPolicy", env, device="cpu"), agent.problem.observation_space
        for name, obs in (("one", space.sample()), ("1,000", np.array([space.sample()] * 1000))):
            ours, theirs = (
                _best(one.predict, obs, None, None, True, n=100) for one in (agent, peer)
            )
            print(f"predict, {env}, {name}: {1e6 * ours:.0f} us, SB3 PPO {1e6 * theirs:.0f} us")
    for steps in (10_000, 100_000):
        folder = scratch / str(steps)
        mbrl_il.train("Taxi-v4", steps=steps, eval_every=50, out=folder)
        for call in (mbrl_il.load, mbrl_il.report, mbrl_il.resume):
            print(f"{call.__name__}, {steps:,} steps: {1e3 * _best(call, folder):.0f} ms")


def widths(scratch: Path) -> None:
    """Imports, `solve`, `rank` and one round, each at its usual size and at ten times that."""
    for name in ("__version__", "train"):
        code = f"from mbrl_il import {name}"
        print(f"{code}: {_best(subprocess.run, [sys.executable, '-c', code]):.2f} s")
    for size in (8, 26):
        kwargs = json.dumps({"desc": generate_random_map(size, 0.9, seed=0)})
        seconds = min(_command("solve", "FrozenLake-v1", "--kwargs", kwargs) for _ in range(3))
        print(f"solve, {size**2} states: {seconds:.2f} s")
    agent = mbrl_il.train("Pendulum-v1", steps=2000, round_steps=400, eval_episodes=0)
    for count in (5, 50):
        simulators = grid("Pendulum-v1", scale={"m": np.linspace(0.5, 2, count).tolist()})
        start = time.perf_counter()
        mbrl_il.rank("Pendulum-v1", simulators, logs=agent.data, expert=agent)
        print(f"rank from logs, {count} simulators: {time.perf_counter() - start:.1f} s")
    rows, rng = agent.data.all(), derive_rng(0)
    for size in (10_000, 100_000, 1_000_000):
        run = mbrl_il.Run("Pendulum-v1", eval_episodes=0)
        run.data.append(Transitions.concatenate([rows] * (size // len(rows))))
        run.data.append(rows[:250])
        learning = _best(run.learner.update, run.data, agent.value, rng)
        planning = _best(run.planner.update, agent.model, run.data, rng)
        print(f"learning and planning on 250 new steps of {size:,}: {learning + planning:.2f} s")


def _best(call: Callable, *arguments: object, n: int = 1) -> float:
    return min(timeit.repeat(lambda: call(*arguments), number=n, repeat=5)) / n


def _command(*words: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "mbrl_il", *words], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parts = {part.__name__: part for part in (saving, sweep, calls, widths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))


if __name__ == "__main__":
    main()
