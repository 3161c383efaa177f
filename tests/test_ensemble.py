"""What the ensemble learns, against dynamics that are known in closed form."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

import mbrl_il
from mbrl_il import Dataset, FollowTheLeader, Model, Outcomes, Problem, Transitions
from mbrl_il.errors import ModelError
from mbrl_il.nn.networks import Adam
from mbrl_il.policies import ZeroValue
from mbrl_il.process import borrowed_globals
from mbrl_il.randomness import derive_rng, normal, uniform
from mbrl_il.trainer import check_model

PLANE, PUSH = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))


def fitted(problem, obs, action, reward, next_obs, terminated=None, updates=300):
    ones, rng = torch.ones(len(obs)), derive_rng(0)
    terminated = ones == 0 if terminated is None else terminated
    with borrowed_globals(rng):
        learner = FollowTheLeader(problem, updates=updates)
    data = Dataset(Transitions(obs, action, reward, next_obs, terminated, ones))
    learner.update(data, ZeroValue(), rng)
    return learner.model()


def draws(model, obs, action):
    rows = (torch.tensor([row]).expand(4000, -1) for row in (obs, action))
    return model.sample(*rows, derive_rng(1))


def test_the_mean_the_noise_and_a_rare_termination_are_learned():
    rng = derive_rng(0)
    obs, action = normal((4000, 2), rng), 2 * uniform((4000, 1), rng) - 1
    next_obs = 0.5 * obs + action + torch.tensor([0.0, 0.3]) * normal((4000, 2), rng)
    ended = uniform((4000,), rng) < 0.05
    model = fitted(Problem(PLANE, PUSH), obs, action, obs[:, 0] ** 2, next_obs, ended, 1000)
    step = draws(model, [1.0, -1.0], [0.2])
    assert step.next_obs.mean(0).tolist() == pytest.approx([0.7, -0.3], abs=0.05)
    assert step.next_obs.std(0).tolist() == pytest.approx([0, 0.3], abs=0.05)
    assert step.reward.mean().item() == pytest.approx(1, abs=0.1)
    assert step.continues.mean().item() == pytest.approx(0.95, abs=0.02)
    near, far = model.disagreement(torch.tensor([[0.0, 0.0], [9.0, 9.0]]), torch.zeros(2, 1))
    assert far > 5 * near


def test_a_discrete_column_gets_its_probabilities():
    rng, space = derive_rng(0), spaces.Tuple([spaces.Discrete(2, start=5), PUSH])
    obs = torch.column_stack([torch.full((3000,), 5.0), uniform((3000,), rng)])
    next_obs = torch.column_stack([5.0 + (uniform((3000,), rng) < 0.25), obs[:, 1]])
    model = fitted(Problem(space, PUSH), obs, 0 * obs[:, :1], obs[:, 1], next_obs)
    drawn = draws(model, [5.0, 0.5], [0.0]).next_obs[:, 0]
    assert set(drawn.tolist()) == {5, 6}
    assert drawn.mean().item() == pytest.approx(5.25, abs=0.04)


def test_a_column_that_never_changed_gives_bounded_predictions_when_it_does():
    obs = normal((100, 2), derive_rng(0)) * torch.tensor([1.0, 0.0]) + 3
    model = fitted(Problem(PLANE, PUSH), obs, 0 * obs[:, :1], 0 * obs[:, 0], obs, updates=20)
    step = draws(model, [3.0, 1e9], [0.0])
    assert step.next_obs.abs().max() < 10
    assert (step.reward == 0).all()


def test_columns_that_rest_and_spike_do_not_spoil_the_others():
    rng, space = derive_rng(0), spaces.Box(-np.inf, np.inf, (42,))
    obs, next_obs = (normal((2, 2000, 42), rng) * (uniform((2, 2000, 42), rng) < 0.05)).unbind()
    obs[:, :2] = normal((2000, 2), rng)
    next_obs[:, :2] = obs[:, :2] + obs[:, :2].flip(-1).mul(2).sin()
    action = torch.zeros(2000, 1)
    model = fitted(Problem(space, PUSH), obs, action, obs[:, 0], next_obs, updates=600)
    errors = model.sample(obs, action, rng).next_obs - next_obs
    assert errors[:, :2].abs().median() < 0.25  # 0.4 if every spread has full weight


def test_many_resting_columns_do_not_let_few_rows_be_learned_by_heart():
    rng, space = derive_rng(0), spaces.Box(-np.inf, np.inf, (62,))
    obs, next_obs = (uniform((2, 800, 62), rng) < 0.1).float().unbind()
    obs[:, :2] = normal((800, 2), rng)
    next_obs[:, :2] = obs[:, :2] + obs[:, :2].flip(-1).mul(2).sin()
    action, seen = torch.zeros(400, 1), obs[:400]
    model = fitted(Problem(space, PUSH), seen, action, seen[:, 0], next_obs[:400])
    errors = model.sample(obs[400:], action, rng).next_obs - next_obs[400:]
    assert errors[:, :2].abs().median() < 0.15  # 0.5 if they enter at full size


def test_a_one_hot_code_in_a_box_is_learned_although_all_its_columns_rest():
    rng, codes = derive_rng(0), torch.eye(12)
    place, action = torch.arange(600) % 12, 2 * uniform((600, 1), rng) - 1
    reached = (place + action[:, 0].sign().long()) % 12
    problem = Problem(spaces.Box(0, 1, (12,)), PUSH)
    model = fitted(problem, codes[place], action, 0 * action[:, 0], codes[reached], updates=500)
    guessed = model.sample(codes[place], action, rng).next_obs.argmax(1)
    assert (guessed == reached).float().mean() > 0.9


def test_given_rules_replace_the_learned_ones_and_may_use_numpy():
    problem = Problem(
        PLANE,
        PUSH,
        reward=lambda s, a, after: np.asarray(s)[:, 0] + 10 * np.asarray(a)[:, 0],
        terminated=lambda s, a, after: s[:, 1] > 0,
    )
    obs = normal((50, 2), derive_rng(0))
    model = fitted(problem, obs, 0 * obs[:, :1], 0 * obs[:, 0], obs, updates=2)
    outcomes = model.predict(
        torch.tensor([[1.0, 1.0], [2.0, -1.0]]), torch.ones(2, 1), derive_rng(0)
    )
    assert outcomes.reward.tolist() == [[11] * 4, [12] * 4]
    assert outcomes.continues.tolist() == [[0] * 4, [1] * 4]


def test_imagined_episodes_of_an_unnamed_cart_pole_end_near_the_true_limit():
    env = CartPoleEnv()
    options = {
        "explore_share": 1.0,
        "explorer": "uniform",
        "planner": {"init_args": {"iterations": 1}},
    }
    model = mbrl_il.train(env, steps=600, eval_episodes=0, track_regret=False, **options).model
    # The pole falls at 0.2095 radians, and turns by 0.02 in a step at this speed.
    for angle, goes_on in [(0.14, True), (0.205, False), (-0.14, True), (-0.205, False)]:
        step = draws(
            model, [0.0, -0.5 * float(np.sign(angle)), angle, float(np.sign(angle))], [0.0]
        )
        assert (step.continues.mean() > 0.5) == goes_on


@pytest.mark.parametrize(("factor", "message"), [(10.0, "diverges"), (np.nan, "NaN")])
def test_a_model_that_blows_up_is_named(factor, message):
    class Scaling(Model):
        def predict(self, obs, action, rng):
            ones = torch.ones(len(obs), 1)
            return Outcomes(ones, factor * obs[:, None], ones, ones)

    obs, ones = torch.ones(3, 2), torch.ones(3)
    data = Dataset(Transitions(obs, obs[:, :1], ones, obs, ones == 0, ones))
    with pytest.raises(ModelError, match=f"Scaling.*{message}"):
        check_model(Scaling(), data, Problem(PLANE, PUSH), derive_rng(0))


def test_our_adam_follows_torchs():
    ours, theirs = (torch.tensor([1.0, -2.0], requires_grad=True) for _ in range(2))
    optimiser = Adam([ours], decay=0.1)
    oracle = torch.optim.AdamW([theirs], lr=0.05, betas=(0.9, 0.99), weight_decay=0.1)
    for _ in range(20):
        optimiser.minimise(ours.pow(4).sum(), 0.05)
        oracle.zero_grad()
        theirs.pow(4).sum().backward()
        oracle.step()
    assert torch.allclose(ours, theirs, atol=1e-5)


def test_adam_skips_and_counts_a_gradient_that_is_not_finite():
    ours, plain = (torch.tensor([1.0, -2.0], requires_grad=True) for _ in range(2))
    optimiser, undisturbed = Adam([ours], decay=0.1), Adam([plain], decay=0.1)
    for factor in (np.nan, 1, 0, np.inf, 1):
        optimiser.minimise(factor * ours.pow(4).sum(), 0.05)
        if factor == 1:
            undisturbed.minimise(plain.pow(4).sum(), 0.05)
    assert torch.equal(ours, plain) and optimiser.skipped == 2


@pytest.mark.parametrize("method", ["predict", "sample"])
def test_a_loss_trains_the_spread_of_a_draw_and_a_planner_does_not_steer_it(method):
    learner = FollowTheLeader(Problem(PLANE, PUSH), updates=1)
    obs, ones = normal((8, 2), derive_rng(0)), torch.ones(8)
    rows = Transitions(obs, obs[:, :1], ones, 100 * obs, ones == 0, ones)
    learner.update(Dataset(rows), ZeroValue(), derive_rng(0))

    def depends_on_the_noise(model):
        action = torch.zeros(8, 1, requires_grad=True)
        model.low.fill_(-np.inf), model.high.fill_(np.inf)
        drawn = [getattr(model, method)(obs, action, derive_rng(seed)) for seed in (1, 2)]
        first, second = (torch.autograd.grad(each.next_obs.sum(), action)[0] for each in drawn)
        return not torch.equal(first, second)

    assert depends_on_the_noise(learner.network) and not depends_on_the_noise(learner.model())
    assert depends_on_the_noise(learner.network.requires_grad_(False))


@pytest.mark.parametrize(("turn", "bound"), [(2 * np.pi, np.inf), (360, np.inf), (2, 1)])
def test_an_angle_goes_on_round_its_edge(turn, bound):
    rng, problem = derive_rng(0), Problem(spaces.Box(-bound, bound, (1,)), PUSH)
    obs, action = turn * (uniform((500, 1), rng) - 0.5), 2 * uniform((500, 1), rng) - 1
    next_obs = (obs + turn * (action / 20 + 0.5)) % turn - turn / 2
    model = fitted(problem, obs, action, action[:, 0], next_obs, updates=100)
    for start, push, end in ((0.48, 0.8, -0.48), (-0.49, -0.6, 0.48), (0.45, 0.4, 0.47)):
        drawn = draws(model, [start * turn], [push]).next_obs / turn
        assert drawn.mean().item() == pytest.approx(end, abs=0.005) and drawn.std() < 0.005


def test_a_switch_does_not_go_round():
    rng, problem = derive_rng(0), Problem(spaces.Box(0, 1, (1,)), PUSH)
    obs, action = uniform((500, 1), rng).round(), 2 * uniform((500, 1), rng) - 1
    model = fitted(problem, obs, action, action[:, 0], 1.0 * (action > 0), updates=100)
    assert draws(model, [0.0], [0.8]).next_obs.mean() > 0.9


def test_a_policy_cannot_steer_a_column_whose_changes_are_noise():
    rng, data, ones = derive_rng(0), Dataset(), torch.ones(50)
    with borrowed_globals(rng):
        learner = FollowTheLeader(Problem(PLANE, PUSH), updates=100)
    for _ in range(6):
        obs, action = normal((50, 2), rng), 2 * uniform((50, 1), rng) - 1
        change = torch.column_stack([action, normal((50, 1), rng)])
        data.append(Transitions(obs, action, ones, obs + change, ones == 0, ones))
        learner.update(data, ZeroValue(), rng)
    reached = learner.model().sample(obs, action.requires_grad_(), rng).next_obs.sum(0)
    steered, noise = (torch.autograd.grad(x, action, retain_graph=True)[0] for x in reached)
    assert steered.mean().item() == pytest.approx(1, abs=0.1) and noise.abs().max() < 0.05
