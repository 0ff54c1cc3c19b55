"""The fitted model: `Dynamics` in the units of the data, and forecasts with intervals."""

import collections
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.tracing import is_staging
from jaxchaos.core.components import check_integer, component, field
from jaxchaos.core.components.validation import check_number
from jaxchaos.dynamics.identification.dataset import WARM_UP_ROWS, compute_aligned_controls
from jaxchaos.dynamics.identification.intervals import compute_half_widths
from jaxchaos.dynamics.identification.outliers import compute_spike_heights
from jaxchaos.dynamics.identification.predictor import ReservoirPredictor, filter_in_chunks
from jaxchaos.dynamics.identification.reference import ReferenceData
from jaxchaos.dynamics.identification.tables import MAX_ROWS, read_trajectory
from jaxchaos.learning.normalization import FENCE_WIDTHS, Standardizer

MAX_Z_SCORE = 1e6  # Limits standardised arguments, so that float32 cannot overflow.


@component
class ReservoirModel:
    """A model of a measured system, as `fit_model` returns it.

    It is a pytree, and its methods work under `jit`, `vmap` and `grad`. `step` and `observe` are a
    state-space model in the units of the data. A state is a flat vector of standardised values.

    Attributes:
        predictor: The delay lines, reservoir and readout, in standardised units.
        reference: Up to about 12,000 standardised rows of the data. They complete a short history,
            and supply the starts and the inputs of `lyapunov_spectrum`.
        output_statistics: (2, outputs), the mean and the scale that standardise the outputs.
        input_statistics: (2, inputs), the same for the inputs.
        output_range: (2, outputs), the minimum and maximum of the outputs in the data.
        input_range: (2, inputs), the same for the inputs.
        spike_limits: (outputs,). A standardised value of a history that lies further than this
            outside the interval between its neighbours is treated as a gap.
        initial_states: (128, state size), states that the model reaches on the data.
        error_quantiles: The quantiles of held-out errors from which intervals are computed.
        output_names: The names of the columns of the outputs: `y0`, `y1`, ... for an array.
        input_names: The names of the columns of the inputs: `u0`, `u1`, ... for an array.
        feedthrough: Whether a row of the outputs may depend on the same row of the inputs.
        setting_items: The pairs of `settings`.
        dt: The time between rows.
        validation_horizon: `validation_steps` as a float, so that it is not static.
        validation_error: The root mean square error of held-out forecasts of `validation_steps`
            rows, in standard deviations of the outputs. It includes the measurement noise, and
            predicting the mean gives 1.
        linear_validation_error: The same error for a linear ARX model of selected order.

    Examples:
        >>> import numpy as np
        >>> import jaxchaos as jc
        >>> model = jc.fit_model(np.sin(np.arange(200) / 3), units=0)
        >>> state = model.estimate_state(np.sin(np.arange(-20, 1) / 3))
        >>> round(model.observe(model.step(state, np.zeros(0))).item(), 3)  # sin(1 / 3)
        0.327
    """

    predictor: ReservoirPredictor
    reference: ReferenceData
    output_statistics: Any
    input_statistics: Any
    output_range: Any
    input_range: Any
    spike_limits: Any
    initial_states: Any
    error_quantiles: Any
    output_names: tuple[str, ...]
    input_names: tuple[str, ...]
    feedthrough: bool
    setting_items: tuple = field(static=True)
    dt: float = field(above=0)
    validation_horizon: float = field(at_least=1)
    validation_error: float = field(at_least=0)
    linear_validation_error: float = field(at_least=0)

    def __repr__(self) -> str:
        text = f"outputs={list(self.output_names)}, inputs={list(self.input_names)}"
        text += f", units={self.settings['units']}"
        for name in ("dt", "validation_horizon", "validation_error", "linear_validation_error"):
            value = getattr(self, name)
            text += f", {name}={value:.3g}" if isinstance(value, float) else f", {name}={value!r}"
        return f"ReservoirModel({text})"

    @property
    def validation_steps(self) -> int:
        """The rows of each held-out forecast: as many as stay accurate, and at most 128."""
        return int(self.validation_horizon)

    @property
    def settings(self) -> dict[str, Any]:
        """The fixed and selected settings, as keyword arguments of `fit_model`."""
        return dict(self.setting_items)

    def step(self, state: Array, control: Array) -> Array:
        """Advance a state by one row, without noise.

        Args:
            state: A state, such as one of `initial_states` or the result of `estimate_state`.
            control: (inputs,), in the units of the data, and empty without inputs. With
                `feedthrough` these are the inputs of the new row, and otherwise of the current one.

        Returns:
            The next state.
        """
        control = jnp.atleast_1d(jnp.asarray(control, float))
        if control.shape != (len(self.input_names),):
            raise ValueError(
                f"control has shape {control.shape}, but must have one value for each of the "
                f"inputs {list(self.input_names)}"
            )
        control = Standardizer(*self.input_statistics).standardize(control, MAX_Z_SCORE)
        return self.predictor.step(
            self.predictor.unflatten(self._check_state(state)), control
        ).flatten()

    def observe(self, state: Array) -> Array:
        """Return the outputs at a state.

        Args:
            state: A state.

        Returns:
            Shape (outputs,), in the units of the data.
        """
        z_scores = self._check_state(state)[None, : len(self.output_names)]
        return Standardizer(*jnp.asarray(self.output_statistics)).restore_rows(z_scores)[0]

    def estimate_state(self, history: Any, inputs: Any = None) -> Array:
        """Return the state at the last row of a history.

        Args:
            history: The measured outputs, as for `forecast`.
            inputs: The inputs, with a row for each row of `history`. None if the model has none.

        Returns:
            The state, for `step` and `observe`.
        """
        outputs, controls, _ = self._read_arguments(history, 0, inputs, min_steps=0)
        return jnp.asarray(collections.deque(self._iterate_states(outputs, controls, 0), 1)[0][-1])

    def forecast(self, history: Any, steps: int | None = None, inputs: Any = None) -> Any:
        """Predict the rows that follow a history.

        Args:
            history: The measured outputs: an array of shape (rows,) or (rows, outputs), or a
                DataFrame with the model's columns. NaN marks a gap. Any length works, and rows
                before the last few hundred have little effect.
            steps: The number of rows to predict. With inputs, the default is all that they cover.
            inputs: The inputs, with a row for each row of `history` and of the forecast. None if
                the model has none.

        Returns:
            Shape (steps, outputs): a float64 NumPy array, or a JAX array if an argument is traced.

        Raises:
            ValueError: If the columns or the rows do not match, or a future input is NaN.
        """
        outputs, controls, steps = self._read_arguments(history, steps, inputs, min_steps=1)
        xp, count = outputs.__array_namespace__(), len(self.output_names)
        chunks = [
            x[:, :count].astype(float) for x in self._iterate_states(outputs, controls, steps)
        ]
        return Standardizer(*self.output_statistics).restore_rows(xp.concatenate(chunks)[-steps:])

    def forecast_interval(
        self, history: Any, steps: int | None = None, inputs: Any = None, level: float = 0.95
    ) -> tuple[Any, Any]:
        """Return a prediction interval for the measurements that follow a history.

        The interval is centred on `forecast`. Its width at each step is a quantile of the errors on
        held-out data, so it covers `level` of the measurements on average over histories.

        Args:
            history: As for `forecast`.
            steps: As for `forecast`.
            inputs: As for `forecast`.
            level: The probability of covering a measurement, between 0 and 1. Default: 0.95.

        Returns:
            The lower and the upper limits, each of shape (steps, outputs).
        """
        if not 0 < (level := check_number("level", level, {})) < 1:
            raise ValueError(f"level must be between 0 and 1, as in level=0.95, not {level}")
        center = self.forecast(history, steps, inputs)
        widths = compute_half_widths(self.error_quantiles, len(center), level)
        widths = widths * self.output_statistics[1][None]
        return center - widths, center + widths

    def _check_state(self, state: Any) -> Array:
        state = jnp.asarray(state, float)
        if state.shape != (self.predictor.state_size,):
            raise ValueError(
                f"state has shape {state.shape}, but must have shape "
                f"({self.predictor.state_size},): obtain one from estimate_state or initial_states"
            )
        return state

    def _read_arguments(
        self, history: Any, steps: int | None, inputs: Any, min_steps: int
    ) -> tuple[Any, Any, int]:
        """Return the standardised history, the controls of all rows, and the number of steps."""
        history = read_trajectory("history", history, self.output_names)
        if not len(history) or (is_concrete(history) and np.isnan(history).all()):
            raise ValueError(f"history has no measured value: its shape is {history.shape}")
        if steps is not None:
            steps = check_integer("steps", steps, min_steps, MAX_ROWS)
        controls = self._read_controls(inputs, len(history), steps, min_steps)
        xp: Any = np if is_concrete((self, history, controls)) and not is_staging() else jnp
        controls = Standardizer(*self.input_statistics).standardize_rows(controls)
        outputs = xp.asarray(Standardizer(*self.output_statistics).standardize_rows(history))

        low, high = xp.asarray(self.predictor.bounds)[:, None]
        is_outlier = xp.abs(outputs - xp.clip(outputs, low, high)) > FENCE_WIDTHS * (high - low)
        outputs = xp.where(is_outlier, np.nan, outputs)
        if xp is np and np.isnan(outputs).all():
            raise ValueError(
                f"history lies far outside the range of the data, {self.output_range.T.tolist()}: "
                "check its units"
            )
        is_spike = compute_spike_heights(outputs) > xp.asarray(self.spike_limits)[None]
        controls = xp.clip(xp.asarray(controls), -MAX_Z_SCORE, MAX_Z_SCORE)
        return xp.where(is_spike, np.nan, outputs), controls, len(controls) - len(history)

    def _read_controls(
        self, inputs: Any, history_rows: int, steps: int | None, min_steps: int
    ) -> Any:
        """Return the inputs that act before each row of the history and of the forecast."""
        if not self.input_names:
            if inputs is not None:
                raise ValueError("inputs must be None, since the model was fitted without inputs")
            if steps is None:
                raise ValueError("steps, the number of rows to predict, is required without inputs")
            return np.zeros((history_rows + steps, 0))
        layout = f"one for each of the {history_rows:,} rows of history"
        layout += " and of the forecast" * min_steps
        if inputs is None:
            raise ValueError(
                f"inputs is required, since the model has the inputs {list(self.input_names)}: "
                f"pass their rows, {layout}"
            )
        inputs = read_trajectory("inputs", inputs, self.input_names)
        row_count = max(len(inputs), history_rows + 1) if steps is None else history_rows + steps
        if len(inputs) != row_count:
            raise ValueError(f"inputs has {len(inputs):,} rows, but needs {row_count:,}: {layout}")
        controls = compute_aligned_controls(inputs, np.arange(row_count), self.feedthrough)
        first_future_row = history_rows + (not self.feedthrough)
        if is_concrete(controls) and np.isnan(controls[first_future_row:]).any():
            raise ValueError("inputs has NaN in a row of the forecast, where no gap is allowed")
        return controls

    def _iterate_states(self, outputs: Any, controls: Any, steps: int) -> Iterable[Any]:
        """Return chunks of consecutive states, which end `steps` rows after the history."""
        xp = outputs.__array_namespace__()
        future = xp.full((steps, outputs.shape[1]), np.nan)
        is_first = np.zeros(len(controls), bool)
        rows: list[Any] = [xp.concatenate([outputs, future]), controls, is_first]
        if len(outputs) < WARM_UP_ROWS:
            warm_up = self.reference.find_warm_up(outputs, controls[: len(outputs)], xp)
            rows = [xp.concatenate(pair) for pair in zip(warm_up, rows, strict=True)]
        rows[2] |= np.arange(len(rows[2])) == 0
        if xp is np:
            return filter_in_chunks(jax.device_put(self.predictor), *rows)
        return [self.predictor.filter_rows(jnp.zeros(self.predictor.state_size), *rows)]
