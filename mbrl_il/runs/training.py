"""`train` and `resume`: a run to its end, with a progress bar."""

from contextlib import closing
from pathlib import Path
from typing import Any

from mbrl_il.progress import progress_bar
from mbrl_il.runs.agent import Agent
from mbrl_il.runs.run import Run
from mbrl_il.runs.signals import sigterm_as_exit


def train(
    env: Any = None, *, out: str | Path | None = None, progress: bool | None = None, **options: Any
) -> Agent:
    """Learn a policy, and return the best one evaluated, or the last when evaluation is off.

    Args:
        env: A Gymnasium id, a `gymnasium.Env`, or a function that makes one.
        out: A new folder for the data, log, checkpoint and report. By default nothing is written.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.
        options: `steps`, `seed`, `gamma`, `eval_episodes`, `learner`, `loss`, `planner`,
            `collector`, `reward`, `terminated`, `device` and the rest of `runs.settings.Settings`.
    """
    return _finish(Run(env, out=out, **options), progress)


def resume(out: str | Path, *, progress: bool | None = None, **changes: Any) -> Agent:
    """Continue the run in the folder `out`, or extend it to a new total of `steps`.

    An option that was a Python object, such as an env instance or a lambda, must be given again.
    """
    return _finish(Run.resume(out, **changes), progress)


def _finish(run: Run, progress: bool | None) -> Agent:
    total, done = run.settings.steps, run.system.steps
    counted = "real steps" if total else "logged steps"
    bar = progress_bar(desc=counted, total=total, initial=done, unit="step", shown=progress)
    with sigterm_as_exit(), bar, closing(iter(run)) as rounds:
        for _, row in rounds:
            if "eval/return" in row:
                scores = f"return {row['eval/return']:.4g}, best {run.agent.score:.4g}"
                bar.set_postfix_str(scores, refresh=False)
            bar.update((run.system.steps if total else len(run.data)) - bar.n)
    return run.agent
