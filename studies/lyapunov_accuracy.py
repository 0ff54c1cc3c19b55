"""The largest exponent from `lyapunov_spectrum` in float32, against a float64 reference.

python -m studies.lyapunov_accuracy chaotic_attractors.json [names]

The file is dysts/data/chaotic_attractors.json of https://github.com/GilpinLab/dysts.
"""

import argparse
import json
import math
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxchaos as jc
from studies.chaotic_flows import FIELDS, USES_TIME
from studies.report import print_row

STEPS_PER_PERIOD = 100  # For `lyapunov_spectrum`.
ORBIT_COUNT, LYAPUNOV_TIMES = 16, 400  # For the reference, after a burn-in of a quarter as long.


def make_flow(name, entry):
    """Return the field as a function of (x, t), and its initial state."""
    x0, parameters = entry["initial_conditions"], SimpleNamespace(**entry["parameters"])
    if name in USES_TIME:
        x0, parameters.phase = x0[:-1], x0[-1] % (2 * math.pi)
    return lambda x, t: jnp.array(FIELDS[name](*x, t, parameters)), np.array(x0)


def compute_reference(field, x0, lyapunov_time, dt):
    """Return the largest exponent and its standard error over several orbits.

    This is independent of the package: RK4 steps of `dt`, and one tangent vector.
    """
    step_count = round(lyapunov_time / dt)

    def step(index, x):
        t = index * dt
        k1 = field(x, t)
        k2 = field(x + dt / 2 * k1, t + dt / 2)
        k3 = field(x + dt / 2 * k2, t + dt / 2)
        return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(x + dt * k3, t + dt))

    def run_interval(carry, start_index):
        x, tangent = jax.jvp(
            lambda x: lax.fori_loop(start_index, start_index + step_count, step, x), *carry
        )
        norm = jnp.linalg.norm(tangent)
        return ((x,), (tangent / norm,)), jnp.log(norm)

    def compute_exponent(tangent):
        start_indices = step_count * jnp.arange(LYAPUNOV_TIMES * 5 // 4)
        log_norms = lax.scan(run_interval, ((x0 + 1e-6 * tangent,), (tangent,)), start_indices)[1]
        return log_norms[-LYAPUNOV_TIMES:].mean() / (step_count * dt)

    with jax.enable_x64(True):
        tangents = np.random.default_rng(0).normal(size=(len(x0), ORBIT_COUNT))
        exponents = np.array(jax.jit(jax.vmap(compute_exponent, 1))(tangents))
    return exponents.mean(), exponents.std(ddof=1) / ORBIT_COUNT**0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("names", nargs="*", default=list(FIELDS))
    arguments = parser.parse_args()
    entries = json.loads(arguments.file.read_text(encoding="utf-8"))
    print_row(
        "Flow", "Published", "float64 reference", "`lyapunov_spectrum`", "Error", is_header=True
    )
    for name in arguments.names:
        entry = entries[name]
        field, x0 = make_flow(name, entry)
        published = entry["lyapunov_spectrum_estimated"][0]
        reference, standard_error = compute_reference(field, x0, 1 / published, 4 * entry["dt"])
        try:
            exponent = float(
                jc.lyapunov_spectrum(field, x0, dt=entry["period"] / STEPS_PER_PERIOD)[0]
            )
            result = f"{exponent:.3g}", f"{exponent / reference - 1:+.1%}"
        except ValueError as error:
            result = f"rejected: {error}", ""
        print_row(name, f"{published:.3g}", f"{reference:.3g} ± {standard_error:.1g}", *result)


if __name__ == "__main__":
    main()
