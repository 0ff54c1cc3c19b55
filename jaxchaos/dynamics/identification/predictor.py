"""The one-step predictor inside a fitted model: delay lines, a leaky reservoir and a readout.

Everything here is in standardised units, and can be traced. With outputs `y` and control `u`,

    activity += leak_rate * (tanh(gain * W activity + W_fb y[t] + W_in u[t - d] + b) - activity)
    features = (y[t], y[t - 1], ..., u[t], u[t - 1], ..., activity, 1)
    y[t + 1] = clip(y[t] + readout @ features)

To fit a predictor inside `jit`, create it with `ReservoirPredictor.build`, pass the states from
`filter_rows` to `compute_regression_rows`, and set `readout` to the solution of a `Ridge`.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.batching import tree_where
from jaxchaos.backend.kernels import compile_as_single_kernel
from jaxchaos.backend.numerics import dot
from jaxchaos.core.components import component, field
from jaxchaos.core.components.decorator import replace_unchecked
from jaxchaos.reservoirs.recurrent import SparseRecurrentMatrix
from jaxchaos.reservoirs.reservoir import Reservoir, ReservoirWeights
from jaxchaos.reservoirs.wirings import Ring

CHUNK_ROWS = 256  # The host runs a predictor over chunks of this length, so one program serves all.

_UNSCALED_RESERVOIR = Reservoir(gain=1, input_scale=1)  # The weights hold each unit's own scales.


class UnitSettings(NamedTuple):
    """The hyperparameters of a reservoir. Each is a number, or has one value for each unit."""

    gain: Any  # The weight of a unit's predecessor in the ring.
    leak_rate: Any
    input_scale: Any  # The root mean square of the drive from standardised outputs.
    input_ratio: Any  # Multiplies the drive from the controls, and divides that from the outputs.
    bias_scale: Any  # A bias is uniform within this of zero.


class PredictorState(NamedTuple):
    """The state at row `t`. Both delay lines have the newest row first."""

    outputs: Array  # (output_lags + 1, outputs). Row 0 is `y[t]`; the others predicted it.
    controls: Array  # (control_lags, controls)
    activity: Array  # (units,)

    def flatten(self) -> Array:
        return jnp.concatenate([self.outputs.ravel(), self.controls.ravel(), self.activity])


@component
class ReservoirPredictor:
    """A nonlinear autoregressive model, which is a linear ARX model if it has no units.

    Attributes:
        recurrent: The ring, including its gains. None without units.
        input_weights: (outputs + controls, units).
        bias: (units,).
        leak_rates: (units,).
        readout: (outputs, features), from the features to the change of the outputs.
        bounds: (2, outputs), the limits to which a prediction is clipped.
        output_lags: The rows of outputs that are features.
        control_lags: The rows of controls that are features.
        control_delays: The lag at which each control drives the reservoir.
    """

    recurrent: SparseRecurrentMatrix | None
    input_weights: Any
    bias: Any
    leak_rates: Any
    readout: Any
    bounds: Any
    output_lags: int = field(at_least=1)
    control_lags: int = field(at_least=1)
    control_delays: tuple[int, ...] = ()

    @classmethod
    def build(
        cls,
        weights: Any,
        settings: UnitSettings,
        bounds: Any,
        output_lags: int,
        control_lags: int,
        control_delays: tuple[int, ...],
    ) -> "ReservoirPredictor":
        """Create a predictor with a zero readout, from the result of `sample_weights`.

        This uses only the arithmetic of `weights`, so with NumPy arrays it compiles nothing.
        """
        xp = weights.__array_namespace__()
        output_count, control_count, units = bounds.shape[1], len(control_delays), weights.shape[1]
        gain, leak_rate, scale, ratio, bias_scale = (x * xp.ones(units) for x in settings)
        output_scale = scale / ratio * (3 / output_count) ** 0.5
        control_scale = scale * ratio * (3 / max(control_count, 1)) ** 0.5
        scales = xp.stack([output_scale] * output_count + [control_scale] * control_count)
        feature_count = output_lags * output_count + control_lags * control_count + units + 1
        return cls(
            SparseRecurrentMatrix(gain[None], offsets=(units - 1,)) if units else None,
            scales * weights[1:],
            bias_scale * weights[0],
            leak_rate,
            xp.zeros((output_count, feature_count)),
            bounds,
            output_lags,
            control_lags,
            control_delays,
        )

    @property
    def units(self) -> int:
        return self.bias.shape[-1]

    @property
    def output_count(self) -> int:
        return self.bounds.shape[-1]

    @property
    def state_size(self) -> int:
        """The length of a flat state: the newest outputs, and the features but the constant."""
        return self.output_count + self.readout.shape[-1] - 1

    def unflatten(self, flat_state: Array) -> PredictorState:
        """Invert `PredictorState.flatten`."""
        output_end = (self.output_lags + 1) * self.output_count
        control_end = self.state_size - self.units
        return PredictorState(
            flat_state[:output_end].reshape(-1, self.output_count),
            flat_state[output_end:control_end].reshape(self.control_lags, len(self.control_delays)),
            flat_state[control_end:],
        )

    def advance(
        self, state: PredictorState, control: Array, is_first: Array | bool = False
    ) -> PredictorState:
        """Return the next state, with the previous outputs in place of the prediction.

        If `is_first`, the reservoir forgets its activity, as `Reservoir.step` does.
        """
        outputs = jnp.concatenate([state.outputs[:1], state.outputs[:-1]])
        controls = jnp.concatenate([control[None], state.controls[:-1]])
        if self.recurrent is None:
            return PredictorState(outputs, controls, state.activity)
        delayed = [controls[lag, index, None] for index, lag in enumerate(self.control_delays)]
        signals = jnp.concatenate([outputs[0], *delayed])
        weights = ReservoirWeights(self.recurrent, self.input_weights, self.input_weights[:0])
        drive = _UNSCALED_RESERVOIR.compute_drive(weights, state.activity, signals, None, is_first)
        activity = jnp.where(is_first, 0, state.activity)
        activity += jnp.where(is_first, 1, self.leak_rates) * (
            jnp.tanh(drive + self.bias) - activity
        )
        return PredictorState(outputs, controls, activity)

    def predict(self, advanced: PredictorState) -> Array:
        """Return the prediction of the outputs, from the result of `advance`."""
        lags = jnp.concatenate([advanced.outputs[1:].ravel(), advanced.controls.ravel()])
        change = (self.readout[:, : len(lags)] * lags[None]).sum(1) + self.readout[:, -1]
        if self.units:
            change += dot(self.readout[:, len(lags) : -1], advanced.activity)
        return jnp.clip(advanced.outputs[1] + change, self.bounds[0], self.bounds[1])

    def step(self, state: PredictorState, control: Array) -> PredictorState:
        """Return the next state of a free run."""
        advanced = self.advance(state, control)
        return _set_outputs(advanced, self.predict(advanced))

    def apply_measurement(
        self, state: PredictorState, measurement: Array, control: Array, is_first: Array
    ) -> PredictorState:
        """Return the next state, with a measurement in place of the prediction.

        Args:
            state: The state at the previous row.
            measurement: (outputs,). A NaN is replaced by the prediction.
            control: (controls,), which acts before `measurement`. A NaN repeats the last control.
            is_first: Whether a trajectory starts here. Its first row fills the delay lines.
        """
        filled = [jnp.where(jnp.isnan(x), 0, x)[None] for x in (measurement, control)]
        outputs, controls = tree_where(is_first, filled, [state.outputs, state.controls])
        control = jnp.where(jnp.isnan(control), controls[0], control)
        state = self.advance(PredictorState(outputs, controls, state.activity), control, is_first)
        is_missing = jnp.isnan(measurement)
        prediction = lax.cond(is_missing.any(), self.predict, lambda x: x.outputs[0], state)
        return _set_outputs(state, jnp.where(is_missing, prediction, measurement))

    def filter_rows(
        self, flat_state: Array, outputs: Array, controls: Array, is_first: Array
    ) -> Array:
        """Apply `apply_measurement` to each row, and return the flat states, (rows, state_size)."""

        def filter_row(state: PredictorState, row: tuple[Array, Array, Array]) -> Any:
            state = self.apply_measurement(state, *row)
            return state, state.flatten()

        return lax.scan(filter_row, self.unflatten(flat_state), (outputs, controls, is_first))[1]

    def compute_regression_rows(self, flat_states: Any) -> Any:
        """Return, for each state, the change of the outputs followed by the features of `readout`.

        `flat_states` has shape (rows, state_size), and the result has one more column.
        """
        xp, count = flat_states.__array_namespace__(), self.output_count
        changes = flat_states[:, :count].astype(float) - flat_states[:, count : 2 * count]
        return xp.concatenate([changes, flat_states[:, count:], xp.ones_like(changes[:, :1])], 1)


def _set_outputs(state: PredictorState, outputs: Array) -> PredictorState:
    """Return `state` with `outputs` as the newest row of its delay line."""
    return state._replace(outputs=jnp.concatenate([outputs[None], state.outputs[1:]]))


@functools.partial(jax.jit, static_argnums=(1, 2))
def sample_weights(key: Array, signal_count: int, units: int) -> Array:
    """Sample the unscaled biases and input weights, with shape (1 + signal_count, units)."""
    return Reservoir(units, wiring=Ring(), input_density=1).build(key, 1 + signal_count).input


_filter_chunk = jax.jit(compile_as_single_kernel(ReservoirPredictor.filter_rows))


def filter_in_chunks(
    predictor: ReservoirPredictor, outputs: np.ndarray, controls: np.ndarray, is_first: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the result of `filter_rows` in chunks. The first row always starts a trajectory."""
    dtype = predictor.bias.dtype
    state = np.zeros(predictor.state_size, dtype)
    for start in range(0, len(outputs), CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, len(outputs) - start)
        rows = np.minimum(start + np.arange(CHUNK_ROWS), len(outputs) - 1)
        signals = outputs[rows].astype(dtype), controls[rows].astype(dtype)
        states = np.asarray(_filter_chunk(predictor, state, *signals, is_first[rows] | (rows == 0)))
        state = states[-1]
        yield states[:row_count]


@jax.jit
@compile_as_single_kernel
def simulate_batch(
    predictor: ReservoirPredictor, readout: Array, flat_states: Array, controls: Array
) -> tuple[Array, Array]:
    """Run `predictor` freely with `readout`, from each of `flat_states` (starts, state_size).

    `controls` has shape (starts, steps, controls). The result is the final states, and the outputs
    with shape (starts, steps, outputs).
    """
    predictor = replace_unchecked(predictor, readout=readout)

    def step(state: PredictorState, control: Array) -> tuple[PredictorState, Array]:
        state = predictor.step(state, control)
        return state, state.outputs[0]

    def simulate(run: tuple[Array, Array]) -> tuple[Array, Array]:
        state, outputs = lax.scan(step, predictor.unflatten(run[0]), run[1])
        return state.flatten(), outputs

    return lax.map(simulate, (flat_states, controls))  # On a CPU this is faster than `vmap`.
