"""`Reservoir`, its wirings, and the recurrent matrix-vector product."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from helpers import KEY
from scipy import sparse, stats

import jaxchaos as jc
from jaxchaos.backend.matvec import dense
from jaxchaos.core.components import precompute_properties
from jaxchaos.reservoirs.recurrent import DenseRecurrentMatrix


def sample_matrices(rng, count, units, density):
    shape = (count, units, units)
    return rng.uniform(-1, 1, shape) * (rng.random(shape) < density)


GIVEN_MATRIX = sample_matrices(np.random.default_rng(0), 1, 60, density=0.2)[0]


@pytest.fixture(scope="module", autouse=True)
def single_threaded_blas():
    """With several threads, `np.linalg.eigvals` spends most of its CPU time spin-waiting."""
    with threadpoolctl.threadpool_limits(1):
        yield


def compute_spectral_radius(matrix):
    return np.abs(np.linalg.eigvals(np.asarray(matrix, float))).max(axis=-1)


@jax.jit
def build_and_step(reservoir, activity, observation, outputs):
    """Float fields of `reservoir` are traced, so tests of one wiring and size share a program."""
    weights = reservoir.build(KEY, len(observation), len(outputs))
    next_activity = reservoir.step(weights, activity, observation, outputs)
    return weights.recurrent.matrix.T, weights.input, weights.feedback, next_activity


def build_matrix(wiring, units=60):
    """Return the matrix `w` that the reservoir applies as `w @ activity`."""
    reservoir = jc.Reservoir(units, wiring=wiring)
    return np.asarray(build_and_step(reservoir, *map(np.zeros, (units, 3, 2)))[0], float)


def find_source_offsets(wiring):
    """Return the signed distance around the ring from each connection's target to its source."""
    targets, sources = np.nonzero(build_matrix(wiring))
    return (sources - targets + 30) % 60 - 30


@pytest.mark.parametrize(
    ("wiring", "units"),
    [
        pytest.param(jc.Random(), 200, id="uniform", marks=pytest.mark.slow),
        pytest.param(jc.Random("normal"), 200, id="normal", marks=pytest.mark.slow),
        pytest.param(jc.Ring(), 60, id="ring"),
        pytest.param(jc.SmallWorld(6), 60, id="small-world-dense"),
        pytest.param(jc.SmallWorld(1, 0.5), 60, id="small-world-sparse", marks=pytest.mark.slow),
        pytest.param(jc.Orthogonal(), 60, id="orthogonal"),
        pytest.param(jc.Diagonals(5), 60, id="diagonals-sparse"),
        pytest.param(jc.Diagonals(50), 60, id="diagonals-dense", marks=pytest.mark.slow),
        pytest.param(jc.GivenMatrix(GIVEN_MATRIX), 60, id="given"),
    ],
)
def test_step_matches_equation_with_normalized_recurrent_matrix(wiring, units):
    reservoir = jc.Reservoir(units, gain=1.3, wiring=wiring, input_scale=0.5, feedback_scale=2)
    rng = np.random.default_rng(0)
    activity, observation, outputs = (rng.uniform(-1, 1, size) for size in (units, 3, 2))
    w_rec, w_in, w_fb, actual = map(
        np.asarray, build_and_step(reservoir, activity, observation, outputs)
    )
    assert compute_spectral_radius(w_rec) == pytest.approx(1, abs=2e-4)
    expected = np.tanh(1.3 * w_rec @ activity + 0.5 * observation @ w_in + 2 * outputs @ w_fb)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_ring_is_cyclic_permutation():
    np.testing.assert_array_equal(build_matrix(jc.Ring()), np.roll(np.eye(60), 1, axis=0))


def test_orthogonal_matrix_has_orthonormal_rows():
    matrix = build_matrix(jc.Orthogonal())
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(60), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "distribution"),
    [("uniform", stats.uniform(-(3**0.5), 12**0.5)), ("normal", stats.norm())],
)
def test_random_wiring_has_requested_density_and_distribution(name, distribution):
    matrix = build_matrix(jc.Random(name), units=200)
    assert (matrix != 0).mean() == pytest.approx(0.1, abs=0.005)
    values = matrix[matrix != 0]
    assert stats.kstest(values / values.std(), distribution.cdf).pvalue > 0.001


def test_diagonals_are_fully_populated():
    _, counts = np.unique(find_source_offsets(jc.Diagonals(5)), return_counts=True)
    assert counts.tolist() == [60] * 5


def test_small_world_connects_nearest_neighbours_except_where_rewired():
    assert set(find_source_offsets(jc.SmallWorld(6, rewiring=0))) == {-3, -2, -1, 1, 2, 3}
    is_long_range = abs(find_source_offsets(jc.SmallWorld(6, rewiring=0.3))) > 3
    assert is_long_range.mean() == pytest.approx(0.27, abs=0.07)


@pytest.mark.slow
@pytest.mark.parametrize("wiring", [jc.Diagonals(8), jc.SmallWorld(8, rewiring=1)], ids=repr)
def test_sparse_wiring_is_normalized_and_allocates_no_dense_matrix(wiring):
    @jax.jit
    def build_matrices(key):
        return jax.vmap(lambda key: wiring.build(key, 256, None).matrix)(jax.random.split(key, 6))

    np.testing.assert_allclose(compute_spectral_radius(build_matrices(KEY)), 1, atol=3e-4)
    agent = jc.ChaoticQ(10_000, wiring=wiring)
    program = jax.jit(lambda key: jc.train(agent, jc.TMaze(), key, steps=9).episode_return)
    assert "10000x10000" not in program.lower(KEY).as_text()


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.coo_array])
def test_given_matrix_is_normalized_at_any_scale(scale, convert):
    actual = build_matrix(jc.GivenMatrix(convert(scale * GIVEN_MATRIX)))
    expected = GIVEN_MATRIX / compute_spectral_radius(GIVEN_MATRIX)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_unscaled_delay_line_shifts_activity():
    reservoir = jc.Reservoir(4, 1, jc.GivenMatrix(3 * np.eye(4, k=-1), scaled=False), input_scale=0)
    step = jax.jit(lambda activity: reservoir.step(reservoir.build(KEY, 1), activity, jnp.ones(1)))
    actual = step(np.array([0.1, 0, 0.2, 0.3]))
    np.testing.assert_allclose(actual, np.tanh([0, 0.3, 0, 0.6]), rtol=1e-6)


@pytest.mark.slow
def test_large_matrix_is_normalized_by_power_iteration():
    units = 1001
    reservoir = jc.Reservoir(units, density=0.01)
    matrix = np.asarray(jax.jit(lambda key: reservoir.build(key, 1).recurrent.matrix)(KEY), float).T
    assert compute_spectral_radius(matrix) == pytest.approx(1, abs=3e-4)
    assert jc.GivenMatrix(sparse.csr_array(5 * matrix)).divisor == pytest.approx(5, rel=3e-4)

    chain = 9 * sparse.eye(units, k=-1)
    cycle = 0.5 * np.roll(np.eye(7), 1, axis=0)
    chain_and_cycle = sparse.block_diag([chain, cycle]) + sparse.eye(units + 7, k=-units)
    assert jc.GivenMatrix(chain_and_cycle).divisor == pytest.approx(0.5, rel=1e-4)
    with pytest.raises(ValueError, match="spectral radius 0"):
        jc.GivenMatrix(chain)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (
            lambda: jc.ChaoticQ(wiring=jc.GivenMatrix(GIVEN_MATRIX)),
            "60 x 60, but units is 200: pass units=60",
        ),
        (lambda: jc.GivenMatrix(GIVEN_MATRIX[:5]), r"square matrix.*\(5, 60\)"),
        (lambda: jc.GivenMatrix(sparse.eye(10**6)), "up to 10,000 rows"),
        (lambda: jc.GivenMatrix([[1, np.nan], [0, 1]]), "must be finite.*nan"),
        (lambda: jc.GivenMatrix([[1j]]), "real numbers"),
        (lambda: jc.GivenMatrix(np.eye(9, k=-1)), "spectral radius 0.*scaled=False"),
        (lambda: jc.GivenMatrix([[1, 1], [-1, -1]]), "spectral radius 0"),
        (lambda: jc.ChaoticQ(wiring=GIVEN_MATRIX), "must be an instance of Wiring"),
        (lambda: jc.ChaoticQ(wiring=jc.Ring(), layers=2), "layers=2 needs the wiring Random"),
    ],
)
def test_rejects_invalid_wiring(create, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create()


@pytest.mark.slow
def test_wirings_can_be_swept_replayed_and_saved(tmp_path):
    agent, env = jc.ChaoticQ(60), jc.TMaze(2)
    grid = {"wiring": {"ring": jc.Ring(), "given": jc.GivenMatrix(GIVEN_MATRIX)}}
    results = jc.sweep(
        agent, env, grid=grid, episodes=9, measure=lambda run: run.agent_state.activity
    )
    assert (results["measure"][0] != results["measure"][1]).all()
    selected = results.sel(wiring="given")
    assert jc.replay(agent, env, selected, grid=grid, episodes=0).sizes["step"]
    run = jc.trained(agent, env, selected, grid=grid)
    jc.save_run(run, tmp_path / "run.npz")
    loaded_run = jc.load_run(tmp_path / "run.npz")
    np.testing.assert_array_equal(loaded_run.agent.wiring.matrix, GIVEN_MATRIX)
    assert [x.shape for x in jax.tree.leaves(run.weights.features.recurrent)] == [(60, 60), ()]


@pytest.mark.slow
def test_fault_of_reservoir_in_custom_agent_is_reported():
    @jc.component
    class ReservoirAgent(jc.Agent):
        reservoir: jc.Reservoir = jc.Reservoir(30, density=0.3)

        def build(self, key, spec):
            return {"memory": self.reservoir.build(key, spec.inputs)}

        def init(self, weights, spec):
            return jnp.zeros(self.reservoir.units)

        def step(self, weights, state, now, draws):
            state = self.reservoir.step(weights["memory"], state, now.observation, first=now.first)
            return state, state[:4].argmax(), True

    grid = {"reservoir.density": [0.3, 1e-5]}
    with pytest.warns(UserWarning, match="1 of 2 runs.*fault.*spectral radius is 0"):
        results = jc.sweep(ReservoirAgent(), jc.TMaze(), grid=grid, steps=20)
    assert results["steps"].values.tolist() == [[20], [0]]


@pytest.mark.parametrize(
    ("units", "density", "is_bfloat16", "batch_size"),
    [
        pytest.param(7, 0.3, True, 3, id="small", marks=pytest.mark.slow),
        pytest.param(110, 0.1, True, 8, id="sliced-ell-masked"),
        pytest.param(200, 0.2, False, 11, id="sliced-ell-unmasked", marks=pytest.mark.slow),
        pytest.param(256, 0.6, False, 3, id="too-dense-for-ell", marks=pytest.mark.slow),
        pytest.param(1003, 0.02, True, 8, id="sliced-ell-unbatched", marks=pytest.mark.slow),
        pytest.param(1003, 0.5, True, 8, id="library-product", marks=pytest.mark.slow),
    ],
)
def test_matvec_matches_numpy_under_every_batching(units, density, is_bfloat16, batch_size):
    rng = np.random.default_rng(0)
    matrices = sample_matrices(rng, 2, units, density)
    matrices[:, :, 1] = rng.uniform(-1, 1, (2, units))  # A unit with maximal in-degree.
    matrices[:, :, 2] = 0  # A unit with in-degree 0.
    entries = np.float32(matrices.astype(jnp.bfloat16) if is_bfloat16 else 50 * matrices)
    scales = np.array([0.5, 2.0])
    vectors = rng.normal(size=(2, batch_size, units))
    expected = vectors @ (entries * scales[:, None, None])

    @jax.jit
    def compute_products(weights, vectors):
        weights = jax.vmap(precompute_properties)(weights)
        first_weights = jax.tree.map(lambda x: x[0], weights)
        matvec_shared = jax.vmap(DenseRecurrentMatrix.matvec, (None, 0))
        products = (
            first_weights.matvec(vectors[0, 0]),
            matvec_shared(first_weights, vectors[0]),
            jax.vmap(DenseRecurrentMatrix.matvec)(weights, vectors[:, 0]),
            jax.vmap(matvec_shared)(weights, vectors),
        )
        return products, first_weights._packed

    products, packed = jax.device_get(
        compute_products(DenseRecurrentMatrix(entries, scales), vectors)
    )
    assert packed.bfloat16_pairs.is_exact == is_bfloat16
    if packed.sliced_ell and jax.default_backend() == "cpu":
        assert packed.sliced_ell.has_capacity == (density < 0.25)
    expected_products = expected[0, 0], expected[0], expected[:, 0], expected
    for product, expected_product in zip(products, expected_products, strict=True):
        np.testing.assert_allclose(product, expected_product, atol=1e-5 * abs(expected).max())


def test_cuda_matvec_matches_numpy_and_is_bitwise_independent_of_batch(monkeypatch):
    def call_cuda_branch(*args, default, cuda=None, cpu=None):
        return (cuda or default)(*args)

    monkeypatch.setattr(jax.lax, "platform_dependent", call_cuda_branch)
    rng = np.random.default_rng(0)
    activity = np.float32(rng.normal(size=70))

    @jax.jit
    @jax.vmap
    def compute_products(entries):
        weights = precompute_properties(DenseRecurrentMatrix(entries, 1.0))
        return weights.matvec(activity + 0 * entries[0]), weights._packed.ell.has_capacity

    matrices = np.concatenate([sample_matrices(rng, 1, 70, density) for density in (0.1, 0.5)])
    matrices = np.asarray(jax.jit(dense.round_to_bfloat16)(matrices))
    products, fits_ell_format = jax.device_get(compute_products(matrices))
    assert fits_ell_format.tolist() == [True, False]
    for product, matrix in zip(products, matrices, strict=True):
        np.testing.assert_allclose(product, activity @ matrix, atol=1e-5)
        uniform_batch_products, _ = jax.device_get(compute_products(np.stack([matrix, matrix])))
        np.testing.assert_array_equal(uniform_batch_products[0], product)


@pytest.mark.slow
def test_float64_matrix_is_not_rounded_and_is_differentiable(x64):
    rng = np.random.default_rng(0)
    activity, tangent = rng.normal(size=20), rng.normal(size=(20, 20))

    @jax.jit
    def compute_matvec_jvp(key, activity, tangent):
        weights = jc.Reservoir(20, density=0.5).build(key, 1).recurrent
        return weights, jax.jvp(
            lambda entries: dataclasses.replace(weights, entries=entries).matvec(activity),
            (weights.entries,),
            (tangent,),
        )

    weights, (product, derivative) = jax.device_get(compute_matvec_jvp(KEY, activity, tangent))
    assert (weights.entries != weights.entries.astype(np.float32)).mean() > 0.3
    np.testing.assert_allclose(product, activity @ weights.matrix, atol=1e-14)
    np.testing.assert_allclose(derivative, weights.scale * activity @ tangent, atol=1e-13)
