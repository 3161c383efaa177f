"""The spaces of a log that has no env: categories, quantities, or a question."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

import mbrl_il
from mbrl_il.errors import InputError
from mbrl_il.logs import infer_spaces, logged_system, read_transitions, write_transitions
from tests.test_logs import collect

READING = Box(-np.inf, np.inf, (1,))
WATTS = [0, 500, 1000, 2000]


def saved(tmp_path, obs, action, next_obs):
    zeros = np.zeros(len(obs))
    columns = {"obs": obs, "action": action, "next_obs": next_obs}
    np.savez(tmp_path / "a.npz", **columns, reward=zeros, terminated=zeros)
    return tmp_path / "a.npz"


def plain_log(tmp_path, env_id, steps=600):
    batch, _ = collect(env_id, steps)
    return saved(tmp_path, batch.obs.numpy(), batch.action.numpy(), batch.next_obs.numpy())


def heater(levels, seed=0, rows=500):
    """Readings in whole degrees."""
    rng = np.random.default_rng(seed)
    degrees, power = rng.uniform(10, 90, rows), rng.choice(levels, rows)
    after = degrees + 5 * power / max(levels) - 0.05 * (degrees - 10) + rng.normal(0, 0.3, rows)
    return degrees.round(), power, after.round()


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1"])
def test_numbered_places_are_categories(tmp_path, env_id):
    states, actions = infer_spaces(plain_log(tmp_path, env_id))
    assert isinstance(states, Discrete) and actions == Discrete(4)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MountainCar-v0"])
def test_a_few_codes_are_categories(tmp_path, env_id):
    states, actions = infer_spaces(plain_log(tmp_path, env_id, 50))
    assert isinstance(states, Box) and actions == gym.make(env_id).action_space


@pytest.mark.parametrize("seed", range(5))
def test_whole_watts_and_degrees_are_quantities(tmp_path, seed):
    for levels, actions in [
        (WATTS, Box(0, 2000)),
        (range(101), Box(0, 100)),
        ([0, 1], Discrete(2)),
    ]:
        log = saved(tmp_path, *heater(levels, seed, rows=2000))
        assert infer_spaces(log) == (READING, actions)


@pytest.mark.parametrize("levels", [range(11), [0, 5], [-1, 1]])
def test_actions_that_could_be_either_are_asked_about(tmp_path, levels):
    log, low, high = saved(tmp_path, *heater(levels)), min(levels), max(levels)
    with pytest.raises(InputError, match=f"'action' .* from {low} to {high}.*`discrete`"):
        infer_spaces(log)
    assert infer_spaces(log, discrete=[]) == (READING, Box(low, high))
    assert infer_spaces(log, discrete=["action"]) == (READING, Discrete(high - low + 1, start=low))


def test_observations_that_could_be_either_are_asked_about(tmp_path):
    rng = np.random.default_rng(0)
    level, pump = rng.integers(1, 95, 2000), rng.integers(2, size=2000)
    for after in (level + np.where(pump, 5, -1), rng.permutation(level)):
        with pytest.raises(InputError, match="column 'obs' .*`discrete`"):
            infer_spaces(saved(tmp_path, level, pump, after))


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.npz"])
def test_a_log_that_we_wrote_shows_its_kinds(tmp_path, name):
    batch, problem = collect("Blackjack-v1", 60)
    write_transitions(tmp_path / name, batch, problem)
    states, actions = infer_spaces(tmp_path / name)
    assert isinstance(states, MultiDiscrete) and actions == Discrete(2)
    quantities = mbrl_il.Problem(Box(0, 40, (3,)), Box(0, 1))
    write_transitions(tmp_path / name, batch, quantities, overwrite=True)
    assert infer_spaces(tmp_path / name) == (Box(-np.inf, np.inf, (3,)), Box(0, 1))


def test_a_space_that_is_given_raises_no_question(tmp_path):
    log = saved(tmp_path, [0, 4, 8, 9], [1, 1, 2, 0], [4, 8, 9, 15])
    with pytest.raises(InputError, match="categories or quantities"):
        infer_spaces(log)
    assert infer_spaces(log, observation_space=Discrete(16)) == (Discrete(16), Discrete(3))
    log = saved(tmp_path, *heater(range(11)))
    assert infer_spaces(log, action_space=Discrete(12)) == (READING, Discrete(12))


def test_single_columns_may_be_categories(tmp_path):
    log = tmp_path / "a.csv"
    log.write_text(
        "T,Mode,u,v,reward,T2,Mode2,terminated\n20.5,1,0,3,0,21,3,0\n21,3,1,4,0,22,2,0\n"
    )
    columns = {"obs": ["T", "Mode"], "action": ["u", "v"], "next_obs": ["T2", "Mode2"]}
    for name in ("Mode", "obs_1"):
        system = logged_system(log, columns, discrete=[name, "action"])
        assert system.observation_space == Tuple([Box(-np.inf, np.inf, ()), Discrete(3, start=1)])
        assert system.action_space == MultiDiscrete([2, 2], start=[0, 3])
    problem = mbrl_il.Problem(system.observation_space, system.action_space)
    assert read_transitions(log, problem, columns).obs.tolist() == [[20.5, 1], [21, 3]]
    for discrete, message in [
        (["obs"], "row 1, column 'T' holds '20.5'"),
        (["u"], "must all be in `discrete`"),
        (["gear"], r"names \['gear'\]"),
    ]:
        with pytest.raises(InputError, match=message):
            infer_spaces(log, columns, discrete=discrete)


@pytest.mark.parametrize("wild", [-9999, 32767, 3e38])
def test_wild_values_do_not_spoil_the_spaces(tmp_path, wild):
    obs, action, after = heater([0, 1])
    obs[1::100] = after[::100] = wild
    assert infer_spaces(saved(tmp_path, obs, action, after)) == (READING, Discrete(2))
    action = heater(WATTS)[1].astype(float)
    action[7] = wild
    log = saved(tmp_path, obs, action, after)
    assert infer_spaces(log) == (READING, Box(0, 2000))
    with pytest.raises(InputError, match="row 8, column 'action'"):
        mbrl_il.train(logs=log)


def test_a_rare_full_stroke_is_not_wild(tmp_path):
    obs, action, after = heater([0.01, 0.05])
    action[7] = 1
    assert infer_spaces(saved(tmp_path, obs, action, after))[1] == Box(0.01, 1)
