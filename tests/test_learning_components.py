"""The replay buffer, ridge solver, features and returns, against theory and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxchaos.agents.least_squares.action_ridge import (
    ActionRidge,
    accumulate_grams,
    compute_xty,
    predict_outputs,
)
from jaxchaos.backend.batching import update_where
from jaxchaos.learning.features import (
    compute_fourier_features,
    compute_radial_features,
    recompute_features,
)
from jaxchaos.learning.replay_buffer import (
    SEGMENT_LENGTH,
    RefitSchedule,
    ReplayBuffer,
    Transition,
    get_write_index,
)
from jaxchaos.learning.returns import compute_lambda_returns
from jaxchaos.learning.ridge import Ridge


def solve_normal_equations(inputs, targets, penalty):
    return np.linalg.solve(
        inputs.T @ inputs + penalty * np.eye(inputs.shape[1]), inputs.T @ targets
    )


def test_ridge_solves_and_refines_the_regression_on_leading_features():
    generator = np.random.default_rng(0)
    inputs, targets = generator.normal(size=(50, 5)), generator.normal(size=50)
    leading, initial_weights = inputs[:, :3], generator.normal(size=3)

    @jax.jit
    def fit_weights():
        ridge = Ridge.from_gram(inputs.T @ inputs, 2.0)
        residual_xty = (targets - leading @ initial_weights) @ leading
        return ridge.solve(targets @ leading), ridge.refine(initial_weights, residual_xty)

    for weights in fit_weights():
        np.testing.assert_allclose(weights, solve_normal_equations(leading, targets, 2), atol=1e-5)


def test_action_ridge_matches_the_normal_equations(x64):
    generator = np.random.default_rng(0)
    inputs, targets = generator.normal(size=(300, 6)), generator.normal(size=(2, 300))
    actions = generator.choice([-1, 0, 2], 300)  # Action 1 is never taken, and -1 is invalid.
    mask = (actions[None] == np.arange(3)[:, None]).astype(float)

    @jax.jit
    def fit_weights(inputs, mask, initial_weights):
        grams = accumulate_grams(jnp.zeros((3, 6, 6)), inputs, mask)
        ridge = ActionRidge.from_grams(grams, 5.0, 20.0)
        residuals = targets - (mask[:, None] * predict_outputs(initial_weights, inputs)).sum(0)
        return (
            grams,
            ridge.solve(compute_xty(inputs, mask, targets)),
            ridge.refine(initial_weights, compute_xty(inputs, mask, residuals)),
            ridge.sample_weight_errors(jnp.tile(jnp.eye(6), (3, 1, 1))),
        )

    outputs = fit_weights(inputs, mask, generator.normal(size=(3, 2, 6)))
    grams, weights, refined_weights, weight_errors = map(np.asarray, outputs)
    np.testing.assert_allclose(refined_weights, weights, atol=1e-9)
    shared = solve_normal_equations(inputs[actions >= 0], targets.T[actions >= 0], 5)
    for action, errors in enumerate(weight_errors):
        rows = inputs[actions == action]
        difference = solve_normal_equations(rows, targets.T[actions == action] - rows @ shared, 20)
        np.testing.assert_allclose(grams[action], rows.T @ rows, atol=1e-9)
        np.testing.assert_allclose(weights[action].T, shared + difference, atol=1e-5)
        covariance = np.linalg.inv(rows.T @ rows + 20 * np.eye(6))
        np.testing.assert_allclose(errors.T @ errors, covariance, atol=1e-6)


@pytest.mark.parametrize(("diagonal", "excess"), [(1e6, 1e3), (1e4, 1.0)])
def test_ridge_factorizes_an_indefinite_gram_matrix(diagonal, excess):
    gram = np.float32(diagonal + excess * (1 - np.eye(2)))
    assert np.isfinite(jax.jit(Ridge.from_gram)(gram, 0.4).factor).all()


def test_lambda_returns_are_the_weighted_mean_of_n_step_returns():
    rewards, values = np.random.default_rng(0).normal(size=(2, 6))
    steps = np.arange(6)
    n_step_returns = np.cumsum(0.9**steps * rewards) + 0.9 ** (steps + 1) * values
    weights = np.append(0.3 * 0.7 ** steps[:-1], 0.7**5)
    returns = jax.jit(compute_lambda_returns)(rewards, values, np.full(6, 0.9), 0.7 * (steps < 5))
    assert np.asarray(returns)[0] == pytest.approx(weights @ n_step_returns, abs=1e-5)


def test_fourier_and_radial_features_match_their_formulas():
    generator = np.random.default_rng(0)
    inputs, matrix, phases = (generator.normal(size=shape) for shape in (3, (3, 20), 20))
    fourier = jax.jit(compute_fourier_features)(inputs, matrix, phases, 0.5)
    expected = np.sin(2 * np.pi * (0.5 * inputs @ matrix + phases))
    np.testing.assert_allclose(fourier, expected, atol=2e-3)
    radial = jax.jit(compute_radial_features)(inputs, matrix, 0.1)
    expected = np.hypot(np.linalg.norm(inputs[:, None] - matrix, axis=0), 0.1)
    np.testing.assert_allclose(radial, expected, atol=1e-4)


@pytest.mark.parametrize(("starts_episode", "expected"), [(False, [10, 12, 3]), (True, [1, 3, 3])])
def test_recomputation_resumes_from_the_stored_state_within_an_episode(starts_episode, expected):
    def add_observation(total, transition):
        return total * ~transition.is_first + transition.observation

    is_first = np.array([starts_episode, False, True])
    segment = Transition(np.float32([1, 2, 3]), None, None, None, is_first, None, None)
    features = jax.jit(lambda x: recompute_features(x, 10.0, add_observation, jnp.abs))(segment)
    assert features.tolist() == expected


@pytest.mark.parametrize("step_count", [2 * SEGMENT_LENGTH + 1, 300])
def test_buffer_loads_each_logged_transition_once_except_outliers(step_count):
    steps = np.arange(step_count)
    rewards = np.where(steps == 50, -9999.0, steps % 3)
    is_first, is_terminal = np.isin(steps, [100, SEGMENT_LENGTH]), steps == 99
    buffer = jax.jit(ReplayBuffer.from_arrays)(steps, -steps, rewards, is_first, is_terminal)
    segments = jax.tree.map(np.asarray, buffer.segments)
    assert buffer.commit_count == np.ceil((step_count - 1) / SEGMENT_LENGTH)
    expected_steps = np.setdiff1d(steps[:-1], [50, 99, SEGMENT_LENGTH - 1])
    is_valid = segments.is_valid
    np.testing.assert_array_equal(segments.observation[:, :-1][is_valid[:, 1:]], expected_steps)
    np.testing.assert_array_equal(segments.observation[is_valid], expected_steps + 1)
    np.testing.assert_array_equal(segments.action[is_valid], -expected_steps)
    np.testing.assert_array_equal(segments.reward[is_valid], rewards[expected_steps])
    assert segments.observation[segments.is_terminal].tolist() == [99]


def test_full_buffer_retains_old_and_new_segments():
    commit_indices = np.zeros(64, int)
    commit_indices[jax.jit(get_write_index, static_argnums=1)(np.arange(256), 64)] = np.arange(256)
    assert commit_indices.min() < 128
    assert (commit_indices >= 240).sum() >= 12


def test_batched_buffers_of_different_sizes_update_independently():
    def update_buffer(commit_count, is_due):
        buffer = ReplayBuffer.create_empty(jnp.zeros(1), jnp.int32(0), 1, megabytes=1)
        buffer = buffer._replace(commit_count=commit_count)
        buffer, block_count = buffer.update_features(
            RefitSchedule(commit_count + ~is_due).is_recompute_due(buffer),
            lambda segment: segment.features + 1,
            lambda count, *_: count + 1,
            0,
        )
        refitted = update_where(is_due, lambda: commit_count, -commit_count)
        return buffer.segments.features[:, 0, 0].sum(), block_count, refitted

    outputs = jax.jit(jax.vmap(update_buffer))(np.int32([3, 20, 20]), np.array([True, True, False]))
    assert [x.tolist() for x in outputs] == [[8, 24, 0], [1, 3, 0], [3, 20, -20]]
