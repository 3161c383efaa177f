"""Starting from a baseline, and keeping limits."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from stable_baselines3 import PPO, SAC

import mbrl_il
from envs.plants import PI, Reactor
from envs.rigs import Heater
from experiments.limits import HeaterLoop, play_agent, play_baseline
from mbrl_il.cli import main
from mbrl_il.errors import InputError
from mbrl_il.process import borrowed_globals
from mbrl_il.randomness import derive_rng, normal, uniform
from mbrl_il.shielding.limits import Limits
from mbrl_il.storage.journal import Journal
from tests.run_toys import timeless

QUICK = {"out": False, "track_regret": False, "planner.iterations": 8, "learner.updates": 60}
TINY = QUICK | {"planner.iterations": 1, "learner.updates": 1, "rehearse": False}


def thermostat(obs):
    return 400 + 40 * (30 - obs)


class Reckless(mbrl_il.Planner):
    """Always asks for full power."""

    def __init__(self, problem):
        self.high = problem.actions.high

    def update(self, model, data, rng):
        return {}

    def plan(self):
        return mbrl_il.Plan(FullPower(self.high), Nothing())


class FullPower(mbrl_il.Policy):
    def __init__(self, high):
        self.high = high

    def act(self, obs, rng=None):
        return self.high + 0 * obs[:, :1]


class Nothing:
    def __call__(self, obs):
        return 0 * obs[..., 0]


def too_hot(s, a, after):
    return after[:, 0] > 45


def reckless(limits, **options):
    options = {"out": False, "steps": 400, "track_regret": False, "learner.updates": 5} | options
    return mbrl_il.train(Heater, baseline=thermostat, limits=limits, planner=Reckless, **options)


def total(agent, key):
    return sum(row[key] for row in agent.metrics)


@pytest.fixture(scope="module")
def shielded(tmp_path_factory):
    """The heater is paid for 50 degrees, and may reach 45."""
    return reckless({"obs_0": (None, 45)}, out=tmp_path_factory.mktemp("shield") / "run")


def test_the_first_steps_are_the_controllers_with_a_small_dither():
    rows = mbrl_il.train(Heater, steps=50, baseline=HeaterLoop(), round_steps=20, **TINY).data.all()
    loop = HeaterLoop()
    difference = rows.action.numpy() - [loop(obs) for obs in rows.obs.numpy()]
    assert 20 < np.abs(difference).max() <= 40.1


def test_the_shield_holds_a_reckless_policy_just_under_the_limit(shielded):
    assert 43 < shielded.data.all().next_obs.max() <= 45
    assert total(shielded, "limits/crossings") == 0 < total(shielded, "limits/hand_overs")
    # The next temperature is 0.95 T + 0.5 + watts / 400.
    degrees = np.linspace(15, 44, 50, dtype=np.float32)[:, None]
    watts = shielded.predict(degrees)[0]
    assert watts[0] == 2000 and (0.95 * degrees + 0.5 + watts / 400).max() <= 45


def test_the_loaded_agent_and_the_exported_file_are_shielded(shielded, tmp_path):
    degrees = np.linspace(15, 48, 40, dtype=np.float32)[:, None]
    loaded, watts = mbrl_il.load(shielded.folder), shielded.predict(degrees)[0]
    assert np.array_equal(loaded.predict(degrees)[0], watts)
    assert [loaded.predict(each)[0][0] for each in degrees] == pytest.approx(watts[:, 0], rel=1e-5)
    session = onnxruntime.InferenceSession(loaded.export(tmp_path / "policy.onnx"))
    assert session.run(["action"], {"obs": degrees})[0] == pytest.approx(watts, rel=1e-5)


def test_the_journal_and_the_report_tell_of_hand_overs(shielded):
    rows = Journal(shielded.folder / "transitions.bin", shielded.problem).read().rows
    last = rows[-100:]
    assert not rows.notes["crossed"].any()
    assert (last.notes["wished"] > last.action + 100).sum() > 10
    page = (shielded.folder / "report.html").read_text()
    assert "No step crossed a limit" in page
    assert f"{total(shielded, 'limits/hand_overs')} steps were handed over" in page


@pytest.mark.slow
def test_a_function_serves_as_the_limit_and_is_not_needed_afterwards(tmp_path):
    agent = reckless(lambda s, a, after: after[:, 0] ** 2 - 45**2, out=tmp_path, steps=350)
    assert 42 < agent.data.all().next_obs.max() <= 45
    assert 0.95 * 44 + 0.5 + mbrl_il.load(tmp_path).predict([44.0])[0] / 400 <= 45


@pytest.mark.slow
def test_it_learns_to_beat_the_baseline_with_no_crossing_in_learning_or_evaluation():
    agent = mbrl_il.train(
        Reactor,
        steps=400,
        baseline=Reactor.baseline(),
        limits=Reactor.limits,
        **QUICK | {"planner.iterations": 15, "eval_episodes": 5, "eval_every": 4},
    )
    last = agent.metrics[-1]
    assert not agent.data.all().terminated.any() and last["final/crossings"] == 0
    assert last["final/baseline_return"] == pytest.approx(8.9, abs=0.2) and agent.score > 13


@pytest.mark.parametrize("most", [np.inf, 70])
def test_a_tiny_budget_returns_a_pi_loop_as_it_is_even_when_it_saturates(most, tmp_path):
    mbrl_il.train(Heater, steps=5, baseline=HeaterLoop(most), **TINY | {"out": tmp_path})
    agent = mbrl_il.load(tmp_path)
    usual = play_baseline(Heater, lambda: HeaterLoop(most), 5)["returns"]
    assert agent.metrics[-1]["baseline/kept"]
    assert play_agent(Heater, agent, 5)["returns"] == pytest.approx(usual, rel=2e-3)
    session = onnxruntime.InferenceSession(agent.export(tmp_path / "pi.onnx"))
    ours, theirs = None, np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for degrees in np.float32([[20], [26], [33], [41], [48], [55], [58]]):
        watts, ours = agent.predict(degrees, ours, ours is None)
        exported, theirs = session.run(None, {"obs": degrees[None], "state": theirs})
        assert exported[0] == pytest.approx(watts, rel=1e-5, abs=1e-2)


@pytest.mark.parametrize("episodes", [0, 5])
def test_a_policy_that_is_worse_than_the_baseline_is_not_returned(episodes):
    agent = mbrl_il.train(
        Heater,
        steps=150,
        baseline=lambda obs: 800 + 400 * (50 - obs),
        planner=Reckless,
        eval_episodes=episodes,
        **{"out": False, "track_regret": False, "learner.updates": 30},
    )
    assert agent.predict([[49.0], [51.0]])[0][:, 0] == pytest.approx([1200, 400], abs=0.5)


def test_a_policy_that_overshoots_where_no_reward_was_seen_is_not_returned():
    """Both models take the reward to go on rising past 50 degrees."""
    agent = mbrl_il.train(Heater, steps=100, seed=2, baseline=HeaterLoop(), out=False)
    assert np.mean(play_agent(Heater, agent, 10)["returns"]) > -150


def test_a_finite_problem_gets_its_baseline_back_or_better():
    lake = [0, 3, 0, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 1, 2, 0]  # it reaches the goal half the time
    options = {"baseline": lake.__getitem__, "eval_episodes": 0, "out": False}
    early = mbrl_il.train("FrozenLake-v1", steps=100, **options)
    assert early.predict(np.arange(16))[0].tolist() == lake
    late = mbrl_il.train("FrozenLake-v1", steps=4000, **options, track_regret=False)
    assert np.mean(play_agent(lambda: gym.make("FrozenLake-v1"), late, 200)["returns"]) > 0.6


@pytest.mark.slow
def test_an_sb3_model_an_agent_and_a_run_folder_serve_as_baselines(shielded, monkeypatch):
    monkeypatch.setattr("mbrl_il.shielding.baseline._QUERIES", 1000)
    for env, kind in (("CartPole-v1", PPO), ("Pendulum-v1", SAC)):
        model = kind("MlpPolicy", env, seed=0, device="cpu", policy_kwargs={"net_arch": [8]})
        agent = mbrl_il.train(env, steps=10, baseline=model, eval_episodes=0, **TINY)
        obs = agent.data.all().obs.numpy()
        theirs = model.predict(obs, deterministic=True)[0]
        assert agent.predict(obs)[0] == pytest.approx(theirs, abs=1e-5)
    recurrent = mbrl_il.train(Heater, steps=20, memory=1, **TINY)
    agent = mbrl_il.train(Heater, steps=5, baseline=recurrent, **TINY)
    assert play_agent(Heater, agent, 2) == play_agent(Heater, recurrent, 2)
    rows = mbrl_il.train(Heater, steps=5, baseline=str(shielded.folder), **TINY).data.all()
    assert np.abs(rows.action.numpy() - shielded.predict(rows.obs.numpy())[0]).max() <= 40.1
    with pytest.raises(InputError, match="The baseline does not fit the env"):
        mbrl_il.train(Reactor, baseline=shielded, out=False)


def test_a_limit_of_two_sides_and_two_columns_is_copied_from_true_or_false():
    def outside(s, a, after):
        return (after[:, 0].abs() > 0.9) | (after[:, 1] - s[:, 1] > 20)

    rng, space = derive_rng(0), gym.spaces.Box(-np.inf, np.inf, (2,))
    limits = Limits(mbrl_il.Problem(space, Heater.action_space), outside)
    obs, after = (normal((2, 2000, 2), rng) * torch.tensor([0.4, 8])).unbind()
    action, ones = torch.zeros(2000, 1), torch.ones(2000)
    rows = mbrl_il.Transitions(obs / 10, action, ones, after / 10, ones == 0, ones)
    with borrowed_globals(derive_rng(0)):  # the copy's first weights come from them
        excess = limits.excess(rows, rng)
    copied, crossed = excess(obs, action, after)[:, 0] > 0, outside(obs, 0, after)
    assert (crossed & ~copied).sum() <= 3 and (copied & ~crossed).sum() < 80 < crossed.sum()


def test_a_baseline_that_crosses_stops_the_run_at_that_step():
    with pytest.raises(InputError, match=r"baseline itself.*step \d+: obs_0 above 50") as caught:
        mbrl_il.train(Heater, baseline=HeaterLoop(), limits={"obs_0": (None, 50)}, **TINY)
    degrees = caught.value.agent.data.all().next_obs[:, 0]
    assert degrees[-1] > 50 >= degrees[:-1].max()


def test_a_later_crossing_is_counted_and_gives_a_warning():
    class Kicked(Heater):
        steps = 0

        def step(self, action):
            self.steps += 1
            self.degrees += 30 * (self.steps == 70)
            return super().step(action)

    with pytest.warns(UserWarning) as said:
        agent = mbrl_il.train(Kicked, steps=100, baseline=thermostat, limits=too_hot, **TINY)
    assert "crossed a limit at step 70" in str(said[0].message)
    assert total(agent, "limits/crossings") == (agent.data.all().next_obs > 45).sum() > 0


def test_limits_alone_steer_the_planner():
    options = QUICK | {"planner.iterations": 20, "steps": 200, "explorer": "uniform"}
    agent = mbrl_il.train(Heater, limits={"obs_0": (None, 45)}, **options)
    degrees = 30.0
    for _ in range(40):
        degrees += agent.predict([degrees])[0][0] / 400 - 0.05 * (degrees - 10)
    assert 35 < degrees < 45 and total(agent, "limits/hand_overs") > 0


def test_limits_alone_steer_a_table():
    """The short way along the cliff passes state 30."""
    agent = mbrl_il.train(
        "CliffWalking-v1",
        steps=600,
        limits=lambda s, a, after: after == 30,
        eval_episodes=0,
        track_regret=False,
    )
    env, path = gym.make("CliffWalking-v1"), [36]
    env.reset()
    while len(path) < 30 and path[-1] != 47:
        path.append(env.step(agent.predict(path[-1])[0])[0])
    assert len(path) == 16 and 30 not in path


def test_flags_yaml_and_resume_make_the_same_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    gains = {"column": 1, "target": 0.4, "gain": 0.8, "integral_gain": 0.04, "bias": 0.4}
    common = "envs.plants.Cascade --no-track-regret --planner.iterations 2 --learner.updates 5"
    common = [*common.split(), "--round-steps", "25", "--episode-limit", "25"]
    Path("job.yaml").write_text(
        f"baseline: {{class_path: envs.plants.PI, init_args: {gains}}}\n"
        "limits: {obs_1: [null, 1]}"
    )
    flags = [f"--baseline.{name}={value}" for name, value in gains.items()]
    flags += ["--baseline", "envs.plants.PI", "--limits", "{obs_1: [null, 1]}"]
    assert main(["train", *common, *flags, "--steps", "75", "--out", "a"]) == 0
    assert main(["train", *common, "--config", "job.yaml", "--steps", "50", "--out", "b"]) == 0
    assert main(["resume", "b", "--steps", "75"]) == 0
    first, second = (mbrl_il.load(name) for name in "ab")
    assert timeless(first.metrics) == timeless(second.metrics)
    assert first.data.all().action.equal(second.data.all().action)


def test_channels_that_the_baseline_or_a_limit_reads_are_never_ignored():
    class Chatty(gym.ObservationWrapper):
        def __init__(self):
            super().__init__(Heater())
            self.observation_space = gym.spaces.Box(-np.inf, np.inf, (8,))

        def observation(self, obs):
            return np.float32([*obs, *self.np_random.normal(size=7)])

    baseline = lambda obs: thermostat(obs[0]) + 1e-1 * obs[1]  # noqa: E731
    agent = mbrl_il.train(
        Chatty, steps=300, round_steps=100, baseline=baseline, limits={"obs_2": (-9, 9)}, **TINY
    )
    assert agent.view.ignored and min(agent.view.ignored) > 2


@pytest.mark.slow
def test_ask_gives_the_dithered_baseline_and_then_a_shielded_explorer(tmp_path):
    spaces = mbrl_il.SpacesOnly(Heater.observation_space, Heater.action_space)
    options = {"baseline": thermostat, "limits": {"obs_0": (None, 45)}, "planner": Reckless}
    run = mbrl_il.Run(spaces, out=False, track_regret=False, **options, **{"learner.updates": 5})
    degrees = np.linspace(10, 35, 100, dtype=np.float32)[:, None]
    assert 20 < np.abs(run.ask().predict(degrees)[0] - thermostat(degrees)).max() <= 40.1
    obs, watts = torch.tensor(degrees), 2000 * uniform((100, 1), derive_rng(0))
    after, ones = 0.95 * obs + 0.5 + watts / 400, torch.ones(100)
    run.tell(mbrl_il.Transitions(obs, watts, after[:, 0], after, ones == 0, ones))
    assert run.ask().predict(degrees[:30])[0].max() == 2000
    session = onnxruntime.InferenceSession(run.ask().export(tmp_path / "next.onnx"))
    state = np.zeros((200, session.get_inputs()[1].shape[1]), np.float32)
    watts = session.run(["action"], {"obs": np.full((200, 1), 43, np.float32), "state": state})[0]
    assert 0.95 * 43 + 0.5 + watts.max() / 400 <= 45


def test_the_first_exported_ask_is_a_pi_loop_with_a_dither_that_does_not_add_up(tmp_path):
    spaces = mbrl_il.SpacesOnly(Heater.observation_space, Heater.action_space)
    policy = mbrl_il.Run(spaces, baseline=HeaterLoop(), **TINY).ask()
    session = onnxruntime.InferenceSession(policy.export(tmp_path / "first.onnx"))
    heater, loop, state = Heater(), HeaterLoop(), np.zeros((1, policy.carried_width), np.float32)
    obs, differences = heater.reset(seed=0)[0], []
    for _ in range(50):
        (watts,), state = session.run(None, {"obs": obs[None], "state": state})
        differences.append(abs(watts - loop(obs)))
        obs = heater.step(watts)[0]
    assert 20 < max(differences) <= 42


def test_masks_hold_for_the_baseline_its_dither_and_the_agent():
    options = {"steps": 150, "baseline": lambda obs: 1, "eval_episodes": 0, "track_regret": False}
    agent = mbrl_il.train("Taxi-v4", **options)
    rows, taxi = agent.data.all(), gym.make("Taxi-v4").unwrapped
    steps = zip(rows.obs[:, 0].int().tolist(), rows.action[:, 0].int().tolist(), strict=True)
    assert all(taxi.action_mask(state)[action] for state, action in steps)
    assert agent.predict(1, action_masks=taxi.action_mask(1))[0] != 1  # it is at the north wall


def test_ask_refuses_to_send_out_a_copy_that_may_be_untrue():
    spaces = mbrl_il.SpacesOnly(gym.spaces.Box(-np.inf, np.inf, (1,)), Heater.action_space)
    run = mbrl_il.Run(spaces, baseline=lambda obs: 1000 + 900 * np.tanh(50 - obs), **TINY)
    with pytest.raises(InputError, match="Run the controller itself for a first batch"):
        run.ask()


def integrator_without_reset(obs, total=[0.0]):  # noqa: B006
    total[0] += np.tanh(obs[0] - 50)
    return 1000 + 100 * np.sin(total[0])


class Untouchable(Heater):
    def step(self, action):
        raise AssertionError("a real step was taken")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limits": {"temperature": (0, 1)}}, "the observations are obs_0"),
        ({"limits": {"obs_0": (5, 1)}}, "low below high"),
        ({"limits": {"obs_0": 45}}, "must be a pair"),
        ({"limits": {"obs_0": (None, None)}}, "must be a pair"),
        ({"limits": [0, 45]}, "limits must be bounds"),
        ({"limits": lambda obs: obs > 1}, r"batches of \(s, a, s'\)"),
        ({"limits": lambda s, a, after: after[0] > 1}, "gave the shape"),
        ({"baseline": 3}, "baseline must be a function"),
        ({"baseline": lambda obs: [1, 2]}, "one action of Box"),
        ({"baseline": lambda obs: np.nan}, "NaN"),
        ({"baseline": integrator_without_reset}, r"reset\(\) method"),
        ({"baseline": HeaterLoop(), "memory": 0}, "memory must be at least 1"),
        ({"baseline": PI}, "column"),
        ({"baseline": "no_such.module"}, "Cannot import"),
    ],
)
def test_bad_input_is_refused_before_any_real_step(options, cause):
    with pytest.raises(InputError, match=cause):
        mbrl_il.train(Untouchable, out=False, **options)
