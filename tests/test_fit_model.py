"""`fit_model`: its checks of the data, and what it selects and learns."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from identification_data import FIXED_SETTINGS, simulate_logistic_map, simulate_lorenz
from scipy.signal import lfilter

import jaxchaos as jc
from jaxchaos.backend.blas import limit_blas_threads
from jaxchaos.dynamics.identification.outliers import find_spikes, is_saturated_at_maximum
from jaxchaos.dynamics.identification.predictor import (
    ReservoirPredictor,
    UnitSettings,
    sample_weights,
)
from jaxchaos.dynamics.identification.preparation import read_log
from jaxchaos.dynamics.identification.tables import read_table
from jaxchaos.learning.ridge import Ridge, solve_ridge_in_float64

NOISE = np.random.default_rng(0).normal(size=(2, 2000))
SINE = np.sin(np.arange(2000) / 7)
FRAME = pd.DataFrame({"flow": NOISE[0], "level": NOISE[1]})


@pytest.fixture(autouse=True)
def single_blas_thread():
    """Idle BLAS threads spin, which costs more than these small matrices do."""
    with limit_blas_threads():
        yield


@pytest.mark.parametrize(
    ("outputs", "inputs", "message"),
    [
        (FRAME.assign(level=3.0), None, "'level' of outputs is constant at 3"),
        (FRAME, np.ones(2000), "'u0' of inputs is constant"),
        (FRAME.assign(level=np.nan), None, "'level' of outputs has no values"),
        (FRAME.assign(level=np.inf), None, "'level' of outputs is infinite in row 0"),
        (FRAME.assign(level="high"), None, "'level' of outputs must contain only real numbers"),
        (FRAME.assign(level=pd.Timestamp(0)), None, "'level' of outputs must contain only real"),
        (SINE * 1j, None, "must contain only real numbers"),
        (SINE[:99], None, "too few rows: 99"),
        ([], None, "too few rows: 0"),
        (np.where(np.arange(2000) % 2, np.nan, SINE), None, "'y0' .* gaps in 50% .* usable"),
        (np.split(SINE[:, None], 1000), None, "too few usable rows: 0 of 2,000"),
        (np.broadcast_to(0.0, 10**7 + 1), None, "10,000,001 rows, but the limit"),
        (NOISE, None, "rows are time"),
        (np.zeros((2, 200, 3)), None, "several trajectories as a list"),
        (SINE, NOISE[0, :1999], "outputs has 2,000 rows, but inputs has 1,999"),
        ([SINE, SINE], [NOISE[0]], "2 trajectories, but inputs has 1"),
        ([FRAME, FRAME[["flow"]]], None, r"outputs\[1\] has no column 'level'"),
        ([NOISE.T, SINE], None, r"outputs\[1\] has shape \(2000,\)"),
        (FRAME[["flow", "flow"]], None, "more than one column named 'flow'"),
    ],
)
def test_invalid_data_raise_error_that_names_the_cause(outputs, inputs, message):
    with pytest.raises(ValueError, match=message):
        jc.fit_model(outputs, inputs)


@pytest.mark.parametrize(
    "arguments",
    [
        {"dt": 0},
        {"units": 10_001},
        {"memory": 0},
        {"leak_rate": 1.5},
        {"penalty": -1},
        {"gain": (0.1, 0.2), "leak_rate": (0.1, 0.2, 0.3)},
        {"key": 0},
        {"feedthrough": "yes"},
    ],
)
def test_invalid_setting_raises_error_that_names_it(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        jc.fit_model(SINE, **arguments)


def test_rows_and_trajectories_are_distinguished():
    rows = NOISE.T[:200]
    for data in (rows, rows.tolist(), list(rows), pd.DataFrame(rows).astype("Float64")):
        np.testing.assert_array_equal(read_table("outputs", data, "y").trajectories, [rows])
    for data in (list(NOISE), NOISE.tolist()):
        np.testing.assert_array_equal(read_table("outputs", data, "y")[0], NOISE[..., None])
    table = read_table("outputs", [FRAME, FRAME[["level", "flow"]]], "y")
    assert table.names == ("flow", "level")
    np.testing.assert_array_equal(*table.trajectories)


def simulate_closed_loop(control_law, dither):
    """Return the log of a noisy plant, where `control_law` maps past outputs to the input."""
    state, outputs, inputs = 0.0, [0.0] * 8, []
    for disturbance, excitation in NOISE.T[:800]:
        outputs.append(state)
        inputs.append(control_law(outputs) + dither * excitation)
        state = 0.8 * state + 0.3 * inputs[-1] + 0.2 * disturbance
    return np.round(outputs[8:], 4), np.round(inputs, 4)


CONTROL_LAWS = {
    "proportional": lambda y: -y[-1],
    "delayed": lambda y: -0.3 * y[-6],
    "saturated": lambda y: np.clip(0.3 * y[-3] - y[-1], -0.1, 0.1),
    "integral": lambda y: -y[-1] - 0.05 * sum(y),
    "relay": lambda y: -0.1 * np.sign(y[-1]),
    "nonlinear": lambda y: -np.tanh(3 * y[-1] - y[-2]),
}


@pytest.mark.parametrize("name", CONTROL_LAWS)
def test_closed_loop_log_needs_excitation(name):
    with pytest.raises(ValueError, match="'u0' of inputs is only a function of the outputs"):
        jc.fit_model(*simulate_closed_loop(CONTROL_LAWS[name], dither=0))
    assert read_log(*simulate_closed_loop(CONTROL_LAWS[name], dither=0.05), False).input_names


@pytest.mark.parametrize(
    "inputs",
    [SINE, np.arange(2000) > 900, np.repeat(NOISE[0, :20], 100), np.sign(SINE), NOISE[0].cumsum()],
    ids=["sine", "one step", "steps", "square wave", "random walk"],
)
def test_predictable_open_loop_input_is_accepted(inputs):
    assert read_log(lfilter([0, 0.2], [1, -0.8], 1.0 * inputs), inputs, False).input_names


def test_error_codes_become_gaps_but_impulses_do_not():
    inputs = 1e-3 * NOISE[0] + (np.arange(2000) % 200 == 50)
    outputs = lfilter([0, 1, 0.5], [1], inputs) + 1e-3 * NOISE[1]
    log = read_log(outputs, inputs, False)
    assert not np.isnan([log.outputs, log.inputs]).any()
    signals = np.stack([SINE, NOISE[0]])
    signals[:, 300:305] = -9999
    log = read_log(*signals, False)
    for values in (log.outputs, log.inputs):
        assert np.flatnonzero(np.isnan(values)).tolist() == list(range(300, 305))
    assert signals[0, 300] == -9999


@given(st.integers(20, 1980), st.floats(0.3, 1e3), st.sampled_from([-1, 1]))
def test_isolated_spike_is_found_at_any_row_and_height(row, height, sign):
    column = SINE + 0.01 * NOISE[0]
    column[row] += sign * height
    rows, heights = find_spikes(column)
    assert heights[rows.tolist().index(row)] == pytest.approx(height, abs=0.06)
    assert len(rows) <= 3  # The first and the last row have neighbours on only one side.


def test_saturation_is_distinguished_from_settling_and_quantization():
    assert is_saturated_at_maximum(np.minimum(SINE, 0.9))
    assert not is_saturated_at_maximum(np.round(4 * SINE))
    assert not is_saturated_at_maximum(1 - 0.5 ** np.arange(200))


def test_float64_ridge_matches_least_squares_and_accepts_singular_gram():
    features = np.vander(np.linspace(-1, 1, 50), 6)
    weights = solve_ridge_in_float64(features.T @ features, SINE[None, :50] @ features, 0.1)
    augmented = np.vstack([features, 0.1**0.5 * np.eye(6)]), np.append(SINE[:50], np.zeros(6))
    np.testing.assert_allclose(weights[0], np.linalg.lstsq(*augmented)[0], rtol=1e-9)
    assert solve_ridge_in_float64(np.ones((2, 2)), np.ones((1, 2)), 0).sum() == pytest.approx(1)


def test_search_learns_logistic_map_and_its_settings_reproduce_the_fit():
    orbit = simulate_logistic_map(600)
    model = jc.fit_model(orbit[:500], units=32, memory=4)
    np.testing.assert_allclose(model.forecast(orbit[:550], 5)[:, 0], orbit[550:555], atol=1e-3)
    assert model.validation_error < 0.3 < 0.9 < model.linear_validation_error
    refitted = jc.fit_model(orbit[:500], **model.settings)
    np.testing.assert_array_equal(refitted.predictor.readout, model.predictor.readout)
    other = jc.fit_model(orbit[:500], key=jax.random.key(1), **model.settings)
    assert not np.allclose(other.predictor.bias, model.predictor.bias)


@pytest.mark.parametrize("defect", ["gaps", "outliers", "trajectories", "many rows"])
def test_data_with_defect_give_accurate_model(defect):
    orbit = simulate_logistic_map(20_000 if defect == "many rows" else 1000)
    data = orbit.copy()
    if defect == "gaps":
        data[np.abs(NOISE[0, :1000]) > 2] = data[400:450] = np.nan
    elif defect == "outliers":
        data[100::100] = [2, 3, -1, 50, 2, -2, 4, 2.5, -9999]
    elif defect == "trajectories":
        data = np.split(data, 20)[::-1]
    model = jc.fit_model(data, **FIXED_SETTINGS)
    np.testing.assert_allclose(model.forecast(orbit[:-3], 3)[:, 0], orbit[-3:], atol=2e-3)
    np.testing.assert_allclose(model.output_range[:, 0], [0, 1], atol=0.01)


def test_bursts_of_a_map_are_not_outliers():
    orbit = [0.5]
    for _ in range(1000):  # Ricker's map, which grows for several steps from near zero.
        orbit.append(orbit[-1] * np.exp(4.5 * (1 - orbit[-1])))
    assert len(find_spikes(np.array(orbit) / np.std(orbit))[0]) > 5
    model = jc.fit_model(orbit, **FIXED_SETTINGS)
    assert model.output_range[1, 0] == max(orbit)
    assert model.spike_limits[0] * model.output_statistics[1, 0] > max(orbit)


@pytest.mark.parametrize(("offset", "scale"), [(1e6, 1e-3), (0, 1e-40), (-5e20, 1e19)])
def test_units_and_offset_do_not_change_forecast(offset, scale):
    orbit = simulate_logistic_map(500)
    data = offset + scale * orbit
    forecast = jc.fit_model(data, **FIXED_SETTINGS).forecast(data[:-3], 3)
    np.testing.assert_allclose((forecast[:, 0] - offset) / scale, orbit[-3:], atol=2e-3)


def test_white_noise_selects_linear_model():
    model = jc.fit_model(NOISE[0], units=32, memory=4)
    assert model.validation_error == model.linear_validation_error == pytest.approx(1, abs=0.15)
    assert not model.predictor.input_weights.any()


@pytest.mark.slow
def test_predictor_can_be_built_fitted_and_differentiated_inside_jit():
    orbit = jnp.asarray(simulate_logistic_map(300)[:, None] * 3 - 1.5)

    def compute_loss(input_scale):
        weights, bounds = sample_weights(jax.random.key(0), 1, 16), jnp.array([[-2.0], [2.0]])
        settings = UnitSettings(0.0, 1.0, input_scale, 1.0, 1.0)
        predictor = ReservoirPredictor.build(weights, settings, bounds, 1, 1, ())
        state, is_first = jnp.zeros(predictor.state_size), jnp.arange(300) == 0
        states = predictor.filter_rows(state, orbit, orbit[:, :0], is_first)
        changes, features = jnp.split(predictor.compute_regression_rows(states[1:]), [1], 1)
        readout = Ridge.from_gram(features.T @ features, 1e-3).solve(changes.T @ features)
        predictor = dataclasses.replace(predictor, readout=readout)
        prediction = predictor.step(predictor.unflatten(states[-2]), orbit[0, :0]).outputs[0]
        return jnp.sum((prediction - orbit[-1]) ** 2)

    loss, derivative = jax.jit(jax.jvp, static_argnums=0)(compute_loss, (0.5,), (1.0,))
    assert loss < 1e-2
    assert 0 < abs(derivative) < np.inf


@pytest.mark.slow
def test_default_fit_of_one_noisy_sensor_gives_exponent_and_calibrated_interval():
    series = simulate_lorenz(30_000)[:, :1]
    series = series + 0.01 * series.std() * np.random.default_rng(0).normal(size=series.shape)
    model = jc.fit_model(series[:10_000], dt=0.02)
    assert jc.lyapunov_spectrum(model, k=1, steps=32_000)[0] == pytest.approx(0.906, rel=0.1)
    assert model.validation_error < model.linear_validation_error / 2
    ends = np.arange(10_300, 29_990, 20)  # Large errors cluster, so a short record is not typical.
    intervals = [model.forecast_interval(series[end - 300 : end], 10) for end in ends]
    low, high = np.array(intervals)[:, :, -1].swapaxes(0, 1)
    assert 0.9 <= np.mean((low <= series[ends + 9]) & (series[ends + 9] <= high)) <= 0.98


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_float64_forecasts_noise_free_lorenz_for_twelve_lyapunov_times():
    series, step_count = simulate_lorenz(5000), round(12 / 0.906 / 0.02)
    model = jc.fit_model(series[:4000], dt=0.02, units=256)
    errors = model.forecast(series[:4000], step_count) - series[4000 : 4000 + step_count]
    assert np.abs(errors / series.std(0)[None]).max() < 0.3
    exponents = jc.lyapunov_spectrum(model, k=2, steps=32_000)
    np.testing.assert_allclose(exponents, [0.906, 0], atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outputs", "inputs"),
    [
        (NOISE[0], None),
        (SINE + 0.1 * NOISE[0], None),
        (lfilter([0, 0.3, 0.2], [1, -1.5, 0.7], NOISE[1]) + 0.1 * NOISE[0], NOISE[1]),
    ],
    ids=["white noise", "noisy sine", "driven linear system"],
)
def test_null_case_is_not_chaotic_and_no_worse_than_linear_model(outputs, inputs):
    model = jc.fit_model(outputs, inputs)
    assert jc.lyapunov_spectrum(model, k=1, steps=16_000)[0] < 1e-3
    assert model.validation_error <= model.linear_validation_error


@pytest.mark.slow
def test_nonlinear_system_with_input_delay_and_saturated_sensor():
    inputs, outputs = NOISE[0], np.zeros(2000)
    for row in range(12, 1999):
        outputs[row + 1] = min(0.7 * outputs[row] + np.tanh(2 * inputs[row - 12]), 2)
    model = jc.fit_model(outputs[:1500], inputs[:1500], units=128)
    forecast = model.forecast(outputs[1500:1550], inputs=inputs[1500:])[:, 0]
    assert model.predictor.control_delays == (12,)
    assert np.std(forecast - outputs[1550:]) < 0.02
    assert forecast.max() == pytest.approx(2)


@pytest.mark.slow
def test_many_short_trajectories_give_model_that_runs_longer_than_they_do():
    series = simulate_lorenz(4000)
    model = jc.fit_model(np.split(series[:3600], 300), dt=0.02, units=128)
    np.testing.assert_allclose(model.forecast(series[:3800], 100), series[3800:3900], atol=0.5)


@pytest.mark.slow
def test_large_fixed_reservoir_is_validated_on_one_fold():
    orbit = simulate_logistic_map(1000)
    model = jc.fit_model(orbit, **FIXED_SETTINGS | {"units": 1025})
    assert model.initial_states.shape == (128, model.predictor.state_size)
    np.testing.assert_allclose(model.forecast(orbit[:-3], 3)[:, 0], orbit[-3:], atol=2e-3)
