"""A user's simulator means what its code does, whatever its class and attributes are called."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs import classic_control

import mbrl_il
from mbrl_il.errors import InputError
from mbrl_il.randomness import derive_rng
from mbrl_il.simulators import perturbed
from mbrl_il.simulators.env_model import EnvModel
from tests.run_toys import Slider
from tests.test_finite_mdp import Declared, Nominal


@pytest.mark.parametrize("name", ["CartPoleEnv", "PendulumEnv", "MujocoEnv"])
def test_a_class_is_not_gymnasiums_because_of_its_name(name):
    namesake = type(name, (Slider,), {"m": 2.0})
    assert perturbed(namesake, parameters={"m": -1}).m == -1
    with pytest.raises(InputError, match="no parameter 'gravity'"):
        perturbed(namesake, parameters={"gravity": 1})


def test_a_cart_keeps_its_load():
    class Loaded(classic_control.CartPoleEnv):
        def __init__(self):
            super().__init__()
            self.total_mass = 5.0

    assert perturbed(Loaded, scale={"gravity": 2}).total_mass == 5


class Damped(classic_control.PendulumEnv):
    def step(self, action):
        self.state[1] *= 0.9
        return super().step(action)


class Elsewhere(classic_control.PendulumEnv):
    angle = 0.0

    def step(self, action):
        self.angle += float(action[0])
        return np.float32([np.cos(self.angle), np.sin(self.angle), 0]), 0.0, False, False, {}


class Display(Slider):
    def set_observation(self, obs):
        self.shown = obs


@pytest.mark.parametrize(
    ("make", "settable"), [(Damped, True), (Elsewhere, False), (Display, False)]
)
def test_a_simulator_counts_as_settable_only_if_that_replays_its_steps(make, settable):
    env = gym.wrappers.TimeLimit(make(), 50)
    model = EnvModel(env, mbrl_il.Problem(env.observation_space, env.action_space))
    assert model.can_be_set(derive_rng(0)) == settable


def test_a_simulator_is_ranked_by_its_steps_and_not_by_a_nominal_table(monkeypatch):
    monkeypatch.setattr("mbrl_il.simulators.finite._SIMULATED_STEPS", 2000)
    with pytest.warns(UserWarning, match="Nominal.P is not used"):
        (row,) = mbrl_il.rank(Declared(), {"twin": Nominal}, steps=100)
    assert row.score == pytest.approx(0, abs=1e-4)
