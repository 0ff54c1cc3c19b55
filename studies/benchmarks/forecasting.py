"""Time fitting and forecasting against reservoirpy and openreservoircomputing, at equal size.

pip install reservoirpy openreservoircomputing
python -m studies.benchmarks.forecasting

The data are those of `studies.identification_flows` for the Lorenz system. Every library fits with
fixed settings, which were selected on another seed, in a process of its own. `--parts tuning`
repeats the searches for the peers' settings, which needs optuna.
"""

import argparse
import functools
import importlib
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax import lax

import jaxchaos as jc
from studies import identification_flows as flows
from studies.benchmarks.timing import get_peak_megabytes, run_in_new_process, time_call
from studies.report import format_number, print_row

LORENZ = {
    "parameters": {"sigma": 10, "rho": 28, "beta": 2.667},
    "initial_conditions": [-9.8, -15.0, 20.5],
    "period": 1.5,
    "dt": 3e-4,
    "lyapunov_spectrum_estimated": [0.905],
}
UNIT_COUNTS, ROW_COUNTS = (300, 2000), (10**4, 10**5, 10**6)
WARM_RUN_COUNT = 2
RESERVOIRPY_SETTINGS = dict(zip(flows.SEARCH_SPACE, [0.61, 0.33, 0.27, 0.59, 2.6e-8], strict=True))
ORC_SETTINGS = dict(zip(flows.SEARCH_SPACE, [0.8, 0.36, 0.28, 0.81, 7.1e-7], strict=True))


# Each function fits a standardised series, and returns `forecast(history, steps)`.
def fit_jaxchaos(series, seed, units, settings):
    model = jc.fit_model(series, key=jax.random.key(seed), **settings | {"units": units})
    return jax.block_until_ready(model).forecast


def fit_reservoirpy(series, seed, units, settings):
    reservoir, readout = flows.fit_reservoirpy(series, seed, units, **settings)

    def forecast(history, steps):
        reservoir.reset()
        outputs = [readout(reservoir.run(history)[-1])]
        for _ in range(steps - 1):
            outputs.append(readout(reservoir(outputs[-1])))
        return np.array(outputs)

    return forecast


def fit_reservoirpy_jax(series, seed, units, settings):
    reservoir, readout = flows.fit_reservoirpy(
        series, seed, units, package="reservoirpy.jax", **settings
    )
    weights = reservoir.W, reservoir.Win, reservoir.bias, reservoir.lr, readout.Wout, readout.bias
    return functools.partial(run_echo_state_network, jax.block_until_ready(weights))


@functools.partial(jax.jit, static_argnums=2)
def run_echo_state_network(weights, history, steps):
    """Run reservoirpy's equations in one compiled loop, which is faster than calling its nodes."""
    recurrent_weights, input_weights, bias, leak_rate, readout, readout_bias = weights

    def advance_state(state, output):
        drive = recurrent_weights @ state + input_weights @ output + bias
        return state + leak_rate * (jax.numpy.tanh(drive) - state), output

    def advance_free_run(state, _):
        return advance_state(state, state @ readout + readout_bias)

    state, _ = lax.scan(advance_state, 0 * bias, history)
    return lax.scan(advance_free_run, state, length=steps)[1]


def fit_orc(series, seed, units, settings):
    from orc.forecaster import ESNForecaster, train_ESNForecaster

    model = ESNForecaster(
        series.shape[1],
        units,
        leak_rate=settings["lr"],
        bias=settings["bias_scaling"],
        embedding_scaling=settings["input_scaling"],
        Wr_density=flows.BASELINE_IN_DEGREE / units,
        Wr_spectral_radius=settings["sr"],
        seed=seed,
    )
    model, _ = train_ESNForecaster(model, series, spinup=flows.WARMUP_ROWS, beta=settings["ridge"])
    jax.block_until_ready(model)
    return lambda history, steps: model.forecast_from_IC(steps, history)


# The fit function, whether JAX uses float64, and the module to import before timing.
LIBRARIES = {
    "jaxchaos": (fit_jaxchaos, False, "jaxchaos.dynamics.identification.fitting"),
    "reservoirpy": (fit_reservoirpy, False, "reservoirpy.nodes"),
    "reservoirpy.jax": (fit_reservoirpy_jax, True, "reservoirpy.jax.nodes"),
    "openreservoircomputing": (fit_orc, True, "orc.forecaster"),
}


def standardize_problem(problem):
    mean, scale = problem.training.mean(0), problem.training.std(0)
    arrays = [(x - mean) / scale for x in (problem.training, problem.histories, problem.futures)]
    return flows.Problem(*arrays, problem.scale / scale, problem.dt, problem.exponent)


def compute_forecasts(forecast, problem):
    return np.array([forecast(history, problem.futures.shape[1]) for history in problem.histories])


def time_library(name, units, settings, problems):
    """Return, for each problem, the seconds to fit, the seconds to forecast and the valid time."""
    fit, uses_float64, module_name = LIBRARIES[name]
    jax.config.update("jax_enable_x64", uses_float64)
    importlib.import_module(module_name)
    rows = []
    for seed, problem in enumerate(problems):
        fit_seconds, forecast = time_call(
            functools.partial(fit, problem.training, seed, units, settings)
        )
        forecast_seconds, forecasts = time_call(
            functools.partial(compute_forecasts, forecast, problem)
        )
        valid_time = flows.compute_valid_time(problem, forecasts)
        rows.append((fit_seconds, forecast_seconds, valid_time))
    return np.array(rows)


def compare_libraries(get_problem):
    training = get_problem(flows.TUNING_SEED).training
    settings = {
        "jaxchaos": jc.fit_model(training, units=flows.BASELINE_UNITS).settings,
        "reservoirpy": RESERVOIRPY_SETTINGS,
        "reservoirpy.jax": RESERVOIRPY_SETTINGS,
        "openreservoircomputing": ORC_SETTINGS,
    }
    problems = [get_problem(seed) for seed in range(1 + WARM_RUN_COUNT)]
    titles = "Fit, cold", "Fit, warm", "Forecasts, cold", "Forecasts, warm"
    print_row("Library", "Units", *(f"{x} (s)" for x in titles), "Valid time", is_header=True)
    for units in UNIT_COUNTS:
        for name in LIBRARIES:
            rows = run_in_new_process(time_library, name, units, settings[name], problems)
            cold, warm = rows[0], rows[1:].min(0)
            seconds = cold[0], warm[0], cold[1], warm[1]
            valid_time = f"{rows[:, 2].mean():.2f}"
            print_row(name, f"{units:,}", *(format_number(x, 2) for x in seconds), valid_time)


def time_default_fit(series):
    """Return the seconds and the peak memory of a default fit, and its validation error."""
    fit_model = jc.fit_model  # This imports its module.
    seconds, model = time_call(lambda: fit_model(series))
    return seconds, get_peak_megabytes(), model.validation_error


def time_default_fits(_):
    series = flows.add_noise(flows.sample_trajectories("Lorenz", LORENZ, 1, ROW_COUNTS[-1])[0], 0)
    print_row("Rows", "Default fit, cold (s)", "Peak MB", "Validation error", is_header=True)
    for row_count in ROW_COUNTS:
        results = run_in_new_process(time_default_fit, series[:row_count])
        print_row(f"{row_count:,}", *map(format_number, results))


def tune_peers(get_problem):
    def run_orc(problem, seed, settings):
        forecast = fit_orc(problem.training, seed, flows.BASELINE_UNITS, settings)
        return compute_forecasts(forecast, problem)

    problem = get_problem(flows.TUNING_SEED)
    print("reservoirpy:", flows.tune_baseline(flows.run_reservoirpy, problem))
    with jax.enable_x64(True):
        print("openreservoircomputing:", flows.tune_baseline(run_orc, problem))


PARTS = {"peers": compare_libraries, "rows": time_default_fits, "tuning": tune_peers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["peers", "rows"])
    part_names = parser.parse_args().parts
    with tempfile.TemporaryDirectory() as directory:

        def get_problem(seed):
            problem = flows.load_problem("Lorenz", "all", seed, {"Lorenz": LORENZ}, Path(directory))
            return standardize_problem(problem)

        for name in part_names:
            PARTS[name](get_problem)


if __name__ == "__main__":
    main()
