"""What the defaults do on a rig: one instance, whose every step is costly."""

import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import mbrl_il
from mbrl_il import CountLearner
from mbrl_il.cli import main
from mbrl_il.errors import EnvError, InputError
from mbrl_il.logs import write_transitions
from tests.run_toys import QUICK, Chain, Echo, Scripted, Slider, same_data


class Rig(Chain):
    """Notes every call, on whichever instance."""

    calls = []

    def reset(self, **kwargs):
        self.calls.append("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self.calls.append("step")
        return super().step(action)

    def close(self):
        self.calls.append("close")


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Rig.calls.clear()


def test_steps_is_every_step_and_they_are_on_disk(capsys):
    agent = mbrl_il.train(Rig, steps=120)
    assert Rig.calls == (["reset"] + ["step"] * 10) * 12 + ["close"]
    (folder,) = Path("runs").absolute().iterdir()
    assert capsys.readouterr().err.count(str(folder)) == 1
    assert agent.folder == folder and same_data(mbrl_il.load(folder), agent)
    assert "on-policy episodes" in (folder / "report.html").read_text()


def test_rows_give_the_returns_of_the_episodes_that_were_played():
    agent = mbrl_il.train(Chain, steps=100, out=False)
    rows = agent.data.latest()
    returns, explored = rows.reward.view(5, 10).sum(1), rows.exploratory.view(5, 10).any(1)
    row = agent.metrics[-1]
    assert row["train/return"] == pytest.approx(returns[~explored].mean().item())
    assert row["train/exploring_return"] == pytest.approx(returns[explored].mean().item())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("env", "options", "real"),
    [
        (lambda: "FrozenLake-v1", {}, False),
        (lambda: gym.make("FrozenLake-v1"), {}, False),
        (lambda: type("Bridge", (gym.Wrapper,), {})(gym.make("FrozenLake-v1")), {}, True),
        (lambda: gym.wrappers.TimeLimit(Chain(), 5), {}, True),
        (lambda: Chain, {"real_system": False}, False),
        (lambda: "FrozenLake-v1", {"real_system": True}, True),
    ],
)
def test_only_a_known_simulator_is_evaluated_and_left_unsaved(env, options, real):
    agent = mbrl_il.train(env(), steps=20, **options)
    assert (agent.metrics[-1]["eval_steps"] == 0) == Path("runs").exists() == real


def test_evaluation_that_was_asked_for_is_counted():
    agent = mbrl_il.train(Rig, steps=100, eval_episodes=3)
    assert agent.metrics[-1]["eval_steps"] == 90  # two rounds, and the agent kept
    assert Rig.calls.count("step") == 190


@pytest.mark.parametrize("made", [True, False])
@pytest.mark.parametrize(
    ("fault", "stop", "kept"),
    [
        ("raise", EnvError, 73),
        ("SIGINT", KeyboardInterrupt, 74),
        ("SIGTERM", SystemExit, 74),
        ("SIGHUP", SystemExit, 74),
    ],
)
def test_the_env_is_closed_on_every_way_out(fault, stop, kept, made):
    kwargs = {"fault": fault, "at": 74}
    with pytest.raises(stop) as caught:
        mbrl_il.train(Rig, kwargs=kwargs) if made else mbrl_il.train(Rig(**kwargs))
    assert Rig.calls[-2:] == ["step", "close"]
    assert len(mbrl_il.load(caught.value.agent.folder).data) == kept
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL


def test_the_env_is_closed_when_a_run_is_refused_left_or_never_begun():
    with pytest.raises(InputError):
        mbrl_il.train(Rig, planner="absent")
    for _ in mbrl_il.Run(Rig):
        break
    with mbrl_il.Run(Rig):
        pass
    assert Rig.calls.count("close") == 3
    mbrl_il.train(Rig(), steps=10)  # the user's own instance, which they may go on using
    assert Rig.calls.count("close") == 3


def test_a_stop_does_not_wait_for_a_step_that_hangs():
    class Hanging(Rig):
        def step(self, action):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

    start = time.monotonic()
    with pytest.raises(SystemExit):
        mbrl_il.train(Hanging)
    assert time.monotonic() - start < 30 and Rig.calls[-1] == "close"


SCRIPT = """
import os, signal, sys
{heater}
step = Heater.step

def witnessed(self, watts):
    with open("steps", "a") as file:
        file.write(".")
    obs, *rest = step(self, watts)
    if os.path.getsize("steps") == 170:
        os.kill(os.getpid(), signal.SIGTERM)
    return (obs * 0 - 9999 if os.path.getsize("steps") == 80 else obs), *rest

Heater.step = witnessed
agent = eval(sys.argv[1])
print(*agent.predict([[20], [55]])[0].ravel())
"""


@pytest.mark.slow
def test_the_heater_of_the_docs_survives_a_wild_reading_and_a_sigterm():
    root = Path(__file__).parents[1]
    heater = re.search("```python\n(.*?)\nagent =", (root / "docs/training.md").read_text(), re.S)
    Path("rig.py").write_text(SCRIPT.format(heater=heater[1]))

    def script(call):
        variables = os.environ | {"PYTHONPATH": str(root)}
        words = [sys.executable, "rig.py", call]
        return subprocess.run(words, env=variables, capture_output=True, text=True)

    stopped = script("mbrl_il.train(Heater, steps=300)")
    assert stopped.returncode == 143
    resumed = script(re.search("Continue with `(.*)`", stopped.stderr)[1])
    cold, hot = map(float, resumed.stdout.split())
    assert Path("steps").stat().st_size == 300 and cold > 1500 and hot < 500
    assert (stopped.stderr + resumed.stderr).count("row 80, where next_obs_0 is -9999") == 1
    (folder,) = Path("runs").iterdir()
    assert mbrl_il.load(folder).data.all().next_obs[79] == -9999


class Late(CountLearner):
    def update(self, data, value, rng):
        return super().update(data, value, rng) | {"typo": data.rounds < 2 or data.round}


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Rig, {"learner": Late}, "no real step was taken.*no attribute 'round'"),
        (Rig, {"planner": "ppo", "planner.n_epochs": "four"}, "no real step was taken"),
        (Echo(spaces.MultiDiscrete([65536] * 4), spaces.Discrete(2)), {}, "262,144 inputs"),
        (Echo(spaces.Discrete(10**7), spaces.Discrete(2)), {}, "declare them as a Box"),
        (gym.wrappers.NormalizeObservation(Slider()), {}, "NormalizeObservation keeps"),
        (gym.wrappers.NormalizeReward(Slider()), {}, "NormalizeReward keeps"),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(env, options, message):
    with pytest.raises(InputError, match=message):
        mbrl_il.train(env, **options)
    assert "reset" not in Rig.calls and not list(Path().iterdir())


def test_a_rehearsal_leaves_no_trace_even_in_a_component_that_is_already_built():
    def trained(**options):
        learner = CountLearner(mbrl_il.Problem(Chain.observation_space, Chain.action_space))
        return mbrl_il.train(Chain, steps=100, learner=lambda _: learner, out=False, **options)

    assert torch.equal(trained().model.counts, trained(rehearse=False).model.counts)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-0.1, 0.1, (2,), np.float64),
        spaces.Box(np.array([0.1, 0.3]), np.array([0.7, 0.9]), dtype=np.float64),
        spaces.Box(-0.1, 0.3, (2,), np.float16),
        spaces.Box(-3, 40, (2,), np.int32),
        spaces.Box(0, 200, (2,), np.uint8),
    ],
)
@pytest.mark.parametrize("wish", [-1000.0, 0.27, 1000.0])
def test_an_action_is_stored_predicted_and_exported_as_it_is_sent(space, wish):
    class Noting(Echo):
        def step(self, action):
            sent.append(action)
            return super().step(action)

    class Wishing(Scripted):
        def plan(self):
            return mbrl_il.Plan(Constant(), super().plan().value)

    class Constant(mbrl_il.Policy):
        def act(self, obs, rng=None):
            return wish + 0 * obs

    sent, options = [], {"learner.updates": 1, "explorer": "uniform", "track_regret": False}
    env = Noting(spaces.Box(0, 1, (2,)), space)
    agent = mbrl_il.train(env, steps=40, episode_limit=5, planner=Wishing, out=False, **options)
    rows = agent.data.all()
    np.testing.assert_array_equal(rows.action, sent)
    chosen = agent.predict([0.5, 0.5])[0]
    np.testing.assert_array_equal(chosen, rows.action[~rows.exploratory][-1])
    if wish > 0:
        exported = torch.export.load(agent.export("policy.pt2")).module()(torch.ones(1, 2))
        np.testing.assert_array_equal(exported[0], chosen)


def test_a_board_is_no_image():
    for shape, high in (((3, 3), 1), ((3, 3), 255), ((8, 8, 12), 1)):
        problem = mbrl_il.Problem(spaces.Box(0, high, shape, np.uint8), spaces.Discrete(9))
        assert problem.observations.width == np.prod(shape)


def test_an_explorer_that_samples_the_action_space_follows_the_seed():
    def trained(seed):
        options = {"explorer": lambda problem: lambda obs: problem.action_space.sample()}
        return mbrl_il.train(Chain, steps=60, seed=seed, out=False, **options)

    assert same_data(trained(0), trained(0)) and not same_data(trained(0), trained(1))


def test_a_run_from_another_runs_data_plays_new_random_numbers():
    options = QUICK | {"steps": 40, "explore_share": 1, "out": False, "track_regret": False}
    first = mbrl_il.train(Slider, **options).data
    rows = mbrl_il.train(Slider, logs=first, **options).data.all()
    assert not torch.isin(rows[40:].action, first.all().action).any()
    assert not torch.isin(rows[40:].obs, first.starts()).any()


def test_resume_mixes_in_no_other_system_unless_told_that_it_is_the_same():
    mbrl_il.train(Chain, kwargs={"at": 1}, steps=20, out="run")
    for change in ({"kwargs": {"at": 2}}, {"kwargs.at": 2}, {"env": Rig}):
        with pytest.raises(InputError, match="same_system"):
            mbrl_il.resume("run", steps=30, **change)
    assert len(mbrl_il.resume("run", steps=30, env=Chain, kwargs={"at": 1}).data) == 30
    assert main(["resume", "run", "--steps=40", "--kwargs", "{at: 2}", "--same-system"]) == 0


def test_resume_refuses_logs_that_have_grown():
    source = mbrl_il.train(Chain, steps=60, out=False)
    write_transitions("log.csv", source.data.all()[:40], source.problem)
    mbrl_il.train(Chain, steps=10, logs="log.csv", out="run")
    assert len(mbrl_il.resume("run", steps=20, logs="log.csv").data) == 60
    write_transitions("log.csv", source.data.all(), source.problem, overwrite=True)
    with pytest.raises(InputError, match="not the 40 rows"):
        mbrl_il.resume("run", steps=30, logs="log.csv")


def test_a_run_on_logs_alone_resumes_without_its_file_and_on_the_rig():
    source = mbrl_il.train(Slider, steps=40, out=False, **QUICK)
    write_transitions("log.csv", source.data.all(), source.problem)
    mbrl_il.train(logs="log.csv", out="run", **QUICK)
    Path("log.csv").unlink()
    assert len(mbrl_il.resume("run").data) == 40
    assert len(mbrl_il.resume("run", env=Slider, steps=10).data) == 50


def test_a_model_as_the_simulator_costs_no_reset():
    agent = mbrl_il.train(Slider, steps=40, out=False, **QUICK)
    resets = []
    env = type(
        "Counted", (Slider,), {"reset": lambda s, **k: resets.append(1) or Slider.reset(s, **k)}
    )
    mbrl_il.train(env, steps=10, simulator=agent, simulator_steps=50, out=False, **QUICK)
    assert len(resets) == 1


def test_a_wild_reward_in_evaluation_does_not_choose_the_agent():
    class Glitching(Slider):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, 1e12 if self.steps == 25 else reward, *rest

    options = QUICK | {"steps": 60, "eval_episodes": 3}
    wild, clean = (mbrl_il.train(env, **options) for env in (Glitching, Slider))
    assert (wild.round, wild.score) == (clean.round, pytest.approx(clean.score))
    assert wild.metrics[0]["eval/return"] == pytest.approx(clean.metrics[0]["eval/return"], abs=1)


@pytest.mark.parametrize("stop", [ValueError, SystemExit])
def test_a_stop_in_the_body_of_the_loop_closes_the_users_instance_once(stop):
    with pytest.raises(stop) as caught, mbrl_il.Run(Rig()) as run:
        for _ in run:
            if stop is SystemExit:
                os.kill(os.getpid(), signal.SIGTERM)
            raise ValueError
    assert Rig.calls[-2:] == ["step", "close"] and len(caught.value.agent.data) == 50


def test_a_closed_run_takes_no_more_steps():
    for _ in (run := mbrl_il.Run(Rig, steps=200)):
        run.close()
    assert Rig.calls.count("step") == 50 and Rig.calls[-1] == "close"


def test_repeated_signals_cut_short_neither_the_step_nor_the_closing():
    class Nagged(Rig):
        def step(self, action):
            self.nag()
            return super().step(action)

        def close(self):
            self.nag()
            super().close()

        def nag(self):
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGHUP):
                os.kill(os.getpid(), number)

    with pytest.raises(SystemExit) as caught:
        mbrl_il.train(Nagged)
    assert Rig.calls == ["reset", "step", "close"] and len(caught.value.agent.data) == 1


def test_a_step_that_returned_nan_counts_after_a_resume():
    with pytest.raises(EnvError):
        mbrl_il.train(Rig("nan", at=20), steps=50, out="run")
    assert len(mbrl_il.resume("run", env=Rig()).data) == 49 and Rig.calls.count("step") == 50


def test_eval_does_not_take_another_env_for_the_runs_simulator():
    mbrl_il.train(Chain, steps=10, real_system=False, eval_episodes=0, out="run")
    assert main(["eval", "run", "--env", "tests.test_real_system.Rig"]) == 0
    assert Rig.calls.count("reset") == 20 and Rig.calls[-1] == "close"


def test_a_rehearsal_changes_no_option_and_builds_no_second_controller():
    class Tallying(CountLearner):
        def __init__(self, problem, *, rows):
            super().__init__(problem)
            self.rows = rows

        def update(self, data, value, rng):
            self.rows += len(data)
            return super().update(data, value, rng)

    built, rows = [], np.zeros(1)
    options = {"learner.rows": rows, "explorer": lambda _: built.append(1) or (lambda obs: 0)}
    mbrl_il.Run(Chain, learner=Tallying, out=False, **options).close()
    assert rows.tolist() == [0] and built == [1]


@pytest.mark.parametrize("named", [True, False])
def test_rank_closes_each_env_once_and_asks_the_expert_nothing_made_up(named):
    def expert(obs):
        asked.append(Rig.calls.count("step"))
        return 0

    asked, fault = [], {"fault": "raise", "at": 74}
    real, options = (Rig, {"kwargs": fault}) if named else (lambda: Rig(**fault), {})
    with pytest.raises(EnvError) as caught:
        mbrl_il.rank(real, [Chain], steps=100, expert=expert, **options)
    assert Rig.calls[-2:] == ["step", "close"] and Rig.calls.count("close") == 1 + named
    assert asked.count(0) <= 2 and "mbrl_il.rank(..., logs=" in caught.value.__notes__[0]


def test_resume_knows_an_object_by_its_class_and_a_cut_config():
    mbrl_il.train(Chain(), steps=10, out="instance")
    mbrl_il.train(Chain, kwargs={"at": np.int64(1)}, steps=10, out="numbers")
    for folder, change in (("instance", {"env": Rig()}), ("numbers", {"kwargs": {"at": 2}})):
        with pytest.raises(InputError, match="same_system"):
            mbrl_il.resume(folder, **change)
    config = Path("numbers/config.yaml")
    config.write_text(config.read_text().partition("kwargs")[0])
    with pytest.raises(mbrl_il.MbrlError, match="cut short"):
        mbrl_il.resume("numbers")


def test_the_advice_asks_again_for_kwargs_that_yaml_would_alter():
    with pytest.raises(EnvError) as caught:
        mbrl_il.train(Rig, kwargs={"fault": "raise", "at": 3, "pause": ()})
    assert "kwargs=kwargs" in caught.value.__notes__[0]


def test_a_lone_penalty_that_ends_nothing_is_set_aside_wherever_it_falls():
    agent = mbrl_il.train(Slider, kwargs={"length": 25}, steps=100, out=False, **QUICK)
    for at in range(100):
        rows = agent.data.all().map(torch.clone)
        rows.reward[at] = -999
        assert list(replace(agent, data=mbrl_il.Dataset(rows)).set_aside) == [at]
