"""`train` and `resume`: a run from start to end, with a progress bar."""

from typing import Any

from tqdm.auto import tqdm

from mbrl_il.runs.agent import Agent
from mbrl_il.runs.run import Run


def train(env: Any, *, progress: bool | None = None, **options: Any) -> Agent:
    """Learn a policy, and return the best one evaluated, or the last when evaluation is off.

    Args:
        env: A Gymnasium id, a `gymnasium.Env`, or a function that makes one.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.
        options: `steps`, `seed`, `gamma`, `eval_episodes`, `planner` and the rest of `Settings`.
    """
    return finish(Run(env, **options), progress)


def finish(run: Run, progress: bool | None) -> Agent:
    """Take `run` to its end."""
    hidden = None if progress is None else not progress
    total, done = run.settings.steps, run.system.steps
    with tqdm(desc="real steps", total=total, initial=done, unit="step", disable=hidden) as bar:
        for _, row in run:
            if "eval/return" in row:
                scores = f"return {row['eval/return']:.4g}, best {run.agent.score:.4g}"
                bar.set_postfix_str(scores, refresh=False)
            bar.update(run.system.steps - bar.n)
    return run.agent
