"""Wild readings are set aside, and rare real ones are not."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import mbrl_il
from envs.rigs import Carriage, Faulty, Heater
from experiments.wild_readings import misread, score
from mbrl_il import CountLearner, Dataset, Problem, System, Transitions
from mbrl_il.outliers import Screen, episode_returns, sound_rows
from mbrl_il.randomness import derive_rng

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WILD = (-9999.0, 32767.0, 3e38, -3e38, 1e12)


def wander(env, steps, seed=0):
    """A problem, and the rows of uniform actions."""
    env = gym.make(env) if isinstance(env, str) else env
    problem, rng = Problem(env.observation_space, env.action_space), derive_rng(seed)
    system = System(env, problem)
    for step, action in enumerate(problem.actions.sample((steps, 1), rng)):
        if system.obs is None:
            system.reset(seed * steps + step)
        system.step(action)
    return problem, system.take()


def aside(problem, rows):
    return Screen(Dataset(rows), problem).set_aside


def walk(steps, width=2, seed=0):
    """A noisy point that is drawn to the origin, and pays for its distance."""
    rng = np.random.default_rng(seed)
    action, path = rng.uniform(-1, 1, (steps, 1)), rng.normal(0, 0.7, (steps + 1, width))
    for step, noise in enumerate(rng.normal(0, 0.3, (steps, width))):
        path[step + 1] = 0.9 * path[step] + noise
    path, action, ones = torch.tensor(path).float(), torch.tensor(action).float(), torch.ones(steps)
    problem = Problem(gym.spaces.Box(-np.inf, np.inf, (width,)), gym.spaces.Box(-1, 1, (1,)))
    before, after = path[:-1].clone(), path[1:].clone()
    return problem, Transitions(before, action, -after.norm(dim=1), after, ones == 0, ones)


@pytest.mark.parametrize("reading", [*WILD, 300.0, 0.0])
def test_a_wild_observation_costs_the_two_rows_that_hold_it(reading):
    problem, rows = wander(Faulty(Heater(), {130: (0, reading)}), 300)
    assert aside(problem, rows) == {
        130: f"next_obs_0 is {reading:g}",
        131: f"obs_0 is {reading:g}",
    }
    kept = [row for row in range(300) if row not in (130, 131)]
    assert torch.equal(sound_rows(rows, problem).to_matrix(), rows.to_matrix()[kept])


@pytest.mark.parametrize(
    ("faults", "resets", "steps", "wild"),
    [
        ({}, {0: (0, -9999)}, 50, [0]),
        ({}, {2: (0, 3e38)}, 150, [100]),
        ({49: (0, 32767)}, {}, 50, [49]),
        ({3: (0, 500), 20: (None, -9999), 40: (0, -1e6)}, {}, 50, [3, 4, 20, 40, 41]),
        (dict.fromkeys(range(10, 30), (0, -9999)), {}, 50, range(10, 31)),
        (dict.fromkeys(range(60, 66), (None, 32767)), {}, 600, range(60, 66)),
        ({60 + k: (0, 1000 + k) for k in range(6)}, {}, 600, range(60, 67)),
        (dict.fromkeys(range(25, 900, 100), (None, -9999)), {}, 900, range(25, 900, 100)),
    ],
    ids=["first", "reset", "last", "first round", "stuck", "reward burst", "offset", "periodic"],
)
def test_wild_readings_are_found_wherever_they_fall(faults, resets, steps, wild):
    assert list(aside(*wander(Faulty(Heater(), faults, resets), steps))) == list(wild)


@pytest.mark.parametrize(("steps", "width"), [(300, 1), (1000, 3), (600, 200), (20_000, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_a_hundredth_of_the_rows_is_found_in_any_order_and_units(steps, width, seed):
    problem, rows = walk(steps, width, seed)
    rng, unit = np.random.default_rng(seed), (1.0, 1e-4, 1e3)[seed]
    rows = replace(rows, obs=unit * rows.obs, next_obs=unit * rows.next_obs)
    assert not aside(problem, rows)
    faults, wild = {}, set()
    for step in rng.choice(steps - 1, steps // 100, replace=False).tolist():
        size = rng.choice([-1, 1]) * 10 ** rng.uniform(2, 12)
        column = rng.choice([None, 0, width - 1])
        faults[step] = column, size * (100 if column is None else unit)
        wild |= {step} if column is None else {step, step + 1}
    order = torch.from_numpy(rng.permutation(steps))
    rows = misread(rows, faults)
    assert set(aside(problem, rows)) == wild
    assert set(order[list(aside(problem, rows[order]))].tolist()) == wild


@pytest.mark.parametrize(
    "env",
    ["Pendulum-v1", "CartPole-v1", "Acrobot-v1", "MountainCar-v0", "FrozenLake-v1", "Taxi-v4"],
)
def test_clean_rows_are_shown_as_they_are(env):
    problem, rows = wander(env, 1000)
    screen = Screen(Dataset(), problem)
    for start in range(0, 1000, 50):
        screen.raw.append(rows[start : start + 50])
        screen.update()
    assert screen.data is screen.raw


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("bonus", [100.0, -500.0, 1e5])
def test_a_rare_reward_with_a_cause_is_kept_among_wild_ones(bonus, ends):
    problem, rows = walk(3000)
    there = rows.obs[:, 0] > rows.obs[:, 0].quantile(0.993)
    rows = replace(rows, reward=rows.reward + bonus * there, terminated=there & ends)
    faults = dict.fromkeys(range(7, 3000, 300), (None, -9999.0))
    assert list(aside(problem, misread(rows, faults))) == list(faults)


def test_the_first_goal_is_believed_but_not_a_sentinel_in_its_place():
    problem, rows = walk(500)
    rows.terminated[-1], rows.reward[-1] = True, 100
    assert not aside(problem, rows)
    rows.reward[-1] = 32767
    assert aside(problem, rows) == {499: "reward is 32767"}
    assert Screen(Dataset(rows), problem).data.all().terminated[-1]


def test_a_guessed_reward_has_no_weight():
    problem, rows = walk(300)
    shown = Screen(Dataset(misread(rows, {9: (None, -9999)})), problem).data.all()
    assert (shown.weight == 0).nonzero().tolist() == [[9]]
    assert rows.reward.min() <= shown.reward[9] <= rows.reward.max()


def test_a_first_bonus_is_believed_where_nothing_else_has_paid():
    problem, rows = walk(500)
    rows.reward[:], rows.reward[250], rows.reward[400] = 0, 10, -9999
    assert aside(problem, rows) == {400: "reward is -9999"}


def paying(rows, paid):
    return replace(rows, reward=paid.float())


def test_a_sparse_bonus_that_lasts_is_kept_at_every_visit():
    problem, rows = walk(3000, width=30)
    assert not aside(problem, paying(rows, torch.arange(3000) % 250 > 246))


def test_a_bonus_that_one_column_of_many_triggers_is_kept_but_not_a_stray_one():
    problem, rows = walk(3000, width=30)
    rows = rows[::2]  # so that no bonus lasts
    assert not aside(problem, paying(rows, rows.next_obs[:, 7] > 1.65))
    assert len(aside(problem, paying(rows, torch.arange(1500) % 125 == 9))) == 12


def test_a_payout_at_one_step_of_each_episode_is_kept():
    problem, rows = walk(1000, width=30)
    step = torch.arange(1000) % 100
    rows = replace(rows, reward=rows.reward + 50 * (step == 90))
    assert aside(problem, rows) and not aside(problem, replace(rows, step=step))


def test_hits_of_an_end_stop_are_kept_with_their_force_and_cost():
    problem, rows = wander(Carriage(), 10_000)
    assert 5 < (rows.reward < -100).sum() < 100
    assert list(aside(problem, misread(rows, {777: (2, -9999)}))) == [777, 778]


def test_spikes_that_come_with_a_shake_of_many_columns_are_kept_but_not_stray_ones():
    problem, rows = walk(2000, width=30)
    shakes = torch.randn(10, 30, generator=torch.Generator().manual_seed(0))
    knocks, strays = torch.arange(100, 2000, 200), torch.arange(200, 2000, 200)
    rows.next_obs[knocks] += 0.5 * shakes
    rows.next_obs[knocks, 0], rows.next_obs[strays, 0] = 40 + shakes[:, 0], -999
    rows.obs[1:] = rows.next_obs[:-1]
    assert list(aside(problem, rows)) == sorted([*strays.tolist(), *(strays + 1).tolist()])


def test_a_rare_jump_with_a_cause_is_kept_unless_the_space_forbids_it():
    problem, rows = walk(3000)
    edge, jumped = rows.obs[:, 0].quantile(0.998), set()
    for step in (rows.obs[:-3, 0] > edge).nonzero()[:, 0].tolist():
        if step not in jumped:
            rows.next_obs[step : step + 3, 1] += 5000
            rows.obs[step + 1 : step + 4, 1] += 5000
            jumped |= set(range(step, step + 4))
    assert not aside(problem, rows)
    bounded = replace(problem, observation_space=gym.spaces.Box(-10, 10, (2,)))
    assert set(aside(bounded, rows)) == jumped


def test_an_episode_at_another_operating_point_is_kept():
    problem, rows = walk(3000)
    rows.obs[-30:] += 40
    rows.next_obs[-30:] += 40
    assert not aside(problem, rows)


def test_a_log_of_200_000_rows_keeps_no_wild_one_by_chance():
    problem, rows = walk(200_000)
    rng = np.random.default_rng(0)
    steps = (2 * rng.choice(100_000, 2000, replace=False)).tolist()
    faults = {step: ((0, None)[step % 4 // 2], 10 ** rng.uniform(3.1, 9)) for step in steps}
    assert set(steps) <= set(aside(problem, misread(rows, faults)))


@pytest.mark.parametrize("column", [0, None])
def test_a_first_round_with_nothing_sound_in_it_does_not_stop_the_run(column):
    env = Faulty(Heater(), dict.fromkeys(range(50), (column, 3e38)))
    assert len(mbrl_il.train(env, steps=100, out=False).set_aside) == 50


def test_a_transient_far_from_the_steady_state_is_kept():
    problem, rows = walk(2000)
    decay = 1e4 * 0.5 ** torch.arange(2001.0)[:, None]
    after = rows.next_obs + decay[1:]
    rows = replace(rows, obs=rows.obs + decay[:-1], next_obs=after, reward=-after.norm(dim=1))
    assert not aside(problem, rows)


def test_a_constant_column_may_start_to_move_but_not_to_a_sentinel():
    problem, rows = walk(400)
    rows.obs[:, 1], rows.next_obs[:, 1] = 0, 0
    rows.obs[-2:, 1], rows.next_obs[-3:, 1] = 1, 1
    assert list(aside(problem, misread(rows, {9: (1, -9999)}))) == [9, 10]


def test_counts_forget_a_reward_that_later_visits_contradict():
    problem = Problem(gym.spaces.Discrete(2), gym.spaces.Discrete(1))

    def steps(state, rewards):
        obs, ones = torch.full((len(rewards), 1), float(state)), torch.ones(len(rewards))
        return Transitions(obs, 0 * obs, torch.tensor(rewards), obs, ones == 0, ones)

    screen, learner = Screen(Dataset(steps(0, [0.0] * 50)), problem), CountLearner(problem)
    paid = []
    for rewards in ([50.0], [0.0] * 3):
        screen.raw.append(steps(1, rewards))
        screen.update()
        learner.update(screen.data, None, None)
        paid.append(
            learner.model().predict(torch.ones(1, 1), torch.zeros(1, 1), None).reward.item()
        )
    assert paid == [50, 0]
    assert screen.set_aside == {50: "reward is 50"}


def test_a_row_that_is_cleared_comes_back_as_it_was():
    problem, rows = wander("FrozenLake-v1", 3000)
    rows = replace(rows, reward=1e6 * rows.reward)
    first = int(rows.reward.argmax())
    screen = Screen(Dataset(rows[: first + 1]), problem)
    assert list(screen.set_aside) == [first]
    screen.raw.append(Transitions.concatenate([rows[: first + 1]] * 2))
    screen.update()
    assert torch.equal(screen.data.all().to_matrix(), screen.raw.all().to_matrix())


def test_a_dataset_that_follows_another_takes_over_its_changes_of_mind():
    _, rows = walk(8)
    source, joined = Dataset(rows[2:5]), Dataset(rows[:2])
    source.mend(torch.tensor([1]), rows[7:])
    joined.follow(source, after=1)
    first = joined.edition(5)
    source.append(rows[5:7])
    source.mend(torch.tensor([2]), rows[7:])
    joined.follow(source, after=1)
    assert joined.all().reward.tolist() == rows.reward[[0, 1, 2, 3, 7, 5, 6]].tolist()
    assert (first != joined.edition(5) != 0) and joined.edition(4) == 0


def test_wild_rewards_on_a_lake_leave_the_same_table():
    problem, rows = wander("FrozenLake-v1", 5000)
    readings = (*WILD, 1.0, 5.0, -40.0)
    faults = {step: (None, readings[step % 8]) for step in range(3, 5000, 101)}
    wild = [step for step in faults if rows.obs[step] in (0, 1, 4)]
    shown = Screen(Dataset(misread(rows, {step: faults[step] for step in wild})), problem).data
    assert rows.reward.sum() > 0
    assert torch.equal(shown.all().to_matrix(), rows.to_matrix())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_any_rows_of_any_spaces_are_shown_without_an_absurd_number(seed):
    rng, box, discrete = np.random.default_rng(seed), gym.spaces.Box(-1, 1, (2,)), Discrete(3)
    states = (box, discrete, gym.spaces.Tuple([discrete, box]))[seed % 3]
    problem, n = Problem(states, (box, discrete)[seed % 2]), (1, 2, 7, 40, 300)[seed % 5]
    path = problem.observations.sample((n + 1,), derive_rng(seed))
    reward, ended = (torch.from_numpy(rng.random(n) < 0.1) for _ in range(2))
    action = problem.actions.sample((n,), derive_rng(seed))
    rows = Transitions(path[:-1], action, reward.float(), path[1:], ended, torch.ones(n))
    columns = [None, *problem.observations.continuous]
    steps = rng.choice(n, rng.integers(n + 1)).tolist()
    rows = misread(rows, {step: (rng.choice(columns), rng.choice(WILD)) for step in steps})
    shown = Screen(Dataset(rows), problem).data.all()
    assert len(shown) == n
    assert shown.to_matrix().abs().max() < 1e19


def test_returns_count_a_crash_but_not_a_wild_reward():
    problem, rows = walk(150)
    rows = replace(rows, reward=-torch.ones(150))
    rows.reward[20], rows.reward[99], rows.terminated[99] = 1e12, -100, True
    episodes = [rows[:50], rows[50:100], rows[100:]]
    assert episode_returns(episodes, None, problem) == [-50, -149, -50]
    assert episode_returns(episodes[:1], rows[50:], problem) == [-50]


def test_the_heater_learns_through_wild_readings_and_keeps_them():
    faults = {20: (0, 3e38), 120: (None, 1e12), 210: (0, -9999.0)}
    run = mbrl_il.Run(Faulty(Heater(), faults), steps=300, out=False)
    last, _ = list(run)[-1]
    assert list(last.set_aside) == [20, 21, 120, 210, 211]
    assert score(run.agent, Heater(), 10) > -125
    assert run.agent.data.all().next_obs[210] == -9999
    assert last.data.offsets == run.agent.data.offsets


@pytest.mark.slow
def test_a_run_recovers_from_a_burst_that_at_first_looked_usual():
    env = Faulty(Heater(), {step: (None, step * 1e12) for step in range(20, 27)})
    agent = mbrl_il.train(env, steps=500, round_steps=100, out=False)
    assert agent.metrics[0]["planner/value"] > 1e9
    assert list(agent.set_aside) == list(range(20, 27))
    assert score(agent, Heater(), 10) > -125


def test_a_run_with_wild_readings_resumes_bit_for_bit(tmp_path):
    def train(steps, out):
        quick = {"learner.updates": 3, "planner.iterations": 2}
        env = Faulty(Heater(), {20: (0, 3e38), 70: (None, -9999.0)})
        return mbrl_il.train(env, steps=steps, eval_episodes=0, out=tmp_path / out, **quick)

    whole = train(150, "whole")
    train(100, "parts")
    parts = mbrl_il.resume(tmp_path / "parts", env=Faulty(Heater(), {}), steps=150)
    assert torch.equal(parts.data.all().to_matrix(), whole.data.all().to_matrix())
    assert parts.predict([45.0])[0] == whole.predict([45.0])[0]


@pytest.mark.parametrize("planner", ["gradient", "mpc"])
def test_acting_on_a_wild_reading_does_not_overflow_a_rule(planner):
    env = Faulty(Heater(), {}, {1: (0, 3e38)})
    options = {"steps": 54, "out": False, "planner": planner}
    agent = mbrl_il.train(env, reward=lambda s, a, after: -((s[:, 0] - 50) ** 2), **options)
    assert 0 <= agent.predict([3e38])[0] <= 2000
