import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import mbrl_il
from mbrl_il import Agent, FollowTheLeader, Trainer
from mbrl_il.errors import EnvError, InputError
from mbrl_il.logs import write_transitions
from mbrl_il.runs.evaluation import Evaluator
from tests.run_toys import (
    LAKE,
    QUICK,
    Chain,
    Echo,
    Forgetful,
    Scripted,
    Slider,
    pays_at_the_end,
    same_data,
)

MINE = "tests.run_toys.Forgetful"


def test_an_unregistered_env_is_solved_and_can_be_left_unsaved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = mbrl_il.train(Chain, steps=330, out=False)
    assert agent.predict(np.arange(10, 15))[0].tolist() == [0] * 5
    assert len(agent.data) == agent.metrics[-1]["real_steps"] == 330
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("episodes", [1, 4, None])
def test_evaluation_on_the_only_env_leaves_open_episodes_alone(episodes):
    env, options = Slider(length=47), QUICK | {"steps": 130, "track_regret": False}
    agent = mbrl_il.train(env, eval_episodes=episodes, real_system=bool(episodes), **options)
    silent = mbrl_il.train(Slider(length=47), eval_episodes=0, **options)
    assert same_data(agent, silent)
    assert agent.data.all().step.tolist() == [*range(47), *range(47), *range(36)]
    assert [row["round"] for row in agent.metrics if "eval/return" in row] == [*range(1, 8)]
    assert env.steps == 130 + agent.metrics[-1]["eval_steps"]
    assert silent.metrics[-1]["eval_steps"] == 0 and silent.round == 7


def test_copies_of_a_simulator_score_as_the_one_instance_does():
    options = QUICK | {"steps": 40, "eval_episodes": 3, "track_regret": False}
    copies, one = (mbrl_il.train(e, **options) for e in ("CartPole-v1", gym.make("CartPole-v1")))
    assert same_data(copies, one)
    for key in ("eval/return", "eval_steps"):
        assert [row[key] for row in copies.metrics] == [row[key] for row in one.metrics]


def test_a_rounds_score_is_the_mean_over_the_stated_reset_seeds():
    agent = mbrl_il.train("FrozenLake-v1", steps=600, eval_episodes=30, eval_every=5)
    env, wins = gym.make("FrozenLake-v1"), 0
    for episode in range(30):
        (obs, _), done = env.reset(seed=10000 + episode), [False]
        while not any(done):
            obs, reward, *done, _ = env.step(agent.predict(obs)[0])
            wins += reward
    assert agent.metrics[agent.round - 1]["eval/return"] == wins / 30 > 0
    assert [row["round"] for row in agent.metrics if "eval/return" in row] == [5, 10, 12]


def test_the_agents_score_comes_from_starts_that_chose_nothing():
    class Lucky(Chain):
        """Pays 1 a step on the starts that choose the agent, and 0 or 0.1 on others."""

        def reset(self, *, seed=None, options=None):
            self.pay = 1.0 if 10_000 <= seed < 11_000 else seed % 2 / 10
            return super().reset(seed=seed)

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, self.pay, *rest

    agent = mbrl_il.train(Lucky, steps=20, real_system=False)
    assert agent.metrics[-1]["eval/return"] == 10 and agent.score == pytest.approx(0.5)
    assert 0.3 < agent.interval[0] < 0.5 < agent.interval[1] < 0.7 and "0.5 over 100" in repr(agent)


def test_copies_keep_the_envs_arguments():
    options = QUICK | {"steps": 20, "eval_episodes": 3, "track_regret": False}
    name, kwargs = "InvertedDoublePendulum-v5", {"healthy_reward": 1.0}
    copies = mbrl_il.train(name, kwargs=kwargs, **options)
    assert copies.score == pytest.approx(mbrl_il.train(gym.make(name, **kwargs), **options).score)


def test_episodes_that_are_not_replayed_would_have_ended_the_same():
    lake = {"track_regret": False, "kwargs": {"desc": ["SFF", "FHF", "FFG"]}}
    run, played = mbrl_il.Run("FrozenLake-v1", steps=200, round_steps=10, **lake), 0
    for round, row in run:
        fresh = Evaluator(gym.make("FrozenLake-v1", **lake["kwargs"]), run.problem, 100)
        assert (
            fresh.score(
                Agent(run.problem, *vars(round.plan).values(), round.model), row["eval/episodes"]
            ).items()
            <= row.items()
        )
        played += fresh.steps
    assert row["eval_steps"] - row["final/length"] * 100 < played


def test_a_random_lake_is_evaluated_on_the_map_that_it_trained_on():
    run = mbrl_il.Run("FrozenLake-v1", kwargs={"map_name": None}, steps=50)
    assert (run._loop.scores.evaluator.copy().unwrapped.desc == run.env.unwrapped.desc).all()


def test_the_best_round_is_returned_and_a_tie_goes_to_the_later():
    planner = {"class_path": Scripted, "init_args": {"actions": [-1, 0, 0, -1]}}
    agent = mbrl_il.train(Chain, steps=80, round_steps=20, planner=planner, real_system=False)
    assert agent.round == 3 and agent.predict(10)[0] == 0
    # Identical episodes end an evaluation, noise prolongs it, and the same policy is not replayed.
    assert [row["eval/episodes"] for row in agent.metrics] == [40, 320, 320, 10]
    assert [row["eval_steps"] for row in agent.metrics] == [400, 3600, 3600, 3700 + 1000]


def test_episodes_that_never_end_are_capped():
    endless = Echo(spaces.Discrete(2), spaces.Discrete(2))
    assert mbrl_il.train(endless, steps=5, eval_episodes=1).metrics[0]["eval_steps"] == 2 * 1000
    agent = mbrl_il.train(endless, steps=7, eval_episodes=2, episode_limit=3)
    assert agent.metrics[0]["eval_steps"] == 2 * 6
    assert agent.data.all().step.tolist() == [0, 1, 2, 0, 1, 2, 0]


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Discrete(3, start=10), spaces.MultiDiscrete([2, 3], start=[-1, 4])),
        (spaces.Box(-1, 1, (2, 3)), spaces.Box(2, 3, (1, 2))),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]), spaces.Discrete(2, start=-1)),
        (spaces.Dict(b=spaces.Box(0, 1, (2,)), a=spaces.Discrete(3)), spaces.Discrete(3)),
    ],
)
def test_predict_load_and_export_agree_in_every_space(observations, actions, tmp_path):
    options = {"steps": 20, "episode_limit": 5, "eval_episodes": 1, "track_regret": False}
    finite = mbrl_il.Problem(observations, actions).pairs
    agent = mbrl_il.train(
        Echo(observations, actions), out=tmp_path, **options, **({} if finite else QUICK)
    )
    batched = gym.vector.utils.batch_space(observations, 5)
    batched.seed(0)
    batch = batched.sample()
    chosen, state = agent.predict(batch)
    assert state is None and gym.vector.utils.batch_space(actions, 5).contains(chosen)
    for one, action in zip(gym.vector.utils.iterate(batched, batch), chosen, strict=True):
        assert actions.contains(agent.predict(one, deterministic=False)[0])
        np.testing.assert_allclose(agent.predict(one)[0], action, atol=1e-6)
    loaded = mbrl_il.load(tmp_path)
    assert loaded.problem.observation_space == observations
    np.testing.assert_array_equal(loaded.predict(batch)[0], chosen)
    program = torch.export.load(loaded.export(tmp_path / "policy.pt2")).module()
    tensors = torch.utils._pytree.tree_map(torch.as_tensor, batch)
    np.testing.assert_allclose(program(tensors), chosen, atol=1e-6)


def test_predict_refuses_what_is_not_an_observation():
    agent = mbrl_il.train(Chain, steps=20, eval_episodes=0)
    for wrong in (9, 15, np.nan, [[10, 11]], "ten"):
        with pytest.raises(InputError, match="observation"):
            agent.predict(wrong)


def test_sb3_evaluates_the_agent():
    agent = mbrl_il.train("FrozenLake-v1", kwargs={"is_slippery": False}, steps=800)
    assert evaluate_policy(agent, Monitor(gym.make("FrozenLake-v1", is_slippery=False))) == (1, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"learner": {"class_path": MINE, "init_args": {"rate": 2}}},
        {"learner": MINE, "learner.rate": 2},
        {"learner": "tests.run_toys:Forgetful", "learner.init_args.rate": 2},
        {"learner": Forgetful, "learner.rate": 2.0},
        {"learner": lambda problem: Forgetful(problem, rate=2)},
    ],
)
def test_each_way_to_name_a_component(options):
    assert mbrl_il.train(Chain, steps=20, **LAKE, **options).metrics[0]["model/most"] == 2


def test_parts_reach_their_owners():
    run = mbrl_il.Run(Chain, model="ensemble", explore_share=0.25, **{"model.members": 3})
    assert isinstance(run.learner, FollowTheLeader) and run.agent.model.members == 3
    assert run.collector.explore_share == 0.25
    agent = mbrl_il.train(Chain, steps=20, explorer=lambda problem: lambda obs: -1, explore_share=1)
    assert agent.data.all().action.unique().tolist() == [-1]
    assert mbrl_il.train(Chain, steps=20, reward=pays_at_the_end).problem.reward is pays_at_the_end


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stpes": 5}, "no option 'stpes'. Did you mean 'steps'"),
        ({"steps": "many"}, "steps of train must be a whole number"),
        ({"steps": 2.5}, "whole number"),
        ({"steps": 0}, "nothing to learn from"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"gamma": 1.0}, "gamma must be"),
        ({"explore_share": 2}, "between 0 and 1"),
        ({"planner": "gradeint"}, "Did you mean 'gradient'"),
        ({"planner": "vi"}, "ValueIteration"),
        ({"planner.horizn": 3}, "Did you mean 'horizon'"),
        ({"planner": "nowhere.Planner"}, "Cannot import"),
        ({"planner": FollowTheLeader}, "must be a Planner"),
        ({"learner": lambda: None}, "could not be built"),
        ({"explorer": lambda obs: 0}, "lambda problem"),
        ({"reward": lambda obs, action: 0}, "reward function must take"),
        ({"terminated": lambda obs, action, after: after[:2, 0]}, "terminated function must"),
        ({"device": "abacus"}, "device 'abacus'"),
        ({"logs": "absent.csv"}, "absent.csv"),
        ({"kwargs": {"length": 3}}, "already made"),
        ({"certificate": {"reward_range": [0, 1]}}, "certificate"),
    ],
)
def test_bad_options_are_refused_before_any_step_or_file(options, message, tmp_path):
    env = Slider()
    with pytest.raises(InputError, match=message):
        mbrl_il.train(env, out=tmp_path / "run", **options)
    assert env.steps == 0 and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulun-v1", "Did you mean: `Pendulum`"),
        (lambda: None, "must be one gymnasium.Env"),
        (Echo(spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(2)), "image"),
        (Echo(spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,))), "unbounded"),
    ],
)
def test_bad_envs_are_refused(env, message):
    with pytest.raises(InputError, match=message):
        mbrl_il.train(env)


def test_a_collector_that_hides_steps_is_stopped():
    class Hiding(mbrl_il.Collector):
        def __init__(self, problem):
            pass

        def collect(self, policy, n, rng):
            for seed in range(n):
                self.system.step(policy.act(self.system.reset(seed), rng))
            return self.system.take()[1:]

    with pytest.raises(InputError, match="return every one"):
        mbrl_il.train(Chain, steps=100, collector=Hiding)


def test_an_error_carries_the_data_so_far():
    with pytest.raises(EnvError, match="NaN") as caught:
        mbrl_il.train(Chain("nan", at=74), steps=100, eval_episodes=0)
    assert len(caught.value.agent.data) == 73 and caught.value.agent.round == 1


def test_logs_train_with_no_step_or_seed_a_run(tmp_path):
    source = mbrl_il.train(Chain, steps=400, eval_episodes=0)
    write_transitions(tmp_path / "log.csv", source.data.all(), source.problem)
    env = Chain()
    offline = mbrl_il.train(env, steps=0, logs=tmp_path / "log.csv")
    assert env.steps == 0 and offline.predict(np.arange(10, 15))[0].tolist() == [0] * 5
    seeded = mbrl_il.train(env, steps=30, logs=source.data, eval_episodes=0)
    assert env.steps == 30 and len(seeded.data) == 430
    assert [(r["logged_steps"], r["real_steps"]) for r in seeded.metrics] == [(400, 0), (400, 30)]


def test_a_certificate_stops_the_run_and_its_policy_is_returned():
    certificate = {"reward_range": [0, 1], "tolerance": 1.0}
    options = {"gamma": 0.5, "round_steps": 200, "eval_episodes": 1}
    agent = mbrl_il.train(Chain, steps=100_000, certificate=certificate, **options)
    *before, last = agent.metrics
    assert last["certificate/regret"] <= 1 and last["real_steps"] < 100_000
    assert all(row["certificate/regret"] > 1 for row in before) and agent.round == last["round"]


def test_global_state_is_left_as_it_was():
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
        tiny = (torch.tensor(1e-37) / 100).item()
        return *generators, torch.get_rng_state().tolist(), torch.get_num_threads(), tiny

    before = state()
    for _ in mbrl_il.Run(Slider, steps=40, threads=3, eval_episodes=1, **QUICK):
        assert state() == before
        break
    assert state() == before


def test_learning_from_a_batch_needs_no_env():
    source = mbrl_il.train(Chain, steps=400, out=False)
    problem = source.problem
    parts = mbrl_il.CountLearner(problem), mbrl_il.ValueIteration(problem)
    round = Trainer(problem, *parts, mbrl_il.Dataset(), seed=0).learn(source.data.all())
    assert round.index == 1 and round.plan.policy.act(problem.observations.all_rows()).eq(0).all()


def test_skipped_updates_are_reported_once():
    class Skipping(mbrl_il.CountLearner):
        def update(self, data, value, rng):
            return super().update(data, value, rng) | {"skipped_updates": 3}

    with pytest.warns(match="not finite.*model/skipped_updates") as said:
        mbrl_il.train(Chain, steps=150, learner=Skipping, out=False)
    assert len(said) == 1
