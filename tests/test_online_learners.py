"""Regret on convex problems, against bounds and comparators that are computed here."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import mbrl_il
from mbrl_il import (
    CountLearner,
    Dataset,
    Ensemble,
    ExponentiatedGradient,
    FiniteMDP,
    FollowTheLeader,
    FullTable,
    Mixture,
    Model,
    OnlineGradientDescent,
    Outcomes,
    Problem,
    TrainableModel,
    Transitions,
)
from mbrl_il.errors import InputError
from mbrl_il.learners import leader as oracle
from mbrl_il.losses import Likelihood, SquaredAdvantage
from mbrl_il.policies import ZeroValue
from mbrl_il.randomness import derive_rng
from mbrl_il.simulators.mixture import SimulatorMixture
from mbrl_il.testing import learned_probability

COIN = Problem(gym.spaces.Discrete(2), gym.spaces.Discrete(1), gamma=0.5)
LINE = Problem(gym.spaces.Box(-2, 2), gym.spaces.Discrete(1), gamma=0.5)
ZERO, ONE = torch.zeros(1, 1), torch.ones(1)
ROUNDS = 400
SEQUENCES = {
    "random": np.random.default_rng(0).random(ROUNDS) < 0.8,
    "alternating": np.arange(ROUNDS) % 4 > 0,
    "switching": np.arange(ROUNDS) >= ROUNDS // 5,
}


def twice(obs):
    """With γ = 0.5, the squared advantage is (mean next state − real next state)²."""
    return 2 * obs[..., 0]


class Constant(TrainableModel):
    def __init__(self, problem):
        super().__init__(problem)
        self.mean = torch.nn.Parameter(torch.zeros(1))

    def predict(self, obs, action, rng):
        ones = torch.ones(len(obs), 1)
        return Outcomes(ones, self.mean.expand(len(obs), 1, 1), 0 * ones, ones)


class Always(Model):
    def __init__(self, state):
        self.state = state

    def predict(self, obs, action, rng):
        ones = torch.ones(len(obs), 1)
        return Outcomes(ones, self.state * ones[..., None], 0 * ones, ones)


def regret(learner, outcomes):
    """Of the squared error, with each model scored before it sees the outcome."""
    data, paid = Dataset(), 0.0
    for index, outcome in enumerate(outcomes.astype(float)):
        played = learner.model().predict(ZERO, ZERO, derive_rng(0))
        mean = (played.prob * played.continues * played.next_obs[..., 0]).sum().item()
        paid += (mean - outcome) ** 2
        data.append(Transitions(ZERO, ZERO, 0 * ONE, ZERO + outcome, ONE == 0, ONE))
        learner.update(data, twice, derive_rng(0, index))
    return paid - len(outcomes) * outcomes.var()


def squared(problem):
    return SquaredAdvantage(problem, normalise=False)


@pytest.mark.parametrize("name", SEQUENCES)
def test_following_the_leader_has_logarithmic_regret(name):
    # Shalev-Shwartz (2012), corollary 2.2: 4L²(1 + ln T) for ½(w − z)², and L = ½ when centred.
    outcomes = SEQUENCES[name][::4] if name != "alternating" else SEQUENCES[name][:100]
    bound = 2 * (1 + math.log(len(outcomes)))
    learner = FollowTheLeader(LINE, model=Constant(LINE), loss=squared(LINE), updates=10, rate=0.05)
    assert regret(learner, outcomes) < bound
    assert regret(CountLearner(COIN), outcomes) < bound
    assert len(outcomes) * outcomes.mean() ** 2 > 5 * bound  # the regret of learning nothing


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("per_coordinate", [False, True])
def test_gradient_descent_stays_under_zinkevichs_bound(name, per_coordinate):
    # 3/2 GD√T, on [-1, 1], where D = 2 and G = 4.
    options = {"rate": math.sqrt(2), "radius": 1.0, "per_coordinate": per_coordinate}
    learner = OnlineGradientDescent(LINE, model=Constant(LINE), loss=squared(LINE), **options)
    measured = regret(learner, SEQUENCES[name])
    # The adaptive bound, √2 D √Σg², is the tighter one here.
    assert measured < math.sqrt(2) * 2 * learner.norms[0].item() < 1.5 * 4 * 2 * math.sqrt(ROUNDS)


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("choices", [2, 4])
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.slow
def test_exponentiated_gradient_stays_under_its_bound(name, choices, average):
    # G √(T ln K / 2), where the entries of a gradient differ by at most G = 2.
    model = FullTable(COIN) if choices == 4 else Mixture(COIN, models=[Always(0), Always(1)])
    learner = ExponentiatedGradient(COIN, model=model, loss=squared(COIN), average=average)
    assert regret(learner, SEQUENCES[name]) < 2 * math.sqrt(ROUNDS * math.log(choices) / 2)


def test_the_first_steps_have_their_literal_sizes():
    data = Dataset(Transitions(ZERO, ZERO, 0 * ONE, ZERO + 1, ONE == 0, ONE))
    descent = OnlineGradientDescent(
        LINE, model=Constant(LINE), loss=squared(LINE), rate=0.5, radius=0.8
    )
    means = []
    for _ in range(3):
        descent.update(data, twice, derive_rng(0))
        means.append(descent.model().mean.item())
    assert means == pytest.approx([0.5, 0.5 + 0.5 / math.sqrt(5), 0.8])

    mixture = Mixture(COIN, models=[Always(0), Always(1)])
    ExponentiatedGradient(COIN, model=mixture, loss=squared(COIN), rate=0.5).update(
        data, twice, derive_rng(0)
    )
    # The gradient is (0, −1), with a mean deviation of ½, so η = √ln 2.
    assert mixture.weights[1] == pytest.approx(1 / (1 + math.exp(-math.sqrt(math.log(2)))))


@pytest.mark.parametrize("learner", ["ogd", "eg"])
def test_one_pass_learners_find_common_and_rare_outcomes(learner):
    for loss in ("l1", "advantage"):
        assert learned_probability(loss, learner=learner) == pytest.approx(1 / 3, abs=0.1)
    rare = learned_probability("likelihood", learner=learner, probability=0.02)
    assert rare == pytest.approx(0.02, abs=0.01)


def test_the_newest_rows_are_all_seen_when_the_data_outgrows_the_pool(monkeypatch):
    monkeypatch.setattr(oracle, "_POOL", 8)
    counter = torch.arange(30.0)
    rows = Transitions(
        *[counter[:, None]] * 2, counter, counter[:, None], counter < 0, 1 + 0 * counter
    )
    data = Dataset(rows[:25], rows[25:])
    asked = oracle.Oracle(Constant(LINE), Likelihood(LINE), data, [ZeroValue()], derive_rng(0))
    batches = [batch.reward.tolist() for batch in asked.newest(2)]
    assert list(map(len, batches)) == [2, 2, 1]
    assert sorted(sum(batches, [])) == [25, 26, 27, 28, 29]
    assert len(asked.sample(200).reward.unique()) <= 8


def blend(env, simulators, **options):
    model = {"class_path": "mixture", "init_args": {"simulators": simulators}}
    return mbrl_il.train(env, learner="eg", model=model, eval_episodes=0, **options)


def test_a_blend_of_two_lakes_finds_the_real_one(tmp_path):
    lakes = [{"env": "FrozenLake-v1", "kwargs": {"success_rate": rate}} for rate in (0.2, 1.0)]
    real = {"success_rate": 0.4}
    agent = blend("FrozenLake-v1", lakes, kwargs=real, steps=1500, round_steps=500, out=tmp_path)
    assert agent.model.weights == pytest.approx([0.75, 0.25], abs=0.1)
    assert mbrl_il.load(tmp_path).model.weights == agent.model.weights
    mdp = FiniteMDP.from_env(gym.make("FrozenLake-v1", **real))
    actions = agent.predict(np.arange(16), deterministic=True)[0]
    assert mdp.expected_return(actions) > 0.98 * mdp.solve().optimal_return


def test_a_blend_of_two_pendulums_finds_the_real_gravity():
    pendulums = [{"env": "Pendulum-v1", "kwargs": {"g": g}} for g in (9.0, 13.0)]
    planner = {"init_args": {"iterations": 1, "rollouts": 4, "horizon": 2}}
    options = {"planner": planner, "explorer": "uniform", "track_regret": False}
    agent = blend("Pendulum-v1", pendulums, steps=400, round_steps=200, **options)
    assert agent.model.weights == pytest.approx([0.75, 0.25], abs=0.03)


def test_a_blended_simulator_has_the_gradient_of_its_equations():
    env = gym.make("Pendulum-v1")
    problem = Problem(env.observation_space, env.action_space)
    model = SimulatorMixture(problem, simulators=["Pendulum-v1"] * 2)
    obs, action = torch.tensor([[1.0, 0, 0]] * 3), torch.tensor([[-2.0], [0.5], [2.0]])
    step = model.sample(obs, action.requires_grad_(), derive_rng(0))
    assert step.next_obs[:, 2].tolist() == pytest.approx([-0.3, 0.075, 0.3])
    (slope,) = torch.autograd.grad(step.next_obs[:, 2].sum(), action)
    assert slope.flatten().tolist() == pytest.approx([0.15] * 3, abs=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ExponentiatedGradient(LINE, model=Ensemble(LINE)), "other parameters"),
        (lambda: ExponentiatedGradient(LINE), "finite"),
        (lambda: OnlineGradientDescent(COIN, rate=0), "rate must be above 0"),
        (lambda: FollowTheLeader(COIN, batch_size=0), "batch_size must be above 0"),
        (lambda: FollowTheLeader(COIN, recency=-1), "recency must be at least 0"),
        (lambda: Mixture(COIN, models=[]), "one or more"),
        (lambda: blend("Pendulum-v1", ["Pendulum-v1", "CartPole-v1"]), "Simulator 1.*space"),
        (lambda: blend("Pendulum-v1", [{"env": "Pendulum-v1", "action_delay": 1}]), "delays"),
        (lambda: blend("Pendulum-v1", "Pendulum-v1"), "as a list"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
