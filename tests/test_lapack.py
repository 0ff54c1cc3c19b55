"""Programs that call LAPACK: no deadlock, and results independent of the BLAS thread count."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg  # noqa: F401  It loads the BLAS that JAX calls.
from helpers import KEY, ConstantAgent, run_python
from jax import lax
from threadpoolctl import threadpool_info, threadpool_limits

import jaxchaos as jc
from jaxchaos.backend import tracing
from jaxchaos.backend.blas import limit_blas_threads
from jaxchaos.backend.tracing import Program, call_compiled

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def get_blas_thread_counts():
    return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}


def get_lapack_batch_sizes(lowered):
    """Return the number of matrices in each LAPACK call of a lowered program."""
    calls = [line for line in lowered.as_text().splitlines() if "custom_call @lapack" in line]
    shapes = [re.search(r" : \(tensor<((?:\d+x)+)", line)[1].split("x")[:-1] for line in calls]
    return [int(np.prod([int(size) for size in shape[:-2]])) for shape in shapes]


@pytest.mark.slow
def test_sweep_with_batched_lapack_in_every_stage_terminates():
    output = run_python(
        """
        from concurrent.futures import ThreadPoolExecutor
        import jax, jax.numpy as jnp, jaxchaos as jc
        from helpers import ConstantAgent
        from jax.scipy.linalg import solve_triangular

        def compute_factorizations(x):
            # Independent calls run concurrently, so one program can fill XLA's thread pool.
            matrices = [jnp.sin(x @ x + k) + 9 * jnp.eye(x.shape[-1]) for k in range(4)]
            return sum(jnp.linalg.inv(m).sum() + jnp.linalg.eigvalsh(m).sum() for m in matrices)

        @jc.component
        class SolvingAgent(ConstantAgent):
            def build(self, key, spec):
                return jnp.linalg.inv(jax.random.normal(key, (4, 120, 120)))

            def init(self, weights, spec):
                return jnp.tile(jnp.eye(120), (4, 1, 1))

            def step(self, weights, state, now, draws):
                return state, 1, True

            def update(self, weights, state, turn):
                return solve_triangular(state, state)

        options = {"seeds": 12, "steps": 500}
        options["measure"] = lambda run: compute_factorizations(run.weights)
        local = jc.sweep(SolvingAgent(), jc.TMaze(), **options)
        with ThreadPoolExecutor(8) as executor:
            remote = jc.sweep(SolvingAgent(), jc.TMaze(), **options, executor=executor)
        print(local["measure"].count().item(), local["measure"].equals(remote["measure"]))
        """
    )
    assert output == "12 True\n"


@pytest.mark.parametrize(
    ("batch_shape", "size", "expected"),
    [((2, 3), 16, 1), pytest.param((100,), 3, 74, marks=pytest.mark.slow)],
)
def test_large_batches_are_split_at_any_depth_with_equal_results(batch_shape, size, expected):
    def compute_factorizations(x):
        def solve(_, x):
            return jnp.linalg.solve(x + 9 * jnp.eye(size), x)  # Inside custom_linear_solve.

        return (
            lax.fori_loop(0, 2, solve, x),
            lax.cond(x.sum() > 0, lambda: jnp.linalg.qr(x)[1], lambda: x),
            jnp.linalg.eigvals(x),
            jnp.linalg.svd(x, compute_uv=False),
        )

    batched = compute_factorizations
    for _ in batch_shape:
        batched = jax.vmap(batched)
    matrices = np.random.default_rng(0).normal(size=(*batch_shape, size, size)).astype(np.float32)
    program = Program(batched, matrices)
    assert max(get_lapack_batch_sizes(program.flat_function.lower(matrices))) == expected
    results = jax.device_get(program(matrices))
    for index in [(0,) * len(batch_shape), (-1,) * len(batch_shape)]:
        for actual, reference in zip(
            results, call_compiled(compute_factorizations, matrices[index]), strict=True
        ):
            np.testing.assert_allclose(actual[index], reference, atol=1e-5)


@pytest.mark.slow
def test_lapack_batches_are_split_in_the_measure_of_a_python_task(monkeypatch):
    def measure(run):
        return jnp.linalg.det(run.steps * jnp.tile(jnp.eye(20), (3, 1, 1)) / 2)

    rewritten, serialize = [], tracing.serialize_lapack_batches
    monkeypatch.setattr(
        tracing, "serialize_lapack_batches", lambda x: rewritten.append(x) or serialize(x)
    )
    with ThreadPoolExecutor(1) as executor:
        env = jc.PythonTask("FrozenLake-v1")
        results = jc.sweep(ConstantAgent(), env, steps=4, measure=measure, executor=executor)
    np.testing.assert_allclose(results["measure"], np.full((1, 3), 2.0**20), rtol=1e-5)
    assert rewritten


def test_blas_limit_holds_until_the_last_context_exits_on_any_thread():
    first, second = limit_blas_threads(), limit_blas_threads()
    with threadpool_limits(2), ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(first.__enter__).result()  # While this thread owns the limit.
        assert get_blas_thread_counts() == {1}
        second.__enter__()
        other_thread.submit(first.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == {2}

        def set_limit():
            with threadpool_limits(3):
                return get_blas_thread_counts()

        assert other_thread.submit(set_limit).result() == {3}  # No ownership is left behind.


@jc.component
class ThreadCounter(ConstantAgent):
    """Its state is the largest BLAS thread count observed next to a LAPACK call in `update`."""

    def step(self, weights, state, now, draws):
        return state, jnp.int32(0), True

    def update(self, weights, state, turn):
        factor = jnp.linalg.cholesky(jnp.eye(2) * (state + 1))
        count = jax.pure_callback(lambda _: np.int32(max(get_blas_thread_counts())), state, factor)
        return jnp.maximum(state, count)


@pytest.mark.slow
def test_every_interface_runs_lapack_on_one_thread_and_restores_the_count():
    agent, env = ThreadCounter(), jc.TMaze()
    with threadpool_limits(2):
        assert jc.train(agent, env, KEY, steps=200).agent_state == 1
        results = jc.sweep(agent, env, steps=200, measure=lambda run: run.agent_state)
        assert results["measure"] == 1
        assert jc.train(agent, jc.PythonTask("FrozenLake-v1"), KEY, steps=200).agent_state == 1
        assert get_blas_thread_counts() == {2}


@pytest.mark.slow
def test_least_squares_controller_is_independent_of_the_blas_thread_count():
    def train_controller(thread_count):
        rng = np.random.default_rng(0)
        with threadpool_limits(thread_count):
            agent = jc.LeastSquaresQ(megabytes=1)
            controller = jc.Controller(agent, jc.Spec(actions=2, features=3), KEY)
            controller.reset(rng.normal(size=3))
            for _ in range(600):
                controller.step(rng.normal(size=3), rng.normal(), False, False)
            return jax.device_get(controller.run.agent_state)

    jax.tree.map(np.testing.assert_array_equal, train_controller(1), train_controller(2))
