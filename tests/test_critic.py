import gymnasium as gym
import numpy as np
import pytest

import mbrl_il


def ant_with_two_levers():
    mixing = np.random.default_rng(0).choice([-0.5, 0.5], (8, 2))
    levers = gym.spaces.Box(-1, 1, (2,))
    return gym.wrappers.TransformAction(gym.make("Ant-v5"), lambda pull: mixing @ pull, levers)


@pytest.mark.slow
def test_values_among_many_columns_stay_near_what_the_rewards_allow():
    run = mbrl_il.Run(
        ant_with_two_levers, steps=300, round_steps=100, eval_episodes=0, track_regret=False
    )
    largest = max(round.plan.value(round.batch.obs).abs().max() for round, _ in run)
    allowed = run.data.all().reward.abs().max() / (1 - run.problem.gamma)
    assert largest < 2 * allowed  # imagined rewards may pass the real ones by their range
