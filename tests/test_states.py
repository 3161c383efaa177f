import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv

from mbrl_il.errors import InputError
from mbrl_il.states import StateAccess

CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
TOY = ["FrozenLake-v1", "CliffWalking-v1", "Taxi-v4"]
MUJOCO = [
    f"{name}-v5"
    for name in (
        "InvertedPendulum",
        "InvertedDoublePendulum",
        "Reacher",
        "HalfCheetah",
        "Hopper",
        "Walker2d",
        "Swimmer",
        "Ant",
        "Humanoid",
    )
]


def warmed(name, **kwargs):
    env = gym.make(name, **kwargs)
    obs, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(0 if name.startswith("Blackjack") else 3):
        obs = env.step(env.action_space.sample() * 0)[0]
    return env, obs, env.action_space.sample()


def seeded_step(env, action):
    env.unwrapped.np_random = np.random.default_rng(1)
    return env.step(action)[:3]


@pytest.mark.parametrize("name", [*CLASSIC, *TOY, *MUJOCO, "Pusher-v5", "Blackjack-v1"])
def test_a_restored_state_repeats_the_step_exactly(name):
    env, _, action = warmed(name)
    access = StateAccess(env)
    saved = access.save()
    expected = seeded_step(env, action)
    for _ in range(2):
        env.reset(seed=5)
        access.restore(saved)
        np.testing.assert_equal(seeded_step(env, action), expected)


@pytest.mark.parametrize("name", [*CLASSIC, *TOY, *MUJOCO])
def test_another_env_set_from_the_observation_takes_the_same_step(name):
    env, obs, action = warmed(name)
    expected_obs, expected_reward, _ = seeded_step(env, action)
    other = gym.make(name)
    other.reset(seed=9)
    StateAccess(other).set_observation(obs)
    next_obs, reward, _ = seeded_step(other, action)
    np.testing.assert_allclose(next_obs, expected_obs, atol=1e-4, rtol=1e-4)
    assert reward == pytest.approx(expected_reward, abs=0.02 if name[:3] in "Ant Hum" else 1e-4)


def test_blackjack_shows_the_hand_that_was_set():
    env, _, _ = warmed("Blackjack-v1")
    hands = [(total, 7, 0) for total in range(4, 22)] + [(total, 1, 1) for total in range(12, 22)]
    assert [StateAccess(env).set_observation(hand) for hand in hands] == hands


def test_cartpole_pays_for_each_fall_and_the_time_limit_never_runs_out():
    env = gym.make("CartPole-v1", max_episode_steps=2)
    env.reset(seed=0)
    access = StateAccess(env)
    for _ in range(4):
        access.set_observation([0, 0, 0.2, 3])
        assert env.step(0)[1:4] == (1, True, False)


def test_a_clipped_velocity_does_not_determine_the_state():
    env, obs, _ = warmed("Hopper-v5")
    access = StateAccess(env)
    assert access.determines_state(obs)
    assert not access.determines_state(np.append(obs[:-1], -10))


class Blind(PendulumEnv):
    def _get_obs(self):
        return super()._get_obs() * [1, 1, 0]


@pytest.mark.parametrize(
    ("make", "restorable", "cause"),
    [
        (lambda env: gym.wrappers.FrameStackObservation(env, 2), False, "FrameStackObservation"),
        (lambda env: gym.wrappers.NormalizeObservation(env), False, "NormalizeObservation"),
        (lambda env: gym.wrappers.RescaleObservation(env, 0, 1), True, "changes the observations"),
        (lambda _: gym.make("Taxi-v4", fickle_passenger=True), True, "TaxiEnv"),
        (lambda _: Blind(), True, "Blind"),
    ],
)
def test_an_observation_that_is_not_the_state_is_refused(make, restorable, cause):
    env = make(gym.make("Pendulum-v1"))
    obs, _ = env.reset(seed=0)
    access = StateAccess(env)
    assert (not access.why_not_restorable) == restorable
    with pytest.raises(InputError, match=cause):
        access.set_observation(obs)


def test_a_wrapper_with_the_protocol_speaks_for_what_is_inside():
    class Doubled(gym.ObservationWrapper):
        def observation(self, obs):
            return 2 * obs

        def set_observation(self, obs):
            StateAccess(self.env).set_observation(np.divide(obs, 2))

    env = gym.wrappers.TimeLimit(Doubled(gym.make("CartPole-v1")), 10)
    env.reset(seed=0)
    StateAccess(env).set_observation([2, 0, 0, 0])
    assert env.unwrapped.state.tolist() == [1, 0, 0, 0]
