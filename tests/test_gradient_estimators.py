"""Gradients through discrete choices and states, against values worked out by hand."""

import pytest
import torch
from gymnasium import spaces

from mbrl_il import Model, Outcomes, Problem
from mbrl_il.nn.actor_critic import CategoricalActor, GaussianActor
from mbrl_il.nn.networks import Normaliser
from mbrl_il.nn.rollouts import imagine
from mbrl_il.planners.gradient import CounterfactualEstimator, PathwiseEstimator
from mbrl_il.randomness import derive_rng, normal

ROLLOUTS = 40_000


class Push(Model):
    """The state becomes the action, and pays 1 a unit on leaving. Noise is on the reward."""

    def predict(self, obs, action, rng):
        reward = obs + 1000 * normal(obs.shape, rng)
        return Outcomes(torch.ones_like(obs), action[:, None, :1], reward, torch.ones_like(obs))


@pytest.fixture(autouse=True)
def unclipped(monkeypatch):
    monkeypatch.setattr("mbrl_il.recipe.RECIPE.row_limit", 1e9)


def gradient_in_the_logits(observations, actions, horizon, value):
    problem, rng = Problem(observations, actions, 0.5), derive_rng(0)
    actor = CategoricalActor(problem, Normaliser(problem.observations), [])
    weight, bias = actor.network.layers()[0]
    weight.detach().zero_()  # a uniform policy
    estimator, starts = CounterfactualEstimator(actor, Push(), rng), torch.zeros(ROLLOUTS, 1)
    rollout = imagine(Push(), estimator.act, starts, horizon, rng, differentiable=True)
    gain = rollout.returns(value(rollout.obs[1:]), 0.5, trace=1.0)[0].mean()
    surrogates = estimator.objectives(gain, rollout, lambda obs: 0.5 * value(obs))
    return (
        torch.stack([torch.autograd.grad(each, bias)[0] for each, _ in surrogates]).mean(0).tolist()
    )


@pytest.mark.parametrize(
    ("actions", "others"), [(spaces.Discrete(3), []), (spaces.MultiDiscrete([3, 2]), [0, 0, 0])]
)
def test_a_later_reward_reaches_the_choice_through_any_noise(actions, others):
    # J = 0.5·E[a], so logit i has the slope 0.5·(i − 1)/3.
    gradient = gradient_in_the_logits(
        spaces.Box(0, 2, (1,)), actions, 2, lambda obs: 0 * obs[..., 0]
    )
    assert gradient == pytest.approx([-1 / 6, 0, 1 / 6, *others], abs=0.01)


def test_the_value_of_a_discrete_state_reaches_the_choice():
    # J = 0.5·E[V(a)], where V is 0, 6, 0.
    gradient = gradient_in_the_logits(
        spaces.Discrete(3), spaces.Discrete(3), 1, lambda obs: 6.0 * (obs[..., 0] == 1)
    )
    assert gradient == pytest.approx([-1 / 3, 2 / 3, -1 / 3], abs=0.02)


class Coin(Model):
    """The next state is 1 with the action as its probability, and otherwise 0."""

    def predict(self, obs, action, rng):
        sides = torch.tensor([0.0, 1.0]).expand(len(obs), 2)
        return Outcomes(torch.cat([1 - action, action], 1), sides[..., None], 0 * sides, sides**0)


def test_the_chance_of_a_discrete_state_reaches_a_continuous_action():
    problem = Problem(spaces.Discrete(2), spaces.Box(0, 1, (1,)), 0.5)
    actor = GaussianActor(problem, Normaliser(problem.observations), [])
    weight, bias = actor.network.layers()[0]
    weight.detach().zero_()
    bias.detach()[1] = -10  # no noise
    estimator = PathwiseEstimator(actor, Coin(), derive_rng(0))
    rollout = imagine(
        Coin(), estimator.act, torch.zeros(8, 1), 1, estimator.rng, differentiable=True
    )
    gain = rollout.returns(8 * rollout.obs[1:, :, 0], 0.5, 0.95)[0].mean()
    ((surrogate, _),) = estimator.objectives(gain, rollout, lambda obs: 4 * obs[..., 0])
    # J = 0.5·8·a and a = sigmoid(3b), whose slope at 0 is 3/4.
    assert torch.autograd.grad(surrogate, bias)[0][0].item() == pytest.approx(3)
