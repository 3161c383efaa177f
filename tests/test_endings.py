"""Limits and rewards of terminations, against rules that the tests state."""

import gymnasium as gym
import pytest
import torch

from mbrl_il import Problem
from mbrl_il.models.endings import Limits, end_reward
from mbrl_il.randomness import derive_rng, normal, uniform
from tests.test_ensemble import PLANE, PUSH, draws, fitted


def limits_of(reached, ended):
    limits = Limits(reached.shape[1])
    limits.fit(reached, ended)
    return limits


def test_the_limits_of_a_cart_pole_are_found_from_random_steps():
    env, reached, ended = gym.make("CartPole-v1"), [], [True]
    env.action_space.seed(0)
    for step in range(1000):
        if ended[-1]:
            env.reset(seed=step)
        obs, _, terminated, *_ = env.step(env.action_space.sample())
        reached.append(torch.from_numpy(obs))
        ended.append(terminated)
    limits = limits_of(torch.stack(reached), torch.tensor(ended[1:]))
    assert limits.edges.isfinite().nonzero().tolist() == [[0, 2], [1, 2]]
    assert limits.edges[:, 2].tolist() == pytest.approx([-0.2094, 0.2094], abs=0.002)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 0), (-30, 1e4)])
def test_a_limit_holds_far_from_the_data_and_leaves_safe_states_alone(unit, offset):
    reached = uniform((2000, 3), derive_rng(0))
    limits = limits_of(reached * unit + offset, reached[:, 1] > 0.8)
    asked = torch.tensor([[9, 0.65, -9], [9, 0.95, -9], [0.5, -9, 0.5]]) * unit + offset
    assert limits.within(asked).tolist() == pytest.approx([1, 0, 1], abs=0.001)
    assert limits.crossed(asked).tolist() == [False, True, False]


@pytest.mark.parametrize("chance", [0.02, 0.5, 0.9])
def test_terminations_at_random_seldom_show_a_limit(chance):
    rng = derive_rng(0)
    found = [limits_of(normal((300, 5), rng), uniform((300,), rng) < chance) for _ in range(300)]
    assert sum(limits.found for limits in found) <= 12


def test_a_limit_that_a_later_step_survives_is_dropped():
    reached = uniform((2000, 1), derive_rng(0))
    limits = limits_of(reached, reached[:, 0] > 0.8)
    limits.fit(reached, (reached[:, 0] > 0.8) & (reached[:, 0] < 0.9))
    assert not limits.found and (limits.within(reached) == 1).all()


def test_a_column_that_jumps_at_the_end_is_no_limit():
    rng = derive_rng(0)
    ended = uniform((500,), rng) < 0.1
    assert not limits_of((uniform((500,), rng) + 10 * ended)[:, None], ended).found


@pytest.mark.parametrize("bonus", [0, -100])
def test_an_ending_is_not_credited_with_the_reward_of_where_it_happens(bonus):
    features = normal((5000, 2), derive_rng(0))
    ended = features[:, 0] > 1.5
    reward = 3 * features[:, 0] + bonus * ended
    assert end_reward(features, reward, ended) == pytest.approx(bonus, abs=0.02)


def test_a_limit_a_random_failure_and_their_penalty_add_up_in_the_model():
    rng = derive_rng(0)
    obs, action = 2 * uniform((4000, 2), rng) - 1, 2 * uniform((4000, 1), rng) - 1
    next_obs = obs + 0.1 * action
    ended = (next_obs[:, 0] > 0.8) | (uniform((4000,), rng) < 0.1)
    model = fitted(Problem(PLANE, PUSH), obs, action, 1 - 50.0 * ended, next_obs, ended, 600)
    for push, goes_on in [(-1.0, 0.9), (1.0, 0.0)]:
        step = draws(model, [0.8, 0.0], [push])
        assert step.continues.mean().item() == pytest.approx(goes_on, abs=0.04)
        assert step.reward.tolist() == pytest.approx((50 * step.continues - 49).tolist(), abs=1e-3)
