"""The `mbrl-il` program.

Each command is a module with `add_arguments(parser)` and `run(args)`. It imports the library
inside `run`, so that `--help` does not wait for torch.
"""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from mbrl_il import __version__
from mbrl_il.errors import MbrlError

COMMANDS = {
    "train": "learn a policy from few real steps",
    "resume": "continue or extend a run",
    "eval": "play a run's agent, and film it",
    "export": "write a run's policy for use without mbrl-il",
    "report": "write an HTML page about a run, or compare runs",
    "sweep": "run seeds x settings x envs, locally or on Ray",
    "rank": "say which simulator to train in, from a little real data",
    "solve": "compute the optimal policy of an env that has a table",
}

_EPILOG = """\
example:
  mbrl-il train Pendulum-v1 --steps 1000 --out runs/pendulum

`mbrl-il COMMAND --help` explains each command."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))  # users' envs and classes, as `python -m` finds them
    try:
        args = _parser(words).parse_args(words)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return args.run(args) or 0
    except (MbrlError, OSError) as error:
        return _stop(f"error: {error}", error, 1)
    except KeyboardInterrupt as error:
        return _stop("interrupted.", error, 130)
    except SystemExit as error:
        if error.code != 128 + signal.SIGTERM:
            raise
        return _stop("terminated.", error, 128 + signal.SIGTERM)


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"mbrl-il: warning: {message}", file=sys.stderr)


def _stop(message: str, error: BaseException, status: int) -> int:
    print(f"mbrl-il: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    return status


def _parser(words: list[str]) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    about = "Model-based reinforcement learning from few real steps."
    parser = argparse.ArgumentParser("mbrl-il", None, about, _EPILOG, formatter_class=layout)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=layout)
        if words[:1] == [name]:
            module = import_module(f"mbrl_il.cli.{name}")
            command.description, command.allow_abbrev = module.__doc__, False
            command.set_defaults(run=module.run, words=words)
            module.add_arguments(command)
    return parser
