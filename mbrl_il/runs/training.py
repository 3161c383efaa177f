"""`train` and `resume`: a run to its end, with a progress bar."""

from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import auto, std

from mbrl_il.agent import Agent
from mbrl_il.errors import InputError
from mbrl_il.metrics import Row
from mbrl_il.runs.run import Run
from mbrl_il.systems.signals import sigterm_as_exit
from mbrl_il.systems.spaces_only import SpacesOnly

# What the bar shows: the first of these that any round has given. None is the agent's return.
_SHOWN = {
    "eval/return": "score on the selection starts",
    "train/return": "last on-policy return",
    "train/exploring_return": "last return with exploration",
    "train/reward": "on-policy reward a step",
}


def train(
    env: Any = None,
    *,
    out: str | Path | bool | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Agent:
    """Learn a policy, and return the best one evaluated, or the last when evaluation is off.

    Args:
        env: A Gymnasium id, a `gymnasium.Env`, or a function that makes one.
        out: A new folder for the data, log, checkpoint and report, or False for none. By default
            a real system gets runs/NAME-TIME, and a simulator none.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.
        options: `steps`, `seed`, `gamma`, `eval_episodes`, `learner`, `loss`, `planner`,
            `collector`, `reward`, `terminated`, `device` and the rest of `runs.settings.Settings`.
    """
    if isinstance(env, SpacesOnly) and options.get("logs") is None:
        raise InputError(
            "SpacesOnly cannot be stepped. Give `logs`, or make a Run and use its ask and tell."
        )
    with sigterm_as_exit():
        return finish(Run(env, out=out, **options), progress)


def resume(out: str | Path, *, progress: bool | None = None, **changes: Any) -> Agent:
    """Continue the run in the folder `out`, or extend it to a new total of `steps`.

    An option that was a Python object, such as an env instance or a lambda, must be given again.
    It also takes `Run.resume`'s `trust` and `same_system`.
    """
    with sigterm_as_exit():
        return finish(Run.resume(out, **changes), progress)


def finish(run: Run, progress: bool | None) -> Agent:
    total, done = int(run.system.budget), run.system.steps
    counted, latest = "real steps" if total else "logged steps", Row()
    with (
        run,
        progress_bar(desc=counted, total=total, initial=done, unit="step", shown=progress) as bar,
        closing(iter(run)) as rounds,
    ):
        for _, row in rounds:
            latest |= row
            if key := next((key for key in _SHOWN if latest.get(key) is not None), None):
                bar.set_postfix_str(f"{_SHOWN[key]} {latest[key]:.4g}", refresh=False)
            bar.update((run.system.steps if total else len(run.data)) - bar.n)
    return run.agent


class _Bar(auto.tqdm):
    monitor_interval = 0  # a thread that held the lock during a fork would never free the copy


# Forks share tqdm's default lock, so one that is killed while it holds it would block all others.
_Bar.set_lock(std.TqdmDefaultWriteLock.th_lock)  # type: ignore[attr-defined]


def progress_bar(items: Any = None, *, shown: bool | None, **options: Any) -> auto.tqdm:
    """A tqdm bar. If `shown` is None, it shows only in a terminal or a notebook."""
    return _Bar(items, disable=None if shown is None else not shown, miniters=1, **options)
