"""Optimisers and exploration rules, as options of the streaming agents."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY
from scipy.special import softmax

import jaxchaos as jc


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam])
def test_table_boost_scales_the_input_weight_update_under_any_optimizer(optimizer):
    def sum_input_weights(boost):
        agent = jc.RandomVectorQ(units=3, readout_scale=0, optimizer=optimizer, table_boost=boost)
        state = jc.train(agent, jc.GridWorld(step_reward=1), KEY, steps=1).agent_state
        return np.asarray(state.readout.from_input).sum()

    expected = 50 * 0.01  # The TD error is 1, and the learning rate 0.01.
    assert sum_input_weights(51) - sum_input_weights(1) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_self_tuning_agent_learns_with_adam():
    run = jc.train(jc.SelfTuningChaoticQ(optimizer=optax.adam), jc.GridWorld(), KEY, episodes=500)
    assert np.median(np.asarray(run.episode_length)[-50:]) < 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent_class", "scale_name"),
    [(jc.RandomVectorQ, "readout_scale"), (jc.NetworkQ, "hidden_scale")],
)
def test_optimizer_noise_depends_on_the_seed(agent_class, scale_name):
    def get_noise(run):
        return jax.tree.leaves(run.agent_state)[0][2]  # The corridor's row has no gradient yet.

    optimizer = functools.partial(optax.noisy_sgd, key=0)
    agent = agent_class(units=4, optimizer=optimizer, **{scale_name: 0})
    noise = jc.sweep(agent, jc.TMaze(), seeds=3, steps=1, measure=get_noise)["measure"]
    assert len(np.unique(noise)) == noise.size


def test_exploration_rules_give_the_textbook_probabilities():
    values = np.float32([1, 3, 3, 0])

    @jax.jit
    def compute_probabilities(rule, values):
        weights = rule.weights(values, jnp.zeros(0), jc.Clock(0, 0, 0.5))
        return weights / weights.sum()

    epsilon_greedy, annealed, zero_temperature = (
        compute_probabilities(rule, values)
        for rule in (jc.EpsilonGreedy(0.2), jc.Boltzmann(4, jc.Linear()), jc.Boltzmann(0))
    )
    np.testing.assert_allclose(epsilon_greedy, [0.05, 0.45, 0.45, 0.05], rtol=1e-6)
    np.testing.assert_allclose(annealed, softmax(values / 2), rtol=1e-6)
    np.testing.assert_array_equal(zero_temperature, [0, 0.5, 0.5, 0])
