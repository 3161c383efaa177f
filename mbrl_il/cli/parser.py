"""The flags and the help of each command. A command's docstring here is what its --help says."""

import argparse
import inspect
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from mbrl_il import __version__, defaults
from mbrl_il.config.settings import SLOTS, Settings

PLAIN_AXES = ("action_noise", "action_delay", "transition_noise", "seed")  # of `rank --grid`
_OF_AN_ENV = ("env", "kwargs", "steps", "real_system", "eval_episodes", "eval_every")
_MASK_INPUT = "make the file require an action mask, as the input action_mask"
_TRUST = "run the code that someone else's folder names"
_ABOUT = """\
Model-based reinforcement learning from few real steps.

example:
  mbrl-il train Pendulum-v1 --steps 1000 --out runs/pendulum

`mbrl-il COMMAND --help` explains each command."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,  # the library has the defaults
            allow_abbrev=False,
            **options,
        )

    def add(self, name: str, metavar: str, meaning: str, **options: Any) -> None:
        self.add_argument(name, metavar=metavar, help=meaning, **options)

    def switch(self, name: str, meaning: str) -> None:
        self.add_argument(name, action="store_true", help=meaning)

    def settings(self, *names: str) -> None:
        """Add a flag for each of these options of `train`."""
        for option in (option for option in fields(Settings) if option.name in names):
            flag, meaning = f"--{option.name.replace('_', '-')}", option.metadata["help"]
            if option.default is True:
                self.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
                continue
            if option.name in SLOTS:
                others = defaults.SB3_NAMES if option.name == "planner" else ()
                meaning += f": {', '.join([*defaults.NAMES[option.name], *others])}"
            elif option.default is not None:
                meaning += f" (default: {option.default})"
            self.add(flag, option.metadata["metavar"], meaning)


def parse_command(words: list[str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and the options that were given."""
    program = _Parser(prog="mbrl-il", description=_ABOUT)
    program.add_argument("--version", action="version", version=__version__)
    commands = program.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, (summary, add_flags) in COMMANDS.items():
        add_flags(commands.add_parser(name, help=summary, description=inspect.getdoc(add_flags)))
    # A component's options are checked once it is imported. Sweep agents spell names as in Python.
    for flag in {word.partition("=")[0] for word in words}:
        if re.fullmatch(r"--(env|\w+[._][\w.]+)", flag):
            for name in ("train", "init"):
                commands.choices[name].add_argument(flag, help=argparse.SUPPRESS)
    options = vars(program.parse_args(words))
    return options.pop("command"), options


def _train(parser: _Parser) -> None:
    """Learn a model of ENV from real steps, and a policy inside that model.

    Each round collects real steps, fits the model to all of them, and plans in it.
    The run folder keeps the data, the log, the best agent and report.html.

    A component, from --learner to --explorer, is a short name or the import path of your own class,
    found from the working directory. Its default follows from the spaces and the budget. Its
    options follow a dot. In a config file they are class_path and init_args.

    examples:
      mbrl-il train Pendulum-v1 --steps 1000
      mbrl-il train FrozenLake-v1 --kwargs '{"is_slippery": false}' --steps 2000
      mbrl-il train CartPole-v1 --planner ppo --planner.n_steps 32
      mbrl-il train my_module.MyEnv --learner my_module.MyLearner --learner.rate 0.1
    """
    parser.usage = "%(prog)s ENV [--steps N] [--seed S] [--out DIR] [--config FILE] [options]"
    env, *others = fields(Settings)
    parser.add_argument(env.name, nargs="?", **env.metadata)
    parser.add("--out", "DIR", "a new run folder (default: runs/ENV-TIME)")
    parser.add("--config", "FILE", "YAML of these options; flags win over it")
    parser.settings(*(option.name for option in others))


def _resume(parser: _Parser) -> None:
    """Continue a run that was stopped, or extend one that finished.

    No real step is taken again. The settings come from DIR/config.yaml. The code that it names is
    run only if you wrote the folder, or with --trust.

    example:
      mbrl-il resume runs/pendulum --steps 2000
    """
    parser.add("folder", "DIR", "the run folder")
    parser.add("--steps", "N", "the new total of real steps (default: as before)", type=int)
    parser.add("--env", "ENV", "the env, if the run was started with a Python object")
    parser.add("--kwargs", "JSON", "new arguments of the env; needs --same-system")
    parser.switch("--same-system", "another env or kwargs mean the same system")
    parser.switch("--trust", _TRUST)
    parser.add("--eval-episodes", "N", "episodes of an evaluation; 0 for none", type=int)
    parser.add("--eval-every", "N", "evaluate every Nth round", type=int)
    parser.add("--device", "NAME", "the torch device")
    parser.add("--threads", "N", "torch threads while training", type=int)
    parser.settings("wandb")


def _eval(parser: _Parser) -> None:
    """Play a run's agent in its env, and print the mean return with its 95% interval.

    The policy is deterministic. By default the episodes start from reset seeds that played no part
    in choosing the agent.

    example:
      mbrl-il eval runs/pendulum --episodes 50 --video pendulum.mp4
    """
    parser.add("folder", "DIR", "the run folder")
    parser.add("--episodes", "N", "how many (default: 100; 20 on a real system)", type=int)
    parser.add("--seed", "S", "episode i starts from reset seed S + i", type=int)
    parser.add("--video", "FILE", "record the first one, as .mp4 or .gif")
    parser.add("--env", "ENV", "play in this env, which has the same spaces (default: the run's)")
    parser.add("--kwargs", "JSON", "arguments of the env, over the run's")
    parser.switch("--trust", _TRUST)
    parser.switch("--json", "print one JSON object")


def _export(parser: _Parser) -> None:
    """Write a run's deterministic policy as a file that runs without mbrl-il.

    The suffix chooses the format: .onnx needs only onnxruntime, and .pt2 only torch.

    example:
      mbrl-il export runs/pendulum policy.onnx

    then:
      policy = onnxruntime.InferenceSession("policy.onnx")
      (actions,) = policy.run(None, {"obs": observations})  # a batch of each; obs is float32
    """
    parser.add("folder", "DIR", "the run folder")
    parser.add("file", "FILE", "(default: DIR/policy.pt2)", nargs="?")
    parser.switch("--mask-input", _MASK_INPUT)
    parser.switch("--trust", _TRUST)


def _init(parser: _Parser) -> None:
    """Begin a run that has no env and learns in batches through `ask` and `tell`.

    A SPACE is a class of Gymnasium's with its arguments. One that you leave out is inferred from
    --logs, and then allows only the actions and categories that the log holds. Components take
    options as they do for `train`.

    examples:
      mbrl-il init runs/rig --observation-space '{Box: {low: [0, -5], high: [90, 5]}}' \\
                            --action-space '{Discrete: 3}'
      mbrl-il init runs/rig --logs history.csv --action-space '{Box: {low: [0], high: [100]}}'
    """
    parser.usage = "%(prog)s DIR [--observation-space SPACE] [--action-space SPACE] [options]"
    parser.add("folder", "DIR", "a new run folder")
    parser.add("--observation-space", "SPACE", "what the system shows")
    parser.add("--action-space", "SPACE", "what it can be sent")
    parser.add("--steps", "N", "the real steps that you expect; it only chooses table or network")
    parser.add("--config", "FILE", "YAML of these options; flags win over it")
    parser.settings(*(option.name for option in fields(Settings) if option.name not in _OF_AN_ENV))


def _ask(parser: _Parser) -> None:
    """Write the policy to run next, exploration included.

    Run it on the system, log its steps, and give that log to `tell`. The file takes obs and state,
    and gives action and next_state. Start each episode with a state of zeros.

    example:
      mbrl-il ask runs/rig next.onnx
    """
    parser.add("folder", "DIR", "the run folder, which `init` begins")
    parser.add("file", "FILE", "ending in .onnx, or .pt2 for torch")
    parser.switch("--mask-input", _MASK_INPUT)
    parser.switch("--trust", _TRUST)


def _tell(parser: _Parser) -> None:
    """Learn from a log of the system's steps, going on from the run's checkpoint.

    Steps that the run already has count once. A log that cannot be read changes nothing. The
    options for reading it are by default the run's.

    example:
      mbrl-il tell runs/rig monday.csv
    """
    parser.add("folder", "DIR", "the run folder, which `init` begins")
    parser.add("log", "LOG", "a CSV, spreadsheet, Parquet or npz file, or a Minari dataset")
    parser.settings("log_columns", "encoding", "decimal", "sheet", "time_format")
    parser.switch("--trust", _TRUST)


def _report(parser: _Parser) -> None:
    """Write one self-contained HTML page about a run, or one that compares several.

    A run's page shows return, regret, model error and time, and says what holds the run back.
    Runs that differ only in their seed are pooled by interquartile mean, with intervals.

    examples:
      mbrl-il report runs/pendulum
      mbrl-il report runs/a runs/b
    """
    parser.add("folders", "DIR", "a run, or a folder of runs", nargs="+")
    parser.add("--out", "FILE", "the page (default: report.html, in DIR if just one, else here)")


def _sweep(parser: _Parser) -> None:
    """Run seeds x settings x envs, in local processes or on a Ray cluster, and compare them.

    A failed run does not stop the others. A second call skips finished runs and resumes the rest.
    Any env but Gymnasium's own may be a real system, so its runs go one at a time, on this machine,
    unless FILE says `real_system: false`.

    FILE is YAML. Keys other than these four are options of `train` that every run shares:
      envs: [Pendulum-v1, {env: CartPole-v1, steps: 500}]
      seeds: 5                             # or a list
      settings:                            # each a name and its options
        default: {}
        ppo: {planner: ppo}
      grid: {explore_share: [0.1, 0.5]}    # every combination
      steps: 1000
    """
    parser.add("plan", "FILE", "the sweep")
    parser.add("--out", "DIR", "where the runs go (default: FILE's out, or runs/NAME)")
    parser.add("--workers", "N", "runs at once (default: one for each core)", type=int)
    parser.add("--ray", "ADDRESS", "a Ray cluster: ray://HOST:10001, or auto on a node")


def _rank(parser: _Parser) -> None:
    """Say which simulator to train in, from a little real data, and how sure that is.

    Real steps are taken once, to learn an approximate expert and its value. Each simulator is then
    scored by its error in what that value depends on. Lower is better.

    A SPEC is an env id, the import path of a factory, a run folder, or a mapping of: env (by
    default --base), kwargs, parameters, scale, action_noise, action_delay, transition_noise, seed.

    examples:
      mbrl-il rank Pendulum-v1 --sim 'heavy={scale: {m: 1.3}}' --sim 'late={action_delay: 1}'
      mbrl-il rank FrozenLake-v1 --grid kwargs.success_rate=0.2,0.35,0.5 --json
      mbrl-il rank --logs robot.csv --base Pendulum-v1 --grid m=0.8,1,1.2 --grid g=9,10,11
    """
    axes = f"a parameter, scale.NAME, kwargs.NAME, {', '.join(PLAIN_AXES)}"
    parser.add("env", "ENV", "the real system; leave it out to use logs alone", nargs="?")
    parser.add("--sim", "[NAME=]SPEC", "a simulator; repeat it", action="append")
    parser.add("--sims", "FILE", "YAML that maps names to specs")
    parser.add("--grid", "KEY=V1,V2", f"an axis of a grid of simulators: {axes}", action="append")
    parser.add("--base", "ENV", "the env that specs perturb (default: ENV, if Gymnasium's own)")
    parser.add("--steps", "N", "real steps (default: 2000; tables 20000; logs 0)", type=int)
    parser.add("--expert", "PATH", "a run folder, or the import path of a policy")
    parser.add("--seed", "S", "the same seed gives the same ranking", type=int)
    parser.settings("kwargs", "gamma", "reward", "terminated", "logs")
    parser.settings("log_columns", "encoding", "decimal", "sheet", "time_format")
    parser.add("--out", "DIR", "a new folder for the results (default: runs/ENV-TIME)")
    parser.add("--wandb", "PROJECT", "send the ranking table to this wandb project")
    parser.switch("--json", "print JSON in place of the table")


def _solve(parser: _Parser) -> None:
    """Compute the optimal policy and its discounted return from the table of ENV, with no step.

    ENV needs a table in the form of Gymnasium's toy-text envs. Time limits are ignored.

    examples:
      mbrl-il solve Taxi-v4
      mbrl-il solve FrozenLake-v1 --kwargs '{"map_name": "8x8"}' --gamma 0.95 --json
    """
    parser.add("env", "ENV", "a Gymnasium id, or your own env's import path")
    parser.settings("kwargs")
    parser.add("--gamma", "G", "the discount (default: 0.99)", type=float)
    parser.add("--tolerance", "T", "the most error in any state (default: 1e-6)", type=float)
    parser.switch("--json", "print one object, with the values and the policy")


COMMANDS: dict[str, tuple[str, Callable[[_Parser], None]]] = {
    "train": ("learn a policy from few real steps", _train),
    "resume": ("continue or extend a run", _resume),
    "eval": ("play a run's agent, and film it", _eval),
    "export": ("write a run's policy for use without mbrl-il", _export),
    "init": ("begin a run with no env, for ask and tell", _init),
    "ask": ("write the policy to run next, exploration included", _ask),
    "tell": ("learn from a log of what was run", _tell),
    "report": ("write an HTML page about a run, or compare runs", _report),
    "sweep": ("run seeds x settings x envs, locally or on Ray", _sweep),
    "rank": ("say which simulator to train in, from a little real data", _rank),
    "solve": ("compute the optimal policy of an env that has a table", _solve),
}
