"""The defaults that differ for a Box of three or more actions."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import mbrl_il
from mbrl_il import GradientPlanner
from mbrl_il.nn.actor_critic import EMAPolicy
from mbrl_il.nn.rollouts import Starts
from mbrl_il.randomness import derive_rng

QUICK = {"learner.updates": 2, "planner.iterations": 1, "eval_episodes": 0, "track_regret": False}
GROWING = [*range(0, 1601, 40), 1640, 1682, 1725, 1769, 1814, 1860, 1907, 1955, 2005, 2056, 2108]
GROWING += [2162, 2217, 2273, 2331, 2390]


class Mover(gym.Env):
    """Each actuator moves one coordinate, and all should reach 1."""

    def __init__(self, actuators):
        self.action_space = spaces.Box(-1, 1, (actuators,))
        self.observation_space = spaces.Box(-3, 3, (actuators,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, self.action_space.shape).astype(np.float32)
        return self.x, {}

    def step(self, action):
        self.x = np.clip(self.x + 0.2 * action, -3, 3)
        return self.x, -float(np.square(self.x - 1).sum()), False, False, {}


def test_four_actuators_are_learned():
    env = Mover(4)
    agent = mbrl_il.train(env, steps=600, eval_episodes=0)
    obs, _ = env.reset(seed=0)
    for _ in range(20):
        obs, *_ = env.step(agent.predict(obs)[0])
    np.testing.assert_allclose(obs, 1, atol=0.3)


@pytest.mark.parametrize(
    ("actuators", "options", "gamma", "planned", "starts"),
    [
        (2, {}, 0.99, [0.99, 0.99], [0, 1000, 2000]),
        # The effective horizon is 1200 / 25 and then 2400 / 25 steps.
        # Episodes pass 40 steps after 1,600.
        (3, {}, 0.996, [47 / 48, 95 / 96], GROWING),
        (
            3,
            {"gamma": 0.98, "planner.short_sighted": False, "collector.short_episodes": False},
            0.98,
            [0.98, 0.98],
            [0, 1000, 2000],
        ),
    ],
)
def test_the_effective_horizon_and_episodes_grow_with_the_data(
    actuators, options, gamma, planned, starts
):
    agent = mbrl_il.train(Mover(actuators), steps=2400, round_steps=1200, **QUICK | options)
    rows = agent.data.all()
    assert agent.problem.gamma == gamma
    assert [row["planner/gamma"] for row in agent.metrics] == pytest.approx(planned)
    assert (rows.step == 0).nonzero().flatten().tolist() == starts
    assert (rows.truncated.nonzero().flatten() + 1).tolist() == starts[1:]
    assert not rows.terminated.any()


def test_episodes_with_a_rare_reward_are_not_cut_after_the_first_round():
    env = gym.wrappers.TransformReward(Mover(3), lambda reward: float(reward > -0.01))
    agent = mbrl_il.train(env, steps=300, **QUICK)
    assert (agent.data.all().step == 0).nonzero().flatten().tolist() == [0, 40]


def test_the_deterministic_action_follows_the_mean_of_the_actors_and_samples_the_latest():
    problem = mbrl_il.Problem(spaces.Box(-1, 1, (3,)), spaces.Box(0, 1, (3,)))
    actor, obs = GradientPlanner(problem).actor.requires_grad_(False), torch.zeros(1, 3)
    (weight, bias), policies = actor.network.layers()[-1], [None]
    weight.zero_()
    for raw in (0.0, 4.0, 4.0):
        bias.copy_(torch.tensor([raw / 3] * 3 + [-10] * 3))
        policies.append(EMAPolicy(actor, policies[-1], 0.25))
    raws = [
        [each.act(obs, rng)[0, 0].logit().item() for each in policies[1:]]
        for rng in (None, derive_rng(0))
    ]
    np.testing.assert_allclose(raws, [[0, 1, 1.75], [0, 4, 4]], atol=1e-4)


def test_the_mean_actor_is_resumed_and_exported(tmp_path):
    options = QUICK | {"round_steps": 40}  # so that no episode is open at the resume
    whole, obs = mbrl_il.train(Mover(3), steps=120, **options), torch.eye(3)
    expected = whole.policy.mean.act(obs)
    assert not torch.allclose(expected, whole.policy.latest.act(obs))
    mbrl_il.train(Mover(3), steps=80, out=tmp_path / "run", **options)
    resumed = mbrl_il.resume(tmp_path / "run", env=Mover(3), steps=120)
    resumed.export(tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    np.testing.assert_allclose(exported(obs), expected, atol=1e-6)


@pytest.mark.parametrize(("recency", "mean"), [(0, 1 / 2), (1.5, 1 / 1.4)])
def test_starts_can_favour_recent_states(recency, mean):
    starts = Starts(torch.linspace(0, 1, 1000)[:, None], 20_000, derive_rng(0), recency=recency)
    assert starts.obs.mean().item() == pytest.approx(mean, abs=0.01)
