"""A fitted model's forecasts, intervals, state-space interface and exponents."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from identification_data import FIXED_SETTINGS, simulate_logistic_map
from scipy.signal import lfilter

import jaxchaos as jc
from jaxchaos.core.components.serialization import deserialize, serialize

ORBIT = simulate_logistic_map(1000)
NOISE = np.random.default_rng(1).normal(size=(3, 4000))
INPUTS = 5 + 2 * NOISE[0, :600]
OUTPUTS = pd.DataFrame(
    {"fast": lfilter([0, 1], [1, -0.5], INPUTS), "slow": lfilter([0, 3], [1, -0.8], INPUTS)}
)


@pytest.fixture(scope="module")
def map_model():
    return jc.fit_model(ORBIT, dt=0.5, **FIXED_SETTINGS)


@pytest.fixture(scope="module")
def linear_model():
    return jc.fit_model(OUTPUTS, pd.Series(INPUTS, name="valve"), units=0, memory=1)


def test_step_matches_transcription_of_the_equations():
    model = jc.fit_model(ORBIT, **FIXED_SETTINGS | {"gain": 0.6, "leak_rate": 0.4})
    predictor, state = model.predictor, model.initial_states[5].astype(float)
    lags, activity = state[:4], state[5:]
    drive = 0.6 * np.roll(activity, 1) + state[0] * predictor.input_weights[0] + predictor.bias
    activity = activity + 0.4 * (np.tanh(drive) - activity)
    output = state[0] + predictor.readout[0] @ np.hstack([lags, activity, 1])
    next_state = jax.jit(jc.ReservoirModel.step)(model, state, np.zeros(0))
    np.testing.assert_allclose(next_state[1:], np.hstack([lags, activity]), atol=1e-6)
    assert next_state[0] == pytest.approx(output, abs=1e-3)


@given(st.integers(1, 520), st.integers(1, 60))
def test_forecast_continues_history_of_any_length(linear_model, history_rows, steps):
    rows = slice(history_rows + steps)
    forecast = linear_model.forecast(OUTPUTS[:history_rows], inputs=INPUTS[rows])
    np.testing.assert_allclose(forecast, OUTPUTS[rows][history_rows:], atol=1e-3)


def test_history_may_have_reordered_columns_gaps_and_outliers(linear_model):
    history, inputs = OUTPUTS[:50].assign(unused="text"), INPUTS[:60].copy()
    history.loc[47:, "slow"] = history.loc[0, "fast"] = inputs[3] = np.nan
    history.loc[45, "slow"], history.loc[49, "fast"] = 300, -9999
    forecast = linear_model.forecast(history[["unused", "slow", "fast"]], 10, inputs)
    np.testing.assert_allclose(forecast, OUTPUTS[50:60], atol=1e-3)


def test_short_history_is_completed_from_the_training_data():
    model = jc.fit_model(ORBIT, **FIXED_SETTINGS | {"leak_rate": 0.5})
    for end in (300, 600, 900):
        forecast = model.forecast(ORBIT[end - 3 : end], 2)
        np.testing.assert_allclose(forecast[:, 0], ORBIT[end : end + 2], atol=0.03)


def test_feedthrough_lets_output_depend_on_input_of_its_row():
    outputs = OUTPUTS[1:].to_numpy()  # Each row now depends on the input of the same row.
    model = jc.fit_model(outputs, INPUTS[:-1], feedthrough=True, units=0, memory=1)
    forecast = model.forecast(outputs[:50], inputs=INPUTS[:60])
    np.testing.assert_allclose(forecast, outputs[50:60], atol=1e-3)
    with pytest.raises(ValueError, match="pass feedthrough=True"):
        jc.fit_model(outputs, INPUTS[:-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": None, "steps": 5}, r"inputs is required.*\['valve'\]"),
        ({"steps": 5}, "inputs has 60 rows, but needs 55"),
        ({"inputs": INPUTS[:10]}, "inputs has 10 rows, but needs 51"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"inputs": np.where(np.arange(60) == 55, np.nan, INPUTS[:60])}, "NaN in a row of the"),
        ({"history": OUTPUTS[["fast"]]}, "history has no column 'slow'"),
        ({"history": np.zeros(50)}, "one column for each of"),
        ({"history": OUTPUTS[:50] * np.nan}, "no measured value"),
        ({"history": OUTPUTS[:50] + 1e9}, "far outside the range"),
        ({"level": 95}, "level must be between 0 and 1"),
    ],
)
def test_invalid_argument_raises_error_that_names_it(linear_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        linear_model.forecast_interval(
            **{"history": OUTPUTS[:50], "inputs": INPUTS[:60]} | arguments
        )


def test_model_without_inputs_rejects_them(map_model):
    with pytest.raises(ValueError, match="inputs must be None"):
        map_model.forecast(ORBIT, inputs=ORBIT)
    with pytest.raises(ValueError, match="steps, the number of rows"):
        map_model.forecast(ORBIT)
    with pytest.raises(ValueError, match="control has shape"):
        map_model.step(map_model.initial_states[0], 1.0)
    with pytest.raises(ValueError, match="state has shape"):
        map_model.observe(np.zeros(3))


def test_free_run_stays_within_bounds(map_model):
    unstable = dataclasses.replace(map_model.predictor, readout=map_model.predictor.readout * 9)
    forecast = dataclasses.replace(map_model, predictor=unstable).forecast(ORBIT, 1000)
    assert 1 < np.abs(forecast - 0.5).max() + 1e-3 < 1.01


def test_interval_matches_theory_of_autoregressive_process():
    series = lfilter([1], [1, -0.9], NOISE[1])
    model = jc.fit_model(series, units=0, memory=4)
    steps = np.array([1, 3, 10, 2000])
    deviations = np.sqrt((1 - 0.81**steps) / (1 - 0.81))
    for level, z_score in ((0.5, 0.674), (0.95, 1.96), (0.999, 3.29)):
        low, high = model.forecast_interval(series, 2000, level=level)
        np.testing.assert_allclose((high - low)[steps - 1, 0] / 2, z_score * deviations, rtol=0.25)
        np.testing.assert_allclose((high + low) / 2, model.forecast(series, 2000), atol=1e-9)


def test_interval_of_chaotic_forecast_grows_to_the_size_of_the_attractor(map_model):
    low, high = map_model.forecast_interval(ORBIT, 500)
    widths = (high - low)[:, 0]
    assert widths[0] < 1e-3
    assert 1 < widths[-1] < 2.1
    assert (np.diff(widths) > -1e-9).all()


def test_dynamics_use_the_units_of_the_data_under_jit_vmap_and_grad(linear_model):
    def predict(model, state, control):
        return model.observe(model.step(state, control))

    state = linear_model.estimate_state(OUTPUTS[:50], INPUTS[:50])
    np.testing.assert_allclose(linear_model.observe(state), OUTPUTS.iloc[49], rtol=1e-5)
    outputs = jax.jit(predict)(linear_model, state, INPUTS[49:50])
    np.testing.assert_allclose(outputs, OUTPUTS.iloc[50], rtol=1e-4)
    differentiate = jax.jit(jax.vmap(jax.jacrev(predict, 2), (None, 0, None)))
    gains = differentiate(linear_model, linear_model.initial_states, INPUTS[:1])
    np.testing.assert_allclose(gains[..., 0], np.tile([1, 3], (128, 1)), rtol=1e-3)


def test_forecast_works_under_jit_vmap_and_grad(map_model):
    def predict(model, history):
        return model.forecast(history, 1)[0, 0]

    histories = jnp.asarray(ORBIT[100:140].reshape(4, 10))
    function = jax.jit(jax.vmap(jax.value_and_grad(predict, (0, 1)), (None, 0)))
    values, (model_gradient, history_gradient) = function(map_model, histories)
    np.testing.assert_allclose(values, ORBIT[110:150:10], atol=1e-3)
    np.testing.assert_allclose(history_gradient[:, -1], 4 - 8 * histories[:, -1], atol=0.02)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model_gradient))
    assert model_gradient.predictor.readout.any()


def test_model_is_plain_data(map_model, linear_model):
    for model in (map_model, linear_model):
        arrays = {}
        restored = deserialize(json.loads(json.dumps(serialize(model, arrays))), arrays)
        jax.tree.map(np.testing.assert_array_equal, restored, model)
        assert restored.settings == model.settings
    assert "outputs=['fast', 'slow'], inputs=['valve'], units=0" in repr(linear_model)
    assert f"linear_validation_error={map_model.linear_validation_error:.3g}" in repr(map_model)


def test_exponent_of_logistic_map_is_per_unit_of_time(map_model):
    exponents = jc.lyapunov_spectrum(map_model, steps=16_000)
    assert exponents.shape == (2,)
    assert exponents[0] == pytest.approx(np.log(2) / 0.5, rel=0.03)
    assert exponents[1] < 0
    with pytest.raises(TypeError, match="x0 and dt must be None"):
        jc.lyapunov_spectrum(map_model, dt=0.5)
    with pytest.raises(ValueError, match="k must be"):
        jc.lyapunov_spectrum(map_model, k=1000)


def test_exponents_warn_if_free_runs_leave_the_data(map_model):
    unstable = dataclasses.replace(map_model.predictor, readout=map_model.predictor.readout * 9)
    with pytest.warns(RuntimeWarning, match="leave the range of the data"):
        jc.lyapunov_spectrum(dataclasses.replace(map_model, predictor=unstable))


def test_exponents_of_driven_linear_system_are_logarithms_of_its_poles(linear_model):
    exponents = jax.jit(jc.lyapunov_spectrum)(linear_model)
    np.testing.assert_allclose(exponents, np.log([0.8, 0.5]), atol=1e-3)
