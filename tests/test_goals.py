import pickle
import warnings

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import mbrl_il
from envs.puck import Puck
from mbrl_il.learners.leader import FollowTheLeader
from tests.run_toys import QUICK, same_data


class Spy(FollowTheLeader):
    def update(self, data, value, rng):
        Spy.shown = data.all()
        return super().update(data, value, rng)


def shown(env, **options):
    """The real rows, those that the learner saw last, and in which of them the spot is reached."""
    options = QUICK | {"learner": Spy, "round_steps": 300, "rehearse": False} | options
    real, rows = mbrl_il.train(env, steps=300, out=False, **options).data.all(), Spy.shown
    return real, rows, (rows.next_obs[:, :2] - rows.obs[:, 2:4]).norm(dim=-1) <= 0.1


def successes(agent):
    env, count = Puck(), 0
    for seed in range(20):
        obs, done = env.reset(seed=seed)[0], False
        while not done:
            obs, _, _, done, info = env.step(agent.predict(obs)[0])
        count += info["is_success"]
    return count


def test_a_sparse_goal_is_learned_from_exactly_the_steps_allowed():
    env = gym.wrappers.RecordEpisodeStatistics(Puck())
    agent = mbrl_il.train(env, steps=300, out=False, track_regret=False)
    assert successes(agent) >= 17 and list(env.length_queue) == [25] * 12


class OneByOne(Puck):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0 if np.hypot(*(achieved_goal - desired_goal)) <= 0.1 else -1


@pytest.mark.parametrize("env", [Puck, OneByOne])
def test_the_learner_sees_real_steps_under_other_goals(env):
    real, rows, reached = shown(env)
    moves = [0, 1, 4, 5]
    assert rows.obs[:, moves].equal(real.obs[:, moves]) and rows.action.equal(real.action)
    assert rows.obs[:, 2:4].equal(rows.next_obs[:, 2:4]) and not rows.terminated.any()
    assert rows.reward.equal(reached.float() - 1) and reached.sum() > 30 + (real.reward == 0).sum()


def test_a_wrapper_may_charge_for_actions():
    class Charged(gym.Wrapper):
        def step(self, action):
            obs, reward, *rest = self.env.step(action)
            return obs, reward - 0.1 * np.square(action).sum(), *rest

    _, rows, reached = shown(Charged(Puck()))
    torch.testing.assert_close(
        rows.reward, reached.float() - 1 - 0.1 * rows.action.square().sum(-1)
    )
    assert reached.sum() > 30


class Near(Puck):
    """Random actions reach this spot now and then."""

    def reset(self, **options):
        super().reset(**options)
        self.goal /= 4
        return self._shown(), {}


def test_a_wrapper_may_scale_the_reward():
    _, rows, reached = shown(gym.wrappers.TransformReward(Near(), lambda reward: 5 * reward + 2))
    torch.testing.assert_close(rows.reward, 5.0 * reached - 3, atol=1e-4, rtol=0)


class Untold(gym.Env):
    """Ends at the goal, but has no compute_terminated."""

    def __init__(self):
        puck = Near(ends=True)
        for name in ("observation_space", "action_space", "reset", "step", "compute_reward"):
            setattr(self, name, getattr(puck, name))


@pytest.mark.parametrize("env", [lambda: Puck(ends=True), Untold])
def test_reaching_another_goal_ends_the_episode_too(env):
    real, rows, reached = shown(env)
    assert rows.terminated.equal(reached) and reached.sum() > 30 + real.terminated.sum()


class NeedsInfo(Puck):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["paid"]

    def step(self, action):
        return self._shown(), -1.0, False, False, {}


class Reshaped(gym.Wrapper):
    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, -np.abs(obs["achieved_goal"] - obs["desired_goal"]).sum(), *rest


@pytest.mark.parametrize("env", [NeedsInfo, lambda: Reshaped(Puck())])
def test_a_function_that_does_not_give_the_real_rewards_is_not_used(env):
    with pytest.warns(UserWarning, match="compute_reward is not used"):
        real, rows, _ = shown(env)
    assert rows.to_matrix().equal(real.to_matrix())


@pytest.mark.parametrize("off", [{"relabel_goals": False}, {"reward": lambda s, a, _: a[:, 0]}])
def test_it_can_be_turned_off(off):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The env's compute_reward")
        real, rows, _ = shown(Puck, **off)
    assert rows.obs.equal(real.obs)


def test_a_goal_task_resumes_loads_and_exports(tmp_path):
    whole = mbrl_il.train(Puck, steps=60, out=False, **QUICK | {"round_steps": 25})
    mbrl_il.train("envs.puck.Puck", steps=25, out=tmp_path, **QUICK | {"round_steps": 25})
    assert same_data(whole, mbrl_il.resume(tmp_path, steps=60))
    obs, loaded = Puck().reset(seed=1)[0], mbrl_il.load(tmp_path)
    session = onnxruntime.InferenceSession(loaded.export(tmp_path / "policy.onnx"))
    (action,) = session.run(None, {"obs": np.concatenate([obs[key] for key in sorted(obs)])[None]})
    np.testing.assert_allclose(action[0], whole.predict(obs)[0], atol=1e-5)
    assert b"Puck" not in pickle.dumps(whole.problem)


def test_a_searching_agent_is_saved_whole(tmp_path):
    options = {"planner": "mpc", "learner.updates": 3, "rehearse": False, "track_regret": False}
    agent, obs = mbrl_il.train(Puck, steps=50, out=tmp_path, **options), Puck().reset(seed=1)[0]
    np.testing.assert_array_equal(mbrl_il.load(tmp_path).predict(obs)[0], agent.predict(obs)[0])
