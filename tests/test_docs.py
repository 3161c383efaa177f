"""The examples of the README and the docs."""

import re
import shlex
import sys
import types
from dataclasses import fields
from pathlib import Path

import pytest

import mbrl_il
from mbrl_il import defaults
from mbrl_il.cli import main
from mbrl_il.config.settings import Settings
from mbrl_il.config.text import parse
from mbrl_il.runs.sweep.jobs import plan_jobs
from tests.run_toys import timeless

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ["../README.md", *sorted(page.name for page in DOCS.glob("*.md"))]


def trained(page):
    return len(page.agent.data) == page.agent.metrics[-1]["real_steps"] > 0


# What each page's prose promises of its examples, beyond their own assertions.
PROMISES = {
    "runs.md": lambda page: len(page.agent.data) == 1000 and page.run.agent.score > 0.7,
    "simulators.md": lambda page: trained(page) and page.ranking[0].name == "close",
    "generative.md": trained,
    "extending.md": trained,
    "losses.md": lambda page: trained(page) and abs(page.agent.model.weights[0] - 0.75) < 0.1,
}


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def example(page, language):
    return examples(page, language)[0]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_the_python_examples_run_and_keep_their_promises(page, monkeypatch):
    def quicker(problem):
        options = usual(problem)
        options["leader"]["extra_updates"] //= 2
        options["gradient"]["base_iterations"] //= 2
        return options

    usual = defaults.options
    monkeypatch.setattr(defaults, "options", quicker)
    module = types.ModuleType("example")
    module.__file__ = str(Path("example.py").resolve())
    monkeypatch.setitem(sys.modules, "example", module)
    exec("\n".join(examples(page, "python")), vars(module))
    assert page not in PROMISES or PROMISES[page](module)


@pytest.mark.parametrize("page", ["finite.md", "logs.md", "simulators.md", "generative.md"])
def test_no_example_escapes_the_run(page):
    assert len(examples(page, "python")) == 2 + (page == "logs.md")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    path = DOCS / page
    links = re.findall(r"\]\((?!http|#)([\w./-]+)", path.read_text())
    assert [link for link in links if not (path.parent / link).exists()] == []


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
    jobs = plan_jobs(parse(example("sweeps.md", "yaml"), "sweeps.md"), Path("runs"))
    assert len(jobs) == 16 and jobs[-1].run(threads=1) is None
    assert len(mbrl_il.load(jobs[-1].folder).data) == 200
