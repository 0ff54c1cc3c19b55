"""`fit_model` with its defaults, on two measured benchmarks and on synthetic data of known answer.

python -m studies.identification_benchmarks --data DIRECTORY

The directory holds SNLS80mV.csv (Silverbox) and cascaded_tanks.csv, whose sources are given in
docs/results/identification.md. Without it, those two parts are skipped.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.signal import lfilter

import jaxchaos as jc
from studies.report import format_number, print_row

HISTORY_ROWS = 50  # Of a benchmark's test record. They are not scored.
SILVERBOX_TRAINING = slice(40_650, 105_712)
SILVERBOX_TESTS = {
    "multisine": slice(105_712, 127_400),
    "arrow": slice(100, 40_575),
    "arrow without extrapolation": slice(100, 32_100),
}
LORENZ_DT, LORENZ_EXPONENT, ERROR_THRESHOLD = 0.02, 0.906, 0.3
TEST_HISTORY_ROWS, BAND_STEP = 300, 10


def simulate_lorenz(row_count, seed):
    """Return a float64 trajectory on the attractor, from RK4 with four substeps per row."""

    def compute_rates(state):
        x, y, z = state
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    state, h, rows = np.random.default_rng(seed).normal(size=3), LORENZ_DT / 4, []
    for _ in range(4 * (row_count + 1000)):
        k1 = compute_rates(state)
        k2 = compute_rates(state + h / 2 * k1)
        k3 = compute_rates(state + h / 2 * k2)
        state = state + h / 6 * (k1 + 2 * k2 + 2 * k3 + compute_rates(state + h * k3))
        rows.append(state)
    return np.array(rows[4000::4])


def simulate_null_cases(row_count, seed):
    """Return the outputs and inputs of three systems that are not chaotic."""
    noise, inputs = np.random.default_rng(seed).normal(size=(2, row_count))
    return {
        "White noise": (noise, None),
        "Noisy sine": (np.sin(2 * np.pi * np.arange(row_count) / 37.3) + 0.1 * noise, None),
        "Driven linear system": (
            lfilter([0, 0.3, 0.2], [1, -1.5, 0.7], inputs) + 0.1 * noise,
            inputs,
        ),
    }


def compute_simulation_error(model, outputs, inputs):
    forecast = model.forecast(outputs[:HISTORY_ROWS], inputs=inputs)[:, 0]
    return np.sqrt(np.mean((forecast - outputs[HISTORY_ROWS:]) ** 2))


def compute_coverage(model, outputs, inputs):
    """Return the percentage of measurements that the 95% interval covers `BAND_STEP` rows ahead."""
    is_covered = []
    for end in range(TEST_HISTORY_ROWS, len(outputs) - BAND_STEP, BAND_STEP):
        rows = slice(end - TEST_HISTORY_ROWS, end + BAND_STEP)
        low, high = model.forecast_interval(
            outputs[rows][:-BAND_STEP], BAND_STEP, None if inputs is None else inputs[rows]
        )
        is_covered.append((low[-1] <= outputs[rows][-1]) & (outputs[rows][-1] <= high[-1]))
    return 100 * np.mean(is_covered)


def score_silverbox(seed, options):
    table = pd.read_csv(options.data / "SNLS80mV.csv")
    inputs, outputs = 1000 * table[["V1", "V2"]].to_numpy().T
    model = jc.fit_model(
        outputs[SILVERBOX_TRAINING],
        inputs[SILVERBOX_TRAINING],
        feedthrough=True,
        key=jax.random.key(seed),
    )
    for name, rows in SILVERBOX_TESTS.items():
        yield f"Silverbox, {name}: mV", compute_simulation_error(model, outputs[rows], inputs[rows])


def score_tanks(seed, options):
    table = pd.read_csv(options.data / "cascaded_tanks.csv")
    model = jc.fit_model(table.yEst, table.uEst, feedthrough=True, key=jax.random.key(seed))
    yield "Cascaded tanks: V", compute_simulation_error(model, table.yVal.array, table.uVal.array)


def score_lorenz(seed, options):
    horizon, row_count = round(25 / LORENZ_EXPONENT / LORENZ_DT), options.row_count
    series = simulate_lorenz(2 * row_count + horizon, seed)
    for precision in ["float32"] if options.quick else ["float32", "float64"]:
        with jax.enable_x64(precision == "float64"):
            model = jc.fit_model(series[:row_count], dt=LORENZ_DT, key=jax.random.key(seed))
            valid_rows = []
            for end in np.linspace(row_count + TEST_HISTORY_ROWS, 2 * row_count, 20).astype(int):
                forecast = model.forecast(series[end - TEST_HISTORY_ROWS : end], horizon)
                errors = (forecast - series[end : end + horizon]) / series.std(0)
                is_valid = np.sqrt(np.mean(errors**2, 1)) <= ERROR_THRESHOLD
                valid_rows.append(np.logical_and.accumulate(is_valid).sum())
            exponents = np.array(jc.lyapunov_spectrum(model))
        valid_time = np.mean(valid_rows) * LORENZ_DT * LORENZ_EXPONENT
        yield f"Lorenz, {precision}: valid Lyapunov times", valid_time
        for index, exponent in enumerate(exponents):
            yield f"Lorenz, {precision}: exponent {index + 1}", exponent


def score_null_cases(seed, options):
    row_count = options.row_count // 4
    for name, (outputs, inputs) in simulate_null_cases(5 * row_count, seed).items():
        training, test = (
            (outputs[rows], None if inputs is None else inputs[rows])
            for rows in (slice(row_count), slice(row_count, None))
        )
        model = jc.fit_model(*training, key=jax.random.key(seed))
        yield f"{name}: largest exponent per row", float(jc.lyapunov_spectrum(model, k=1)[0])
        ratio = model.validation_error / model.linear_validation_error
        yield f"{name}: validation error / linear model's", ratio
        yield f"{name}: coverage, %", compute_coverage(model, *test)


def score_band(seed, options):
    row_count = options.row_count
    series = simulate_lorenz(row_count * 3 // 2, seed)
    noise = series.std(0) * np.random.default_rng(seed).normal(size=series.shape)
    for name, outputs in {
        "Lorenz with 1% noise": series + 0.01 * noise,
        "Lorenz's x with 5% noise": (series + 0.05 * noise)[:, :1],
    }.items():
        model = jc.fit_model(outputs[:row_count], key=jax.random.key(seed))
        yield f"{name}: coverage, %", compute_coverage(model, outputs[row_count:], None)


MEASURED_PARTS = {"silverbox": score_silverbox, "tanks": score_tanks}
PARTS = MEASURED_PARTS | {"lorenz": score_lorenz, "null": score_null_cases, "band": score_band}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of the measured data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(8))
    parser.add_argument("--quick", action="store_true", help="use one seed and short data")
    parser.add_argument("--out", help="ignored, since this study has no figures")
    options = parser.parse_args()
    options.row_count = 2000 if options.quick else 10_000
    seeds = options.seeds[:1] if options.quick else options.seeds
    print_row("Task", "Median", "Minimum", "Maximum", is_header=True)
    for part in options.parts:
        if options.data or part not in MEASURED_PARTS:
            scores = pd.DataFrame([dict(PARTS[part](seed, options)) for seed in seeds])
            for title, values in scores.items():
                print_row(title, *map(format_number, values.agg(["median", "min", "max"])))


if __name__ == "__main__":
    main()
