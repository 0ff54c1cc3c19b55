"""Minimal agents, tasks and utility functions shared by the test files."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxchaos as jc
from jaxchaos.backend.platforms import COMPILER_OPTIONS

KEY = jax.random.key(0)


@jc.component
class ConstantAgent(jc.Agent):
    """Always selects `action`. Its state counts the steps at which `now.learn` is True."""

    action: int = 1

    def init(self, weights, spec):
        return jnp.int32(0)

    def step(self, weights, state, now, draws):
        return state + now.learn, jnp.int32(self.action), jnp.bool(True)


def record_steps(agent, env, steps=100, **functions):
    """Train and record `functions` per step: with `steps` <= 100, each window is one step."""
    return jc.train(agent, env, KEY, steps=steps, record=functions)


def start_python(code, *args, start_new_session=False, **environment):
    """Start a subprocess that imports these helpers and the same jaxchaos as this process."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    paths = [Path(__file__).parent, Path(jc.__file__).parents[1], os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        command, env=os.environ | environment, start_new_session=start_new_session, **pipes
    )


def run_python(code, *args, **environment):
    """Run `code` in a subprocess, assert that it exits with status 0, and return its stdout."""
    process = start_python(code, *args, **environment)
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return stdout


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)


def assert_same_results(actual, expected):
    assert set(actual.data_vars) == set(expected.data_vars)
    for name in actual.data_vars:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def get_type_name(value):
    return type(value).__name__


def skip_llvm_optimization():
    """Return a context in which jaxchaos compiles CPU programs without LLVM's optimisations.

    It shortens compilation, but results may round differently and the executables stay cached.
    Use it only for programs that no test compares bitwise with an optimised program.
    """
    return mock.patch.dict(COMPILER_OPTIONS["cpu"], xla_backend_optimization_level=0)


def compile_unoptimized(function):
    """Return `jax.jit(function)` with the compiler options of `skip_llvm_optimization`."""
    with skip_llvm_optimization():
        return jax.jit(function, compiler_options=dict(COMPILER_OPTIONS["cpu"]))


@jc.component
class Lorenz(jc.Task):
    """A user-defined Lorenz task: RK4 integration in a `fori_loop`, and a smooth reward."""

    rho: float = 28.0
    force: float = 3.0

    @property
    def spec(self):
        return jc.Spec(actions=3, features=3, max_steps=150, reset_draws=3, step_draws=1)

    def reset(self, draws):
        return 10 + draws

    def observe(self, state):
        return state / 20

    def step(self, state, action, draws):
        control = self.force * (action - 1) + 0.01 * jc.normal(draws)[0]

        def compute_derivative(point):
            x, y, z = point
            return jnp.array([10 * (y - x), x * (self.rho - z) - y + control, x * y - 8 / 3 * z])

        def step_rk4(_, point, dt=0.025):
            k1 = compute_derivative(point)
            k2 = compute_derivative(point + dt / 2 * k1)
            k3 = compute_derivative(point + dt / 2 * k2)
            return point + dt / 6 * (k1 + 2 * k2 + 2 * k3 + compute_derivative(point + dt * k3))

        state = jax.lax.fori_loop(0, 4, step_rk4, state)
        reward = jnp.exp(-0.01 * jnp.sum((state - jnp.array([8.5, 8.5, 27.0])) ** 2))
        return state, reward - 0.01 * control**2, state[0] < -16

    def signals(self, state):
        return {"x": state}


@jc.component
class PointMass(jc.Task):
    """A point in the plane that the action displaces. `action_limit` bounds its first component."""

    action_limit: float = 1.0

    @property
    def spec(self):
        box = jc.Box([-self.action_limit, 0], [self.action_limit, 0.5])
        return jc.Spec(box, features=2, max_steps=5, reset_draws=2)

    def reset(self, draws):
        return draws

    def step(self, state, action, draws):
        return state + action, action.sum(), False


@jc.component
class ConstantForceAgent(jc.Agent):
    """Selects the continuous action `magnitude`, plus Gaussian noise of deviation `noise`."""

    magnitude: float = 3.0
    noise: float = 0.0

    def draws(self, spec):
        return len(spec.actions)

    def init(self, weights, spec):
        return jnp.zeros(len(spec.actions))

    def step(self, weights, state, now, draws):
        action = self.magnitude + self.noise * jc.normal(draws)
        return action, action, True


@contextlib.contextmanager
def record_compilations():
    """Yield a list that receives one event name per XLA compilation."""
    events = []

    def record_event(name, *_, **__):
        events.extend([name] * ("backend_compile" in name))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
