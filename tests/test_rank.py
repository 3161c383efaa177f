import json
import math
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO

import mbrl_il
from envs.crash import Crash, crash_table
from mbrl_il import FiniteMDP
from mbrl_il.cli import main
from mbrl_il.errors import InputError
from mbrl_il.randomness import derive_rng
from mbrl_il.simulators import grid, perturbed, with_transition_noise
from mbrl_il.simulators.env_model import EnvModel

LAKE = "FrozenLake-v1"


class Counted(gym.Wrapper):
    metadata = {"exact_table": True}
    steps = 0

    def step(self, action):
        self.steps += 1
        return self.env.step(action)


class Opaque(gym.ObservationWrapper):
    """Hides the table, and the way to set the state."""

    def observation(self, obs):
        return obs


def two_sides(left, right):
    """The start goes left or right; there action 0 wins as given, and action 1 with 0.2."""
    table = np.zeros((5, 2, 5))
    table[0, :, 1:3], table[3:, :, 4] = 0.5, 1  # state 3 pays 1, and state 4 is the end
    table[1:3, :, 3] = [[left, 0.2], [right, 0.2]]
    table[1:3, :, 4] = 1 - table[1:3, :, 3]
    return FiniteMDP(table, np.outer(np.eye(5)[3], [1, 1]), 0.9, 0, np.eye(5)[4])


class Slider(gym.Env):
    """Pays for being near 0. The second number never matters. A gust pushes one step in five."""

    observation_space = gym.spaces.Box(-3, 3, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, gain=0.3, spin=0.7, gust=0.0):
        self.gain, self.spin, self.gust = gain, spin, gust

    def set_observation(self, obs):
        self.state = np.array(obs, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.set_observation(self.np_random.uniform(-1, 1, 2))
        return self.state, {}

    def step(self, action):
        x, z = self.state
        push = self.gust * (self.np_random.random() < 0.2)
        self.set_observation([0.8 * x + self.gain * action[0] + push, (z + 1 + self.spin) % 2 - 1])
        return self.state, -float(x**2), False, False, {}


def rank_sliders(simulators, real=None, steps=600, **options):
    options = {"gamma": 0.8, "episode_limit": 15, "expert": lambda obs: -obs[:1]} | options
    quick = {"learner.updates": 60, "explorer": "uniform", "round_steps": 200}
    quick |= {"rehearse": False, "track_regret": False}
    return mbrl_il.rank(real or Slider, simulators, steps=steps, **quick | options)


def test_errors_that_cancel_fool_the_papers_score_but_not_the_default():
    real, cancelling = two_sides(0.5, 0.5), two_sides(0, 1)
    assert real.solve().optimal_return == pytest.approx(0.405)
    assert real.expected_return(cancelling.solve().policy) == pytest.approx(0.405 - 0.1215)
    simulators = {"cancelling": cancelling, "slightly off": two_sides(0.58, 0.58)}
    best, worst = mbrl_il.rank(real.to_env(), simulators, steps=6000, gamma=0.9, explorer="uniform")
    assert (best.name, best.ties) == ("slightly off", ())
    assert abs(worst.signed) < 0.02 < 0.04 < best.signed
    # |D| is 0.45 on 0.9/2.305 of the expert's occupancy, and on 0.5/2.35 of the uniform steps.
    exact = 10 * 0.45 * (0.9 / 2.305 + 0.5 / 2.35) / 2
    assert worst.low < exact < worst.high < worst.low + 0.3
    assert worst.regret == pytest.approx(0.1215, abs=0.02)


@pytest.fixture(scope="module")
def lake():
    real = Counted(gym.make(LAKE))
    one_cell = FiniteMDP.from_env(LAKE).to_env()
    simulators = {
        "leaky": {"env": LAKE, "transition_noise": 0.3},
        "same": LAKE,
        "twin": lambda: gym.make(LAKE),
        "table": one_cell,
        "set": lambda: gym.wrappers.TransformReward(gym.make(LAKE), float),
        "rolled": lambda: Opaque(gym.make(LAKE)),
        "rolled leaky": lambda: Opaque(perturbed(LAKE, transition_noise=0.3)),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mbrl_il.simulators.finite._SIMULATED_STEPS", 8000)
        return mbrl_il.rank(real, simulators, steps=5000), real


def test_real_steps_are_paid_once_however_many_simulators(lake):
    ranking, real = lake
    assert real.steps == ranking.real_steps == len(ranking.expert.data) == 5000


def test_identical_simulators_tie_however_they_are_reached(lake):
    ranking, _ = lake
    assert ranking["same"].score == ranking["twin"].score == ranking["table"].score
    assert set(ranking["same"].ties) == {"twin", "table", "set", "rolled"}
    assert [ranking[name].method for name in ("same", "set", "rolled")] == [
        "table",
        "paired",
        "rollouts",
    ]
    assert [row.low for row in ranking[:5]] == [0] * 5
    assert ranking["leaky"].ties == ("rolled leaky",)


@pytest.mark.slow
def test_intervals_cover_the_exact_score():
    real = FiniteMDP.from_env(LAKE, 0.9)
    expert = real.solve().policy
    simulators = {str(e): with_transition_noise(real, e) for e in (0, 0.05, 0.4)}
    values, visits, covered = real.values(expert), real.occupancy(expert), []
    nu = (visits / visits.sum() + 1 / 64) / 2
    collector = {"class_path": "generative", "init_args": {"distribution": "uniform"}}
    for seed in range(7):
        options = {"seed": seed, "collector": collector, "round_steps": 3000, "gamma": 0.9}
        options |= {"rehearse": False, "track_regret": False}
        for row in mbrl_il.rank(LAKE, simulators, steps=3000, expert=expert.__getitem__, **options):
            exact = 10 * np.sum(nu * abs(real.backup(values) - simulators[row.name].backup(values)))
            covered.append(row.low <= exact <= row.high)
        assert 0 < row.low < row.high < 2 * exact
    assert np.mean(covered) >= 0.9


def test_a_crash_that_the_data_may_not_hold_is_allowed_for():
    simulators, missed = {"exact": crash_table(0.001, 2), "calm": crash_table(0, 2)}, 0
    for seed in range(6):
        real, options = simulators["exact"].to_env(100), {"round_steps": 1000, "seed": seed}
        ranking = mbrl_il.rank(real, simulators, steps=1000, **options)
        missed += ranking.expert.data.all().reward.min() == 0
        assert ranking["exact"].low == 0 and ranking["exact"].ties == ("calm",)
        assert ranking["calm"].low <= 50 <= ranking["calm"].high < 1000
    assert missed


def test_a_continuous_simulator_that_seldom_crashes_is_not_ruled_out():
    ranking = rank_sliders({"rare": Crash(0.001), "calm": Crash(0)}, Crash(0), 300)
    assert ranking["rare"].low == 0 and ranking["rare"].ties == ("calm",)
    assert ranking["calm"].high > 5 * 500 * 0.001  # its score, if the other is right


def test_one_short_episode_gives_no_interval(tmp_path):
    ranking = rank_sliders([Slider(0.2), Slider(0.1)], steps=100, episode_limit=100)
    assert (ranking[0].low, ranking[0].high, ranking[0].ties) == (-math.inf, math.inf, ("#1",))
    ranking.save(tmp_path)
    assert json.loads(ranking.to_json())["simulators"][0]["low"] is None
    assert "too little data" in str(ranking)


def test_the_fault_is_found_where_it_was_put(lake):
    wrong = FiniteMDP.from_env(LAKE).to_env()
    wrong.P[13][2] = [(1.0, 12, 0.0, True)]
    ranking = mbrl_il.rank(None, {"wrong": wrong}, logs=lake[0].expert.data)
    assert ranking.real_steps == 0
    places = [faults[0].where for faults in ranking.faults.values()]
    assert places == ["obs = 13", "action = 2", "obs = 13 and action = 2"]


@pytest.fixture(scope="module")
def sliders():
    class Breaks(Slider):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs * (math.nan if action[0] > 0.95 else 1), *rest

    simulators = {
        "weak": lambda: Slider(gain=0.15),
        "spins": lambda: Slider(spin=-0.4),
        "same": Slider,
        "twin": Slider,
        "late": {"env": Slider, "action_delay": 1},
        "breaks": Breaks,
        "rolled": lambda: Opaque(gym.wrappers.TimeLimit(Slider(), 15)),
    }
    return rank_sliders(simulators)


def test_an_error_that_does_not_matter_is_forgiven(sliders):
    spins, weak = sliders["spins"], sliders["weak"]
    assert spins.prediction_error > 2 * weak.prediction_error
    assert spins.high < weak.low / 2


def test_identical_continuous_simulators_tie_at_zero(sliders):
    same = sliders["same"]
    assert same.score == sliders["twin"].score < 1e-5
    assert same.low == 0 and "twin" in same.ties and "weak" not in same.ties
    rolled = sliders["rolled"]
    assert (rolled.method, rolled.low) == ("rollouts", 0)
    assert rolled.score < sliders["weak"].low


def test_the_score_is_the_mean_deviation_under_the_experts_value(sliders):
    # Under the expert x′ = 0.5 x, so V(x) = −x² / (1 − 0.8 · 0.25).
    obs = torch.tensor([[0.0, 0.3], [0.5, -0.8], [-0.9, 0.0]])
    np.testing.assert_allclose(sliders.expert.value(obs), -(obs[:, 0] ** 2) / 0.8, atol=0.05)
    assert sliders["weak"].signed < 0  # the expert does worse there


def test_a_simulator_that_breaks_is_ranked_last_and_the_rest_stand(sliders, tmp_path):
    assert (sliders[-1].name, sliders[-1].method) == ("breaks", "failed")
    sliders.save(tmp_path)
    saved = json.loads((tmp_path / "ranking.json").read_text())
    assert saved["simulators"][-1]["score"] is None
    assert "breaks failed. It returned NaN" in (tmp_path / "ranking.txt").read_text()


@pytest.mark.slow
def test_the_wrong_dimension_is_named_and_a_learned_model_is_a_candidate(sliders):
    logs = sliders.expert.data
    ranking = rank_sliders({"both": lambda: Slider(0.15, -0.4)}, steps=0, logs=logs)
    assert ranking.faults["dimensions"][0].where == "obs_0"
    ranking = rank_sliders({"weak": Slider(0.15), "learned": sliders.expert}, steps=0, logs=logs)
    assert [(row.name, row.method) for row in ranking] == [("learned", "model"), ("weak", "paired")]


@pytest.mark.slow
def test_a_grid_recovers_the_gain_and_the_delay():
    real = perturbed(Slider, action_delay=2)
    ranking = rank_sliders(grid(Slider, parameters={"gain": [0.2, 0.3]}, action_delay=[1, 2]), real)
    assert ranking[0].name == "gain=0.3 action_delay=2"
    assert ranking[0].score < 1e-5

    # A log that numbers no steps, and begins within episodes: the earlier actions are unknown.
    rows = ranking.expert.data.all()
    logs = replace(rows[rows.step > 2], step=None)
    ranking = rank_sliders(grid(Slider, action_delay=[1, 2]), steps=0, logs=logs)
    assert (ranking[0].name, ranking[0].score < 1e-5) == ("action_delay=2", True)
    assert 0.5 < ranking[0].coverage < 1


def test_in_a_noisy_system_the_true_simulator_beats_the_one_that_predicts_the_median():
    ranking = rank_sliders({"calm": Slider, "true": lambda: Slider(gust=1)}, Slider(gust=1), 1200)
    assert [row.name for row in ranking] == ["true", "calm"]
    assert ranking[0].low == 0


@pytest.mark.slow
def test_mujoco_is_compared_at_the_same_pairs_under_an_sb3_expert():
    name = "InvertedPendulum-v5"
    expert = PPO("MlpPolicy", gym.make(name), seed=0)
    options = {"steps": 200, "gamma": 0.9, "round_steps": 200, "explorer": "uniform"}
    ranking = mbrl_il.rank(name, grid(scale={"gear": [2, 1, 1.2]}), expert=expert, **options)
    assert [row.name for row in ranking] == ["gear*1", "gear*1.2", "gear*2"]
    assert ranking[0].low == 0 and ranking[0].score < 1e-3 * ranking[1].score


def test_a_wrapper_that_hides_a_state_is_found_out():
    class Sluggish(gym.Wrapper):
        force = 0.0

        def step(self, action):
            self.force = 0.5 * (self.force + action)
            return self.env.step(self.force)

    plain = gym.make("Pendulum-v1")
    problem = mbrl_il.Problem(plain.observation_space, plain.action_space)
    envs = [Sluggish(plain), Counted(plain), perturbed(plain, action_noise=0.5)]
    assert [EnvModel(env, problem).can_be_set(derive_rng(0)) for env in envs] == [False, True, True]


def test_discrete_actions_are_ranked_with_an_expert_from_fitted_q():
    options = {"steps": 100, "round_steps": 100, "gamma": 0.9, "planner.iterations": 2}
    ranking = mbrl_il.rank("CartPole-v1", grid(scale={"length": [0.5, 1]}), **options)
    assert (ranking[0].name, ranking[0].low) == ("length*1", 0)


def test_a_flat_value_is_admitted():
    ranking = mbrl_il.rank("FrozenLake8x8-v1", ["FrozenLake8x8-v1"], steps=50)
    assert "value is flat" in str(ranking)


@pytest.mark.parametrize(
    ("simulators", "options", "cause"),
    [
        ({}, {}, "Give 1 to"),
        ({"big": "FrozenLake8x8-v1"}, {}, "'big': Its obs space is Discrete.64"),
        ({"x": "Nothing-v0"}, {}, "'x': Cannot make"),
        ({"x": {"env": LAKE, "noise": 1}}, {}, "no option 'noise'"),
        ({"x": {"action_delay": 1}}, {}, "Name the env"),
        ([LAKE, LAKE], {}, "Two simulators"),
        ([LAKE], {"steps": 10}, "at least 40"),
        ([LAKE], {"expert": lambda: 0}, "The expert must be"),
        ([LAKE], {"gama": 0.9}, "Did you mean 'gamma'"),
        ("itself", {}, "the real env itself"),
    ],
)
def test_bad_input_costs_no_real_step(simulators, options, cause):
    real = Counted(gym.make(LAKE))
    with pytest.raises(InputError, match=cause):
        mbrl_il.rank(real, {"x": real.env} if simulators == "itself" else simulators, **options)
    assert real.steps == 0


def test_the_command_ranks_and_its_logs_alone_give_the_same_order(tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    simulators = ["--grid", "kwargs.success_rate=0.1,0.35,0.9"]
    simulators += ["--sim", r"$\bad$ <b>={transition_noise: 0.6}", "--json"]
    assert main(["rank", LAKE, "--steps", "3000", "--out", str(first), *simulators]) == 0
    live = json.loads(capsys.readouterr().out)
    assert (live["best"], live["real_steps"]) == ("success_rate=0.35", 3000)
    assert (first / "ranking.png").read_bytes().startswith(b"\x89PNG")

    logs = ["--logs", str(first / "real.csv"), "--base", LAKE]
    assert main(["rank", *logs, "--out", str(second), *simulators]) == 0
    logged = json.loads(capsys.readouterr().out)
    assert (logged["real_steps"], logged["logged_steps"]) == (0, 3000)
    assert [row["name"] for row in logged["simulators"]] == [
        row["name"] for row in live["simulators"]
    ]

    assert main(["rank", LAKE, "--out", str(first), *simulators]) == 1
    assert "never overwritten" in capsys.readouterr().err
