"""Learning from logs alone, and the gain. Each true return is played on the plant itself."""

import math

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import mbrl_il
from envs.plants import PI, Reactor
from envs.rigs import Heater
from mbrl_il import Gain, SpacesOnly, Transitions
from mbrl_il.errors import InputError
from mbrl_il.logs import write_transitions

QUICK = {"out": False, "progress": False, "steps": 0, "track_regret": False}
BRIEF = QUICK | {
    "learner": {"init_args": {"updates": 20}},
    "planner": {"init_args": {"iterations": 1}},
}


def episodes(make, controller, count, seed=0):
    """The steps of `count` episodes, each under a new `controller()`, and their mean return."""
    env, steps = make(), []
    for episode in range(count):
        act, obs, over = controller(), env.reset(seed=seed + episode)[0], False
        while not over:
            after, reward, ended, cut, _ = env.step(action := act(obs))
            steps.append([np.ravel(obs), np.ravel(action), reward, np.ravel(after), ended, 1, cut])
            obs, over = after, ended or cut
    columns = [torch.tensor(np.array(each, np.float32)) for each in zip(*steps, strict=True)]
    rows = Transitions(*columns[:4], columns[4] > 0, columns[5], columns[6] > 0)
    return rows, float(rows.reward.sum()) / count


def acting(agent):
    def controller():
        state = None

        def act(obs):
            nonlocal state
            action, state = agent.predict(obs, state, state is None)
            return action

        return act

    return controller


def true_gain(make, agent, controller, count=10):
    return episodes(make, acting(agent), count, 500)[1] - episodes(make, controller, count, 500)[1]


def spaces(make):
    return SpacesOnly(make().observation_space, make().action_space)


def loop(dither=0.0):
    """A PI loop for the heater. It saturates at first, and never sees its own dither."""
    rng = np.random.default_rng(0)

    def controller():
        pi = PI(column=0, target=50, gain=0.04, integral_gain=0.006, bias=0.1)
        return lambda obs: (2000 * (pi(obs) + rng.normal(0, dither))).clip(0, 2000)

    return controller


def cooling(dither):
    rng = np.random.default_rng(0)
    return lambda: lambda obs: (Reactor.baseline()(obs) + rng.normal(0, dither)).clip(285, 315)


def test_a_steady_pi_loop_is_copied_through_save_resume_and_export(tmp_path):
    rows = episodes(Heater, loop(), 8)[0]
    agent = mbrl_il.train(spaces(Heater), logs=rows, **BRIEF | {"out": tmp_path / "run"})
    assert abs(true_gain(Heater, agent, loop())) < 0.5
    assert -3 < agent.gain.low < 0 < agent.gain.high < 3 and agent.gain.steps == 50
    assert agent.verdict.cause == "exploration"
    assert "never varied" in str(agent.verdict) and "about 200 to action_0" in str(agent.verdict)
    with pytest.raises(InputError, match="needs the state"):
        agent.predict([20.0])

    last = agent.metrics[-1]
    assert agent.gain == Gain(last["gain/mean"], last["gain/low"], last["gain/high"], 50)
    for again in (
        mbrl_il.load(tmp_path / "run"),
        mbrl_il.load(tmp_path / "run" / "agent.safetensors"),
        mbrl_il.resume(tmp_path / "run"),
    ):
        assert again.gain == agent.gain
        assert episodes(Heater, acting(again), 1)[1] == episodes(Heater, acting(agent), 1)[1]

    session, pi = onnxruntime.InferenceSession(agent.export(tmp_path / "a.onnx")), loop()()
    state = np.zeros((1, agent.carried_width), np.float32)
    for obs in rows.obs[:50].numpy():
        action, state = session.run(None, {"obs": obs[None], "state": state})
        assert action[0] == pytest.approx(pi(obs), abs=2)


def test_dither_shows_a_gain_and_the_policy_keeps_to_the_logged_states(tmp_path):
    rows = episodes(Reactor, cooling(3), 10)[0]
    agent = mbrl_il.train(spaces(Reactor), logs=rows, **QUICK)
    assert 0 < agent.gain.low < true_gain(Reactor, agent, cooling(0)) < agent.gain.high < 3
    assert agent.verdict.cause == "unknown"
    hot = np.array([[0.7, 330]], np.float32)  # no log comes near it, so the P loop cools
    assert agent.predict(hot, None, True)[0] == 285
    assert agent.export(tmp_path / "a.pt2").exists()


def test_the_dither_on_a_pi_loop_is_measured():
    agent = mbrl_il.train(spaces(Heater), logs=episodes(Heater, loop(0.05), 16)[0], **BRIEF)
    assert agent.metrics[-1]["logs/spread"] == pytest.approx(0.05, rel=0.25)
    assert true_gain(Heater, agent, loop()) > -10  # of about -140, though the planner is crippled


def test_only_the_action_that_never_varied_is_held_and_named(tmp_path):
    rng, level, lines = np.random.default_rng(0), 0.0, ["t,level,feed,drain"]
    for time in range(600):
        feed, drain = 2 - 0.5 * level + rng.normal(0, 0.3), 1 + 0.2 * level
        lines.append(f"{time},{level:.4f},{feed:.4f},{drain:.4f}")
        level += 0.3 * (feed - drain) + rng.normal(0, 0.05)
    (tmp_path / "tank.csv").write_text("\n".join(lines))
    columns = {"time": "t", "obs": "level", "action": ["feed", "drain"]}
    agent = mbrl_il.train(
        logs=tmp_path / "tank.csv", log_columns=columns, reward=lambda s, a, t: t[:, 0], **BRIEF
    )
    assert agent.verdict.cause == "exploration" and agent.gain.steps == 200
    assert "to drain" in agent.verdict.advice and "feed" not in agent.verdict.advice
    assert agent.predict([1.5], None, True)[0][1] == pytest.approx(1.3, abs=0.01)


class Switched(Heater):
    action_space = gym.spaces.Discrete(2)

    def step(self, action):
        return super().step([1400 * action])


def thermostat():
    on = 1

    def act(obs):
        nonlocal on
        on = 1 if obs[0] < 42 else 0 if obs[0] > 48 else on
        return on

    return act


def test_a_thermostat_with_hysteresis_is_not_taken_for_dither():
    agent = mbrl_il.train(spaces(Switched), logs=episodes(Switched, thermostat, 30)[0], **BRIEF)
    assert agent.verdict.cause == "exploration" and agent.metrics[-1]["logs/policy"] == "copy"
    assert "at random on 20% of the steps" in agent.verdict.advice
    assert abs(true_gain(Switched, agent, thermostat)) < 15  # of about -300


def lake():
    return gym.make("FrozenLake-v1")


def test_a_table_is_copied_if_steady_and_improved_if_random():
    usual = [1, 2, 1, 0, 1, 0, 1, 0, 2, 1, 1, 0, 0, 2, 2, 0]
    rows = episodes(lake, lambda: usual.__getitem__, 200)[0]
    agent, seen = mbrl_il.train(lake(), logs=rows, **QUICK), rows.obs[:, 0].long().unique()
    assert agent.predict(seen.numpy())[0].tolist() == [usual[state] for state in seen]
    assert agent.verdict.cause == "exploration" and agent.gain.low <= 0 <= agent.gain.high

    rng = np.random.default_rng(0)
    rows = episodes(lake, lambda: lambda obs: rng.integers(4), 2000)[0]
    agent = mbrl_il.train(lake(), logs=rows, **QUICK)
    gain = episodes(lake, acting(agent), 200)[1] - 0.014  # random play's chance of the goal
    assert gain > 0.5 and 0 < agent.gain.low < gain < agent.gain.high


def test_tell_is_as_cautious_and_the_newest_log_decides(tmp_path):
    options = {name: BRIEF[name] for name in ("learner", "planner")}
    run = mbrl_il.Run(spaces(Reactor), out=tmp_path / "run", **options)
    assert run.agent.gain is None
    run.tell(episodes(Reactor, cooling(0), 3)[0])
    assert run.agent.verdict.cause == "exploration"
    assert run.agent.predict([0.9, 321], None, True)[0] == pytest.approx(294, abs=0.01)
    write_transitions(tmp_path / "b.csv", episodes(Reactor, cooling(3), 10, 9)[0], run.problem)
    mbrl_il.Run.resume(tmp_path / "run").tell(tmp_path / "b.csv")
    assert mbrl_il.load(tmp_path / "run").metrics[-1]["logs/spread"] == pytest.approx(0.1, rel=0.2)


def test_without_caution_the_planner_acts_and_no_gain_is_claimed():
    rows = episodes(Reactor, cooling(0), 4)[0]
    agent = mbrl_il.train(spaces(Reactor), logs=rows, cautious=False, **BRIEF)
    assert agent.metrics[-1]["logs/policy"] == "planned"
    assert agent.gain.low < min(true_gain(Reactor, agent, cooling(0)), 0)


@pytest.mark.parametrize("rows", [slice(1), slice(5), slice(None, None, 2)])
def test_logs_with_no_whole_episode_give_no_interval(rows):
    logs = episodes(Reactor, cooling(3), 1)[0][rows]
    gain = mbrl_il.train(spaces(Reactor), logs=logs, **BRIEF).gain
    assert (gain.low, gain.high) == (-math.inf, math.inf) and "no interval" in str(gain)


def test_a_run_has_a_gain_only_over_a_baseline_or_logs():
    options = BRIEF | {"steps": 100}
    assert mbrl_il.train(Reactor, **options).gain is None
    kept = mbrl_il.train(Reactor, baseline=cooling(0)(), **options).gain  # of its exact copy
    assert -0.01 < kept.low < kept.mean == 0 < kept.high < 0.01
    agent = mbrl_il.train(Reactor, logs=episodes(Reactor, cooling(3), 4)[0], **options)
    assert agent.gain.low < true_gain(Reactor, agent, cooling(3)) < agent.gain.high


def test_the_gain_between_real_episodes_is_welchs():
    from scipy.stats import ttest_ind

    new, old = np.array([5.0, 7, 6, 9, 8]), np.array([1.0, 6, 2, 3])
    gain = Gain.between(*((x.mean(), x.std(ddof=1), len(x)) for x in (new, old)), 10)
    expected = ttest_ind(new, old, equal_var=False).confidence_interval()
    assert (gain.mean, gain.low, gain.high) == pytest.approx((4, *expected))
