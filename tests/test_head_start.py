import gymnasium as gym
import pytest
import torch

import mbrl_il
from mbrl_il import FiniteMDP
from mbrl_il.cli import main
from mbrl_il.errors import InputError
from mbrl_il.simulators import perturbed
from tests.test_rank import Counted, Opaque, Slider

LAKE = "FrozenLake8x8-v1"
QUICK = {"gamma": 0.8, "episode_limit": 15, "eval_episodes": 0, "track_regret": False}
QUICK |= {"learner.updates": 50, "planner.iterations": 10, "simulator_steps": 200}


def share_of_optimum(agent, name):
    real = FiniteMDP.from_env(name)
    policy = agent.predict(list(range(real.states)))[0]
    return real.expected_return(policy) / real.solve().optimal_return


def test_a_table_gives_a_good_policy_from_the_first_round_at_no_real_cost():
    real = Counted(gym.make(LAKE))
    near = {"env": LAKE, "kwargs": {"success_rate": 0.4}}
    agent = mbrl_il.train(real, steps=100, simulator=near, eval_episodes=0)
    assert real.steps == len(agent.data) == agent.metrics[-1]["real_steps"] == 100
    assert share_of_optimum(agent, LAKE) > 0.9


def test_real_steps_overrule_the_simulator():
    firm = {"kwargs": {"is_slippery": False}}
    shares = [
        share_of_optimum(
            mbrl_il.train("FrozenLake-v1", steps=n, simulator=firm, eval_episodes=0),
            "FrozenLake-v1",
        )
        for n in (1, 6000)
    ]
    assert shares[0] < 0.3 < 0.9 < shares[1]


def test_a_simulator_without_a_table_is_explored_and_a_learned_one_is_read():
    options = {"steps": 1, "eval_episodes": 0}
    hidden = Opaque(gym.make("FrozenLake-v1"))
    first = mbrl_il.train("FrozenLake-v1", simulator=hidden, simulator_steps=4000, **options)
    second = mbrl_il.train("FrozenLake-v1", simulator=first, **options)
    assert min(share_of_optimum(agent, "FrozenLake-v1") for agent in (first, second)) > 0.85


def test_networks_know_the_simulator_after_one_real_step_and_can_pass_it_on():
    first = mbrl_il.train(Slider, steps=1, simulator=lambda: Slider(gain=0.36), **QUICK)
    real = Counted(Slider())
    second = mbrl_il.train(real, steps=1, simulator=first.model, **QUICK)
    assert real.steps == 1
    for agent in (first, second):
        left, right = agent.predict([[-0.8, 0], [0.8, 0]])[0][:, 0]
        assert left > 0.5 > -0.5 > right


@pytest.mark.parametrize(
    ("env", "simulator", "options"),
    [
        (
            "Pendulum-v1",
            {"scale": {"m": 1.2}},
            QUICK | {"episode_limit": 25, "explorer": "uniform"},
        ),
        (
            "FrozenLake-v1",
            {"transition_noise": 0.2},
            {"collector": "generative", "eval_episodes": 0},
        ),
    ],
)
def test_a_resumed_run_equals_one_that_never_stopped(env, simulator, options, tmp_path):
    whole = mbrl_il.train(env, steps=200, simulator=simulator, **options)
    mbrl_il.train(env, steps=100, simulator=simulator, out=tmp_path, **options)
    resumed = mbrl_il.resume(tmp_path, steps=200)
    rows = whole.data.all()
    assert torch.equal(resumed.data.all().to_matrix(), rows.to_matrix())
    assert torch.equal(resumed.value(rows.obs), whole.value(rows.obs))


def test_the_flag_takes_a_spec(tmp_path):
    flags = ["--steps", "50", "--eval-episodes", "0", "--out", str(tmp_path)]
    assert main(["train", LAKE, "--simulator", "{kwargs: {success_rate: 0.4}}", *flags]) == 0
    assert share_of_optimum(mbrl_il.load(tmp_path), LAKE) > 0.9


def test_a_simulator_of_other_spaces_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="The simulator: Its obs space"):
        mbrl_il.train("Pendulum-v1", simulator=perturbed("CartPole-v1"), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
