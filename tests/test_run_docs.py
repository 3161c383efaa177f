"""The examples of docs/runs.md, cli.md and sweeps.md."""

import re
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

import mbrl_il
from mbrl_il.cli import main
from mbrl_il.runs.settings import Settings
from mbrl_il.runs.sweep.jobs import plan_jobs
from tests.run_toys import timeless

DOCS = Path(__file__).parents[1] / "docs"


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_the_python_example():
    exec(example("runs.md", "python"), names := {})
    assert len(names["agent"].data) == 1000 and names["run"].agent.score > 0.7


def test_the_config_and_the_flags_make_the_same_run():
    Path("mine.py").write_text(example("cli.md", "python"))
    Path("lake.yaml").write_text(example("cli.md", "yaml"))
    for command in example("cli.md", "sh").splitlines():
        assert main(shlex.split(command)[1:]) == 0
    del sys.modules["mine"]
    first, second = (timeless(mbrl_il.load(f"runs/{name}").metrics) for name in "ab")
    assert first == second and first[0]["model/note"] == 0.001


def test_every_option_is_listed():
    page = (DOCS / "cli.md").read_text()
    assert [each.name for each in fields(Settings) if f"`{each.name}`" not in page] == []


def test_the_sweep_example():
    jobs = plan_jobs(yaml.safe_load(example("sweeps.md", "yaml")), Path("runs"))
    assert len(jobs) == 16 and jobs[-1].run(threads=1) is None
    assert len(mbrl_il.load(jobs[-1].folder).data) == 200
