"""Compiler options, precision and memory on accelerators.

The tests with `mock_gpu` run anywhere. Those without it test the default device, whatever it is.
"""

import os
import pickle
from concurrent.futures import Executor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ConstantAgent, run_python

import jaxchaos as jc
from jaxchaos.backend import platforms, tracing
from jaxchaos.backend.jobs import CompiledJob
from jaxchaos.backend.tracing import Program, call_compiled
from jaxchaos.training.budget import Budget
from jaxchaos.training.job import TrainingJob

MATRIX = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


@jc.component
class MatrixProduct(jc.Task):
    """Its reward is the largest error of a matrix product that is written with `@`."""

    @property
    def spec(self):
        return jc.Spec(actions=2, states=1, max_steps=5)

    def reset(self, draws):
        return jnp.asarray(MATRIX)

    def observe(self, state):
        return jnp.int32(0)

    def step(self, state, action, draws):
        expected = MATRIX.astype(np.float64) @ MATRIX
        return state, jnp.abs(state @ state - expected).max(), True


@pytest.fixture
def mock_gpu(monkeypatch):
    monkeypatch.setattr(platforms, "get_default_platform", lambda: "gpu")


@pytest.fixture
def requested_options(monkeypatch):
    """The compiler options of each program that is jitted. They are not passed on to XLA."""
    requests, jit = [], jax.jit

    def record_options(function, compiler_options=None, **options):
        requests.extend([compiler_options] if "donate_argnums" in options else [])
        return jit(function, **options)

    monkeypatch.setattr(jax, "jit", record_options)
    monkeypatch.setattr(tracing, "_function_cache", type(tracing._function_cache)())
    return requests


def count_products(function, *shapes, platform="cuda"):
    """Count the matrix products in the lowered function, and those at full precision."""
    text = jax.jit(function).trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
    return text.count("stablehlo.dot_general"), text.count("[HIGHEST, HIGHEST]")


def count_products_of_program(program, platform="cuda"):
    shapes = map(tracing.get_shape_struct, program.jaxpr.in_avals)
    return count_products(program.copy_for_platform(None).flat_function, *shapes, platform=platform)


def compute_square(matrix):
    return matrix @ matrix


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_user_products_are_lowered_at_full_precision(mock_gpu, platform):
    compiled_job = CompiledJob(
        TrainingJob.from_arguments(ConstantAgent(), MatrixProduct(), KEY, Budget(steps=3))
    )
    assert count_products_of_program(compiled_job.programs[1], platform) == (1, 1)
    assert count_products_of_program(Program(compute_square, MATRIX), platform) == (1, 1)


def test_products_have_full_precision_inside_an_outer_jit():
    def train(key):
        return jc.train(ConstantAgent(), MatrixProduct(), key, steps=3).episode_return

    assert count_products(train, KEY) == (1, 1)
    assert count_products(lambda x: call_compiled(compute_square, x), MATRIX) == (1, 1)


def test_explicit_precision_is_respected(mock_gpu):
    with jax.default_matmul_precision("bfloat16"):
        assert count_products_of_program(Program(compute_square, MATRIX)) == (1, 0)


def test_precision_context_leaves_cpu_jaxpr_unchanged(on_the_cpu):
    assert str(Program(compute_square, MATRIX).jaxpr) == str(jax.make_jaxpr(compute_square)(MATRIX))


def test_user_products_are_accurate_on_the_default_device():
    agent, env = ConstantAgent(), MatrixProduct()
    errors = [
        jc.train(agent, env, KEY, episodes=1).episode_return,
        jc.sweep(agent, env, episodes=1)["episode_return"],
        np.abs(call_compiled(compute_square, MATRIX) - MATRIX.astype(np.float64) @ MATRIX),
    ]
    assert max(float(error.max()) for error in errors) < 2e-4  # TF32 gives about 1e-2.


def run_train_and_controller():
    @jc.component
    class Agent(ConstantAgent):  # A user's class, so that no earlier program is reused.
        pass

    jc.train(Agent(), jc.TMaze(), KEY, steps=3)
    jc.Controller(Agent(), jc.Spec(actions=2, states=2), KEY).reset(0)


def test_train_and_controller_disable_gpu_autotuning(mock_gpu, requested_options):
    run_train_and_controller()
    assert len(requested_options) >= 5
    for options in requested_options:
        assert options["xla_gpu_autotune_level"] == 0
        assert all(name.startswith("xla_gpu") for name in options)


def test_compiler_options_are_those_of_the_default_device(requested_options):
    run_train_and_controller()
    prefixes = {name[:7] for options in requested_options for name in options or ()}
    assert prefixes == {"cpu": {"xla_cpu"}, "gpu": {"xla_gpu"}}.get(jax.default_backend(), set())


def test_committed_argument_determines_the_platform(mock_gpu):
    on_cpu = jax.device_put(MATRIX, jax.devices("cpu")[0])
    assert (Program(compute_square, MATRIX).platform, Program(compute_square, on_cpu).platform) == (
        "gpu",
        "cpu",
    )


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() == "cpu", reason="only accelerators autotune")
def test_train_and_controller_are_reproducible_across_processes():
    code = """
        import hashlib, jax, numpy as np, jaxchaos as jc
        agent, key = jc.LeastSquaresQ(megabytes=4), jax.random.key(0)
        run = jc.train(agent, jc.CartPole(), key, steps=1000)
        controller, rng = jc.Controller.of(run, learn=True), np.random.default_rng(0)
        controller.reset(np.zeros(4))
        for _ in range(300):
            controller.step(rng.normal(size=4), 1.0, False, False)
        for leaf in jax.tree.leaves((run.agent_state, controller.run.agent_state)):
            print(hashlib.sha256(np.asarray(leaf).tobytes()).hexdigest())
    """
    first, second = (run_python(code, XLA_PYTHON_CLIENT_PREALLOCATE="false") for _ in range(2))
    assert first == second


@pytest.mark.slow
def test_worker_disables_gpu_preallocation_before_backend_initialization(tmp_path, monkeypatch):
    class PicklingExecutor(Executor):
        def submit(self, function, *args):
            (tmp_path / "job").write_bytes(pickle.dumps((function, args)))
            raise InterruptedError

    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    agent = jc.TabularQ(learning_rate=jnp.float32(0.5))  # Unpickling an array starts the backends.
    with pytest.raises(InterruptedError):
        jc.sweep(agent, jc.TMaze(), steps=3, executor=PicklingExecutor())
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ  # The caller's is unchanged.
    output = run_python(
        """
        import os, pathlib, pickle, sys, jax.extend.backend

        def record_setting():
            print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))

        # JAX calls each factory once, when it initialises its backends.
        jax.extend.backend.register_backend_factory("probe", record_setting, priority=-1)
        pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        jax.devices()
        """,
        tmp_path / "job",
        JAX_PLATFORMS="",
    )
    assert output == "false\n"
