"""Every planner on networks learns a small task through `train`, from legal actions only."""

import random
import tempfile
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DDPG, PPO

import mbrl_il
from mbrl_il import Dataset, FittedQ, GradientPlanner, Model, Outcomes, Problem, Transitions
from mbrl_il.errors import InputError
from mbrl_il.nn.rollouts import Rollout
from mbrl_il.planners.gradient import UncertaintyPenalty
from mbrl_il.planners.sb3 import Adapter, ModelVecEnv
from mbrl_il.policies import UniformPolicy, ZeroValue
from mbrl_il.randomness import derive_rng

BOX = spaces.Box(3, 5, (1,))
DISCRETE = spaces.Discrete(3, start=-1)
MULTI = spaces.MultiDiscrete([3, 2], start=[4, -1])


class Slider(gym.Env):
    """Slide from ±1 to 0. Standing still returns -20, and the best policy -2."""

    def __init__(self, action_space, unit=1.0, offset=0.0):
        self.action_space, self.unit, self.offset = action_space, unit, offset
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.middle = {id(BOX): 4, id(DISCRETE): 0, id(MULTI): 5}[id(action_space)]
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.choice([-1.0, 1.0]), 0
        return self._obs(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.x = np.clip(self.x + 0.2 * (np.ravel(action)[0] - self.middle), -2, 2)
        self.time, self.steps = self.time + 1, self.steps + 1
        return self._obs(), -abs(self.x) * self.unit, False, self.time == 20, {}

    def _obs(self):
        return np.array([(self.x + self.offset) * self.unit], dtype=np.float32)


def score(agent, env):
    total = 0.0
    for seed in range(4):
        obs, _ = env.reset(seed=seed)
        for _ in range(20):
            obs, reward, *_ = env.step(agent.predict(obs, deterministic=True)[0])
            total += reward / env.unit
    return total / 4


def train(env, planner, steps=150, **options):
    options = {"gamma": 0.9, "eval_episodes": 0, "track_regret": False} | options
    return mbrl_il.train(env, planner=planner, steps=steps, **options)


@pytest.mark.parametrize(
    ("planner", "actions"),
    [
        *(("gradient", actions) for actions in (BOX, DISCRETE, MULTI)),
        *(("mpc", actions) for actions in (BOX, MULTI)),
        ("fqi", MULTI),
        ("ppo", MULTI),
        ("ppo", BOX),
        ("dqn", DISCRETE),
        ("sac", BOX),
    ],
    ids=str,
)
@pytest.mark.slow
def test_learns_with_no_step_beyond_the_budget(planner, actions):
    env, steps = Slider(actions), 150 if actions is BOX and planner != "ppo" else 250
    agent = train(env, planner, steps)
    assert env.steps == steps
    assert score(agent, env) > -6
    # From 1, the best discounted return is -(0.8 + 0.9·0.6 + 0.81·0.4 + 0.729·0.2) = -1.81.
    assert -6 < agent.value(torch.ones(1, 1)).item() < -1


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e6, 0), (1, 1000)])
def test_units_do_not_matter(unit, offset):
    env = Slider(BOX, unit, offset)
    assert score(train(env, None), env) > -4


class MyPPO(PPO):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize("algorithm", ["a2c", "td3", DDPG, MyPPO])
@pytest.mark.slow
def test_any_sb3_algorithm_leaves_no_trace(algorithm, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()  # noqa: NPY002
    planner = {"class_path": algorithm, "init_args": {"imagined_steps": 512}}
    agent = train(Slider(BOX), planner, steps=60)
    assert BOX.contains(agent.predict(np.ones(1))[0])
    assert not list(tmp_path.glob("SB3*"))
    assert random.getstate() == before[0]
    assert np.random.get_state()[1].tolist() == before[1]  # noqa: NPY002
    assert torch.equal(torch.get_rng_state(), before[2])


@pytest.mark.parametrize(
    ("planner", "actions"), [("fqi", BOX), ("dqn", BOX), ("sac", DISCRETE), ("vi", DISCRETE)]
)
def test_a_planner_that_does_not_fit_is_refused_before_any_step(planner, actions):
    env = Slider(actions)
    with pytest.raises(InputError, match="Box|Discrete"):
        train(env, planner)
    assert env.steps == 0


class Stay(Model):
    def __init__(self, reward, continues=1.0):
        self.reward, self.continues = reward, continues

    def predict(self, obs, action, rng):
        ones = torch.ones(len(obs), 1)
        return Outcomes(ones, obs[:, None], self.reward * ones, self.continues * ones)


def rows(obs, terminated=False):
    ones = torch.ones(len(obs))
    return Transitions(obs, 0 * obs, ones, obs, ones.bool() & terminated, ones)


@pytest.mark.parametrize("kind", [GradientPlanner, FittedQ])
@pytest.mark.parametrize(("reward", "expected"), [(1, 10), (0, 0)])
def test_a_cut_rollout_is_not_a_termination(kind, reward, expected):
    planner = kind(Problem(BOX, DISCRETE, 0.9), horizon=5, iterations=120, rollouts=8)
    real = replace(rows(torch.zeros(5, 1)), reward=torch.arange(5.0))  # so there is cause to plan
    planner.update(Stay(reward), Dataset(real), derive_rng(0))
    assert planner.plan().value(torch.zeros(1, 1)).item() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("model", "rule", "rollouts"),
    [(Stay(1), None, 1), (Stay(2), None, 9), (Stay(1, 0.5), None, 9), (Stay(1), print, 9)],
)
def test_planning_waits_while_no_step_differs_from_another(model, rule, rollouts, monkeypatch):
    planner, calls = GradientPlanner(Problem(BOX, BOX, 0.9, reward=rule), iterations=9), []
    improve = planner.improve
    monkeypatch.setattr(planner, "improve", lambda *given: calls.append(1) or improve(*given))
    planner.update(model, Dataset(rows(torch.zeros(5, 1))), derive_rng(0))
    assert len(calls) == rollouts
    if rollouts == 1:
        assert planner.plan().value(torch.zeros(1, 1)).item() == pytest.approx(10)


class Lock(gym.Env):
    """Only the third right choice in a row pays. A wrong one pays a little, and starts over."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right = 0
        return 0, {}

    def step(self, action):
        correct = action == self.right % 2
        reward = 0.1 if not correct else 3.0 * (self.right == 2)
        self.right = (self.right + 1) % 3 if correct else 0
        return self.right, reward, False, False, {}


@pytest.mark.parametrize(
    ("actions", "steps"), [(Lock.action_space, 600), (spaces.Box(0, 1, (1,)), 300)], ids=str
)
@pytest.mark.slow
def test_a_delayed_reward_is_learned_from_discrete_observations(actions, steps):
    env = gym.wrappers.TransformAction(Lock(), lambda action: round(action.item()), actions)
    agent = train(env, "gradient", steps, model="ensemble", explorer="uniform", round_steps=100)
    chosen = agent.policy.act(torch.arange(3.0).repeat(200)[:, None], derive_rng(0)).round()
    # Its noise may cross the threshold of a continuous action now and then.
    assert chosen.view(-1, 3).mean(0).tolist() == pytest.approx([0, 1, 0], abs=0.2)


def test_lambda_returns():
    column = torch.tensor([[1.0], [2.0]])
    rollout = Rollout(torch.zeros(3, 1, 1), column, torch.tensor([[1.0], [0.5]]))
    # Last: 2 + 0.5·0.5·20 = 7. First: 1 + 0.5·(0.75·10 + 0.25·7) = 5.625.
    assert rollout.returns(10 * column, 0.5, 0.25).flatten().tolist() == [5.625, 7]


@pytest.mark.parametrize(("continues", "steps", "truncated"), [(1, 3, True), (0, 1, False)])
def test_the_vec_env_tells_cuts_from_terminations(continues, steps, truncated):
    adapter = Adapter(Problem(BOX, DISCRETE), factored=False)
    model, starts = Stay(2, continues), torch.full((1, 1), 4.0)
    env = ModelVecEnv(model, adapter, starts, derive_rng(0), n_envs=2, horizon=3)
    env.reset()
    for step in range(1, steps + 1):
        _, reward, done, infos = env.step(np.zeros(2, dtype=int))
        assert reward.tolist() == [2, 2]
        assert done.tolist() == [step == steps] * 2
    assert infos[1]["TimeLimit.truncated"] is truncated
    assert infos[1]["terminal_observation"].tolist() == [4]


@pytest.mark.parametrize(
    ("can_end", "columns", "doubted"), [(False, 1, False), (True, 6, True), (True, 7, False)]
)
def test_states_beyond_the_survivors_are_doubted_only_where_episodes_end(can_end, columns, doubted):
    problem = Problem(BOX, DISCRETE)
    real = rows(torch.tensor([[-1.0], [1.0]]).expand(2, columns), can_end)
    penalty = UncertaintyPenalty(Stay(1), real, ZeroValue(), 0.9)
    reached = torch.tensor([[0.5], [3.0]]).expand(2, 2, columns)
    rollout = Rollout(reached, torch.ones(1, 2), torch.ones(1, 2))
    inside, outside = penalty.apply(rollout, UniformPolicy(problem.actions)).continues[0]
    assert inside == 1
    assert (outside < 0.5) == doubted


@pytest.mark.parametrize(
    ("can_end", "value", "poor"), [(False, -3, -10), (True, -3, -3), (True, -50, -10), (True, 5, 0)]
)
def test_where_episodes_end_a_doubt_costs_no_more_than_a_poor_state(can_end, value, poor):
    real = replace(rows(torch.ones(4, 1), can_end), reward=-torch.ones(4))
    penalty = UncertaintyPenalty(Stay(1), real, lambda obs: value * obs[:, 0], 0.9)
    assert penalty.poor == pytest.approx(poor)


class Unsure(Stay):
    def disagreement(self, obs, action):
        return obs[:, 0]


def test_rollouts_are_cut_where_members_disagree():
    penalty = UncertaintyPenalty(Unsure(1), rows(torch.ones(1000, 1)), ZeroValue(), 0.9)
    reached = torch.tensor([[2.0], [23.0]]).expand(6, 2, 1)
    rollout = Rollout(reached, torch.ones(5, 2), torch.ones(5, 2))
    kept = penalty.apply(rollout, UniformPolicy(Problem(BOX, DISCRETE).actions)).continues
    np.testing.assert_allclose(kept, [[1, np.exp(-0.05 * (23 - 3))]] * 5, rtol=1e-6)
