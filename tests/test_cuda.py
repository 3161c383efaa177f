"""Whole runs on a GPU. They are skipped where there is none."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import mbrl_il
from envs.plants import Reactor
from envs.rigs import Faulty, Heater
from envs.sensors import imperfect
from envs.stockroom import Stockroom
from experiments.wild_readings import score
from tests.run_toys import same_data

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = {"device": "cuda", "eval_episodes": 0, "out": False}
QUICK = CUDA | {"learner.updates": 4, "planner.iterations": 4}


@pytest.fixture
def replays(monkeypatch):
    """The graph of each replay so far."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(g), replay(g)))
    return seen


def test_pendulum_is_learned_by_graphs_and_acts_alike_on_the_cpu(replays, tmp_path):
    agent = mbrl_il.train("Pendulum-v1", steps=500, **CUDA | {"out": tmp_path / "run"})
    assert len(replays) > 1500 and score(agent, gym.make("Pendulum-v1"), 10) > -300
    obs = agent.data.all().obs.numpy(force=True)
    actions = agent.predict(obs)[0]
    np.testing.assert_allclose(mbrl_il.load(tmp_path / "run").predict(obs)[0], actions, atol=1e-3)
    agent.export(tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    np.testing.assert_allclose(exported(torch.from_numpy(obs)), actions, atol=1e-3)


@pytest.mark.parametrize("env", ["Pendulum-v1", "InvertedPendulum-v5"])
def test_graphs_compute_what_single_steps_do(env, replays, monkeypatch):
    def learned():
        agent = mbrl_il.train(env, steps=50, **QUICK)
        obs = agent.data.all().obs
        return agent.policy.act(obs), agent.value(obs), agent.metrics[-1]["model/loss"]

    replayed, count = learned(), len(replays)
    for module in ("learners.leader", "planners.gradient"):
        monkeypatch.setattr(f"mbrl_il.{module}.suits_graphs", lambda *_: False)
    torch.testing.assert_close(replayed, learned(), rtol=1e-3, atol=1e-3)
    assert len(replays) == count > 0


def test_a_resumed_run_equals_one_that_never_stopped(tmp_path):
    whole = mbrl_il.train(Heater, steps=200, **QUICK)
    mbrl_il.train(Heater, steps=100, **QUICK | {"out": tmp_path / "run"})
    assert same_data(mbrl_il.resume(tmp_path / "run", env=Heater, steps=200), whole)


@pytest.mark.filterwarnings("ignore:Wild readings")
@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", QUICK),
        ("Hopper-v5", QUICK | {"steps": 3000, "round_steps": 500}),
        ("Blackjack-v1", CUDA),
        ("FrozenLake-v1", CUDA | {"eval_episodes": 5}),
        ("Taxi-v4", CUDA),
        (lambda: imperfect(columns=[0, 1], delay=2, useless=5), QUICK),
        (lambda: Faulty(Heater(), {130: (0, -9999.0)}), QUICK),
        (Stockroom, CUDA),
        (Heater, QUICK | {"reward": lambda s, a, after: -abs(after[:, 0] - 50)}),
        (Heater, QUICK | {"baseline": lambda obs: [1000.0], "limits": {"obs_0": (None, 90)}}),
        (Reactor, CUDA | {"learner": "ogd", "planner": "mpc", "steps": 50}),
        ("CartPole-v1", QUICK | {"planner": "fqi"}),
        ("Pendulum-v1", CUDA | {"planner": "ppo", "steps": 50}),
    ],
)
def test_each_kind_of_run_works(env, options):
    agent = mbrl_il.train(env, **{"steps": 250} | options)
    assert agent.data.all().obs.is_cuda and "could not be tried" not in str(agent.verdict)


def test_logs_alone_give_a_gain():
    logs = mbrl_il.train(Heater, steps=400, **QUICK | {"device": "cpu"}).data
    assert np.isfinite(mbrl_il.train(Heater, steps=0, logs=logs, **CUDA).gain.mean)
