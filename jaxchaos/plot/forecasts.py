"""Plots of a fitted model against measured data: a forecast, and the attractor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas
from matplotlib.axes import Axes

from jaxchaos.core.components import check_integer, require_component, suggest_name
from jaxchaos.dynamics.identification.model import ReservoirModel
from jaxchaos.dynamics.identification.tables import read_trajectory
from jaxchaos.plot.legends import add_legend_below
from jaxchaos.plot.style import COLORS, ensure_axes, sanitize_label

_DEFAULT_FORECAST_STEPS = 200
_MAX_ATTRACTOR_ROWS, _MAX_ATTRACTOR_HISTORY = 5000, 500
_DELAY_AUTOCORRELATION = 1 - 1 / math.e
_MIN_SMOOTH_AUTOCORRELATION = 0.7  # At lag 1. Below this, consecutive points are not joined.


def compare_forecast(
    model: ReservoirModel,
    outputs: Any,
    inputs: Any = None,
    *,
    steps: int | None = None,
    column: int | str = 0,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot a forecast of the last rows of `outputs` and its prediction interval, over those rows.

    The forecast uses only the earlier rows of `outputs`. Time 0 is the last of them.

    Args:
        model: A model from `fit_model`.
        outputs: One measured trajectory: an array of shape (rows, outputs), or a DataFrame.
        inputs: Its inputs, with the same rows. None for a model without inputs.
        steps: The number of rows to forecast. With None, 200 or half of the rows if that is fewer.
        column: The index or name of the output to plot. Default: 0.
        level: The probability of the prediction interval. Default: 0.95.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        ValueError: If the data do not match the model, or `steps` leaves no history.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import numpy as np
        >>> import jaxchaos as jc
        >>> y = np.sin(np.arange(200) / 3)
        >>> model = jc.fit_model(y, units=0)
        >>> ax = jc.plot.compare_forecast(model, y)
        >>> [text.get_text() for text in ax.get_legend().texts]
        ['measured', 'forecast', '95% interval']
        >>> plt.close()
    """
    outputs, inputs = _read_data(model, outputs, inputs)
    index = _get_column_index("column", column, model.output_names)
    if steps is None:
        steps = min(_DEFAULT_FORECAST_STEPS, len(outputs) // 2)
    steps = check_integer("steps", steps, at_most=len(outputs) - 1)
    history = outputs[:-steps]
    center = model.forecast(history, steps, inputs)
    low, high = model.forecast_interval(history, steps, inputs, level=level)
    measured = outputs[-(steps + steps // 4 + 1) :, index]
    times = model.dt * np.arange(steps + 1 - len(measured), steps + 1)

    ax = ensure_axes(ax, (6.4, 3.0))
    handles: list[Any] = ax.plot(times, measured, color="black", linewidth=1)
    handles += ax.plot(times[-steps:], center[:, index], "--", color=COLORS[1], linewidth=1.4)
    band = times[-steps:], low[:, index], high[:, index]
    handles.append(ax.fill_between(*band, color=COLORS[1], alpha=0.2, linewidth=0))
    ax.axvline(0, color="0.4", linestyle=":", linewidth=1)
    ax.margins(x=0)
    ax.set(
        xlabel="lead time" + " (steps)" * (model.dt == 1),
        ylabel=sanitize_label(model.output_names[index]),
    )
    add_legend_below(ax, handles, ["measured", "forecast", f"{100 * level:g}% interval"])
    return ax


def compare_attractor(
    model: ReservoirModel,
    outputs: Any,
    inputs: Any = None,
    *,
    columns: Sequence[int | str] | None = None,
    delay: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a free run of the model over the measured trajectory, in a plane of two outputs.

    Both span the last 5,000 rows at most, and the model receives the logged inputs. One output is
    plotted against its own past, which is a delay embedding.

    Args:
        model: A model from `fit_model`.
        outputs: One measured trajectory: an array of shape (rows, outputs), or a DataFrame.
        inputs: Its inputs, with the same rows. None for a model without inputs.
        columns: The indices or names of one or two outputs. With None, the first two.
        delay: The delay in rows, for one column. With None, it is the first lag at which the
            autocorrelation falls below 1 - 1/e.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        ValueError: If the data do not match the model, or `delay` is given for two columns.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import numpy as np
        >>> import jaxchaos as jc
        >>> y = np.sin(np.arange(200) / 3)
        >>> model = jc.fit_model(y, units=0)
        >>> jc.plot.compare_attractor(model, y, delay=5).get_ylabel()
        'y0(t)'
        >>> plt.close()
    """
    outputs, inputs = _read_data(model, outputs, inputs)
    indices = _get_column_indices(columns, model.output_names)
    if delay is not None and len(indices) == 2:
        raise ValueError(f"delay={delay} applies to one output: pass columns with one name")
    history_rows = min(_MAX_ATTRACTOR_HISTORY, len(outputs) // 2)
    steps = min(_MAX_ATTRACTOR_ROWS, len(outputs) - history_rows)
    free_run = np.asarray(model.forecast(outputs[:-steps], steps, inputs))
    trajectories = [x[-steps:, indices] for x in (outputs, free_run)]
    autocorrelation = _compute_autocorrelation(trajectories[0][:, 0])
    labels = [model.output_names[index] for index in indices]
    if len(indices) == 1:
        if delay is None:
            delay = max(int(np.argmax(autocorrelation < _DELAY_AUTOCORRELATION)), 1)
        delay = check_integer("delay", delay, at_most=steps - 1)
        trajectories = [np.hstack([x[:-delay], x[delay:]]) for x in trajectories]
        labels = [f"{labels[0]}(t \N{MINUS SIGN} {delay * model.dt:.4g})", f"{labels[0]}(t)"]

    ax = ensure_axes(ax, (4.8, 4.4))
    style = "-" if autocorrelation[1] > _MIN_SMOOTH_AUTOCORRELATION else "."
    width = np.interp(steps, [500, _MAX_ATTRACTOR_ROWS], [1, 0.3])  # Long runs overlap themselves.
    lines = ax.plot(*trajectories[0].T, style, color="0.7", linewidth=2.5 * width, markersize=4)
    lines += ax.plot(*trajectories[1].T, style, color=COLORS[1], linewidth=width, markersize=1.5)
    ax.set(xlabel=sanitize_label(labels[0]), ylabel=sanitize_label(labels[1]))
    add_legend_below(ax, lines, ["measured", "model, free run"])
    return ax


def _read_data(model: ReservoirModel, outputs: Any, inputs: Any) -> tuple[np.ndarray, Any]:
    """Return the outputs and inputs as arrays, from the first row with a measurement.

    A gap in the inputs holds their last value.
    """
    require_component("model", model, ReservoirModel)
    outputs = read_trajectory("outputs", outputs, model.output_names)
    measured_rows = np.flatnonzero(~np.isnan(outputs).all(1))
    if len(measured_rows) < 4:
        raise ValueError(f"outputs must have at least 4 measured rows, not {len(measured_rows)}")
    rows = slice(measured_rows[0], None)
    if inputs is None:
        return outputs[rows], None
    inputs = read_trajectory("inputs", inputs, model.input_names)
    if len(inputs) != len(outputs):
        raise ValueError(f"inputs must have the {len(outputs)} rows of outputs, not {len(inputs)}")
    return outputs[rows], pandas.DataFrame(inputs).ffill().bfill().to_numpy()[rows]


def _get_column_index(argument: str, column: int | str, names: Sequence[str]) -> int:
    if not isinstance(column, str):
        return check_integer(argument, column, 0, len(names) - 1)
    if column not in names:
        raise ValueError(f"{argument} cannot be {column!r}: {suggest_name(column, names)}")
    return names.index(column)


def _get_column_indices(columns: Sequence[int | str] | None, names: Sequence[str]) -> list[int]:
    if columns is None:
        return list(range(min(len(names), 2)))
    if isinstance(columns, int | str):
        columns = [columns]
    if len(columns) not in (1, 2):
        raise ValueError(f"columns must have one or two outputs, not {columns!r}")
    return [_get_column_index("columns", column, names) for column in columns]


def _compute_autocorrelation(series: np.ndarray) -> np.ndarray:
    """Return the autocorrelation at each lag from 0. Gaps count as the mean."""
    deviations = (pandas.Series(series) - pandas.Series(series).mean()).fillna(0).to_numpy()
    covariances = np.correlate(deviations, deviations, "full")[len(series) - 1 :]
    return covariances / (covariances[0] or 1)
