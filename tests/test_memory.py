"""Hidden state, delays and useless channels."""

import json
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import mbrl_il
from envs.rigs import Faulty, Heater, Tanks
from envs.sensors import Follower, LoadedPlant, Market, Sensors, imperfect
from mbrl_il.cli import main
from mbrl_il.errors import InputError
from mbrl_il.logs import write_transitions
from mbrl_il.simulators import ActionDelay
from tests.run_toys import QUICK, Chain, Slider, same_data, timeless

FAST = QUICK | {"round_steps": 50, "out": False, "track_regret": False}


def late(steps=2, **slider):
    return ActionDelay(Slider(**{"length": 25} | slider), steps)


class Puck(gym.Env):
    """It should rest at 0. The action pushes it, and only its position is read."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, push=0.05):
        self.push, self.steps = push, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.speed, self.t = self.np_random.uniform(-1, 1), 0.0, 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.speed += self.push * action[0]
        self.x, self.t, self.steps = self.x + self.speed, self.t + 1, self.steps + 1
        return np.float32([self.x]), -abs(self.x), False, self.t == 30, {}


class Echoes(gym.Env):
    """Shows a random bit, and pays for repeating the one before it."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = [0, int(self.np_random.integers(2))]
        return self.bits[-1], {}

    def step(self, action):
        reward = float(action == self.bits[-2])
        self.bits.append(int(self.np_random.integers(2)))
        return self.bits[-1], reward, False, len(self.bits) == 22, {}


def mean_return(agent, env, episodes=10):
    env.reset(seed=77)
    return evaluate_policy(agent, Monitor(env), episodes)[0]


def window(agent):
    row = agent.metrics[-1]
    return row.get("memory/observations", 0), row.get("memory/actions", 0)


@pytest.fixture(scope="module")
def puck(tmp_path_factory):
    env, folder = Puck(), tmp_path_factory.mktemp("puck") / "run"
    return env, mbrl_il.train(env, steps=400, out=folder)


def test_a_hidden_speed_is_found_and_controlled_in_no_extra_step(puck):
    env, agent = puck
    assert env.steps == len(agent.data) == 400
    assert agent.data.all().obs.shape == (400, 1)
    assert "does not hold the whole state" in agent.metrics[-1]["memory/finding"]
    assert "does not hold the whole state" in (agent.folder / "report.html").read_text()
    # Doing nothing gives -15, and no function of the position alone can damp the puck.
    assert mean_return(agent, Puck()) > -8


def test_predict_asks_for_its_state_and_shows_the_loop(puck):
    with pytest.raises(InputError) as error:
        puck[1].predict([0.5])
    loop = str(error.value).partition("this:\n")[2]
    names = {"env": (env := Puck()), "agent": puck[1]}
    env.reset(seed=0)  # the loop's own start is then at -0.46
    exec(f"if True:{loop}", names)
    assert env.steps == 30 and abs(env.x) < 0.2


def test_each_row_of_a_batch_has_its_own_memory(puck):
    agent, seen = puck[1], np.random.default_rng(0).normal(0, 0.05, (6, 3, 1))
    starts = np.zeros((6, 3), bool)
    starts[0] = starts[3, 1] = True
    state, together = None, []
    for obs, start in zip(seen, starts, strict=True):
        action, state = agent.predict(obs, state, start)
        together.append(action)
    for row in range(3):
        for step in range(6):
            state = None if starts[step, row] else state
            action, state = agent.predict(seen[step, row], state, starts[step, row])
            assert action == pytest.approx(together[step][row], abs=1e-5)
    with pytest.raises(InputError, match="For 3 observations"):
        agent.predict(seen[0], state)


def test_memory_survives_load_and_export(puck, tmp_path):
    agent = mbrl_il.load(puck[1].folder)
    session = onnxruntime.InferenceSession(agent.export(tmp_path / "policy.onnx"))
    carried, state = np.zeros((1, session.get_inputs()[1].shape[1]), "f"), None
    for position in np.float32([[[0.3]], [[0.28]], [[0.2]], [[0.1]], [[0.05]]]):
        action, state = puck[1].predict(position, state, state is None)
        exported, carried = session.run(None, {"obs": position, "state": carried})
        assert exported == pytest.approx(action, abs=1e-5)


@pytest.mark.slow
def test_memory_is_found_in_a_log(puck, tmp_path):
    write_transitions(tmp_path / "log.csv", puck[1].data.all(), puck[1].problem)
    agent = mbrl_il.train(Puck, steps=0, logs=tmp_path / "log.csv")
    assert window(agent)[0] >= 1 and mean_return(agent, Puck()) > -8


@pytest.mark.parametrize("steps", [1, 3, 7])
@pytest.mark.parametrize("discrete", [False, True])
def test_a_delay_is_named(steps, discrete):
    agent = mbrl_il.train(late(steps, discrete=discrete), steps=250, **FAST)
    assert window(agent) in [(0, steps), (0, steps + 1)]  # so few rows may favour one more
    said = agent.metrics[-1]["memory/finding"]
    assert said.startswith(f"Actions take effect {steps} step") and "More memory" not in said


def test_past_the_longest_window_the_run_says_that_more_would_help():
    row = mbrl_il.train(late(25, length=150), steps=450, **FAST).metrics[-1]
    assert row["memory/too_short"] and row["memory/actions"] <= 16
    assert "25 steps late" in row["memory/finding"] and "More memory" in row["memory/finding"]


def test_with_memory_off_the_run_says_what_holds_it_back():
    agent = mbrl_il.train(Puck, steps=150, memory=0, **FAST | {"track_regret": True})
    assert window(agent) == (0, 0) and agent.metrics[-1]["bottleneck"] == "memory"
    assert agent.predict([0.5])[1] is None


@pytest.mark.parametrize("env", [Heater, Tanks, Slider, Chain, "CartPole-v1", "FrozenLake-v1"])
def test_a_fully_observed_run_is_the_same_as_without(env):
    options = {"steps": 300, "seed": 1, "out": False, "eval_episodes": 0}
    options |= {} if env in (Chain, "FrozenLake-v1") else FAST
    agent = mbrl_il.train(env, **options)
    assert not any("memory/finding" in row for row in agent.metrics)
    assert same_data(agent, mbrl_il.train(env, memory=0, ignore_useless=False, **options))


def test_a_window_holds_changes_and_actions_and_the_rules_see_neither():
    widths = set()

    def reward(obs, action, after):
        widths.update((obs.shape[1], after.shape[1]))
        return -after[:, 0].abs()

    agent = mbrl_il.train(Heater, steps=50, memory=2, reward=reward, **FAST)
    obs, after = torch.tensor([[20.0], [23], [24], [50]]), torch.tensor([[23.0], [24], [22], [51]])
    action, ones = torch.tensor([[2000.0], [1500], [0], [900]]), torch.ones(4)
    states = agent.view.states(mbrl_il.Transitions(obs, action, ones, after, ones == 0, ones))
    assert widths == {1}
    assert states.obs.tolist() == [
        [20, 0, 0, 0, 0, 0],
        [23, 3, 0, 1000, 0, 0.5],
        [24, 1, 3, 500, 1000, 1],
        [50, 0, 0, 0, 0, 0],
    ]
    assert states.next_obs[2].tolist() == [22, -2, 1, -1000, 500, 1]


class Mixed(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Slider(length=7, discrete=True))
        parts = {"side": spaces.Discrete(2, start=4), "x": self.env.observation_space}
        self.observation_space = spaces.Dict(parts)

    def observation(self, obs):
        return {"side": 4 + int(obs[0] > 0), "x": obs}


@pytest.mark.parametrize("env", [Mixed, Chain, partial(imperfect, columns=[0, 1])])
def test_the_policy_acts_on_the_states_that_it_learns_from(env):
    seen = []

    class Watching(mbrl_il.Collector):
        def __init__(self, problem):
            self.actions = problem.actions

        def collect(self, policy, n, rng):
            for _ in range(n):
                seen.append(self.system.reset(0) if self.system.obs is None else self.system.obs)
                self.system.step(self.actions.sample((1,), rng))
            return self.system.take()

    options = {"collector": Watching, "memory": {"observations": 2, "actions": 3}, "out": False}
    options |= {} if env is Chain else {"learner.updates": 2, "planner.iterations": 1}
    *_, (round, _) = mbrl_il.Run(env, steps=60, round_steps=17, **options)
    assert torch.allclose(torch.cat(seen), round.data.all().obs, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"planner": "sac", "planner.imagined_steps": 1},
        {"planner": "mpc", "planner.candidates": 8},
        {"learner": "ogd", "planner.iterations": 2},
        {"loss": "squared-advantage", "planner.iterations": 2},
        {"explorer": lambda problem: lambda obs: -np.sign(obs), "planner.iterations": 2},
        {"simulator": Puck, "simulator_steps": 50, "planner.iterations": 2},
    ],
)
def test_every_component_gets_memory(options):
    options = {"explorer": "uniform"} | options
    options |= {} if "learner" in options else {"learner.updates": 3}
    agent = mbrl_il.train(Puck, steps=170, round_steps=150, seed=1, out=False, **options)
    assert window(agent)[0] >= 1 and -1 <= agent.predict([0.5], None, True)[0][0] <= 1


class Linear(mbrl_il.TrainableModel):
    def __init__(self, problem, width=None):
        super().__init__(problem)
        width = width or problem.observations.width
        self.map = torch.nn.Linear(width + 1, width + 1)

    def predict(self, obs, action, rng):
        out = 0.01 * self.map(torch.cat([obs, action], -1))[:, None]
        ones = torch.ones(len(obs), 1)
        return mbrl_il.Outcomes(ones, obs[:, None] + out[..., 1:], out[..., 0], ones)


def test_a_users_model_gets_memory_unchanged():
    agent = mbrl_il.train(late(), steps=150, model=Linear, **FAST)
    assert window(agent) == (0, 2) and agent.model.map.in_features == 5


@pytest.mark.parametrize("built", [False, True])
def test_a_model_that_cannot_take_memory_goes_on_without(built):
    problem = mbrl_il.Problem(Slider.observation_space, Slider().action_space)
    model = Linear(problem) if built else partial(Linear, width=1)
    with pytest.warns(UserWarning, match="Memory would help, but"):
        agent = mbrl_il.train(late(), steps=200, model=model, **FAST)
    assert len(agent.data) == 200 and window(agent) == (0, 0)
    assert agent.metrics[-1]["memory/too_short"]


def useless():
    return Sensors(late(), useless=12)


@pytest.mark.parametrize(("env", "stop"), [(late, 50), (late, 150), (useless, 100)])
def test_a_resumed_run_equals_one_that_never_stopped(env, stop, tmp_path):
    options = FAST | {"track_regret": True}
    whole = mbrl_il.train(env, steps=250, **options)
    mbrl_il.train(env, steps=stop, **options | {"out": tmp_path})
    resumed = mbrl_il.resume(tmp_path, steps=250)
    assert window(whole) == (0, 2) and same_data(whole, resumed)
    assert timeless(whole.metrics)[-1] == timeless(resumed.metrics)[-1]


def test_a_wild_reading_is_not_remembered():
    with pytest.warns(UserWarning, match="Wild readings"):
        *_, (round, row) = mbrl_il.Run(Faulty(Puck(), {130: (0, -9999.0)}), steps=200, **FAST)
    assert row["memory/observations"] >= 1 and round.data.all().obs.abs().max() < 50


def test_evaluation_plays_with_memory(capsys, tmp_path):
    flags = ["--steps", "100", "--memory", "2", "--real-system", "false", "--out", str(tmp_path)]
    main(["train", "tests.test_memory.Puck", *flags, "--eval-episodes", "3"])
    assert "remembers 2 past observations and 2 past actions" in capsys.readouterr().out
    main(["eval", str(tmp_path), "--episodes", "1", "--seed", "5", "--json"])
    agent, env, state, total = mbrl_il.load(tmp_path), Puck(), None, 0
    obs, _ = env.reset(seed=5)
    for step in range(30):
        action, state = agent.predict(obs, state, step == 0)
        obs, reward, *_ = env.step(action)
        total += reward
    assert json.loads(capsys.readouterr().out)["return"] == pytest.approx(total, rel=1e-3)


def test_a_table_gets_memory_too():
    agent = mbrl_il.train(Echoes, steps=600, out=False)
    assert window(agent) == (1, 1) and mean_return(agent, Echoes()) == 20


@pytest.mark.parametrize("memory", ["auto", 0])
def test_nothing_is_certified_where_the_observation_is_not_markov(memory):
    certificate = {"reward_range": [0, 1], "tolerance": 1e-3}
    agent = mbrl_il.train(Echoes, steps=600, certificate=certificate, memory=memory, out=False)
    row = agent.metrics[-1]
    assert row["certificate/regret_status"] == row["regret/learned_status"] == "not Markov"
    assert row["certificate/regret"] is None and not row["certificate/met"]


def test_exact_regret_is_withheld_from_a_table_that_the_env_does_not_follow(tmp_path):
    class Claimed(Echoes):
        metadata = {"exact_table": True}
        P = {s: {a: [(0.5, t, 0.5, False) for t in (0, 1)] for a in (0, 1)} for s in (0, 1)}
        initial_state_distrib = np.array([0.5, 0.5])

    rows = mbrl_il.train(Claimed, steps=600, memory=0, out=tmp_path).metrics
    assert rows[0]["regret/learned"] == 0 and rows[-1]["regret/learned"] is None
    assert "Exact regret cannot be given" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_simulators_with_hidden_state_are_ranked(puck, monkeypatch):
    monkeypatch.setattr("mbrl_il.simulators.continuous._ROLLOUT_STEPS", 1500)
    simulators = {"strong": partial(Puck, 0.1), "learned": puck[1]}
    ranking = mbrl_il.rank(Puck, simulators, logs=puck[1].data, expert=puck[1], out=False)
    assert ranking[0].name == "learned" and ranking[0].score < ranking[1].score / 3
    assert "does not hold the whole state" in " ".join(ranking.notes)


def test_simulators_of_a_table_with_memory_are_ranked(monkeypatch):
    monkeypatch.setattr("mbrl_il.simulators.finite._SIMULATED_STEPS", 1500)

    class Forgets(Echoes):
        def step(self, action):
            return super().step(action if self.np_random.random() < 0.5 else 0)

    options = {"steps": 1000, "round_steps": 250, "out": False}
    ranking = mbrl_il.rank(Echoes, {"wrong": Forgets, "true": Echoes}, **options)
    assert ranking[0].name == "true" and ranking[0].score < ranking[1].score / 5


@pytest.mark.parametrize("drift", [0, 0.99])
def test_useless_channels_move_neither_policy_nor_value_nor_model(drift):
    agent = mbrl_il.train(Sensors(Slider(), useless=20, drift=drift), steps=300, **FAST)
    ignored = list(agent.view.ignored)
    assert 0 not in ignored and len(ignored) >= 16
    rows = agent.data.all()[:50]
    other = rows.obs.clone()
    other[:, ignored] += 3
    assert np.array_equal(agent.predict(rows.obs.numpy())[0], agent.predict(other.numpy())[0])
    assert torch.allclose(agent.value(rows.obs), agent.value(other))
    steps = (agent.model.sample(s, rows.action, torch.Generator()) for s in (rows.obs, other))
    assert torch.allclose(*(step.next_obs for step in steps))


@pytest.mark.slow
def test_a_price_drawn_afresh_is_kept():
    agent = mbrl_il.train(Market, steps=400, round_steps=100, out=False)
    assert list(agent.view.ignored) == [0, 2]
    assert agent.predict([0, 0.5, 0])[0] > 0.5 > -0.5 > agent.predict([0, -0.5, 0])[0]


def test_of_many_channels_the_window_holds_those_whose_past_tells():
    options = FAST | {"ignore_useless": False, "round_steps": 150}
    columns = mbrl_il.train(Sensors(Puck(), useless=24), steps=450, **options).view.window.columns
    assert len(columns) == 16 and 0 in columns


class Bumpy(Sensors):
    """Bumps strike the slider, and shake its first extra channel, each in either direction."""

    def step(self, action):
        bump = self.rng.choice([-1, 1], 2) * self.rng.random() ** 2
        self.env.x += bump[0]
        self.channels[0] += bump[1]
        return super().step(action)


def test_a_channel_that_is_jolted_with_the_others_is_kept():
    env, options = Bumpy(Slider(), useless=10, drift=0.999), FAST | {"round_steps": 400}
    ignored = mbrl_il.train(env, steps=800, **options).view.ignored
    assert 1 not in ignored and len(ignored) >= 7


class Gusty(Sensors):
    """Its first extra channel is a gust that strikes three steps after it is measured."""

    def step(self, action):
        self.gusts = [*getattr(self, "gusts", [0] * 3), self.channels[0]]
        self.env.x += 0.1 * self.gusts.pop(0)
        return super().step(action)


def test_a_disturbance_that_acts_late_is_kept_and_remembered():
    agent = mbrl_il.train(Gusty(Slider(length=50), useless=10), steps=300, **FAST)
    assert 1 not in agent.view.ignored and len(agent.view.ignored) >= 7
    assert window(agent)[0] >= 3


def test_a_channel_that_a_rule_reads_or_that_seldom_changes_is_kept():
    def ends(obs, action, after):
        return after[:, 7] > 1.5

    env = Sensors(LoadedPlant(), useless=12)
    ignored = mbrl_il.train(env, steps=200, terminated=ends, **FAST).view.ignored
    assert len(ignored) >= 8 and not {0, 1, 7} & {*ignored}


def test_the_users_own_controller_sees_every_channel():
    def explorer(problem):
        return lambda obs: np.tanh(obs[5:6])

    env = Sensors(Slider(), useless=20)
    rows = mbrl_il.train(env, steps=250, **FAST | {"explorer": explorer}).data.all()
    rows = rows[rows.exploratory]
    assert torch.allclose(rows.action[:, 0], rows.obs[:, 5].tanh(), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": -1}, "from 0 to 64"),
        ({"memory": 10**9}, "from 0 to 64"),
        ({"memory": True}, "from 0 to 64"),
        ({"memory": "yes"}, 'must be "auto"'),
        ({"memory": {"delay": 2}}, "observations and actions"),
        ({"memory": {"observations": 1, "columns": [9]}}, "list from 0 to 2"),
        ({"memory": 1, "collector": "generative"}, "sets the env's state"),
    ],
)
def test_bad_memory_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        mbrl_il.Run("Pendulum-v1", **options)


def test_memory_is_refused_for_rows_that_are_out_of_order(puck):
    order = torch.tensor([*range(50, 3, -2), 0, 1])  # one row follows another by chance
    shuffled = replace(puck[1].data.all()[order], step=None)
    with pytest.raises(InputError, match="successive steps"):
        mbrl_il.Run(Puck, steps=0, logs=shuffled, memory=2)
    with pytest.raises(InputError, match="give it as the baseline"):
        mbrl_il.Run(Puck, explorer=puck[1])


@pytest.mark.filterwarnings("ignore:Wild readings")
def test_a_wandering_set_point_is_kept_although_trips_dwarf_its_part_in_the_reward():
    options = FAST | {"round_steps": 400, "memory": 0, "explore_share": 1.0, "explorer": "uniform"}
    assert not mbrl_il.train(Follower, steps=800, **options).view.ignored
