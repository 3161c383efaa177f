"""Spaces, the dataset, and what the collector stores."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import mbrl_il
from mbrl_il import Curious, Dataset, EpisodeCollector, Noisy, Plan, Problem, System, Transitions
from mbrl_il.collectors.episodes import Given
from mbrl_il.errors import EnvError, InputError
from mbrl_il.policies import ExternalPolicy, UniformPolicy, ZeroValue
from mbrl_il.randomness import categorical, derive_rng
from mbrl_il.spaces import Codec

NESTED = spaces.Dict(
    a=spaces.Tuple([spaces.Discrete(3, start=10), spaces.MultiBinary([2, 2])]),
    b=spaces.Box(-1, 1, (2, 3)),
    c=spaces.MultiDiscrete([2, 5], start=[-1, 3]),
)


class Counter(gym.Env):
    """Counts its steps in one array, which it changes in place."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2, start=-1)

    def __init__(self, spoil=lambda result: result):
        self.count, self.spoil = np.zeros(1, dtype=np.float32), spoil

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.spoil((self.count, 1.0, False, False, {}))


def collect(env, sizes, **options):
    """The policy plays -1 and the explorer 0."""
    problem, data, rng = Problem(env.observation_space, env.action_space), Dataset(), derive_rng(0)
    collector = EpisodeCollector(problem, explorer=Given(problem, lambda obs: 0), **options)
    collector.system = System(env, problem)
    plan = Plan(ExternalPolicy(problem, lambda obs: -1), ZeroValue())
    for n in sizes:
        collector.prepare(plan, None, data, rng)
        data.append(collector.collect(plan.policy, n, rng))
    return data


@pytest.mark.parametrize("seed", range(5))
def test_a_value_survives_encoding(seed):
    codec = Codec(NESTED)
    NESTED.seed(seed)
    value = NESTED.sample()
    row = codec.encode(value)
    assert codec.decode(row) in NESTED
    assert np.array_equal(spaces.flatten(NESTED, codec.decode(row)), spaces.flatten(NESTED, value))
    assert codec.decode(codec.sample((), derive_rng(seed)).numpy()) in NESTED


def test_finite_values_are_numbered_like_digits():
    codec = Codec(NESTED["c"])
    assert codec.all_rows()[[0, 1, 9]].tolist() == [[-1, 3], [-1, 4], [0, 7]]
    assert codec.index(codec.all_rows()).tolist() == list(range(10))
    assert codec.features(torch.tensor([0.0, 4.0])).tolist() == [0, 1, 0, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2), "image"),
        (spaces.Text(3), spaces.Discrete(2), "not supported"),
        (spaces.Box(0, 1, (10**6,)), spaces.Discrete(2), "2048"),
        (spaces.Discrete(2), spaces.Box(0, np.inf, (1,)), "unbounded"),
        (spaces.Discrete(2), NESTED, "Actions must be"),
    ],
)
def test_unusable_spaces_are_named(observations, actions, message):
    with pytest.raises(InputError, match=message):
        Problem(observations, actions)


def test_categorical_draws_follow_their_probabilities():
    drawn = categorical(torch.tensor([0.0, 0.25, 0.0, 0.75, 0.0]).expand(20_000, -1), derive_rng(0))
    assert set(drawn.tolist()) == {1, 3}
    assert (drawn == 1).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_a_time_limit_neither_terminates_nor_joins_episodes():
    data = collect(gym.wrappers.TimeLimit(Counter(), 3), [2, 2, 3])
    rows = data.all()
    assert rows.obs.flatten().tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert torch.equal(rows.next_obs, rows.obs + 1)
    assert not rows.terminated.any()
    assert rows.truncated.nonzero().flatten().tolist() == [2, 5]
    assert data.batch(1).obs.flatten().tolist() == [2, 0]


@pytest.mark.parametrize("limit", [7, 200, None])
@pytest.mark.parametrize("share", [0, 0.2, 0.5, 1])
def test_the_exploratory_share_is_kept(share, limit):
    env = gym.wrappers.TimeLimit(Counter(), limit) if limit else Counter()
    rows = collect(env, [100] * 11, explore_share=share).all()
    assert torch.equal(rows.exploratory, rows.action.flatten() == 0)
    slack = 0.051 if 0 < share < 1 else 0
    assert rows.exploratory.float().mean().item() == pytest.approx(share, abs=slack)
    assert rows.next_obs.max() == (limit or 1000)


def test_noise_stays_in_the_space_and_around_the_policy():
    problem = Problem(spaces.Box(0, 1, (1,)), spaces.Box(10, 30, (1,)))
    plan = Plan(ExternalPolicy(problem, lambda obs: [20.0]), ZeroValue())
    data, rng = collect(Counter(), [1]), derive_rng(0)
    policy = Noisy(problem, scale=0.2).policy(plan, None, data, rng)
    actions = torch.cat([policy.act(torch.zeros(1, 1), rng) for _ in range(2000)])
    assert actions.mean().item() == pytest.approx(20, abs=0.4)
    assert actions.std().item() == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("side", [-1, 1])
def test_curiosity_seeks_the_new_where_it_pays(side):
    class Drifting(mbrl_il.Model):
        def predict(self, obs, action, rng):
            ones, reached = torch.ones_like(obs), obs + 0.1 * action
            return mbrl_il.Outcomes(ones, reached[:, None], side * reached, ones)

    problem, rng = Problem(spaces.Box(-9, 9), spaces.Box(-1, 1)), derive_rng(0)
    obs, ones = torch.linspace(-0.1, 0.1, 50)[:, None], torch.ones(50)
    data = Dataset(Transitions(obs, 0 * obs, side * obs[:, 0], obs, ones == 0, ones))
    plan = Plan(UniformPolicy(problem.actions), ZeroValue())
    for _ in range(10):
        policy = Curious(problem, commit=24).policy(plan, Drifting(), data, rng)
        assert side * sum(policy.act(torch.zeros(1, 1), rng) for _ in range(24)) > 5


@pytest.mark.parametrize(("ended", "share"), [(False, 1), (True, 0)])
def test_curiosity_drives_actuators_to_their_limits_until_an_episode_ends(ended, share):
    class Heaving(mbrl_il.Model):
        def predict(self, obs, action, rng):
            ones, reached = torch.ones_like(obs), obs + (action - 3).square().mean(-1, True)
            return mbrl_il.Outcomes(ones, reached[:, None], ones, ones)

    problem, rng = Problem(spaces.Box(0, 99), spaces.Box(2, 4, (12,))), derive_rng(0)
    obs, ones = torch.linspace(0, 9, 50)[:, None], torch.ones(50)
    ends = (obs[:, 0] == 9) & ended
    data = Dataset(Transitions(obs, torch.full((50, 12), 3.0), ones, obs, ends, ones))
    plan = Plan(UniformPolicy(problem.actions), ZeroValue())
    policy = Curious(problem).policy(plan, Heaving(), data, rng)
    pushes = (torch.cat([policy.act(obs[:1], rng) for _ in range(48)]) - 3).abs()
    assert pushes.max() <= 1
    assert (pushes == 1).float().mean().item() == pytest.approx(share, abs=0.1)


class Paying(mbrl_il.Model):
    def __init__(self, pays):
        self.pays = pays

    def predict(self, obs, action, rng):
        ones = torch.ones_like(obs)
        return mbrl_il.Outcomes(ones, obs[:, None], self.pays(obs, action)[:, None], ones)


@pytest.mark.parametrize(
    ("rows", "ends", "pays", "share"),
    [
        (400, True, lambda obs, action: 0 * obs[:, 0], 1),
        (1600, True, lambda obs, action: 0 * obs[:, 0], 0.25),
        (1600, False, lambda obs, action: obs[:, 0], 0.25),
        (1600, False, lambda obs, action: 0 * obs[:, 0], 1),
        (1600, False, lambda obs, action: -action[:, 0], 1),
        (1600, False, lambda obs, action: obs[:, 0] ** 60, 0.82),  # 0.05 ** (4 / 60)
        (1600, False, lambda obs, action: obs[:, 0] ** 60 - 9 * (obs[:, 0] < 0.005), 0.82),
    ],
)
def test_curiosity_fades_once_episodes_end_or_states_pay(rows, ends, pays, share):
    problem, ones, rng = (
        Problem(spaces.Box(0, 1), spaces.Box(0, 1)),
        torch.ones(rows),
        derive_rng(0),
    )
    obs, action = torch.rand(2, rows, 1, generator=rng)
    data = Dataset(Transitions(obs, action, pays(obs, action), obs, ones.bool() & ends, ones))
    plan, model = Plan(UniformPolicy(problem.actions), ZeroValue()), Paying(pays)
    noisy = type(Noisy(problem).policy(plan, model, data, rng))
    chosen = [Curious(problem).policy(plan, model, data, rng) for _ in range(200)]
    assert np.mean([type(each) is not noisy for each in chosen]) == pytest.approx(share, abs=0.08)


def test_planned_exploration_climbs_where_uniform_actions_do_not():
    options = {"steps": 400, "eval_episodes": 0, "explore_share": 1.0, "track_regret": False}
    options["planner"] = {"init_args": {"iterations": 1}}
    reach = {}
    for explorer in ("curious", "uniform"):
        agent = mbrl_il.train("MountainCar-v0", explorer=explorer, **options)
        reach[explorer] = agent.data.all().obs[:, 1].abs().max()
    assert reach["curious"] > 1.5 * reach["uniform"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: (r[0] * np.nan, *r[1:]), "NaN or infinity in the observation"),
        (lambda r: (r[0], np.inf, *r[2:]), "as the reward"),
        (lambda r: (np.zeros(2), *r[1:]), "not in its space"),
        (lambda r: r[:4], "5 values"),
        (lambda r: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_env_is_named(spoil, message):
    with pytest.raises(EnvError, match=message):
        collect(Counter(spoil), [1])
