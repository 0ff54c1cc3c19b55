"""`fit_model`: from measured time series to a validated `ReservoirModel`."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxchaos.backend.blas import limit_blas_threads
from jaxchaos.backend.leaves import is_concrete, is_key
from jaxchaos.backend.tracing import is_staging
from jaxchaos.core.components import check_integer
from jaxchaos.core.components.validation import check_number
from jaxchaos.core.resources import require_memory
from jaxchaos.dynamics.identification import scoring
from jaxchaos.dynamics.identification.dataset import FOLD_COUNT, compute_range
from jaxchaos.dynamics.identification.intervals import compute_error_quantiles
from jaxchaos.dynamics.identification.model import ReservoirModel
from jaxchaos.dynamics.identification.outliers import compute_spike_heights
from jaxchaos.dynamics.identification.predictor import UnitSettings, sample_weights
from jaxchaos.dynamics.identification.preparation import Log, read_log, remove_spikes
from jaxchaos.dynamics.identification.reference import ReferenceData
from jaxchaos.dynamics.identification.search import SEARCH_UNITS
from jaxchaos.dynamics.identification.selection import select_model
from jaxchaos.dynamics.identification.trials import Selection
from jaxchaos.learning.normalization import Standardizer
from jaxchaos.reservoirs.wirings import MAX_UNITS

_DEFAULT_UNITS = 1024
_MAX_MEMORY = 256
_GRAM_COPIES = 22  # At most this many Gram matrices exist at once.
_MIN_SPIKE_LIMIT = 0.5
_SETTING_LIMITS = {
    "gain": {"at least": 0},
    "leak_rate": {"above": 0, "at most": 1},
    "input_scale": {"at least": 0},
    "input_ratio": {"above": 0},
    "bias_scale": {"at least": 0},
}

Setting = float | tuple[float, ...] | None


def fit_model(
    outputs: Any,
    inputs: Any = None,
    dt: float = 1.0,
    feedthrough: bool = False,
    *,
    key: Array | None = None,
    units: int | None = None,
    memory: int | None = None,
    gain: Setting = None,
    leak_rate: Setting = None,
    input_scale: Setting = None,
    input_ratio: Setting = None,
    bias_scale: Setting = None,
    penalty: float | None = None,
    prefilter: int | None = None,
) -> ReservoirModel:
    """Fit a model of a system to its measured outputs and inputs.

    The model is a linear ARX model plus a leaky echo state network, with one ridge readout:

        r += leak_rate * (tanh(gain * W r + input_scale * W_in (y[t], u[t - delay]) + b) - r)
        y[t + 1] = y[t] + readout @ (y[t], y[t - 1], ..., u[t], u[t - 1], ..., r, 1)

    Each setting that is None is selected by the multi-step error on held-out rows, and
    `model.settings` has the result. Unless `penalty` is given, the model is linear if the reservoir
    is not significantly better. The five settings from `gain` on also take a tuple, which divides
    the units into equal groups with one value each.

    Args:
        outputs: An array of shape (rows,) or (rows, outputs), a DataFrame or a Series, or a list of
            them for several trajectories. Rows are evenly spaced in time, and NaN marks a gap.
            Isolated outliers are treated as gaps. It needs 100 to 10,000,000 rows in total.
        inputs: The inputs, in the same form and with the same rows. `inputs[t]` is applied after
            `outputs[t]` is measured. None for a system without inputs.
        dt: The time between rows, which sets the unit of the exponents. Default: 1.0.
        feedthrough: Whether `outputs[t]` may depend on `inputs[t]`. On a closed-loop log, that
            would let the model learn the inverse of the controller. Default: False.
        key: The PRNG key of the reservoir's weights. None uses `jax.random.key(0)`.
        units: The size of the reservoir, up to 10,000. None gives 1,024, and 0 a linear model.
        memory: The rows of outputs, and of inputs after their delay, that the readout receives
            directly, up to 256.
        gain: The spectral radius of the recurrent weights.
        leak_rate: The rate at which a unit follows its drive, above 0 and at most 1.
        input_scale: The root mean square of the drive from the standardised signals.
        input_ratio: Multiplies the drive from `inputs`, and divides that from `outputs`.
        bias_scale: The biases `b` are uniform within this of zero.
        penalty: The ridge penalty, relative to the mean squared error.
        prefilter: The regression is on sums of this many consecutive rows, which weights slow
            errors more. It is selected only with inputs, and is otherwise 1.

    Returns:
        The model, refitted to all rows after the selection.

    Raises:
        ValueError: If a column is constant, infinite or not numeric; there are too few or too many
            rows; lengths or columns do not match; or an input is only a function of the outputs.

    Examples:
        >>> import numpy as np
        >>> import jaxchaos as jc
        >>> x = [0.3]
        >>> for _ in range(400):
        ...     x.append(3.9 * x[-1] * (1 - x[-1]))
        >>> model = jc.fit_model(x, units=32)
        >>> np.allclose(model.forecast(x[:-3], steps=3)[:, 0], x[-3:], atol=0.01)
        True
    """
    if not is_concrete((outputs, inputs, key)) or is_staging():
        raise TypeError("fit_model cannot be traced, as it selects shapes: call it outside jit")
    dt = check_number("dt", dt, {"above": 0})
    if not isinstance(feedthrough, bool | np.bool_):
        raise TypeError(f"feedthrough must be True or False, not {feedthrough!r}")
    key = jax.random.key(0) if key is None else key
    if getattr(key, "shape", None) != (() if is_key(key) else (2,)):
        raise TypeError(f"key must be a single PRNG key, such as jax.random.key(0), not {key!r}")
    unit_settings = UnitSettings(gain, leak_rate, input_scale, input_ratio, bias_scale)
    fixed = _check_settings(units, memory, unit_settings, penalty, prefilter)
    if inputs is None:
        fixed = {"input_ratio": (1.0,), "prefilter": 1} | fixed

    with limit_blas_threads(), ThreadPoolExecutor(FOLD_COUNT) as executor, _make_cpu_context():
        log = read_log(outputs, inputs, bool(feedthrough))
        signal_count = len(log.output_names) + len(log.input_names)
        units = fixed.get("units", _DEFAULT_UNITS)
        if (feature_count := units + signal_count * fixed.get("memory", 0)) > 2 * _DEFAULT_UNITS:
            subject = f"a fit with units={units} and memory={memory}"
            require_memory(8 * _GRAM_COPIES * feature_count**2, subject, "reduce them")
        weights = np.asarray(sample_weights(key, signal_count, max(units, SEARCH_UNITS)), float)
        dataset = log.make_dataset(fixed.get("memory"))
        if remove_spikes(log, dataset, weights, executor):
            dataset = log.make_dataset(fixed.get("memory"))
        if units > _DEFAULT_UNITS and fixed.keys() >= {"penalty", *UnitSettings._fields}:
            dataset = dataset.select_single_fold()  # Nothing is selected, and each fold is costly.
        selection, linear_errors = select_model(dataset, executor, weights[:, :units], fixed)
        return _make_model(log, dt, selection, linear_errors)


def _make_cpu_context() -> contextlib.AbstractContextManager:
    """Run on the CPU if JAX has that backend. A fit is sequential, and exchanges every chunk."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:
        return contextlib.nullcontext()


def _check_settings(
    units: Any, memory: Any, unit_settings: UnitSettings, penalty: Any, prefilter: Any
) -> dict[str, Any]:
    """Return the settings that are not None by name, with a tuple for each of `unit_settings`."""
    fixed: dict[str, Any] = {}
    for name, value, low, high in (
        ("units", units, 0, MAX_UNITS),
        ("memory", memory, 1, _MAX_MEMORY),
        ("prefilter", prefilter, 1, _MAX_MEMORY),
    ):
        if value is not None:
            fixed[name] = check_integer(name, value, low, high)
    if penalty is not None:
        fixed["penalty"] = check_number("penalty", penalty, {"at least": 0})
    for name, value in unit_settings._asdict().items():
        if value is not None:
            values = value if isinstance(value, tuple | list) and value else [value]
            fixed[name] = tuple(check_number(name, x, _SETTING_LIMITS[name]) for x in values)
    lengths = {name: len(x) for name, x in fixed.items() if isinstance(x, tuple) and len(x) > 1}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"tuples of settings must have the same length, not {lengths}")
    return fixed


def _make_model(
    log: Log, dt: float, selection: Selection, linear_errors: np.ndarray
) -> ReservoirModel:
    regression, trial, groups = selection
    dataset, predictor = regression.dataset, regression.fit_predictor(trial.penalty)
    horizon = scoring.select_horizon(trial.errors)
    # The errors are in the standardiser's scale, which exceeds the deviation of a spiky output.
    deviations = np.nanstd(dataset.outputs, 0)[None, None]
    error, linear_error = (
        scoring.compute_validation_error(x[:, :horizon] / deviations)
        for x in (trial.errors, linear_errors)
    )
    settings: dict[str, Any] = {"units": predictor.units, "memory": predictor.output_lags}
    for name, values in zip(UnitSettings._fields, zip(*groups, strict=True), strict=False):
        settings[name] = values if len(set(values)) > 1 else values[0]
    settings |= {"penalty": trial.penalty, "prefilter": regression.prefilter}
    spike_limits = 2 * compute_spike_heights(dataset.filled_outputs).max(0)
    return ReservoirModel(
        predictor=jax.tree.map(np.asarray, predictor),
        reference=ReferenceData.from_dataset(dataset, predictor.bias.dtype),
        output_statistics=np.stack(Standardizer.from_host_rows(log.outputs)),
        input_statistics=np.stack(Standardizer.from_host_rows(log.inputs)),
        output_range=compute_range(log.outputs),
        input_range=compute_range(log.inputs),
        spike_limits=np.maximum(spike_limits, _MIN_SPIKE_LIMIT),
        initial_states=np.concatenate([fold.start_states[0] for fold in regression.folds]),
        error_quantiles=compute_error_quantiles(regression, trial.readouts, trial.errors),
        output_names=log.output_names,
        input_names=log.input_names,
        feedthrough=log.feedthrough,
        setting_items=tuple(settings.items()),
        dt=dt,
        validation_horizon=horizon,
        validation_error=error,
        linear_validation_error=linear_error,
    )
