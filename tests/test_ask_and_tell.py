"""Learning in batches, from a system that only ever runs files and writes logs."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import mbrl_il
from experiments.deploying import Controller, record
from mbrl_il import Run, SpacesOnly, Transitions
from mbrl_il.cli import main
from mbrl_il.errors import InputError
from mbrl_il.logs import write_transitions
from tests.run_toys import Chain, Slider, same_data, timeless

FAST = {"learner.updates": 1, "planner.iterations": 1, "track_regret": False, "rehearse": False}
KILLED = """
import os, signal, sys
import mbrl_il
from mbrl_il.storage.journal import Journal

def dying(method, calls):
    def counted(*args, **kwargs):
        calls.pop() if calls else os.kill(os.getpid(), signal.SIGKILL)
        return method(*args, **kwargs)
    return counted

def torn(journal, content, *place):
    journal._file.write(content[: len(content) // 2 + 3])
    os.kill(os.getpid(), signal.SIGKILL)

for folder, owner, name, fault in [
    ("before", Journal, "append", dying(None, [])),
    ("torn", Journal, "_put", torn),
    ("learning", mbrl_il.Trainer, "learn", dying(mbrl_il.Trainer.learn, [0, 0])),
]:
    if not os.fork():
        run = mbrl_il.Run.resume(folder)
        setattr(owner, name, fault)
        run.tell("b.csv")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def begin(env, out="run", **options):
    fast = {} if isinstance(env.observation_space, spaces.Discrete) else FAST
    return Run(SpacesOnly(env.observation_space, env.action_space), out=out, **fast | options)


def steps(env, n, seed=0, act=None):
    """`n` steps of `act`, or of uniform actions."""
    env.action_space.seed(seed)
    problem = mbrl_il.Problem(env.observation_space, env.action_space)
    system = mbrl_il.System(env, problem)
    for step in range(n):
        if system.obs is None:
            system.reset(1000 * seed + step)
        system.send(act(system.shown) if act else env.action_space.sample())
    return system.take()


def told(run, name, *parts):
    write_transitions(name, Transitions.concatenate(parts), run.problem, overwrite=True)
    return run.tell(name)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def actions_of(controller, obs, n):
    controller.reset()
    return np.array([controller(obs) for _ in range(n)]).reshape(n)


@pytest.mark.parametrize("options", [{}, {"memory": 2}])
@pytest.mark.slow
def test_a_system_is_learned_through_files_alone(options):
    env = Slider()
    quick = {"learner.updates": 20, "planner.iterations": 4}
    begin(env, **options | quick).close()
    for batch in range(2):
        run = Run.resume("run")
        record(env, Controller(run.ask().export("next.onnx")), 60, batch, Path("batch.csv"))
        assert run.tell("batch.csv") == 60
    agent = mbrl_il.load("run")
    assert len(agent.data) == agent.metrics[-1]["real_steps"] == 120
    assert agent.round == run.agent.round and Path("run/report.html").exists()
    assert agent.predict([0.8], None, True)[0] < -0.3 < 0.3 < agent.predict([-0.8], None, True)[0]


def test_the_first_policy_explores_and_never_repeats_its_noise():
    run = begin(Slider())
    policies = [run.ask(), run.ask(), Run.resume("run").ask()]
    first, second = policies[0].export("a.onnx"), policies[1].export("b.onnx")
    reopened = [Controller(first), Controller(first), Controller(second)]
    episodes = [actions_of(each, [0.0], 1000) for each in (reopened[0], *reopened)]
    for policy in policies:
        state, chosen = None, []
        for _ in range(1000):
            action, state = policy.predict([0.0], state)
            chosen.append(action[0])
        episodes.append(chosen)
    # Uniform over the range, and held for long enough to move a slow system.
    assert np.std(episodes) == pytest.approx(3**-0.5, abs=0.06) and np.abs(episodes).max() <= 1
    assert 0.85 < (np.diff(episodes) == 0).mean() < 0.95
    assert len({episode[0] for episode in episodes}) == 7
    assert np.abs(np.corrcoef(episodes) - np.eye(7)).max() < 0.6


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_the_explorer_gets_its_share_of_the_steps(share):
    run = begin(Chain(), explorer=lambda _: Left(), explore_share=share)
    told(run, "a.csv", steps(Chain(), 400))
    chosen = actions_of(Controller(run.ask().export("next.onnx")), 13, 400)
    assert run.agent.predict(13)[0] == 0 and (chosen == -1).mean() == pytest.approx(share, abs=0.02)
    assert np.count_nonzero(np.diff(chosen)) <= 6


class Left(mbrl_il.Policy):
    def act(self, obs, rng=None):
        return 0 * obs - 1


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Slider(), {"explorer": "noisy", "planner.ema": 0.5}),
        (Slider(discrete=True), {"explorer": "noisy", "planner": "fqi"}),
        (Slider(discrete=True), {}),
        (Chain(), {}),
    ],
)
def test_a_later_policy_still_explores_whatever_the_components(env, options):
    run = begin(env, False, **options)
    run.tell(steps(env, 2))
    chosen = actions_of(Controller(run.ask().export("next.onnx")), env.reset(seed=0)[0], 400)
    assert len(set(chosen)) >= min(getattr(env.action_space, "n", 100), 100)


def test_a_told_mask_is_learned_and_a_given_one_obeyed():
    env = gym.make("Taxi-v4")
    run, rows = begin(env), steps(env, 100)
    told(run, "a.csv", rows)
    policy, obs, mask = Run.resume("run").ask(), rows.obs[:, 0].numpy(), rows.action_mask.numpy()
    session = onnxruntime.InferenceSession(policy.export("next.onnx"))
    inputs = {"obs": obs, "state": np.zeros((100, 3), np.float32)}
    unusual = np.tile(np.bool_([0, 0, 0, 0, 1, 1]), (100, 1))
    for chosen, legal in (
        (session.run(None, inputs)[0], mask),
        (session.run(None, inputs | {"action_mask": unusual})[0], unusual),
        (policy.predict(obs, action_masks=unusual)[0], unusual),
    ):
        assert legal[np.arange(100), chosen].all() and len(set(chosen)) > 1


@pytest.mark.parametrize("env", [Chain(), Slider()])
def test_each_step_counts_once_however_its_logs_are_cut(env):
    run, a, b = (
        begin(env, learner="counts" if isinstance(env, Chain) else None),
        *(steps(env, 200, seed) for seed in (1, 2)),
    )
    assert told(run, "a.csv", a[:100]) == 100
    before = files("run")
    assert [told(run, name, a[:100]) for name in ("a.csv", "b.npz", "c.parquet")] == [0, 0, 0]
    assert told(run, "older.csv", a[:60]) == 0 and files("run") == before
    assert told(run, "a.csv", a[:101]) == 1
    assert told(run, "b.csv", b[:100]) == 100
    run = Run.resume("run")
    assert told(run, "renamed.csv", a[:103]) == 2
    assert told(run, "joined.csv", b[:100], a[:103]) == 0
    assert told(run, "window.csv", b[40:102]) == 2
    corrected = a[:103].map(torch.clone)
    corrected.reward[50] += 0.5
    assert told(run, "corrected.csv", corrected) == 1
    wanted = [a[:101], b[:100], a[101:103], b[100:102], corrected[50:51]]
    assert torch.equal(run.agent.data.all().reward, Transitions.concatenate(wanted).reward)
    assert torch.equal(mbrl_il.load("run").data.all().obs, Transitions.concatenate(wanted).obs)


def test_a_log_that_keeps_growing_is_stored_once():
    rows = steps(Chain(), 1000)
    begin(Chain())
    assert [told(Run.resume("run"), "a.csv", rows[:end]) for end in (400, 800, 1000, 400)] == [
        *(400, 400, 200, 0)
    ]
    assert sum(map(len, files("run/batches").values())) < 1.2 * rows.to_matrix().nbytes


def test_continuous_steps_count_once_after_rows_are_deleted_or_sorted():
    rows = steps(Slider(), 22)
    run = begin(Slider(), False, logs=rows[:20])
    assert run.tell(rows[torch.tensor([0, 1, 3, 4, 21, 8, 7, 12, 13, 14, 19])]) == 1
    assert run.agent.data.all().reward[-1] == rows.reward[21]


def test_a_copy_with_fewer_digits_or_the_first_logs_count_once():
    rows = steps(Slider(), 4)
    run = begin(Slider(), logs=rows)
    table = torch.column_stack([rows.obs, rows.action, rows.reward, rows.next_obs, rows.terminated])
    np.savetxt("a.csv", table, "%.6g", ",", header="obs,action,reward,next_obs,terminated")
    assert run.tell("a.csv") == 0 and len(run.agent.data) == 4


@pytest.mark.parametrize("slippery", [False, True])
def test_steps_that_a_finite_problem_repeats_are_all_kept(slippery):
    env = gym.make("FrozenLake-v1", is_slippery=slippery)
    run, total = begin(env, out=False), 0
    path = {0: 1, 4: 1, 8: 2, 9: 1, 13: 2, 14: 2}
    habit = steps(env, 120, act=None if slippery else path.get)
    logs = [steps(env, 50, seed) for seed in range(1, 4)] + [habit, habit[:6]]
    if not slippery:
        logs += [Transitions.concatenate([logs[0][:7], habit]), habit[1:]]
    for day, rows in enumerate(logs):
        total += len(rows)
        assert told(run, f"{day}.csv", rows) == len(rows) and len(run.agent.data) == total


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        "obs,action,reward,next_obs,terminated\n",
        "obs,action,reward,next_obs,terminated\n10,0,0,11,0\n11,0,nan,12,0\n",
        "obs,action,reward,next_obs,terminated\n10,0,0,11,0\n11,7,0,12,0\n",
        "obs,action,reward,next_obs,terminated\n10,0,0,11,0\n11,0,0",
    ],
)
def test_a_bad_file_changes_nothing(text):
    run = begin(Chain())
    told(run, "a.csv", steps(Chain(), 30))
    before = files("run")
    if text is not None:
        Path("bad.csv").write_text(text)
    with pytest.raises(InputError, match="bad.csv"):
        run.tell("bad.csv")
    assert files("run") == before and told(run, "b.csv", steps(Chain(), 30, 1)) == 30


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_kill_at_any_moment_of_tell_loses_nothing_and_doubles_nothing():
    folders = "before", "torn", "learning"
    for folder in (*folders, "whole"):
        with begin(Slider(), folder) as run:
            told(run, "a.csv", steps(Slider(), 2))
    whole = Run.resume("whole")
    told(whole, "b.csv", steps(Slider(), 5, 1))
    codes = subprocess.check_output([sys.executable, "-c", KILLED], text=True).split()
    assert codes == [str(-signal.SIGKILL)] * 3
    for folder in folders:
        run = Run.resume(folder)
        run.ask()
        assert same_data(run.agent, whole.agent) and run.tell("b.csv") == 0
        assert timeless(mbrl_il.load(folder).metrics) == timeless(whole.agent.metrics)


def test_an_interrupted_tell_says_how_to_go_on(monkeypatch):
    run = begin(Chain())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as stop:
        patch.setattr(mbrl_il.ValueIteration, "update", Mock(side_effect=KeyboardInterrupt))
        told(run, "a.csv", steps(Chain(), 30))
    assert "30 real steps" in stop.value.__notes__[0]
    with pytest.raises(InputError, match="Run.resume"):
        run.ask()
    assert len(mbrl_il.resume("run").data) == 30


def test_a_run_that_another_has_overtaken_refuses_to_write():
    run = begin(Chain())
    told(Run.resume("run"), "a.csv", steps(Chain(), 30))
    with pytest.raises(InputError, match="Run.resume"):
        told(run, "b.csv", steps(Chain(), 30, 1))
    assert len(mbrl_il.load("run").data) == 30


def test_a_run_with_an_env_is_told_without_a_step_and_keeps_its_budget():
    mbrl_il.train(Chain, steps=50, out="run")
    with Run.resume("run", steps=100) as run:
        assert told(run, "a.csv", steps(Chain(), 70, 5)) == 70 and run.env.steps == 0
    assert len(mbrl_il.resume("run").data) == 170


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([[0.1, -np.inf]]), np.float32([[0.3, np.inf]])),
        spaces.Box(0, 9, (), np.int32),
        spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([2, 3], start=[1, -1])]),
        spaces.Dict(
            [("z", spaces.Discrete(2, start=4)), ("a", spaces.Box(0, 1, (1,), np.float64))]
        ),
    ],
)
def test_the_folder_holds_the_spaces_and_needs_no_trust(space):
    Run(SpacesOnly(space, spaces.Discrete(2)), out="run", rehearse=False).close()
    assert not Path("run/signature").exists()
    found = Run.resume("run").problem
    assert found.observation_space == space
    assert found.observations.names == mbrl_il.Problem(space, spaces.Discrete(2)).observations.names


def test_the_command_line_alone_begins_asks_and_tells(capsys):
    words = ["--observation-space", "{Discrete: 16}", "--action-space", "{Discrete: 4}"]
    assert main(["init", "run", *words, "--gamma", "0.9"]) == 0
    env = gym.make("FrozenLake-v1", is_slippery=False)
    for batch in range(4):
        assert main(["ask", "run", "next.onnx"]) == 0
        record(env, Controller(Path("next.onnx")), 500, batch, Path("batch.csv"))
        assert main(["tell", "run", "batch.csv"]) == 0
    assert "500 new steps" in capsys.readouterr().out
    assert main(["tell", "run", "batch.csv"]) == 0 and "no new steps" in capsys.readouterr().out
    assert main(["export", "run", "policy.onnx"]) == 0
    assert steps(env, 6, act=Controller(Path("policy.onnx"))).reward.sum() == 1

    assert main(["init", "logged", "--logs", "batch.csv", *words[:2]]) == 0
    assert main(["tell", "logged", "batch.csv"]) == 0 and main(["ask", "logged", "a.onnx"]) == 0
    assert len(mbrl_il.load("logged").data) == 500

    write_transitions("first.csv", steps(Chain(), 100), begin(Chain(), False).problem)
    write_transitions("second.csv", steps(Chain(), 50, 1), begin(Chain(), False).problem)
    assert main(["train", "--logs", "first.csv", "--out", "alone"]) == 0
    assert main(["tell", "alone", "second.csv"]) == 0 and main(["resume", "alone"]) == 0
    assert len(mbrl_il.load("alone").data) == 150


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("init new", "--observation-space"),
        ("init new --observation-space 3 --action-space 3", "is not a space"),
        ("tell nowhere a.csv", "not a run folder"),
        ("ask nowhere a.onnx", "not a run folder"),
    ],
)
def test_a_mistake_on_the_command_line_makes_no_folder(words, message, capsys):
    assert main(words.split()) == 1 and message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_train_says_that_spaces_alone_cannot_be_stepped():
    with pytest.raises(InputError, match="ask.*tell"):
        mbrl_il.train(SpacesOnly(Chain.observation_space, Chain.action_space))
    assert not list(Path().iterdir())
