"""The theory of Der and Herrmann, "Self-adjusting reinforcement learning", by equation number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from hypothesis import given, strategies as st

import jaxchaos as jc


@jax.jit
def iterate_replicator(initial_probabilities, fitness, tau):
    def step(probabilities, _):
        probabilities = jc.replicator_step(probabilities, fitness, tau)
        return probabilities, probabilities

    return jax.lax.scan(step, initial_probabilities, length=2000)[1]


def create_random_mdp():
    rng = np.random.default_rng(1)
    transitions = rng.dirichlet(np.full(4, 0.4), (4, 3))
    rewards = rng.random((4, 3))
    return transitions, rewards, jc.FiniteMDP.from_arrays(transitions, rewards)


@given(st.lists(st.integers(1, 20), min_size=4, max_size=4), st.permutations([0, 0.3, 0.5, 1.0]))
def test_replicator_dynamics_satisfy_equations_7_to_11(counts, fitness):
    initial, fitness = np.divide(counts, sum(counts)), np.array(fitness)
    with jax.enable_x64(True):
        slow, fast = (np.asarray(iterate_replicator(initial, fitness, tau)) for tau in (500.0, 5.0))
    np.testing.assert_allclose(fast.sum(axis=1), 1, atol=1e-9)  # (7)
    expected = np.exp(np.outer(np.arange(1, 2001) / 500, fitness)) * initial
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(slow, expected, atol=1e-3)  # (8)
    np.testing.assert_allclose(fast[-1], fitness == 1, atol=1e-9)  # (9)
    assert np.diff(fast @ fitness).min() > -1e-12  # (10, 11)


def test_averaged_rule_converges_to_equation_20_and_optimal_policy():
    transitions, rewards, env = create_random_mdp()
    policy, values = jc.averaged_fisher_eigen(jc.FisherEigen(tau_p=2, tau_v=2, floor=0), env, 3000)
    policy = np.asarray(policy)
    markov_matrix = np.einsum("ia,iaj->ij", policy, transitions)  # (18)
    mean_rewards = (policy * rewards).sum(axis=1)
    expected = np.linalg.solve(np.eye(4) - 0.9 * markov_matrix, mean_rewards)  # (20)
    for actual in (values, jc.policy_values(env, policy, 0.9), jc.optimal_values(env, 0.9)):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.slow
def test_online_rule_tracks_averaged_rule_weighted_by_stationary_distribution():
    transitions, _, env = create_random_mdp()
    agent = jc.FisherEigen(tau_p=5000, tau_v=1000, discount=0.5)

    def compute_stationary_distribution(policy):
        return jnp.linalg.matrix_power(jnp.einsum("ia,iaj->ij", policy, transitions), 64)[0]

    state = jax.tree.map(np.asarray, jc.train(agent, env, KEY, steps=100_000).agent_state)
    weighted_policy, values = jc.averaged_fisher_eigen(
        agent, env, 100_000, visits=compute_stationary_distribution
    )
    unweighted_policy, _ = jc.averaged_fisher_eigen(
        agent, env, 100_000, visits=lambda policy: jnp.full(4, 0.25)
    )
    np.testing.assert_allclose(state.probabilities, weighted_policy, atol=0.025)
    np.testing.assert_allclose(state.values, values, atol=0.04)
    assert np.abs(np.subtract(unweighted_policy, weighted_policy)).max() > 0.075


@pytest.mark.slow
def test_q_learning_converges_to_closed_form_on_centering():
    """The centre is re-entered every second step, so at distance d, V = g^(d - 1) / (1 - g^2)."""
    env = jc.Centering(3)
    state = jax.tree.map(np.asarray, jc.train(jc.TabularQ(0.5), env, KEY, steps=30_000).agent_state)
    distances = np.array([3, 2, 1, 2, 1, 2, 3])
    values = 0.9 ** (distances - 1) / (1 - 0.81)
    next_states = np.clip(np.arange(7)[:, None] + [-1, 1], 0, 6)
    np.testing.assert_allclose(state.q, (next_states == 3) + 0.9 * values[next_states], rtol=1e-4)
    np.testing.assert_allclose(jc.optimal_values(env, 0.9), values, rtol=1e-9)


@pytest.mark.slow
def test_fisher_eigen_converges_to_closed_form_on_centering():
    """With floor f, V_end = (1 - f)(1 + g V_centre) + f g V_end, and V_centre = g V_end."""
    floor, discount = 0.1, 0.9
    end_value = (1 - floor) / (1 - floor * discount - (1 - floor) * discount**2)
    agent, env = jc.FisherEigen(tau_p=300, tau_v=300, floor=floor), jc.Centering(1)
    state = jax.tree.map(np.asarray, jc.train(agent, env, KEY, steps=100_000).agent_state)
    for (policy, values), tolerance in (
        ((state.probabilities, state.values), 0.02),
        (jc.averaged_fisher_eigen(agent, env, 50_000), 1e-3),
    ):
        np.testing.assert_allclose(values, end_value * np.array([1, discount, 1]), rtol=tolerance)
        np.testing.assert_allclose(np.asarray(policy)[[0, 2], [0, 1]], floor, atol=tolerance)
