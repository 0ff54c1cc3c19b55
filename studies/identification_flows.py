"""Forecasts and exponents from noisy samples of 20 chaotic flows, against a tuned reservoirpy.

python -m studies.identification_flows chaotic_attractors.json output_directory

The file is dysts/data/chaotic_attractors.json of https://github.com/GilpinLab/dysts. Data and
scores are cached per flow in the output directory, so an interrupted run resumes. Delete its
files NAME-SENSORS-SEED.json to repeat only the fits of jaxchaos.
"""

import argparse
import functools
import importlib
import json
import math
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

import jaxchaos as jc
from studies.chaotic_flows import FIELDS
from studies.lyapunov_accuracy import compute_reference, make_flow
from studies.report import print_row

# All autonomous flows but two. HenonHeiles is Hamiltonian, so it has no attractor. The training
# data of KawczynskiStrizhak would span only 9 Lyapunov times.
EXCLUDED_PREFIXES = ("HenonHeiles", "Kawczynski", "Duffing", "Forced", "Parametric", "Driven")
FLOW_NAMES = [name for name in FIELDS if not name.startswith(EXCLUDED_PREFIXES)]
SENSOR_SETS = {"all": slice(None), "first": slice(1)}

TRAINING_ROWS, HISTORY_ROWS, HISTORY_COUNT = 10_000, 400, 20
SAMPLES_PER_PERIOD, NOISE_LEVEL, ERROR_THRESHOLD = 40, 0.01, 0.3
BURN_IN_LYAPUNOV_TIMES, HORIZON_LYAPUNOV_TIMES = 30, 10
SEED_COUNT = 8
TUNING_SEED = SEED_COUNT  # Only the baseline's search uses this seed.
EXPONENT_TOLERANCE = 0.1

TRIAL_COUNT, BASELINE_UNITS, BASELINE_IN_DEGREE, WARMUP_ROWS = 50, 300, 9, 200
SEARCH_SPACE = {  # Log-uniform ranges. `sr` is the spectral radius, and `lr` the leak rate.
    "sr": (0.1, 2),
    "lr": (0.05, 1),
    "input_scaling": (0.03, 3),
    "bias_scaling": (0.1, 3),
    "ridge": (1e-9, 10),
}


class Problem(NamedTuple):
    """The data of one flow, sensor set and seed."""

    training: np.ndarray  # (TRAINING_ROWS, outputs), with noise.
    histories: np.ndarray  # (HISTORY_COUNT, HISTORY_ROWS, outputs), with noise.
    futures: np.ndarray  # (HISTORY_COUNT, horizon, outputs), without noise.
    scale: np.ndarray  # The standard deviation of each output.
    dt: float
    exponent: float  # The float64 reference.


def compute_window_layout(rows_per_lyapunov_time):
    """Return the rows of a forecast, and the rows between the starts of consecutive histories."""
    horizon = math.ceil(HORIZON_LYAPUNOV_TIMES * rows_per_lyapunov_time)
    return horizon, max(HISTORY_ROWS, math.ceil(2 * rows_per_lyapunov_time))


def sample_trajectories(name, entry, trajectory_count, row_count):
    """Return float64 trajectories of shape (trajectory_count, row_count, coordinates)."""
    field, x0 = make_flow(name, entry)
    dt = entry["period"] / SAMPLES_PER_PERIOD
    substep_count = math.ceil(dt / (4 * entry["dt"]))
    h = dt / substep_count

    def step_rk4(_, x):
        k1 = field(x, 0)
        k2 = field(x + h / 2 * k1, 0)
        k3 = field(x + h / 2 * k2, 0)
        return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + field(x + h * k3, 0))

    def advance_row(x, _):
        return lax.fori_loop(0, substep_count, step_rk4, x), x

    integrate = jax.jit(jax.vmap(lambda x: lax.scan(advance_row, x, length=row_count)[1]))
    perturbations = np.random.default_rng(0).normal(size=(trajectory_count, len(x0)))
    with jax.enable_x64(True):
        trajectories = np.array(integrate(x0 * (1 + 1e-4 * perturbations)))
    if not np.isfinite(trajectories).all():
        raise FloatingPointError(f"a trajectory of {name} diverged")
    return trajectories


def simulate_flow(name, entry):
    """Return one trajectory per seed, the sampling interval and the reference exponent."""
    lyapunov_time = 1 / entry["lyapunov_spectrum_estimated"][0]
    exponent, _ = compute_reference(*make_flow(name, entry), lyapunov_time, 4 * entry["dt"])
    dt = entry["period"] / SAMPLES_PER_PERIOD
    horizon, stride = compute_window_layout(1 / (exponent * dt))
    row_count = TRAINING_ROWS + HISTORY_COUNT * stride + HISTORY_ROWS + horizon
    burn_in = math.ceil(BURN_IN_LYAPUNOV_TIMES / (exponent * dt))
    trajectories = sample_trajectories(name, entry, SEED_COUNT + 1, burn_in + row_count)
    return {"trajectories": trajectories[:, burn_in:], "dt": dt, "exponent": exponent}


def add_noise(clean, seed):
    noise = np.random.default_rng(seed).normal(size=clean.shape)
    return clean + NOISE_LEVEL * clean.std(0) * noise


def load_problem(name, sensors, seed, entries, output_directory):
    """Return the `Problem` of a flow. Test windows follow the training rows on one trajectory."""
    path = output_directory / f"{name}.npz"
    if not path.exists():
        np.savez(path, **simulate_flow(name, entries[name]))
    with np.load(path) as data:
        clean, dt, exponent = data["trajectories"][seed], float(data["dt"]), float(data["exponent"])
    noisy, scale = add_noise(clean, seed), clean.std(0)
    columns = SENSOR_SETS[sensors]
    horizon, stride = compute_window_layout(1 / (exponent * dt))
    starts = TRAINING_ROWS + stride * np.arange(HISTORY_COUNT)[:, None]
    histories = noisy[starts + np.arange(HISTORY_ROWS), columns]
    futures = clean[starts + HISTORY_ROWS + np.arange(horizon), columns]
    return Problem(noisy[:TRAINING_ROWS, columns], histories, futures, scale[columns], dt, exponent)


def is_within_threshold(errors):
    """Return whether the RMS over the last axis of standardised errors is below the threshold."""
    return np.sqrt(np.mean(errors**2, -1)) <= ERROR_THRESHOLD


def compute_valid_time(problem, forecasts):
    """Return the mean over histories of the Lyapunov times until the error passes the threshold."""
    is_valid = is_within_threshold((forecasts - problem.futures) / problem.scale)
    valid_rows = np.logical_and.accumulate(is_valid, 1).sum(1)
    return float(valid_rows.mean() * problem.dt * problem.exponent)


def fit_reservoirpy(series, seed, units, bias_scaling, ridge, package="reservoirpy", **settings):
    """Return reservoirpy's reservoir and readout, fitted to the standardised `series`."""
    nodes, generators = (importlib.import_module(f"{package}.{x}") for x in ("nodes", "mat_gen"))
    reservoir = nodes.Reservoir(
        units,
        Win=generators.uniform,
        bias=generators.uniform(low=-bias_scaling, high=bias_scaling),
        input_connectivity=1.0,
        rc_connectivity=BASELINE_IN_DEGREE / units,
        seed=seed,
        **settings,
    )
    states = reservoir.run(series[:-1])
    return reservoir, nodes.Ridge(ridge).fit(states, series[1:], warmup=WARMUP_ROWS)


def run_reservoirpy(problem, seed, settings):
    """Fit reservoirpy's echo state network, and return its forecasts.

    reservoirpy forecasts one history at a time, so its weights are applied to all of them here.
    """
    mean, scale = problem.training.mean(0), problem.training.std(0)
    series = (problem.training - mean) / scale
    reservoir, readout = fit_reservoirpy(series, seed, BASELINE_UNITS, **settings)

    def advance_states(states, outputs):
        drive = reservoir.W @ states + reservoir.Win @ outputs.T + reservoir.bias[:, None]
        return states + reservoir.lr * (np.tanh(drive) - states)

    states = np.zeros((BASELINE_UNITS, HISTORY_COUNT))
    for outputs in (problem.histories.swapaxes(0, 1) - mean) / scale:
        states = advance_states(states, outputs)
    forecasts = np.full_like(problem.futures, np.nan)
    is_valid = np.ones(HISTORY_COUNT, bool)
    for row in range(forecasts.shape[1]):
        outputs = states.T @ readout.Wout + readout.bias
        forecasts[:, row] = mean + scale * outputs
        is_valid &= is_within_threshold(
            (forecasts[:, row] - problem.futures[:, row]) / problem.scale
        )
        if not is_valid.any():
            break
        states = advance_states(states, outputs)
    return forecasts


def tune_baseline(forecast, problem):
    """Return the settings with which `forecast(problem, seed, settings)` stays valid longest."""
    import optuna

    def score_trial(trial):
        settings = {
            name: trial.suggest_float(name, *bounds, log=True)
            for name, bounds in SEARCH_SPACE.items()
        }
        return compute_valid_time(problem, forecast(problem, TUNING_SEED, settings))

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(score_trial, TRIAL_COUNT)
    return study.best_params


def score_reservoirpy(get_problem):
    settings = tune_baseline(run_reservoirpy, get_problem(TUNING_SEED))
    valid_times = [
        compute_valid_time(problem, run_reservoirpy(problem, seed, settings))
        for seed, problem in enumerate(map(get_problem, range(SEED_COUNT)))
    ]
    return {"settings": settings, "valid_times": valid_times}


def score_jaxchaos(get_problem, seed):
    """Return the valid time of a default fit, and its largest exponent."""
    problem = get_problem(seed)
    model = jc.fit_model(problem.training, dt=problem.dt, key=jax.random.key(seed))
    forecasts = [model.forecast(history, problem.futures.shape[1]) for history in problem.histories]
    exponent = float(jc.lyapunov_spectrum(model, k=1)[0])
    return {"valid_time": compute_valid_time(problem, np.array(forecasts)), "exponent": exponent}


def compute_cached(path, compute, *args):
    if not path.exists():
        path.write_text(json.dumps(compute(*args)), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def print_comparison(sensors, entries, arguments):
    """Print the table of one sensor set, and the counts that summarise it."""
    titles = "Valid time", "reservoirpy", "Exponent", "Reference", "Error", "Seeds within 10%"
    print_row(f"Flow, from {sensors}", *titles, is_header=True)
    directory, rows = arguments.output_directory, []
    for name in arguments.flows:
        get_problem = functools.partial(
            load_problem, name, sensors, entries=entries, output_directory=directory
        )
        prefix, reference = f"{name}-{sensors}", get_problem(0).exponent
        baseline = compute_cached(
            directory / f"{prefix}-reservoirpy.json", score_reservoirpy, get_problem
        )
        scores = [
            compute_cached(directory / f"{prefix}-{seed}.json", score_jaxchaos, get_problem, seed)
            for seed in range(arguments.seeds)
        ]
        valid_time = np.median([score["valid_time"] for score in scores])
        baseline_time = np.median(baseline["valid_times"][: arguments.seeds])
        exponents = np.array([score["exponent"] for score in scores])
        errors = exponents / reference - 1
        rows.append((valid_time, baseline_time, np.median(errors)))
        print_row(
            name,
            f"{valid_time:.2f}",
            f"{baseline_time:.2f}",
            f"{np.median(exponents):.3g}",
            f"{reference:.3g}",
            f"{np.median(errors):+.0%}",
            np.sum(np.abs(errors) <= EXPONENT_TOLERANCE),
        )
    valid_times, baseline_times, errors = np.transpose(rows)
    print_row(
        "Median",
        f"{np.median(valid_times):.2f}",
        f"{np.median(baseline_times):.2f}",
        *[""] * 4,
    )
    longer_count = np.sum(valid_times > baseline_times)
    accurate_count = np.sum(np.abs(errors) <= EXPONENT_TOLERANCE)
    print(f"\nOf {len(rows)} flows, {longer_count} have a longer valid time than with reservoirpy,")
    print(f"and {accurate_count} have a median exponent within {EXPONENT_TOLERANCE:.0%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--flows", nargs="+", choices=FLOW_NAMES, default=FLOW_NAMES)
    parser.add_argument("--sensors", nargs="+", choices=SENSOR_SETS, default=list(SENSOR_SETS))
    parser.add_argument("--seeds", type=int, choices=range(1, SEED_COUNT + 1), default=SEED_COUNT)
    arguments = parser.parse_args()
    entries = json.loads(arguments.file.read_text(encoding="utf-8"))
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for sensors in arguments.sensors:
        print_comparison(sensors, entries, arguments)


if __name__ == "__main__":
    main()
