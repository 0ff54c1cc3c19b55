"""`jaxchaos fit`: fit a model to a log, and report its error and its Lyapunov exponents."""

import argparse
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from pandas import DataFrame

import jaxchaos
from jaxchaos.cli.logs.reader import Log, LogFormat, read_log
from jaxchaos.cli.outputs import OutputDirectory
from jaxchaos.core.components.validation import check_integer, check_number
from jaxchaos.dynamics.identification.model import ReservoirModel
from jaxchaos.plot import forecasts

_MODEL_FILE, _FIGURE_FILE = "model.npz", "forecast.png"
_MAX_EXPONENTS, _MAX_PANELS, _MAX_PLOTTED_ROWS = 32, 6, 10_000
_FORECAST_STEP_RANGE = (20, 500)
_FORECAST_LYAPUNOV_TIMES = 8


def fit_log(options: argparse.Namespace) -> Iterator[str]:
    """Fit, save and plot the model, and yield each line of output when it is available."""
    exponent_count = check_integer("--exponents", options.exponents, 0, _MAX_EXPONENTS)
    seed = check_integer("--seed", options.seed, 0, 2**31 - 1)
    dt = 1.0 if options.dt is None else check_number("--dt", options.dt, {"above": 0})
    output = _open_output_directory(options.out or _get_default_directory(options.log))
    log_format = LogFormat(options.decimal, options.date_order, options.missing)
    log = read_log(options.log, options.outputs + options.inputs, options.time, log_format)
    dt, time_unit = log.dt or dt, _get_time_unit(log, options)
    for note in log.notes:
        print("jaxchaos:", note, file=sys.stderr)
    yield _describe_log(log, dt, time_unit)

    outputs = log.values[options.outputs]
    inputs = log.values[options.inputs] if options.inputs else None
    try:
        model = jaxchaos.fit_model(
            outputs, inputs, dt, options.feedthrough, key=jax.random.key(seed)
        )
    except ValueError as error:
        raise ValueError(f"{options.log}: {error}") from None
    output.write_file(_MODEL_FILE, lambda path: jaxchaos.save_model(model, path))
    yield from _describe_model(model)
    exponents = np.empty(0)
    if exponent_count := min(exponent_count, model.initial_states.shape[1]):
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always", RuntimeWarning)
            exponents = np.asarray(jaxchaos.lyapunov_spectrum(model, k=exponent_count))
        yield _describe_exponents(model, exponents, time_unit)
        yield from (f"Warning: {warning.message}." for warning in caught_warnings)

    figure = plot_model(model, outputs, inputs, _select_forecast_steps(model, exponents), time_unit)
    output.write_file(_FIGURE_FILE, lambda path: figure.savefig(path, format="png", dpi=150))
    yield f"Wrote {', '.join(output.written_names)} to {output.path}."


def _get_default_directory(log_path: Path) -> Path:
    return log_path.parent / f"{log_path.stem}-model"


def _open_output_directory(path: Path) -> OutputDirectory:
    if path.suffix.lower() in (".npz", ".png"):
        raise ValueError(
            f"--out names a directory for {_MODEL_FILE} and {_FIGURE_FILE}, not the file {path}"
        )
    output = OutputDirectory(path, [_MODEL_FILE, _FIGURE_FILE], store_name="")
    output.check_writable()
    return output


def _get_time_unit(log: Log, options: argparse.Namespace) -> str:
    if log.has_timestamps:
        return "second"
    if options.time is not None:
        return f"unit of {options.time!r}"
    return "row" if options.dt is None else "unit of time"


def _describe_log(log: Log, dt: float, time_unit: str) -> str:
    row_count, gap_count = len(log.values), log.values.isna().any(axis=1).sum()
    interval = {"row": "", "second": f" at dt = {dt:g} s"}.get(time_unit, f" at dt = {dt:g}")
    gaps = f", of which {gap_count:,} have missing values" if gap_count else ""
    return f"Read {row_count:,} rows{interval}{gaps}."


def _describe_model(model: ReservoirModel) -> Iterator[str]:
    if units := model.settings["units"]:
        yield f"Model: a reservoir of {units:,} units."
    else:
        yield "Model: linear, because a reservoir was not significantly better."
    yield (
        f"Validation error: {model.validation_error:.3g} (linear model: "
        f"{model.linear_validation_error:.3g}, constant mean: 1), in standard deviations, over a "
        f"horizon of {model.validation_steps:,} rows."
    )


def _describe_exponents(model: ReservoirModel, exponents: np.ndarray, time_unit: str) -> str:
    condition = ", conditional on the logged inputs" if model.input_names else ""
    values = ", ".join(f"{exponent:.3g}" for exponent in exponents)
    return f"Lyapunov exponents per {time_unit}{condition}: {values}"


def _select_forecast_steps(model: ReservoirModel, exponents: np.ndarray) -> int | None:
    """Return a horizon that shows the loss of predictability, or None for the plot's default."""
    if not (len(exponents) and exponents[0] > 0):
        return None
    steps = _FORECAST_LYAPUNOV_TIMES / (exponents[0] * model.dt)
    return math.ceil(np.clip(steps, *_FORECAST_STEP_RANGE))


def plot_model(
    model: ReservoirModel,
    outputs: DataFrame,
    inputs: DataFrame | None,
    steps: int | None,
    time_unit: str,
) -> Figure:
    """Plot a forecast of the end of the log for each output, beside the attractor."""
    end = np.flatnonzero(outputs.notna().any(axis=1))[-1] + 1
    rows = slice(max(end - _MAX_PLOTTED_ROWS, 0), end)
    outputs, inputs = outputs.iloc[rows], None if inputs is None else inputs.iloc[rows]
    steps = steps and min(steps, len(outputs) // 2)
    panel_count = min(outputs.shape[1], _MAX_PANELS)
    figure = Figure((12, max(4.4, 1.6 * panel_count)), layout="constrained")
    grid = figure.add_gridspec(panel_count, 2, width_ratios=[1.8, 1])
    axes = [figure.add_subplot(grid[index, 0]) for index in range(panel_count)]
    for index, ax in enumerate(axes):
        forecasts.compare_forecast(model, outputs, inputs, steps=steps, column=index, ax=ax)
    for ax in axes[:-1]:
        ax.legend_ = None
        ax.set_xlabel("")
        ax.tick_params(labelbottom=False)
    if time_unit == "second":
        axes[-1].set_xlabel("lead time (s)")
    figure.align_ylabels(axes)
    omitted = f" ({panel_count} of {outputs.shape[1]} outputs)" * (panel_count < outputs.shape[1])
    axes[0].set_title(f"Forecast of the end of the log{omitted}", fontsize="medium")
    ax = forecasts.compare_attractor(model, outputs, inputs, ax=figure.add_subplot(grid[:3, 1]))
    ax.set_title("Response to the inputs" if model.input_names else "Attractor", fontsize="medium")
    return figure
