import json
import os
import subprocess
import sys
from pathlib import Path

import imageio.v3
import pytest
import torch

import mbrl_il
from mbrl_il.cli import main
from mbrl_il.config.text import read_config
from tests.run_toys import QUICK, same_data, timeless

COMMANDS = ["train", "resume", "eval", "export", "init", "ask", "tell"]
COMMANDS += ["report", "sweep", "rank", "solve"]
CHAIN = "tests.run_toys.Chain"
USERS_MODULE = """
from tests.run_toys import Slider
from mbrl_il.learners.leader import FollowTheLeader

class Mine(FollowTheLeader):
    def __init__(self, problem, *, mark: float = 0, **options):
        super().__init__(problem, **options)
        self.mark = mark

    def update(self, data, value, rng):
        return super().update(data, value, rng) | {"mark": self.mark}
"""
WATCHED = """
import runpy, sys

def watch(event, arguments):
    if event.startswith("socket."):
        print("NETWORK", event)

sys.addaudithook(watch)
runpy.run_module("mbrl_il", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_help_explains_every_command_without_loading_the_library():
    script = f"""
import contextlib, sys
from mbrl_il.cli import main
for words in [[], *zip({COMMANDS})]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
assert not {{"torch", "numba", "gymnasium"}} & sys.modules.keys()
"""
    shown = python("-c", script).stdout
    assert all(f"usage: mbrl-il {command}" in shown for command in COMMANDS)
    assert "--eval-episodes" in shown and "table-fqi" in shown


def test_two_fresh_processes_agree_and_keep_to_their_folder(tmp_path):
    Path("mine.py").write_text(USERS_MODULE)
    learner = "learner: {class_path: mine.Mine, init_args: {mark: 1e-3, updates: 3}}"
    Path("run.yaml").write_text(f"env: mine.Slider\nsteps: 500\n{learner}\neval_episodes: 2")
    (home := tmp_path / "home").mkdir()
    for name in "ab":
        flags = "--config", "run.yaml", "--steps=100", "--planner.iterations", "2", "--out", name
        isolated = {"HOME": str(home), "TMPDIR": str(home), "PYTHONHASHSEED": str(ord(name))}
        done = python("-B", "-c", WATCHED, "train", *flags, **isolated)
        assert "NETWORK" not in done.stdout and "100/100" in done.stderr and "score" in done.stderr
        assert "On fresh starts, mean return" in done.stdout
    first, second = mbrl_il.load("a"), mbrl_il.load("b")
    assert same_data(first, second) and timeless(first.metrics) == timeless(second.metrics)
    assert first.metrics[-1]["model/mark"] == 0.001 and first.metrics[-1]["real_steps"] == 100
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "a",
        "b",
        "home",
        "mine.py",
        "run.yaml",
    ]
    assert not list(home.iterdir())


def test_train_resume_eval_and_report(capsys):
    assert main(["train", CHAIN, "--steps", "100", "--eval_episodes=5", "--no-track-regret"]) == 0
    (folder,) = map(str, Path("runs").iterdir())
    assert main(["resume", folder, "--steps", "150"]) == 0
    assert "150 real steps" in capsys.readouterr().out
    assert main(["eval", folder, "--episodes", "5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["return"] == mbrl_il.load(folder).score
    assert main(["train", "--config", f"{folder}/config.yaml", "--out", "again"]) == 0
    assert same_data(mbrl_il.load(folder), mbrl_il.load("again"))
    assert main(["report", folder, "again"]) == 0
    assert "2 runs compared" in Path("report.html").read_text()


def test_eval_starts_from_the_seed_that_it_is_given(capsys):
    agent = mbrl_il.train("FrozenLake-v1", steps=600, eval_episodes=30, eval_every=12, out="run")
    assert main(["eval", "run", "--episodes", "30", "--seed", "10000", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["return"] == agent.metrics[-1]["eval/return"] != agent.score
    assert found["return_low"] < found["return"] < found["return_high"]


def test_an_exported_policy_runs_without_the_package():
    options = QUICK | {"eval_episodes": 0, "track_regret": False}
    agent = mbrl_il.train("Pendulum-v1", steps=20, out="run", **options)
    assert main(["export", "run", "policy.pt2"]) == 0
    script = """
import sys, torch
sys.modules["mbrl_il"] = sys.modules["gymnasium"] = None
print(torch.export.load("policy.pt2").module()(torch.tensor([[0.6, 0.8, 3.0]])).item())
"""
    exported = float(python("-c", script).stdout)
    assert exported == pytest.approx(agent.predict([0.6, 0.8, 3.0])[0].item(), abs=1e-6)


def test_eval_refuses_another_map_or_other_spaces(capsys):
    mbrl_il.train("FrozenLake-v1", kwargs={"map_name": None}, steps=10, eval_episodes=0, out="run")
    assert main(["eval", "run"]) == main(["eval", "run", "--env", "Taxi-v4"]) == 1
    said = capsys.readouterr().err
    assert "draws its map at random" in said and "needs the obs space Discrete(64)" in said


@pytest.mark.parametrize("video", ["lake.gif", "lake.mp4"])
def test_eval_films_the_first_episode(video, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    kwargs = {"desc": ["SFG"], "is_slippery": False}
    mbrl_il.train("FrozenLake-v1", kwargs=kwargs, steps=100, out="run", track_regret=False)
    assert main(["eval", "run", "--episodes", "3", "--video", video]) == 0
    frames = [torch.tensor(frame) for frame in imageio.v3.imiter(video)]
    assert len(frames) == 3 and not torch.equal(frames[0], frames[2])


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("SIGINT", 130, "interrupted"),
        ("SIGTERM", 143, "terminated"),
        ("SIGHUP", 129, "kept in"),
        ("raise", 1, "unplugged"),
        ("nan", 1, "NaN"),
    ],
)
def test_a_stop_midway_keeps_the_data(fault, status, message, capsys):
    flags = "--kwargs.fault", fault, "--kwargs.at=74", "--eval-episodes", "0", "--out", "run"
    assert main(["train", CHAIN, "--steps", "120", *flags]) == status
    said = capsys.readouterr().err
    assert message in said and "mbrl-il resume" in said
    kept = 74 if fault.startswith("SIG") else 73  # a stop waits for the step in progress
    assert len(mbrl_il.load("run").data) == kept
    assert main(["resume", "run"]) == 0
    assert [row["real_steps"] for row in mbrl_il.load("run").metrics] == [
        50,
        kept + (fault == "nan"),
        120,
    ]
    assert read_config("run/config.yaml")["kwargs"]["at"] == 74


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train"], "Name an env"),
        (["train", "Nothing-v0"], "Cannot make the env"),
        (["train", "Pendulum-v1", "--kwargs", '{"gravity": 1}'], "gravity"),
        (["train", "Pendulum-v1", "--kwargs", "{g"], "not valid YAML or JSON"),
        (["train", "Pendulum-v1", "--steps", "lots"], "whole number"),
        (["train", "Pendulum-v1", "--config", "absent.yaml"], "Cannot read absent.yaml"),
        (["train", "Pendulum-v1", "--learner.speed", "1"], "no option 'speed'"),
        (["train", "Pendulum-v1", "--eval_evry=2"], "Did you mean 'eval_every'"),
        (["solve", "Taxi-v4", "--kwargs", "[1]"], "must be a JSON object"),
        (["rank", "Pendulum-v1"], "Name the simulators"),
        (["rank", "Pendulum-v1", "--sim", "a={}", "--sim", "a={}"], "Two simulators are named"),
        (["rank", "Pendulum-v1", "--sim", "a={}", "--gamma", "high"], "must be a number"),
        (["eval", "absent", "--episodes", "0"], "--episodes must be at least 1"),
        (["resume", "absent"], "not a run folder"),
        (["eval", "absent"], "not a run folder"),
        (["report", "absent"], "not a run folder"),
    ],
)
def test_bad_input_gets_one_message(words, message, capsys):
    assert main(words) == 1
    said = capsys.readouterr().err
    assert said.startswith("mbrl-il: error: ") and message in said and "Traceback" not in said
    assert not list(Path().iterdir())
