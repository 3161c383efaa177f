"""Learn a model of ENV from real steps, and a policy inside that model.

Each round collects real steps, fits the model to all of them, and plans in it.
The run folder keeps the data, the log, the best agent and report.html."""

import argparse
from dataclasses import fields
from typing import Any

from mbrl_il import defaults
from mbrl_il.runs.config import override, parse, read_config
from mbrl_il.runs.settings import SLOTS, Settings

_EPILOG = """\
A component is a short name or the import path of your own class, found from the working
directory. Its options follow a dot. In a config file they are class_path and init_args.

examples:
  mbrl-il train Pendulum-v1 --steps 1000
  mbrl-il train FrozenLake-v1 --kwargs '{"is_slippery": false}' --steps 2000
  mbrl-il train CartPole-v1 --planner ppo --planner.n_steps 32
  mbrl-il train my_module.MyEnv --learner my_module.MyLearner --learner.rate 0.1"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.argument_default = _EPILOG, argparse.SUPPRESS
    parser.usage = "%(prog)s ENV [--steps N] [--seed S] [--out DIR] [--config FILE] [options]"
    parser.add_argument("--out", metavar="DIR", help="a new run folder (default: runs/ENV-TIME)")
    parser.add_argument("--config", metavar="FILE", help="YAML of these options; flags win over it")
    components = parser.add_argument_group("components (defaults follow from spaces and budget)")
    for option in fields(Settings):
        name, shown = option.name, dict(option.metadata)
        flag = f"--{name.replace('_', '-')}"
        if name == "env":
            parser.add_argument(name, nargs="?", **shown)
        elif name in SLOTS:
            names = [*defaults.NAMES[name], *(defaults.SB3_NAMES if name == "planner" else ())]
            shown["help"] += f": {', '.join(names)}"
            components.add_argument(flag, **shown)
        elif option.default is True:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=shown["help"])
        else:
            shown["help"] += "" if option.default is None else f" (default: {option.default})"
            parser.add_argument(flag, **shown)
    # A component's own options are known only once it is imported, which checks them.
    for flag in {word.partition("=")[0] for word in parser.get_default("words")}:
        if flag.startswith(tuple(f"--{name}." for name in (*SLOTS, "kwargs"))):
            parser.add_argument(flag, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    options = _options(args)
    Settings.checked({name: options[name] for name in options if name != "out"})

    from mbrl_il.runs.training import train

    options.pop("out", None)
    agent = train(options.pop("env"), progress=True, **options)
    print(agent)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: text for name, text in vars(args).items() if name not in ("run", "words")}
    options = read_config(given.pop("config")) if "config" in given else {}
    for name in sorted(given):  # so that a component is named before its options are set
        text = given[name]
        verbatim = name in ("env", "out", "logs", "wandb") or not isinstance(text, str)
        options = override(options, name, text if verbatim else parse(text, f"--{name}"))
    return options
