"""Every option of a run. `train`, the flags and YAML files all read this one table."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from mbrl_il.config.options import check_options
from mbrl_il.errors import InputError

SLOTS = ("learner", "model", "loss", "planner", "collector", "explorer")
UNWRITTEN = "python_object"  # in a config, the key that stands for what YAML cannot hold
LOGGED_SYSTEM = "mbrl_il.logs.logged_system"  # the env of a run that has only logs
_LOG_FORMAT = ("encoding", "decimal", "sheet", "time_format")
_LEAST = {
    "steps": 0,
    "seed": 0,
    "eval_episodes": 0,
    "eval_every": 1,
    "episode_limit": 1,
    "simulator_steps": 1,
    "threads": 1,
    "round_steps": 1,
}


def _option(default: Any, metavar: str, meaning: str) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": meaning})


@dataclass(frozen=True)
class Settings:
    """The options of `train`. None leaves a choice to the spaces and the budget."""

    env: Any = _option(None, "ENV", "a Gymnasium id, or the import path of an env class or factory")
    _: KW_ONLY
    kwargs: dict | None = _option(None, "JSON", "arguments of the env, such as '{\"g\": 9.8}'")
    steps: int = _option(1000, "N", "the most real steps taken, unless you ask for evaluation")
    real_system: bool | None = _option(
        None, "BOOL", "false if the env is only a simulator (default: true unless Gymnasium's own)"
    )
    seed: int = _option(0, "S", "the same seed gives the same run")
    gamma: float | None = _option(
        None, "G", "the discount (default: 0.99, or 0.996 for a Box of three or more actions)"
    )
    eval_episodes: int | None = _option(
        None,
        "N",
        "episodes of an evaluation, counted apart (default: 0 on a real system, else as needed)",
    )
    eval_every: int = _option(1, "N", "evaluate every Nth round, and the last")
    episode_limit: int | None = _option(
        None, "N", "cut episodes after N steps (default: the env's time limit, or 1000)"
    )
    memory: Any = _option(
        "auto", "N", "past steps that the agent remembers (default: auto, found from the data)"
    )
    ignore_useless: bool = _option(True, "", "ignore the channels that help to predict nothing")
    quantities: bool | None = _option(
        None, "BOOL", "find discrete columns that are quantities (default: unless you name parts)"
    )
    learner: Any = _option(None, "NAME", "fits the model")
    model: Any = _option(None, "NAME", "the model that the learner fits")
    loss: Any = _option(None, "NAME", "what the learner minimises")
    planner: Any = _option(None, "NAME", "finds a policy in the model")
    collector: Any = _option(None, "NAME", "spends the real steps")
    explorer: Any = _option(None, "NAME", "chooses the exploratory policy")
    explore_share: float | None = _option(
        None, "P", "the share of real steps that explore (default: 0.5)"
    )
    round_steps: int | str | None = _option(
        None, "N", "real steps a round, or a schedule that grows: table or network"
    )
    reward: Any = _option(None, "PATH", "a known reward function of (s, a, s') (default: learned)")
    terminated: Any = _option(None, "PATH", "a known termination function (default: learned)")
    relabel_goals: bool = _option(True, "", "learn a goal task's reward from its compute_reward")
    baseline: Any = _option(
        None, "PATH", "your controller, to start from and to beat: an import path or a run folder"
    )
    limits: Any = _option(
        None, "JSON", "not to cross, as in '{obs_1: [null, 335]}', or a function of (s, a, s')"
    )
    logs: Any = _option(None, "FILE", "logged transitions to learn from before any real step")
    cautious: bool = _option(
        True, "", "from logs alone, leave their controller only as far as they support"
    )
    log_columns: dict | None = _option(None, "JSON", "maps our column names to those of the logs")
    encoding: str | None = _option(None, "NAME", "of a text log, such as cp1252 (default: UTF-8)")
    decimal: str | None = _option(None, "MARK", "the decimal mark of a text log: . or ,")
    sheet: str | None = _option(None, "NAME", "the sheet of a workbook that holds the log")
    time_format: str | None = _option(
        None, "PATTERN", "of a log's time stamps, as strptime takes it (default: found from them)"
    )
    discrete: Any = _option(
        None, "LIST", "with logs and no env, the columns that are categories, as in '[action]'"
    )
    simulator: Any = _option(None, "SPEC", "train in this simulator first, as `rank` names one")
    simulator_steps: int | None = _option(
        None, "N", "steps taken in the simulator (default: 2000, or 30000 for a table)"
    )
    track_regret: bool = _option(True, "", "log regret and model error each round")
    certificate: Any = _option(
        None,
        "JSON",
        "bound the regret from counts, and stop below a tolerance (finite problems), as in "
        '\'{"reward_range": [0, 1], "tolerance": 0.1}\'',
    )
    rehearse: bool = _option(True, "", "try the components on made-up rows before any real step")
    device: str = _option("cpu", "NAME", "the torch device")
    threads: int = _option(1, "N", "torch threads while training")
    group: str | None = _option(None, "NAME", "pools runs in reports and on wandb")
    wandb: str | bool | None = _option(None, "PROJECT", "also log to this wandb project")

    @staticmethod
    def checked(options: Mapping[str, Any]) -> "Settings":
        """Settings from a user's options, or an error that names the one at fault."""
        settings = Settings(**check_options(Settings, options, "train"))
        if settings.env is None and isinstance(settings.logs, str | Path):
            if options.get("steps") or settings.eval_episodes:
                raise InputError("With logs and no env, there can be no steps or eval_episodes.")
            log = {"path": str(Path(settings.logs).resolve()), "columns": settings.log_columns}
            given = settings.log_format | {"discrete": settings.discrete}
            log |= {name: value for name, value in given.items() if value is not None}
            settings = replace(settings, env=LOGGED_SYSTEM, kwargs=log, steps=0)
        if settings.env is None:
            raise InputError("Name an env: a Gymnasium id such as Pendulum-v1, or your own.")
        for name, value in options.items():
            if isinstance(value, dict) and UNWRITTEN in value:
                raise InputError(
                    f"The option {name} was a Python object ({value[UNWRITTEN]}), which a config "
                    f"cannot hold. Give it again, as in mbrl_il.resume(folder, {name}=...)."
                )
        for name, least in _LEAST.items():
            number = getattr(settings, name)
            if isinstance(number, int | float) and not number >= least:
                raise InputError(f"{name} must be at least {least}, not {number}.")
        if isinstance(schedule := settings.round_steps, str) and schedule not in (
            "table",
            "network",
        ):
            raise InputError(
                f"round_steps must be a number, 'table' or 'network', not {schedule!r}."
            )
        return settings

    @property
    def log_format(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _LOG_FORMAT}

    def options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self)}
