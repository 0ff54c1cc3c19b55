"""Vector fields and tasks that several test files use, so that they share compiled programs."""

import functools

import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import jaxchaos as jc

UNIT_FORCE = jc.Box(-1, 1)
LORENZ_FIXED_POINT = [72**0.5, 72**0.5, 27]


def evaluate_lorenz(x, u):
    return [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1] + u[0], x[0] * x[1] - 8 / 3 * x[2]]


def evaluate_rossler(x, u=(0,), a=0.2, scale=1.0):
    x = x / scale
    return scale * jnp.array([-x[1] - x[2], x[0] + a * x[1] + u[0], 0.2 + x[2] * (x[0] - 5.7)])


def make_lorenz_task(dt, **fields):
    start = [[-15, 15], [-20, 20], [5, 45]]
    return jc.FlowControl(evaluate_lorenz, jc.Box(-5, 5), dt, start, **fields)


def make_rossler_task(a=0.2, scale=1.0, **fields):
    start = scale * np.array([[-8, 8], [-8, 8], [0, 1]])
    fields |= {"period": 1, "parameters": {"a": a, "scale": scale}}
    return jc.FlowControl(evaluate_rossler, jc.Box(-0.5, 0.5), 0.2, start, **fields)


@functools.cache
def get_prepared_rossler_task():
    """Return the task with its orbit precomputed, so that no later program contains the search."""
    return make_rossler_task().prepare()


def integrate_with_scipy(field, x, duration, **options):
    options = {"rtol": 1e-8, "atol": 1e-9} | options
    return solve_ivp(lambda _, x: field(x), (0, duration), x, **options).y[:, -1]
