"""The figures of docs/deploying.md.

python -m experiments.deploying batches [--env ID] [--seeds 1000 10] [--batches 3] [--steps 200]
python -m experiments.deploying export
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnxruntime

import mbrl_il
from experiments.stored import stored

RESULTS = Path("results/deploying")
FRESH_STARTS = range(20_000, 20_100)
EXPORTED: dict[str, dict[str, Any]] = {
    "Pendulum": {"env": "Pendulum-v1"},
    "Pendulum, memory of 4": {"env": "Pendulum-v1", "memory": 4},
    "Pendulum, SAC": {"env": "Pendulum-v1", "planner": "sac"},
    "CartPole": {"env": "CartPole-v1"},
    "CartPole, fqi": {"env": "CartPole-v1", "planner": "fqi"},
    "Hopper": {"env": "Hopper-v5"},
    "FrozenLake": {"env": "FrozenLake-v1"},
}


class Controller:
    """Runs an exported file, as a rig would."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.reset()

    def reset(self) -> None:
        others = self.session.get_inputs()[1:]
        self.memory = {each.name: np.zeros((1, each.shape[1]), np.float32) for each in others}

    def __call__(self, obs: Any) -> Any:
        action, *state = self.session.run(None, {"obs": np.array([obs], np.float32), **self.memory})
        self.memory = dict(zip(self.memory, state, strict=True))
        return action[0]


def record(env: gym.Env, controller: Controller, steps: int, seed: int, path: Path) -> None:
    """Play `steps` steps, and write them as a rig's logger would."""
    rows, step = [], 0
    obs, _ = env.reset(seed=seed)
    for _ in range(steps):
        action = controller(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        parts = {"obs": obs, "action": action, "next_obs": next_obs}
        row = {f"{k}_{i}": x for k, part in parts.items() for i, x in enumerate(np.ravel(part))}
        ends = {"terminated": terminated, "truncated": truncated, "episode_step": step}
        rows.append(row | {"reward": reward} | ends)
        obs, step = next_obs, step + 1
        if terminated or truncated:
            obs, step = env.reset()[0], 0
            controller.reset()
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def mean_return(env: gym.Env, controller: Controller) -> float:
    total = 0.0
    for seed in FRESH_STARTS:
        obs, done = env.reset(seed=seed)[0], False
        controller.reset()
        while not done:
            obs, reward, terminated, truncated, _ = env.step(controller(obs))
            total, done = total + float(reward), terminated or truncated
    return total / len(FRESH_STARTS)


def batches(name: str, count: int, steps: int, seed: int) -> dict[str, Any]:
    """The learner sees only CSV files, and the env only ONNX files. Each batch resumes the run."""
    env, seconds = gym.make(name, disable_env_checker=True), []
    with tempfile.TemporaryDirectory() as scratch:
        folder, file, log = (Path(scratch, each) for each in ("run", "next.onnx", "batch.csv"))
        system = mbrl_il.SpacesOnly(env.observation_space, env.action_space)
        mbrl_il.Run(system, out=folder, seed=seed).close()
        for batch in range(count):
            with mbrl_il.Run.resume(folder) as run:
                run.ask().export(file)
                onnxruntime.set_seed(count * seed + batch)
                record(env, Controller(file), steps, count * seed + batch, log)
                start = time.process_time()
                run.tell(log)
                seconds.append(time.process_time() - start)
        score = mean_return(env, Controller(mbrl_il.load(folder).export(file)))
    return {"return": score, "tell_seconds": seconds}


def exported(options: dict[str, Any]) -> str:
    """The export's seconds, a call's time, and the largest difference from `predict`."""
    agent = mbrl_il.train(**options, steps=300, seed=1000, eval_episodes=0, track_regret=False)
    with tempfile.TemporaryDirectory() as scratch:
        start = time.process_time()
        controller = Controller(agent.export(Path(scratch, "policy.onnx")))
        seconds = time.process_time() - start
    rows, state, error = agent.data.all(), None, 0.0
    for row, step in zip(rows.obs.numpy(), rows.step.tolist(), strict=True):
        obs = agent.problem.observations.decode(row)
        if step == 0:
            controller.reset()
        action, state = agent.predict(obs, state, step == 0)
        error = max(error, np.abs(controller(obs) - action).max())
    inputs, times = {"obs": np.array([obs], np.float32), **controller.memory}, []
    for _ in range(5):
        start = time.process_time()
        for _ in range(1000):
            controller.session.run(None, inputs)
        times.append(1000 * (time.process_time() - start))
    return f"export {seconds:.2f} s, call {min(times):.0f} µs, difference {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["batches", "export"])
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--seeds", type=int, nargs=2, default=[1000, 10], help="first, and count")
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    given = parser.parse_args()
    if given.study == "export":
        for name, options in EXPORTED.items():
            print(f"{name}: {exported(options)}", flush=True)
        return
    returns = []
    for seed in range(given.seeds[0], sum(given.seeds)):
        result = stored(RESULTS, batches, given.env, given.batches, given.steps, seed)
        returns.append(result["return"])
        seconds = np.mean(result["tell_seconds"])
        print(f"seed {seed}: return {returns[-1]:.0f}, {seconds:.1f} s a tell", flush=True)
    print(f"median {np.median(returns):.0f}")


if __name__ == "__main__":
    main()
