"""The backend's numerical routines, against NumPy and plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

from jaxchaos.backend import tables, threefry
from jaxchaos.backend.blas import limit_blas_threads
from jaxchaos.backend.numerics import sample_index
from jaxchaos.backend.spectral_radius import estimate_by_squaring

sample_indices = jax.jit(jax.vmap(sample_index, (None, 0)))


def test_spectral_radius_matches_eigenvalues():
    rng = np.random.default_rng(0)
    matrices = rng.uniform(-1, 1, (102, 100, 100)) * (rng.random((102, 100, 100)) < 0.1)
    matrices[0] = 0.7 * np.roll(np.eye(100), 1, axis=0)  # All eigenvalues have the same modulus.
    matrices[1] = np.triu(matrices[1], 1)  # Nilpotent.
    with limit_blas_threads():
        expected = np.abs(np.linalg.eigvals(matrices)).max(axis=1)
    actual = jax.jit(jax.vmap(estimate_by_squaring))(matrices)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("width", [1, 3, 20])
def test_row_writes_match_numpy_under_nested_vmap(width):
    @jax.jit
    @jax.vmap
    @jax.vmap
    def write_rows(table, index, values):
        return tables.set_row(table, index, values), tables.add_to_row(table, index, values)

    for seed in range(30):
        rng, nonzero_fraction = np.random.default_rng(seed), seed % 3 / 2
        table, index = np.float32(rng.normal(size=(2, 3, 5, width))), rng.integers(5, size=(2, 3))
        mask = rng.random((2, 3, 1)) < nonzero_fraction
        values = np.float32(rng.normal(size=(2, 3, width)) * mask)
        expected_set, expected_add = table.copy(), table.copy()
        expected_set[*np.indices((2, 3)), index] = values
        expected_add[*np.indices((2, 3)), index] += values
        actual = write_rows(table, index, values)
        np.testing.assert_array_equal(actual, (expected_set, expected_add))


@given(
    st.sampled_from([3, 20])
    .flatmap(lambda size: st.lists(st.integers(0, 4), min_size=size, max_size=size))
    .filter(any)
)
def test_sample_index_is_proportional_to_weights_and_skips_zeros(weights):
    uniform_samples = np.append((np.arange(1000) + 0.5) / 1000, [0, 1 - 2**-23])
    indices = sample_indices(np.float32(weights), uniform_samples)
    counts = np.bincount(indices, minlength=len(weights))
    np.testing.assert_allclose(counts / 1000, np.divide(weights, sum(weights)), atol=0.0031)
    assert not counts[np.equal(weights, 0)].any()


@pytest.mark.parametrize("impl", ["threefry2x32", pytest.param("rbg", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("is_x64", "is_partitionable"),
    [
        (False, True),
        pytest.param(True, True, marks=pytest.mark.slow),
        pytest.param(False, False, marks=pytest.mark.slow),
    ],
)
def test_threefry_matches_jax_random(impl, is_x64, is_partitionable):
    @jax.jit
    def sample_both(key, data):
        actual_key = threefry.split(threefry.fold_in(key, data), 3)[2]
        expected_key = jax.random.split(jax.random.fold_in(key, data), 3)[2]
        return threefry.sample_uniform(actual_key, 5, 40), jax.random.uniform(expected_key, (5, 40))

    with jax.enable_x64(is_x64), jax.threefry_partitionable(is_partitionable):
        actual, expected = sample_both(jax.random.key(7, impl=impl), jnp.int32(2**31 - 1))
    np.testing.assert_array_equal(actual, expected)
