import numpy as np
import pytest
from pytest import approx

from envs.counterexamples import fork, leak, trap
from envs.generated import random_mdp
from mbrl_il import tabular
from mbrl_il.errors import InputError
from mbrl_il.tabular import FiniteMDP


def random_case(seed):
    """A real MDP, a model at some distance from it, and a stochastic policy."""
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(1, 7), rng.integers(1, 4)
    gamma, shape = rng.choice([0, 0.5, 0.9, 0.99]), (states, actions, states)
    p, other = rng.dirichlet(np.full(states, 0.3), (2, states, actions))
    r, ends = rng.normal(rng.integers(-2, 3), size=shape), rng.random(shape) < rng.choice([0, 0.3])
    mix, noise = rng.choice([0, 0.01, 1], 2)
    start = rng.dirichlet(np.ones(states))
    real = FiniteMDP(p, r, gamma, start, ends)
    model = FiniteMDP(p + mix * (other - p), r + noise * rng.normal(size=shape), gamma, start, ends)
    return real, model, rng.dirichlet(np.ones(actions), states), rng


def test_identities_hold_on_random_pairs():
    for seed in range(150):
        real, model, policy, _ = random_case(seed)
        found = tabular.performance_difference(real, model, policy)
        forms = found.under_real, found.under_model, found.reward_term + found.advantage_term
        assert forms == approx([found.true] * 3, abs=1e-9)

        outcomes = model.outcomes
        steps = outcomes.pair // model.actions, outcomes.next_state, outcomes.terminated
        by_pair = outcomes.expect(tabular.model_advantage(real, policy, *steps))
        expected = tabular.expected_model_advantage(real, model, policy)
        assert (policy * by_pair).sum(1) == approx(expected, abs=1e-9)


def test_bounds_hold_on_random_pairs():
    for seed in range(150):
        real, model, policy, rng = random_case(seed)
        fits, noise = [np.zeros_like(policy)], rng.choice([0, 0.1])
        for _ in range(rng.choice([0, 1, 30])):
            fits.append(model.backup(fits[-1].max(1)) + noise * rng.normal(size=policy.shape))
        initial = rng.normal(size=real.states)
        for found in (
            tabular.value_gap(real, model, policy),
            tabular.generalisation_gap(real, model, policy, rng.normal(size=3)),
            tabular.transfer_regret(real, model),
            tabular.value_iteration_bound(real, model, rng.choice([0, 3, 50]), initial),
            tabular.fitted_q_bound(real, model, fits[1:], rng.dirichlet(np.ones(real.states))),
            tabular.residual_bound(real, model, fits[-1]),
        ):
            assert found.true <= found.bound + 1e-9
            assert found.bound <= found.related.get("worst_case", np.inf) + 1e-9
            assert found.related.get("q_loss", 0) <= found.related.get("q_bound", 0) + 1e-9


def test_leak_refutes_the_printed_identities():
    real, model = leak()
    policy = [0, 0]
    found = tabular.performance_difference(real, model, policy)
    assert -found.true == approx(-0.825688, abs=1e-6)
    assert (found.reward_term, -found.advantage_term) == approx((0, -0.825688), abs=1e-6)

    d, own, other = model.occupancy(policy)[0, 0], model.values(policy), real.values(policy)
    lemma_a1 = 10 * d * tabular.expected_model_advantage(real, real, policy)[0]
    eq_3 = 10 * d * tabular.deviation(model, real, own)[0, 0]
    eq_7 = 10 * d * (model.backup(own) - real.backup(other))[0, 0]
    section_3_3 = abs(d * tabular.expected_model_advantage(real, model, policy)[0])
    assert (lemma_a1, eq_3, eq_7, section_3_3) == approx((0, -0.758, -7.58, 0.083), rel=0.006)


def test_leak_refutes_the_printed_value_gap():
    real, model = leak()
    errors, found = tabular.mismatch(real, model), tabular.value_gap(real, model, [0, 0])
    assert (errors.reward_error, errors.transition_error, errors.max_reward) == approx((0, 0.02, 1))
    assert 0.9 * errors.transition_error * errors.max_reward * 10 == approx(0.18)  # as printed
    assert (found.true, found.bound) == approx((0.825688, 0.825688), abs=1e-6)
    assert found.related["worst_case"] == approx(1.8)


def test_model_advantage_on_the_leak():
    real, _ = leak()
    assert tabular.model_advantage(real, [0, 0], 0, [0, 1], [False, True]) == approx([0, -9])


def test_fork_refutes_the_printed_theorem_3_1():
    mdp = fork()
    found = tabular.value_iteration_bound(mdp, mdp, iterations=0)
    assert found.true == approx(17.99)
    assert found.terms == approx({"planning": 18, "reward": 0, "dynamics": 0})
    assert mdp.horizon * mdp.gamma * np.abs(mdp.rewards.max(1)).max() == approx(9)  # as printed


def test_fork_refutes_the_printed_theorem_b2():
    mdp = fork(lead_in=1)
    found = tabular.fitted_q_bound(mdp, mdp, [mdp.rewards])
    assert found.related == approx({"fit_error": 0, "q_loss": 16.191, "q_bound": 162})
    assert found.terms == approx({"iterations": 180, "fitting": 0, "mismatch": 0})
    assert mdp.horizon * mdp.gamma * tabular.mismatch(mdp, mdp).max_reward == approx(9)  # printed


def test_the_fitting_term_and_the_residual_have_their_constants():
    mdp = fork()
    found = tabular.fitted_q_bound(mdp, mdp, [mdp.rewards + 0.5], mu=[0.5, 0.25, 0.25])
    assert found.terms["fitting"] == approx(2 * 100 * 0.1 * 8**0.5 * 0.5)
    assert tabular.residual_bound(mdp, mdp, mdp.rewards).bound == approx(18)


def test_trap_hides_from_the_models_own_occupancy():
    real, model = trap()
    solution = model.solve()
    found = tabular.transfer_regret(real, model)
    assert found.true == approx(0.89)
    assert found.terms == approx({"term_I": 0, "term_II": 0.89})
    error = np.abs(tabular.deviation(real, model, solution.values))
    for mdp in (model, real):  # so fitting the policy's own data leaves no loss either
        assert (mdp.occupancy(solution.policy) * error).sum() == 0
    assert error[0, 0] == approx(0.9)


def test_intrinsic_error_shrinks_with_samples_and_extrinsic_error_stays():
    real, model = leak()
    few, many = (
        tabular.generalisation_gap(real, model, [0, 0], tabular.sample_returns(model, [0, 0], n))
        for n in (3, 10_000)
    )
    assert many.terms["intrinsic"] < 0.07 < few.terms["intrinsic"]
    assert few.terms["extrinsic"] == many.terms["extrinsic"] == approx(0.825688, abs=1e-6)


def test_sampled_returns_of_a_stochastic_policy_are_unbiased():
    mdp = random_mdp(6, 3, 2, 0.8, terminal_share=0.3, seed=1)
    policy = np.random.default_rng(0).dirichlet(np.ones(3), 6)
    returns = tabular.sample_returns(mdp, policy, 40_000)
    assert returns.mean() == approx(mdp.expected_return(policy), abs=4 * returns.std() / 200)


def test_unlike_mdps_and_bad_arguments_are_refused():
    mdp = fork()
    elsewhere = FiniteMDP.from_outcomes(mdp.outcomes, mdp.gamma, start=1)
    for call, message in [
        (lambda: tabular.mismatch(mdp, fork(1)), "states=4"),
        (lambda: tabular.mismatch(mdp, FiniteMDP.from_outcomes(mdp.outcomes, 0.5)), "gamma=0.5"),
        (lambda: tabular.performance_difference(mdp, elsewhere, [0, 0, 0]), "start alike"),
        (lambda: tabular.fitted_q_bound(mdp, mdp, [], mu=[1, 0, 0]), "above 0"),
        (lambda: tabular.model_advantage(mdp, [0, 0, 0], 0, -1), "0 to 2, not -1"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
