"""Action masks. Every env here but the taxi raises on a masked action."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import mbrl_il
from envs.forklift import Forklift, shuttle
from mbrl_il import FiniteMDP
from mbrl_il.cli import main
from mbrl_il.core import Collector, Plan, Planner, Policy
from mbrl_il.errors import EnvError, InputError
from mbrl_il.logs import SpacesOnly, read_transitions, write_transitions
from mbrl_il.policies import ZeroValue

pytestmark = pytest.mark.filterwarnings("error:.*(stopped in round|not restored|cannot be saved)")
QUICK = {"out": False, "rehearse": False, "real_system": False}
PAYS = np.array([0.0, 2.0, 1.0, 3.0])


class Menu(gym.Env):
    """The states go round. Action a pays PAYS[a], and state s masks the s best actions."""

    observation_space, action_space = Discrete(3), Discrete(4, start=5)

    def __init__(self):
        self.s, self.sent = 0, []

    def action_mask(self, obs):
        return (3 - obs >= PAYS).astype(np.int8)

    def info(self):
        return {"action_mask": self.action_mask(self.s)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.s, self.steps = 0, 0
        return self.s, self.info()

    def step(self, action):
        assert self.action_mask(self.s)[action - 5], "a masked action was sent"
        self.sent.append((self.s, int(action)))
        self.s, self.steps = (self.s + 1) % 3, self.steps + 1
        return self.s, PAYS[action - 5], False, self.steps >= 12, self.info()

    def set_observation(self, obs):
        self.s = int(obs)


class Lottery(Menu):
    """One state, whose mask is drawn anew at each step. Only the first action is always legal."""

    def info(self):
        self.drawn = self.np_random.random(4) < [1, 0.5, 0.5, 0.5]
        return {"action_mask": self.drawn}

    def step(self, action):
        assert self.drawn[action - 5], "a masked action was sent"
        self.steps += 1
        return 0, PAYS[action - 5], False, self.steps >= 12, self.info()


class Dials(gym.Env):
    """Pays the sum of its dials, none of which may be above a limit that it shows."""

    observation_space = Box(0, 2, (1,))

    def __init__(self, dials=2, nested=False):
        self.action_space, self.nested = MultiDiscrete([3] * (dials - 1) + [2]), nested

    def action_masks(self):
        masks = [np.arange(size) <= self.limit for size in self.action_space.nvec]
        return tuple(masks) if self.nested else np.concatenate(masks)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._next(), {}

    def step(self, action):
        assert max(action) <= self.limit, "a masked action was sent"
        self.steps += 1
        return self._next(), float(sum(action)), False, self.steps >= 10, {}

    def _next(self):
        self.limit = self.np_random.integers(3)
        return np.float32([self.limit])


class Stubborn(Policy):
    def __init__(self, action):
        self.action = action

    def act(self, obs, rng=None):
        return self.action.expand(obs.shape[0], -1)


class StubbornPlanner(Planner):
    """Always wishes for the last action."""

    def __init__(self, problem):
        self.last = problem.actions.high

    def update(self, model, data, rng):
        self.model = model
        return {}

    def plan(self):
        return Plan(Stubborn(self.last), ZeroValue())


class Careless(Collector):
    def __init__(self, problem):
        self.problem = problem

    def collect(self, policy, n, rng):
        for _ in range(n):
            if self.system.obs is None:
                self.system.reset(0)
            self.system.step(self.problem.actions.sample((1,), rng))
        return self.system.take()


def generative(distribution):
    return {"class_path": "generative", "init_args": {"distribution": distribution}}


def onnx_actions(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


@pytest.fixture(scope="module")
def forklift(tmp_path_factory):
    out = tmp_path_factory.mktemp("forklift") / "run"
    return mbrl_il.train(Forklift, steps=400, **QUICK | {"out": out, "eval_episodes": 2})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"planner": "table-fqi", "explorer": "uniform"},
        {"explorer": "noisy"},
        {"explorer": "curious"},
        {"collector": Careless},
        {"collector": "generative"},
        {"collector": generative("uniform")},
        {"planner": StubbornPlanner},
    ],
)
def test_every_way_to_collect_finds_the_best_legal_actions(options):
    agent = mbrl_il.train(Menu, steps=200, eval_episodes=1, **QUICK, **options)
    assert agent.predict([0, 1, 2])[0].tolist() == [8, 6, 7]
    assert agent.score == 4 * (3 + 2 + 1)


def test_the_planner_values_only_legal_actions():
    agent = mbrl_il.train(Menu, steps=150, gamma=0.5, **QUICK)
    assert float(agent.value(torch.zeros(1, 1))) == pytest.approx((3 + 1 + 0.25) / (1 - 0.125))


def test_a_given_explorer_gets_the_best_legal_action():
    env, always_last = Menu(), lambda problem: lambda obs: 8
    logs = mbrl_il.train(Menu, steps=100, **QUICK).data
    mbrl_il.train(env, steps=24, logs=logs, explorer=always_last, explore_share=1, **QUICK)
    assert set(env.sent) == {(0, 8), (1, 6), (2, 7)}


def test_a_random_explorer_stays_uniform_over_the_legal_actions():
    env = Menu()
    options = {"explorer": "uniform", "explore_share": 1, "eval_episodes": 0}
    mbrl_il.train(env, steps=900, **QUICK, **options)
    assert [env.sent.count((2, action)) for action in (5, 7)] == pytest.approx([150, 150], abs=30)


def test_masks_that_the_observation_does_not_decide():
    agent = mbrl_il.train(Lottery, steps=300, eval_episodes=2, **QUICK)
    masks = [[1, 1, 1, 1], [1, 1, 1, 0], [1, 0, 1, 0], [1, 0, 0, 0]]
    assert agent.predict([0] * 4, action_masks=masks)[0].tolist() == [8, 6, 7, 5]
    assert agent.predict(0)[0] == 5  # the only one that was never masked
    with pytest.raises(InputError, match="state 0 has shown different action masks"):
        mbrl_il.train(Lottery, steps=50, certificate={"reward_range": [0, 3]}, **QUICK)


@pytest.mark.parametrize("collector", ["episodes", "generative", generative("uniform")])
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_taxi_is_sent_no_masked_action(collector, wrapped):
    env = gym.make("Taxi-v4")
    taxi = env.unwrapped
    source = gym.wrappers.TransformReward(env, float) if wrapped else env
    agent = mbrl_il.train(source, steps=150, collector=collector, eval_episodes=0, **QUICK)
    rows = agent.data.all()
    masks = np.array([taxi.action_mask(int(state)) for state in rows.obs])
    assert masks[np.arange(150), rows.action[:, 0].long()].all()
    assert np.array_equal(rows.action_mask, masks)
    assert ("regret/bound" in agent.metrics[-1]) != wrapped


def test_a_network_plans_within_the_masks(forklift):
    def mean_return(act):
        env, total = Forklift(), 0.0
        for seed in range(3):
            obs, _ = env.reset(seed=seed)
            for _ in range(50):
                obs, reward, *_ = env.step(act(obs, env.action_masks()))
                total += reward
        return total / 3

    learned = mean_return(lambda obs, mask: forklift.predict(obs, action_masks=mask)[0])
    assert learned > 0.9 * mean_return(lambda obs, mask: shuttle(obs)) > 4


def test_the_learned_masks_apply_without_one(forklift):
    env, obs = Forklift(), np.float32([[p, w] for p in (0, 0.1, 0.5, 0.8, 0.9) for w in (0, 0.9)])
    for deterministic in (True, False):
        for row, action in zip(
            obs, forklift.predict(obs, None, None, deterministic)[0], strict=True
        ):
            env.set_observation(row)
            assert env.action_masks()[action]


def test_sb3_contrib_evaluates_an_agent(forklift):
    evaluation = pytest.importorskip("sb3_contrib.common.maskable.evaluation")
    assert evaluation.evaluate_policy(forklift, Forklift(), 2, warn=False)[0] > 4


def test_load_and_export_keep_the_masks(forklift, tmp_path):
    rng = np.random.default_rng(0)
    obs, masks = rng.random((200, 2), np.float32), rng.random((200, 4)) < 0.4
    masks[np.arange(200), rng.integers(4, size=200)] = True
    learned, given = forklift.predict(obs)[0], forklift.predict(obs, action_masks=masks)[0]
    assert masks[np.arange(200), given].all()
    loaded = mbrl_il.load(forklift.folder)
    assert torch.equal(loaded.data.all().action_mask, forklift.data.all().action_mask)
    file = loaded.export(tmp_path / "policy.onnx")
    assert np.array_equal(onnx_actions(file, obs=obs), learned)
    assert np.array_equal(onnx_actions(file, obs=obs, action_mask=masks), given)
    assert main(["export", str(forklift.folder), "--mask-input"]) == 0
    program = torch.export.load(forklift.folder / "policy.pt2").module()
    assert np.array_equal(program(torch.tensor(obs), torch.tensor(masks)), given)


@pytest.mark.parametrize("planner", ["fqi", "mpc", "ppo", "dqn"])
def test_every_planner_obeys_a_multidiscrete_mask(planner, tmp_path):
    effort = {"imagined_steps": 256} if planner in ("ppo", "dqn") else {"iterations": 2}
    chosen = {"class_path": planner, "init_args": effort}
    options = {"planner": chosen, "round_steps": 10, "eval_episodes": 1, "track_regret": False}
    agent = mbrl_il.train(Dials, steps=20, **QUICK, **options)
    assert agent.predict([2.0], action_masks=[0, 1, 0, 1, 0])[0].tolist() == [1, 0]
    if planner != "mpc":
        inputs = {"obs": np.float32([[2]]), "action_mask": np.array([[0, 1, 0, 1, 0]], bool)}
        assert onnx_actions(agent.export(tmp_path / "p.onnx"), **inputs).tolist() == [[1, 0]]


def test_a_policy_that_ranks_nothing_gets_the_best_legal_action_in_the_model(tmp_path):
    run = mbrl_il.Run(Dials, steps=150, planner=StubbornPlanner, eval_episodes=0, **QUICK)
    list(run)
    assert run.agent.predict([[0.0], [1.0], [2.0]])[0].tolist() == [[0, 0], [1, 1], [2, 1]]
    masked, legal = (
        run.planner.model.sample(torch.zeros(64, 1), torch.full((64, 2), a), torch.Generator())
        for a in (1.0, 0.0)
    )
    assert masked.reward.mean() < legal.reward.mean() - 0.5
    with pytest.raises(InputError, match="preferences"):
        run.agent.export(tmp_path / "policy.onnx")


@pytest.mark.parametrize("planner", ["vi", StubbornPlanner])
def test_a_table_is_exported_with_its_masks(planner, tmp_path):
    file = mbrl_il.train(Menu, steps=100, planner=planner, **QUICK).export(tmp_path / "p.onnx")
    obs, masks = np.float32([0, 1, 2]), np.array([[1, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]], bool)
    assert onnx_actions(file, obs=obs).tolist() == [8, 6, 7]
    assert onnx_actions(file, obs=obs, action_mask=masks).tolist() == [7, 5, 7]


def test_an_agent_with_memory_remembers_the_action_that_was_sent():
    agent = mbrl_il.train(Dials, steps=30, memory=1, eval_episodes=1, **QUICK)
    masks = [[0, 1, 0, 1, 0], [0, 0, 1, 0, 1]]
    action, state = agent.predict([[2.0], [2.0]], None, True, action_masks=masks)
    assert action.tolist() == state[:, -3:-1].tolist() == [[1, 0], [2, 1]]


def test_many_dials_under_a_wrapper_learn_their_limit():
    env = gym.wrappers.TransformReward(Dials(dials=20, nested=True), float)
    agent = mbrl_il.train(env, steps=100, eval_episodes=1, **QUICK)
    assert (agent.predict([[0.0], [1.0]])[0].max(1) <= [0, 1]).all()


@pytest.mark.parametrize(("env", "steps"), [(Menu, 96), (Dials, 20)])
def test_a_resumed_run_goes_on_as_a_longer_one(env, steps, tmp_path):
    options = QUICK | {"round_steps": steps // 2, "eval_episodes": 0}
    whole = mbrl_il.train(env, steps=2 * steps, **options)
    mbrl_il.train(env, steps=steps, **options | {"out": tmp_path / "run"})
    rows, expected = mbrl_il.resume(tmp_path / "run", steps=2 * steps).data.all(), whole.data.all()
    assert torch.equal(rows.to_matrix(), expected.to_matrix())
    assert torch.equal(rows.action_mask, expected.action_mask)


def test_a_damaged_header_loses_no_mask(tmp_path):
    agent = mbrl_il.train(Menu, steps=50, **QUICK | {"out": tmp_path / "run"})
    journal = tmp_path / "run" / "transitions.bin"
    journal.write_bytes(b"??" + journal.read_bytes()[2:])
    with pytest.warns(match="No row is known to be lost"):
        rows = mbrl_il.load(tmp_path / "run").data.all()
    assert torch.equal(rows.action_mask, agent.data.all().action_mask)


@pytest.mark.parametrize("name", ["log.csv", "log.npz"])
def test_logs_carry_masks(name, tmp_path):
    source = mbrl_il.train(Menu, steps=100, **QUICK)
    write_transitions(tmp_path / name, source.data.all(), source.problem)
    rows = read_transitions(tmp_path / name, source.problem)
    assert torch.equal(rows.action_mask, source.data.all().action_mask)
    agent = mbrl_il.train(Menu, logs=tmp_path / name, steps=0, **QUICK | {"out": tmp_path / "run"})
    assert agent.predict([0, 1, 2])[0].tolist() == [8, 6, 7]
    assert torch.equal(mbrl_il.load(tmp_path / "run").data.all().action_mask, rows.action_mask)


def test_masks_may_begin_after_logs_without_any(tmp_path):
    rows = mbrl_il.train(Menu, steps=30, **QUICK).data.all()
    bare = type(rows).from_matrix(rows.to_matrix(), 1)
    mbrl_il.train(Menu, logs=bare, steps=60, **QUICK | {"out": tmp_path / "run"})
    stored = mbrl_il.load(tmp_path / "run").data.all()
    assert torch.equal(stored[:30].to_matrix(), bare.to_matrix())
    assert stored.action_mask.any(1).tolist() == [False] * 30 + [True] * 60


def test_an_agent_that_saw_no_mask_obeys_one():
    agent = mbrl_il.train("CliffWalking-v1", steps=1000, eval_episodes=0)
    assert agent.predict(36)[0] == 0  # up; right is the cliff
    assert agent.predict(36, action_masks=[0, 1, 1, 0])[0] == 2


class Tabled(Menu):
    metadata = {"exact_table": True}
    initial_state_distrib = np.array([1.0, 0, 0])
    P = {s: {a + 5: [(1, (s + 1) % 3, PAYS[a], False)] for a in range(4)} for s in range(3)}


@pytest.mark.parametrize("collector", ["episodes", generative("uniform")])
def test_regret_is_against_the_best_legal_policy(collector):
    certificate, best = {"reward_range": [0, 3], "start": 0}, (3 + 1 + 0.25) / (1 - 0.125)
    assert FiniteMDP.from_env(Tabled(), 0.5).solve().optimal_return == pytest.approx(6)
    options = {"certificate": certificate, "collector": collector, "eval_episodes": 0}
    rows = mbrl_il.train(Tabled, steps=1500, gamma=0.5, round_steps=250, **QUICK, **options).metrics
    for row in rows:
        assert row["return/optimal"] == pytest.approx(best) and row["regret/c_status"] == "finite"
        assert row["certificate/return_low"] <= best <= row["certificate/optimal_high"]
        assert row["regret/mean"] <= row["regret/bound"]
    assert rows[0]["regret/instant"] == pytest.approx(best - (1.5 + 0.5 + 0.125) / (1 - 0.125))
    assert rows[-1]["regret/learned"] == 0 and rows[-1]["certificate/optimal_high"] < 5.5


def test_masks_of_unknown_states_give_no_exact_figure():
    class Asked(Tabled):
        metadata = {"exact_table": True}

        def action_masks(self):
            return self.action_mask(self.s)

    class Told(Tabled):
        metadata = {"exact_table": True}

        action_mask = None

        def info(self):
            return {"action_mask": [1, 1, 1, 0]}

        def step(self, action):
            return 0, 0.0, True, False, {}

    row = mbrl_il.train(Asked, steps=400, **QUICK).metrics[-1]
    assert "return/optimal" not in row and row["bottleneck"] == "none"
    with pytest.warns(match="needs the action mask of every state"):
        assert "return/optimal" not in mbrl_il.train(Told, steps=5, **QUICK).metrics[-1]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1, 1], "has 4 flags.*shape \\(3,\\)"),
        ([0, 0, 0, 0], "masked every action"),
        ([0, -np.inf, 0, 0], "not -inf"),
        ("all", "array of 4 flags|has 4 flags"),
    ],
)
def test_a_bad_mask_stops_the_run_and_keeps_its_steps(mask, message):
    class Faulty(Menu):
        def info(self):
            return {"action_mask": mask} if self.steps == 3 else super().info()

    with pytest.raises(EnvError, match=message) as caught:
        mbrl_il.train(Faulty, steps=50, **QUICK)
    assert len(caught.value.agent.data) == 3
    with pytest.raises(InputError, match=message.replace("masked every", "leaves no")):
        caught.value.agent.predict(0, action_masks=mask)


def test_a_mask_on_a_box_is_refused_before_any_step():
    env = gym.make("Pendulum-v1")
    env.action_masks = lambda: [True]
    with pytest.raises(EnvError, match="After 0 steps.*Only discrete actions can be masked"):
        mbrl_il.train(env, steps=10, **QUICK)


def test_the_mask_at_an_episodes_end_is_not_read():
    class Ending(Menu):
        def info(self):
            return {"action_mask": [0] * 4} if self.steps == 12 else super().info()

    assert mbrl_il.train(Ending, steps=100, eval_episodes=1, **QUICK).score == 24


def test_a_set_state_needs_a_way_to_its_mask():
    class Silent(Lottery):
        action_mask = None

    with pytest.raises(EnvError, match="After 0 steps.*Give the env action_masks"):
        mbrl_il.train(Silent, steps=50, collector=generative("uniform"), **QUICK)


def test_the_policy_that_ask_gives_explores_within_the_masks(forklift, tmp_path):
    spaces = SpacesOnly(Forklift().observation_space, Discrete(4))
    obs, masks = np.tile(np.float32([0.5, 0]), (300, 1)), np.tile([False, True] * 2, (300, 1))
    with mbrl_il.Run(spaces, out=tmp_path / "run") as run:
        assert set(run.ask().predict(obs, None, True, action_masks=masks)[0]) == {1, 3}
        write_transitions(tmp_path / "log.csv", forklift.data.all()[:100], forklift.problem)
        run.tell(tmp_path / "log.csv")
        policy = run.ask()
    action, state = policy.predict(obs, None, True)
    assert set(action) == {0, 1}  # between the bays it can only drive
    file, inputs = policy.export(tmp_path / "p.onnx"), {"obs": obs, "state": 0 * state}
    assert set(onnx_actions(file, **inputs)) == {0, 1}
    assert set(onnx_actions(file, **inputs, action_mask=masks)) == {1, 3}
