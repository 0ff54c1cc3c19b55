"""Data and settings that the tests of `fit_model` share, so that they share compiled programs."""

import numpy as np
from scipy.integrate import solve_ivp

FIXED_SETTINGS = {
    "units": 32,
    "memory": 4,
    "gain": 0.0,
    "leak_rate": 1.0,
    "input_scale": 0.5,
    "bias_scale": 1.5,
    "penalty": 1e-10,
}


def simulate_logistic_map(row_count):
    """Return an orbit of the logistic map with rate 4, whose exponent is log(2)."""
    orbit = [0.3]
    for _ in range(row_count - 1):
        orbit.append(4 * orbit[-1] * (1 - orbit[-1]))
    return np.array(orbit)


def simulate_lorenz(row_count):
    """Return samples of the Lorenz attractor, 0.02 apart. Its largest exponent is 0.906."""

    def compute_rates(time, state):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    times = 20 + 0.02 * np.arange(row_count)
    options = {"method": "DOP853", "t_eval": times, "rtol": 1e-12, "atol": 1e-12}
    return solve_ivp(compute_rates, (0, times[-1]), [1, 1, 1], **options).y.T
