"""The defaults that follow the data and the episode's length."""

from dataclasses import asdict, replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import mbrl_il
from experiments.ablations import ABLATIONS
from mbrl_il import GradientPlanner
from mbrl_il.nn.actor_critic import EMAPolicy
from mbrl_il.nn.networks import MLP
from mbrl_il.nn.rollouts import Starts, early_states
from mbrl_il.randomness import derive_rng
from mbrl_il.recipe import DISCRETE_ACTIONS, OPTIONS, RECIPE

QUICK = {"learner.updates": 2, "planner.iterations": 1, "eval_episodes": 0, "track_regret": False}
QUICK |= {"memory": 0, "ignore_useless": False, "out": False}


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


@pytest.mark.slow
def test_four_actuators_are_learned():
    env = Mover(4)
    agent = mbrl_il.train(env, steps=500, eval_episodes=0, track_regret=False, out=False)
    obs, _ = env.reset(seed=0)
    for _ in range(20):
        obs, *_ = env.step(agent.predict(obs)[0])
    np.testing.assert_allclose(obs, 1, atol=0.3)


class Paid(gym.Wrapper):
    """Adds `bonus` to the reward at one step of each episode."""

    def __init__(self, env, at, bonus):
        super().__init__(env)
        self.at, self.bonus = at, bonus

    def reset(self, **options):
        self.time = 0
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.time += 1
        return obs, reward + self.bonus * (self.time == self.at), *rest


class Walker(Mover):
    """It is paid 1 for staying up and a little for its first action, and falls at random."""

    def step(self, action):
        obs, *_ = super().step(action)
        return obs, 1 + 0.01 * float(action[0]), bool(self.np_random.random() < 0.01), False, {}


class Creeper(Mover):
    """It pays nothing, and its state goes on to new places for the whole episode."""

    def step(self, action):
        self.x = self.x + np.float32(0.05)
        return self.x, 0.0, False, False, {}


class Shaft(Mover):
    """Its first coordinate turns by itself, once in 200 steps. Every reward shows early."""

    def step(self, action):
        self.x[0] += 0.01
        return self.x.copy(), self.np_random.random(), False, False, {}

    def reset(self, **options):
        super().reset(**options)
        self.x[0] = -1
        return self.x.copy(), {}


class Tiring(Mover):
    """It fails once at the start of a run, and from then on after 150 steps."""

    life = 5

    def step(self, action):
        self.life -= 1
        fails = self.life == 0
        self.life += 150 * fails
        return self.x, self.np_random.random(), fails, False, {}


def limited(env, steps):
    return gym.wrappers.TimeLimit(env, steps)


def paid_for_acting(actuators):
    """Its best and worst rewards show within a few steps."""
    rng = np.random.default_rng(0)
    return gym.wrappers.TransformReward(Mover(actuators), lambda _: rng.random())


def lengths(agent):
    rows = agent.data.all()
    return (rows.step[rows.truncated] + 1).tolist()


def test_no_setting_depends_on_the_number_of_actuators():
    def settings(actuators):
        env = Mover(2)
        env.action_space = spaces.Box(-1, 1, (actuators,))
        with mbrl_il.Run(env, steps=50, out=False) as run:
            chosen = run.settings
            return chosen.gamma, chosen.learner, chosen.planner, chosen.collector, chosen.explorer

    assert settings(1) == settings(3) == settings(20)


@pytest.mark.parametrize(
    ("limit", "gamma"), [(None, 0.99), (50, 0.99), (500, 0.99), (625, 0.992), (5000, 0.995)]
)
def test_the_discount_follows_the_time_limit(limit, gamma):
    env = limited(Mover(3), limit) if limit else Mover(3)
    assert mbrl_il.train(env, steps=20, **QUICK).problem.gamma == pytest.approx(gamma)


def test_the_value_is_at_the_runs_discount_while_the_actor_warms_up():
    agent = mbrl_il.train(
        Walker(3), steps=600, round_steps=200, track_regret=False, memory=0, out=False
    )
    assert agent.metrics[-1]["planner/warm_up_horizon"] == pytest.approx(30)
    # Falls are rare, so it is 50 to 100. At the actor's horizon it could not pass 30.
    assert 45 < agent.value(agent.data.all().obs).mean() < 130


@pytest.mark.parametrize(("last_step", "warms_up"), [(-1, True), (9, False)])
def test_ends_count_as_failures_unless_all_are_known_to_come_at_one_step(last_step, warms_up):
    problem = mbrl_il.Problem(spaces.Box(0, 1), spaces.Box(0, 1))
    obs, step = torch.rand(100, 1, generator=derive_rng(0)), torch.arange(100) % 10
    rows = mbrl_il.Transitions(
        obs, obs, 1 + obs[:, 0] * (step < 9), obs, step == 9, torch.ones(100)
    )
    data = mbrl_il.Dataset(replace(rows, step=step.clamp(max=last_step)))
    planner = GradientPlanner(problem, iterations=1, short_sighted=True)
    metrics = planner.update(mbrl_il.Ensemble(problem).snapshot(), data, derive_rng(0))
    assert ("warm_up_horizon" in metrics) == warms_up


@pytest.mark.parametrize(("best", "warms_up"), [(0.5, True), (-0.1, False)])
def test_an_end_is_a_fall_once_any_way_of_going_on_has_paid(best, warms_up):
    problem = mbrl_il.Problem(spaces.Box(0, 1), spaces.Box(0, 1))
    obs, row = torch.rand(100, 1, generator=derive_rng(0)), torch.arange(100)
    reward = torch.where(row == 5, best, -1 - obs[:, 0])  # a clumsy start mostly loses
    rows = mbrl_il.Transitions(obs, obs, reward, obs, row % 10 == 9, torch.ones(100))
    planner = GradientPlanner(problem, iterations=1, short_sighted=True)
    model = mbrl_il.Ensemble(problem).snapshot()
    metrics = planner.update(model, mbrl_il.Dataset(rows), derive_rng(0))
    assert ("warm_up_horizon" in metrics) == warms_up


@pytest.mark.parametrize(
    ("columns", "given", "decay"),
    [(3, None, 0.05), (36, None, 0.1125), (900, None, 0.2), (48, 0, 0)],
)
def test_the_weight_decay_grows_with_a_wide_observation(columns, given, decay):
    problem = mbrl_il.Problem(spaces.Box(0, 1, (columns,)), spaces.Box(0, 1))
    assert mbrl_il.FollowTheLeader(problem, decay=given).optimiser.decay == pytest.approx(decay)


def test_a_given_discount_holds_for_the_actor_too():
    agent = mbrl_il.train(Walker(3), steps=600, gamma=0.999, **QUICK)
    assert {row["planner/gamma"] for row in agent.metrics} == {0.999}
    assert not any("planner/warm_up_horizon" in row for row in agent.metrics)


def test_episodes_are_cut_after_whole_ones_and_whole_ones_go_on():
    agent = mbrl_il.train(limited(paid_for_acting(3), 200), steps=2000, **QUICK)
    assert lengths(agent)[:3] == [200, 200, 50] and 200 in lengths(agent)[3:]
    assert agent.metrics[-1]["resets"] == int((agent.data.all().step == 0).sum())
    returns = [
        row.get(f"train/{key}") for row in agent.metrics for key in ("return", "exploring_return")
    ]
    assert min(filter(None, returns)) > 80  # only whole episodes count


@pytest.mark.filterwarnings("ignore:Wild readings")
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Paid(paid_for_acting(3), 190, 3.0), {}),
        (Paid(paid_for_acting(3), 120, -3.0), {}),
        (Creeper(3), {}),
        (paid_for_acting(3), {"collector.short_episodes": False}),
    ],
    ids=["late payout", "late loss", "no reward yet", "forbidden"],
)
def test_episodes_stay_whole(env, options):
    agent = mbrl_il.train(limited(env, 200), steps=600, **QUICK | options)
    assert lengths(agent) == [200] * 3


@pytest.mark.parametrize("env", [Shaft(1), Tiring(1)], ids=["late states", "late failure"])
def test_no_cut_hides_what_whole_episodes_usually_end_in(env):
    rows = mbrl_il.train(limited(env, 200), steps=1200, **QUICK).data.all()
    assert set((rows.step[rows.truncated | rows.terminated] + 1).tolist()) <= {5, 150, 200}


def test_every_number_of_the_recipe_has_an_ablation():
    names = {*asdict(RECIPE)}
    for prefix, table in (("", OPTIONS), ("discrete.", DISCRETE_ACTIONS)):
        names |= {f"{prefix}{part}.{name}" for part in table for name in table[part]}
    assert names == {name for changes in ABLATIONS.values() for name in changes}


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize("width", [8, 12, 40])
def test_a_wider_network_computes_the_same(members, width):
    network = MLP([3, 8, 8, 2], members=members)
    x = torch.randn(*[members] * bool(members), 5, 3, generator=derive_rng(0))
    before = network(x)
    network.widen(width)
    assert network.width == width
    torch.testing.assert_close(network(x), before, atol=1e-4, rtol=1e-4)


def test_networks_widen_with_the_data_unless_their_size_is_given(tmp_path):
    def widths(agent):
        return [each.network.width for each in (agent.model, agent.policy, agent.value)]

    options = QUICK | {"round_steps": 1000, "collector.short_episodes": False}
    assert widths(mbrl_il.train(Walker(2), steps=1000, **options)) == [64] * 3
    whole = mbrl_il.train(Mover(2), steps=4000, **options)
    assert widths(whole) == [128] * 3
    mbrl_il.train(Mover(2), steps=2000, **options | {"out": tmp_path / "run"})
    resumed = mbrl_il.resume(tmp_path / "run", env=Mover(2), steps=4000)
    np.testing.assert_array_equal(*(a.predict([0.5, 0.5])[0] for a in (whole, resumed)))
    given = {"model.hidden": [16], "planner.hidden": [24]}
    assert widths(mbrl_il.train(Mover(2), steps=3000, **options | given)) == [16, 24, 24]


def test_a_run_resumes_while_its_actor_warms_up(tmp_path):
    mbrl_il.train(Walker(2), steps=600, **QUICK | {"out": tmp_path / "run"})
    resumed = mbrl_il.resume(tmp_path / "run", env=Walker(2), steps=1500)
    assert resumed.metrics[-1]["planner/warm_up_horizon"] == pytest.approx(60)


def test_one_odd_episode_hardly_moves_a_long_trained_policy():
    problem = mbrl_il.Problem(spaces.Box(-99, 99, (2,)), spaces.Box(-1, 1, (1,)))
    planner, data, rng = GradientPlanner(problem, iterations=1), mbrl_il.Dataset(), derive_rng(0)
    model, scales = mbrl_il.Ensemble(problem).snapshot(), []
    for n, spread in ((20_000, 1), (250, 25)):  # which would triple the deviation
        obs, ones = spread * torch.randn(n, 2, generator=rng), torch.ones(n)
        data.append(mbrl_il.Transitions(obs, 0 * obs[:, :1], obs[:, 0], obs, ones == 0, ones))
        planner.update(model, data, rng)
        scales.append(planner.inputs(torch.eye(2)) - planner.inputs(torch.zeros(1, 2)))
    torch.testing.assert_close(*scales, rtol=0.05, atol=0)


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
    options = QUICK | {"round_steps": 5, "episode_limit": 40}  # no episode is open at the resume
    whole, obs = mbrl_il.train(Mover(3), steps=160, **options), torch.eye(3)
    expected = whole.policy.mean.act(obs)
    assert not torch.allclose(expected, whole.policy.latest.act(obs))
    mbrl_il.train(Mover(3), steps=120, **options | {"out": tmp_path / "run"})
    resumed = mbrl_il.resume(tmp_path / "run", env=Mover(3), steps=160)
    resumed.export(tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    np.testing.assert_allclose(exported(obs), expected, atol=1e-6)


@pytest.mark.parametrize(("recency", "mean"), [(0, 1 / 2), (1.5, 1 / 1.4)])
def test_starts_can_favour_recent_states(recency, mean):
    starts = Starts(torch.linspace(0, 1, 1000)[:, None], 20_000, derive_rng(0), recency=recency)
    assert starts.obs.mean().item() == pytest.approx(mean, abs=0.01)


def test_rollouts_start_more_often_early_in_an_episode():
    step, ones = torch.arange(1000), torch.ones(1000)
    obs = step[:, None].float()
    starts = early_states(mbrl_il.Transitions(obs, obs, ones, obs, ones == 0, ones, step=step))
    assert (starts < 150).float().mean() == pytest.approx(np.log(6) / np.log(1030 / 30), abs=0.01)
    assert starts.max() > 990
    assert torch.equal(early_states(mbrl_il.Transitions(obs, obs, ones, obs, ones == 0, ones)), obs)
