"""Play a run's agent in its env, and print the mean return.

The policy is deterministic, and episode i starts from reset seed 10000 + i, as in training.
The env and any classes that DIR/config.yaml names are imported."""

import argparse
import json
from contextlib import closing
from pathlib import Path

from mbrl_il.errors import InputError
from mbrl_il.runs import layout
from mbrl_il.runs.config import parse, read_config
from mbrl_il.runs.imports import import_components


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  mbrl-il eval runs/pendulum --episodes 50 --video pendulum.mp4"
    add = parser.add_argument
    add("folder", metavar="DIR", help="the run folder")
    add("--episodes", type=int, default=20, metavar="N", help="how many to play (default: 20)")
    add("--video", type=Path, metavar="FILE", help="record the first one, as .mp4 or .gif")
    add("--env", help="play in this env, which has the same spaces (default: the run's)")
    add("--kwargs", metavar="JSON", help="arguments of the env, over the run's")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = read_config(layout.existing_run(args.folder) / layout.CONFIG)
    source, kwargs = args.env or config.get("env"), parse(args.kwargs or "{}", "--kwargs")
    if args.episodes < 1:
        raise InputError(f"--episodes must be at least 1, not {args.episodes}.")
    if not isinstance(source, str):
        raise InputError("This run's env was a Python object. Name it with --env.")
    if not isinstance(kwargs, dict):
        raise InputError(f"--kwargs must be a JSON object, not {args.kwargs}.")
    if source == config.get("env"):
        kwargs = (config.get("kwargs") or {}) | kwargs

    from mbrl_il.runs.environments import make_env, require_spaces
    from mbrl_il.runs.evaluation import Evaluator, can_copy
    from mbrl_il.runs.journal import Journal
    from mbrl_il.runs.saved_agent import load
    from mbrl_il.runs.video import Filmed
    from mbrl_il.system import episode_limit

    import_components(config)
    agent = load(Path(args.folder) / layout.AGENT)
    with closing(
        make_env(source, kwargs | ({"render_mode": "rgb_array"} if args.video else {}))
    ) as env:
        require_spaces(env, agent.problem)
        journal = Journal(Path(args.folder) / layout.TRANSITIONS, agent.problem)
        if not (args.env or args.kwargs) and journal.path.exists():
            journal.read()
            journal.require_env(env)
        limit = config.get("episode_limit") or episode_limit(env)
        played = Filmed(env, args.video) if args.video else env
        evaluator = Evaluator(played, agent.problem, limit, copies=can_copy(source, env))
        row = evaluator.score(agent.policy, args.episodes)
        if isinstance(played, Filmed):
            played.finish()
    score = {key.removeprefix("eval/"): number for key, number in row.items()}
    sentence = "Mean return {return:.6g} (deviation {return_std:.3g}) over {episodes} episodes."
    print(json.dumps(score) if args.json else sentence.format(**score))
