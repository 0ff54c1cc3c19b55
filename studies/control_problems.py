"""`lqr` on a drive, a setpoint, a moving reference, synchronisation, an angle and a delay."""

import jax.numpy as jnp

import jaxchaos as jc
from studies.report import parse_options, print_row

LORENZ_START = [[-15, 15], [-20, 20], [5, 45]]


def evaluate_duffing(x, u, t):
    return [x[1], x[0] - x[0] ** 3 - 0.3 * x[1] + 0.5 * jnp.cos(1.2 * t) + u[0]]


def evaluate_hover(x, u):
    return [x[1], u[0] - 9.81]


def evaluate_spring(x, u):
    return [x[1], u[0] - x[0] ** 3]


def evaluate_lorenz(x, u):
    return [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1] + u[0], x[0] * x[1] - 8 / 3 * x[2]]


def evaluate_lorenz_pair(x, u):
    return evaluate_lorenz(x[:3], [0]) + evaluate_lorenz(x[3:], u)


def evaluate_pendulum(x, u):
    return [x[1], u[0] - 9.8 * jnp.sin(x[0]) - 0.1 * x[1]]


def make_task(field, bounds, dt, start, **fields):
    return jc.FlowControl(field, jc.Box(*bounds), dt, start, **fields)


TASKS = {
    "Driven Duffing orbit": make_task(
        evaluate_duffing, (-0.2, 0.2), 0.2, [[-1, 1], [-0.5, 0.5]], drive_period=2 * jnp.pi / 1.2
    ),
    "Hover": make_task(evaluate_hover, (0, 20), 0.05, [[0, 2], [-1, 1]], setpoint=[1, 0]),
    "Tracked sine": make_task(
        evaluate_spring, (-5, 5), 0.05, [[-1, 1]] * 2, setpoint=lambda t: [jnp.sin(t), jnp.cos(t)]
    ),
    "Two Lorenz flows": make_task(
        evaluate_lorenz_pair, (-50, 50), 0.02, 2 * LORENZ_START, error=lambda x: x[:3] - x[3:]
    ),
    "Inverted pendulum": make_task(
        evaluate_pendulum, (-8, 8), 0.05, [[2.7, 3.6], [-0.5, 0.5]], near=[jnp.pi, 0], angles=(0,)
    ),
    "Lorenz with delay and noise": make_task(
        evaluate_lorenz, (-20, 20), 0.02, LORENZ_START, near=[8, 8, 27], delay=3, process_noise=0.1
    ),
}


def main():
    options = parse_options(__doc__, TASKS)
    print_row("Problem", "`window`", "`no_control`", "`lqr`", "`mean_force`", is_header=True)
    for name in options.parts:
        env = TASKS[name].prepare()
        baseline, metrics = (
            jc.evaluate_control(make_run(env), episodes=10 if options.quick else 100)
            for make_run in (jc.no_control, jc.lqr)
        )
        values = baseline.fraction_on_target, metrics.fraction_on_target, metrics.mean_force
        print_row(name, f"{env.window:.2g}", *(f"{value:.3f}" for value in values))


if __name__ == "__main__":
    main()
