from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from envs.generated import random_mdp
from mbrl_il import FiniteMDP
from mbrl_il.errors import InputError
from mbrl_il.simulators import grid, perturbed, with_transition_noise
from mbrl_il.states import StateAccess


def step_from(env, obs, action):
    env.reset(seed=0)
    StateAccess(env).set_observation(obs)
    return env.step(action)[0]


def dense(mdp):
    return np.column_stack([mdp.transitions.toarray(), mdp.ends.ravel()])


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CliffWalkingSlippery-v1", "Taxi-v4"])
@pytest.mark.parametrize("epsilon", [0.01, 0.4, 2])
def test_transition_noise_has_exactly_the_stated_size(name, epsilon):
    real = FiniteMDP.from_env(name)
    distance = np.abs(dense(real) - dense(with_transition_noise(real, epsilon, seed=3))).sum(1)
    changed = distance > 0
    np.testing.assert_allclose(distance[changed], epsilon, atol=1e-12)
    terminal_states = {"FrozenLake-v1": 5, "CliffWalkingSlippery-v1": 1, "Taxi-v4": 4}[name]
    assert (~changed).sum() == terminal_states * real.actions


def test_leaks_into_the_goal_pay_and_leaks_into_holes_end():
    table = perturbed("FrozenLake-v1", transition_noise=0.5, seed=1).unwrapped.P
    entries = [
        entry for s in (0, 1, 2, 3, 4, 6, 8, 9, 10) for a in range(4) for entry in table[s][a]
    ]
    assert any(successor == 15 for _, successor, _, _ in entries)
    for _, successor, reward, ended in entries:
        assert (reward, ended) == (successor == 15, successor in (5, 7, 11, 12, 15))


def test_transition_noise_on_full_rows_is_exact_or_refused():
    real = random_mdp(4, 2, 4)
    noisy = with_transition_noise(real, 0.3)
    np.testing.assert_allclose(np.abs(dense(real) - dense(noisy)).sum(1), 0.3)
    with pytest.raises(InputError, match="room"):
        with_transition_noise(FiniteMDP(np.full((2, 1, 2), 0.5), np.zeros((2, 1))), 1.5)


def test_a_cartpole_mass_reaches_the_cached_totals():
    env = perturbed("CartPole-v1", parameters={"masspole": 0.5}, scale={"length": 2})
    # Upright and at rest: θ̈ = −(F/M) / (l (4/3 − m/M)) and ẍ = F/M − m l θ̈ / M, with M = 1.5.
    np.testing.assert_allclose(
        step_from(env, [0, 0, 0, 0], 1), [0, 0.177778, 0, -0.133333], atol=1e-6
    )


@pytest.mark.parametrize(
    ("changes", "before", "after"),
    [
        ({"scale": {"mass": 1.5}}, '<geom contype="0"', '<geom density="1500" contype="0"'),
        ({"parameters": {"gear.slide": 40}}, 'gear="100"', 'gear="40"'),
        ({"parameters": {"gravity": 3}}, "0 0 -9.81", "0 0 -3"),
        ({"scale": {"damping": 7}}, 'damping="1"', 'damping="7"'),
    ],
)
def test_a_mujoco_parameter_acts_as_if_the_xml_were_edited(changes, before, after, tmp_path):
    name = "InvertedPendulum-v5"
    xml = Path(gym.make(name).unwrapped.fullpath).read_text()
    assert before in xml
    (tmp_path / "edited.xml").write_text(xml.replace(before, after))
    at_the_stop = [1.01, 0.1, 0.5, -0.3], np.array([2.0])  # where constraint weights matter too
    expected = step_from(gym.make(name, xml_file=str(tmp_path / "edited.xml")), *at_the_stop)
    np.testing.assert_allclose(
        step_from(perturbed(name, **changes), *at_the_stop), expected, atol=1e-9
    )
    assert np.abs(step_from(gym.make(name), *at_the_stop) - expected).max() > 1e-3


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        ("CartPole-v1", {"parameters": {"mass_pole": 1}}, "Did you mean 'masspole'"),
        ("CartPole-v1", {"parameters": {"total_mass": 2}}, "no parameter 'total_mass'"),
        ("Acrobot-v1", {"scale": {"LINK_LENGTH_2": 2}}, "no parameter"),
        ("Pendulum-v1", {"kwargs": {"gravity": 9}}, "gravity"),
        ("Pendulum-v1", {"parameters": {"m": 0}}, "above 0"),
        ("Pendulum-v1", {"parameters": {"g": "ten"}}, "finite number"),
        ("Pendulum-v1", {"transition_noise": 0.1}, "no table"),
        ("Pendulum-v1", {"action_delay": -1}, "whole steps"),
        ("Pendulum-v1", {"action_noise": 2}, "between 0 and 1"),
        ("FrozenLake-v1", {"parameters": {"success_rate": 0.5}}, "kwargs"),
        ("InvertedPendulum-v5", {"scale": {"mass.poll": 2}}, "Did you mean 'pole'"),
        ("InvertedPendulum-v5", {"scale": {"stiffness": 2}}, "change nothing"),
        (gym.make("Pendulum-v1"), {"scale": {"m": 2}}, "in use"),
    ],
)
def test_a_change_that_would_not_take_effect_is_an_error(env, options, cause):
    with pytest.raises(InputError, match=cause):
        perturbed(env, **options)


class Echo(gym.Env):
    observation_space = action_space = gym.spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return action, 0.0, False, False, {}


def test_delayed_actions_arrive_in_order_and_a_reset_forgets_them():
    env, action = perturbed(Echo, action_delay=2), np.zeros(1, np.float32)
    for _ in range(2):
        env.reset()
        seen = []
        for action[0] in (1, 2, 3, 4):
            seen.append(env.step(action)[0].item())
        assert seen == [5, 5, 1, 2]


def test_a_saved_state_holds_the_actions_under_way():
    env = perturbed("Pendulum-v1", action_delay=1)
    env.reset(seed=0)
    env.step([2.0])
    access = StateAccess(env)
    saved, expected = access.save(), env.step([-2.0])[0]
    access.restore(saved)
    np.testing.assert_array_equal(env.step([0.0])[0], expected)


def test_action_noise_has_the_stated_size_and_follows_the_seed():
    def play(env, action):
        env.reset(seed=1)
        return np.array([env.step(action)[0] for _ in range(2000)])

    env = perturbed(Echo, action_noise=0.1)
    seen = play(env, np.array([5.0]))
    assert (seen.mean(), seen.std()) == pytest.approx((5, 0.5), abs=0.03)
    np.testing.assert_array_equal(play(env, np.array([5.0])), seen)
    discrete = Echo()
    discrete.action_space = gym.spaces.Discrete(4, start=-1)
    seen = play(perturbed(discrete, action_noise=0.4), 2)
    np.testing.assert_allclose(np.bincount(seen + 1) / 2000, [0.1, 0.1, 0.1, 0.7], atol=0.03)


def test_a_grid_names_each_combination():
    assert grid("E", parameters={"m": np.array([0.5, 2.0]), "g": 9}, action_delay=[0, 1]) == {
        f"m={m:g} action_delay={d}": {"env": "E", "parameters": {"m": m, "g": 9}, "action_delay": d}
        for m in (0.5, 2.0)
        for d in (0, 1)
    }
    with pytest.raises(InputError, match="1000000 points"):
        grid("E", scale={"a": range(1000), "b": range(1000)})
