"""Compiling a loop as a single kernel preserves its results, whatever operations it contains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxchaos as jc
from jaxchaos.backend.jobs import CompiledJob
from jaxchaos.backend.kernels import call_as_single_kernel, compile_as_single_kernel
from jaxchaos.sweeps.batches import BatchJob
from jaxchaos.sweeps.layout import BatchLayout
from jaxchaos.training.budget import Budget
from jaxchaos.training.loop import Loop
from jaxchaos.training.probes import as_probes


@jc.component
class SortingAgent(jc.FisherEigen):
    def step(self, weights, state, now, draws):
        return super().step(weights, state, now, jnp.sort(state.values + draws))


LOOP_BODIES = {
    "unused and empty arguments": lambda x, m, empty: x + 1,
    "constant-folded argument": lambda x, m, empty: jnp.where(False, m[0], x) + empty.sum(),
    "branches": lambda x, m, empty: lax.switch(jnp.int32(x[0] > 0), [lambda: x - m[0], lambda: -x]),
    "matrix-vector products": lambda x, m, empty: jnp.tanh(m @ x + x @ m) + x @ x / 1000,
    "matrix product": lambda x, m, empty: jnp.tanh(m @ m)[0] + x,
    "small reductions": lambda x, m, empty: (
        x + m[:13].mean(0) + m[:13].max() + m[:13].argmax() / 999
    ),
    "large reductions": lambda x, m, empty: (
        x + (m * x[0]).sum(0) / 99 + (m * x[1]).argmax() / 10**5
    ),
    "large elementwise": lambda x, m, empty: jnp.tanh(m.T + x[None])[jnp.int32(x[0] > 0)],
    "scatters": lambda x, m, empty: (
        x.at[x.argmax()].add(-1).at[::7].mul(0.5).at[jnp.int32(x[:9] * 200)].max(m[0, :9])
        + m[:4].at[x.argmax() % 4, 5:].set(x[5:]).at[:, x.argmin()].min(-1).sum(0)
        + x.at[jnp.array([1, 1, 999])].add(1).at[jnp.zeros(0, int)].set(empty)
    ),
    "special functions": lambda x, m, empty: (
        jnp.arctan2(jnp.arcsin(y := jnp.tanh(x) / 2), jnp.arccos(y) * jnp.arctan(y) ** 2 + 1)
        + lax.erf_inv(lax.erf(y)) * jnp.tan(y) * jnp.sinh(y) / jnp.cosh(y) / jnp.exp2(y)
        + jnp.tile(y[:3], 100) * y[:3].prod() * jnp.searchsorted(jnp.arange(3.0), y[0])
        + jax.grad(lambda z: (z * z).sum())(y)
    ),
    "inverse hyperbolic functions and shifts": lambda x, m, empty: (
        jnp.arctanh(y := jnp.tanh(x) / 2) * jnp.arcsinh(y) * jnp.arccosh(2 + y) * jnp.cbrt(2 + y)
        + jnp.log2(2 + y) * lax.erfc(y) * (jnp.int32(m[0] * 99) >> 1)
        + jax.grad(lambda z: jnp.tanh(z).sum())(y)
    ),
    "library calls": lambda x, m, empty: jnp.sort(x).at[jnp.int32(x[:3] > 0)].add(m[0, :3]),
    "complex and bfloat16": lambda x, m, empty: (
        jnp.abs(x * 1j + 1) / 2 + x.astype(jnp.bfloat16) * (m[0] > 0)
    ),
    "random numbers": lambda x, m, empty: jax.random.uniform(jax.random.key(x.argmax()), x.shape),
}
FAST_LOOP_BODIES = ("unused and empty arguments", "branches", "scatters")

requires_explicit_kernels = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12),
    reason="from JAX 0.12 on, compile_as_single_kernel returns its argument",
)


@requires_explicit_kernels
@pytest.mark.parametrize(
    "name",
    [x if x in FAST_LOOP_BODIES else pytest.param(x, marks=pytest.mark.slow) for x in LOOP_BODIES],
)
def test_kernel_matches_unfused_loop_unbatched_and_batched(name):
    def run_loop(x, m, empty):
        return lax.fori_loop(0, 3, lambda _, x: LOOP_BODIES[name](x, m, empty), x)

    @jax.jit
    def run_kernels(x, m, empty):
        kernel = compile_as_single_kernel(run_loop)
        return kernel(x[0], m, empty), jax.vmap(kernel, (0, None, None))(x, m, empty)

    rng = np.random.default_rng(0)
    x, m = np.float32(rng.normal(size=(2, 300))), np.float32(rng.normal(size=(300, 300)) / 30)
    empty = np.zeros(0, np.float32)
    with jax.default_matmul_precision("highest"):
        unbatched, batched = run_kernels(x, m, empty)
        expected = np.asarray(jax.jit(jax.vmap(run_loop, (0, None, None)))(x, m, empty))
    np.testing.assert_allclose(unbatched, expected[0], atol=0.02)
    np.testing.assert_allclose(batched, expected, atol=0.02)


@pytest.mark.parametrize("batch_size", [1, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("agent", "record"),
    [
        pytest.param(jc.ChaoticQ(), {"x": jc.DrivenExponent()}, marks=pytest.mark.slow),
        (jc.FisherEigen(), None),
        pytest.param(SortingAgent(), None, marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_training_loop_is_one_kernel_unless_it_calls_a_library(agent, record, batch_size):
    budget = Budget(steps=9)
    loop = Loop(agent, jc.GridWorld(), budget, as_probes(record, budget), end_mode="idle")
    swept_values = {"env.slip": np.zeros(batch_size).squeeze()}
    active_mask, layout = np.ones(batch_size, bool), BatchLayout(1, batch_size, batch_size)
    compiled_job = CompiledJob(BatchJob(loop, swept_values, np.int32(0), 1, active_mask, layout))
    compiled_job.programs = compiled_job.programs[1:2]  # Compile only `advance`.
    (advance,) = compiled_job.compile_for_device(jax.devices("cpu")[0])
    hlo = advance.flat_function.as_text()
    entry = hlo[hlo.index("\nENTRY") :]
    is_single_kernel = " while(" not in entry and "xla_cpu_small_call" in entry
    assert is_single_kernel != isinstance(agent, SortingAgent)


@requires_explicit_kernels
def test_kernel_accepts_constant_and_unused_arguments():
    table = jnp.asarray(np.arange(3000, dtype=np.float32).reshape(500, 6))

    @compile_as_single_kernel
    def run_loop(x, table, unused):
        return lax.fori_loop(0, 3, lambda i, x: x + table[i, 1], x)

    unused = table + 1
    assert jax.jit(lambda x: run_loop(x, table, unused))(0.0) == 1 + 7 + 13


@pytest.mark.usefixtures("on_the_cpu")
def test_call_as_single_kernel_fuses_a_closure_over_tracers():
    @jax.jit
    def compute_cube(base):
        return call_as_single_kernel(lambda x: lax.fori_loop(0, 3, lambda _, x: x * base, x), 1.0)

    assert compute_cube(2.0) == 8
    if jax.__version_info__ < (0, 12):
        assert "xla_cpu_small_call" in compute_cube.lower(2.0).as_text()
