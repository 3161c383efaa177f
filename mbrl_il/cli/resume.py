"""Continue a run that was stopped, or extend one that finished.

No real step is taken again. The settings come from DIR/config.yaml, so the env and any classes
that it names are imported."""

import argparse
from pathlib import Path

from mbrl_il.cli.train import summarise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  mbrl-il resume runs/pendulum --steps 2000"
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("out", metavar="DIR", type=Path, help="the run folder")
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="the new total of real steps (default: as before)")
    add("--env", help="the env, if the run was started with a Python object")
    add("--eval-episodes", type=int, metavar="N", help="episodes of an evaluation; 0 for none")
    add("--eval-every", type=int, metavar="N", help="evaluate every Nth round")
    add("--device", metavar="NAME", help="the torch device")
    add("--threads", type=int, metavar="N", help="torch threads while training")
    add("--wandb", metavar="PROJECT", help="mirror the log to this wandb project")


def run(args: argparse.Namespace) -> None:
    from mbrl_il.runs.training import resume

    changes = {name: value for name, value in vars(args).items() if name not in ("run", "words")}
    summarise(resume(progress=True, **changes), args.out)
