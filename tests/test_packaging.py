"""The package trains outside the checkout, however it was installed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def call(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, tmp_path):
    project, site, pip = tmp_path / "project", tmp_path / "site", [sys.executable, "-m", "pip"]
    for folder in ("mbrl_il", "agents", "envs"):
        shutil.copytree(
            ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, project)
    if source == "wheel":
        call(*pip, "wheel", *OFFLINE, "--wheel-dir", tmp_path, project)
        (target,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            call(*git, *words)
        target = f"git+{project.as_uri()}"
    call(*pip, "install", *OFFLINE, "--target", site, target)
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"bin", "mbrl_il"}
    assert (site / "mbrl_il" / "py.typed").exists()

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert (
        str(site)
        in call(sys.executable, "-c", "import mbrl_il; print(mbrl_il)", **outside).decode()
    )
    call(
        site / "bin" / "mbrl-il",
        "train",
        "FrozenLake-v1",
        "--steps",
        100,
        "--out",
        "run",
        **outside,
    )
    last = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["real_steps"] == 100
    assert (tmp_path / "run" / "report.html").exists()
