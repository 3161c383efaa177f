import itertools
import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.spaces import Box, Discrete

from envs.counterexamples import leak, trap
from experiments.regret import __main__ as experiment
from mbrl_il import (
    Collector,
    CountLearner,
    CountTable,
    FiniteMDP,
    Model,
    ModelLearner,
    Outcomes,
    Plan,
    Planner,
    Run,
)
from mbrl_il.policies import TableValue, UniformPolicy, ZeroValue
from mbrl_il.randomness import draw_seed
from mbrl_il.regret.exact import exploratory_distribution

LINKS = [
    f"chain/{name}" for name in ("exact", "signed", "absolute", "coverage", "advantage", "l1", "kl")
]
THEOREM = ["regret/bound", "regret/bound_squared", "regret/bound_l1", "regret/bound_kl"]
UNIFORM_PAIRS = {"class_path": "generative", "init_args": {"distribution": "uniform"}}


def tracked(env, **options):
    run = Run(env, eval_episodes=0, **options)
    rows = [row for _, row in run]
    assert not any("tracking_error" in row for row in rows)
    return json.loads(json.dumps(rows, allow_nan=False))


def scaled_lake(name="FrozenLake-v1"):
    return lambda: gym.wrappers.TransformReward(gym.make(name), lambda reward: 2 * reward)


def bound(row, key):
    assert (row[key] is None) == (row[f"{key}_status"] == "infinite")
    return np.inf if row[key] is None else row[key]


class Idle(Planner):
    def __init__(self, problem):
        self.problem = problem

    def update(self, model, data, rng):
        return {}

    def plan(self):
        return Plan(UniformPolicy(self.problem.actions), ZeroValue())


class Stubborn(CountLearner):
    """Learns from the first round alone."""

    def update(self, data, value, rng):
        return {} if self.counted else super().update(data, value, rng)


class Undescribed(Collector):
    def __init__(self, problem):
        pass

    def collect(self, policy, n, rng):
        for _ in range(n):
            obs = self.system.reset(draw_seed(rng)) if self.system.obs is None else self.system.obs
            self.system.step(policy.act(obs, rng))
        return self.system.take()


class Fixed(ModelLearner):
    def __init__(self, model):
        self.fixed = model

    def update(self, data, value, rng):
        return {}

    def model(self):
        return self.fixed


class Line(gym.Env):
    """A point that the action moves, and that pays for being near 0."""

    observation_space, action_space = Box(-np.inf, np.inf), Box(-1, 1)

    def __init__(self, noise=0.0):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-3, 3), 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.x += action[0] + self.noise * self.np_random.normal()
        self.time += 1
        return np.float32([self.x]), -abs(self.x), False, self.time == 10, {}


class LineModel(Model):
    def __init__(self, gain=1.0):
        self.gain = gain

    def predict(self, obs, action, rng):
        after, ones = obs + self.gain * action, torch.ones_like(obs)
        return Outcomes(ones, after[:, None], -after.abs(), ones)


class Homing(Idle):
    class Policy(UniformPolicy):
        def act(self, obs, rng=None):
            return (-obs).clamp(-1, 1)

    def plan(self):
        return Plan(self.Policy(self.problem.actions), ZeroValue())


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("FrozenLake-v1", {}),
        ("FrozenLake-v1", {"explore_share": 0.0}),
        ("FrozenLake-v1", {"explore_share": 0.1, "reward": lambda s, a, t: t == 15}),
        ("FrozenLake-v1", {"explore_share": 1.0, "collector": "generative"}),
        ("FrozenLake-v1", {"collector": Undescribed}),
        ("FrozenLake-v1", {"learner": {"class_path": "leader", "init_args": {"updates": 3}}}),
        ("CliffWalkingSlippery-v1", {"collector": UNIFORM_PAIRS, "planner": Idle}),
        ("Taxi-v4", {}),
    ],
)
def test_no_identity_or_bound_fails_in_any_round(env, options):
    rows = tracked(env, steps=1000, round_steps=200, **options)
    for count, row in enumerate(rows, 1):
        links = [bound(row, key) for key in LINKS]
        assert links[0] == pytest.approx(row["regret/instant"], abs=1e-9)
        assert all(a <= b * (1 + 1e-12) + 1e-9 for a, b in itertools.pairwise(links))
        assert all(row["regret/mean"] <= bound(row, key) + 1e-9 for key in THEOREM)
        played = sum(earlier["regret/instant"] for earlier in rows[:count])
        assert (row["regret/cumulative"], row["regret/mean"]) == pytest.approx(
            (played, played / count)
        )
        parts = [row[f"regret/from_{part}"] for part in ("model", "planner", "exploration")]
        assert sum(parts) == pytest.approx(row["regret/learned"], abs=1e-9)


def test_the_played_model_is_scored_before_it_learns():
    first, second = tracked(
        trap()[0].to_env(), gamma=0.9, steps=400, round_steps=200, collector=UNIFORM_PAIRS
    )
    # Round 1 plays a uniform policy, in a model where every step pays 0 and ends.
    assert first["regret/instant"] == pytest.approx(0.9 - 0.455)
    loss = (2.01 / 6 + 0.1 * (0.005 + 0.45)) / 2
    assert first["regret/eps_regret"] == pytest.approx(loss)
    assert (first["regret/c"], first["regret/eps_model"]) == (1, 0)
    assert first["regret/bound"] == pytest.approx(2 * 10 * loss)
    assert first["regret/bound_status"] == "vacuous"
    assert first["regret/learned"] == pytest.approx(0, abs=1e-9)
    assert second["chain/advantage"] == pytest.approx(0, abs=1e-6)
    assert second["chain/advantage_status"] == "informative"
    assert second["regret/eps_regret"] == pytest.approx(loss / 2)


def test_the_learned_regret_is_that_of_the_returned_agent():
    run = Run("FrozenLake-v1", steps=600, eval_episodes=0)
    *_, (_, row) = run
    actions, _ = run.agent.predict(np.arange(16), deterministic=True)
    achieved = FiniteMDP.from_env("FrozenLake-v1").expected_return(actions)
    assert row["regret/learned"] == pytest.approx(0.542026 - achieved, abs=1e-6)


@pytest.mark.parametrize("collector", ["episodes", "generative"])
def test_nu_matches_the_samples_that_the_collector_took(collector):
    options = {"explorer": "uniform", "explore_share": 1.0, "collector": collector, "gamma": 0.6}
    run = Run(
        "FrozenLake-v1", steps=6000, round_steps=6000, episode_limit=4, eval_episodes=0, **options
    )
    ((round, _),) = run
    nu, _ = exploratory_distribution(round, FiniteMDP.from_env(run.env, 0.6), run.problem)
    seen = np.bincount(round.batch.obs[:, 0].long(), minlength=16) / 6000
    assert nu.sum(1) == pytest.approx(seen, abs=0.02)
    assert (nu[14].sum() == 0) == (collector == "episodes")  # five steps from the start


def test_a_class_that_cannot_fit_has_model_error_and_no_regret():
    class Wrong(Model):
        def predict(self, obs, action, rng):
            ones = torch.ones_like(obs)
            return Outcomes(ones, obs[:, None], 0.3 * ones, 0 * ones)

    rows = tracked(
        "FrozenLake-v1", steps=400, round_steps=10, learner=Fixed(Wrong()), explorer="uniform"
    )
    assert rows[-1]["regret/eps_model"] > 0.01
    assert rows[-1]["regret/eps_model_status"] == "estimated"
    assert rows[-1]["regret/eps_regret"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("FrozenLake-v1", {"planner": Idle}, "planner"),
        ("FrozenLake8x8-v1", {"explore_share": 0.0, "steps": 200}, "exploration"),
        ("FrozenLake-v1", {"learner": Stubborn, "round_steps": 40, "steps": 2000}, "model"),
        ("FrozenLake-v1", {"steps": 9000}, "none"),
    ],
)
@pytest.mark.slow
def test_the_bottleneck_of_a_lake_is_named(name, options, expected, exact):
    if exact and expected != "exploration":
        options = options | {"collector": UNIFORM_PAIRS}
    options = {"steps": 3000, "round_steps": 1000} | options
    rows = tracked(name if exact else scaled_lake(name), **options)
    assert ("regret/learned" in rows[-1]) == exact
    assert rows[-1]["bottleneck"] == expected


@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize(
    ("gain", "planner", "expected"),
    [(1, Homing, "none"), (1, Idle, "planner"), (-1, Homing, "model")],
)
def test_the_bottleneck_of_a_continuous_run_is_named(gain, planner, expected, noise):
    parts = {"learner": Fixed(LineModel(gain)), "planner": planner, "explorer": "uniform"}
    rows = tracked(Line(noise), steps=400, **parts)
    assert rows[-1]["bottleneck"] == expected
    assert not [key for key in rows[-1] if "bound" in key or key.startswith("regret/")]
    assert rows[-1]["estimate/hindsight_regret"] == 0  # the model never changed
    assert (rows[-1]["estimate/online_loss"] < 1e-9) == (gain == 1 and not noise)


def test_the_online_loss_is_measured_before_fitting():
    class Cycle(gym.Env):
        observation_space, action_space = Discrete(4, start=10), Discrete(1)

        def reset(self, *, seed=None, options=None):
            self.state = 0
            return 10, {}

        def step(self, action):
            self.state = (self.state + 1) % 4
            return 10 + self.state, 0.0, False, False, {}

    first, second = tracked(Cycle(), steps=80, round_steps=40)
    # Sure of a wrong state, the empty table scores 2, where a uniform guess scores 0.75.
    assert first["estimate/online_loss"] == pytest.approx(2 / 0.75)
    assert second["estimate/online_loss"] == 0
    assert second["estimate/hindsight_regret"] == pytest.approx(1 / 0.75)


@pytest.mark.parametrize("collector", ["episodes", "generative"])
def test_the_return_gap_of_the_leak_is_found_from_samples(collector):
    """The model pays 0.5 too much, and ends with probability 0.01 a step."""

    class Leaky(Model):
        def predict(self, obs, action, rng):
            ones = torch.ones_like(obs)
            return Outcomes(ones, obs[:, None], 1.5 * ones, 0.99 * ones)

    class Knowing(Idle):
        def plan(self):
            value = TableValue(self.problem, torch.full((2,), 1.5 / 0.109))
            return Plan(UniformPolicy(self.problem.actions), value)

    env = gym.wrappers.TransformReward(leak()[0].to_env(30), float)
    parts = {"learner": Fixed(Leaky()), "planner": Knowing, "explore_share": 0.0}
    row = tracked(env, gamma=0.9, steps=100, collector=collector, **parts)[-1]
    found = [row[f"estimate/{name}"] for name in ("imagined_return", "real_return", "reward_gap")]
    assert found == pytest.approx([1.5 / 0.109, 10, -5], abs=1e-3)
    assert row["estimate/dynamics_gap"] == pytest.approx(1.5 * 0.825688, abs=1e-3)
    assert row["estimate/value_gap"] == pytest.approx(0, abs=1e-3)


@pytest.mark.slow
def test_the_interval_of_the_real_return_covers_it():
    truth, covered = FiniteMDP.from_env("FrozenLake-v1", 0.9), []
    penalised = gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: reward - 1)
    truth.rewards -= 1
    expected = truth.expected_return(np.full((16, 4), 0.25))
    for seed in range(30):
        options = {"steps": 300, "round_steps": 300, "explore_share": 0.0, "planner": Idle}
        options["rehearse"] = False
        (row,) = tracked(penalised, gamma=0.9, seed=seed, **options)
        covered.append(
            row["estimate/real_return_low"] <= expected <= row["estimate/real_return_high"]
        )
    assert np.mean(covered) >= 0.93


class Lottery(gym.Env):
    """Each episode draws a wage from 0 to 1, and pays it on all of its 40 steps."""

    observation_space, action_space = Box(0, 1), Box(-1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wage, self.time = np.float32([self.np_random.random()]), 0
        return self.wage, {}

    def step(self, action):
        self.time += 1
        return self.wage, float(self.wage[0]), self.time == 40, False, {}


def test_the_steps_of_one_episode_count_as_one_sample():
    parts = {"learner": Fixed(LineModel(0)), "planner": Idle, "explore_share": 0.0}
    truth, covered = 0.5 * (1 - 0.9**40) / 0.1, []
    for seed in range(15):
        first, *_, last = tracked(Lottery, gamma=0.9, steps=240, round_steps=40, seed=seed, **parts)
        assert first["estimate/real_return"] > 0
        assert first["estimate/real_return_low"] is None
        covered.append(
            last["estimate/real_return_low"] <= truth <= last["estimate/real_return_high"]
        )
    assert all(covered)


def test_the_real_return_forgets_early_episodes():
    class Raise(Lottery):
        episodes = 0

        def step(self, action):
            obs, _, ended, *rest = super().step(action)
            paid, self.episodes = float(self.episodes >= 10), self.episodes + ended
            return obs, paid, ended, *rest

    parts = {"learner": Fixed(LineModel(0)), "planner": Idle, "explore_share": 0.0}
    row = tracked(Raise, gamma=0.9, steps=800, round_steps=100, **parts)[-1]
    assert row["estimate/real_return"] == pytest.approx((1 - 0.9**40) / 0.1, abs=1e-4)


@pytest.mark.parametrize(("size", "prize"), [(16, 1.0), (4, 1e-9)])
def test_a_tiny_optimal_return_is_not_taken_for_a_solved_task(size, prize):
    desc = generate_random_map(size, 0.8, seed=0)
    table = FiniteMDP.from_env(gym.make("FrozenLake-v1", desc=desc), 0.95).outcomes
    lake = FiniteMDP.from_outcomes(replace(table, reward=prize * table.reward), 0.95, 0)
    row = tracked(lake.to_env(100), gamma=0.95, steps=20)[-1]
    assert 0 <= row["return/real"] < row["return/optimal"] / 2 < 1e-6
    assert row["bottleneck"] == "exploration"


def test_the_fickle_taxi_gets_no_exact_figure():
    (row,) = tracked("Taxi-v4", kwargs={"fickle_passenger": True}, steps=50)
    assert "estimate/online_loss" in row
    assert not [key for key in row if key.startswith(("regret/", "chain/", "return/"))]


@pytest.mark.parametrize(("env", "steps"), [("FrozenLake-v1", 300), ("Pendulum-v1", 60)])
def test_tracking_takes_no_step_and_leaves_training_alone(env, steps):
    runs = [Run(env, steps=steps, eval_episodes=0, track_regret=on) for on in (True, False)]
    (*_, (_, on)), (*_, (_, off)) = runs
    assert torch.equal(*(run.data.all().to_matrix() for run in runs))
    assert "bottleneck" in on and "bottleneck" not in off
    assert all(on[key] == off[key] for key in off if "seconds" not in key)


def test_a_model_that_fails_the_tracker_does_not_end_the_run():
    class Picky(CountTable):
        def predict(self, obs, action, rng):
            if (obs == 5).any():  # a hole, from which no step is ever taken
                raise KeyError(5)
            return super().predict(obs, action, rng)

    parts = {"learner": lambda problem: Fixed(Picky(problem)), "planner": Idle, "rehearse": False}
    run = Run("FrozenLake-v1", steps=100, eval_episodes=0, explorer="uniform", **parts)
    with pytest.warns(UserWarning, match="ExactTracker stopped in round 1: KeyError"):
        rows = [row for _, row in run]
    assert [row["real_steps"] for row in rows if "tracking_error" in row] == [50, 100]


def test_the_experiment_plots_its_runs_and_would_notice_a_broken_bound(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(experiment, "ENVS", ["FrozenLake-v1"])
    monkeypatch.setattr(experiment, "SETTINGS", {"short": {"steps": 300}})
    experiment.main(["--out", str(tmp_path), "--seeds", "1"])
    assert "0 of 6 rounds break" in capsys.readouterr().out
    assert (tmp_path / "short.png").stat().st_size > 10_000
    rows = experiment.job("FrozenLake-v1", "short", experiment.FIRST_SEED, tmp_path)
    rows[2]["regret/bound"] = -1
    assert experiment.violations(rows) == 1
