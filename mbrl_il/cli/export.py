"""Write a run's deterministic policy as a torch.export file, which runs without mbrl-il."""

import argparse
from pathlib import Path

from mbrl_il.runs import layout
from mbrl_il.runs.config import read_config
from mbrl_il.runs.imports import import_components

_EPILOG = """\
example:
  mbrl-il export runs/pendulum policy.pt2

then, with only torch installed:
  policy = torch.export.load("policy.pt2").module()
  actions = policy(observations)  # a batch of each"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument("folder", metavar="DIR", type=Path, help="the run folder")
    parser.add_argument("file", metavar="FILE", nargs="?", help="(default: DIR/policy.pt2)")


def run(args: argparse.Namespace) -> None:
    import_components(read_config(layout.existing_run(args.folder) / layout.CONFIG))

    from mbrl_il.runs.saved_agent import load

    print(load(args.folder).export(args.file or args.folder / "policy.pt2"))
