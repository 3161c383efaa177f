"""Whole numbers and finite horizons, as in inventory control."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

import mbrl_il
from envs.stockroom import Stockroom
from mbrl_il.errors import InputError
from tests.run_toys import Slider, same_data

QUICK = {"learner.updates": 3, "planner.iterations": 2, "explorer": "uniform", "out": False}
DISCRETE = {"env": "envs.stockroom.Stockroom", "kwargs": {"discrete": True}}


def season(agent, seed):
    env, state, done, orders, total = Stockroom(discrete=True), None, False, [], 0
    obs, _ = env.reset(seed=seed)
    while not done:
        action, state = agent.predict(obs, state, state is None)
        obs, reward, done, _, _ = env.step(action)
        orders, total = [*orders, action], total + reward
    return orders, total


def last_row(env, steps=200, **options):
    return mbrl_il.train(env, steps=steps, track_regret=False, **QUICK | options).metrics[-1]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return mbrl_il.train(**DISCRETE, steps=300, out=tmp_path_factory.mktemp("run"))


def test_discrete_stock_and_orders_are_learned_as_numbers_with_the_end_in_sight(agent):
    orders, returns = zip(*(season(agent, seed) for seed in range(50)), strict=True)
    # Dynamic programming gives 102.6, and orders nothing on the last day.
    assert np.mean(returns) > 80 and np.mean(orders, 0)[-1] < np.mean(orders, 0)[2] / 2
    assert agent.metrics[-1]["memory/finding"] == (
        "Episodes end after 8 steps, so the agent counts its steps. "
        "Treated as quantities, not as categories: obs, action."
    )
    assert not any("tracking_error" in row for row in agent.metrics)


def test_the_loaded_and_the_exported_agent_order_alike(agent, tmp_path):
    loaded = mbrl_il.load(agent.folder)
    assert season(loaded, 0) == season(agent, 0)
    session = onnxruntime.InferenceSession(loaded.export(tmp_path / "policy.onnx"))
    state, own = np.zeros((1, agent.carried_width), np.float32), None
    for stock in (3, 9, 14, 11, 20, 6, 12, 10):
        action, state = session.run(None, {"obs": np.float32([stock]), "state": state})
        wanted, own = agent.predict(stock, own, own is None)
        assert action.item() == wanted


def test_without_a_state_it_acts_as_in_mid_season(agent):
    with pytest.warns(UserWarning, match="halfway"):
        action, state = agent.predict(10)
    assert 8 < action < 25 and state is None


def test_a_run_resumes_and_is_asked_after_the_change(tmp_path):
    options = {"steps": 104, "round_steps": 104, "track_regret": False}
    whole = mbrl_il.train(**DISCRETE, **options | {"steps": 112, "out": False})
    mbrl_il.train(**DISCRETE, **options, out=tmp_path)
    resumed = mbrl_il.resume(tmp_path, steps=112)
    assert same_data(whole, resumed) and season(whole, 0) == season(resumed, 0)
    with mbrl_il.Run.resume(tmp_path) as run:
        assert len(season(run.ask(), 0)[0]) == 8


@pytest.mark.parametrize("choice", [{"quantities": False}, {"planner": "vi"}])
def test_a_table_that_was_asked_for_is_kept(choice):
    agent = mbrl_il.train(**DISCRETE, steps=200, out=False, **choice)
    assert type(agent.policy).__name__ == "TablePolicy"


class Valves(gym.Env):
    """Three valves of three positions each, or one of 27."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(27)

    def __init__(self, meaning):
        self.flows = {
            "one valve": np.linspace([-1, 0, 1], [1, 0, -1], 27),
            "shuffled": np.random.default_rng(0).permutation(np.linspace([-1, 0, 1], 1, 27)),
            "three valves": np.indices((3, 3, 3)).reshape(3, -1).T - 1.0,
        }[meaning]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.levels = np.zeros(3)
        return self.levels, {}

    def step(self, action):
        self.levels = 0.8 * self.levels + self.flows[action] + self.np_random.normal(0, 0.1, 3)
        return self.levels, -np.square(self.levels).sum(), False, False, {}


@pytest.mark.parametrize("meaning", ["one valve", "shuffled", "three valves"])
def test_only_an_ordered_choice_is_a_quantity(meaning):
    with mbrl_il.Run(Valves(meaning), steps=250, **QUICK) as run:
        finding = [row for _, row in run][-1].get("memory/finding", "")
        assert ("quantities" in finding) == (meaning == "one valve")
        assert run.planner.iterations == 2


class Ending(Slider):
    def step(self, action):
        obs, reward, _, ended, info = super().step(action)
        return obs, reward, ended, False, info


class Seasonal(Slider):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * (self.t - 3) + self.t * self.np_random.normal(1, 0.01), *rest


@pytest.mark.parametrize(
    ("env", "horizon"),
    [
        (Ending, 10),
        (Seasonal, 10),
        (Slider, None),
        (lambda: gym.wrappers.TimeLimit(Seasonal(length=99), 10), None),
        (lambda: gym.wrappers.TimeAwareObservation(gym.wrappers.TimeLimit(Ending(), 99)), None),
    ],
)
def test_a_clock_is_added_only_for_an_end_that_is_the_tasks_own_and_hidden(env, horizon):
    assert last_row(env).get("memory/horizon") == horizon


def test_the_clock_goes_once_an_episode_outlasts_it():
    class Lengthening(Ending):
        def reset(self, **options):
            self.length = 10 if self.steps < 100 else 11 + self.steps % 17
            return super().reset(**options)

    rows = mbrl_il.train(Lengthening, steps=150, **QUICK).metrics
    assert [row.get("memory/horizon") for row in rows] == [None, 10, None]


def test_the_horizon_can_be_given():
    assert last_row(Slider, 20, memory={"horizon": 10})["memory/horizon"] == 10
    with pytest.raises(InputError, match="horizon of memory"):
        last_row(Slider, memory={"horizon": 2.5})


def test_a_list_of_open_orders_stays_out_of_the_window():
    class Pipeline(gym.Wrapper):
        observation_space = gym.spaces.Box(-9, 9, (2,))

        def reset(self, **options):
            self.speed = 0.0
            return np.r_[super().reset(**options)[0], 0], {}

        def step(self, action):
            self.speed = 0.9 * self.speed + action[0]
            obs, *rest = super().step(0.2 * self.speed)
            return np.r_[obs, action], *rest

    agent = mbrl_il.train(Pipeline(Slider(length=40)), steps=250, **QUICK)
    assert agent.view.window.columns == [0]
