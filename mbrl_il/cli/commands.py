"""What each command does. Its flags are its keywords.

Each imports only what it needs, so that neither a mistake nor `solve` waits for torch.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from json import dumps
from typing import TYPE_CHECKING, Any

import mbrl_il
from mbrl_il.cli.parser import PLAIN_AXES
from mbrl_il.config import layout
from mbrl_il.config.settings import Settings
from mbrl_il.config.text import expanded, parse, read_config
from mbrl_il.errors import InputError
from mbrl_il.metrics import NOT_MARKOV, describe_return, last_test

if TYPE_CHECKING:
    from mbrl_il.agent import Agent
    from mbrl_il.runs.run import Run

_FORMAT = ("encoding", "decimal", "sheet", "time_format")
# The values of all other flags are YAML.
_TEXT = ("env", "out", "logs", "group", "wandb", "expert", *_FORMAT)
_GROUPS = ("kwargs.", "parameters.", "scale.")


def train(config: str | None = None, **flags: Any) -> None:
    options = _options(config, flags)
    out = options.pop("out", None)
    Settings.checked(options)
    _carry_out(lambda: mbrl_il.Run(out=True if out is None else out and str(out), **options))


def resume(folder: str, **flags: Any) -> None:
    _carry_out(lambda: mbrl_il.Run.resume(folder, **_values(flags)))


def _carry_out(start: Callable[[], "Run"]) -> None:
    """Finish a run, and say what it achieved and where to look."""
    from mbrl_il.runs.training import finish
    from mbrl_il.systems.signals import sigterm_as_exit

    with sigterm_as_exit():
        run = start()
        if run.folder:
            run.advice = _command("resume", run.folder.path)
        agent = finish(run, progress=True)
    if not agent.metrics:
        print("The run has no env and no data. Go on with `mbrl-il ask` and `mbrl-il tell`.")
        return
    last = agent.metrics[-1]
    print(f"{last['real_steps']:,} real steps, and {last['eval_steps']:,} more in evaluation.")
    if tested := last_test(agent.metrics, agent.round):
        print(f"Agent kept: round {agent.round}. On fresh starts, {describe_return(tested)}.")
    elif isinstance(run.env, mbrl_il.SpacesOnly):
        print(f"Agent kept: round {agent.round}.")
    else:
        print(f"Agent kept: round {agent.round}. To measure its return, run `mbrl-il eval`.")
    _describe(agent)


def _describe(agent: "Agent") -> None:
    from mbrl_il.reports.gain import describe_gain
    from mbrl_il.reports.safeguards import describe_safeguards

    last = agent.metrics[-1]
    if said := describe_safeguards(agent.metrics):
        print(" ".join(said))
    if "memory/finding" in last and agent.verdict.cause != "memory":  # or the verdict says it
        print(last["memory/finding"])
    if last.get("certificate/regret_status") == NOT_MARKOV:
        print("No regret is certified, because the observation is not Markov.")
    elif "certificate/regret" in last:
        ending = ", within the tolerance" if last["certificate/met"] else ""
        print(f"The last policy's certified regret is {last['certificate/regret']:.3g}{ending}.")
    if agent.folder:
        print(f"Report: {agent.folder / layout.REPORT}")
    if gain := describe_gain(last):
        print(*gain)
    print(agent.verdict)


def _command(*words: object) -> str:
    quote = shlex.join if os.name == "posix" else subprocess.list2cmdline
    return quote(["mbrl-il", *map(str, words)])


def init(folder: str, config: str | None = None, **flags: Any) -> None:
    from mbrl_il.systems.spaces_only import as_space

    options = _options(config, flags)
    given = {name: options.pop(name, None) for name in ("observation_space", "action_space")}
    spaces: dict = {name: as_space(space) for name, space in given.items() if space is not None}
    if options.keys() & {"env", "kwargs", "out"}:
        raise InputError("`init` takes no env, kwargs or out. For a run with an env, use `train`.")
    if spaces.keys() == given.keys():
        system = mbrl_il.SpacesOnly(**spaces)
    else:
        if options.get("logs") is None:
            raise InputError("Give --observation-space and --action-space, or --logs.")
        log = Settings.checked(options | {"steps": 0}).kwargs or {}
        system = mbrl_il.logs.logged_system(**log, **spaces)
    mbrl_il.Run(system, out=folder, **options).close()
    print(f"Observations: {system.observation_space}\nActions: {system.action_space}")
    print(f"Next: {_command('ask', folder, 'next.onnx')}")


def ask(folder: str, file: str, trust: bool = False, mask_input: bool = False) -> None:
    layout.existing_run(folder)

    from mbrl_il.exporting import is_onnx

    is_onnx(file)  # before any learning
    with closing(mbrl_il.Run.resume(folder, trust=trust)) as run:
        run.advice = _command("ask", folder, file)
        print(run.ask().export(file, mask_input=mask_input))


def tell(folder: str, log: str, trust: bool = False, **flags: Any) -> None:
    layout.existing_run(folder)
    with closing(mbrl_il.Run.resume(folder, trust=trust)) as run:
        run.advice = _command("tell", folder, log)
        new = run.tell(log, **_values(flags))
    found = f"Learned from {new:,} new steps" if new else f"{log} holds no new steps"
    print(f"{found}. The run has {len(run.data):,} in all.")
    if new:
        _describe(run.agent)


def eval(folder: str, kwargs: str = "{}", json: bool = False, **flags: Any) -> None:
    for name, least in (("episodes", 1), ("seed", 0)):
        if flags.get(name, least) < least:
            raise InputError(f"--{name} must be at least {least}, not {flags[name]}.")
    run, arguments = layout.existing_run(folder), _env_arguments(kwargs)

    from mbrl_il.runs.evaluation import evaluate_folder

    test = evaluate_folder(run, kwargs=arguments or None, **flags)
    print(dumps(test) if json else f"{describe_return(test).capitalize()}.")


def export(
    folder: str, file: str | None = None, trust: bool = False, mask_input: bool = False
) -> None:
    run = layout.existing_run(folder)

    from mbrl_il.storage.saved_agent import load_trusted

    agent = load_trusted(run, trust=trust)
    print(agent.export(file or run / "policy.pt2", mask_input=mask_input))


def report(**flags: Any) -> None:
    print(mbrl_il.report(**flags))


def sweep(**flags: Any) -> int:
    return int(any(outcome.error for outcome in mbrl_il.sweep(**flags, say=print)))


def rank(
    env: str | None = None,
    sim: Sequence[str] = (),
    sims: str | None = None,
    grid: Sequence[str] = (),
    base: str | None = None,
    json: bool = False,
    **flags: Any,
) -> None:
    named = [*(read_config(sims).items() if sims else ()), *map(_named_spec, sim), *_grid(grid)]
    if not named:
        raise InputError("Name the simulators with --sim, --sims or --grid.")
    simulators = {}
    for name, spec in named:
        if name in simulators:
            raise InputError(f"Two simulators are named {name!r}.")
        unbased = base and isinstance(spec, dict) and spec.get("env") is None
        simulators[name] = spec | {"env": base} if unbased else spec
    ranking = mbrl_il.rank(env, simulators, **{"out": True} | _values(flags))
    print(ranking.to_json() if json else ranking)
    print(f"The table, JSON and plot are in {ranking.expert.folder}.", file=sys.stderr)


def _named_spec(text: str) -> tuple[str, Any]:
    name, _, spec = text.partition("=") if "=" in text.partition("{")[0] else (text, "", text)
    return name, parse(spec, f"--sim {name}") if spec.startswith("{") else spec


def _grid(axes: Sequence[str]) -> list[tuple[str, Any]]:
    from mbrl_il.simulators import grid

    options: dict[str, Any] = {}
    for axis in axes:
        key, _, text = axis.partition("=")
        values = parse(f"[{text}]", f"--grid {key}")
        if not values:
            raise InputError(f"--grid takes KEY=V1,V2,..., not {axis!r}.")
        if key in PLAIN_AXES:
            options[key] = values
        else:  # a MuJoCo parameter has a dot of its own, as in scale.mass.torso
            group, name = key.split(".", 1) if key.startswith(_GROUPS) else ("parameters", key)
            options.setdefault(group, {})[name] = values
    return list(grid(**options).items()) if options else []


def solve(
    env: str, kwargs: str = "{}", gamma: float = 0.99, tolerance: float = 1e-6, json: bool = False
) -> None:
    from mbrl_il.systems.making import make_env

    with make_env(env, _env_arguments(kwargs)) as made:
        mdp = mbrl_il.FiniteMDP.from_env(made, gamma)
        first_action = made.action_space.start  # type: ignore[attr-defined]
    solution = mdp.solve(tolerance)
    best, error = solution.optimal_return, solution.error_bound
    if json:
        sizes = {"states": mdp.states, "actions": mdp.actions, "gamma": mdp.gamma}
        policy = (solution.policy + first_action).tolist()
        tables = {"values": solution.values.tolist(), "policy": policy}
        print(dumps({"optimal_return": best, "error_bound": error} | sizes | tables))
    else:
        print(f"{env}: {mdp.states} states, {mdp.actions} actions, gamma {mdp.gamma}")
        print(f"optimal return {best:.6f} (to within {error:.1e})")


def _options(config: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    return expanded(expanded({}, read_config(config) if config else {}), _values(flags))


def _values(flags: dict[str, Any]) -> dict[str, Any]:
    return {
        name: parse(text, f"--{name}") if isinstance(text, str) and name not in _TEXT else text
        for name, text in flags.items()
    }


def _env_arguments(text: str) -> dict[str, Any]:
    if not isinstance(kwargs := parse(text, "--kwargs"), dict):
        raise InputError(f"--kwargs must be a JSON object, not {text}.")
    return kwargs
